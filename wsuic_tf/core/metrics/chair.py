"""CHAIR (Rohrbach et al., 2018): how often captions mention objects that are not in the image."""

import dataclasses
import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from wsuic_tf.core.text.tokenizer import TokenUnit
from wsuic_tf.core.text.vocabulary import PAD, Vocabulary

if TYPE_CHECKING:
    from wsuic_tf.core.text.concepts import Concepts

type Tokens = Sequence[str]

# Compounds in which only one word names an object, as in the authors' implementation: a "baby
# elephant" is not a person and a "toilet seat" is not a chair.
_ANIMALS = ("bird", "cat", "dog", "horse", "sheep", "cow", "elephant", "bear", "zebra", "giraffe")
_COMPOUND_GROUPS = (
    *((animal, f"baby {animal}", f"adult {animal}") for animal in _ANIMALS),
    ("airplane", "passenger jet"),
    ("train", "passenger train"),
    ("toilet", "toilet seat"),
)
_IGNORED_COMPOUNDS = ("train track", "baby animal", "adult animal", "baby cub", "adult cub")


@dataclasses.dataclass(frozen=True)
class ObjectLabels:
    """The ground truth of CHAIR.

    Attributes:
        labels: the class names of each image, in the order of the references.
        groups: each is a class followed by any names for it. If given, they replace the built-in
            English synonyms, so that the authors' word list gives comparable scores.
        class_names: further classes to look for, which none of these images is labelled with.
    """

    labels: Sequence[Collection[str]]
    groups: Sequence[Sequence[str]] = ()
    class_names: Collection[str] = ()


def count_hallucinations(
    candidates: Sequence[Tokens],
    references: Sequence[Sequence[Tokens]],
    objects: ObjectLabels,
    unit: TokenUnit,
) -> np.ndarray:
    """Returns float64[images, 3]: has a hallucination, hallucinated mentions, all mentions.

    An object is true of an image if its labels or its references contain it or a hyponym of it.
    """
    from wsuic_tf.core.text.concepts import Concepts  # The other metrics need no lemmatizer.

    names = sorted({*objects.class_names, *(g[0] for g in objects.groups)}.union(*objects.labels))
    words = set().union(*candidates, *itertools.chain.from_iterable(references))
    vocabulary = Vocabulary(sorted(words), unit)
    concepts = Concepts.from_names(
        [*names, *(name for name in _IGNORED_COMPOUNDS if name not in names)],
        vocabulary,
        groups=[*objects.groups, *_COMPOUND_GROUPS],
        use_builtin_lists=not objects.groups,
    )
    class_indices = {name: index for index, name in enumerate(names)}
    present = [{class_indices[name] for name in labels} for labels in objects.labels]
    for image, classes in _find_mentions(references, vocabulary, concepts):
        present[image].update(classes.tolist())
    counts = np.zeros((len(candidates), 3))
    for image, classes in _find_mentions([[c] for c in candidates], vocabulary, concepts):
        if classes.min() < len(names):  # The ignored compounds have the higher indices.
            is_true = concepts.covers[np.ix_(list(present[image]), classes)].any()
            counts[image, 1:] += not is_true, 1
    counts[:, 0] = counts[:, 1] > 0
    return counts


def compute_chair(counts: np.ndarray) -> dict[str, np.ndarray]:
    """Two float64[...] scores from `count_hallucinations` [..., 3] or a mean of its rows."""
    caption_share, hallucinated, mentioned = np.moveaxis(counts, -1, 0)
    return {"CHAIRs": caption_share, "CHAIRi": hallucinated / np.where(mentioned, mentioned, 1)}


def _find_mentions(
    images: Sequence[Sequence[Tokens]], vocabulary: Vocabulary, concepts: Concepts
) -> Iterator[tuple[int, np.ndarray]]:
    """Yields the image index and the class indices of each mention."""
    token_ids: list[int] = []
    image_ends = []
    for sentences in images:
        for tokens in sentences:
            token_ids += [*vocabulary.encode_words(tokens), PAD]
        image_ends.append(len(token_ids))
    starts, phrases = concepts.find_phrases(np.array(token_ids, np.int64))
    for image, phrase in zip(np.searchsorted(image_ends, starts, "right"), phrases, strict=True):
        yield image, np.flatnonzero(concepts.phrase_classes[phrase])
