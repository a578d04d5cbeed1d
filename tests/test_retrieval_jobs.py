"""The SigLIP recipes and corrections, from `prepare` to an export, with a tiny encoder."""

import csv

import numpy as np
import pytest

import cprc_tf
import wsuic_tf
from tests.tiny_encoders import write_siglip, write_tokenizer
from tests.tiny_jobs import build_tiny_overrides, get_two_device_strategy
from wsuic_tf.core.distribution import context
from wsuic_tf.core.io.files import read_json
from wsuic_tf.core.io.records import RecordTable
from wsuic_tf.core.jobs.stored_model import CaptionModel
from wsuic_tf.core.retrieval.memory import CorpusMemory
from wsuic_tf.demo.synthetic_dataset import write_scenes

SENTENCES = ["a red star", "two blue circles", "the green square is big", "one yellow triangle"]
LEARNING = {"lr": 0.02, "keep_prob": 1, "weight_decay": 0, "beam_size": 4, "warmup_steps": 0}


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("retrieval")
    write_tokenizer(write_siglip(directory / "siglip"), SENTENCES)
    (directory / "sentences.txt").write_text("\n".join(SENTENCES * 5))
    write_scenes(directory / "scenes", 32, 2, described=4, size=32)
    return directory


@pytest.fixture(scope="module")
def text_job(directory):
    data = wsuic_tf.prepare(directory / "text_data", sentences=directory / "sentences.txt")
    overrides = build_tiny_overrides("wsuic", directory / "siglip", **LEARNING, max_sentences=12)
    overrides |= {"max_steps": 150, "batch_size": 8, "noise": 0.1}
    results = wsuic_tf.train(data.directory, directory / "text_job", overrides=overrides)
    assert list(results) == ["retrieval", "text_decoder"]
    return directory / "text_job"


def list_photos(directory):
    return sorted((directory / "scenes/train").iterdir())


def test_sentences_alone_train_a_decoder_that_rebuilds_them(text_job):
    model = CaptionModel.load(text_job / "model", "float32")
    assert len(model.memory) == 4 and model.memory.counts.sum() == 12
    tokens, _ = model.decode({"pooled": model.memory.embeddings})
    expected = list(map(model.vocabulary.decode, model.memory.tokens))
    assert list(map(model.vocabulary.decode, tokens.numpy())) == expected
    assert set(expected) == set(SENTENCES)
    assert "holds 4 sentences" in (text_job / "model/README.md").read_text()


def test_only_the_requested_sentences_are_embedded(directory, text_job, tmp_path):
    overrides = build_tiny_overrides("wsuic", directory / "siglip", max_sentences=12)
    overrides["embedded_sentences"] = 2
    wsuic_tf.train(directory / "text_data", tmp_path, overrides=overrides, stages=["retrieval"])
    actual, expected = (
        CorpusMemory.load(job / "retrieval/memory.safetensors") for job in (tmp_path, text_job)
    )
    np.testing.assert_array_equal(actual.tokens, expected.tokens)
    assert 1 <= np.isclose(actual.embeddings, expected.embeddings, atol=2e-3).all(1).sum() <= 2


def test_an_export_reranks_alike_and_warns_of_its_sentences(directory, text_job, caplog, tmp_path):
    export = wsuic_tf.export(text_job, tmp_path / "export")
    assert "holds 4 sentences" in caplog.text
    photos = list_photos(directory)[:6]
    expected, actual = (
        list(wsuic_tf.load(path).predict(photos, num_captions=4)) for path in (text_job, export)
    )
    assert [each.captions for each in actual] == [each.captions for each in expected]
    confidence = [each.confidence for each in expected]
    assert [each.confidence for each in actual] == pytest.approx(confidence, abs=1e-4)
    assert len(set(confidence)) == 6 and 0 <= min(confidence) < max(confidence) <= 1


def test_a_distilled_model_keeps_true_captions_and_holds_no_sentence(
    directory, tmp_path, monkeypatch
):
    monkeypatch.setattr(context, "_get_default_strategy", get_two_device_strategy)
    photos = list_photos(directory)
    (tmp_path / "captions.csv").write_text(f"image,caption\n{photos[0].name},a red star\n")
    data = wsuic_tf.prepare(
        tmp_path / "data",
        photos[0].parent,
        sentences=directory / "sentences.txt",
        captions=tmp_path / "captions.csv",
    )
    settings = {"architecture": "transformer", "beam_size": 4}
    overrides = build_tiny_overrides("cprc", directory / "siglip", **settings)
    job = tmp_path / "job"
    results = cprc_tf.train(data.directory, job, "cprc_siglip", overrides)
    assert list(results) == ["retrieval", "text_decoder", "image_pairs", "distillation"]
    assert results["retrieval"]["sentences"] == 21
    described, matched = list(RecordTable.open(job / "image_pairs/pairs"))[:2]
    assert list(map(data.vocabulary.decode, described["tokens"])) == ["a red star"]
    assert matched["weights"][-4:].sum() == pytest.approx(0.3, abs=0.01)
    memory = CorpusMemory.load(job / "model/memory.safetensors")
    assert memory.tokens.size == memory.embeddings.size == 0
    confidence = [each.confidence for each in wsuic_tf.load(job).predict(photos)]
    assert 0.3 < np.mean(confidence) < 0.7 and np.std(confidence) > 0.15
    least_confident = read_json(job / "distillation/pictures/least_confident.json")
    assert least_confident[0]["detail"].startswith(photos[np.argmin(confidence)].name)


def test_corrections_are_learned_and_other_captions_are_kept(directory, text_job, tmp_path):
    photos, output = list_photos(directory)[:8], tmp_path / "captions.csv"
    wsuic_tf.caption(photos, model=text_job, output=output)
    with output.open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    before = [row["caption"] for row in rows]
    rows[2]["caption"] = "a mauve heptagon on mauve"
    with output.open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0].keys())
        writer.writeheader()
        writer.writerows(rows)
    (tmp_path / "images.txt").write_text("\n".join(map(str, photos)))
    data = wsuic_tf.prepare(tmp_path / "data", tmp_path / "images.txt", captions=output)
    overrides = {"lr": 0.02, "max_steps": 300, "similarity": 0.9, "image_batch_size": 16}
    results = cprc_tf.train(
        data.directory, tmp_path / "job", overrides=overrides, init_from=text_job
    )
    assert list(results) == ["initial", "correction"]
    assert results["correction"]["rouge_before"] < 0.5 and results["correction"]["rouge_after"] == 1
    after = wsuic_tf.load(tmp_path / "job").caption(photos)
    assert after[2] == "a mauve heptagon on mauve" and after.count(after[2]) == 1
    changed_count = sum(old != new for old, new in zip(before, after, strict=True)) - 1
    assert changed_count == round(7 * results["correction"]["other_captions_changed"]) <= 1
    assert not (data.directory / "cache").exists()  # The initial job's cache is shared.
    with pytest.raises(wsuic_tf.UserError, match="is the job itself"):
        wsuic_tf.train(data.directory, tmp_path / "job", init_from=tmp_path / "job")


def test_a_paper_recipe_starts_from_another_recipes_model(text_job, scene_data, tmp_path):
    # With a negligible learning rate, `im_caption` must keep the initial model's word embeddings.
    overrides = build_tiny_overrides(
        "wsuic", text_job / "model/encoder", lr=1e-9, im_caption__weight_decay=0
    )
    overrides |= {"pairs_from": "matching", "use_relations": False, "use_imagenet_concepts": False}
    stages = ["classifier", "matching", "im_caption"]
    wsuic_tf.train(scene_data, tmp_path, None, overrides, stages=stages, init_from=text_job)
    initial, model = (CaptionModel.load(job / "model", "float32") for job in (text_job, tmp_path))
    assert model.memory is None and set(initial.vocabulary.words) < set(model.vocabulary.words)
    np.testing.assert_allclose(
        model.captioner.embedding(
            np.int32(model.vocabulary.encode_words(initial.vocabulary.words))
        ),
        initial.captioner.embedding.kernel.numpy(),
        atol=1e-6,
    )
