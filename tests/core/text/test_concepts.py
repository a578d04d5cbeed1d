"""The vocabulary, and which words name which class."""

import itertools
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from wsuic_tf.core.text.concepts import Concepts
from wsuic_tf.core.text.vocabulary import END, PAD, START, UNKNOWN, Vocabulary


def find_class_names(names, sentence, **options):
    vocabulary = Vocabulary.build([sentence])
    concepts = Concepts.from_names(names, vocabulary, **options)
    mentions = concepts.find_mentions(np.array([[*vocabulary.encode(sentence), PAD]]))[0]
    return list(itertools.compress(names, mentions))


@pytest.mark.parametrize(
    "text", ["the dog's ball isn't red", "un garçon à vélo", "кот спит", "कुत्ता दौड़ता है", "一只 猫"]
)
def test_vocabulary_round_trips_text(tmp_path, text):
    Vocabulary.build([text.upper() + "."]).save(tmp_path / "words.txt")
    vocabulary = Vocabulary.load(tmp_path / "words.txt")
    assert vocabulary.decode([START, *vocabulary.encode(text), END, 4]) == text


def test_rare_words_are_unknown():
    vocabulary = Vocabulary.build(["b a c", "a b a"], min_count=2)
    assert vocabulary.words[4:] == ["a", "b"]
    assert vocabulary.encode("A c") == [4, UNKNOWN]


@pytest.mark.parametrize(
    ("names", "sentence", "expected"),
    [
        (["dog", "woman", "child", "bus"], "dogs women children buses", None),
        (["cross", "sky", "leaf", "pole", "dogs"], "crosses skies leaves poles dog", None),
        (["train", "dress", "build", "ski"], "training dressed building skies", []),
        (["glass", "short", "wood"], "glasses shorts woods", []),
        (["glasses", "shorts", "woods"], "glass short wood", []),
        (["pant", "jean", "vase", "cookie"], "pants jeans vases cookies", None),
        (["lens", "daisy", "doe"], "lenses daisies does", ["lens", "daisy"]),
        (["people", "person"], "two people", ["people"]),
        (["person", "dog"], "two men and a puppy", None),
        (["person", "man"], "a man", ["man"]),
        (["dog", "hot dog"], "two hot dogs", ["hot dog"]),
        (["dog", "hot dog"], "a dog with a hot dog", None),
        (["wine glass", "Bat (animal)", "sports ball"], "wine glasses bats ball", None),
        (["bicycle", "traffic light"], "bikes in light traffic", ["bicycle"]),
    ],
)
def test_object_names_match_plurals_and_aliases(names, sentence, expected):
    assert find_class_names(names, sentence) == (names if expected is None else expected)


def test_relation_names_match_every_verb_form():
    names = ["running", "playing", "swinging", "sitting on", "riding", "next to", "wears", "on"]
    sentence = "ran plays swung sits on rode next to wearing"
    assert find_class_names(names, sentence, kind="verbs") == names[:-1]


def test_names_match_inflections_in_another_language():
    assert find_class_names(["собака", "кот"], "две собаки", language="ru") == ["собака"]


def test_covers_follows_aliases_and_groups_upwards_only():
    names = ["boy", "person", "bike", "bicycle", "oak", "tree", "auto", "car"]
    concepts = Concepts.from_names(
        names, Vocabulary([]), aliases=[["auto", "car"]], groups=[["tree", "oaks"]]
    )
    pairs = {f"{names[a]}>{names[b]}" for a, b in np.argwhere(concepts.covers) if a != b}
    assert pairs == {"boy>person", "bike>bicycle", "bicycle>bike", "oak>tree"} | {
        "auto>car",
        "car>auto",
    }
    assert concepts.covers.diagonal().all()
    assert not concepts.find_mentions(np.array([[3, 2]])).any()


def test_from_sentences_selects_frequent_content_words():
    sentences = ["the dogs run", "a dog is running", "the dog runs to the building", "a dog"]
    vocabulary = Vocabulary.build(sentences)
    concepts = Concepts.from_sentences(map(vocabulary.encode, sentences), vocabulary, 2)
    assert concepts.names == ("dog", "run")
    assert concepts.find_mentions(np.array([vocabulary.encode("dogs running")])).all()


_phrases = st.lists(st.lists(st.sampled_from("bcd"), min_size=1, max_size=3).map(" ".join))
_rows = st.lists(st.lists(st.integers(0, 6), min_size=7, max_size=7), min_size=1, max_size=3)


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(_phrases, _rows)
def test_find_mentions_matches_brute_force_search(names, rows):
    vocabulary = Vocabulary("bcd")
    built = Concepts.from_names(names, vocabulary, language="none")
    concepts = Concepts.from_json(json.loads(json.dumps(built.to_json())))
    for row, mentions in zip(rows, concepts.find_mentions(np.array(rows)), strict=True):
        spans = [
            (start, start + len(tokens), name)
            for name in names
            for tokens in [vocabulary.encode(name)]
            for start in range(len(row))
            if row[start : start + len(tokens)] == tokens
        ]
        outermost = {
            name
            for start, end, name in spans
            if not any(s <= start and end <= e and e - s > end - start for s, e, _ in spans)
        }
        assert mentions.tolist() == [name in outermost for name in names]
