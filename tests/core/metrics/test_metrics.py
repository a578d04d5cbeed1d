"""Scores against pycocoevalcap, worked examples and their failure paths."""

import json
import os
import shutil
import socket
import urllib.error

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pycocoevalcap.bleu.bleu import Bleu
from pycocoevalcap.cider.cider import Cider
from pycocoevalcap.rouge.rouge import Rouge

from wsuic_tf.core.io.errors import UserError
from wsuic_tf.core.metrics import cider
from wsuic_tf.core.metrics.cider import CiderD
from wsuic_tf.core.metrics.comparison import compare_scores
from wsuic_tf.core.metrics.scores import (
    References,
    compute_caption_statistics,
    compute_repetition_share,
    format_table,
    score_captions,
)

CANDIDATES = ["A dog is running on the grass.", "two men play a game", "a girl eats"]
REFERENCES = [
    ["a dog runs on the grass", "A brown dog is running!"],
    ["two men play football", "men playing a game\non the grass"],
    ["a child eats cake", "a little girl is eating a cake"],
]


def compute_coco_scores(candidates, references):
    """pycocoevalcap's (overall, per image) for each key."""
    inputs = dict(enumerate(references)), {image: [text] for image, text in enumerate(candidates)}
    bleus = zip(*Bleu(4).compute_score(*inputs, verbose=0), strict=True)
    scores = {f"Bleu_{order}": pair for order, pair in enumerate(bleus, 1)}
    return scores | {
        "ROUGE_L": Rouge().compute_score(*inputs),
        "CIDEr": Cider().compute_score(*inputs),
    }


def assert_equal_to_coco(candidates, references):
    actual = score_captions(candidates, references)
    for key, (overall, per_image) in compute_coco_scores(candidates, references).items():
        assert actual.overall[key] == pytest.approx(overall, abs=1e-9)
        np.testing.assert_allclose(actual.per_image[key], per_image, atol=1e-9)


def test_worked_example_from_raw_captions():
    scores = score_captions(CANDIDATES, REFERENCES)
    expected = [1.0, 0.816497, 0.605707, 7.80116e-05, 0.672475, 2.295573]
    assert list(scores.overall) == ["Bleu_1", "Bleu_2", "Bleu_3", "Bleu_4", "ROUGE_L", "CIDEr"]
    assert list(scores.overall.values()) == pytest.approx(expected, rel=1e-5)
    assert "meaningless on only 3 images" in scores.notes[0]


def test_tokenised_coco_example_equals_pycocoevalcap(shared_data):
    references = json.loads((shared_data / "fakecap" / "gts_tokenized.json").read_bytes())
    results = json.loads((shared_data / "fakecap" / "res_tokenized.json").read_bytes())
    assert_equal_to_coco([results[image][0] for image in references], list(references.values()))


def build_sentence_strategy(min_size):
    return st.lists(st.sampled_from("abcde"), min_size=min_size, max_size=9).map(" ".join)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    st.lists(
        st.tuples(build_sentence_strategy(0), st.lists(build_sentence_strategy(1), min_size=1)),
        min_size=2,
    )
)
def test_any_captions_equal_pycocoevalcap(images):
    assert_equal_to_coco(*zip(*images, strict=True))


def test_long_captions_equal_pycocoevalcap():
    texts = [" ".join(row) for row in np.random.default_rng(0).choice(list("abcdef"), (6, 90))]
    assert_equal_to_coco(texts[:2], [texts[2:4], texts[4:]])


def test_references_are_reusable():
    references = References(REFERENCES)
    references.score(["unseen words", "", "zebra"])
    assert references.score(CANDIDATES).overall == score_captions(CANDIDATES, REFERENCES).overall


def test_cider_of_one_image_is_unavailable_not_zero():
    scores = score_captions(CANDIDATES[:1], REFERENCES[:1])
    assert "CIDEr" not in scores.overall
    assert "meaningless" in scores.unavailable["CIDEr"]


def test_metrics_may_be_spelled_as_in_papers():
    scores = score_captions(CANDIDATES, REFERENCES, "ROUGE-L, CIDEr-D,")
    assert list(scores.overall) == ["ROUGE_L", "CIDEr"]


@pytest.mark.parametrize(
    ("candidates", "references", "metrics", "message"),
    [
        (CANDIDATES, REFERENCES, ["blue"], "unknown metric 'blue'"),
        (CANDIDATES, REFERENCES, [], "no metric"),
        (CANDIDATES[:2], REFERENCES, ["bleu"], "2 captions for 3 images"),
        (["a", "b"], [["a"], []], ["bleu"], "at least one reference"),
        (["a dog"], ["a dog"], ["bleu"], "list of captions"),
    ],
)
def test_invalid_arguments_raise_user_error(candidates, references, metrics, message):
    with pytest.raises(UserError, match=message):
        score_captions(candidates, references, metrics)


def generate_padded_ids(shape, seed):
    random = np.random.default_rng(seed)
    lengths = random.integers(1, shape[-1] + 1, (*shape[:-1], 1))
    return random.choice([2, 5, 9, 70_000, 135_536], shape) * (np.arange(shape[-1]) < lengths)


def format_id_rows(rows):
    return [" ".join(map(str, row[row != 0])) for row in rows if row.any()]


def test_reward_equals_pycocoevalcap_with_streamed_frequencies(monkeypatch):
    monkeypatch.setattr(cider, "_IMAGES_PER_BLOCK", 5)
    candidates, references = (
        generate_padded_ids((12, 3, 8), seed=0),
        generate_padded_ids((12, 4, 7), seed=1),
    )
    references[::2, 1] = 0
    no_references = np.zeros((0, 0), np.int32)
    reward = CiderD.from_references(iter([no_references, *references]))
    scores = reward.score(candidates, references)
    assert scores.dtype == np.float32
    for sample in range(3):
        expected = compute_coco_scores(
            format_id_rows(candidates[:, sample]), list(map(format_id_rows, references))
        )
        np.testing.assert_allclose(scores[:, sample], expected["CIDEr"][1], rtol=1e-6)
    # The frequencies are the stored ones, whatever the batch.
    np.testing.assert_array_equal(reward.score(candidates[3:4], references[3:4]), scores[3:4])


def test_reward_weights_make_a_weighted_mean_of_present_references():
    candidates, references = (
        generate_padded_ids((6, 2, 8), seed=2),
        generate_padded_ids((6, 3, 8), seed=3),
    )
    references[:, 2] = references[0] = 0
    reward = CiderD.from_references(references)
    first, second = (reward.score(candidates, references[:, [row]]) for row in (0, 1))
    weighted = reward.score(candidates, references, np.tile([3.0, 1.0, 9.0], (6, 1)))
    np.testing.assert_allclose(weighted, 0.75 * first + 0.25 * second, rtol=1e-6)
    assert not weighted[0].any()
    assert weighted[1:].any()


@pytest.mark.skipif(shutil.which("java") is None, reason="METEOR needs Java")
def test_meteor_equals_pycocoevalcap_under_a_german_locale(monkeypatch):
    monkeypatch.setenv("LC_ALL", "de_DE.UTF-8")
    # The JVM ignores LC_ALL where that locale is not installed.
    monkeypatch.setenv("_JAVA_OPTIONS", "-Duser.language=de -Duser.country=DE")
    scores = score_captions(CANDIDATES, REFERENCES, ["meteor"])
    assert scores.overall == {"METEOR": pytest.approx(0.384087, abs=1e-6)}
    assert scores.per_image["METEOR"].shape == (3,)


def test_missing_java_does_not_affect_other_metrics(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    scores = score_captions(CANDIDATES, REFERENCES, ["rouge", "meteor", "spice"])
    assert list(scores.overall) == ["ROUGE_L"]
    assert "needs Java" in scores.unavailable["METEOR"]
    assert "needs Java" in scores.unavailable["SPICE"]


@pytest.fixture
def failing_java(monkeypatch, tmp_path):
    (tmp_path / "java").write_text("#!/bin/sh\nexit 1\n")
    (tmp_path / "java").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("true", "(no message)"),
        ("echo 'Picked up X' >&2; echo 'Invalid jarfile' >&2", "(Invalid jarfile)"),
        ("echo 'Could not reserve enough space'", "space); it needs 2 GB of free memory"),
    ],
)
def test_meteor_failure_quotes_java(failing_java, tmp_path, command, expected):
    (tmp_path / "java").write_text(f"#!/bin/sh\n{command}\nexit 1\n")
    reason = score_captions(CANDIDATES, REFERENCES, ["meteor"]).unavailable["METEOR"]
    assert reason.startswith("Java exited with status 1")
    assert reason.endswith(expected)


def test_spice_is_unavailable_when_download_fails(failing_java, monkeypatch, capsys):
    def download():
        print("Downloading")
        raise urllib.error.URLError(f"timed out after {socket.getdefaulttimeout():.0f} s")

    monkeypatch.setattr("pycocoevalcap.spice.spice.get_stanford_models", download)
    scores = score_captions(CANDIDATES, REFERENCES, ["spice"])
    assert scores.overall == {}
    assert "could not be downloaded" in scores.unavailable["SPICE"]
    assert "timed out after 10 s" in scores.unavailable["SPICE"]
    assert socket.getdefaulttimeout() is None
    assert capsys.readouterr().out == ""


def test_spice_receives_tokens_and_returns_f_scores(failing_java, monkeypatch):
    class Spice:
        def compute_score(self, references, results):
            assert results[0] == ["a dog is running on the grass"]
            assert references[0][1] == "a brown dog is running"
            return 0.2, [{"All": {"f": f, "pr": 1.0}} for f in (0.1, 0.2, 0.3)]

    monkeypatch.setattr("pycocoevalcap.spice.spice.Spice", Spice)
    scores = score_captions(CANDIDATES, REFERENCES, ["spice"])
    assert scores.overall == {"SPICE": 0.2}
    assert scores.per_image["SPICE"].tolist() == [0.1, 0.2, 0.3]


def test_paired_bootstrap_interval_matches_standard_error():
    references = References(list(map(format_id_rows, generate_padded_ids((300, 3, 9), seed=4))))
    better = references.score(format_id_rows(generate_padded_ids((300, 9), seed=5)))
    worse = references.score(format_id_rows(generate_padded_ids((300, 3), seed=6)))
    actual = compare_scores(better, worse)
    differences = better.per_image["CIDEr"] - worse.per_image["CIDEr"]
    margin = 1.96 * differences.std() / len(differences) ** 0.5
    expected = (differences.mean() - margin, differences.mean() + margin)
    assert actual["CIDEr"].interval == pytest.approx(expected, abs=margin / 8)
    assert 0 < actual["Bleu_2"].interval[0] < actual["Bleu_2"].value < actual["Bleu_2"].interval[1]
    assert {same.interval for same in compare_scores(better, better).values()} == {(0, 0)}


def test_caption_statistics():
    actual = compute_caption_statistics(["A dog runs.", "a dog runs", "a man with a", ""])
    assert actual == {"distinct": 0.75, "length": 2.5, "unfinished": 0.25}


def test_repetition_share_ignores_function_words():
    captions = ["A cat and a Cat.", "a dog on a bed on the floor", "a man's dog's ball", ""]
    assert compute_repetition_share(captions) == 0.25
    assert compute_repetition_share(["一只狗和一只狗", "一只狗和一只猫"], "characters") == 0.5


def test_character_scores_equal_pycocoevalcap_on_spaced_characters():
    candidates = ["小狗在草地上跑", "两个孩子看书"]
    references = [["一只狗在草地上奔跑", "小狗在跑"], ["孩子在长椅上看书"]]
    actual = score_captions([f"{text}。" for text in candidates], references).overall
    expected = compute_coco_scores(
        list(map(" ".join, candidates)), [list(map(" ".join, group)) for group in references]
    )
    assert actual == pytest.approx({key: pair[0] for key, pair in expected.items()})


def test_table_is_x100_and_shows_no_zero_for_a_missing_score():
    table = format_table({"ours": {"Bleu_4": 0.191, "CIDEr": 1.2}, "base": {"Bleu_4": 0.05}})
    assert table.splitlines() == [
        "Scores x100  BLEU-4  CIDEr-D",
        "ours           19.1    120.0",
        "base            5.0        -",
    ]
