"""Image captioning without image-caption pairs.

>>> import wsuic_tf
>>> wsuic_tf.load("runs/job").caption(["dog.jpg"])  # doctest: +SKIP
"""

import importlib
from typing import TYPE_CHECKING, Any

from wsuic_tf.core.io.errors import UserError

if TYPE_CHECKING:
    from wsuic_tf.core.data.prepare import prepare
    from wsuic_tf.core.metrics.evaluation import evaluate
    from wsuic_tf.core.report.page import write_report
    from wsuic_tf.core.serving.captioning import caption_images as caption
    from wsuic_tf.core.serving.client import connect
    from wsuic_tf.core.serving.export import export
    from wsuic_tf.core.serving.loading import load
    from wsuic_tf.pipeline import train

__all__ = [
    "UserError",
    "caption",
    "connect",
    "evaluate",
    "export",
    "load",
    "prepare",
    "train",
    "write_report",
]

# Imported at first use, so that `--help` and `evaluate` do not import TensorFlow.
_MODULES_BY_NAME = {
    "caption": "core.serving.captioning",
    "connect": "core.serving.client",
    "evaluate": "core.metrics.evaluation",
    "export": "core.serving.export",
    "load": "core.serving.loading",
    "prepare": "core.data.prepare",
    "train": "pipeline",
    "write_report": "core.report.page",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = importlib.import_module(f"{__name__}.{_MODULES_BY_NAME[name]}")
    return getattr(module, "caption_images" if name == "caption" else name)
