"""Learning a corpus's letter case and punctuation, and applying them in Python and in the graph."""

import numpy as np
import pytest
import tensorflow as tf

from wsuic_tf.core.io.arrays import stack_padded
from wsuic_tf.core.serving.text_graph import format_captions
from wsuic_tf.core.text.content_words import extract_tags
from wsuic_tf.core.text.style_learning import learn_text_style
from wsuic_tf.core.text.tokenizer import tokenize
from wsuic_tf.core.text.vocabulary import END, SPECIALS, Vocabulary

ENGLISH = [
    "A red, white and blue bus in New York.",
    "A new TV shows the dog's bowl.",
    "The new iPhone costs $5 (or 50% less).",
    "iPhone cases lie on a new table.",
    "A dog sleeps. It snores.",
    "The bus that I see is on Main St.",
]
CHINESE = ["一只狗在草地上跑。", "两个人在看TV节目，很开心。", "海边有3条船。"]


def build_vocabulary(texts, unit="words"):
    vocabulary = Vocabulary.build(texts, unit=unit)
    tokenized = [(text, tokenize(text, unit)) for text in texts]
    vocabulary.style = learn_text_style(lambda: tokenized, vocabulary)
    return vocabulary


def format_text(vocabulary, text):
    return vocabulary.format_caption([*vocabulary.encode(text.lower()), END, 4])


@pytest.mark.parametrize(
    ("texts", "unit"),
    [
        (ENGLISH, "words"),
        (CHINESE, "characters"),
        (["a dog runs", "two cats sleep"], "words"),
        (["THIS IS A DOG!", "THAT IS A CAT!"], "words"),
        (["Ein Hund, der bellt.", "Über dem Haus fliegt ein Vogel."], "words"),
        (["एक कुत्ता दौड़ रहा है।"], "words"),
    ],
)
def test_corpus_sentences_are_restored_from_their_tokens(texts, unit):
    vocabulary = build_vocabulary(texts, unit)
    assert [format_text(vocabulary, text) for text in texts] == texts


@pytest.mark.parametrize(
    ("texts", "text", "expected"),
    [
        (ENGLISH, "new york shows a red tv", "New York shows a red TV."),
        (ENGLISH, "a new bus and i", "A new bus and I."),
        (["It is a dog 's toy .", "Lots of cars ."], "it is a dog 's cars", "It is a dog's cars."),
        (["A dog.", "a dog", "A Dog.", "A dog"] * 2 + ["A cat."], "a dog", "A dog."),
        (["THERE is a dog.", "There is a cat.", "There is a cow."], "there is", "There is."),
        (["A st bernard runs."], "a st", "A st"),
    ],
)
def test_new_sentence_follows_the_majority(texts, text, expected):
    assert format_text(build_vocabulary(texts), text) == expected


@pytest.mark.parametrize(("texts", "unit"), [(ENGLISH, "words"), (CHINESE, "characters")])
def test_graph_matches_python_and_style_keeps_tokens(texts, unit):
    vocabulary, random = build_vocabulary(texts, unit), np.random.default_rng(0)
    rows = [np.array([*vocabulary.encode(text), END]) for text in texts]
    rows += [random.integers(len(SPECIALS), len(vocabulary), size % 30) for size in range(300)]
    tokens = tf.constant(stack_padded(rows)[None], tf.int32)
    styled, raw = (list(map(f, rows)) for f in (vocabulary.format_caption, vocabulary.decode))
    for raw_text, expected in [(False, styled), (True, raw)]:
        (actual,) = format_captions(vocabulary, tokens, tf.constant(raw_text)).numpy()
        assert [text.decode() for text in actual] == expected
    assert [tokenize(text, unit) for text in styled] == [tokenize(text, unit) for text in raw]


def test_tags_are_distinct_content_words():
    assert extract_tags("Two dogs chase the Dog's ball (50%), dogs!") == [
        "dogs",
        "chase",
        "dog",
        "ball",
    ]
    assert extract_tags("一只狗在草地上，和两个孩子。") == ["狗", "草地上", "孩子"]
