"""What a concept stage stores beside its weights, so that the job directory alone can run it."""

from pathlib import Path
from typing import Any

from wsuic_tf.core.encoders.checkpoint import copy_local_checkpoint
from wsuic_tf.core.io.errors import UserError
from wsuic_tf.core.io.versions import read_versioned_json, write_versioned_json
from wsuic_tf.core.jobs.stage_files import verify_stage_files
from wsuic_tf.core.settings import Settings

_METADATA_FILE, _ENCODER_DIRECTORY = "network.json", "encoder"


def write_stage_metadata(directory: Path, config: Settings, **attributes: Any) -> None:
    """Stores the settings and the values that the stage computed, and copies a local encoder."""
    settings = config.model_dump()
    if "encoder" in settings:
        copy_local_checkpoint(settings["encoder"]["name"], directory / _ENCODER_DIRECTORY)
    write_versioned_json(directory / _METADATA_FILE, {"settings": settings, **attributes})


def has_stage_metadata(directory: Path) -> bool:
    """Raises CorruptFileError if the stage wrote the file and it is now altered or missing."""
    verify_stage_files(directory, lambda name: name == _METADATA_FILE)
    return (directory / _METADATA_FILE).is_file()


def read_stage_metadata[Config: Settings](
    directory: Path, config_class: type[Config]
) -> tuple[Config, dict[str, Any]]:
    """Returns the settings and the attributes by name, after verifying their checksums."""
    if not has_stage_metadata(directory):
        raise UserError(
            f"{directory.parent} has no finished {directory.name} stage; run `wsuic train`"
        )
    verify_stage_files(directory, lambda name: name.startswith(f"{_ENCODER_DIRECTORY}/"))
    attributes = read_versioned_json(directory / _METADATA_FILE, "stage_metadata")
    if (directory / _ENCODER_DIRECTORY).is_dir():
        attributes["settings"]["encoder"]["name"] = str(directory / _ENCODER_DIRECTORY)
    return config_class(**attributes["settings"]), attributes
