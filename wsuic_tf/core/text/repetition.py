"""Which words a caption may repeat, as the training text shows."""

from collections import Counter
from collections.abc import Iterable, Sequence

from wsuic_tf.core.text.english import FUNCTION_WORDS
from wsuic_tf.core.text.vocabulary import Vocabulary

# Added to each word's sentence count, so that one repetition of a rare word permits none.
_PRIOR_SENTENCES = 10


def find_repeatable_words(
    sentences: Iterable[Sequence[int]], vocabulary: Vocabulary, min_rate: float
) -> list[str]:
    """The English function words, and those that `min_rate` of the sentences with them repeat.

    The second rule also covers the articles and particles of other languages.
    """
    present, repeated = Counter[int](), Counter[int]()
    for counts in map(Counter, sentences):
        present.update(counts.keys())
        repeated.update(token for token, count in counts.items() if count > 1)
    return [
        word
        for token, word in enumerate(vocabulary.words)
        if word in FUNCTION_WORDS
        or repeated[token] >= min_rate * (present[token] + _PRIOR_SENTENCES)
    ]
