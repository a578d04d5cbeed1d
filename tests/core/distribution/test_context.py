"""What training says about its devices, and how workers agree on a precision."""

import logging
import os

import numpy as np
import pytest
import tensorflow as tf

from wsuic_tf import UserError
from wsuic_tf.core.distribution.context import DistributionContext
from wsuic_tf.core.distribution.devices import PRECISIONS


@pytest.mark.skipif(bool(tf.config.list_physical_devices("GPU")), reason="a GPU is in use")
@pytest.mark.parametrize(
    ("exit_status", "visible_devices", "remedy"),
    [(0, None, "tensorflow[and-cuda]"), (0, "-1", "CUDA_VISIBLE_DEVICES='-1'"), (9, None, None)],
)
def test_unused_gpu_is_reported(
    tmp_path, monkeypatch, caplog, exit_status, visible_devices, remedy
):
    program = tmp_path / "nvidia-smi"
    program.write_text(f"#!/bin/sh\necho NVIDIA L4\nexit {exit_status}\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible_devices:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible_devices)
    with caplog.at_level(logging.INFO, "wsuic"):
        DistributionContext.create("float32").log_devices()
    first, *warnings = caplog.messages
    assert first == f"Training on the CPU ({os.process_cpu_count()} cores) in float32"
    assert len(warnings) == bool(remedy)
    assert all("NVIDIA L4 is present" in line and remedy in line for line in warnings)


def test_explicit_float32_disables_tf32():
    tf.config.experimental.enable_tensor_float_32_execution(True)
    DistributionContext.create("float32")
    assert not tf.config.experimental.tensor_float_32_execution_enabled()


def agree_with_other_worker(monkeypatch, requested, resolved):
    """This worker requested `auto` and resolved it to bfloat16."""
    other_votes = np.float32([np.equal(PRECISIONS, name) for name in (requested, resolved)])
    monkeypatch.setattr(DistributionContext, "worker_count", 2)
    monkeypatch.setattr(DistributionContext, "_sum_over_workers", lambda _, own: own + other_votes)
    return DistributionContext(tf.distribute.get_strategy(), "bfloat16")._agree_on_precision("auto")


def test_workers_agree_on_one_precision(monkeypatch):
    assert agree_with_other_worker(monkeypatch, "auto", "bfloat16") == "bfloat16"
    assert agree_with_other_worker(monkeypatch, "auto", "float32") == "float32"
    with pytest.raises(UserError, match="--precision=auto and float16"):
        agree_with_other_worker(monkeypatch, "float16", "float16")
