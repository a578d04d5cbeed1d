"""Runs a model directory through a LiteRT file that its first use writes to a per-user cache.

Later uses import no TensorFlow, which would take most of the time that one photo needs.
"""

import contextlib
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import platformdirs

from wsuic_tf.core.distribution.hardware import cpu_has_bfloat16, may_have_gpu
from wsuic_tf.core.encoders.litert.runtime import is_litert_installed
from wsuic_tf.core.io.console import log
from wsuic_tf.core.io.errors import UserError
from wsuic_tf.core.io.files import (
    compute_file_checksum,
    compute_fingerprint,
    remove_temporary_paths,
)
from wsuic_tf.core.jobs.caption_options import CaptionOptions
from wsuic_tf.core.serving.litert.model_file import LITERT_SUFFIX
from wsuic_tf.core.serving.litert.predictor import LiteRtPredictor
from wsuic_tf.core.serving.local_predictor import LocalPredictor
from wsuic_tf.core.serving.predictor import Prediction

if TYPE_CHECKING:
    import keras

_PACKAGE_NAME = "wsuic-tf"
_LOCK_FILE = "conversion.lock"
_MAX_CACHED_FILES = 2  # Two environments with different releases can alternate.
_MIN_BFLOAT16_IMAGES = 100
"""From this many images on, TensorFlow's bfloat16 kernels repay its start-up."""


class CachedPredictor(LiteRtPredictor):
    """Switches to the Keras models of `directory` once a caller needs them."""

    def __init__(self, path: Path, directory: Path, precision: str) -> None:
        super().__init__(path)
        self._directory, self._precision = directory, precision
        self._keras_predictor: LocalPredictor | None = None

    @property
    def encoder(self) -> keras.Model | None:
        return self._load_keras_predictor().encoder

    @property
    def captioner(self) -> keras.Model:
        return self._load_keras_predictor().captioner

    def save(self, directory: str | Path) -> Path:
        return self._load_keras_predictor().save(directory)

    def prepare_run(self, image_count: int) -> None:
        if image_count >= _MIN_BFLOAT16_IMAGES and self._precision == "auto" and cpu_has_bfloat16():
            self._load_keras_predictor()

    def _load_keras_predictor(self) -> LocalPredictor:
        if self._keras_predictor is None:
            from wsuic_tf.core.serving import inference  # Imports TensorFlow.

            self._keras_predictor = inference.load(self._directory, self._precision)
            self.batch_size = self._keras_predictor.batch_size
        return self._keras_predictor

    def _compute_fingerprint(self) -> str:
        if self._keras_predictor:
            return self._keras_predictor._compute_fingerprint()
        return super()._compute_fingerprint()

    def _predict_batch(
        self, batch: Sequence[np.ndarray], options: CaptionOptions
    ) -> Sequence[Prediction]:
        if self._keras_predictor:
            return self._keras_predictor._predict_batch(batch, options)
        return super()._predict_batch(batch, options)


def load_through_cache(directory: Path, precision: str) -> CachedPredictor | None:
    """Returns None where TensorFlow should run the model in `directory` instead."""
    if precision not in ("auto", "float32") or may_have_gpu() or not is_litert_installed():
        return None
    path = compute_cache_path(directory)
    try:
        with contextlib.suppress(UserError):  # The file is missing or corrupt.
            return CachedPredictor(path, directory, precision)
        return _convert_once(path, directory, precision)
    except OSError as error:
        log.warning("cannot use the cache %s (%s); using TensorFlow", path.parent, error.strerror)
        return None


def compute_cache_path(directory: Path) -> Path:
    """The model's own files identify its encoder, by a digest of the weights."""
    checksums = {path.name: compute_file_checksum(path) for path in directory.iterdir()}
    key = compute_fingerprint([checksums, metadata.version(_PACKAGE_NAME)])
    cache_directory = platformdirs.user_cache_path(_PACKAGE_NAME, appauthor=False)
    return cache_directory / "litert" / f"{key}{LITERT_SUFFIX}"


def _convert_once(path: Path, directory: Path, precision: str) -> CachedPredictor:
    """Waits for any other process's conversion, and converts unless that one wrote `path`."""
    import filelock

    path.parent.mkdir(parents=True, exist_ok=True)
    log.info("Converting the model to %s, once, so that later runs start faster", path)
    with filelock.FileLock(path.with_name(_LOCK_FILE)):
        with contextlib.suppress(UserError):
            return CachedPredictor(path, directory, precision)
        from wsuic_tf.core.jobs.stored_model import CaptionModel  # Imports TensorFlow.
        from wsuic_tf.core.serving.litert.conversion import write_litert_file

        remove_temporary_paths(path.parent)
        write_litert_file(CaptionModel.load(directory, "float32"), path, "float32")
        _remove_oldest_files(path)
        return CachedPredictor(path, directory, precision)


def _remove_oldest_files(current_path: Path) -> None:
    other_paths = set(current_path.parent.glob(f"*{LITERT_SUFFIX}")) - {current_path}
    newest_first = sorted(other_paths, key=lambda path: -path.stat().st_mtime)
    for path in newest_first[_MAX_CACHED_FILES - 1 :]:
        with contextlib.suppress(PermissionError):  # Windows: another process has it mapped.
            path.unlink()
