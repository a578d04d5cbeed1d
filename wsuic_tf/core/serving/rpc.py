"""TF Serving's gRPC protocol."""

import re
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import grpc
import numpy as np
import tensorflow as tf
from tensorflow_serving.apis import get_model_metadata_pb2, predict_pb2
from tensorflow_serving.apis.model_pb2 import ModelSpec
from tensorflow_serving.apis.prediction_service_pb2_grpc import PredictionServiceStub

from wsuic_tf.core.io.errors import UserError
from wsuic_tf.core.serving import layout
from wsuic_tf.core.serving.inputs import stack_regions
from wsuic_tf.core.serving.predictor import Prediction
from wsuic_tf.core.serving.remote import (
    RejectedBatchError,
    RemotePredictor,
    ServerAddress,
    TransientServerError,
    parse_prediction,
)

# TF Serving maps these to HTTP 429, 503 and 504.
_TRANSIENT_CODES = (
    grpc.StatusCode.RESOURCE_EXHAUSTED,
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.DEADLINE_EXCEEDED,
)
# The channel reports its own failures under the same codes as a server does.
_CONNECTION_ERROR_PATTERN = re.compile("failed to connect|resolving|resolution")
_CLOCK_TOLERANCE_SECONDS = 0.05


class GrpcPredictor(RemotePredictor):
    def __init__(self, address: ServerAddress, timeout: float) -> None:
        if address.scheme == "grpcs":
            channel = grpc.secure_channel(address.host, grpc.ssl_channel_credentials())
        else:
            channel = grpc.insecure_channel(address.host)
        self._service = PredictionServiceStub(channel)
        self._model_spec = ModelSpec(name=address.name, version_label=address.label)
        if address.version is not None:
            self._model_spec.version.value = address.version
        super().__init__(address, timeout)

    def _fetch_input_shapes(self) -> Mapping[str, Sequence[int]]:
        request = get_model_metadata_pb2.GetModelMetadataRequest(
            model_spec=self._model_spec, metadata_field=["signature_def"]
        )
        response = self._send_request(self._service.GetModelMetadata, request)
        signatures = get_model_metadata_pb2.SignatureDefMap()
        response.metadata["signature_def"].Unpack(signatures)
        inputs = signatures.signature_def[layout.SIGNATURE].inputs
        return {name: [dim.size for dim in inputs[name].tensor_shape.dim] for name in inputs}

    def _request_predictions(self, batch: Sequence[Any]) -> list[Prediction]:
        if self.region_dim:
            inputs = {layout.FEATURE_INPUT: tf.make_tensor_proto(stack_regions(batch))}
        else:
            # As a list of bytes, the images would be padded to one length in a NumPy array.
            images = tf.make_tensor_proto([], tf.string, [len(batch)])
            images.string_val.extend(batch)
            inputs = {layout.IMAGE_INPUT: images}
        request = predict_pb2.PredictRequest(model_spec=self._model_spec, inputs=inputs)
        response = self._send_request(self._service.Predict, request)
        columns = {
            name: np.strings.decode(tf.make_ndarray(tensor).astype(bytes), "utf-8").tolist()
            for name, tensor in response.outputs.items()
            if tensor.dtype == tf.string
        }
        if (name := layout.CONFIDENCE_OUTPUT) in response.outputs:
            columns[name] = tf.make_ndarray(response.outputs[name]).tolist()
        if layout.CAPTION_OUTPUT not in columns:
            raise self._build_protocol_error()
        rows = zip(*columns.values(), strict=False)
        return [parse_prediction(dict(zip(columns, row, strict=True))) for row in rows]

    def _send_request(self, method: Callable[..., Any], request: object) -> Any:
        deadline = time.monotonic() + self._timeout
        try:
            return method(request, timeout=self._timeout)
        except grpc.RpcError as error:
            code, details = error.code(), error.details() or ""
            message = self._describe_failure(f"{code.name}: {details}")
            match code:
                case grpc.StatusCode.INVALID_ARGUMENT:
                    raise RejectedBatchError(details) from None
                case grpc.StatusCode.RESOURCE_EXHAUSTED if "larger than max" in details:
                    raise RejectedBatchError(details) from None
                case grpc.StatusCode.NOT_FOUND:
                    raise self._build_not_found_error(details) from None
                case grpc.StatusCode.DEADLINE_EXCEEDED if (
                    time.monotonic() > deadline - _CLOCK_TOLERANCE_SECONDS
                ):
                    raise self._build_timeout_error() from None
                case grpc.StatusCode.UNAVAILABLE if _CONNECTION_ERROR_PATTERN.search(details):
                    raise self._build_connection_error(details) from None
            raise (TransientServerError if code in _TRANSIENT_CODES else UserError)(
                message
            ) from None
