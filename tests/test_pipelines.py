"""The recipes from end to end, at a tiny size."""

import json
import shutil

import keras
import numpy as np
import pytest
from pycocotools import mask as coco_mask

import cprc_tf
import wsuic_tf
from cprc_tf.classifier import SharedClassifier
from tests.tiny_encoders import write_dinov2, write_siglip, write_tokenizer
from tests.tiny_jobs import assert_same_weights, build_tiny_overrides, read_stage_weights
from wsuic_tf.core.data.dataset import Dataset
from wsuic_tf.core.io.files import read_json
from wsuic_tf.core.io.records import RecordTable
from wsuic_tf.core.jobs.job_files import read_curves
from wsuic_tf.core.settings import CaptionerConfig
from wsuic_tf.core.text.tokenizer import tokenize
from wsuic_tf.core.text.vocabulary import Vocabulary
from wsuic_tf.core.training.checkpoint import TrainingState
from wsuic_tf.recognition import Recogniser
from wsuic_tf.recognition.concepts import find_concepts
from wsuic_tf.unpaired_captioning.sequence_encoder import SequenceEncoder
from wsuic_tf.unpaired_captioning.uno_loss import UnoHead

TWO_OPTIMIZER_STAGES = ["irnet", "sentence_gan", "im_caption_full"]
MEMORIZING = {"lr": 0.02, "keep_prob": 1, "feature_keep_prob": 1, "weight_decay": 0}
MEMORIZING |= {"use_self_critical": False, "label_smoothing": 0, "scheduled_sampling": 0}


@pytest.fixture(scope="module")
def paper_job(tmp_path_factory, scene_data, tiny_resnet):
    """Every stage of `wsuic_paper`: the job's directory, its overrides and its results."""
    small = {"longest_side": 48, "cam_scales": [1.0, 0.5], "displacement_width": 32}
    small |= {"node_size": 2, "threshold": 0.05, "scene_node": True, "samples": 1, "min_area": 0}
    small |= {"obj2sen.max_steps": 60, "obj2sen.lr": 0.02, "im_caption.max_steps": 40}
    for stage in TWO_OPTIMIZER_STAGES:
        small |= {f"{stage}.save_checkpoint_steps": 1, f"{stage}.save_summary_steps": 1}
    overrides = build_tiny_overrides("wsuic", tiny_resnet, drawn_captions=0, **small)
    directory = tmp_path_factory.mktemp("paper") / "job"
    return directory, overrides, wsuic_tf.train(scene_data, directory, "wsuic_paper", overrides)


def test_paper_recipe_trains_every_stage(paper_job):
    directory, _, results = paper_job
    assert list(results)[-2:] == ["im_caption_full", "self_training"] and len(results) == 11
    assert any(
        name.startswith("backbone/") for name in read_stage_weights(directory / "classifier")
    )
    (_, first_loss), *_, (_, last_loss) = read_curves(directory / "obj2sen")["caption"]
    assert last_loss < 0.8 * first_loss
    assert results["pseudo_pairs"]["images_with_captions"] >= 12
    logged_terms = read_curves(directory / "im_caption_full").keys()
    assert {"policy", "real", "fake", "sentence", "image_error", "uno_head"} <= logged_terms
    assert "recognised_relations" in logged_terms and "cider" not in logged_terms


@pytest.mark.parametrize("stage", TWO_OPTIMIZER_STAGES)
def test_two_optimizer_stage_resumes_to_the_same_weights(
    paper_job, stage, tmp_path, scene_data, monkeypatch, caplog
):
    directory, overrides, _ = paper_job
    job_dir = shutil.copytree(directory, tmp_path / "job")
    shutil.rmtree(job_dir / stage)

    def save_and_interrupt(state, path, progress, save=TrainingState.save):
        save(state, path, progress)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(TrainingState, "save", save_and_interrupt)
        wsuic_tf.train(scene_data, job_dir, "wsuic_paper", overrides, stages=[stage])
    with caplog.at_level("INFO", "wsuic"):
        wsuic_tf.train(scene_data, job_dir, "wsuic_paper", overrides, stages=[stage])
    assert f"{stage}: resuming at step 1" in caplog.text
    assert_same_weights(job_dir / stage, directory / stage)
    assert read_curves(job_dir / stage).keys() == read_curves(directory / stage).keys()


def test_moved_job_finds_concepts(paper_job, tmp_path, scenes):
    moved, output = shutil.copytree(paper_job[0], tmp_path / "moved"), tmp_path / "concepts.json"
    find_concepts([scenes.val], model=moved, output=output, overlays=tmp_path / "overlays")
    images = json.loads(output.read_text())
    assert [image["file_name"] for image in images] == list(scenes.truth)
    assert len(list((tmp_path / "overlays").glob("[!.]*"))) == len(images)
    assert any(image["instances"] and image["relations"] for image in images)
    for image in images:
        for instance in image["instances"]:
            assert instance["name"] in {item["name"] for item in image["objects"]}
            assert coco_mask.toBbox(instance["segmentation"]).tolist() == instance["bbox"]

    recogniser, photos = Recogniser(moved, "float32"), sorted(scenes.val.iterdir())[:2]
    first, invalid, second = recogniser.outcomes([photos[0], b"no photo", photos[1]])
    assert isinstance(invalid, wsuic_tf.UserError) and first.objects != second.objects
    unbatched = recogniser.recognise(photos[1])
    assert second.objects == pytest.approx(unbatched.objects, abs=1e-4)
    np.testing.assert_allclose(second.cams, unbatched.cams, atol=1e-3)
    assert [item.name for item in second.relations] == [item.name for item in unbatched.relations]


def test_similarity_matching_needs_no_labels_and_initializes_cprc(tmp_path, scenes, scene_data):
    sentences = scenes.sentences.read_text().splitlines()
    encoder = write_tokenizer(write_siglip(tmp_path / "siglip"), [s.lower() for s in sentences])
    data = wsuic_tf.prepare(tmp_path / "data", scenes.train, sentences=scenes.sentences)
    first_job, overrides = tmp_path / "unpaired", build_tiny_overrides("wsuic", encoder, w_obj=1)
    matching = {"use_retrieval": False, "pairs_from": "matching", "by": "similarity"}
    matching |= {"use_self_training": False, "w_adv": 0, "w_mse": 0, "w_sentence": 0}
    results = wsuic_tf.train(data.directory, first_job, "wsuic_siglip", overrides | matching)
    assert list(results) == ["matching", "corpus_concepts", "im_caption", "im_caption_full"]
    assert {"star", "red"} <= set(read_json(first_job / "corpus_concepts/concepts.json")["names"])
    corpus = {" ".join(tokenize(sentence)) for sentence in sentences}
    for pair in RecordTable.open(first_job / "matching/pairs"):
        assert {data.vocabulary.decode(tokens) for tokens in pair["tokens"]} <= corpus

    # With a negligible learning rate, the second job must caption as the first does.
    settings = {"init_from": str(first_job), "lr": 1e-9, "use_self_critical": False}
    settings |= {"use_matching": True, "use_warmup": True, "pool_size": 12000, "beam_size": 16}
    settings |= {"length_normalization_factor": 1, "min_repeat_rate": 0.2}
    second_job, overrides = tmp_path / "few", build_tiny_overrides("cprc", encoder, **settings)
    results = cprc_tf.train(scene_data, second_job, "supervised", overrides)
    photos = sorted(scenes.val.iterdir())
    assert wsuic_tf.load(second_job).caption(photos) == wsuic_tf.load(first_job).caption(photos)
    assert results["matching"]["sentences"] > len(sentences)
    np.testing.assert_array_equal(
        RecordTable.open(second_job / "matching/pairs")[0]["tokens"],
        Dataset.open(scene_data).split("train").annotations[0]["tokens"],
    )


def test_dino_matches_sentences_by_their_concepts(tmp_path, scene_data):
    encoder = write_dinov2(tmp_path / "dino")
    overrides = build_tiny_overrides("wsuic", encoder, image_size=40, sentences_per_image=1)
    overrides |= {"sampled": False, "hub_correction": 0}  # Each image's most likely sentence.
    overrides["classifier.max_steps"] = 100  # Untrained, it gives absent objects half their prior.
    stages = ["classifier", "relations", "matching"]
    wsuic_tf.train(scene_data, tmp_path / "job", "wsuic_dino", overrides, stages=stages)
    data, pairs = Dataset.open(scene_data), RecordTable.open(tmp_path / "job/matching/pairs")
    mentions = np.concatenate([data.objects.find_mentions(pair["tokens"][:1]) for pair in pairs])
    labels = data.split("train").annotations.read_batch(range(len(pairs)))["objects"] > 0
    assert (mentions & labels).sum() / mentions.sum() > 0.9


def test_paper_cprc_learns_a_share_of_the_captions_from_region_features(
    tmp_path, scenes, tiny_resnet
):
    rng, paths = np.random.default_rng(0), sorted(scenes.train.iterdir())
    regions = [rng.random((rng.integers(2, 6), 12)) for _ in paths]
    (tmp_path / "regions").mkdir()
    for path, features in zip(paths, regions, strict=True):
        np.savez(tmp_path / "regions" / f"{path.stem}.npz", feat=features)
    captions = [f"word{index} word{index} here" for index in range(8)]
    rows = (f"{path.name},{caption}\n" for path, caption in zip(paths, captions, strict=False))
    (tmp_path / "captions.csv").write_text("image,caption\n" + "".join(rows))
    inputs = {"captions": tmp_path / "captions.csv", "features": tmp_path / "regions"}
    data = wsuic_tf.prepare(tmp_path / "data", scenes.train, min_count=1, **inputs)
    settings = {"described_share": 0.25, "augmentation": "cells", "max_steps": 60, **MEMORIZING}
    job_dir, overrides = tmp_path / "job", build_tiny_overrides("cprc", tiny_resnet, **settings)
    results = cprc_tf.train(data.directory, job_dir, "cprc_paper", overrides)
    assert results["described"] == {"described": 2, "undescribed": 22}
    pairs = RecordTable.open(job_dir / "described/pairs")
    described = [index for index, pair in enumerate(pairs) if len(pair["tokens"])]
    model = wsuic_tf.load(job_dir)
    expected = [captions[index] for index in described]
    assert set(model.vocabulary.words) == set(Vocabulary.build(expected).words)
    assert model.caption([regions[index] for index in described]) == expected


def test_unspaced_chinese_trains_scores_and_exports_by_character(tmp_path, scenes, tiny_resnet):
    captions = ["一只狗在草地上跑", "两个人在看TV节目", "海边有一条船"]
    train_paths, val_paths = sorted(scenes.train.iterdir())[:3], sorted(scenes.val.iterdir())[:3]
    for name, paths in {"train": train_paths, "val": val_paths}.items():
        rows = (f"{path.name},{text}\n" for path, text in zip(paths, captions, strict=True))
        (tmp_path / f"{name}.csv").write_text("image,caption\n" + "".join(rows), encoding="utf-8")
    validation = {"val_images": scenes.val, "val_captions": tmp_path / "val.csv"}
    data = wsuic_tf.prepare(
        tmp_path / "data", scenes.train, captions=tmp_path / "train.csv", min_count=1, **validation
    )
    overrides = build_tiny_overrides("cprc", tiny_resnet, max_steps=150, **MEMORIZING)
    results = cprc_tf.train(data.directory, tmp_path / "job", "supervised", overrides)
    assert results["cross_entropy"]["statistics"]["length"] >= 6
    export = wsuic_tf.export(tmp_path / "job", tmp_path / "export")
    for model in (tmp_path / "job", export):
        assert wsuic_tf.load(model).caption(train_paths) == captions


@pytest.mark.parametrize(
    ("create_model", "inputs"),
    [
        (lambda: SharedClassifier(3, 4, 2), np.float32([[1, 2, 4]])),
        (lambda: UnoHead(3, 2), np.float32([[1, 2, 4]])),
        (lambda: SequenceEncoder(CaptionerConfig(emb_dim=4, mem_dim=4), 9), np.int32([[5, 6, 0]])),
    ],
    ids=["SharedClassifier", "UnoHead", "SequenceEncoder"],
)
def test_auxiliary_network_round_trips_through_a_keras_file(create_model, inputs, tmp_path):
    model, rng = create_model(), np.random.default_rng(0)
    model.set_weights([rng.normal(size=weight.shape) for weight in model.weights])
    model.save(tmp_path / "model.keras")
    restored = keras.saving.load_model(tmp_path / "model.keras")
    keras.tree.map_structure(np.testing.assert_array_equal, restored(inputs), model(inputs))


@pytest.mark.parametrize(
    ("package", "input_name", "overrides", "message"),
    [
        (wsuic_tf, "captions", {}, "has no sentences"),
        (wsuic_tf, "sentences", {"use_retrieval": False}, "has no object labels"),
        (cprc_tf, "sentences", {}, "has no captioned training image"),
        (
            cprc_tf,
            "captions",
            {"use_matching": True, "pool_size": 9, "use_warmup": False},
            r"pool_size \(9\)",
        ),
    ],
)
def test_recipe_that_does_not_fit_raises_user_error(
    tmp_path, scenes, package, input_name, overrides, message
):
    wsuic_tf.prepare(tmp_path / "data", scenes.train, **{input_name: getattr(scenes, input_name)})
    with pytest.raises(wsuic_tf.UserError, match=message):
        package.train(tmp_path / "data", tmp_path / "job", None, overrides)
    assert not (tmp_path / "job").exists()
