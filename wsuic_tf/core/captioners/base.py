"""The interface through which decoding, training and export use a captioner.

B images are encoded once. Their N = B x copies captions (references, samples or beams) are laid
out image by image, and share the encoding instead of tiling it.
"""

import abc
import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from keras import ops

from wsuic_tf.core.distribution.rng import StatelessRng
from wsuic_tf.core.layers.attention import MASKED_SCORE
from wsuic_tf.core.layers.dense import MixedDense, TokenMatrix, add_bias
from wsuic_tf.core.layers.model import ConfiguredModel, create_keras_rng
from wsuic_tf.core.layers.normalization import FeatureNormalization
from wsuic_tf.core.settings import CaptionerConfig
from wsuic_tf.core.text.vocabulary import START

type Features = Mapping[str, tf.Tensor]
"""`pooled` [B, F] and, for attention, `grid` [B, R, F], whose all-zero rows are padding."""
type State = Any
"""Any nest of tensors whose first axis is N and whose shapes stay the same at every position."""

# Adam moves each of the many input weights by its full rate; small inputs compensate for that.
_INPUT_STD = 0.1


@dataclasses.dataclass(frozen=True)
class EncoderOutput:
    """Encoded images. `image` is [B, D]; the other fields are in each captioner's own layout."""

    image: tf.Tensor
    keys: Any = None
    values: Any = None
    padding_bias: Any = None
    """[B, R], added to attention scores: 0 at real regions and very negative elsewhere."""
    image_gates: Any = None
    """[B, 4D]: the image's part of an LSTM's gates, which is the same at every step."""

    @property
    def image_count(self) -> int | tf.Tensor:
        return ops.shape(self.image)[0]

    def repeat_per_caption(self, values: tf.Tensor, caption_count: int | tf.Tensor) -> tf.Tensor:
        """[B, D] to [N, D]."""
        return tf.gather(values, self.compute_image_indices(caption_count))

    def compute_image_indices(self, caption_count: int | tf.Tensor) -> tf.Tensor:
        """[N]: the image of each caption."""
        return tf.range(caption_count) // (caption_count // self.image_count)


class StepOutput(NamedTuple):
    hidden: tf.Tensor
    """[N, D]: the input of `compute_logits`."""
    state: State
    attention: tf.Tensor | None = None
    """[B, copies, R]"""


class Captioner(ConfiguredModel, abc.ABC):
    """A subclass creates its layers in `_add_layers`, and implements the other abstract methods.

    `precision` is that of the matrix products; weights and activations are float32.
    """

    uses_attention: ClassVar[bool] = True

    def __init__(
        self,
        config: CaptionerConfig | dict[str, Any],
        vocabulary_size: int,
        feature_dim: int,
        precision: str = "float32",
        **kwargs: Any,
    ) -> None:
        sizes = {"vocabulary_size": vocabulary_size, "feature_dim": feature_dim}
        super().__init__({"config": config, **sizes, "precision": precision}, **kwargs)
        self.config = CaptionerConfig.model_validate(config)
        self.vocabulary_size, self.feature_dim = vocabulary_size, feature_dim
        self.precision = precision
        self.seed_generator = keras.random.SeedGenerator()
        self.pooled_normalization = FeatureNormalization(feature_dim, "pooled_normalization")
        self.grid_normalization = FeatureNormalization(feature_dim, "grid_normalization")
        self.output_bias = self.add_weight((vocabulary_size,), "zeros", name="output_bias")
        # Token ids are ordered by frequency, so Zipf's law saves the first hundreds of steps.
        self.output_bias.assign(-np.log1p(np.arange(vocabulary_size, dtype="float32")))
        self._add_layers(self.config.emb_dim, self.config.mem_dim)

    @abc.abstractmethod
    def _add_layers(self, embedding_dim: int, width: int) -> None: ...

    @abc.abstractmethod
    def encode(self, features: Features, rng: StatelessRng) -> EncoderOutput: ...

    @abc.abstractmethod
    def create_state(
        self, encoded: EncoderOutput, caption_count: int | tf.Tensor, max_length: int | tf.Tensor
    ) -> State:
        """The state before position 0, with any cache preallocated for `max_length` positions."""

    @abc.abstractmethod
    def step(
        self, tokens: tf.Tensor, position: tf.Tensor, state: State, encoded: EncoderOutput
    ) -> StepOutput:
        """Reads each caption's token [N] at `position`, an int32 scalar, without dropout."""

    @abc.abstractmethod
    def teacher_force(
        self, input_tokens: tf.Tensor, encoded: EncoderOutput, rng: StatelessRng
    ) -> tf.Tensor:
        """Reads `input_tokens` [N, T]; returns the hidden state after each token, [N, T, D].

        Padding may only follow a caption's tokens, and the hidden state after it is unspecified.
        """

    def call(self, inputs: Mapping[str, tf.Tensor], training: bool | None = None) -> tf.Tensor:
        """The features and `tokens` [N, T] to the logits [N, T, V] that predict those tokens.

        `tokens` ends with END and is padded with 0; START is prepended here.
        """
        rng = create_keras_rng(self.seed_generator, training)
        input_tokens = prepend_start_token(tf.cast(inputs["tokens"], tf.int32))
        return self.compute_logits(self.teacher_force(input_tokens, self.encode(inputs, rng), rng))

    def compute_logits(
        self, hidden: tf.Tensor, temperature: float = 1.0, logit_bias: tf.Tensor | float = 0.0
    ) -> tf.Tensor:
        """[..., D] to [..., V]. `logit_bias` [V] joins the bias, which saves a pass."""
        scale = 1 / temperature
        scores = self._get_output_matrix().get_kernel().multiply_inputs(hidden * scale)
        return add_bias(scores, self.output_bias.value * scale + logit_bias)

    def summarize_logits(self, hidden: tf.Tensor, tokens: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """The logit of each of `tokens` [M] and the sum of all logits, from `hidden` [M, D].

        Both are linear in the weights, so neither needs the [M, V] logits.
        """
        matrix, bias = self._get_output_matrix(), tf.convert_to_tensor(self.output_bias.value)
        selected = tf.reduce_sum(hidden * matrix(tokens), -1) + tf.gather(bias, tokens)
        total = tf.reduce_sum(hidden * tf.reduce_sum(matrix.kernel.value, 0), -1)
        return selected, total + tf.reduce_sum(bias)

    def adapt(self, features: Mapping[str, np.ndarray]) -> None:
        """Centres and scales the inputs from a sample; encoders differ widely in both."""
        for kind, values in features.items():
            self.get_layer(f"{kind}_normalization").adapt(values, _INPUT_STD)

    @property
    def per_token_weights(self) -> list[keras.Variable]:
        """The weights whose first axis is the vocabulary."""
        matrices = (layer.kernel for layer in self.layers if isinstance(layer, TokenMatrix))
        return [self.output_bias, *matrices]

    def _add_token_layers(self, embedding_limit: float = 3**0.5, tied: bool = False) -> None:
        """The default `embedding_limit` gives unit variance."""
        size, width = self.vocabulary_size, self.config.mem_dim
        shape = size, self.config.emb_dim
        self.embedding = TokenMatrix(shape, embedding_limit, self.precision, "embedding")
        self.output_projection: TokenMatrix | None = None
        if not tied:
            self.output_projection = TokenMatrix(
                (size, width), width**-0.5, self.precision, "output_projection"
            )

    def _get_output_matrix(self) -> TokenMatrix:
        return self.embedding if self.output_projection is None else self.output_projection

    def _create_dense(
        self, name: str, input_dim: int, units: int, use_bias: bool = True
    ) -> MixedDense:
        return MixedDense(input_dim, units, self.precision, name, use_bias)

    def _create_feature_projection(self, kind: str, units: int) -> MixedDense:
        name = f"{kind}_projection"
        return MixedDense(self.feature_dim, units, self.precision, name, gain=1 / _INPUT_STD)

    def _embed_tokens(self, tokens: tf.Tensor, rng: StatelessRng) -> tf.Tensor:
        return rng.apply_dropout(tf.nn.relu(self.embedding(tokens)), self.config.keep_prob)

    def _normalize_features(self, features: Features, kind: str, rng: StatelessRng) -> tf.Tensor:
        values = self.get_layer(f"{kind}_normalization")(features[kind])
        # An image's regions share one dropout mask; independent masks would average out.
        ones = tf.ones_like(values[:, :1] if kind == "grid" else values)
        return values * rng.apply_dropout(ones, self.config.feature_keep_prob)

    def _project_features(self, features: Features, kind: str, rng: StatelessRng) -> tf.Tensor:
        """The `pooled` or `grid` features at the captioner's width."""
        values = self.get_layer(f"{kind}_projection")(self._normalize_features(features, kind, rng))
        return rng.apply_dropout(tf.nn.relu(values), self.config.keep_prob)


def prepend_start_token(targets: tf.Tensor) -> tf.Tensor:
    """`targets` [N, T] shifted right: the inputs from which they are predicted."""
    return tf.concat([tf.fill([ops.shape(targets)[0], 1], START), targets[:, :-1]], 1)


def compute_padding_bias(features: Features) -> tf.Tensor:
    """See `EncoderOutput.padding_bias`."""
    is_real = tf.reduce_max(tf.abs(tf.cast(features["grid"], tf.float32)), -1) > 0
    return tf.where(is_real, 0.0, MASKED_SCORE)


def compute_mean_region(regions: tf.Tensor, padding_bias: tf.Tensor) -> tf.Tensor:
    """The mean of the real regions: [B, R, D] to [B, D]."""
    return tf.reduce_sum(regions * tf.nn.softmax(padding_bias)[..., None], 1)
