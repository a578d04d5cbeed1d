"""TF Serving's REST protocol. Does not import TensorFlow."""

import base64
import http.client
import json
import urllib.error
import urllib.request
from collections.abc import Mapping, Sequence
from http import HTTPStatus
from typing import Any

import urllib3

from wsuic_tf.core.io.errors import UserError
from wsuic_tf.core.serving import layout
from wsuic_tf.core.serving.inputs import stack_regions
from wsuic_tf.core.serving.predictor import Prediction
from wsuic_tf.core.serving.remote import (
    RejectedBatchError,
    RemotePredictor,
    TransientServerError,
    parse_prediction,
)

_REJECTED_STATUSES = (HTTPStatus.BAD_REQUEST, HTTPStatus.CONTENT_TOO_LARGE)
_TRANSIENT_STATUSES = (
    HTTPStatus.TOO_MANY_REQUESTS,
    HTTPStatus.SERVICE_UNAVAILABLE,
    HTTPStatus.GATEWAY_TIMEOUT,
)


class RestPredictor(RemotePredictor):
    def _fetch_input_shapes(self) -> Mapping[str, Sequence[int]]:
        response = self._send_request("/metadata")
        try:
            inputs = response["metadata"]["signature_def"]["signature_def"][layout.SIGNATURE][
                "inputs"
            ]
            return {
                name: [int(dim["size"]) for dim in tensor["tensor_shape"]["dim"]]
                for name, tensor in inputs.items()
            }
        except KeyError, TypeError:
            raise self._build_protocol_error() from None

    def _request_predictions(self, batch: Sequence[Any]) -> list[Prediction]:
        if self.region_dim:
            instances = stack_regions(batch).tolist()
        else:
            instances = [{"b64": base64.b64encode(data).decode()} for data in batch]
        response = self._send_request(":predict", json.dumps({"instances": instances}).encode())
        try:
            return list(map(parse_prediction, response["predictions"]))
        except AttributeError, KeyError, TypeError:
            raise self._build_protocol_error() from None

    def _send_request(self, suffix: str, body: bytes | None = None) -> Any:
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(f"{self._address}{suffix}", body, headers)
        try:
            with urllib.request.urlopen(request, timeout=self._timeout) as response:
                return json.load(response)
        except urllib.error.HTTPError as error:
            raise self._translate_http_error(error) from None
        except (OSError, http.client.HTTPException) as error:
            cause = error.reason if isinstance(error, urllib.error.URLError) else error
            if isinstance(cause, TimeoutError):
                raise self._build_timeout_error() from None
            reason = getattr(cause, "strerror", None) or "no HTTP response"
            raise self._build_connection_error(reason) from None
        except ValueError:
            raise self._build_protocol_error() from None

    def _translate_http_error(self, error: urllib.error.HTTPError) -> UserError:
        try:
            message = str(json.load(error)["error"])
        except OSError, http.client.HTTPException, ValueError, KeyError, TypeError:
            message = f"HTTP {error.code} {error.reason}"  # For example, a proxy's HTML page.
        if error.code == HTTPStatus.NOT_FOUND:
            return self._build_not_found_error(message)
        if error.code in _REJECTED_STATUSES and error.url.endswith(":predict"):
            return RejectedBatchError(message)
        if error.code in _TRANSIENT_STATUSES:
            return TransientServerError(self._describe_failure(message), _parse_retry_after(error))
        return UserError(self._describe_failure(message))


def _parse_retry_after(error: urllib.error.HTTPError) -> float:
    """The Retry-After header (seconds or a date) in seconds; 0 if it is absent or invalid."""
    try:
        return urllib3.Retry().parse_retry_after(error.headers.get("Retry-After", "0"))
    except urllib3.exceptions.InvalidHeader:
        return 0.0
