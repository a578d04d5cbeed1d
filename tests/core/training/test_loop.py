"""The training loop, on a linear model."""

import dataclasses
import functools

import numpy as np
import pytest
import tensorflow as tf

from tests.core.training.regression import CONFIG, create_job, create_regression_task, train_weights
from wsuic_tf import UserError
from wsuic_tf.core.captioners.token_selection import sample_tokens
from wsuic_tf.core.data import input_pipeline
from wsuic_tf.core.data.input_pipeline import Stream
from wsuic_tf.core.io.console import log
from wsuic_tf.core.io.weights import read_arrays
from wsuic_tf.core.jobs.job_files import CHECKPOINT_FILE
from wsuic_tf.core.training.loop import train_task

WITHOUT_DROPOUT = functools.partial(create_regression_task, keep_prob=1)


def test_regression_recovers_its_coefficients(tmp_path):
    weights = train_weights(create_job(tmp_path), WITHOUT_DROPOUT, max_steps=200)
    np.testing.assert_allclose(weights, [3, 0, 0, 0], atol=0.02)
    assert not list(tmp_path.rglob("*.tfrecord"))


@pytest.mark.parametrize("device_count", [1, 2])
def test_step_is_traced_once_while_sequence_lengths_vary(tmp_path, device_count):
    traced_shapes = []

    def create_task():
        task = create_regression_task()
        sequences = Stream(
            np.arange(1, 17),
            lambda lengths: ({"tokens": np.ones(length, np.int32)} for length in lengths),
            trimmed_axes={"tokens": -1},
        )

        def compute_losses(batch, step):
            traced_shapes.append(batch["tokens"].shape.as_list())
            return task.compute_losses(batch, step)

        streams = {**task.streams, "sequences": sequences}
        return dataclasses.replace(task, streams=streams, compute_losses=compute_losses)

    train_weights(create_job(tmp_path, device_count), create_task)
    assert traced_shapes == [[4 // device_count, None]] * device_count


@pytest.mark.parametrize("jit_compile", [False, True])
def test_two_devices_match_one_with_clipping(tmp_path, jit_compile):
    settings = {"optimizer": "sgd", "clip_norm": 0.5, "clip_value": 2.0, "average_decay": 0.5}
    expected = train_weights(create_job(tmp_path / "one"), WITHOUT_DROPOUT, **settings)
    job = create_job(tmp_path / "two", 2, jit_compile=jit_compile)
    np.testing.assert_allclose(train_weights(job, WITHOUT_DROPOUT, **settings), expected, atol=1e-6)


def test_replicas_sample_different_masks_and_tokens(tmp_path):
    draws = []

    def create_task():
        task = create_regression_task()

        def compute_losses(batch, step):
            mask = step.rng.apply_dropout(tf.ones(64), 0.5)
            tokens = sample_tokens(tf.zeros([64, 50]), step.rng)
            tf.numpy_function(lambda *values: draws.append(values), [mask, tokens], [])
            return task.compute_losses(batch, step)

        return dataclasses.replace(task, compute_losses=compute_losses)

    train_weights(create_job(tmp_path, 2), create_task, max_steps=2)
    for kind in zip(*draws, strict=True):
        assert len({values.tobytes() for values in kind}) == 4


def interrupt_after_first_checkpoint(job, **settings):
    with pytest.raises(UserError, match="not finite at step 8"):
        train_weights(job, lambda: create_regression_task(nan_step=6), **settings)
    return job.get_stage_directory("stage") / CHECKPOINT_FILE


@pytest.mark.parametrize("max_cached_bytes", [0, 2**20], ids=["streamed", "cached"])
def test_resumed_weights_match_uninterrupted_run(tmp_path, monkeypatch, max_cached_bytes):
    monkeypatch.setattr(input_pipeline, "MAX_CACHED_BYTES", max_cached_bytes)
    job, settings = create_job(tmp_path / "resumed"), {"average_decay": 0.5}
    interrupt_after_first_checkpoint(job, **settings)
    # Step 2 would fail now, so only a resumed run can finish.
    resumed = train_weights(job, lambda: create_regression_task(nan_step=2), **settings)
    np.testing.assert_array_equal(resumed, train_weights(create_job(tmp_path), **settings))


def test_corrupt_checkpoint_restarts_the_stage(tmp_path, caplog):
    job = create_job(tmp_path / "corrupt")
    checkpoint = interrupt_after_first_checkpoint(job)
    content = bytearray(checkpoint.read_bytes())
    content[-3] ^= 1
    checkpoint.write_bytes(content)
    np.testing.assert_array_equal(train_weights(job), train_weights(create_job(tmp_path)))
    assert f"{checkpoint} is corrupt (checksum mismatch)" in caplog.text


@pytest.mark.parametrize("device_count", [1, 2])
def test_float16_lowers_the_loss_scale_until_gradients_fit(tmp_path, device_count):
    def create_task():
        return create_regression_task(keep_prob=1, precision="float16", input_scale=10.0)

    job = create_job(tmp_path, device_count, "float16")
    weights = train_weights(job, create_task, max_steps=200, save_checkpoint_steps=200)
    np.testing.assert_allclose(weights[:3], [3, 0, 0], atol=0.05)
    _, metadata = read_arrays(tmp_path / "stage" / CHECKPOINT_FILE)
    assert metadata["loss_scales"]["optimizer_0/dynamic_scale"] < 2**10


def test_initial_weights_are_kept_when_no_checkpoint_beats_them(tmp_path):
    kernels = []

    def create_task():
        task = create_regression_task()

        def validate():
            kernels.append(task.models["linear"].kernel.numpy().ravel())
            return {"score": -len(kernels)}

        return dataclasses.replace(task, validate=validate, validate_initial=True)

    np.testing.assert_array_equal(train_weights(create_job(tmp_path), create_task)[:3], kernels[0])
    assert len(kernels) == 4 and (kernels[-1] != kernels[0]).all()


@pytest.mark.parametrize(
    ("later_scores", "best_step"), [([1.01, 0.99, 0.9], 4), ([0.99, 0.9, 0.9], 0)]
)
def test_initial_weights_compete_with_the_checkpoints(tmp_path, later_scores, best_step):
    scores = iter([1.0, *later_scores])
    changes = {"validate": lambda: {"score": next(scores)}, "validate_initial": True}

    def create_task():
        return dataclasses.replace(create_regression_task(), **changes)

    assert train_task(create_job(tmp_path), "stage", create_task, CONFIG)[1]["step"] == best_step


def test_log_has_scaled_metric_and_time_estimate(tmp_path, monkeypatch):
    lines = []
    monkeypatch.setattr(log, "info", lambda message, *values: lines.append(message % values))
    metrics = {"score": 3.157, "CIDEr": 3.157}
    train_weights(
        create_job(tmp_path),
        lambda: dataclasses.replace(create_regression_task(), validate=lambda: metrics),
    )
    assert lines[0].startswith("Estimated time left: ")
    assert lines[-1] == "stage step 12: CIDEr-D 315.7"
