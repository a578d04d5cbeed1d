"""Compares a job directory with the stages of a run. Reads and verifies; never writes."""

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path

from wsuic_tf.core.io.errors import CorruptFileError, UserError
from wsuic_tf.core.io.files import compute_file_checksum
from wsuic_tf.core.io.migration.job_directory import recover_checksums
from wsuic_tf.core.jobs.job_files import (
    CHECKPOINT_FILE,
    HISTORY_FILE,
    StageRecord,
    is_job_directory,
    read_finished_records,
    read_job,
    read_stage_record,
)
from wsuic_tf.core.jobs.published_model import find_model_stage
from wsuic_tf.core.jobs.stage_files import build_damage_error, find_damaged_files, is_optional_file
from wsuic_tf.core.jobs.stage_inputs import Stage, StageInputs, describe_changes
from wsuic_tf.core.settings.recipes import NamedRecipes


@dataclasses.dataclass(frozen=True)
class RunOptions:
    stages: Sequence[str] = ()
    """Run only these; the stages that they need must be finished."""
    overwrite: bool = False
    """Discard the stages that are damaged or were made from other data or settings."""
    reuse: Sequence[Path] = ()
    """Other job directories, whose finished stages are copied where the inputs are equal."""
    config_paths: Sequence[Path] = ()
    """The resolved paths of the recipe's files, which must not be written."""
    config: str | None = None
    recipes: NamedRecipes = dataclasses.field(default_factory=dict)
    """This and `config` are stored in the `JobRecord`."""


@dataclasses.dataclass
class RunPlan:
    finished: dict[str, StageRecord] = dataclasses.field(default_factory=dict)
    """The stages to keep, in execution order."""
    discarded: list[str] = dataclasses.field(default_factory=list)
    repairs: dict[Path, Path] = dataclasses.field(default_factory=dict)
    """For each damaged file of a stage to keep, an intact copy."""
    damaged: list[Path] = dataclasses.field(default_factory=list)
    """For each stage that is discarded because of damage, one damaged file."""
    reused: dict[str, tuple[Path, StageRecord]] = dataclasses.field(default_factory=dict)
    """The source directory and record of each stage to copy."""


def select_stages(
    job_dir: Path, stages: Sequence[Stage], inputs: Mapping[str, StageInputs], options: RunOptions
) -> set[str]:
    """Returns the names of the requested stages and of the finished ones that they need."""
    if unknown := [name for name in options.stages if name not in inputs]:
        raise UserError(f"no stage {unknown[0]!r} in this job; its stages are {', '.join(inputs)}")
    if invalid := [other for other in options.reuse if not is_job_directory(other)]:
        raise UserError(f"--reuse={invalid[0]} is not a job directory")
    selected = set(options.stages or inputs)
    for stage in reversed(stages):
        for dependency in stage.needs if stage.name in selected else ():
            if dependency not in selected and not any(
                _read_if_finished(directory / dependency, inputs[dependency])
                for directory in (job_dir, *options.reuse)
            ):
                raise UserError(f"stage {stage.name} needs {dependency} first; add it to --stages")
            selected.add(dependency)
    return selected


def plan_run(
    job_dir: Path,
    stages: Sequence[Stage],
    inputs: Mapping[str, StageInputs],
    selected: set[str],
    options: RunOptions,
) -> RunPlan:
    """Raises UserError if the run would discard training without `options.overwrite`."""
    plan = RunPlan(discarded=_find_stale_stages(job_dir, inputs, options.overwrite))
    invalidated: set[str] = set()
    for stage in stages:
        name, directory = stage.name, job_dir / stage.name
        if invalidated.intersection(stage.needs):
            invalidated.add(name)
            plan.discarded.append(name)
        elif record := _read_if_finished(directory, inputs[name]):
            record = _complete_checksums(directory, record)
            repairs, lost_names = _find_repairs(directory, record, options.reuse)
            if not lost_names:
                plan.finished[name] = record
                plan.repairs |= repairs
                continue
            if _check_discardable(directory, record, lost_names, options.overwrite):
                invalidated.add(name)  # Later stages were fitted to the discarded weights.
            plan.discarded.append(name)
            plan.damaged.append(directory / lost_names[0])
        if name in selected and (source := _find_reusable(name, inputs[name], options.reuse)):
            plan.reused[name] = source
    return plan


def _read_if_finished(directory: Path, inputs: StageInputs) -> StageRecord | None:
    record = read_stage_record(directory)
    return record if record and "results" in record and record["inputs"] == inputs else None


def _complete_checksums(directory: Path, record: StageRecord) -> StageRecord:
    if all(record["files"].values()):
        return record
    is_published = False
    with contextlib.suppress(CorruptFileError):  # --reuse reads a job whose job.json is damaged.
        is_published = find_model_stage(read_finished_records(directory.parent)) == directory.name
    return record | {"files": {**recover_checksums(directory, record["files"], is_published)}}


def _find_stale_stages(
    job_dir: Path, inputs: Mapping[str, StageInputs], overwrite: bool
) -> list[str]:
    """Returns the stages made from other data or settings, whether or not this run needs them."""
    previous_names = read_job(job_dir)["stages"] if is_job_directory(job_dir) else []
    stale_names = []
    for name in dict.fromkeys([*previous_names, *inputs]):
        record = read_stage_record(job_dir / name)
        if not record or record["inputs"] == inputs.get(name):
            continue
        has_progress = "results" in record or (job_dir / name / CHECKPOINT_FILE).exists()
        if has_progress and record["inputs"] and not overwrite:
            cause = describe_changes(record["inputs"], inputs[name]) if name in inputs else None
            raise UserError(
                f"{job_dir} holds stage {name} from another run "
                f"({cause or 'this recipe and data have no such stage'}); use a new --job_dir "
                f"with --reuse={job_dir}, or pass --overwrite to replace it"
            )
        stale_names.append(name)
    return stale_names


def _find_repairs(
    directory: Path, record: StageRecord, other_jobs: Sequence[Path]
) -> tuple[dict[Path, Path], list[str]]:
    """Returns an intact copy for each damaged file that has one, and the names of the others."""
    # The job directory has the published copy of `model/`.
    roots = [directory.parent, *(other / directory.name for other in other_jobs)]
    repairs, lost_names = {}, []
    for name in find_damaged_files(directory, record["files"]):
        expected = record["files"][name]
        copies = (root / name for root in roots if compute_file_checksum(root / name) == expected)
        if copy := next(copies, None):
            repairs[directory / name] = copy
        else:
            lost_names.append(name)
    return repairs, lost_names


def _check_discardable(
    directory: Path, record: StageRecord, lost_names: Sequence[str], overwrite: bool
) -> bool:
    """Returns whether the damaged stage has weights; raises if they must not be discarded."""
    has_weights = any(name.endswith((".safetensors", HISTORY_FILE)) for name in record["files"])
    required_names = [name for name in lost_names if not is_optional_file(name)]
    if has_weights and not (overwrite and required_names):
        remedy = (
            f"restore it from a backup, or pass --overwrite to retrain {directory.name} "
            "and the stages that depend on it"
        )
        raise build_damage_error(directory, (required_names or lost_names)[0], remedy)
    return has_weights


def _find_reusable(
    name: str, inputs: StageInputs, other_jobs: Sequence[Path]
) -> tuple[Path, StageRecord] | None:
    for directory in (other / name for other in other_jobs):
        if record := _read_if_finished(directory, inputs):
            record = _complete_checksums(directory, record)
            if damaged := find_damaged_files(directory, record["files"]):
                remedy = "run `train` on that job to repair it, or omit it from --reuse"
                raise build_damage_error(directory, damaged[0], remedy)
            return directory, record
    return None
