"""`init_from`: starting a job from another model."""

import contextlib
import copy
import dataclasses
from pathlib import Path

import pydantic

from wsuic_tf.core.data.dataset import Split
from wsuic_tf.core.io.errors import UserError
from wsuic_tf.core.io.files import compute_fingerprint
from wsuic_tf.core.io.weights import compute_weights_fingerprint
from wsuic_tf.core.jobs.job import Job
from wsuic_tf.core.jobs.job_files import read_job
from wsuic_tf.core.jobs.model_location import find_model_directory
from wsuic_tf.core.jobs.stored_model import CaptionModel
from wsuic_tf.core.settings import MAX_CAPTION_LENGTH, DecodingConfig, Recipe
from wsuic_tf.core.text.vocabulary import SPECIALS, Vocabulary


def get_initial_directory(recipe: Recipe) -> Path | None:
    return find_model_directory(recipe.init_from) if recipe.init_from else None


def has_corrections(job: Job, recipe: Recipe) -> bool:
    """Whether the job corrects its initial model, instead of running the recipe's stages."""
    return bool(recipe.init_from and recipe.use_correction and len(job.train_split.corrected))


def find_initial_cache(recipe: Recipe) -> Path | None:
    """The feature cache of the job `init_from`, if it is a job and its cache still exists."""
    if directory := get_initial_directory(recipe):
        with contextlib.suppress(UserError):
            if (cache_dir := read_job(directory.parent).get("cache_dir")) and Path(
                cache_dir
            ).is_dir():
                return Path(cache_dir)
    return None


def adapt_to_initial_model[RecipeT: Recipe](job: Job, recipe: RecipeT) -> tuple[Job, RecipeT]:
    """With `init_from`: adds that model's words, and takes its encoder and captioner's shape."""
    if not (directory := get_initial_directory(recipe)):
        return job, recipe
    if directory.resolve().is_relative_to(job.directory.resolve()):
        raise UserError(
            f"init_from={recipe.init_from} is the job itself, whose model training would replace; "
            "give a new --job_dir"
        )
    model = CaptionModel.load(directory, "float32")
    dropout = recipe.captioner.model_dump(include={"keep_prob", "feature_keep_prob"})
    changes = {
        "captioner": model.captioner.config.model_copy(update=dropout),
        "encoder": model.encoder or recipe.encoder,
        "use_regions": model.encoder is None,
    }
    if has_corrections(job, recipe):
        decoding = _fit_length_limit(model.decoding, job.train_split)
        changes |= {"captioner": model.captioner.config, "decoding": decoding}
    try:
        recipe = recipe.model_validate(dict(recipe) | changes)
    except pydantic.ValidationError as error:
        if not has_corrections(job, recipe):
            cause = error.errors()[0]["msg"].removeprefix("Value error, ")
            raise UserError(
                f"init_from={recipe.init_from} does not fit the recipe: {cause}"
            ) from error
        recipe = recipe.model_copy(update=changes)  # The stages that object do not run.
    if model.encoder is None and job.train_split.regions is None:
        raise UserError(
            f"init_from={recipe.init_from} reads region features; run prepare with --features"
        )
    data = copy.copy(job.data)
    if recipe.grow_vocabulary:
        data.vocabulary = _merge_vocabularies(
            data.vocabulary, model.vocabulary, has_corrections(job, recipe)
        )
        if len(data.vocabulary) > len(job.data.vocabulary):  # Every stage depends on it.
            data.fingerprint = compute_fingerprint([data.fingerprint, data.vocabulary.words])
    return dataclasses.replace(job, data=data), recipe


def _fit_length_limit(decoding: DecodingConfig, split: Split) -> DecodingConfig:
    """Raises `max_caption_length` to that of the longest correction, with its end token."""
    longest = max(split.annotations[index]["tokens"].shape[-1] for index in split.corrected) + 1
    limit = min(max(decoding.max_caption_length, longest), MAX_CAPTION_LENGTH)
    return decoding.model_copy(update={"max_caption_length": limit})


def _merge_vocabularies(own: Vocabulary, initial: Vocabulary, keeps_style: bool) -> Vocabulary:
    """The data's words keep their ids, which its stored tokens use."""
    if own.unit != initial.unit:
        raise UserError(
            f"init_from's model reads {initial.unit}, and the data {own.unit}; run prepare with "
            f"--tokenize={initial.unit}"
        )
    added = [word for word in initial.words if word not in own.ids]
    # A few corrections show less of how to case and punctuate than the whole corpus did.
    style = initial.style if keeps_style else own.style
    return Vocabulary([*own.words[len(SPECIALS) :], *added], own.unit, style)


def get_initial_settings(recipe: Recipe) -> dict[str, object]:
    """What a stage that starts from `init_from` depends on; nothing without it."""
    if not (directory := get_initial_directory(recipe)):
        return {}
    model = CaptionModel.load(directory, "float32")
    return {"init_from": compute_weights_fingerprint(model.captioner)}
