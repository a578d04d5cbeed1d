"""Fixtures for every test file."""

import gc
import os
import shutil
from pathlib import Path

import pytest

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
# The tests' networks are tiny, so LLVM's optimisations cost far more time than they save.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
# Each core already runs a test process, and the ops are too small to gain from more threads.
os.environ.setdefault("TF_NUM_INTRAOP_THREADS", "1")
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")  # As the commands do.

import tensorflow as tf

from tests.tiny_encoders import write_resnet
from wsuic_tf.core.data.prepare import prepare
from wsuic_tf.demo.synthetic_dataset import SceneFiles, write_scenes

gc.set_threshold(50_000)  # As the commands do: tracing creates millions of long-lived objects.
# Two logical CPUs let tests run MirroredStrategy. This must precede the first op.
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
)

_SLOWEST_FILES = ("test_devices.py", "test_docs.py", "test_pipelines.py", "test_learning.py")


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    """Starts the slowest files first, so that no xdist worker ends the run alone with one."""
    items.sort(key=lambda item: item.path.name not in _SLOWEST_FILES)


@pytest.fixture(autouse=True)
def _freeze_garbage_collector() -> None:
    """Each test would otherwise trace more slowly than the last."""
    gc.freeze()


@pytest.fixture(scope="session")
def shared_data() -> Path:
    """The real photos and sample files, which lie beside the checkout."""
    directory = Path(__file__).parents[2] / "shared" / "data"
    if not directory.is_dir():
        pytest.skip(f"the real data is not at {directory}")
    return directory


@pytest.fixture(scope="session")
def tiny_resnet(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """A seeded ResNet checkpoint for 64-pixel images, with widths 8, 8, 16, 24 and 32."""
    return write_resnet(tmp_path_factory.mktemp("tiny_resnet"))


@pytest.fixture(scope="session")
def scenes(tmp_path_factory: pytest.TempPathFactory) -> SceneFiles:
    """24 synthetic scenes to train on, of which 8 have captions, and 8 to validate on."""
    return write_scenes(tmp_path_factory.mktemp("scenes") / "scenes", 24, 8, described=8, size=64)


@pytest.fixture(scope="session")
def scene_data(tmp_path_factory: pytest.TempPathFactory, scenes: SceneFiles) -> Path:
    """A data directory that either method can train on."""
    return prepare(
        tmp_path_factory.mktemp("scene_data"),
        scenes.train,
        sentences=scenes.sentences,
        captions=scenes.captions,
        objects=scenes.objects,
        relations=scenes.relations,
        val_images=scenes.val,
        val_captions=scenes.val_captions,
    ).directory


@pytest.fixture(scope="session")
def format1_directory(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """What format version 1 stored; see fixtures/README.md. Copy whatever a test changes."""
    directory = tmp_path_factory.mktemp("format1")
    shutil.unpack_archive(Path(__file__).parent / "fixtures/format1.tar.xz", directory)
    return directory
