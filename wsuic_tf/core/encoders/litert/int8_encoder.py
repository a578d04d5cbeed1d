"""A Keras encoder as an int8 LiteRT model in memory, for filling the feature cache."""

import tempfile
from collections.abc import Callable, Mapping

import numpy as np
import tensorflow as tf

from wsuic_tf.core.encoders.litert.runtime import (
    ENCODE_INPUT,
    ENCODE_SIGNATURE,
    create_interpreter,
    require_litert,
)
from wsuic_tf.core.encoders.single_image import trace_for_runtime

type FeatureFunction = Callable[[tf.Tensor], Mapping[str, tf.Tensor]]


def trace_encode_signature(
    extract_features: FeatureFunction, spec: tf.TensorSpec
) -> tf.types.experimental.ConcreteFunction:
    """For one input of the batch `spec`, since accelerators require static shapes."""
    function = tf.function(
        trace_for_runtime(may_use_onednn=False)(lambda inputs: extract_features(inputs)),
        autograph=False,
    )
    return function.get_concrete_function(
        tf.TensorSpec([1, *spec.shape[1:]], spec.dtype, ENCODE_INPUT)
    )


def convert_to_int8(
    encoder: FeatureFunction, image_size: int
) -> Callable[[np.ndarray], dict[str, np.ndarray]]:
    """`encoder` must be float32. The result takes one image [1, S, S, 3], on one thread at once."""
    require_litert("set int8_cache=false")
    from wsuic_tf.core.encoders.litert.quantization import quantize_encoder

    function = trace_encode_signature(encoder, tf.TensorSpec([1, *[image_size] * 2, 3], tf.uint8))
    module = tf.Module()
    module.weights = list(function.variables)
    with tempfile.TemporaryDirectory() as directory:
        tf.saved_model.save(module, directory, {ENCODE_SIGNATURE: function})
        flatbuffer = tf.lite.TFLiteConverter.from_saved_model(directory).convert()
    interpreter = create_interpreter(quantize_encoder(flatbuffer))
    run_signature = interpreter.get_signature_runner(ENCODE_SIGNATURE)
    return lambda pixels: run_signature(**{ENCODE_INPUT: pixels})
