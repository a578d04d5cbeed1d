"""Selects the runtime for a model. Imports TensorFlow only if the model needs it."""

from wsuic_tf.core.io.outputs import PathLike
from wsuic_tf.core.jobs.model_location import BUILTIN_MODEL, resolve_model_path
from wsuic_tf.core.serving.litert.cache import load_through_cache
from wsuic_tf.core.serving.litert.model_file import is_litert_path
from wsuic_tf.core.serving.litert.predictor import LiteRtPredictor
from wsuic_tf.core.serving.local_predictor import LocalPredictor


def load(path: PathLike = BUILTIN_MODEL, precision: str = "auto") -> LocalPredictor:
    """Returns a model with `.caption(images)`.

    `path` is a job directory, a model directory, an export, one version of an export, a .tflite
    file, `hf://USER/REPO`, or `builtin`, the model that comes with the package. An export runs in
    the precision that it was written in, and has no Keras models.
    """
    resolved_path = resolve_model_path(path)
    if is_litert_path(resolved_path):
        return LiteRtPredictor(resolved_path, precision)
    is_builtin = resolved_path == resolve_model_path(BUILTIN_MODEL)
    if is_builtin and (predictor := load_through_cache(resolved_path, precision)):
        return predictor
    from wsuic_tf.core.serving import inference  # Imports TensorFlow.

    return inference.load(resolved_path, precision)
