"""What the predictors that run in this process share. Does not import TensorFlow."""

import abc
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np

from wsuic_tf.core.io.errors import UserError
from wsuic_tf.core.jobs.caption_options import CaptionOptions
from wsuic_tf.core.serving.inputs import Source
from wsuic_tf.core.serving.predictor import OutputDescription, Prediction, Predictor

type ImageDecoder = Callable[[bytes], np.ndarray]
"""JPEG or PNG bytes to uint8 [S, S, 3]. Must be thread-safe; raises UserError for invalid data."""


class LocalPredictor(Predictor):
    """Decodes images one by one on reader threads, so that an invalid one fails alone."""

    has_embeddings = True

    def __init__(self, image_size: int | None, feature_dim: int, options: CaptionOptions) -> None:
        super().__init__(region_dim=None if image_size else feature_dim)
        self._stored_options = options
        if image_size:
            self._decode_image = self._create_image_decoder(image_size)

    def resolve_options(self, options: CaptionOptions) -> CaptionOptions:
        return self._stored_options.apply_overrides(options)

    def describe_outputs(self, options: CaptionOptions) -> OutputDescription:
        options = self.resolve_options(options)
        version = options.format_model_version(self._compute_fingerprint())
        return OutputDescription(version, options.num_captions is not None)

    @staticmethod
    def _validate_precision(export_path: Path, requested: str, exported: str) -> None:
        if requested not in ("auto", exported):
            raise UserError(
                f"{export_path} was exported in {exported}; omit the precision, "
                f"or give the job or model directory to run it in {requested}"
            )

    @abc.abstractmethod
    def _compute_fingerprint(self) -> str: ...

    @abc.abstractmethod
    def _create_image_decoder(self, image_size: int) -> ImageDecoder: ...

    @abc.abstractmethod
    def _predict_batch(
        self, batch: Sequence[np.ndarray], options: CaptionOptions
    ) -> Sequence[Prediction]: ...

    def _read_source(self, source: Source) -> np.ndarray:
        content = super()._read_source(source)
        return content if self.region_dim else self._decode_image(content)


def build_prediction(
    texts: Iterable[str], embedding: np.ndarray, confidence: float, options: CaptionOptions
) -> Prediction:
    """An empty text after the first is padding."""
    best, *others = texts
    captions = [best, *filter(None, others)] if options.num_captions else None
    return Prediction(best, captions, embedding, confidence=float(confidence))
