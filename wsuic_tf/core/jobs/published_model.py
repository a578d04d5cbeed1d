"""The job's model directory: a copy of the model of its last finished captioner stage."""

import contextlib
from collections.abc import Mapping
from pathlib import Path

from wsuic_tf.core.io import owned_files
from wsuic_tf.core.io.console import log
from wsuic_tf.core.io.files import remove_temporary_paths
from wsuic_tf.core.jobs.job_files import (
    MODEL_DIRECTORY,
    MODEL_FILE,
    StageRecord,
    read_job,
    write_job,
)
from wsuic_tf.core.jobs.model_card import CARD_FILE, is_user_card, write_model_card
from wsuic_tf.core.jobs.stage_files import copy_file

_PREFIX = f"{MODEL_DIRECTORY}/"


def find_model_stage(records: Mapping[str, StageRecord]) -> str | None:
    """Returns the last of the finished stages that has a model."""
    names = [name for name, record in records.items() if _PREFIX + MODEL_FILE in record["files"]]
    return names[-1] if names else None


def publish_model(job_dir: Path, stage_name: str, record: StageRecord) -> None:
    """Makes the job's model directory hold the model of a verified stage, and a model card."""
    _copy_model(job_dir, stage_name, record)
    directory = job_dir / MODEL_DIRECTORY
    if not (directory / CARD_FILE).exists():
        with contextlib.suppress(PermissionError):  # A finished job may be read-only.
            remove_temporary_paths(directory, CARD_FILE)
            write_model_card(directory, record.get("results", {}).get("scores"))


def _copy_model(job_dir: Path, stage_name: str, record: StageRecord) -> None:
    checksums = {
        name.removeprefix(_PREFIX): checksum
        for name, checksum in record["files"].items()
        if name.startswith(_PREFIX) and checksum
    }
    job_record, directory = read_job(job_dir), job_dir / MODEL_DIRECTORY
    if owned_files.compute_checksums(directory, job_record["model_files"]) == checksums:
        return
    owned_files.require_replaceable(directory, checksums, job_record["model_files"])
    log.info("%s: copying its model to %s", stage_name, directory)
    with owned_files.create_staging_directory(directory) as staging_directory:
        for name in checksums:
            copy_file(job_dir / stage_name / MODEL_DIRECTORY / name, staging_directory / name)
        # model.json is deleted first and written last, so a mix of two models never loads.
        names = sorted(checksums, key=lambda name: name == MODEL_FILE)
        remove_published_model(job_dir)
        write_job(job_dir, job_record | {"model_files": names})
        owned_files.move_files(staging_directory, directory, names)


def remove_published_model(job_dir: Path) -> None:
    job_record = read_job(job_dir)
    names = sorted(job_record["model_files"], key=lambda name: name != MODEL_FILE)
    if not is_user_card(job_dir / MODEL_DIRECTORY / CARD_FILE):
        names.insert(0, CARD_FILE)
    owned_files.remove_files(job_dir / MODEL_DIRECTORY, names)
    write_job(job_dir, job_record | {"model_files": []})
