"""Synthetic labels, and the checks that all four recognition networks share."""

import types

import keras
import numpy as np
import tensorflow as tf

from tests.core.training.regression import create_job
from tests.gpu_kernels import find_ops_without_gpu_kernel
from tests.tiny_jobs import assert_same_weights
from wsuic_tf.core.io.weights import get_named_weights
from wsuic_tf.core.training.multilabel import LabeledImages
from wsuic_tf.core.training.trainer import Trainer

SGD_SETTINGS = {"optimizer": "sgd", "max_steps": 2, "warmup_steps": 0, "batch_size": 4}
"""SGD preserves the size of each gradient, which Adam would hide."""


def create_labeled_images(targets, images=()):
    """`targets` is multi-hot [N, C], and `images` holds encoded bytes."""
    split = types.SimpleNamespace(
        with_objects=np.arange(len(targets)),
        digests=[f"{index:05d}" for index in range(len(targets))],
        annotations=[{"objects": row} for row in targets],
        images=[{"image": data} for data in images],
    )
    concepts = types.SimpleNamespace(names=list(map(str, range(targets.shape[1]))))
    return LabeledImages(types.SimpleNamespace(objects=concepts, split=lambda _: split), "objects")


def assert_xla_matches_uncompiled(train, stage, directory, monkeypatch, device_count=1):
    """Also checks the uncompiled step for GPU kernels and host callbacks. Calls `train(job)`."""
    graphs = []

    def record_graph(trainer, iterator, step_count, run_steps=Trainer.run_steps):
        graphs.append(trainer.train_step.get_concrete_function(iterator))
        return run_steps(trainer, iterator, step_count)

    monkeypatch.setattr(Trainer, "run_steps", record_graph)
    train(create_job(directory / "uncompiled"))
    train(create_job(directory / "compiled", device_count, jit_compile=True))
    assert_same_weights(directory / "uncompiled" / stage, directory / "compiled" / stage, 2e-5)
    assert b"_XlaMustCompile" in graphs[-1].graph.as_graph_def().SerializeToString()
    if tf.test.is_built_with_gpu_support():
        assert find_ops_without_gpu_kernel(graphs[0]) <= {"IteratorGetNext", "Timestamp"}


def assert_keras_round_trip(model, inputs, directory, layer_name):
    """Randomises the trainable weights first, since some start at zero."""
    random = np.random.default_rng(0)
    for weight in model.trainable_weights:
        weight.assign(weight + random.normal(0, 0.05, weight.shape).astype(np.float32))
    lines = []
    model.summary(print_fn=lambda text, **_: lines.append(text))
    assert layer_name in "".join(lines)
    model.save(directory / "model.keras")
    loaded = keras.saving.load_model(directory / "model.keras")
    assert list(get_named_weights(loaded)) == list(get_named_weights(model))
    assert len(loaded.trainable_weights) == len(model.trainable_weights)
    tf.nest.map_structure(np.testing.assert_array_equal, loaded(inputs), model(inputs))
