"""Converts a model's Keras networks and beam search to a LiteRT file of builtin ops."""

import tempfile
from pathlib import Path

import tensorflow as tf

from wsuic_tf.core.encoders.litert.int8_encoder import trace_encode_signature
from wsuic_tf.core.encoders.litert.runtime import ENCODE_SIGNATURE, require_litert
from wsuic_tf.core.io.errors import UserError
from wsuic_tf.core.io.outputs import open_output
from wsuic_tf.core.jobs.stored_model import CaptionModel
from wsuic_tf.core.serving import layout
from wsuic_tf.core.serving.graph import TrainedNetworks
from wsuic_tf.core.serving.litert.graph_rewrites import rewrite_saved_graph
from wsuic_tf.core.serving.litert.model_file import (
    SEARCH_SIGNATURE,
    LiteRtManifest,
    write_model_file,
)
from wsuic_tf.core.serving.search import SETTINGS_SPEC
from wsuic_tf.core.serving.search_settings import SearchSettings

_MAX_WEIGHT_BYTES = 2_000_000_000  # A flatbuffer's offsets are int32.


def write_litert_file(model: CaptionModel, path: Path, precision: str) -> None:
    """`model` must be loaded in float32. `precision` is that of the file: float32 or int8."""
    if precision == "int8":
        require_litert()
        if model.encoder is None:
            raise UserError(
                "precision=int8 quantises the encoder, and this model reads region features; "
                "use precision=float32"
            )
    with tempfile.TemporaryDirectory() as directory:
        # The encoder is released before the converter makes its own copies of the weights.
        image_size = _save_signatures(TrainedNetworks.load_encoder_for(model, "float32"), directory)
        rewrite_saved_graph(Path(directory, layout.GRAPH_FILE))
        flatbuffer = tf.lite.TFLiteConverter.from_saved_model(directory).convert()
    if precision == "int8":
        from wsuic_tf.core.encoders.litert.quantization import quantize_encoder

        flatbuffer = quantize_encoder(flatbuffer)
    manifest = LiteRtManifest(
        image_size=image_size,
        feature_dim=model.feature_dim,
        beam_size=model.decoding.beam_size,
        precision=precision,
        model_fingerprint=model.compute_fingerprint(),
        options=model.options,
        words=model.vocabulary.words,
        token_unit=model.vocabulary.unit,
        text_style=model.vocabulary.style,
    )
    with open_output(path, "wb") as file:
        write_model_file(file, flatbuffer, manifest)


def _save_signatures(networks: TrainedNetworks, directory: str) -> int | None:
    """Saves both signatures for one image, and returns `networks.image_size`.

    They are separate so that the encoder has static shapes, which accelerators require, while the
    search takes its settings as inputs.
    """

    kernels = networks.model.freeze_kernels()

    def search_tokens(**inputs: tf.Tensor) -> dict[str, tf.Tensor]:
        settings = SearchSettings(*map(inputs.pop, SearchSettings._fields))
        return networks.decode_features(inputs, settings, kernels)._asdict()

    encode_function = trace_encode_signature(networks.extract_features, networks.input_spec)
    feature_specs = {
        name: tf.TensorSpec(features.shape, features.dtype)
        for name, features in encode_function.structured_outputs.items()
    }
    search_function = tf.function(search_tokens, autograph=False).get_concrete_function(
        **feature_specs, **SETTINGS_SPEC._asdict()
    )
    module = tf.Module()
    module.weights = [*encode_function.variables, *search_function.variables]
    byte_count = sum(weight.shape.num_elements() * weight.dtype.size for weight in module.weights)
    if byte_count > _MAX_WEIGHT_BYTES:
        raise UserError(
            f"the model has {byte_count:,} bytes of weights, and format=litert holds at most "
            f"{_MAX_WEIGHT_BYTES:,}; use format=saved_model"
        )
    signatures = {ENCODE_SIGNATURE: encode_function, SEARCH_SIGNATURE: search_function}
    options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
    tf.saved_model.save(module, directory, signatures, options)
    return networks.image_size
