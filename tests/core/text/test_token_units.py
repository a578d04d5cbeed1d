"""Character tokenisation, its detection, and its storage in a vocabulary."""

import csv

import numpy as np
import pytest

from wsuic_tf.core.io.errors import CorruptFileError
from wsuic_tf.core.text.concepts import Concepts
from wsuic_tf.core.text.tokenizer import detect_token_unit, tokenize
from wsuic_tf.core.text.vocabulary import Vocabulary

UNSPACED_TEXTS = ["一个穿t恤的人在new york跑了10 km", "コーヒーを飲む人々", "สุนัขกำลังวิ่งในน้ำ"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("穿T恤的人\uff0c拿着\uff12个New York「球」。", "穿 t 恤 的 人 拿 着 2 个 new york 球"),
        ("ｶﾞｰﾙ、3.5キロ", "ガ ー ル 3.5 キ ロ"),
        ("น้ำที่กำลัง ๑๒ ตัว", "น้ำ ที่ กำ ลั ง ๑๒ ตั ว"),
        ("小狗 在 花园", "小 狗 在 花 园"),
        ("A man's café, 강아지.", "a man 's café 강아지"),
    ],
)
def test_character_tokens(text, expected):
    assert tokenize(text, "characters") == expected.split()


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        *(([text], "characters") for text in UNSPACED_TEXTS),
        (["สุนัขกำลังวิ่งในน้ำ และมีเด็ก 2 คนยืนดู"], "characters"),
        (["a dog"] * 9 + ["小狗在跑"], "characters"),
        (["a dog"] * 99 + ["小狗在跑"], "words"),
        (["a red sign that says 出口"], "words"),
        (["小狗 在 花园 里 追 一个 球"], "words"),
        (["สุนัข กำลัง วิ่ง ใน น้ำ"], "words"),
        (["강아지가 달린다", "собака бежит"], "words"),
        ([], "words"),
    ],
)
def test_detect_token_unit(texts, expected):
    assert detect_token_unit(iter(texts)) == expected


def test_flickr8k_cn_is_detected_as_characters(shared_data):
    with open(shared_data / "flickr8k/chinese/val-captions.csv", encoding="utf-8") as file:
        assert detect_token_unit(row[-1] for row in csv.reader(file)) == "characters"


@pytest.mark.parametrize(
    "text",
    [
        "<start> A dog. <end>",
        "startseq a dog endseq",
        "<S>a dog</S><pad> <pad>",
        "[CLS] a dog [SEP]",
    ],
)
def test_sequence_markers_are_dropped(text):
    assert tokenize(text) == ["a", "dog"]


def test_markers_inside_a_caption_are_kept():
    assert tokenize("press <start> or <end> now") == ["press", "<start>", "or", "<end>", "now"]


@pytest.mark.parametrize("text", UNSPACED_TEXTS)
def test_saved_vocabulary_keeps_its_unit(tmp_path, text):
    Vocabulary.build([text], unit="characters").save(tmp_path / "vocabulary.txt")
    vocabulary = Vocabulary.load(tmp_path / "vocabulary.txt")
    assert vocabulary.encode(text) == vocabulary.encode_words(tokenize(text, "characters"))
    assert vocabulary.decode(vocabulary.encode(text)) == text


@pytest.mark.parametrize("unit", ["words", "characters"])
def test_graph_operations_reproduce_decode(unit):
    import tensorflow as tf

    vocabulary = Vocabulary.build(["a dog", *UNSPACED_TEXTS], unit=unit)
    for text in ["a dog", *UNSPACED_TEXTS]:
        joined = tf.strings.reduce_join(tf.gather(vocabulary.pieces, vocabulary.encode(text)))
        actual = tf.strings.regex_replace(joined, vocabulary.extra_space_pattern, r"\1")
        assert actual.numpy().decode() == text


def test_vocabulary_file_without_unit_means_words(tmp_path):
    (tmp_path / "vocabulary.txt").write_bytes("<PAD>\n<S>\n</S>\n<UNK>\n小狗\n跑\n".encode())
    vocabulary = Vocabulary.load(tmp_path / "vocabulary.txt")
    assert (vocabulary.unit, vocabulary.decode([4, 5])) == ("words", "小狗 跑")


@pytest.mark.parametrize("content", [b"", b"<PAD>\n<S>\n</S>\n<UNK>\ndo", b"\xff\n", b"dog\n"])
def test_damaged_vocabulary_raises_corrupt_file_error(tmp_path, content):
    (tmp_path / "vocabulary.txt").write_bytes(content)
    with pytest.raises(CorruptFileError, match=r"vocabulary\.txt"):
        Vocabulary.load(tmp_path / "vocabulary.txt")


def test_class_names_match_in_character_tokens():
    text = "穿T恤的人骑自行车吃热狗"
    names = ["自行车", "狗", "热狗", "T恤", "人\uff08动物\uff09", "汽车"]
    vocabulary = Vocabulary.build([text], unit="characters")
    mentions = Concepts.from_names(names, vocabulary).find_mentions(
        np.array([vocabulary.encode(text)])
    )
    assert mentions.tolist() == [[True, False, True, True, True, False]]
