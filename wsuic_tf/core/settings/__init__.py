"""The settings that both methods share. Importing this does not import TensorFlow."""

from typing import Annotated, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

MAX_CAPTION_LENGTH = 256
UnitInterval = Annotated[float, Field(ge=0, le=1)]
KeepProbability = Annotated[float, Field(gt=0, le=1)]


class Settings(BaseModel):
    """A frozen group of settings in which an unknown key is an error."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class EncoderConfig(Settings):
    """Image encoders."""

    name: str = "timm/inception_v4.tf_in1k"
    """A hub name, or a directory with `config.json` and `model.safetensors`."""
    revision: str | None = None
    """The hub's commit, tag or branch; by default `main`. A job pins the commit that it used."""
    image_size: PositiveInt | None = None
    """The side length that images are resized to; by default the checkpoint's."""
    grid_size: PositiveInt = 4
    """The feature map is average-pooled to at most grid_size x grid_size cells."""
    merge_tokens: bool = False
    """SigLIP only: merges similar patches, which saves 39% of the image tower's arithmetic."""
    int8_cache: bool = False
    """Encodes training images with int8 weights on the CPU. Validation images stay exact."""


class TrainingConfig(Settings):
    """The training loop."""

    batch_size: PositiveInt = 64
    """Images or sentences in a step, summed over all devices."""
    max_steps: PositiveInt = 1000
    """The number of training steps of the stage."""
    optimizer: Literal["adam", "sgd"] = "adam"
    """Adam, or stochastic gradient descent without momentum."""
    beta_1: UnitInterval = 0.9
    """Adam's decay rate of the first moment."""
    weight_decay: NonNegativeFloat = 0.0
    """Decoupled from the gradient, and applied to matrices only."""
    schedule: Literal["constant", "cosine", "polynomial", "staircase"] = "cosine"
    """How the learning rate decays; `polynomial` has the power 0.9."""
    warmup_steps: int = Field(default=0, ge=0)
    """The learning rate rises from 0 over this many steps."""
    decay_steps: PositiveInt = 1000
    """The interval at which `staircase` multiplies the learning rate by 0.8."""
    clip_norm: PositiveFloat | None = 10.0
    """The maximum norm of the gradient, summed over devices; `null` for none."""
    clip_value: PositiveFloat | None = None
    """The maximum magnitude of each of the gradient's elements; `null` for none."""
    average_decay: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """Above 0, an exponential moving average of the weights is validated and saved."""
    save_summary_steps: PositiveInt = 50
    """Steps between log entries."""
    save_checkpoint_steps: PositiveInt = 250
    """Steps between checkpoints, each of which is validated."""

    @property
    def captions_per_step(self) -> int | None:
        """How many sentences a step trains on, if any. Time estimates scale with it."""
        return None


class CaptionerConfig(Settings):
    """The captioner."""

    architecture: Literal["lstm", "att2in", "updown", "aoanet", "transformer"] = "lstm"
    """The network that turns the encoder's features into a caption."""
    emb_dim: PositiveInt = 512
    """The width of the word embedding."""
    mem_dim: PositiveInt = 512
    """The width of the hidden state."""
    keep_prob: KeepProbability = 0.8
    """The keep probability of dropout in the captioner."""
    feature_keep_prob: KeepProbability = 1.0
    """The keep probability of dropout on the encoder's features."""
    image_input: Literal["first_step", "every_step"] = "every_step"
    """`lstm`: the steps at which the image is an input."""
    tie_embedding: bool = False
    """`lstm` and `transformer`: the output projection shares the embedding matrix."""
    refiner_layers: int = Field(default=6, ge=0)
    """`aoanet` and `transformer`: self-attention blocks over the regions."""
    decoder_layers: PositiveInt = 6
    """`transformer`: the number of decoder blocks."""
    heads: PositiveInt = 8
    """`aoanet` and `transformer`: the number of attention heads."""

    @model_validator(mode="after")
    def _validate_dimensions(self) -> Self:
        if self.architecture in ("aoanet", "transformer") and self.mem_dim % self.heads:
            raise ValueError(f"mem_dim={self.mem_dim} must be a multiple of heads={self.heads}")
        if self.tie_embedding and self.emb_dim != self.mem_dim:
            raise ValueError(
                f"tie_embedding requires emb_dim ({self.emb_dim}) == mem_dim ({self.mem_dim})"
            )
        return self


class DecodingConfig(Settings):
    """Beam search."""

    beam_size: int = Field(default=3, ge=1, le=64)
    """The number of beams; 1 is greedy decoding."""
    max_caption_length: int = Field(default=20, ge=2, le=MAX_CAPTION_LENGTH)
    """In tokens, the end token included."""
    length_normalization_factor: NonNegativeFloat = 0.0
    """Beams are ranked by log-probability / length ** factor."""
    min_repeat_rate: UnitInterval = 0.0
    """A caption repeats a content word only if this share of the training sentences with that word
    do, as in "a tennis player on a tennis court"."""


class CrossEntropyConfig(TrainingConfig):
    """Cross-entropy stages."""

    lr: PositiveFloat = 1e-3
    """The peak learning rate."""
    captions_per_image: PositiveInt = 5
    """The target captions of each image in a batch."""
    label_smoothing: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """The share of the target probability that is spread over the vocabulary."""
    scheduled_sampling: UnitInterval = 0.0
    """The probability that an input token is the model's own; it rises from 0 to this."""

    @property
    def captions_per_step(self) -> int | None:
        return self.batch_size * self.captions_per_image


class PolicyConfig(TrainingConfig):
    """Policy-gradient stages."""

    samples: int = Field(default=5, ge=1)
    """The captions sampled for each image."""
    baseline: Literal["greedy", "mean"] = "mean"
    """What is subtracted from a sample's reward: the greedy caption's, or the mean of the image's
    other samples."""
    sample_temperature: PositiveFloat = 1.0
    """The softmax temperature of the samples. Below 1, they resemble what beam search finds. At 1,
    a short run mostly learns shorter captions, since each additional token may be a low-reward
    sample."""

    @property
    def captions_per_step(self) -> int | None:
        return self.batch_size * self.samples

    @model_validator(mode="after")
    def _validate_sample_count(self) -> Self:
        if self.baseline == "mean" and self.samples < 2:
            raise ValueError(f"baseline=mean requires samples >= 2, not {self.samples}")
        return self


class SelfCriticalConfig(PolicyConfig):
    """CIDEr-D optimisation."""

    lr: PositiveFloat = 1e-4
    """The peak learning rate."""


class TeacherConfig(Settings):
    """The teacher, which writes the captions for self-training."""

    beams: int = Field(default=16, ge=1, le=64)
    """The candidate captions of each image."""
    kept_captions: PositiveInt = 2
    """How many of the best candidates the student learns."""
    overuse_penalty: NonNegativeFloat = 0.0
    """Disfavours the phrases that the teacher has used more often than the references do."""


class MatchingConfig(Settings):
    """Matching sentences to images."""

    by: Literal["concepts", "similarity"] = "similarity"
    """What scores a sentence: the likelihood of its concepts, or its similarity to the image under
    SigLIP."""
    sentences_per_image: PositiveInt = 16
    """How many sentences each image keeps."""
    temperature: PositiveFloat = 0.01
    """The temperature of the hubness correction, on the scale of the scores."""
    weight_temperature: PositiveFloat = 0.02
    """The temperature of the softmax that weights an image's sentences."""
    hub_correction: UnitInterval = 1.0
    """The strength of the hubness correction, which down-weights sentences that fit every image."""
    sampled: bool = False
    """Sample the sentences at `weight_temperature` and weight them equally, instead of keeping
    the best, among which a few sets of concepts would fill every image's list."""


class RetrievalConfig(Settings):
    """With `use_retrieval`: the sentences that the model keeps, and how it ranks its beams."""

    max_sentences: PositiveInt = 20_000
    """A larger corpus is sampled down to this. Each takes 1.7 kB in a model, and 3.2 kB loaded."""
    embedded_sentences: PositiveInt | None = None
    """How many of them the text tower embeds; by default all. Word vectors estimate the rest."""
    computed_padding: NonNegativeInt | None = 22
    """How many padding positions the text tower computes; it predicts the rest. `null` is exact."""
    hub_correction: UnitInterval = 0.5
    """How much a sentence's similarity is lowered for fitting every training image."""
    projection_temperature: PositiveFloat = 0.01
    """The temperature of the softmax over similarities that mixes sentences into an input."""
    image_weight: NonNegativeFloat = 0.5
    """The weight of the image's own embedding beside that mix, if training had images."""
    reference_count: Annotated[int, Field(ge=1, le=256)] = 32
    """How many retrieved sentences a beam is compared with."""
    reference_temperature: PositiveFloat = 0.03
    """The temperature of the softmax over similarities that weights them."""
    consensus_weight: NonNegativeFloat = 100.0
    """In a beam's rank, beside its mean log-probability: its consensus with those sentences."""
    agreement_weight: NonNegativeFloat = 60.0
    """Likewise, the cosine between the image and the beam's words."""
    length_bonus: float = 0.2
    """Likewise, for each token. Consensus favours short captions."""
    length_bonus_without_sentences: float = -0.2
    """Replaces `length_bonus` with `keep_sentences=false`. Agreement favours long captions."""


class SentenceTrainingConfig(CrossEntropyConfig):
    """Cross-entropy on sentences and on images; `batch_size` counts the sentences."""

    noise: NonNegativeFloat = 0.5
    """The length of the noise that is added to a sentence's unit vector."""
    image_batch_size: PositiveInt = 16
    """The images of each step, summed over all devices."""
    captions_per_image: PositiveInt = 1
    """How many of its captions each image contributes to a step."""


class TextDecoderConfig(SentenceTrainingConfig):
    """Training on the sentences, and on any true pairs."""

    max_epochs: PositiveFloat = 12.0
    """Lowers `max_steps` for a small corpus, which would be memorised, but not below 300."""

    def limit_steps(self, sentence_count: int) -> Self:
        step_count = max(round(self.max_epochs * sentence_count / self.batch_size), 300)
        return self.model_copy(update={"max_steps": min(self.max_steps, step_count)})


class ImagePairsConfig(Settings):
    """The captions that the text decoder writes for the training images."""

    kept_beams: PositiveInt = 3
    """How many of its best beams each image keeps."""
    reference_share: UnitInterval = 0.3
    """The weight of the image's retrieved sentences beside those beams."""


class DistillationConfig(SentenceTrainingConfig):
    """Training on those captions, and on the sentences."""

    described_repeats: PositiveInt = 2
    """How often an image with true captions is read in each epoch."""
    keep_sentences: bool | Literal["auto"] = True
    """With false, the model holds no sentence of the corpus, and captions without retrieval.
    `auto` is false where the images outnumber the distinct sentences, and number at least 32."""


class CorrectionConfig(SentenceTrainingConfig):
    """With `init_from`: learning a user's corrections. A model's own sentences are rehearsed."""

    batch_size: PositiveInt = 16
    """The sentences of each step, summed over all devices."""
    image_batch_size: PositiveInt = 48
    """The images of each step, summed over all devices."""
    max_steps: PositiveInt = 250
    """The number of training steps."""
    lr: PositiveFloat = 2e-3
    """The peak learning rate."""
    similarity: Annotated[float, Field(gt=0, le=0.9)] = 0.65
    """A correction also applies to images with a higher cosine than this, after subtracting the
    mean image."""
    corrected_share: PositiveFloat = 0.25
    """Corrected images are repeated until they number this share of all images."""
    max_images: PositiveInt = 4000
    """How many of the other images rehearse the initial model's captions."""


class ValidationConfig(Settings):
    """Validation."""

    use_captions: bool = True
    """Whether validation captions, if present, select the best checkpoint."""
    max_images: PositiveInt = 1000
    """How many images are captioned at each checkpoint; a stage's final score uses all."""


class Recipe(Settings):
    """Both methods."""

    seed: int = Field(default=0, ge=0, lt=2**31)
    """The seed of weights, batches, dropout and samples."""
    xla: bool | None = None
    """Whether to compile with XLA; by default on GPUs only, since it is slower on CPUs."""
    encoder: EncoderConfig = EncoderConfig()
    use_regions: bool = True
    """Read the data directory's region features, if present, instead of the encoder's."""
    captioner: CaptionerConfig = CaptionerConfig()
    decoding: DecodingConfig = DecodingConfig()
    validation: ValidationConfig = ValidationConfig()
    matching: MatchingConfig = MatchingConfig()
    use_retrieval: bool = False
    """Train on SigLIP's text embeddings and retrieve sentences, in place of the method's stages."""
    retrieval: RetrievalConfig = RetrievalConfig()
    text_decoder: TextDecoderConfig = TextDecoderConfig()
    image_pairs: ImagePairsConfig = ImagePairsConfig()
    distillation: DistillationConfig = DistillationConfig()
    init_from: str | None = None
    """A job or model of either method, whose encoder, captioner and weights are the start."""
    grow_vocabulary: bool = True
    """With `init_from`: keep its words beside those of the data."""
    use_correction: bool = True
    """With `init_from` and corrections in the data: learn those, in place of all other stages."""
    correction: CorrectionConfig = CorrectionConfig()
