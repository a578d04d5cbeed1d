"""Both methods on two logical devices, under XLA, and on two worker processes."""

import contextlib
import json
import shutil
import signal
import socket
import time
import types

import pytest
import tensorflow as tf

import cprc_tf
import wsuic_tf
from tests.gpu_kernels import find_ops_without_gpu_kernel
from tests.subcommands import CommandProcess
from tests.tiny_jobs import (
    assert_same_weights,
    build_tiny_overrides,
    format_flags,
    get_two_device_strategy,
)
from wsuic_tf.core.captioners import decoding
from wsuic_tf.core.distribution import context
from wsuic_tf.core.distribution.rng import StatelessRng
from wsuic_tf.core.jobs.job_files import read_curves
from wsuic_tf.core.training.trainer import Trainer

TRAIN_FUNCTIONS = {"wsuic": wsuic_tf.train, "cprc": cprc_tf.train}
HOST_OPS = {"IteratorGetNext", "PyFuncStateless", "Timestamp"}


def use_two_devices(monkeypatch):
    monkeypatch.setattr(context, "_get_default_strategy", get_two_device_strategy)


def select_by_rank(logits, rng):
    """Replaces sampling: an image's first caption takes the best token, its second the next."""
    ranks = tf.range(tf.shape(logits)[0]) % 2
    return tf.gather(tf.math.top_k(logits, 2).indices, ranks, batch_dims=1)


@pytest.fixture(scope="module", params=list(TRAIN_FUNCTIONS))
def reference(request, tmp_path_factory, scene_data, tiny_resnet):
    """An uncompiled job on one device: its directory, its traced steps, and how to repeat it."""
    method, directory, graphs = request.param, tmp_path_factory.mktemp("reference"), []
    # Replicas draw their own random numbers, so randomness is removed. SGD preserves the size of
    # each gradient, which Adam would hide.
    settings = {"keep_prob": 1, "feature_keep_prob": 1, "optimizer": "sgd", "clip_norm": 0.5}
    settings |= {"lr": 0.5, "warmup_steps": 0, "use_captions": False, "save_summary_steps": 1}
    settings |= {"max_caption_length": 8}  # A single length bucket.
    if method == "wsuic":
        settings |= {"graph_keep_prob": 1, "appearance_keep_prob": 1, "gen_lr": 0.5, "dis_lr": 0.5}
    else:
        settings |= {"word_samples": 2, "use_self_critical": True, "use_warmup": False}
        settings |= {"architecture": "lstm"}

    def train_job(job_dir, **more_settings):
        overrides = build_tiny_overrides(method, tiny_resnet, **settings, **more_settings)
        with pytest.MonkeyPatch.context() as monkeypatch:
            monkeypatch.setattr(decoding, "sample_tokens", select_by_rank)
            monkeypatch.setattr(StatelessRng, "sample_normal", lambda _, *shape: tf.ones(shape))
            TRAIN_FUNCTIONS[method](scene_data, job_dir, None, overrides, precision="float32")

    def record_graph(trainer, iterator, step_count, run_steps=Trainer.run_steps):
        graphs.append(trainer.train_step.get_concrete_function(iterator))
        return run_steps(trainer, iterator, step_count)

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(Trainer, "run_steps", record_graph)
        train_job(directory)
    stages = [path.name for path in directory.iterdir() if path.is_dir() and read_curves(path)]
    assert len(stages) >= {"wsuic": 8, "cprc": 2}[method]
    return types.SimpleNamespace(directory=directory, stages=stages, graphs=graphs, train=train_job)


def assert_same_updates(reference, job_dir, **settings):
    if "irnet" in reference.stages:  # A rounding error can move a mask's pixel.
        shutil.copytree(reference.directory / "instances", job_dir / "instances")
        shutil.copy(reference.directory / "job.json", job_dir)
    reference.train(job_dir, **settings)
    for stage in reference.stages:
        assert_same_weights(reference.directory / stage, job_dir / stage, 2e-4)
        # The second step's losses show the first update, even where the initial weights were kept.
        actual = read_curves(job_dir / stage)
        for term, points in read_curves(reference.directory / stage).items():
            expected = pytest.approx(points[-1], rel=1e-3, abs=1e-4)
            assert actual[term][-1] == expected, f"{stage} {term}"


def test_two_devices_match_one_in_every_stage(reference, tmp_path, monkeypatch):
    use_two_devices(monkeypatch)
    assert_same_updates(reference, tmp_path)


def test_xla_matches_uncompiled_in_every_stage(reference, tmp_path):
    assert_same_updates(reference, tmp_path, xla=True)


def test_training_steps_have_gpu_kernels(reference):
    assert set().union(*map(find_ops_without_gpu_kernel, reference.graphs)) <= HOST_OPS


@contextlib.contextmanager
def start_workers(arguments):
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        cluster = {"worker": [f"127.0.0.1:{each.getsockname()[1]}" for each in (a, b)]}

    def create_worker(index):
        config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
        return CommandProcess(["cprc", "train", *arguments], environment={"TF_CONFIG": config})

    with create_worker(0) as chief, create_worker(1) as other:
        yield chief, other


def test_two_workers_resume_after_a_kill_and_match_two_devices(
    tmp_path, monkeypatch, scene_data, tiny_resnet
):
    settings = {"max_steps": 60, "save_checkpoint_steps": 10, "architecture": "lstm"}
    overrides = build_tiny_overrides("cprc", tiny_resnet, use_self_critical=False, **settings)
    directories = [
        f"--data_dir={scene_data}",
        f"--job_dir={tmp_path}/job",
        f"--cache_dir={tmp_path}/c",
    ]
    arguments = [
        *directories,
        "--config=supervised",
        "--precision=float32",
        *format_flags(overrides),
    ]
    stage = tmp_path / "job" / "cross_entropy"
    with start_workers(arguments) as (chief, other):
        while not (stage / "checkpoint.safetensors").exists():
            assert chief.is_running(), chief.read_output()
            time.sleep(0.005)
        other.send_signal(signal.SIGKILL)
    with start_workers(arguments) as processes:
        statuses, logs = zip(*(process.wait_for_exit() for process in processes), strict=True)
        assert statuses == (0, 0), logs
    assert all("resuming at step" in log for log in logs)
    use_two_devices(monkeypatch)
    cprc_tf.train(scene_data, tmp_path / "local", "supervised", overrides, precision="float32")
    assert_same_weights(stage, tmp_path / "local" / "cross_entropy", 1e-4)
