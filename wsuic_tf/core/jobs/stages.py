"""Runs a job's stages in order: skips the finished, resumes the interrupted, refuses the stale."""

import contextlib
import time
from collections.abc import Iterator, Mapping, Sequence

import filelock

from wsuic_tf.core.io.console import log
from wsuic_tf.core.io.errors import UserError
from wsuic_tf.core.io.files import compute_file_checksum, remove_temporary_paths, write_text
from wsuic_tf.core.jobs import job_files, stage_files
from wsuic_tf.core.jobs.job import Job
from wsuic_tf.core.jobs.job_files import CONFIG_FILE, REPORT_FILE, JobRecord, StageRecord
from wsuic_tf.core.jobs.planning import RunOptions, RunPlan, plan_run, select_stages
from wsuic_tf.core.jobs.published_model import (
    find_model_stage,
    publish_model,
    remove_published_model,
)
from wsuic_tf.core.jobs.stage_inputs import Stage, StageInputs, compute_stage_inputs
from wsuic_tf.core.settings import Recipe, TrainingConfig
from wsuic_tf.core.settings.recipes import format_recipe_yaml

__all__ = ["RunOptions", "Stage", "run_stages"]


def run_stages(
    job: Job,
    recipe: Recipe,
    stages: Sequence[Stage],
    options: RunOptions,
    encoder_revisions: Mapping[str, str] | None = None,
) -> None:
    """Writes nothing until the whole run is known to fit the job directory."""
    inputs = compute_stage_inputs(job, stages, [job.directory, *options.reuse])
    selected = select_stages(job.directory, stages, inputs, options)
    _validate_layout(job, stages)
    run_on_chief = job.distribution.run_on_chief
    with _lock_job(job):
        plan = plan_run(job.directory, stages, inputs, selected, options)
        record: JobRecord = {
            "stages": list(inputs),
            "missing_classes": job.data.manifest["summary"]["missing_classes"],
            "settings": format_recipe_yaml(recipe, {key for s in stages for key in s.settings}),
            "config_checksum": None,
            "encoder_revisions": dict(encoder_revisions or {}),
            "model_files": [],
            "config": options.config,
            "cache_dir": str(job.cache_dir.absolute()),
            "recipes": options.recipes,
        }
        run_on_chief(lambda: _apply_plan(job, record, plan, options))
        pending = selected - plan.finished.keys() - plan.reused.keys()
        job.time_estimator.schedule_stages(
            {stage.name: _find_loop_config(stage) for stage in stages if stage.name in pending}
        )
        for stage in (stage for stage in stages if stage.name in selected):
            if stage.name in plan.finished:
                log.info("%s: already finished", stage.name)
            else:
                _complete_stage(job, stage, inputs[stage.name], plan)


def _find_loop_config(stage: Stage) -> TrainingConfig | None:
    """A stage that trains has the settings of its loop under its own name."""
    config = stage.settings.get(stage.name)
    return config if isinstance(config, TrainingConfig) else None


def _validate_layout(job: Job, stages: Sequence[Stage]) -> None:
    inputs = {"--data_dir": job.data.directory, "--cache_dir": job.cache_dir}
    job_files.require_job_or_empty(job.directory, [*inputs.values(), job.directory / CONFIG_FILE])
    for flag, path in inputs.items():
        for stage in stages:
            if path.resolve().is_relative_to(job.get_stage_directory(stage.name).resolve()):
                raise UserError(
                    f"{flag}={path} is inside the directory of stage {stage.name}; "
                    "choose another --job_dir"
                )


@contextlib.contextmanager
def _lock_job(job: Job) -> Iterator[None]:
    """The operating system releases the lock if the process is killed."""
    if not job.distribution.is_chief:
        yield
        return
    job.directory.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(job.directory / ".lock").acquire(blocking=False)
    except filelock.Timeout as error:
        raise UserError(
            f"another process is training in {job.directory}; wait or stop it"
        ) from error
    with lock:
        yield


def _apply_plan(job: Job, record: JobRecord, plan: RunPlan, options: RunOptions) -> None:
    """Leaves only current, intact stages in the job directory, and the model of one of them."""
    directory = job.directory
    remove_temporary_paths(directory)
    if not job_files.is_job_directory(directory):
        job_files.write_job(directory, record)
    for path, copy in plan.repairs.items():
        log.warning("%s is corrupt; restoring it from %s", path, copy)
        stage_files.copy_file(copy, path)
    for path in plan.damaged:
        log.warning("%s is corrupt; its stage has to run again", path)
    for name, stage_record in plan.finished.items():
        job_files.write_stage_record(directory / name, stage_record)  # Keeps recovered checksums.

    # What was derived from a stage goes first, so that a kill leaves nothing stale undetected.
    if plan.discarded and job_files.is_report_replaceable(directory):
        (directory / REPORT_FILE).unlink(missing_ok=True)
    if name_with_model := find_model_stage(plan.finished):
        publish_model(directory, name_with_model, plan.finished[name_with_model])
    elif options.overwrite:
        remove_published_model(directory)
    for name in reversed(plan.discarded):
        stage_files.discard_stage(directory / name)

    previous = job_files.read_job(directory)
    record["model_files"] = previous["model_files"]
    if options.config == str((directory / CONFIG_FILE).resolve()):  # A later run may rewrite it.
        record["config"] = previous.get("config")
    record["config_checksum"] = _write_config(job, record["settings"], previous, options)
    job_files.write_job(directory, record)


def _write_config(job: Job, settings: str, previous: JobRecord, options: RunOptions) -> str | None:
    """Writes config.yaml unless it is the user's. Returns the checksum of our last version."""
    path = job.directory / CONFIG_FILE
    is_input = path.resolve() in options.config_paths
    if path.exists() and path.read_text("utf-8", "replace") != settings:
        if is_input or compute_file_checksum(path) != previous["config_checksum"]:
            log.info("%s is left unchanged; the report lists this run's settings", path)
            return previous["config_checksum"]
    elif is_input:
        return previous["config_checksum"]
    write_text(path, settings)
    return compute_file_checksum(path)


def _complete_stage(job: Job, stage: Stage, inputs: StageInputs, plan: RunPlan) -> None:
    """Copies or runs the stage, and publishes its model."""
    directory, run_on_chief = job.get_stage_directory(stage.name), job.distribution.run_on_chief
    if stage.name in plan.reused:
        source, source_record = plan.reused[stage.name]
        run_on_chief(lambda: stage_files.copy_stage(source, directory, source_record))
        log.info("%s: copied from %s", stage.name, source.parent)
    else:
        log.info("%s: running", stage.name)
        job.time_estimator.start_stage(stage.name)
        run_on_chief(lambda: stage_files.start_stage(directory, inputs))
        start_time = time.perf_counter()
        with stage_files.track_stage_writes(directory, job.distribution.worker_index):
            results = stage.run()
        seconds = round(time.perf_counter() - start_time, 1)
        record: StageRecord = {
            "inputs": inputs,
            "files": {},
            "results": results,
            "seconds": seconds,
        }
        run_on_chief(lambda: stage_files.finish_stage(directory, record))
        log.info("%s: finished in %.0f s", stage.name, seconds)

    def publish_if_last() -> None:
        records = job_files.read_finished_records(job.directory)
        if find_model_stage(records) == stage.name:
            publish_model(job.directory, stage.name, records[stage.name])

    run_on_chief(publish_if_last)
