"""The part of `train` that both methods share: recipe, job, stages and summary."""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from wsuic_tf.core.data.dataset import Dataset
from wsuic_tf.core.io.console import log
from wsuic_tf.core.io.errors import UserError
from wsuic_tf.core.io.outputs import expand_path
from wsuic_tf.core.jobs.encoder_revisions import apply_encoder_revisions, resolve_encoder_revisions
from wsuic_tf.core.jobs.job import Job
from wsuic_tf.core.jobs.job_files import Results, read_job
from wsuic_tf.core.jobs.stages import RunOptions, Stage, run_stages
from wsuic_tf.core.settings import Recipe
from wsuic_tf.core.settings.recipes import (
    NamedRecipes,
    Overrides,
    load_recipe,
    parse_overrides,
    read_named_recipes,
    read_recipe_files,
)
from wsuic_tf.core.training.correction_stages import build_correction_stages
from wsuic_tf.core.training.initial_model import (
    adapt_to_initial_model,
    find_initial_cache,
    has_corrections,
)
from wsuic_tf.core.training.summary import write_training_summary


def run_job[RecipeT: Recipe](
    recipe_class: type[RecipeT],
    build_stages: Callable[[Job, RecipeT], Iterable[Stage]],
    data_dir: str | Path,
    job_dir: str | Path,
    config: str | Path | None,
    overrides: Overrides,
    *,
    stages: Sequence[str],
    cache_dir: str | Path | None,
    precision: str,
    overwrite: bool,
    reuse: Sequence[str | Path],
    init_from: str | Path | None = None,
    adapt_job: Callable[[Job, RecipeT], Job] = lambda job, _: job,
    select_default_recipe: Callable[[Dataset], str] | None = None,
) -> Results:
    """Runs a method's stages and returns the results of each finished stage.

    Args:
        recipe_class: The method's recipe type.
        build_stages: Returns the method's stages in execution order.
        adapt_job: Replaces the job before `build_stages` is called.
        select_default_recipe: Names the recipe of a new job; by default the method's own.

    The other arguments are those of `wsuic_tf.train`.
    """
    override_values = parse_overrides(overrides) | (
        {"init_from": str(init_from)} if init_from else {}
    )
    reused_jobs = list(map(expand_path, reuse))
    config, recipes = _select_recipe(recipe_class, config, expand_path(job_dir), reused_jobs)
    if not config and select_default_recipe:
        config = select_default_recipe(Dataset.open(data_dir))
    config = config or recipe_class.model_fields["method"].default
    recipe = load_recipe(recipe_class, config, override_values, recipes)
    config_paths = list(read_recipe_files(recipe_class, config, recipes))
    config = str(config if config in recipes else config_paths[-1])
    options = RunOptions(stages, overwrite, reused_jobs, config_paths, config, recipes)
    job = Job.open(data_dir, job_dir, cache_dir or find_initial_cache(recipe), precision, recipe)
    if not has_corrections(job, recipe):
        job = adapt_job(job, recipe)
    job, recipe = adapt_to_initial_model(job, recipe)
    revisions = resolve_encoder_revisions(recipe, [job.directory, *options.reuse])
    recipe = apply_encoder_revisions(recipe, revisions)
    is_correction = has_corrections(job, recipe)
    job_stages = list((build_correction_stages if is_correction else build_stages)(job, recipe))
    log.info("Recipe: %s", f"corrections to {recipe.init_from}" if is_correction else config)
    log.info("Stages: %s", ", ".join(stage.name for stage in job_stages))
    run_stages(job, recipe, job_stages, options, revisions)
    return write_training_summary(job, _describe_short_run(override_values, stages))


def _select_recipe(
    recipe_class: type[Recipe], config: str | Path | None, job_dir: Path, reused_jobs: list[Path]
) -> tuple[str | Path | None, NamedRecipes]:
    """An existing job keeps its recipe by default, and always its definitions of the named ones.

    A new job takes the definitions of the first job that it reuses, or it could copy no stage.
    """
    method, recipes = recipe_class.model_fields["method"].default, read_named_recipes()
    for directory in (job_dir, *reused_jobs):
        with contextlib.suppress(UserError):  # A new job; `run_stages` reports any other cause.
            record = read_job(directory)
            recipes |= record.get("recipes", {})
            if directory == job_dir and f"method: {method}" in record["settings"].splitlines():
                config = config or record.get("config") or method
            break
    return config, recipes


def _describe_short_run(override_keys: Iterable[str], stages: Sequence[str]) -> str | None:
    reasons = [f"--stages={','.join(stages)}"] if stages else []
    if any(key.rpartition(".")[2] == "max_steps" for key in override_keys):
        reasons.append("max_steps was overridden")
    return "; ".join(reasons) or None
