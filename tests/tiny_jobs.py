"""Settings that shrink any recipe to seconds, and helpers for the jobs that they make."""

import functools
from pathlib import Path

import numpy as np
import safetensors.numpy
import tensorflow as tf

_SHARED = {
    "emb_dim": 16,
    "mem_dim": 16,
    "heads": 2,
    "refiner_layers": 1,
    "decoder_layers": 1,
    "batch_size": 4,
    "image_batch_size": 4,
    "max_steps": 2,
    "samples": 2,
    "max_caption_length": 12,
    "validation.max_images": 8,
}
_OWN = {
    "wsuic": {
        "irnet.max_images": 8,
        "cam_size": 64,
        "crop_size": 48,
        "pair_radius": 2,
        "walk_radius": 2,
        "graph_width": 8,
        "node_channels": 2,
        "drawn_captions": 2,
    },
    "cprc": {"classifier_width": 16, "undescribed_batch_size": 4, "views": 2},
}


def build_tiny_overrides(method: str, encoder: Path, **other_settings: object) -> dict[str, object]:
    """Overrides for `train`. In `other_settings`, a double underscore stands for a dot."""
    own = {key.replace("__", "."): value for key, value in other_settings.items()}
    return {**_SHARED, **_OWN[method], "name": str(encoder), **own}


@functools.cache  # A second strategy in one process would reuse the first one's collective keys.
def get_two_device_strategy() -> tf.distribute.Strategy:
    return tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])


def format_flags(overrides: dict[str, object]) -> list[str]:
    return [f"--set={key}={value}" for key, value in overrides.items()]


def read_stage_weights(stage_dir: Path) -> dict[str, np.ndarray]:
    return {
        f"{path.stem}/{name}": value
        for path in stage_dir.glob("*.safetensors")
        for name, value in safetensors.numpy.load_file(path).items()
    }


def assert_same_weights(first: Path, second: Path, tolerance: float = 0.0) -> None:
    actual, expected = read_stage_weights(first), read_stage_weights(second)
    assert actual.keys() == expected.keys() and actual
    for name, value in actual.items():
        np.testing.assert_allclose(value, expected[name], 0, tolerance, err_msg=f"{first} {name}")
