"""The client for an export that TF Serving runs."""

from wsuic_tf.core.serving import layout
from wsuic_tf.core.serving.predictor import Predictor
from wsuic_tf.core.serving.remote import ServerAddress


def connect(url: str, timeout: float = layout.TIMEOUT_SECONDS) -> Predictor:
    """A served model with the `.caption` of a loaded one. Only gRPC imports TensorFlow.

    `url` is http(s)://HOST:PORT or grpc(s)://HOST:PORT, optionally followed by
    /v1/models/NAME and then /versions/N or /labels/LABEL. `timeout` is seconds per request.
    """
    address = ServerAddress.parse_url(url)
    if address.scheme.startswith("http"):
        from wsuic_tf.core.serving.rest import RestPredictor  # Slow to import, for `caption`.

        return RestPredictor(address, timeout)
    from wsuic_tf.core.serving.rpc import GrpcPredictor  # Imports TensorFlow.

    return GrpcPredictor(address, timeout)
