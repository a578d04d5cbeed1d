"""The settings of a CPRC job. Importing this does not import TensorFlow."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from wsuic_tf.core.settings import (
    CrossEntropyConfig,
    KeepProbability,
    Recipe,
    SelfCriticalConfig,
    Settings,
    TeacherConfig,
    UnitInterval,
)

Fraction = Annotated[float, Field(gt=0, le=1)]


class PredictionConfig(Settings):
    """The classifier that images and captions share."""

    prediction_weight: NonNegativeFloat = 1.0
    """The weight of the classifier's supervised loss (eq. 2); 0 removes the classifier."""
    classifier_width: PositiveInt = 1024
    """The width of its hidden layers."""
    classes: Literal["labels", "words"] = "labels"
    """The data's object labels, or the captions' most frequent content words. With no labelled
    described image, it is always the words."""
    word_classes: PositiveInt = 80
    """With `classes=words`: the number of classes."""
    sentence_embedding: Literal["states", "words"] = "states"
    """A caption's embedding: the mean of the decoder's states, as in the paper, or of the words'
    own vectors. The states see the image, so they can agree with it whatever the words are."""


class ConsistencyConfig(Settings):
    """The consistency losses on undescribed images."""

    lambda1: NonNegativeFloat = 0.01
    """The weight of prediction consistency (eq. 4)."""
    lambda2: NonNegativeFloat = 10.0
    """The weight of relation consistency (eq. 5 and 6)."""
    word_samples: int = Field(default=4, ge=2)
    """With `sentence_embedding=words`: the captions sampled for each view."""
    sample_temperature: PositiveFloat = 0.5
    """The softmax temperature of those captions."""
    tau: UnitInterval = 0.1
    """The confidence gate (eq. 8): the classifier's confidence that an image must exceed to
    count."""
    views: PositiveInt = 3
    """The augmented views of each image; the paper's K."""
    augmentation: Literal["cells", "pixels", "strong"] = "cells"
    """How a view is made: mask grid cells or regions; occlude pixels; or RandAugment, then
    occlude."""
    prediction_consistency: Literal["soft", "pseudo_label"] = "soft"
    """The target of a caption's prediction: the image's probabilities, or the hard labels of the
    paper's PL ablation."""
    relation_consistency: Literal["relation", "augmentation", "embedding", "semantic"] = "relation"
    """The paper's loss, or that of its AC, Embedding+ or Semantic+ ablation."""
    consistency_images: Literal["undescribed", "described"] = "undescribed"
    """The images that these losses read; `described` is the paper's AoANet+C ablation."""
    undescribed_share: Fraction = 1.0
    """The share of the undescribed images that is used, by the teacher too."""
    undescribed_batch_size: PositiveInt = 16
    """Undescribed images in a step."""
    ramp_steps: int = Field(default=0, ge=0)
    """The lambdas rise from 0 over this many steps of `cross_entropy`."""
    stop_targets: bool = True
    """No gradient passes through the image's side of the losses."""
    freeze_classifier: bool = True
    """These losses do not train the classifier, which could satisfy them by being constant."""

    @property
    def active(self) -> bool:
        return bool(self.lambda1 or self.lambda2)


class NeighborTeacherConfig(TeacherConfig):
    """CPRC's teacher."""

    neighbors: PositiveInt = 16
    """How many of the nearest described images provide their captions as references."""


class StudentConfig(CrossEntropyConfig):
    """CPRC's student."""

    feature_keep_prob: KeepProbability | None = None
    """Replaces the captioner's, since the student has many more images than its teacher had."""


class CprcRecipe(Recipe):
    """CPRC."""

    method: Literal["cprc"] = "cprc"
    """The command that the recipe is for."""
    described_share: Fraction = 1.0
    """Keep the captions and labels of this seeded share of the described images."""
    use_matching: bool = False
    """Undescribed images learn the sentences matched to them, beside the true pairs."""
    pool_size: int = Field(default=0, ge=0)
    """With fewer sentences than this to match, the warm-up captioner samples the rest. It needs
    `use_warmup`."""
    use_warmup: bool = True
    """Whether the `warmup` stage runs."""
    use_self_critical: bool = True
    """Whether the `self_critical` stage runs."""
    use_self_training: bool = False
    """Whether the `teacher` and `self_training` stages run."""
    prediction: PredictionConfig = PredictionConfig()
    consistency: ConsistencyConfig = ConsistencyConfig()
    warmup: CrossEntropyConfig = CrossEntropyConfig()
    cross_entropy: CrossEntropyConfig = CrossEntropyConfig()
    self_critical: SelfCriticalConfig = SelfCriticalConfig()
    teacher: NeighborTeacherConfig = NeighborTeacherConfig()
    self_training: StudentConfig = StudentConfig()
