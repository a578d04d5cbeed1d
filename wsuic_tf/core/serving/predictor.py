"""Captions any number of images in order, with a model in this process or on a server."""

import abc
import collections
import dataclasses
import functools
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypedDict, Unpack, overload

import numpy as np

from wsuic_tf.core.io.batching import map_batches_isolating_errors
from wsuic_tf.core.io.errors import UserError
from wsuic_tf.core.jobs.caption_options import CaptionOptions
from wsuic_tf.core.pixels.normalization import read_image
from wsuic_tf.core.serving.inputs import (
    Source,
    is_path,
    is_single_source,
    read_region_features,
)
from wsuic_tf.core.text.content_words import extract_tags

if TYPE_CHECKING:
    import keras

    from wsuic_tf.core.text.vocabulary import Vocabulary

type Outcome = Prediction | UserError
"""An image's prediction, or the reason why it has none."""


class CaptionKeywords(TypedDict, total=False):
    """The fields of `CaptionOptions`, except `beam_size`."""

    num_captions: int | None
    max_length: int | None
    banned_words: str | Iterable[str] | None
    raw_text: bool


@dataclasses.dataclass(frozen=True)
class Prediction:
    caption: str
    captions: list[str] | None = None
    """With `num_captions`: up to that many distinct captions, best first."""
    embedding: np.ndarray | None = None
    """float32 [F], the encoder's pooled features. A server returns none."""
    served_version: str | None = None
    """The version of the model that a server used for this image."""
    confidence: float | None = None
    """From 0 to 1, of `caption`. An export from before release 0.2.0 gives none."""

    @property
    def tags(self) -> list[str]:
        return extract_tags(self.caption)


class OutputDescription(NamedTuple):
    """What is common to all predictions of one model under the same options."""

    model_version: str
    has_captions: bool


class Predictor(abc.ABC):
    """`region_dim` is the dimension of the model's region features; None if it reads images."""

    batch_size: int
    has_embeddings: bool = False

    def __init__(self, region_dim: int | None) -> None:
        self.region_dim = region_dim

    @overload
    def caption(self, images: list[Any], beam_size: int | None = None) -> list[str]: ...

    @overload
    def caption(self, images: Source, beam_size: int | None = None) -> str: ...

    @overload
    def caption(
        self, images: Any, beam_size: int | None = None, **options: Unpack[CaptionKeywords]
    ) -> Any: ...

    def caption(
        self, images: Any, beam_size: int | None = None, **options: Unpack[CaptionKeywords]
    ) -> Any:
        """One caption for one image; a list of them for a list, or for an array of images.

        With `num_captions`, a list of captions, best first, takes the place of each caption.
        An image is a path, encoded bytes, a PIL image or an array [H, W, 3]. A model trained on
        region features takes .npz paths or arrays [N, D] instead. An unreadable image raises
        UserError; `outcomes` continues past it.
        """
        is_single = is_single_source(images, self.region_dim is not None)
        captions: list[str | list[str]] = []
        for outcome in self.outcomes([images] if is_single else images, beam_size, **options):
            if isinstance(outcome, UserError):
                raise outcome if is_single else UserError(f"images[{len(captions)}]: {outcome}")
            captions.append(outcome)
        return captions[0] if is_single else captions

    def outcomes(
        self,
        images: Iterable[Source],
        beam_size: int | None = None,
        **options: Unpack[CaptionKeywords],
    ) -> Iterator[str | list[str] | UserError]:
        """Like `predict`, but yields only the text."""
        for outcome in self.predict(images, beam_size, **options):
            if isinstance(outcome, UserError):
                yield outcome
            else:
                yield (options.get("num_captions") and outcome.captions) or outcome.caption

    def predict(
        self,
        images: Iterable[Source],
        beam_size: int | None = None,
        **options: Unpack[CaptionKeywords],
    ) -> Iterator[Outcome]:
        """Exactly one outcome per image, in order. Threads read the next batch meanwhile."""
        resolved = self.resolve_options(CaptionOptions.create(beam_size=beam_size, **options))
        names: collections.deque[str] = collections.deque()

        def record_names() -> Iterator[Source]:
            for image in images:
                names.append(str(image) if is_path(image) else "")
                yield image

        predict_batch = functools.partial(self._predict_batch, options=resolved)
        sources = record_names()
        for outcome in map_batches_isolating_errors(
            self._read_source, predict_batch, sources, self.batch_size
        ):
            yield _add_file_name(names.popleft(), outcome)

    def prepare_run(self, image_count: int) -> None:  # noqa: B027 (optional to override)
        """Lets a model that has two runtimes select the faster one for `image_count` images."""

    @abc.abstractmethod
    def resolve_options(self, options: CaptionOptions) -> CaptionOptions:
        """Adds the model's stored options, or raises UserError if it cannot apply `options`."""

    @abc.abstractmethod
    def describe_outputs(self, options: CaptionOptions) -> OutputDescription: ...

    @property
    def encoder(self) -> keras.Model | None:
        """The image encoder; None if the model reads region features."""
        raise _build_unavailable_error("encoder")

    @property
    def captioner(self) -> keras.Model:
        """The trainable captioner. `caption` and `save` use its current weights."""
        raise _build_unavailable_error("captioner")

    @property
    def vocabulary(self) -> Vocabulary:
        """Converts between text and the captioner's token ids."""
        raise _build_unavailable_error("vocabulary")

    def save(self, directory: str | Path) -> Path:
        """Writes a model directory that `load` and `export` accept, and returns its path.

        `directory` must be new, empty, or written by an earlier `save` and free of other files.
        """
        raise _build_unavailable_error("save")

    def _read_source(self, source: Source) -> Any:
        """Returns one element of `_predict_batch`'s batch. Runs on a reader thread."""
        if self.region_dim:
            return read_region_features(source, self.region_dim)
        return read_image(source)

    @abc.abstractmethod
    def _predict_batch(
        self, batch: Sequence[Any], options: CaptionOptions
    ) -> Sequence[Outcome]: ...


class UnavailableAttributeError(UserError, AttributeError):
    """Also an AttributeError, so that `hasattr` returns False."""


def _build_unavailable_error(name: str) -> UnavailableAttributeError:
    return UnavailableAttributeError(
        f"an export or a server has no .{name}, because it holds only the inference graph; "
        "call wsuic_tf.load on the job or model directory"
    )


def translate_graph_error(graph_error: str) -> UserError:
    """The reason why a graph rejected an image, without TensorFlow's list of nodes."""
    if assertion := re.search(r"assertion failed: \[(.*?)\]", graph_error):
        return UserError(assertion[1])
    if re.search("jpeg|png", graph_error, re.IGNORECASE):
        return UserError("damaged image (it cannot be decoded to its end)")
    return UserError(graph_error.partition("\n")[0])


def _add_file_name(name: str, outcome: Outcome) -> Outcome:
    """Prefixes an error with the file name, unless it already contains it."""
    if isinstance(outcome, UserError) and name not in str(outcome):
        return UserError(f"{name}: {outcome}")
    return outcome
