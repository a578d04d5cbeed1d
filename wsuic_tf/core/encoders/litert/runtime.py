"""Creates interpreters of ai-edge-litert, which has no wheel for some platforms."""

import importlib.util
import os
from pathlib import Path
from typing import TYPE_CHECKING

from wsuic_tf.core.io.errors import UserError
from wsuic_tf.core.io.native_stderr import discard_native_stderr

if TYPE_CHECKING:
    from ai_edge_litert.interpreter import Interpreter

ENCODE_SIGNATURE, ENCODE_INPUT = "encode", "inputs"
_MAX_THREADS = 8  # The matrices of one image are small.


def is_litert_installed() -> bool:
    return importlib.util.find_spec("ai_edge_litert") is not None


def require_litert(alternative: str = "use another export format") -> None:
    if not is_litert_installed():
        raise UserError(
            "ai-edge-litert is not installed; run `pip install ai-edge-litert` or, if it has no "
            f"wheel for this platform, {alternative}"
        )


def create_interpreter(model: Path | bytes) -> Interpreter:
    from ai_edge_litert.interpreter import Interpreter

    source = {"model_content" if isinstance(model, bytes) else "model_path": model}
    interpreter = Interpreter(**source, num_threads=_get_thread_count())
    with discard_native_stderr():  # LiteRT announces its CPU delegate there.
        interpreter.allocate_tensors()
    return interpreter


def _get_thread_count() -> int:
    """The variable that limits TensorFlow's threads limits this runtime's too."""
    limit = os.environ.get("TF_NUM_INTRAOP_THREADS", "")
    return (limit.isdecimal() and int(limit)) or min(os.process_cpu_count() or 1, _MAX_THREADS)
