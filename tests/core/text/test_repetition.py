"""The words that a caption may repeat."""

from wsuic_tf.core.text.repetition import find_repeatable_words
from wsuic_tf.core.text.vocabulary import Vocabulary


def test_repeatable_words_are_function_words_and_frequently_repeated_ones():
    texts = [
        *["ein Hund und ein Ball"] * 10,  # "ein": 10 / (10 + 10)
        *["tennis player on tennis court"] * 5,  # "tennis": 5 / (15 + 10)
        *["tennis ball"] * 10,
        "cat beside cat",  # "cat": 1 / (1 + 10)
    ]
    vocabulary = Vocabulary.build(texts)
    sentences = list(map(vocabulary.encode, texts))
    function_words = {"on", "beside"}
    for min_rate, expected in [(0.19, {"ein", "tennis"}), (0.21, {"ein"}), (0.51, set())]:
        actual = find_repeatable_words(sentences, vocabulary, min_rate)
        assert set(actual) == function_words | expected
