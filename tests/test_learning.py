"""Small versions of the demos, which fail if learning breaks."""

import functools
import types

import pytest

import cprc_tf
import wsuic_tf
from wsuic_tf.core.jobs.job_files import read_curves, read_finished_results
from wsuic_tf.demo.runner import compute_object_scores, compute_relation_scores, run_demo
from wsuic_tf.demo.synthetic_dataset import draw_scene

SMALL = {"image_size": 64, "emb_dim": 32, "mem_dim": 32, "max_caption_length": 16}


def test_object_scores_count_inventions_and_omissions():
    scene = next(s for s in map(draw_scene, range(99)) if set(s.objects) == {"star", "heart"})
    scores = compute_object_scores(
        ["two stars", "a star and a heart above a cross"], [scene, scene]
    )
    assert scores == {"precision": 0.75, "recall": 0.75, "distinct": 1.0}


def test_relation_scores_check_the_word_and_its_objects():
    scene = types.SimpleNamespace(
        objects=("star", "heart", "heart"), relations=[(0, "above", 1), (1, "next to", 2)]
    )
    captions = [
        "A star above a pink heart and two hearts next to each other.",
        "a heart above a star",
        "a star inside a heart",
        "a star",
    ]
    scores = compute_relation_scores(captions, [scene] * 4)
    assert scores == {"relation_share": 0.75, "true_relation_words": 0.75, "true_relations": 0.5}


@pytest.mark.hub
def test_wsuic_learns_to_name_what_it_sees(tmp_path, capsys):
    steps = {"sentence_ae.max_steps": 30, "sentence_gan.max_steps": 10}
    steps |= {"im_caption_full.max_steps": 100, "self_training.max_steps": 50}
    steps |= {"instances.source": "cams"}
    settings = SMALL | steps | {"relations.network": "pooled", "drawn_captions": 0}
    train = functools.partial(wsuic_tf.train, config="wsuic_demo", overrides=settings)
    scores = run_demo(train, tmp_path, scenes=300, size=64)
    assert scores["precision"] > 0.85 and scores["recall"] > 0.6 and scores["distinct"] > 0.4
    assert "report.html" in capsys.readouterr().out
    (_, first), *_, (_, last) = read_curves(tmp_path / "sentence_ae")["caption"]
    assert last < first
    assert read_finished_results(tmp_path)["self_training"]["captions_kept"] == 300


@pytest.mark.hub
def test_cprc_learns_to_name_what_it_sees(tmp_path):
    steps = {"warmup.max_steps": 400, "cross_entropy.max_steps": 20, "use_self_critical": False}
    train = functools.partial(cprc_tf.train, config="cprc_demo", overrides=SMALL | steps)
    scores = run_demo(train, tmp_path, scenes=240, described=200, size=64)
    assert "self_training" not in read_finished_results(tmp_path)  # Too few are undescribed.
    assert scores["precision"] > 0.75 and scores["recall"] > 0.5 and scores["distinct"] > 0.4
