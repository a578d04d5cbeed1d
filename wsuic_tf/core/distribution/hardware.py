"""What is known about the hardware without importing TensorFlow."""

import os
import shutil
from pathlib import Path


def _read_cpu_flags() -> set[str]:
    cpuinfo = Path("/proc/cpuinfo")
    return set(cpuinfo.read_text().split()) if cpuinfo.exists() else set()


def cpu_has_bfloat16() -> bool:
    return bool(_read_cpu_flags() & {"avx512_bf16", "amx_bf16"})


def enable_onednn() -> None:
    """Must precede TensorFlow's import, whose default is on only for CPUs with VNNI or bfloat16."""
    if "avx2" in _read_cpu_flags():
        os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")


def are_gpus_hidden() -> bool:
    return os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")


def may_have_gpu() -> bool:
    """Whether NVIDIA's driver is installed, and `CUDA_VISIBLE_DEVICES` does not hide its GPUs."""
    return shutil.which("nvidia-smi") is not None and not are_gpus_hidden()
