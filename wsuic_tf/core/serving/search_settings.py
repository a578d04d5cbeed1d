"""The inputs of the search that the caption options determine. Does not import TensorFlow."""

from typing import Any, NamedTuple

import numpy as np

from wsuic_tf.core.jobs.caption_options import CaptionOptions
from wsuic_tf.core.serving.banned_words import encode_banned_words
from wsuic_tf.core.text.vocabulary import Vocabulary


class SearchSettings(NamedTuple):
    beam_size: Any
    caption_count: Any
    max_length: Any
    """In tokens, without END. 0 selects the model's own limit, and no caption is shortened."""
    banned_sequences: Any
    """From `encode_banned_words`."""

    @classmethod
    def from_options(
        cls, options: CaptionOptions, default_beam_size: int, vocabulary: Vocabulary
    ) -> SearchSettings:
        caption_count = options.num_captions or 1
        return cls(
            max(options.beam_size or default_beam_size, caption_count),
            caption_count,
            options.max_length or 0,
            encode_banned_words(options.banned_words, vocabulary),
        )

    def convert_to_arrays(self) -> dict[str, np.ndarray]:
        """The int32 inputs of an exported graph, by name."""
        return {name: np.asarray(value, np.int32) for name, value in self._asdict().items()}
