"""A pretrained network's files, from the Hugging Face hub or a local directory."""

import contextlib
import functools
import hashlib
import itertools
import json
import re
import shutil
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401 (registers bfloat16, which some checkpoints hold, with NumPy)
import numpy as np
import safetensors

from wsuic_tf.core.io.console import log
from wsuic_tf.core.io.errors import CorruptFileError, UserError
from wsuic_tf.core.io.files import write_atomically

_CONFIG = "config.json"
_WEIGHTS = "model.safetensors"
_WEIGHTS_INDEX = "model.safetensors.index.json"
_SUFFIXES = (".json", ".safetensors", ".model")
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_BLOCK_ROWS = 8192
_COMMIT = re.compile("[0-9a-f]{40}")
REMEDY = "delete it and download it again"


class Checkpoint:
    """Reads configuration and tensors by name. Nothing is read or downloaded before its use."""

    def __init__(self, name: str, revision: str | None = None) -> None:
        """`revision` is a hub commit, tag or branch. A local directory ignores it."""
        self.name = name
        self._revision = revision
        self._directory = _find_local_directory(name)
        if self._directory is None and not _HUB_NAME.fullmatch(name):
            raise UserError(
                f"the encoder {name!r} is neither a directory nor a hub name such as "
                "timm/resnet50.a1_in1k"
            )

    @functools.cached_property
    def commit(self) -> str | None:
        """The hub commit that every file is read from; None for a local directory."""
        if self._directory is not None:
            return None
        if self._revision and _COMMIT.fullmatch(self._revision):
            return self._revision
        return self._require_file(_CONFIG, self._revision).parent.name

    def list_cached_commits(self) -> list[str]:
        """The commits whose configuration and weights are in the hub cache."""
        if self._directory is not None:
            return []
        from huggingface_hub import constants, file_download

        repository = file_download.repo_folder_name(repo_id=self.name, repo_type="model")
        return [
            path.parent.name
            for path in sorted(Path(constants.HF_HUB_CACHE, repository).glob(f"*/*/{_CONFIG}"))
            if any(path.with_name(name).is_file() for name in (_WEIGHTS, _WEIGHTS_INDEX))
        ]

    def get_file(self, file_name: str) -> Path:
        return self._require_file(file_name, self.commit)

    @functools.cached_property
    def config(self) -> dict[str, Any]:
        return _read_json_object(self.get_file(_CONFIG))

    @functools.cached_property
    def digests(self) -> list[str]:
        """SHA-256 of each weight file, so a local copy equals its original on the hub."""
        return [_get_blob_digest(path) or _compute_sha256(path) for path in self._weight_files]

    def __contains__(self, key: str) -> bool:
        return key in self._readers

    def __getitem__(self, key: str) -> np.ndarray:
        """A tensor, in float32."""
        return self._get_reader(key).get_tensor(key).astype(np.float32, copy=False)

    def iterate_row_blocks(self, key: str) -> Iterator[tuple[int, np.ndarray]]:
        """A large tensor's consecutive blocks of rows, each with the index of its first row."""
        row_count = self.get_shape(key)[0]
        for start in range(0, row_count, _BLOCK_ROWS):
            # Pages stay resident for as long as their file is mapped, so each block maps it anew.
            with _open_weights(self._readers[key][0]) as reader:
                yield start, reader.get_slice(key)[start : min(start + _BLOCK_ROWS, row_count)]

    def get_shape(self, key: str) -> list[int]:
        return self._get_reader(key).get_slice(key).get_shape()

    def count_layers(self, key_pattern: str) -> int:
        """How many consecutive indices, from 0, give a tensor's key in `key_pattern`'s `{}`."""
        return next(index for index in itertools.count() if key_pattern.format(index) not in self)

    @contextlib.contextmanager
    def verify_in_background(self) -> Iterator[None]:
        """Hashes downloaded weight files on another thread while the block converts them.

        On exit, raises `CorruptFileError` if a downloaded file differs from the hub's SHA-256.
        """
        with ThreadPoolExecutor(1) as executor:
            verification = executor.submit(_verify_blobs, self._weight_files)
            try:
                yield
            finally:  # Corruption is also the cause to report for an error in the block.
                verification.result()

    def _get_reader(self, key: str) -> Any:
        if key not in self:
            raise UserError(
                f"{self._weight_files[0]} lacks the tensor {key}, which its {_CONFIG} requires; "
                "use the files of one complete checkpoint"
            )
        return self._readers[key][1]

    @functools.cached_property
    def _weight_files(self) -> list[Path]:
        # The disk is searched for both layouts first, so a downloaded model needs no network.
        for find_file in (self._find_on_disk, self._download_file):
            if path := find_file(_WEIGHTS, self.commit):
                return [path]
            if path := find_file(_WEIGHTS_INDEX, self.commit):
                shard_names = set(_read_json_object(path).get("weight_map", {}).values())
                return [self.get_file(shard_name) for shard_name in sorted(shard_names)]
        raise UserError(
            f"the encoder {self.name} has no {_WEIGHTS}; save its weights as safetensors"
        )

    @functools.cached_property
    def _readers(self) -> dict[str, tuple[Path, Any]]:
        """Each tensor's file and its open reader."""
        readers: dict[str, tuple[Path, Any]] = {}
        for path in self._weight_files:
            reader = _open_weights(path)
            readers |= dict.fromkeys(reader.keys(), (path, reader))
        return readers

    def _require_file(self, file_name: str, revision: str | None) -> Path:
        for find_file in (self._find_on_disk, self._download_file):
            if path := find_file(file_name, revision):
                return path
        raise UserError(f"the encoder {self.name} has no {file_name}; use a complete checkpoint")

    def _find_on_disk(self, file_name: str, revision: str | None) -> Path | None:
        if self._directory is not None:
            path = self._directory / file_name
            return path if path.is_file() else None
        import huggingface_hub

        try:
            cached = huggingface_hub.try_to_load_from_cache(self.name, file_name, revision=revision)
        except ValueError as error:
            raise UserError(
                f"the encoder {self.name!r} is neither a directory nor a valid hub name"
            ) from error
        return Path(cached) if isinstance(cached, str) else None

    def _download_file(self, file_name: str, revision: str | None) -> Path | None:
        """None if the model has no such file."""
        if self._directory is not None:
            return None
        import huggingface_hub
        from huggingface_hub import errors
        from huggingface_hub.utils import httpx

        log.info("Downloading %s of %s", file_name, self.name)
        try:
            return Path(huggingface_hub.hf_hub_download(self.name, file_name, revision=revision))
        except errors.RemoteEntryNotFoundError:
            return None
        except (errors.LocalEntryNotFoundError, httpx.HTTPError) as error:
            raise UserError(
                f"the encoder {self.name} is not a local directory, and its revision "
                f"{revision or 'main'} could not be downloaded ({type(error).__name__}); check the "
                f"name and the network, or give a directory holding {_CONFIG} and {_WEIGHTS}"
            ) from error


def copy_local_checkpoint(name: str, output_directory: Path) -> None:
    """Copies the encoder `name` if it is a local directory; a hub encoder is left in its cache."""
    if source_directory := _find_local_directory(name):
        with write_atomically(output_directory) as temporary_directory:
            temporary_directory.mkdir()
            for path in source_directory.iterdir():
                if path.suffix in _SUFFIXES and path.is_file():
                    shutil.copyfile(path, temporary_directory / path.name)


def _find_local_directory(name: str) -> Path | None:
    directory = Path(name).expanduser()
    return directory if directory.is_dir() else None


def _open_weights(path: Path) -> Any:
    try:
        return safetensors.safe_open(path, "numpy")
    except (OSError, safetensors.SafetensorError) as error:
        raise CorruptFileError(path, error, REMEDY) from error


def _read_json_object(path: Path) -> dict[str, Any]:
    try:
        document = json.loads(path.read_bytes())
    except ValueError as error:
        raise CorruptFileError(path.resolve(), f"not valid JSON: {error}", REMEDY) from error
    if not isinstance(document, dict):
        raise CorruptFileError(path.resolve(), "it does not hold a JSON object", REMEDY)
    return document


def _get_blob_digest(path: Path) -> str | None:
    """The hub cache links each large file to a blob that is named after its SHA-256."""
    blob = path.readlink() if path.is_symlink() else path
    is_blob = blob.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", blob.name)
    return blob.name if is_blob else None


def _verify_blobs(paths: list[Path]) -> None:
    for path in paths:
        if (expected := _get_blob_digest(path)) and _compute_sha256(path) != expected:
            raise CorruptFileError(path.resolve(), "SHA-256 mismatch", REMEDY)


def _compute_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
