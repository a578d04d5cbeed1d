"""Reranking by consensus, on a worked example."""

import numpy as np

from wsuic_tf.core.metrics.cider import CiderD
from wsuic_tf.core.retrieval.consensus import ConsensusSelector
from wsuic_tf.core.settings import TeacherConfig
from wsuic_tf.core.text.vocabulary import END

DOG, CAT, BUS, UNFINISHED_DOG = [4, 5, END], [4, 6, END], [4, 7, END], [4, 5, 5]


def select_captions(weights, bonus=0.0, **settings):
    """Each row of `weights` is an image, whose references are DOG and CAT."""
    cider = CiderD.from_references(np.array([[DOG], [CAT], [BUS]]))
    references = np.array([[DOG, CAT]] * len(weights))
    candidates = np.array([[BUS, UNFINISHED_DOG, CAT, DOG]] * len(weights))
    selector = ConsensusSelector(cider, TeacherConfig(**settings))
    return np.array(selector.select_captions(candidates, references, weights, bonus)).tolist()


def test_candidates_are_ranked_by_the_weights_of_their_references():
    assert select_captions([[0.8, 0.2], [0.2, 0.8]]) == [[DOG, CAT], [CAT, DOG]]


def test_bonus_changes_the_order_but_admits_no_unfinished_caption():
    assert select_captions([[0.8, 0.2]], np.array([[0, 99, 0, -99]])) == [[CAT, BUS]]


def test_overuse_penalty_gives_later_images_the_next_best_caption():
    """DOG leads by 0.2 x 7.5. After n selections of it, two of each caption's three trigrams have
    been expected n / 2 times, and DOG's selected n times: it loses 2/3 x log(1 + n) more."""
    selected = select_captions([[0.6, 0.4]] * 4, kept_captions=1, overuse_penalty=1.8)
    assert selected == [[DOG], [DOG], [DOG], [CAT]]
