"""Shared by the REST and gRPC clients: address parsing, error messages and retries."""

import abc
import dataclasses
import random
import re
from collections.abc import Callable, Mapping, Sequence
from time import sleep
from typing import Any
from urllib.parse import urlsplit

import numpy as np

from wsuic_tf.core.io.console import log
from wsuic_tf.core.io.errors import UserError
from wsuic_tf.core.jobs.caption_options import CaptionOptions
from wsuic_tf.core.serving import layout
from wsuic_tf.core.serving.predictor import (
    Outcome,
    OutputDescription,
    Prediction,
    Predictor,
    translate_graph_error,
)

RETRY_DELAYS_SECONDS = (0.5, 1, 2, 4, 8, 16)
MAX_RETRY_AFTER_SECONDS = 120

_MAX_TIMEOUT_SECONDS = 1_000_000  # Sockets overflow at 2**31 milliseconds.
_PATH_PATTERN = re.compile(
    r"(?P<prefix>.*?)/v1/models/(?P<name>[\w.-]+)"
    r"(/versions/(?P<version>\d{1,18})|/labels/(?P<label>[\w.-]+))?(:predict)?",
    re.ASCII,
)
_EXAMPLE_URLS = "http://localhost:8501, grpc://localhost:8500 or http://HOST:8501/v1/models/NAME"


@dataclasses.dataclass(frozen=True)
class ServerAddress:
    """SCHEME://HOST:PORT, then optionally TF Serving's REST path, which is used for gRPC too."""

    scheme: str
    host: str
    """Includes the port."""
    prefix: str
    """The path of a reverse proxy, before /v1/models."""
    name: str
    version: int | None
    label: str | None

    @classmethod
    def parse_url(cls, url: str) -> ServerAddress:
        invalid_url_error = UserError(
            f"cannot use {url!r} as a server; write it like {_EXAMPLE_URLS}"
        )
        try:
            parts = urlsplit(url.strip() if "://" in url else f"http://{url.strip()}")
            port = parts.port
        except ValueError:
            raise invalid_url_error from None
        path = _PATH_PATTERN.fullmatch(parts.path.rstrip("/") or f"/v1/models/{layout.MODEL_NAME}")
        is_supported = parts.scheme in ("http", "https", "grpc", "grpcs")
        if not (path and is_supported and parts.hostname) or parts.username or parts.query:
            raise invalid_url_error
        host = f"{parts.netloc}:8500" if parts.scheme == "grpc" and not port else parts.netloc
        version = int(path["version"]) if path["version"] else None
        return cls(parts.scheme, host, path["prefix"], path["name"], version, path["label"])

    def __str__(self) -> str:
        version = "" if self.version is None else f"/versions/{self.version}"
        label = f"/labels/{self.label}" if self.label else ""
        return f"{self.scheme}://{self.host}{self.prefix}/v1/models/{self.name}{version}{label}"


class RejectedBatchError(UserError):
    """The server rejected the content of a request, so its images may succeed separately."""


class TransientServerError(UserError):
    """The same request may succeed later. `retry_after` is the server's minimum, in seconds."""

    def __init__(self, message: str, retry_after: float = 0.0) -> None:
        super().__init__(message)
        self.retry_after = retry_after


def call_with_retries[Result](send_request: Callable[[], Result]) -> Result:
    """Repeats a request after each TransientServerError, with exponential backoff and jitter."""
    delays = iter(RETRY_DELAYS_SECONDS)
    while True:
        try:
            return send_request()
        except TransientServerError as error:
            if (delay := next(delays, None)) is None:
                attempt_count = len(RETRY_DELAYS_SECONDS) + 1
                raise UserError(f"{error} (tried {attempt_count} times)") from None
            if error.retry_after > MAX_RETRY_AFTER_SECONDS:
                raise UserError(f"{error}; try again in {error.retry_after:.0f} s") from None
            delay = max(delay * random.uniform(0.75, 1.0), error.retry_after)
            log.warning("%s; retrying in %.1f s", error, delay)
            sleep(delay)


def reject_options(options: CaptionOptions) -> None:
    if name := next(iter(options.get_changes()), None):
        raise UserError(f"a server's {name} is fixed; choose it with `export --{name}`")


def parse_prediction(outputs: Mapping[str, Any]) -> Prediction:
    """One image's row of the serving signature's outputs."""
    captions = outputs.get(layout.CAPTIONS_OUTPUT)
    return Prediction(
        outputs[layout.CAPTION_OUTPUT],
        captions and [text for text in captions if text],
        served_version=outputs.get(layout.VERSION_OUTPUT),
        confidence=outputs.get(layout.CONFIDENCE_OUTPUT),
    )


class RemotePredictor(Predictor):
    """Requests the model's signature at construction, which also detects a wrong address early."""

    batch_size = 8  # Well within TF Serving's default REST timeout of 30 s.

    def __init__(self, address: ServerAddress, timeout: float) -> None:
        if not 0 < timeout <= _MAX_TIMEOUT_SECONDS:
            raise UserError(
                f"timeout={timeout} must be above 0 and at most {_MAX_TIMEOUT_SECONDS:,} seconds"
            )
        self._address = address
        self._timeout = timeout
        self._has_connected = False
        input_shapes = call_with_retries(self._fetch_input_shapes)
        self._has_connected = True
        if list(input_shapes) not in ([layout.IMAGE_INPUT], [layout.FEATURE_INPUT]):
            raise self._build_protocol_error()
        region_shape = input_shapes.get(layout.FEATURE_INPUT)
        super().__init__(region_dim=region_shape[-1] if region_shape else None)

    @abc.abstractmethod
    def _fetch_input_shapes(self) -> Mapping[str, Sequence[int]]:
        """Returns the shape of each input of the model's default signature."""

    @abc.abstractmethod
    def _request_predictions(self, batch: Sequence[Any]) -> list[Prediction]:
        """Sends one request. Raises RejectedBatchError, TransientServerError or UserError."""

    def resolve_options(self, options: CaptionOptions) -> CaptionOptions:
        reject_options(options)
        return options

    def describe_outputs(self, options: CaptionOptions) -> OutputDescription:
        """Captions a blank input, because a signature's metadata holds no values."""
        shape = (1, self.region_dim) if self.region_dim else (1, 1, 3)
        (outcome,) = self.predict([np.ones(shape, np.uint8)], **options.get_changes())
        if isinstance(outcome, UserError):
            raise outcome
        if outcome.served_version is None:
            raise UserError(
                f"{self._address} does not report its model_version; export the model again, "
                "or write --output=FILE.json"
            )
        return OutputDescription(outcome.served_version, outcome.captions is not None)

    def _predict_batch(self, batch: Sequence[Any], options: CaptionOptions) -> Sequence[Outcome]:
        try:
            predictions = call_with_retries(lambda: self._request_predictions(batch))
        except RejectedBatchError as error:
            if len(batch) == 1:
                return [translate_graph_error(str(error))]
            # One invalid image fails its whole request, and the response does not identify it.
            return [self._predict_batch([content], options)[0] for content in batch]
        if len(predictions) != len(batch):
            raise self._build_protocol_error()
        return predictions

    def _build_protocol_error(self) -> UserError:
        return UserError(
            f"{self._address} does not respond like TF Serving with a model from `export`; "
            "check the port and the model name"
        )

    def _build_connection_error(self, cause: object) -> UserError:
        """Transient only after a first response; before it, the address is probably wrong."""
        if self._has_connected:
            return TransientServerError(f"lost the connection to {self._address} ({cause})")
        return UserError(
            f"cannot reach {self._address} ({cause}); check that the server is running, and use "
            "http:// for its REST port (8501) and grpc:// for its gRPC port (8500)"
        )

    def _build_timeout_error(self) -> UserError:
        return UserError(
            f"{self._address} did not respond within {self._timeout:g} s; "
            "check the server, or raise --timeout"
        )

    def _build_not_found_error(self, message: str) -> UserError:
        return UserError(
            f"{self._address} is not served ({message}); name the model as in "
            f"{self._address.scheme}://{self._address.host}/v1/models/NAME"
        )

    def _describe_failure(self, message: str) -> str:
        return f"{self._address} failed: {message}"
