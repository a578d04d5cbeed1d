"""Writes a model directory at a path that the user names, replacing only an earlier saved model."""

import shutil
from pathlib import Path

from wsuic_tf.core.io.errors import UserError
from wsuic_tf.core.io.files import write_atomically
from wsuic_tf.core.io.versions import read_versioned_json
from wsuic_tf.core.jobs.job_files import MODEL_DIRECTORY, MODEL_FILE, STAGE_FILE, is_job_directory
from wsuic_tf.core.jobs.model_card import CARD_FILE, is_user_card, write_model_card
from wsuic_tf.core.jobs.stored_model import CaptionModel


def save_model(
    model: CaptionModel, directory: Path, source_directory: Path, is_export: bool = False
) -> Path:
    """Saves `model`, which was loaded from `source_directory`, and returns `directory`.

    An export includes a hub encoder too. Its weights are the source's, so it keeps that model card.
    """
    target = directory.resolve()
    if target.is_relative_to(source_directory.resolve()):
        raise UserError(f"the model was loaded from {source_directory}; save it to a new directory")
    is_job_model = target.name == MODEL_DIRECTORY and is_job_directory(target.parent)
    if is_job_model or (target.parent / STAGE_FILE).exists():
        raise UserError(f"{directory} belongs to a job; save the model to a new directory")
    with write_atomically(target) as staging_directory:
        if target.exists() and not target.is_dir():
            raise UserError(f"{directory} is not a directory; save the model to a new directory")
        model.save(staging_directory, includes_hub_encoder=is_export)
        if (target / CARD_FILE).is_file() and is_user_card(target / CARD_FILE):
            shutil.copyfile(target / CARD_FILE, staging_directory / CARD_FILE)
        elif is_export and (source_directory / CARD_FILE).is_file():
            shutil.copyfile(source_directory / CARD_FILE, staging_directory / CARD_FILE)
        else:
            write_model_card(staging_directory)
        if target.exists():
            _check_replaceable(directory, staging_directory)
    return directory


def _check_replaceable(directory: Path, staging_directory: Path) -> None:
    """Accepts an empty directory, or a saved model that has no file beyond the new model's."""
    is_model = (directory / MODEL_FILE).is_file() and _has_format_version(directory / MODEL_FILE)
    for path in directory.rglob("*"):
        if not (is_model and (staging_directory / path.relative_to(directory)).exists()):
            raise UserError(
                f"saving to {directory} would delete {path}; save the model to a new directory"
            )


def _has_format_version(path: Path) -> bool:
    try:
        read_versioned_json(path, "model")
    except UserError:
        return False
    return True
