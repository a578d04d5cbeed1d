"""Converts banned words and phrases to token sequences. Does not import TensorFlow."""

import re
from collections import defaultdict
from collections.abc import Collection

import numpy as np

from wsuic_tf.core.io.errors import UserError
from wsuic_tf.core.text.tokenizer import tokenize
from wsuic_tf.core.text.vocabulary import PAD, SPECIALS, UNKNOWN, Vocabulary

_COMPOUND_SEPARATOR = re.compile("[-/_\u2010\u2011]")


def encode_banned_words(words: Collection[str], vocabulary: Vocabulary) -> np.ndarray:
    """int32 [P, L], L >= 2: the sequences that must not occur, padded on the left.

    A word also bans the compounds that contain it: "dog" bans "hot-dog".
    """
    if not words:
        return np.zeros((0, 2), np.int32)
    ids_by_phrase = defaultdict[tuple[str, ...], set[int]](set)
    for token_id, word in enumerate(vocabulary.words[len(SPECIALS) :], len(SPECIALS)):
        parts = _COMPOUND_SEPARATOR.split(word.casefold())
        for end in range(1, len(parts) + 1):
            for start in range(end):
                ids_by_phrase[tuple(parts[start:end])].add(token_id)
    sequences: set[tuple[int, ...]] = set()
    for word in words:
        tokens = tokenize(word, vocabulary.unit)
        parts = _COMPOUND_SEPARATOR.split("-".join(tokens).casefold())
        for phrase in (tuple(parts), (word.casefold(),)):
            sequences.update((token_id,) for token_id in ids_by_phrase.get(phrase, ()))
        sequences.update(tuple(vocabulary.encode_words(each)) for each in (tokens, parts))
    rows = sorted(row for row in sequences if row and UNKNOWN not in row)
    if sum(len(row) == 1 for row in rows) == len(vocabulary) - len(SPECIALS):
        raise UserError("banned_words holds every word of the model's vocabulary; remove some")
    width = max([2, *map(len, rows)])
    padded = [(PAD,) * (width - len(row)) + row for row in rows]
    return np.array(padded, np.int32).reshape(-1, width)
