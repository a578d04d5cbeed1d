"""Pins a recipe's hub encoders to commits, so that a job is unaffected when a branch moves."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from wsuic_tf.core.encoders.loading import find_matching_revision, pin_revision
from wsuic_tf.core.io.errors import UserError
from wsuic_tf.core.jobs.job_files import read_job, read_stage_record
from wsuic_tf.core.settings import EncoderConfig, Settings


def resolve_encoder_revisions(recipe: Settings, job_dirs: Sequence[Path]) -> dict[str, str]:
    """Returns the commit of each hub encoder, keyed by `NAME` or `NAME@REVISION`.

    The first of `job_dirs` that used an encoder decides; otherwise the hub does. No weights are
    downloaded.
    """
    configs = list(dict.fromkeys(_iterate_encoders(recipe)))
    revisions: dict[str, str] = {}
    for directory in job_dirs:
        with contextlib.suppress(UserError):  # A new job; `run_stages` reports any other cause.
            revisions = read_job(directory)["encoder_revisions"] | revisions
            for config in configs:
                if _get_key(config) not in revisions:
                    revisions |= _find_unrecorded_revision(config, directory)
    for config in configs:
        # An encoder that no stage uses may be unreachable. One that is used fails when it loads.
        with contextlib.suppress(UserError):
            if _get_key(config) not in revisions and (commit := pin_revision(config).revision):
                revisions[_get_key(config)] = commit
    return revisions


def apply_encoder_revisions[Config: Settings](
    settings: Config, revisions: Mapping[str, str]
) -> Config:
    """Returns `settings` with the commit set in every nested EncoderConfig."""
    if isinstance(settings, EncoderConfig):
        revision = revisions.get(_get_key(settings), settings.revision)
        return settings.model_copy(update={"revision": revision})
    sections = {key: value for key, value in settings if isinstance(value, Settings)}
    return settings.model_copy(
        update={key: apply_encoder_revisions(value, revisions) for key, value in sections.items()}
    )


def _get_key(config: EncoderConfig) -> str:
    return f"{config.name}@{config.revision}" if config.revision else config.name


def _iterate_encoders(settings: Settings) -> Iterator[EncoderConfig]:
    if isinstance(settings, EncoderConfig):
        yield settings
    for _, value in settings:
        if isinstance(value, Settings):
            yield from _iterate_encoders(value)


def _find_unrecorded_revision(config: EncoderConfig, job_dir: Path) -> dict[str, str]:
    """Searches the hub cache for the weights that the job's stages were trained with."""
    records = filter(None, (read_stage_record(job_dir / s) for s in read_job(job_dir)["stages"]))
    identities = {
        value
        for record in records
        for key, value in record["inputs"].items()
        if key.endswith("encoder.weights")
        and record["inputs"].get(key.removesuffix("weights") + "name") == config.name
    }
    for identity in sorted(identities):
        if (commit := find_matching_revision(config, identity).revision) != config.revision:
            return {_get_key(config): str(commit)}
    return {}
