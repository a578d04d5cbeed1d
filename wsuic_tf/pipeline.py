"""WS-UIC's stages: their order, and what each depends on."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from wsuic_tf.core.io.console import log
from wsuic_tf.core.io.errors import UserError
from wsuic_tf.core.jobs.job import Job
from wsuic_tf.core.jobs.job_files import Results
from wsuic_tf.core.jobs.stages import Stage
from wsuic_tf.core.settings.recipes import Overrides
from wsuic_tf.core.text.concepts import Concepts
from wsuic_tf.core.training.captioning import CaptionerStage, get_captioner_settings
from wsuic_tf.core.training.features import get_encoder_config, load_image_features
from wsuic_tf.core.training.initial_model import get_initial_directory, get_initial_settings
from wsuic_tf.core.training.job_runner import run_job
from wsuic_tf.core.training.matching_stage import (
    MATCHING_STAGE,
    build_similarity_space,
    run_matching,
)
from wsuic_tf.core.training.pairs import MixedPairs, Pairs, load_pairs
from wsuic_tf.core.training.retrieval_stages import build_retrieval_stages
from wsuic_tf.core.training.self_training import TEACHER_STAGE, train_student
from wsuic_tf.object_recognition.backbones import can_localize
from wsuic_tf.object_recognition.stages import (
    find_instances,
    store_instance_settings,
    train_classifier,
    train_irnet,
)
from wsuic_tf.recognition.concepts import write_report_overlays
from wsuic_tf.relation_recognition.stages import train_relations
from wsuic_tf.settings import WsuicRecipe
from wsuic_tf.unpaired_captioning import text_stages
from wsuic_tf.unpaired_captioning.concept_predictions import (
    CORPUS_STAGE,
    ConceptPredictions,
    build_likelihood_space,
    find_corpus_concepts,
)
from wsuic_tf.unpaired_captioning.criterion import ConsensusCriterion
from wsuic_tf.unpaired_captioning.full_training import FullTraining
from wsuic_tf.unpaired_captioning.imagenet_concepts import (
    IMAGENET_STAGE,
    find_imagenet_concepts,
    find_imagenet_encoders,
)
from wsuic_tf.unpaired_captioning.pair_stages import (
    run_teacher,
    train_im_caption,
    train_on_own_captions,
)
from wsuic_tf.unpaired_captioning.pseudo_pairs import write_pseudo_pairs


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
    """Trains a captioner without pairs; returns the results of each finished stage.

    Args:
        data_dir: What `prepare` wrote.
        job_dir: Where the job is kept. The same call again goes on where it stopped.
        config: A recipe's name, or a YAML file.
        overrides: Settings by key, or `KEY=VALUE` strings.
        stages: Run only these.
        cache_dir: Where features are cached; by default inside `data_dir`.
        precision: `auto`, `float32`, `bfloat16` or `float16`.
        overwrite: Retrain the stages that were made from other data or settings.
        reuse: Other jobs, whose finished stages are copied where they are the same.
        init_from: A job, a model, `hf://USER/REPO` or `builtin` to start from. With corrections
            in the data, only those are learned.
    """
    results = run_job(
        WsuicRecipe,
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
        select_default_recipe=lambda data: "wsuic" if data.objects else "wsuic_siglip",
    )
    if "classifier" in results:
        log.info(
            "This recipe uses no image-text pair, in pretraining either. Where that is not "
            "required, --config=wsuic_siglip gives much better captions"
        )
    return results


def _build_stages(job: Job, recipe: WsuicRecipe) -> Iterator[Stage]:
    data = job.data
    if not len(data.sentences):
        raise UserError(
            f"{data.directory} has no sentences; run prepare with --sentences, or use "
            "`cprc train` for captioned images"
        )
    if recipe.use_retrieval:
        return build_retrieval_stages(job, recipe, job.train_split.described)
    if not len(job.train_split):
        raise UserError(
            f"{data.directory} has no images; run prepare with --images, or use "
            "--config=wsuic_siglip, which needs none"
        )
    return _Pipeline(job, recipe).build_stages()


class _Pipeline:
    def __init__(self, job: Job, recipe: WsuicRecipe) -> None:
        data = job.data
        if recipe.needs_labels and not data.objects:
            raise UserError(
                f"{data.directory} has no object labels; run prepare with --objects, or use "
                "--config=wsuic_siglip, which needs none"
            )
        self.job, self.recipe = job, recipe
        self.uses_obj2sen = recipe.pairs_from == "obj2sen"
        self.uses_matching = recipe.use_matching or not self.uses_obj2sen
        self.pairs_stage = "pseudo_pairs" if self.uses_obj2sen else MATCHING_STAGE
        self.references_stage = MATCHING_STAGE if self.uses_matching else self.pairs_stage
        self.object_stage = "classifier" if recipe.needs_labels else CORPUS_STAGE
        self.uses_relations = bool(recipe.needs_labels and recipe.use_relations and data.relations)
        self.concept_stages = [self.object_stage, *["relations"] * self.uses_relations]
        self.keyword_stages = self.concept_stages[: 2 if recipe.obj2sen.relation_keywords else 1]
        self.text_settings: dict[str, Any] = {
            "captioner": recipe.captioner,
            "decoding": recipe.decoding,
        }

    def build_stages(self) -> Iterator[Stage]:
        if self.recipe.needs_labels:
            yield from self._build_recognition_stages()
        if self.uses_obj2sen:
            yield from self._build_obj2sen_stages()
        if self.uses_matching and self.recipe.needs_labels:
            yield from self._build_concept_matching_stages()
        elif self.uses_matching:
            yield from self._build_similarity_matching_stages()
        yield from self._build_captioner_stages()
        if self.recipe.use_self_training:
            yield from self._build_self_training_stages()

    def _build_stage(
        self,
        name: str,
        run: Callable[[], dict[str, Any]],
        needs: Sequence[str] = (),
        **other_settings: Any,
    ) -> Stage:
        """A stage that depends on the recipe's section of its name, and on `other_settings`."""
        own_settings = {name: getattr(self.recipe, name)} if name != CORPUS_STAGE else {}
        return Stage(name, run, own_settings | other_settings, needs)

    def _load_predictions(self, stages: Sequence[str]) -> list[ConceptPredictions]:
        return [ConceptPredictions.load(self.job, stage, self.recipe.concepts) for stage in stages]

    def _build_recognition_stages(self) -> Iterator[Stage]:
        job, recipe = self.job, self.recipe
        classifier, irnet, instances = recipe.classifier, recipe.irnet, recipe.instances
        uses_graph = self.uses_relations and recipe.relations.network != "pooled"
        has_masks = uses_graph or can_localize(classifier)
        last_object_stage = "instances" if has_masks else "classifier"
        overlay_stage = "relations" if self.uses_relations else last_object_stage

        def build_stage(
            name: str, run: Callable[[], dict[str, Any]], *needs: str, **other_settings: Any
        ) -> Stage:
            def run_with_overlays() -> dict[str, Any]:
                results = run()
                if name == overlay_stage:
                    job.distribution.run_on_chief(lambda: write_report_overlays(job, name))
                return results

            return self._build_stage(name, run_with_overlays, needs, **other_settings)

        yield build_stage("classifier", lambda: train_classifier(job, classifier))
        needs = ["classifier"]
        if has_masks and instances.source == "irnet":
            yield build_stage("irnet", lambda: train_irnet(job, classifier, irnet), *needs)
            needs.append("irnet")
        if uses_graph:
            yield build_stage(
                "instances", lambda: find_instances(job, classifier, instances), *needs
            )
        elif has_masks:
            yield build_stage(
                "instances", lambda: store_instance_settings(job, instances), *needs, nodes=False
            )
        if self.uses_relations:
            yield build_stage(
                "relations",
                lambda: train_relations(job, recipe.relations),
                "instances" if uses_graph else "classifier",
            )

    def _get_keywords(self) -> Concepts:
        data = self.job.data
        kinds = [data.objects, data.relations][: len(self.keyword_stages)]
        return Concepts.from_parts([kind for kind in kinds if kind is not None])

    def _build_obj2sen_stages(self) -> Iterator[Stage]:
        job, recipe = self.job, self.recipe

        def write_pairs() -> dict[str, Any]:
            kinds = self._load_predictions(self.keyword_stages)
            return write_pseudo_pairs(job, recipe, kinds, recipe.pseudo_pairs)

        # Without relation labels, or with `use_relations=false`, the setting has no effect.
        config = recipe.obj2sen.model_copy(
            update={"relation_keywords": "relations" in self.keyword_stages}
        )
        yield Stage(
            "obj2sen",
            lambda: text_stages.train_obj2sen(job, recipe, self._get_keywords(), config),
            {"obj2sen": config} | self.text_settings,
        )
        needs = [*self.keyword_stages, "obj2sen"]
        yield self._build_stage("pseudo_pairs", write_pairs, needs, concepts=recipe.concepts)

    def _build_concept_matching_stages(self) -> Iterator[Stage]:
        job, recipe = self.job, self.recipe
        encoders = []
        if recipe.use_imagenet_concepts:
            candidates = get_encoder_config(job, recipe), recipe.classifier.encoder
            encoders = find_imagenet_encoders(recipe.imagenet_concepts, candidates)
        word_stages = [IMAGENET_STAGE] if encoders else []

        def match_pairs() -> dict[str, Any]:
            labels = self._load_predictions(self.concept_stages)
            words = next(iter(self._load_predictions(word_stages)), None)
            space = build_likelihood_space(job, labels, words, recipe.concepts.imagenet_weight)
            return run_matching(job, recipe.matching, space, job.train_split.described)

        if encoders:
            yield self._build_stage(
                IMAGENET_STAGE,
                lambda: find_imagenet_concepts(job, recipe.imagenet_concepts, encoders),
                heads={str(index): encoder for index, encoder in enumerate(encoders)},
            )
        needs = [*self.concept_stages, *word_stages]
        yield self._build_stage(MATCHING_STAGE, match_pairs, needs, concepts=recipe.concepts)

    def _build_similarity_matching_stages(self) -> Iterator[Stage]:
        job, recipe = self.job, self.recipe

        def match_pairs() -> dict[str, Any]:
            space = build_similarity_space(job, recipe.encoder)
            return run_matching(job, recipe.matching, space, job.train_split.described)

        yield self._build_stage(MATCHING_STAGE, match_pairs, encoder=recipe.encoder)
        yield self._build_stage(
            CORPUS_STAGE,
            lambda: find_corpus_concepts(job, recipe.concepts),
            [MATCHING_STAGE],
            concepts=recipe.concepts,
        )

    def _load_references(self) -> Pairs:
        return load_pairs(self.job, self.recipe, self.references_stage)

    def _create_captioner_stage(self, name: str, previous: str | None = None) -> CaptionerStage:
        job, recipe = self.job, self.recipe
        return CaptionerStage(
            job,
            recipe,
            name,
            load_image_features(job, recipe, job.train_split),
            job.get_stage_directory(previous) if previous else get_initial_directory(recipe),
            # Against its own pseudo captions, `im_caption` would beat every later stage.
            ConsensusCriterion(self._load_references()) if self.uses_matching else None,
        )

    def _build_captioner_stages(self) -> Iterator[Stage]:
        job, recipe, full_config = self.job, self.recipe, self.recipe.im_caption_full

        def run_im_caption() -> dict[str, Any]:
            pairs, config = load_pairs(job, recipe, self.pairs_stage), recipe.im_caption
            if config.matched_share and self.references_stage != self.pairs_stage:
                pairs = MixedPairs.from_pairs(pairs, self._load_references(), config.matched_share)
            keywords = self._get_keywords() if self.uses_obj2sen and not recipe.init_from else None
            stage = self._create_captioner_stage("im_caption")
            return train_im_caption(stage, pairs, config, keywords)

        def run_im_caption_full() -> dict[str, Any]:
            predictions = self._load_predictions(self.concept_stages)
            stage = self._create_captioner_stage("im_caption_full", "im_caption")
            pairs = self._load_references()
            return stage.train(
                lambda: FullTraining(stage, full_config, pairs, *predictions).create_task(),
                full_config,
            )

        yield self._build_stage(
            "im_caption",
            run_im_caption,
            [self.pairs_stage, self.references_stage, self.object_stage],
            concepts=recipe.concepts,
            **get_captioner_settings(job, recipe),
            **get_initial_settings(recipe),
        )
        if full_config.adversarial:
            yield self._build_stage(
                "sentence_ae",
                lambda: text_stages.train_sentence_ae(job, recipe, recipe.sentence_ae),
                **self.text_settings,
            )
            yield self._build_stage(
                "sentence_gan",
                lambda: text_stages.train_sentence_gan(job, recipe, recipe.sentence_gan),
                ["sentence_ae"],
            )
        needs = ["im_caption", *self.concept_stages, *["sentence_gan"] * full_config.adversarial]
        yield self._build_stage("im_caption_full", run_im_caption_full, needs)

    def _build_self_training_stages(self) -> Iterator[Stage]:
        job, recipe = self.job, self.recipe

        def write_pairs() -> dict[str, Any]:
            features = load_image_features(job, recipe, job.train_split)
            (objects,) = self._load_predictions([self.object_stage])
            return run_teacher(job, features, self._load_references(), objects, recipe.teacher)

        def run_self_training() -> dict[str, Any]:
            stage = self._create_captioner_stage("self_training", "im_caption_full")
            if recipe.use_teacher:
                pairs = load_pairs(job, recipe, TEACHER_STAGE)
                return train_student(stage, pairs, recipe.self_training)
            (objects,) = self._load_predictions([self.object_stage])
            return train_on_own_captions(stage, objects, recipe.self_training)

        if recipe.use_teacher:
            yield self._build_stage(TEACHER_STAGE, write_pairs, ["im_caption_full"])
        needs = [TEACHER_STAGE if recipe.use_teacher else "im_caption_full"]
        yield self._build_stage("self_training", run_self_training, needs)
