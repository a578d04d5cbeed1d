"""CPRC's stages: their order, and what each depends on."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from cprc_tf import labeled_split
from cprc_tf.augmentation import AugmentedViews
from cprc_tf.objective import Objective
from cprc_tf.pixel_views import import_augment_module
from cprc_tf.sentence_sampling import sample_sentences
from cprc_tf.settings import CprcRecipe
from cprc_tf.teacher import run_teacher
from wsuic_tf.core.io.console import log
from wsuic_tf.core.io.errors import UserError
from wsuic_tf.core.io.weights import load_weights
from wsuic_tf.core.jobs.feature_cache import validate_language
from wsuic_tf.core.jobs.job import Job
from wsuic_tf.core.jobs.job_files import Results
from wsuic_tf.core.jobs.stages import Stage
from wsuic_tf.core.report.pictures import write_section
from wsuic_tf.core.settings.recipes import Overrides
from wsuic_tf.core.training.captioning import CaptionerStage, get_captioner_settings
from wsuic_tf.core.training.features import load_image_features
from wsuic_tf.core.training.initial_model import get_initial_directory, get_initial_settings
from wsuic_tf.core.training.job_runner import run_job
from wsuic_tf.core.training.matching_stage import (
    MATCHING_STAGE,
    build_similarity_space,
    run_matching,
)
from wsuic_tf.core.training.pairs import Pairs, load_pairs
from wsuic_tf.core.training.retrieval_stages import build_retrieval_stages
from wsuic_tf.core.training.self_training import TEACHER_STAGE, train_student
from wsuic_tf.core.training.task import Task

# With fewer, the student mostly overfits the described images, and ends below its start.
_MIN_UNDESCRIBED_RATIO = 2


def train(
    data_dir: str | Path,
    job_dir: str | Path,
    config: str | Path | None = None,
    overrides: Overrides = (),
    *,
    stages: Sequence[str] = (),
    cache_dir: str | Path | None = None,
    precision: str = "auto",
    overwrite: bool = False,
    reuse: Sequence[str | Path] = (),
    init_from: str | Path | None = None,
) -> Results:
    """Trains a captioner from a few pairs. Arguments and result are those of `wsuic_tf.train`."""
    return run_job(
        CprcRecipe,
        _build_stages,
        data_dir,
        job_dir,
        config,
        overrides,
        stages=stages,
        cache_dir=cache_dir,
        precision=precision,
        overwrite=overwrite,
        reuse=reuse,
        init_from=init_from,
        adapt_job=labeled_split.restrict_vocabulary,
    )


def _build_stages(job: Job, recipe: CprcRecipe) -> Iterator[Stage]:
    if recipe.use_retrieval:
        return build_retrieval_stages(
            job, recipe, labeled_split.select_described_images(job, recipe)
        )
    return _Pipeline(job, recipe).build_stages()


class _Pipeline:
    def __init__(self, job: Job, recipe: CprcRecipe) -> None:
        self.job, self.recipe = job, recipe
        self.described = labeled_split.select_described_images(job, recipe)
        self.undescribed = labeled_split.select_undescribed_images(job, recipe)
        self.consistency_images = labeled_split.select_consistency_images(job, recipe)
        self.uses_consistency = recipe.consistency.active and len(self.consistency_images) > 0
        self.uses_classifier = bool(recipe.prediction.prediction_weight)
        self._validate_config()
        if recipe.consistency.active and not self.uses_consistency:
            log.warning("every image is described, so the consistency losses have no input")

    def _validate_config(self) -> None:
        recipe, captioner, consistency = self.recipe, self.recipe.captioner, self.recipe.consistency
        replica_count = self.job.distribution.strategy.num_replicas_in_sync
        if self.uses_consistency and consistency.augmentation == "strong":
            import_augment_module()  # Fails before the warm-up, not after it.
        if self.uses_consistency and not self.uses_classifier:
            raise UserError("the consistency losses require a classifier: prediction_weight > 0")
        if self.uses_consistency and consistency.undescribed_batch_size % replica_count:
            raise UserError(
                f"undescribed_batch_size ({consistency.undescribed_batch_size}) must be a "
                f"multiple of the device count ({replica_count})"
            )
        is_lstm = captioner.architecture == "lstm"
        if self.uses_classifier and is_lstm and captioner.emb_dim != captioner.mem_dim:
            raise UserError(
                "architecture=lstm with prediction_weight > 0 requires "
                f"emb_dim ({captioner.emb_dim}) == mem_dim ({captioner.mem_dim})"
            )
        if recipe.use_matching and recipe.pool_size and not recipe.use_warmup:
            raise UserError(
                f"pool_size ({recipe.pool_size}) is filled by the warm-up captioner; set "
                "use_warmup=true or pool_size=0"
            )
        if recipe.use_matching and recipe.matching.by != "similarity":
            raise UserError("`cprc train` matches by similarity only; set matching.by=similarity")
        if recipe.use_matching and len(sentences := self.job.data.sentences):
            validate_language(recipe.encoder.name, sentences, recipe.encoder.revision)

    def build_stages(self) -> Iterator[Stage]:
        job, recipe = self.job, self.recipe
        yield Stage(
            labeled_split.DESCRIBED_STAGE,
            lambda: labeled_split.run_described_stage(job, recipe),
            {"described_share": recipe.described_share},
        )
        settings = get_captioner_settings(job, recipe)
        settings |= {"init_from": None} | get_initial_settings(recipe)
        settings["prediction"] = recipe.prediction if self.uses_classifier else None
        pairs_stage, previous = labeled_split.DESCRIBED_STAGE, None
        if recipe.use_warmup:
            yield self._build_training_stage("warmup", pairs_stage, previous, settings)
            previous = "warmup"
        if recipe.use_matching:
            yield self._build_matching_stage(previous or pairs_stage)
            pairs_stage = MATCHING_STAGE
        for name in ["cross_entropy", *["self_critical"] * recipe.use_self_critical]:
            yield self._build_training_stage(name, pairs_stage, previous, settings)
            previous = name
        if not recipe.use_self_training:
            return
        if len(self.undescribed) >= _MIN_UNDESCRIBED_RATIO * len(self.described):
            yield from self._build_self_training_stages(name)
        else:
            log.info(
                "self_training: skipped; it needs %d undescribed images for each described one",
                _MIN_UNDESCRIBED_RATIO,
            )

    def _build_self_training_stages(self, previous: str) -> Iterator[Stage]:
        job, recipe = self.job, self.recipe

        def run_self_training() -> dict[str, Any]:
            pairs = load_pairs(job, recipe, TEACHER_STAGE)
            features = load_image_features(job, recipe, job.train_split, pairs.indices)
            keep_prob = recipe.self_training.feature_keep_prob or recipe.captioner.feature_keep_prob
            captioner = recipe.captioner.model_copy(update={"feature_keep_prob": keep_prob})
            stage = CaptionerStage(
                job,
                recipe.model_copy(update={"captioner": captioner}),
                "self_training",
                features,
                job.get_stage_directory(previous),
                true_pairs=self._load_true_pairs(),
            )
            return train_student(stage, pairs, recipe.self_training)

        yield Stage(
            TEACHER_STAGE,
            lambda: run_teacher(job, recipe, previous, self.undescribed),
            {"teacher": recipe.teacher, "undescribed_share": recipe.consistency.undescribed_share},
            [previous],
        )
        settings = {"self_training": recipe.self_training}
        yield Stage("self_training", run_self_training, settings, [TEACHER_STAGE])

    def _load_true_pairs(self) -> Pairs:
        return load_pairs(self.job, self.recipe, labeled_split.DESCRIBED_STAGE)

    def _build_matching_stage(self, previous: str) -> Stage:
        job, recipe = self.job, self.recipe

        def match_pairs() -> dict[str, Any]:
            sampled = sample_sentences(job, recipe, self.described)
            space = build_similarity_space(job, recipe.encoder)
            return run_matching(job, recipe.matching, space, self.described, sampled)

        settings = {"matching": recipe.matching, "encoder": recipe.encoder}
        return Stage(MATCHING_STAGE, match_pairs, settings | {"pool": recipe.pool_size}, [previous])

    def _build_training_stage(
        self, name: str, pairs_stage: str, previous: str | None, settings: dict[str, Any]
    ) -> Stage:
        """A stage that learns the pairs of `pairs_stage`, from the model of `previous`."""
        job, recipe, config = self.job, self.recipe, getattr(self.recipe, name)
        uses_consistency = self.uses_consistency and name != "warmup"
        initial = job.get_stage_directory(previous) if previous else get_initial_directory(recipe)

        def train_captioner() -> dict[str, Any]:
            pairs = load_pairs(job, recipe, pairs_stage)
            features = load_image_features(job, recipe, job.train_split, pairs.indices)
            stage = CaptionerStage(
                job, recipe, name, features, initial, true_pairs=self._load_true_pairs()
            )
            views = classes = None
            if uses_consistency:
                views = AugmentedViews(job, recipe, self.consistency_images)
                directory, cards = job.get_stage_directory(name), views.build_cards()
                job.distribution.run_on_chief(lambda: write_section(directory, "views", cards))
            if self.uses_classifier:
                classes = labeled_split.ClassTargets(job, recipe.prediction, pairs, self.described)

            def create_task() -> Task:
                objective = Objective(stage, recipe, config, pairs, classes, views)
                if previous and objective.classifier:
                    path = job.get_stage_directory(previous) / "classifier.safetensors"
                    load_weights(objective.classifier, path)
                return objective.create_task(validate_initial=initial is not None)

            return stage.train(create_task, config)

        own = {name: config, "consistency": recipe.consistency if uses_consistency else None}
        needs = [pairs_stage, previous] if previous else [pairs_stage]
        return Stage(name, train_captioner, settings | own, needs)
