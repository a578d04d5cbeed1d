"""Everything that a released version stored still opens, with the same results."""

import json
import logging
import shutil
from pathlib import Path

import pytest

import cprc_tf
import wsuic_tf
from wsuic_tf.core.data.dataset import Dataset
from wsuic_tf.core.jobs.job_files import read_curves
from wsuic_tf.recognition.concepts import find_concepts

TRAIN_FUNCTIONS = {"wsuic": wsuic_tf.train, "cprc": cprc_tf.train}


@pytest.fixture
def expected(format1_directory, tmp_path, monkeypatch):
    """Copies the fixtures into the working directory; their jobs name encoders relative to it."""
    shutil.copytree(format1_directory, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return json.loads(Path("expected.json").read_text())


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def caption_validation_images(model):
    return wsuic_tf.load(model, "float32").caption(sorted(Path("scenes/val").iterdir()))


def train_again(name, job):
    # The changelog's upgrade step: remove the deleted settings from the command.
    overrides = {key: value for key, value in job["overrides"].items() if key != "latent_lr"}
    arguments = "data", f"jobs/{name}", job["recipe"], overrides
    return TRAIN_FUNCTIONS[job["method"]](*arguments, stages=job["stages"], precision="float32")


def test_data_directory_holds_its_inputs(expected):
    data = Dataset.open("data")
    train, paths = data.split("train"), sorted(Path("scenes/train").iterdir())
    assert [row["file_name"] for row in train.annotations] == [path.name for path in paths]
    assert [row["image"] for row in train.images] == [path.read_bytes() for path in paths]
    assert len(train.described) == 24 and len(data.split("val")) == 8
    assert len(data.sentences) == len(Path("scenes/sentences.txt").read_text().splitlines())
    for row in data.sentences:
        assert row["tokens"].tolist() == data.vocabulary.encode(row["text"])


@pytest.mark.parametrize("name", ["wsuic", "wsuic_siglip", "cprc", "att2in", "updown", "export"])
def test_model_gives_stored_captions_without_writing(expected, name):
    directory = "export" if name == "export" else f"jobs/{name}"
    before = read_files(directory)
    assert caption_validation_images(directory) == expected[name]["captions"]
    assert len(set(expected[name]["captions"])) >= 5
    assert read_files(directory) == before


@pytest.mark.parametrize("name", ["wsuic", "wsuic_paper"])
def test_job_gives_stored_concepts(expected, name):
    find_concepts(["scenes/val"], model=f"jobs/{name}", output="found.json", precision="float32")
    actual, stored = json.loads(Path("found.json").read_text()), expected[name]["concepts"]
    for kind in ("objects", "instances", "relations"):
        assert any(image[kind] for image in stored)
        for actual_image, stored_image in zip(actual, stored, strict=True):
            for actual_item, stored_item in zip(
                actual_image[kind], stored_image[kind], strict=True
            ):
                assert actual_item["name"] == stored_item["name"]
                assert actual_item["score"] == pytest.approx(stored_item["score"], abs=5e-3)
                assert actual_item.get("bbox") == pytest.approx(stored_item.get("bbox"), abs=1)


@pytest.mark.parametrize("name", ["wsuic", "wsuic_paper", "wsuic_siglip", "cprc"])
def test_finished_job_is_not_retrained(expected, name, caplog):
    with caplog.at_level(logging.INFO, "wsuic"):
        results = train_again(name, expected[name])
    assert caplog.text.count("already finished") == len(results) > 0
    assert ": running" not in caplog.text
    if "captions" in expected[name]:
        assert caption_validation_images(f"jobs/{name}") == expected[name]["captions"]


@pytest.mark.parametrize(("name", "step"), [("interrupted_cprc", 750), ("interrupted_wsuic", 2)])
def test_interrupted_job_resumes_from_its_checkpoint_and_cache(expected, name, step, caplog):
    stage = expected[name]["interrupted_stage"]
    history, cache = read_curves(Path("jobs", name, stage)), read_files("data/cache")
    with caplog.at_level(logging.INFO, "wsuic"):
        train_again(name, expected[name])
    assert f"{stage}: resuming at step {step}\n" in caplog.text
    resumed = read_curves(Path("jobs", name, stage))
    assert all(resumed[metric][: len(points)] == points for metric, points in history.items())
    assert read_files("data/cache") == cache
    assert len(set(caption_validation_images(f"jobs/{name}"))) >= 5
    if name == "interrupted_cprc":  # Misassigned weights or moments would raise the loss.
        assert resumed["caption"][-1][1] < 1.15 * history["caption"][-1][1]


def test_job_exports_again_beside_its_stored_export(expected):
    assert wsuic_tf.export("jobs/cprc", "export").name == "2"
    assert caption_validation_images("export") == expected["export"]["captions"]


def test_collapsed_job_is_not_exported(expected):
    results = [{"image_id": index, "caption": "a star"} for index in range(10)]
    Path("jobs/cprc/cross_entropy/val_results.json").write_text(json.dumps(results))
    with pytest.raises(wsuic_tf.UserError, match="same caption"):
        wsuic_tf.export("jobs/cprc", "collapsed")
