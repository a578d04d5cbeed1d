"""Filters the sentences, builds the vocabulary, and finds the label classes in the text."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from wsuic_tf.core.data.settings import PrepareConfig
from wsuic_tf.core.data.summary import Summary
from wsuic_tf.core.data.temporary_records import TextStore, TokenizedText, create_offset_array
from wsuic_tf.core.io.arrays import sample_evenly, stack_padded
from wsuic_tf.core.io.errors import UserError
from wsuic_tf.core.readers.labels import LabelKind
from wsuic_tf.core.readers.text_files import read_nonblank_lines
from wsuic_tf.core.text.concepts import Concepts, Kind
from wsuic_tf.core.text.style import TextStyle
from wsuic_tf.core.text.style_learning import learn_text_style
from wsuic_tf.core.text.tokenizer import TokenUnit
from wsuic_tf.core.text.vocabulary import UNKNOWN, Vocabulary

NO_SENTENCES_MESSAGE = (
    "No sentence of {} is left: each is about a held-out image or fails a filter."
)
_MIN_COUNT_THRESHOLDS = (5_000, 40_000, 100_000)
_MAX_STYLE_TEXTS = 50_000


@dataclass(frozen=True)
class ClassNames:
    """The arguments of `Concepts.from_names`, except the vocabulary."""

    kind: LabelKind
    names: Sequence[str]
    aliases: Sequence[Sequence[str]]
    groups: Sequence[Sequence[str]]
    language: str

    def build_concepts(self, vocabulary: Vocabulary) -> Concepts:
        inflected: Kind = "nouns" if self.kind == "objects" else "verbs"
        return Concepts.from_names(
            self.names, vocabulary, self.aliases, self.groups, inflected, self.language
        )


def get_default_min_count(token_count: int) -> int:
    """The usual 4 would leave a small corpus with too small a vocabulary."""
    return 1 + sum(token_count >= size for size in _MIN_COUNT_THRESHOLDS)


def filter_sentences(
    store: TextStore, offsets: Sequence[int], config: PrepareConfig, summary: Summary
) -> Sequence[int]:
    """Applies --min_sentence_length and --deduplicate, which precede the token counts."""
    selected, seen, short_count = create_offset_array(), set(), 0
    if config.min_sentence_length == 1 and not config.deduplicate:
        return offsets
    for offset, (_, words) in zip(offsets, store.read_texts(offsets), strict=True):
        if len(words) < config.min_sentence_length:
            short_count += 1
        elif not config.deduplicate:
            selected.append(offset)
        elif (text_hash := hash(tuple(words))) not in seen:
            seen.add(text_hash)
            selected.append(offset)
    summary.add_note(
        short_count, f"Sentences of fewer than {config.min_sentence_length} words left out"
    )
    summary.add_note(len(offsets) - len(selected) - short_count, "Repeated sentences left out")
    return selected


def build_vocabulary(
    texts: Iterable[TokenizedText],
    unit: TokenUnit,
    classes: Iterable[ClassNames],
    corrections: Iterable[TokenizedText],
    config: PrepareConfig,
    summary: Summary,
) -> Vocabulary:
    """Keeps the tokens with at least `min_count` occurrences in `texts`.

    Tokens that name a class or occur in `corrections`, a subset of `texts`, are always kept.
    """
    counts = Counter(itertools.chain.from_iterable(text.tokens for text in texts))
    if not counts:
        raise UserError(NO_SENTENCES_MESSAGE.format(config.sentences))
    full_vocabulary = Vocabulary(counts, unit)
    required_tokens = {
        full_vocabulary.words[token]
        for names in classes
        for token in np.unique(names.build_concepts(full_vocabulary).phrases)
    }
    required_tokens.update(token for text in corrections for token in text.tokens)
    min_count = config.min_count or get_default_min_count(counts.total())
    known_counts = counts
    if config.known_words:
        listed = (line.split()[0].lower() for line in read_nonblank_lines(config.known_words))
        known = required_tokens.union(word for word in listed if word in counts)
        known_counts = Counter({word: count for word, count in counts.items() if word in known})
    vocabulary = Vocabulary.from_counts(known_counts, min_count, required_tokens, unit)
    if len(vocabulary) == len(Vocabulary(())):
        raise UserError(f"No usable word occurs {min_count} times; lower --min_count.")
    summary.counts["vocabulary"] = len(vocabulary)
    summary.counts["min_count"] = min_count
    summary.record_dropped_words(
        Counter({word: count for word, count in counts.items() if word not in vocabulary.ids})
    )
    return vocabulary


def learn_style(
    store: TextStore, offset_groups: Iterable[Sequence[int]], vocabulary: Vocabulary
) -> TextStyle:
    """Reads an even sample of the texts, so the time is bounded for any corpus."""
    offsets = create_offset_array(itertools.chain.from_iterable(offset_groups))
    sample = sample_evenly(offsets, _MAX_STYLE_TEXTS).tolist()
    return learn_text_style(lambda: store.read_texts(sample), vocabulary)


def encode_text(text: TokenizedText, vocabulary: Vocabulary) -> np.ndarray:
    return np.array(vocabulary.encode_words(text.tokens), np.int32)


def encode_sentences(
    texts: Iterable[TokenizedText], vocabulary: Vocabulary, max_unknown_share: float
) -> Iterator[dict[str, object]]:
    for text in texts:
        tokens = vocabulary.encode_words(text.tokens)
        if tokens.count(UNKNOWN) / len(tokens) <= max_unknown_share:
            yield {"text": text.text, "tokens": np.array(tokens, np.int32)}


def find_unmentioned_classes(concepts: Concepts, token_rows: Iterable[np.ndarray]) -> list[str]:
    """Returns the classes that no row mentions."""
    is_mentioned = np.zeros(len(concepts), bool)
    for batch in itertools.batched(token_rows, 512, strict=False):
        is_mentioned |= concepts.find_mentions(stack_padded(batch)).any(axis=0)
        if is_mentioned.all():
            break
    return list(itertools.compress(concepts.names, ~is_mentioned))
