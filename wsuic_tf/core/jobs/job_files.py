"""The records of a job directory. Importing this does not import TensorFlow."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Annotated, Any, NotRequired, TypedDict

import pydantic

from wsuic_tf.core.io.errors import CorruptFileError, UserError
from wsuic_tf.core.io.files import compute_fingerprint
from wsuic_tf.core.io.migration import DocumentKind
from wsuic_tf.core.io.versions import read_versioned_json, write_versioned_json

JOB_FILE = "job.json"
CONFIG_FILE = "config.yaml"
REPORT_FILE = "report.html"
MODEL_DIRECTORY = "model"
STAGE_FILE = "stage.json"
CHECKPOINT_FILE = "checkpoint.safetensors"
MODEL_FILE = "model.json"
HISTORY_FILE = "history.jsonl"
TIMING_FILE = "timing.json"
RESULTS_FILE = "val_results.json"
VALIDATION_PREFIX = "val/"
_REPORT_MARKER, _REPORT_HEADER_BYTES = b"wsuic-tf report</title>", 4096

type Results = dict[str, dict[str, Any]]
"""What each finished stage returned, by name, in execution order."""
type Curves = dict[str, list[tuple[int, float]]]
"""The (step, value) points of each logged metric."""


def _validate_relative_path(name: str) -> str:
    """Recorded names get deleted, so none may point outside its directory."""
    for path in (PurePosixPath(name), PureWindowsPath(name)):
        if path.anchor or ".." in path.parts or not path.parts:
            raise ValueError(f"{name!r} is not a relative path")
    return name


type RelativePath = Annotated[str, pydantic.AfterValidator(_validate_relative_path)]


class JobRecord(TypedDict):
    stages: list[RelativePath]
    missing_classes: dict[str, list[str]]
    settings: str
    """The resolved recipe, as YAML."""
    config_checksum: str | None
    """Of the config.yaml that `train` last wrote. Any other content is the user's."""
    encoder_revisions: dict[str, str]
    """The commit of each hub encoder."""
    model_files: list[RelativePath]
    """The files that `train` wrote into the job's model directory."""
    config: NotRequired[str | None]
    """The recipe's name or the absolute path of its file, as last given."""
    cache_dir: NotRequired[str]
    """The feature cache that was last used, which a job that starts from this one shares."""
    recipes: NotRequired[dict[str, dict[str, Any]]]
    """The named recipes when the job was created, so that a later release does not change it."""


class StageRecord(TypedDict):
    """Written when a stage starts. `results`, `seconds` and the `files` are added when it ends."""

    inputs: dict[str, Any]
    files: dict[RelativePath, str | None]
    """The SHA-256 of each file that the stage wrote; None where it is unknown."""
    results: NotRequired[dict[str, Any]]
    seconds: NotRequired[float]


_JOB_SCHEMA, _STAGE_SCHEMA = pydantic.TypeAdapter(JobRecord), pydantic.TypeAdapter(StageRecord)


def _write_record(path: Path, record: Mapping[str, Any]) -> None:
    content = json.loads(json.dumps(record))  # The checksum must be that of the parsed file.
    write_versioned_json(path, content | {"checksum": compute_fingerprint(content)})


def _read_record[Record](
    path: Path, kind: DocumentKind, schema: pydantic.TypeAdapter[Record], remedy: str
) -> Record:
    remedy = f"restore it from a backup, or {remedy}"
    try:
        content = read_versioned_json(path, kind)
    except CorruptFileError as error:
        if error.path != path:
            raise
        raise CorruptFileError(path, error.cause, remedy) from error
    del content["format_version"]
    if content.pop("checksum", None) != compute_fingerprint(content):
        raise CorruptFileError(path, "checksum mismatch", remedy)
    try:
        return schema.validate_python(content)
    except pydantic.ValidationError as error:
        field = error.errors()[0]["loc"][0]
        raise CorruptFileError(path, f"missing or invalid field {field!r}", remedy) from error


def is_job_directory(directory: Path) -> bool:
    return (directory / JOB_FILE).is_file()


def read_job(job_dir: Path) -> JobRecord:
    if not is_job_directory(job_dir):
        raise UserError(
            f"{job_dir} is not a job directory; give the --job_dir of `train` or `demo`"
        )
    remedy = f"train in a new --job_dir with --reuse={job_dir}"
    return _read_record(job_dir / JOB_FILE, "job", _JOB_SCHEMA, remedy)


def write_job(job_dir: Path, record: JobRecord) -> None:
    _write_record(job_dir / JOB_FILE, record)


def require_job_or_empty(directory: Path, allowed_paths: Sequence[Path]) -> None:
    """Refuses a directory of other files. `allowed_paths`, such as the data, may be inside it."""
    if is_job_directory(directory):
        read_job(directory)
        return
    for entry in directory.iterdir() if directory.exists() else ():
        is_allowed = any(path.resolve().is_relative_to(entry.resolve()) for path in allowed_paths)
        # Another worker may have created the job since the first check.
        if not (is_allowed or entry.name.startswith(".") or is_job_directory(directory)):
            raise UserError(
                f"{directory} is neither empty nor a job directory; choose another --job_dir"
            )


def is_report_replaceable(job_dir: Path) -> bool:
    """Whether report.html is absent, empty or an earlier report."""
    if not (job_dir / REPORT_FILE).is_file():
        return not (job_dir / REPORT_FILE).exists()
    with (job_dir / REPORT_FILE).open("rb") as file:
        header = file.read(_REPORT_HEADER_BYTES)
    return not header or _REPORT_MARKER in header


def read_stage_record(directory: Path) -> StageRecord | None:
    """Returns None for a stage that has not started."""
    if not (directory / STAGE_FILE).exists():
        return None
    remedy = f"move {directory} away to run the stage again"
    return _read_record(directory / STAGE_FILE, "stage", _STAGE_SCHEMA, remedy)


def write_stage_record(directory: Path, record: StageRecord) -> None:
    _write_record(directory / STAGE_FILE, record)


def read_finished_records(job_dir: Path) -> dict[str, StageRecord]:
    """Returns the record of each finished stage, in execution order."""
    records = {name: read_stage_record(job_dir / name) for name in read_job(job_dir)["stages"]}
    return {name: record for name, record in records.items() if record and "results" in record}


def read_finished_results(job_dir: Path) -> Results:
    return {name: record["results"] for name, record in read_finished_records(job_dir).items()}


def read_curves(directory: Path) -> Curves:
    """Returns what a stage logged up to its last checkpoint."""
    path = directory / HISTORY_FILE
    curves: Curves = {}
    for line_number, line in enumerate(path.read_bytes().splitlines() if path.exists() else (), 1):
        try:
            entry = dict(json.loads(line))
            step = int(entry.pop("step"))
            for name, value in entry.items():
                curves.setdefault(name, []).append((step, float(value)))
        except (ValueError, TypeError, KeyError, OverflowError) as error:
            remedy = "delete it, which loses only the stage's curves"
            raise CorruptFileError(path, f"line {line_number} is invalid", remedy) from error
    return curves
