"""Scores for captions given as text, on pycocoevalcap's keys and scale."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from wsuic_tf.core.io.errors import UserError
from wsuic_tf.core.metrics import java_scorers
from wsuic_tf.core.metrics.bleu import BLEU_KEYS, compute_bleu, compute_bleu_counts
from wsuic_tf.core.metrics.chair import ObjectLabels, compute_chair, count_hallucinations
from wsuic_tf.core.metrics.cider import CiderD
from wsuic_tf.core.metrics.ngrams import Sentences
from wsuic_tf.core.metrics.rouge import compute_rouge_l
from wsuic_tf.core.text.english import FUNCTION_WORDS
from wsuic_tf.core.text.tokenizer import TokenUnit, detect_token_unit, parse_token_unit, tokenize

METRICS = ("bleu", "rouge", "cider", "meteor", "spice", "chair")
DEFAULT_METRICS = ("bleu", "rouge", "cider")
SCORE_KEYS = (*BLEU_KEYS, "ROUGE_L", "CIDEr", "METEOR", "SPICE", "CHAIRs", "CHAIRi")
MIN_CIDER_IMAGE_COUNT = 50

_METRIC_ALIASES = {"rougel": "rouge", "ciderd": "cider"} | {f"bleu{n}": "bleu" for n in "1234"}
_METRIC_ALIASES |= {"chairs": "chair", "chairi": "chair"}
_TITLES = {"ROUGE_L": "ROUGE-L", "CIDEr": "CIDEr-D"} | {f"Bleu_{n}": f"BLEU-{n}" for n in "1234"}
# Words that cannot end a caption, excluding those that are also particles ("looks on").
_NON_FINAL_WORDS = frozenset(
    ("a", "an", "the", "its", "their", "and", "or", "but", "while", "as", "of", "with", "in", "at")
) | {"to", "for", "from", "into", "onto", "near", "toward", "towards", "beside", "between"}
_REPEATED_CHARACTER_COUNT = 3


@dataclasses.dataclass
class Scores:
    """`overall`, `per_image` and `unavailable` share keys: Bleu_1..4, ROUGE_L, CIDEr, ..."""

    overall: dict[str, float] = dataclasses.field(default_factory=dict)
    """On pycocoevalcap's scale, not x100."""
    per_image: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    """One score for each image, in the order of the captions."""
    unavailable: dict[str, str] = dataclasses.field(default_factory=dict)
    """The reason why each missing metric could not be computed."""
    notes: list[str] = dataclasses.field(default_factory=list)
    """Warnings for the user."""
    bleu_counts: np.ndarray | None = None
    """Per image; these give the BLEU of any subset."""
    chair_counts: np.ndarray | None = None
    """Per image; these give the CHAIR of any subset."""
    unit: TokenUnit = "words"
    """`words` or `characters`."""


class References:
    """Each image's reference captions, tokenised and counted once for any number of scorings."""

    def __init__(
        self,
        references: Sequence[Sequence[str]],
        unit: TokenUnit = "words",
        objects: ObjectLabels | None = None,
    ) -> None:
        if not references or not all(references):
            raise UserError("scoring needs images, each with at least one reference caption")
        if any(isinstance(group, str) for group in references):
            raise UserError("references must be a list of captions for each image")
        if objects and (
            len(objects.labels) != len(references)
            or any(isinstance(labels, str) for labels in objects.labels)
        ):
            raise UserError("objects.labels must be a list of class names for each image")
        self.unit: TokenUnit = unit
        self._objects = objects
        self._ids: dict[str, int] = collections.defaultdict(itertools.count(1).__next__)
        words = iter(_tokenize_texts([text for group in references for text in group], unit))
        self._words = [list(itertools.islice(words, len(group))) for group in references]
        self._sentences = self._encode_sentences(self._words)

    def __len__(self) -> int:
        return len(self._words)

    def score(self, candidates: Sequence[str], metrics: Iterable[str] = DEFAULT_METRICS) -> Scores:
        """Scores one caption for each image, in the order of the references."""
        metrics = parse_metric_names(metrics)
        if len(candidates) != len(self):
            raise UserError(f"{len(candidates)} captions for {len(self)} images; give one each")
        words = _tokenize_texts(candidates, self.unit)
        sentences = self._encode_sentences([[caption] for caption in words])
        scores = Scores(unit=self.unit)
        if empty_count := words.count([]):
            scores.notes.append(f"{empty_count} of {len(self)} captions have no words, and score 0")
        if "bleu" in metrics:
            scores.bleu_counts = compute_bleu_counts(sentences, self._sentences)
            scores.per_image |= compute_bleu(scores.bleu_counts)
            scores.overall |= {
                k: float(v) for k, v in compute_bleu(scores.bleu_counts.sum(0)).items()
            }
        if "rouge" in metrics:
            _add_mean(
                scores,
                "ROUGE_L",
                np.array(list(map(compute_rouge_l, words, self._words, strict=True))),
            )
        if "cider" in metrics:
            self._add_cider(scores, sentences)
        for key, scorer in (
            ("METEOR", java_scorers.compute_meteor),
            ("SPICE", java_scorers.compute_spice),
        ):
            if key.lower() in metrics:
                try:
                    scores.overall[key], scores.per_image[key] = scorer(words, self._words)
                except java_scorers.UnavailableError as reason:
                    scores.unavailable[key] = str(reason)
        if "chair" in metrics:
            self._add_chair(scores, words)
        return scores

    @functools.cached_property
    def _cider(self) -> CiderD:
        return CiderD([self._sentences])

    def _add_chair(self, scores: Scores, candidates: Sequence[list[str]]) -> None:
        if self._objects is None:
            raise UserError("the metric chair requires objects, the labels of each image")
        counts = count_hallucinations(candidates, self._words, self._objects, self.unit)
        scores.chair_counts = counts
        scores.per_image |= compute_chair(counts)
        scores.overall |= {k: float(v) for k, v in compute_chair(counts.mean(0)).items()}
        if not counts.any():
            scores.notes.append("no caption mentions any object class, so CHAIR is 0")

    def _add_cider(self, scores: Scores, candidates: Sentences) -> None:
        if len(self) == 1:
            scores.unavailable["CIDEr"] = (
                "it weighs words by their rarity among the images, so it is meaningless on one"
            )
            return
        if len(self) < MIN_CIDER_IMAGE_COUNT:
            scores.notes.append(
                f"CIDEr-D is meaningless on only {len(self)} images: it weighs words by their "
                "rarity among the images scored, so use some hundreds"
            )
        weights = np.ones(len(self._sentences))
        _add_mean(
            scores, "CIDEr", self._cider.score_sentences(candidates, self._sentences, weights)
        )

    def _encode_sentences(self, images: Sequence[Sequence[list[str]]]) -> Sentences:
        sentences = list(itertools.chain.from_iterable(images))
        words = itertools.chain.from_iterable(sentences)
        return Sentences(
            tokens=np.fromiter(map(self._ids.__getitem__, words), np.int32),
            lengths=np.fromiter(map(len, sentences), np.int64),
            image=np.arange(len(images)).repeat([len(group) for group in images]),
        )


def _tokenize_texts(texts: Sequence[str], unit: TokenUnit) -> list[list[str]]:
    """Returns each text's tokens. A set that is already tokenised is only split at spaces.

    Tokenising is not idempotent: "bat.," gives "bat.", and that gives "bat". So a set counts
    as tokenised when the tokenizer would change under one text in 1,000, and only its full stops.
    """
    words = [tokenize(text, unit) for text in texts]
    changed_count = 0
    for text, tokens in zip(texts, words, strict=True):
        if (given := text.split()) != tokens:
            changed_count += 1
            if [word.rstrip(".") for word in given] != [word.rstrip(".") for word in tokens]:
                return words
    return [text.split() for text in texts] if 0 < changed_count < len(texts) / 1000 else words


def _add_mean(scores: Scores, key: str, per_image: np.ndarray) -> None:
    scores.overall[key], scores.per_image[key] = float(per_image.mean()), per_image


def parse_metric_names(metrics: Iterable[str]) -> list[str]:
    """The names in METRICS for those given, which may be spelled as in a table ("ROUGE-L")."""
    names = []
    for metric in metrics.split(",") if isinstance(metrics, str) else metrics:
        name = "".join(filter(str.isalnum, metric.lower()))
        name = _METRIC_ALIASES.get(name, name)
        if name in METRICS:
            names.append(name)
        elif name:
            raise UserError(f"unknown metric {metric!r}; choose from {', '.join(METRICS)}")
    if not names:
        raise UserError(f"no metric was named; choose from {', '.join(METRICS)}")
    return names


def score_captions(
    candidates: Sequence[str],
    references: Sequence[Sequence[str]],
    metrics: Iterable[str] = DEFAULT_METRICS,
    tokenize: str = "auto",
    objects: ObjectLabels | None = None,
) -> Scores:
    """Scores one caption for each image against that image's references.

    `tokenize` is auto, words or characters. Only the metric "chair" needs `objects`.
    """
    return score_caption_sets([candidates], references, metrics, tokenize, objects)[0]


def score_caption_sets(
    candidate_sets: Sequence[Sequence[str]],
    references: Sequence[Sequence[str]],
    metrics: Iterable[str],
    tokenize: str,
    objects: ObjectLabels | None,
) -> list[Scores]:
    """`score_captions` for several sets of candidates, all with the same token unit."""
    metrics = parse_metric_names(metrics)
    text_sets = [*candidate_sets, itertools.chain.from_iterable(references)]
    detected_units = set(map(detect_token_unit, text_sets))
    unit = parse_token_unit(tokenize) or (
        "characters" if "characters" in detected_units else "words"
    )
    scorer = References(references, unit, objects)
    notes = []
    if "characters" in detected_units and unit == "words":
        notes.append(
            "--tokenize=words counts each clause of text without spaces as one word; "
            "use --tokenize=characters"
        )
    elif len(detected_units) > 1:
        notes.append(
            "the results and references are not split into words in the same way (only some have "
            "spaces between words), so all are scored by character"
        )
    all_scores = [scorer.score(candidates, metrics) for candidates in candidate_sets]
    for scores in all_scores:
        scores.notes += notes
    return all_scores


def compute_caption_statistics(
    captions: Iterable[str], unit: TokenUnit = "words"
) -> dict[str, float]:
    """Diagnostics that need no references; all are 0 when there are no captions.

    `distinct`: different captions as a share of all. `length`: the mean number of tokens.
    `unfinished`: the share that end on an English article, preposition or conjunction.
    """
    sentences = [tuple(tokenize(text, unit)) for text in captions]
    count = max(len(sentences), 1)
    return {
        "distinct": len(set(sentences)) / count,
        "length": sum(map(len, sentences)) / count,
        "unfinished": sum(words[-1] in _NON_FINAL_WORDS for words in sentences if words) / count,
    }


def compute_repetition_share(captions: Iterable[str], unit: TokenUnit = "words") -> float:
    """The share of captions that contain a content word twice; 0 if there are no captions.

    A content word is any word except the English function words. Characters are not words, so
    with `unit="characters"` a repeated sequence of three tokens counts instead.
    """
    is_repeated = [_has_repetition(tokenize(text, unit), unit) for text in captions]
    return sum(is_repeated) / max(len(is_repeated), 1)


def _has_repetition(tokens: Sequence[str], unit: TokenUnit) -> bool:
    items: Sequence[object]
    if unit == "characters":
        items = list(zip(*(tokens[i:] for i in range(_REPEATED_CHARACTER_COUNT)), strict=False))
    else:
        items = [t for t in tokens if t[0].isalpha() and t not in FUNCTION_WORDS and t != "n't"]
    return len(set(items)) < len(items)


def get_metric_title(key: str) -> str:
    """A score's name as papers print it."""
    return _TITLES.get(key, key)


def format_table(rows: Mapping[str, Mapping[str, float]]) -> str:
    """A text table of scores x100, with a row for each name and a dash where a row lacks one."""
    keys = list(dict.fromkeys(key for scores in rows.values() for key in scores))
    table = [["Scores x100", *map(get_metric_title, keys)]]
    for name, scores in rows.items():
        table.append([name, *(f"{100 * scores[k]:.1f}" if k in scores else "-" for k in keys)])
    first, *widths = (max(map(len, column)) for column in zip(*table, strict=True))
    return "\n".join(
        "  ".join([name.ljust(first), *map(str.rjust, cells, widths, strict=True)])
        for name, *cells in table
    )
