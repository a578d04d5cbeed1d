"""The settings of WS-UIC's captioning stages."""

from typing import Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from wsuic_tf.core.settings import (
    CrossEntropyConfig,
    PolicyConfig,
    Settings,
    TeacherConfig,
    TrainingConfig,
    UnitInterval,
)


class ConceptsConfig(Settings):
    """The concepts of the training images."""

    trust_labels: bool = True
    """A training image that has labels gets those, not the classifier's predictions."""
    corpus_words: PositiveInt = 400
    """Without labels: how many of the corpus's content words become concepts."""
    corpus_threshold: UnitInterval = 0.2
    """Without labels: the share of an image's matched sentences that must name a concept."""
    imagenet_weight: NonNegativeFloat = 0.5
    """The weight of ImageNet's words in a sentence's likelihood; below 1, since many repeat a
    label."""


class ImagenetConfig(Settings):
    """ImageNet's words."""

    class_names: str = "microsoft/resnet-50"
    """A hub name or a directory whose config.json names the 1,000 classes in `id2label`."""
    name: str | None = None
    """An encoder with an ImageNet head, beside those of the captioner and the classifier."""


class TextConfig(TrainingConfig):
    """Stages that train on sentences alone."""

    lr: PositiveFloat = 1e-3
    """The peak learning rate."""

    @property
    def captions_per_step(self) -> int | None:
        return self.batch_size


class Obj2senConfig(TextConfig):
    """Generating a sentence from keywords."""

    keyword_keep_prob: UnitInterval = 1.0
    """Below 1, the decoder learns to generate a sentence from a subset of its keywords."""
    relation_keywords: bool = False
    """Whether relations are keywords too, so that they reach the pseudo captions."""


class PseudoPairsConfig(Settings):
    """Pseudo captions."""

    max_keywords: PositiveInt = 5
    """The most concepts that one pseudo caption is generated from."""
    drawn_captions: int = Field(default=0, ge=0)
    """Sampled captions for each image, beside the paper's one from beam search."""
    mention_rate: UnitInterval = 0.8
    """A sampled caption mentions each object with this probability times its confidence."""
    word_temperature: PositiveFloat = 0.5
    """The softmax temperature of the sampled captions; at 1 they are often incoherent."""


class ImCaptionConfig(CrossEntropyConfig):
    """The first captioner."""

    matched_share: UnitInterval = 0.0
    """With `obj2sen` and `use_matching`: the share of the targets that are matched sentences."""


class ConceptTeacherConfig(TeacherConfig):
    """WS-UIC's teacher."""

    absence_penalty: NonNegativeFloat = 0.0
    """Lowers a beam's CIDEr-D by this times the improbability of each object that it names."""


class AdversarialConfig(PolicyConfig):
    """Adversarial training."""

    gen_lr: PositiveFloat = 1e-4
    """The captioner's learning rate."""
    dis_lr: PositiveFloat = 1e-4
    """The discriminator's learning rate."""
    beta_1: UnitInterval = 0.5
    discount: UnitInterval = 0.9
    """The discount factor of the per-word rewards."""
    max_advantage: PositiveFloat = 5.0
    """Advantages are clipped to this magnitude."""


class FullConfig(AdversarialConfig):
    """WS-UIC's rewards."""

    w_adv: NonNegativeFloat = 1.0
    """The weight of the discriminator's reward. With `w_mse` and `w_sentence` at 0 too, there is no
    discriminator."""
    w_mse: NonNegativeFloat = 100.0
    """The weight of image reconstruction."""
    w_sentence: NonNegativeFloat = 1.0
    """The weight of sentence reconstruction."""
    w_obj: NonNegativeFloat = 10.0
    """Multiplies `object_reward`, `relation_reward` and `uno_penalty`."""
    object_reward: NonNegativeFloat = 1.0
    """The reward for naming a recognised object; the paper's alpha."""
    relation_reward: NonNegativeFloat = 0.5
    """The reward for naming a recognised relation; the paper's beta."""
    uno_penalty: NonNegativeFloat = 1.0
    """The penalty for naming an unrecognised object (UnO); the paper's lambda."""
    uno_weight: Literal["learned", "classifier", "const"] = "learned"
    """What scales that penalty: a learned head, the classifier's probability of absence, or a
    constant."""
    w_cider: float = Field(default=0.0, ge=0)
    """The weight of CIDEr-D against the image's pseudo or matched captions; not in the paper."""

    @property
    def adversarial(self) -> bool:
        return bool(self.w_adv or self.w_mse or self.w_sentence)
