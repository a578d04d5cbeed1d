"""Selects the candidate captions that agree most with an image's retrieved references."""

import math
import statistics
from collections import defaultdict

import numpy as np

from wsuic_tf.core.metrics.cider import CiderD
from wsuic_tf.core.settings import TeacherConfig
from wsuic_tf.core.text.vocabulary import END, PAD, START

type _Trigram = tuple[int, int, int]
_COUNTED_REFERENCES = 8


def _list_trigrams(caption: np.ndarray) -> list[_Trigram]:
    tokens = [START, START, *caption[caption != PAD].tolist()]
    return list(zip(tokens, tokens[1:], tokens[2:], strict=False))


class ConsensusSelector:
    """Consensus alone fills every caption with the phrases that fit most references ("sitting on
    top of"), so this counts the trigrams of its selections against those of the references."""

    def __init__(self, cider: CiderD, config: TeacherConfig) -> None:
        self._cider, self._config = cider, config
        self._selected_counts: dict[_Trigram, float] = defaultdict(float)
        self._expected_counts: dict[_Trigram, float] = defaultdict(float)

    def select_captions(
        self,
        candidates: np.ndarray,
        references: np.ndarray,
        weights: np.ndarray,
        bonus: np.ndarray | float = 0.0,
    ) -> list[np.ndarray]:
        """For each image, at most `kept_captions` of its `candidates` [B, S, T], best first.

        A candidate's score is its CIDEr-D against `references` [B, R, L] with `weights` [B, R],
        plus its `bonus` [B, S], less `overuse_penalty` x its overuse. One without END is never
        selected.
        """
        all_scores, selected = self._cider.score(candidates, references, weights) + bonus, []
        for captions, scores, own_references in zip(
            candidates, all_scores, references, strict=True
        ):
            overuse = np.array(list(map(self._compute_overuse, captions)))
            order = np.argsort(self._config.overuse_penalty * overuse - scores, kind="stable")
            best = captions[order[(captions[order] == END).any(-1)][: self._config.kept_captions]]
            _add_trigrams(self._selected_counts, best)
            _add_trigrams(
                self._expected_counts, own_references[own_references.any(-1)][:_COUNTED_REFERENCES]
            )
            selected.append(best)
        return selected

    def _compute_overuse(self, caption: np.ndarray) -> float:
        """The mean, over its trigrams, of the log of their selected over their expected count."""
        return statistics.fmean(
            math.log((1 + self._selected_counts.get(g, 0)) / (1 + self._expected_counts.get(g, 0)))
            for g in _list_trigrams(caption)
        )


def _add_trigrams(counts: dict[_Trigram, float], captions: np.ndarray) -> None:
    """One image's `captions` together count as one."""
    for caption in captions:
        for trigram in _list_trigrams(caption):
            counts[trigram] += 1 / len(captions)
