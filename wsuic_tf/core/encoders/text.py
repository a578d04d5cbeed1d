"""The text tower of SigLIP (Zhai et al. 2023) and SigLIP 2, and their tokenizers."""

import string
import unicodedata
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np
import sentencepiece
import tensorflow as tf

from wsuic_tf.core.encoders.base import (
    ConfiguredModel,
    EagerlyBuiltLayer,
    get_sublayer_options,
    read_weight,
)
from wsuic_tf.core.encoders.checkpoint import REMEDY
from wsuic_tf.core.encoders.transformer import (
    Linear,
    ProjectionHook,
    Transformer,
    TransformerConfig,
)
from wsuic_tf.core.io.errors import CorruptFileError
from wsuic_tf.core.settings import Settings

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


def canonicalize_text(text: str) -> str:
    """Text as in SigLIP's training: lower case, no ASCII punctuation, single spaces."""
    return " ".join(text.lower().translate(_NO_PUNCTUATION).split())


def canonicalize_siglip2_text(text: str) -> str:
    """Lower case, single spaces and NFC, which Gemma's tokenizer omits. Punctuation is kept."""
    return " ".join(unicodedata.normalize("NFC", text.lower()).split())


class TextFormat(NamedTuple):
    """The input that a text tower was trained on."""

    tokenizer_file: str
    canonicalize: Callable[[str], str]
    """Sentences with the same result have the same tokens."""
    pads_with_end_token: bool
    is_multilingual: bool


SIGLIP_TEXT = TextFormat(
    "spiece.model", canonicalize_text, pads_with_end_token=True, is_multilingual=False
)
SIGLIP2_TEXT = TextFormat(
    "tokenizer.model", canonicalize_siglip2_text, pads_with_end_token=False, is_multilingual=True
)


class Tokenizer:
    def __init__(self, path: Path, length: int, text_format: TextFormat) -> None:
        """`path` is a SentencePiece model; `length` is the token count of every output."""
        try:
            self._processor = sentencepiece.SentencePieceProcessor(model_file=str(path))
        except (OSError, RuntimeError, ValueError) as error:
            raise CorruptFileError(path.resolve(), "not a SentencePiece model", REMEDY) from error
        self._length, self._format = length, text_format

    def _encode(self, sentence: str) -> list[int]:
        return self._processor.encode(self._format.canonicalize(sentence))[: self._length - 1]

    def count_tokens(self, sentence: str) -> int:
        """The number of positions before the padding."""
        return len(self._encode(sentence)) + 1

    def __call__(self, sentence: str) -> np.ndarray:
        """int32 [T]: pieces, the end token, then padding, which the tower does not mask."""
        token_ids = self._encode(sentence)
        end_id = self._processor.eos_id()
        padding_id = end_id if self._format.pads_with_end_token else self._processor.pad_id()
        padding = [padding_id] * (self._length - 1 - len(token_ids))
        return np.array([*token_ids, end_id, *padding], np.int32)


class TextEncoderConfig(Settings):
    """The defaults are SigLIP-base's."""

    transformer: TransformerConfig = TransformerConfig(activation="gelu_pytorch_tanh")
    vocabulary_size: int = 32000
    length: int = 64
    feature_dim: int = 768


class TokenEmbedding(EagerlyBuiltLayer):
    """Token ids [B, T] -> [B, T, D], with positions added."""

    def __init__(self, config: TextEncoderConfig, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        width = config.transformer.width
        self.tokens = self.add_zeros("tokens", (config.vocabulary_size, width), autocast=False)
        self.positions = self.add_zeros("positions", (config.length, width))

    def call(self, token_ids: tf.Tensor) -> tf.Tensor:
        # Reading or casting the whole table first would copy it for every batch.
        rows = tf.cast(tf.gather(self.tokens.value, token_ids), self.compute_dtype)
        rows = rows if self.tokens.trainable else tf.stop_gradient(rows)
        return rows + read_weight(self.positions)


@keras.saving.register_keras_serializable(package="wsuic_tf")
class TextEncoder(ConfiguredModel[TextEncoderConfig]):
    """Token ids [B, T] -> float32 [B, D], in the space of the image tower's `pooled`."""

    def __init__(
        self,
        architecture: TextEncoderConfig | dict[str, Any],
        name: str = "text_encoder",
        **kwargs: Any,
    ) -> None:
        config = TextEncoderConfig.model_validate(architecture)
        super().__init__(config, name=name, **kwargs)
        self.feature_dim = config.feature_dim
        self.embedding = TokenEmbedding(config, **get_sublayer_options(self, "embedding"))
        self.transformer = Transformer(
            config.transformer, **get_sublayer_options(self, "transformer")
        )
        self.head = Linear(
            config.transformer.width, config.feature_dim, **get_sublayer_options(self, "head")
        )

    def call(self, token_ids: tf.Tensor) -> tf.Tensor:
        return self.pool_tokens(self.embedding(token_ids))

    def pool_tokens(self, tokens: tf.Tensor, hooks: Sequence[ProjectionHook] = ()) -> tf.Tensor:
        """Embedded tokens [B, T, width] -> float32 [B, D]."""
        last_token = self.transformer(tokens, last_only=True, hooks=hooks)[:, 0]
        return tf.cast(self.head(last_token), tf.float32)
