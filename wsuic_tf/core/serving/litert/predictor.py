"""Runs a LiteRT export through ai-edge-litert. Imports neither TensorFlow nor Keras."""

import functools
import threading
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from wsuic_tf.core.encoders.litert.runtime import (
    ENCODE_INPUT,
    ENCODE_SIGNATURE,
    create_interpreter,
    require_litert,
)
from wsuic_tf.core.jobs.caption_options import CaptionOptions
from wsuic_tf.core.pixels.pillow_decoding import decode_with_pillow
from wsuic_tf.core.serving.litert.model_file import (
    SEARCH_SIGNATURE,
    read_verified_manifest,
)
from wsuic_tf.core.serving.local_predictor import ImageDecoder, LocalPredictor, build_prediction
from wsuic_tf.core.serving.predictor import Prediction
from wsuic_tf.core.serving.search_settings import SearchSettings
from wsuic_tf.core.text.vocabulary import Vocabulary

_MAX_CACHED_SETTINGS = 8


class LiteRtPredictor(LocalPredictor):
    """The signatures take one image, so `batch_size` only sets how many are read ahead."""

    batch_size = 4

    def __init__(self, path: Path, precision: str = "auto") -> None:
        require_litert()
        self.manifest = read_verified_manifest(path)
        self._validate_precision(path, precision, self.manifest.precision)
        super().__init__(self.manifest.image_size, self.manifest.feature_dim, self.manifest.options)
        self._vocabulary = self.manifest.create_vocabulary()
        interpreter = create_interpreter(path)
        self._encode = interpreter.get_signature_runner(ENCODE_SIGNATURE)
        self._search = interpreter.get_signature_runner(SEARCH_SIGNATURE)
        self._interpreter_lock = threading.Lock()  # Its tensors are shared between calls.
        self._get_settings = functools.lru_cache(_MAX_CACHED_SETTINGS)(self._build_settings)

    @property
    def vocabulary(self) -> Vocabulary:
        return self._vocabulary

    def _compute_fingerprint(self) -> str:
        return self.manifest.model_fingerprint

    def _create_image_decoder(self, image_size: int) -> ImageDecoder:
        return functools.partial(decode_with_pillow, size=image_size)

    def _build_settings(self, options: CaptionOptions) -> dict[str, np.ndarray]:
        settings = SearchSettings.from_options(options, self.manifest.beam_size, self._vocabulary)
        return settings.convert_to_arrays()

    def _predict_batch(
        self, batch: Sequence[np.ndarray], options: CaptionOptions
    ) -> Sequence[Prediction]:
        return [self._predict_image(inputs, options) for inputs in batch]

    def _predict_image(self, inputs: np.ndarray, options: CaptionOptions) -> Prediction:
        with self._interpreter_lock:
            features = self._encode(**{ENCODE_INPUT: inputs[None]})
            outputs = self._search(**features, **self._get_settings(options))
        to_text = self._vocabulary.decode if options.raw_text else self._vocabulary.format_caption
        texts = map(to_text, outputs["tokens"][0])
        return build_prediction(texts, outputs["embeddings"][0], outputs["confidence"][0], options)
