"""TF Serving for tests: a fake that implements its protocols and listens on loopback only."""

import base64
import collections
import contextlib
import json
import re
import socket
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple

import grpc
import numpy as np
import tensorflow as tf
from google.protobuf import json_format
from tensorflow_serving.apis import (
    get_model_metadata_pb2,
    predict_pb2,
    prediction_log_pb2,
    prediction_service_pb2_grpc,
)

_ROUTE = re.compile(r"/v1/models/([^/:]+)(?:/versions/(\d+))?(/metadata|:predict)")
_GRPC_CODES = {
    429: grpc.StatusCode.RESOURCE_EXHAUSTED,
    500: grpc.StatusCode.INTERNAL,
    503: grpc.StatusCode.UNAVAILABLE,
    504: grpc.StatusCode.DEADLINE_EXCEEDED,
}


class Ports(NamedTuple):
    http: int
    grpc: int

    def format_url(self, scheme: str, path: str = "") -> str:
        return f"{scheme}://127.0.0.1:{getattr(self, scheme)}{path}"


class Servable:
    """The highest version under a base path, in a TF1 session, warmed up as Serving does."""

    def __init__(self, base: Path) -> None:
        self.version = max(int(child.name) for child in base.iterdir() if child.name.isdigit())
        directory = base / str(self.version)
        self._session = tf.compat.v1.Session(graph=tf.Graph())
        with self._session.graph.as_default():
            graph = tf.compat.v1.saved_model.load(self._session, ["serve"], str(directory))
        self.signatures = graph.signature_def
        warmup = directory / "assets.extra" / "tf_serving_warmup_requests"
        self.warmups = [
            self.predict(prediction_log_pb2.PredictionLog.FromString(record).predict_log.request)
            for record in tf.data.TFRecordDataset(str(warmup)).as_numpy_iterator()
        ]

    def run(self, inputs: dict, signature_name: str = "") -> dict[str, np.ndarray]:
        signature = self.signatures[signature_name or "serving_default"]
        if set(inputs) != set(signature.inputs):
            raise ValueError("input tensor alias not found in signature")
        feeds = {signature.inputs[name].name: value for name, value in inputs.items()}
        return self._session.run({name: out.name for name, out in signature.outputs.items()}, feeds)

    def predict(self, request: predict_pb2.PredictRequest) -> predict_pb2.PredictResponse:
        inputs = {name: tf.make_ndarray(tensor) for name, tensor in request.inputs.items()}
        outputs = self.run(inputs, request.model_spec.signature_name)
        return predict_pb2.PredictResponse(
            outputs={name: tf.make_tensor_proto(value) for name, value in outputs.items()}
        )

    def predict_rows(self, body: dict) -> dict:
        """REST's row form, for a signature with one input and several outputs."""
        (name,) = self.signatures["serving_default"].inputs
        rows = [
            base64.b64decode(row["b64"], validate=True) if isinstance(row, dict) else row
            for row in body["instances"]
        ]
        dtype = object if isinstance(rows[0], bytes) else np.float32
        outputs = self.run({name: np.array(rows, dtype)}, body.get("signature_name", ""))
        columns = [
            [value.decode() if isinstance(value, bytes) else value for value in column.tolist()]
            for column in outputs.values()
        ]
        rows = zip(*columns, strict=True)
        return {"predictions": [dict(zip(outputs, row, strict=True)) for row in rows]}

    def build_metadata(self) -> get_model_metadata_pb2.GetModelMetadataResponse:
        response = get_model_metadata_pb2.GetModelMetadataResponse()
        signatures = get_model_metadata_pb2.SignatureDefMap(signature_def=self.signatures)
        response.metadata["signature_def"].Pack(signatures)
        return response


class FakeModelServer(prediction_service_pb2_grpc.PredictionServiceServicer):
    """Clearing `responsive` blocks every request.

    Each request pops one HTTP status from `failures` and fails with it; None lets it succeed.
    """

    def __init__(self, base_directories: dict[str, Path]) -> None:
        self._models = {name: Servable(base) for name, base in base_directories.items()}
        self.responsive = threading.Event()
        self.responsive.set()
        self.failures: collections.deque[int | None] = collections.deque()

    def _get_servable(self, name: str, version: int | None) -> Servable:
        self.responsive.wait()
        if name not in self._models or version not in (None, self._models[name].version):
            raise FileNotFoundError(f"Servable not found for request: {name}")
        return self._models[name]

    def _handle_rpc(self, spec, context, handler):
        if self.failures and (status := self.failures.popleft()):
            context.abort(_GRPC_CODES[status], "injected failure")
        try:
            version = spec.version.value if spec.HasField("version") else None
            return handler(self._get_servable(spec.name, version))
        except FileNotFoundError as error:
            context.abort(grpc.StatusCode.NOT_FOUND, str(error))
        except (tf.errors.InvalidArgumentError, ValueError) as error:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error)[-1000:])

    def Predict(self, request, context):
        return self._handle_rpc(request.model_spec, context, lambda model: model.predict(request))

    def GetModelMetadata(self, request, context):
        assert list(request.metadata_field) == ["signature_def"]
        return self._handle_rpc(request.model_spec, context, Servable.build_metadata)

    def handle_http(self, path: str, body: bytes) -> tuple[int, dict]:
        if self.failures and (status := self.failures.popleft()):
            return status, {"error": "injected failure"}
        route = _ROUTE.fullmatch(path)
        if not route:
            return 400, {"error": f"Malformed request: {path}"}
        try:
            model = self._get_servable(route[1], route[2] and int(route[2]))
            if route[3] == ":predict":
                return 200, model.predict_rows(json.loads(body))
        except FileNotFoundError as error:
            return 404, {"error": str(error)}
        except (tf.errors.InvalidArgumentError, ValueError) as error:
            return 400, {"error": str(error)}
        signatures = get_model_metadata_pb2.SignatureDefMap(signature_def=model.signatures)
        signature_json = json_format.MessageToDict(signatures, preserving_proto_field_name=True)
        return 200, {"metadata": {"signature_def": signature_json}}

    @contextlib.contextmanager
    def serve(self) -> Iterator[Ports]:
        rpc = grpc.server(ThreadPoolExecutor(4))
        prediction_service_pb2_grpc.add_PredictionServiceServicer_to_server(self, rpc)
        port = rpc.add_insecure_port("127.0.0.1:0")
        rpc.start()
        try:
            with serve_http(self.handle_http) as http_port:
                yield Ports(http_port, port)
        finally:
            rpc.stop(None)


@contextlib.contextmanager
def serve_http(handler) -> Iterator[int]:
    """Serves `handler(path, body) -> (status, JSON or bytes, *headers)` and yields the port."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, response, *headers = handler(self.path, body)
            if not isinstance(response, bytes):
                response = json.dumps(response, ensure_ascii=False, allow_nan=False).encode()
            with contextlib.suppress(ConnectionError):  # The client timed out and disconnected.
                self.send_response(status)
                for header in headers:
                    self.send_header(*header)
                self.end_headers()
                self.wfile.write(response)

        do_GET = do_POST

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()


@contextlib.contextmanager
def reserve_port() -> Iterator[int]:
    """A loopback port that is bound and refuses connections."""
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        yield bound_socket.getsockname()[1]
