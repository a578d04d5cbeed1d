"""The request that TF Serving replays while it loads a version, so the first client is not slow."""

import math
from pathlib import Path

import numpy as np
import tensorflow as tf
from tensorflow_serving.apis.model_pb2 import ModelSpec
from tensorflow_serving.apis.predict_pb2 import PredictRequest
from tensorflow_serving.apis.prediction_log_pb2 import PredictionLog, PredictLog

from wsuic_tf.core.serving import layout
from wsuic_tf.core.serving.manifest import Manifest


def write_warmup(path: Path, manifest: Manifest, max_pixels: int) -> None:
    """Writes a TFRecord of one `PredictionLog`, with an image of at most `max_pixels` pixels."""
    if manifest.image_size:
        side = min(manifest.image_size, math.isqrt(max_pixels))
        name = layout.IMAGE_INPUT
        example = tf.io.encode_jpeg(np.full([side, side, 3], 128, np.uint8))[None]
    else:
        name, example = layout.FEATURE_INPUT, tf.ones([1, 1, manifest.feature_dim])
    request = PredictRequest(
        model_spec=ModelSpec(name=layout.MODEL_NAME, signature_name=layout.SIGNATURE),
        inputs={name: tf.make_tensor_proto(example.numpy())},
    )
    with tf.io.TFRecordWriter(str(path)) as writer:
        writer.write(PredictionLog(predict_log=PredictLog(request=request)).SerializeToString())
