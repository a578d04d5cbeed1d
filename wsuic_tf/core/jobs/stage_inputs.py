"""A stage's definition, and the inputs that decide whether a stored result is still current."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from wsuic_tf.core.io.errors import UserError
from wsuic_tf.core.io.files import compute_fingerprint
from wsuic_tf.core.io.migration.job_directory import DELETED_SETTINGS
from wsuic_tf.core.jobs.job import Job
from wsuic_tf.core.jobs.job_files import read_stage_record
from wsuic_tf.core.settings import EncoderConfig
from wsuic_tf.core.settings.recipes import flatten_settings

type StageInputs = dict[str, Any]
"""The data's fingerprint, the seed, each setting, and a fingerprint of each required stage."""

_MAX_LISTED_CHANGES = 3


@dataclasses.dataclass(frozen=True)
class Stage:
    """`settings` and the stages that it `needs` fully determine a stage's result.

    `run` writes its files with `write_atomically`, which is what attributes them to the stage.
    """

    name: str
    run: Callable[[], dict[str, Any]]
    settings: Mapping[str, Any]
    needs: Sequence[str] = ()


def _serialize_settings(value: Any, job: Job) -> Any:
    """Returns settings as JSON values. An encoder is identified by its weights as well."""
    if isinstance(value, EncoderConfig):
        settings = value.model_dump(mode="json", exclude={"revision"})  # `weights` covers it.
        return settings | {"weights": job.get_feature_cache(value).identity}
    if isinstance(value, BaseModel | Mapping):
        return {key: _serialize_settings(part, job) for key, part in dict(value).items()}
    return list(value) if isinstance(value, tuple) else value


def _list_default_keys(value: Any, prefix: str = "") -> Iterator[str]:
    """Yields the flattened key of each setting that has its class's default value."""
    for key, part in dict(value).items() if isinstance(value, BaseModel | Mapping) else ():
        yield from _list_default_keys(part, f"{prefix}{key}.")
        if isinstance(value, BaseModel) and part == type(value).model_fields[key].default:
            yield prefix + key


def _find_equivalent_inputs(
    stage: Stage, inputs: StageInputs, job_dirs: Sequence[Path]
) -> StageInputs:
    """Returns a stored stage's inputs if only added or deleted settings differ, else `inputs`.

    A new setting's default keeps the earlier behaviour, so a stage that lacks it is current.
    """
    default_keys = set(_list_default_keys(stage.settings))
    for directory in job_dirs:
        with contextlib.suppress(UserError):  # Planning reports a damaged record.
            if record := read_stage_record(directory / stage.name):
                stored = record["inputs"]
                expected = {k: v for k, v in inputs.items() if k in stored or k not in default_keys}
                if {k: v for k, v in stored.items() if k not in DELETED_SETTINGS} == expected:
                    return stored
    return inputs


def compute_stage_inputs(
    job: Job, stages: Sequence[Stage], job_dirs: Sequence[Path] = ()
) -> dict[str, StageInputs]:
    """`job_dirs` may hold stages of earlier releases, whose inputs are kept where equivalent."""
    inputs: dict[str, StageInputs] = {}
    for stage in stages:
        settings = _serialize_settings(stage.settings, job)
        direct_inputs = {"data": job.data.fingerprint, "seed": job.seed, **settings}
        dependencies = {f"stage {name}": compute_fingerprint(inputs[name]) for name in stage.needs}
        current = flatten_settings(direct_inputs) | dependencies
        inputs[stage.name] = _find_equivalent_inputs(stage, current, job_dirs)
    return inputs


def describe_changes(old: StageInputs, new: StageInputs) -> str:
    changes = [
        f"the {key} changed"
        if key == "data" or key.startswith("stage ")
        else f"{key} was {old.get(key)}, now {new.get(key)}"
        for key in new | old
        if old.get(key) != new.get(key)
    ]
    if (omitted_count := len(changes) - _MAX_LISTED_CHANGES) > 0:
        changes[_MAX_LISTED_CHANGES:] = [f"and {omitted_count} more"]
    return "; ".join(changes)
