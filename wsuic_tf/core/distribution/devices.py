"""The hardware of this process: its GPUs, and the precision that suits it."""

import contextlib
import os
import shutil
import subprocess

import tensorflow as tf

from wsuic_tf.core.distribution.hardware import are_gpus_hidden, cpu_has_bfloat16
from wsuic_tf.core.io.console import log
from wsuic_tf.core.io.errors import UserError

PRECISIONS = ("auto", "float32", "bfloat16", "float16")


def resolve_precision(precision: str) -> str:
    """`auto` is bfloat16 where the hardware multiplies it natively, and float32 elsewhere."""
    if precision not in PRECISIONS:
        raise UserError(f"unknown precision {precision!r}; choose from {', '.join(PRECISIONS)}")
    if precision != "auto":
        return precision
    if gpus := tf.config.get_visible_devices("GPU"):
        details = map(tf.config.experimental.get_device_details, gpus)
        is_native = all(gpu.get("compute_capability", (0, 0)) >= (8, 0) for gpu in details)
    else:
        is_native = cpu_has_bfloat16()
    return "bfloat16" if is_native else "float32"


def configure_gpus(requested_precision: str) -> None:
    """Allocates GPU memory on demand, and turns TF32 off if float32 was requested."""
    for gpu in tf.config.list_physical_devices("GPU"):
        # A Python caller may have initialised or configured the device already.
        with contextlib.suppress(RuntimeError, ValueError):
            tf.config.experimental.set_memory_growth(gpu, True)
    if requested_precision == "float32":
        tf.config.experimental.enable_tensor_float_32_execution(False)


def describe_devices() -> str:
    names = [
        tf.config.experimental.get_device_details(gpu).get("device_name", gpu.name)
        for gpu in tf.config.get_visible_devices("GPU")
    ]
    return ", ".join(names) or f"the CPU ({os.process_cpu_count()} cores)"


def warn_of_unused_gpu() -> None:
    """Warns if the NVIDIA driver reports a GPU while TensorFlow sees none."""
    program = shutil.which("nvidia-smi")
    if tf.config.get_visible_devices("GPU") or not program:
        return
    command = [program, "--query-gpu=name", "--format=csv,noheader"]
    query = subprocess.run(command, capture_output=True, text=True)
    if query.returncode != 0 or not query.stdout.strip():
        return
    if are_gpus_hidden():
        remedy = f"CUDA_VISIBLE_DEVICES={os.environ['CUDA_VISIBLE_DEVICES']!r} hides it"
    else:
        remedy = (
            "install CUDA with: pip install 'tensorflow[and-cuda]==2.22.*' "
            "(WSUIC_GPU=1 for ./run; on Windows, inside WSL 2)"
        )
    name = query.stdout.splitlines()[0]
    log.warning("%s is present but TensorFlow does not use it; %s", name, remedy)
