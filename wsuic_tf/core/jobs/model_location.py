"""Finds the model that `--model` or `init_from` names. Does not import TensorFlow."""

import re
from pathlib import Path

from wsuic_tf.core.io.console import log
from wsuic_tf.core.io.errors import UserError
from wsuic_tf.core.io.outputs import PathLike, expand_path
from wsuic_tf.core.jobs.job_files import MODEL_DIRECTORY, MODEL_FILE

BUILTIN_MODEL = "builtin"
"""The name of the model that comes with the package. Write `./builtin` for a directory."""
_BUILTIN_DIRECTORY = Path(__file__).resolve().parents[2] / "builtin_model"
_HUB_PREFIX = "hf:/"  # `Path` reduces the two slashes to one.
_HUB_URL = re.compile(r"hf://?(?P<repository>[\w.-]+/[\w.-]+)(@(?P<revision>\S+?))?/?")
# A model directory holds data only. A SavedModel is a program, so it is never downloaded.
_MODEL_PATTERNS = ["*.json", "*.txt", "*.safetensors", "*.model", "README.md"]


def resolve_model_path(model: PathLike) -> Path:
    """Expands `~`, or downloads `hf://USER/REPO[@REVISION]` and returns its cached directory."""
    if model == BUILTIN_MODEL:
        return _BUILTIN_DIRECTORY
    name = str(model).replace("\\", "/")
    if not name.startswith(_HUB_PREFIX):
        return expand_path(model)
    if not (url := _HUB_URL.fullmatch(name)):
        raise UserError(f"{model} is invalid; write hf://USER/REPO or hf://USER/REPO@REVISION")
    # The first request is small, so that another kind of model fails before its weights arrive.
    repository, revision = url["repository"], url["revision"]
    if not (_download_snapshot(repository, revision, [MODEL_FILE]) / MODEL_FILE).is_file():
        raise UserError(
            f"hf://{repository} has no {MODEL_FILE} at its top level; "
            "upload the content of a job's model directory"
        )
    log.info("Loading hf://%s", repository)
    return _download_snapshot(repository, revision, _MODEL_PATTERNS)


def find_model_directory(model: PathLike) -> Path:
    """The model directory itself, that of a job or a stage, or that of a hub repository."""
    path = resolve_model_path(model)
    if not path.is_dir():
        raise UserError(f"there is no directory {path}; give the --job_dir of a finished `train`")
    return path if (path / MODEL_FILE).is_file() else path / MODEL_DIRECTORY


def _download_snapshot(repository: str, revision: str | None, patterns: list[str]) -> Path:
    """Without a network, `snapshot_download` returns the cached snapshot, if there is one."""
    import huggingface_hub
    from huggingface_hub import errors
    from huggingface_hub.utils import httpx

    try:
        return Path(
            huggingface_hub.snapshot_download(
                repository, revision=revision, allow_patterns=patterns
            )
        )
    except (errors.LocalEntryNotFoundError, errors.HFValidationError, httpx.HTTPError) as error:
        raise UserError(
            f"revision {revision or 'main'} of hf://{repository} could not be downloaded "
            f"({type(error).__name__}); check the name and the network, and for a private "
            "repository run `hf auth login`"
        ) from error
