"""`export(format="keras")`, `hf://` models and model cards. The hub's functions are mocked."""

import dataclasses
import shutil

import huggingface_hub
import pytest
from huggingface_hub import constants, errors
from huggingface_hub.utils import filter_repo_objects

import wsuic_tf
from wsuic_tf.core.data.dataset import Dataset
from wsuic_tf.core.io.errors import UserError
from wsuic_tf.core.io.owned_files import list_files
from wsuic_tf.core.jobs.caption_options import CaptionOptions
from wsuic_tf.core.jobs.job import Job
from wsuic_tf.core.jobs.model_card import write_model_card
from wsuic_tf.core.jobs.stored_model import CaptionModel
from wsuic_tf.core.settings import EncoderConfig, Recipe
from wsuic_tf.core.training.initial_model import adapt_to_initial_model

COMMIT = "c" * 40


@pytest.fixture
def hub_model(job, tiny_resnet, tmp_path, monkeypatch):
    """The model of `job`, with an encoder that is only in the hub cache, tmp_path/cache."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", None)
    shutil.copytree(tiny_resnet, tmp_path / "cache/models--lab--resnet/snapshots" / COMMIT)
    encoder = EncoderConfig(name="lab/resnet", revision=COMMIT)
    model = dataclasses.replace(CaptionModel.load(job / "model", "float32"), encoder=encoder)
    model.save(tmp_path / "job/model")
    write_model_card(tmp_path / "job/model", {"CIDEr": 1.234})
    return tmp_path / "job/model"


def test_keras_export_needs_no_hub_and_names_no_path(
    scene_data, hub_model, model, photos, captions, tmp_path
):
    card = huggingface_hub.ModelCard.load(hub_model / "README.md")
    assert card.data.base_model == "lab/resnet" and "123.4" in card.text
    for _ in range(2):
        wsuic_tf.export(hub_model.parent, tmp_path / "export", format="keras", raw_text=True)
    shutil.rmtree(tmp_path / "cache")
    moved = (tmp_path / "export").rename(tmp_path / "moved")
    exported = wsuic_tf.load(moved, "float32")
    assert exported.caption(photos) == captions
    expected_description = model.describe_outputs(CaptionOptions(raw_text=True))
    assert exported.describe_outputs(CaptionOptions()) == expected_description
    recipe = Recipe(init_from=str(moved), use_correction=False)
    new_job = Job(tmp_path / "new_job", Dataset.open(scene_data), tmp_path, None)
    assert adapt_to_initial_model(new_job, recipe)[1].encoder.name == str(moved / "encoder")
    saved = exported.save(tmp_path / "saved")
    (saved / "README.md").write_text("my card")
    assert (exported.save(saved) / "README.md").read_text() == "my card"
    for path in [*moved.glob("*.*"), *saved.glob("*.*")]:
        assert tmp_path.name.encode() not in path.read_bytes()


def test_keras_export_refuses_other_directories_and_options(region_job, tmp_path):
    (tmp_path / "notes.txt").write_text("user data")
    for options, message in [
        ({"format": "keras"}, "would delete"),
        ({"format": "keras", "max_images": 2}, "only to format=saved_model"),
        ({"format": "onnx"}, "format=onnx"),
    ]:
        with pytest.raises(UserError, match=message):
            wsuic_tf.export(region_job, tmp_path, **options)
    assert list_files(tmp_path) == {"notes.txt"}


def test_uploaded_model_directory_loads_from_the_hub(job, model, tmp_path, monkeypatch):
    repositories = {("user/captioner", "v1"): job / "model", ("user/other", None): job}

    def download_snapshot(repo_id, revision, allow_patterns):
        if (source := repositories.get((repo_id, revision))) is None:
            raise errors.LocalEntryNotFoundError(repo_id)
        snapshot = tmp_path / repo_id
        for name in filter_repo_objects(list_files(source), allow_patterns=allow_patterns):
            (snapshot / name).parent.mkdir(parents=True, exist_ok=True)
            (snapshot / name).unlink(missing_ok=True)
            (snapshot / name).symlink_to(source / name)
        return str(snapshot)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download_snapshot)
    downloaded = wsuic_tf.load("hf://user/captioner@v1", "float32")
    assert downloaded.describe_outputs(CaptionOptions()) == model.describe_outputs(CaptionOptions())
    assert list_files(tmp_path / "user/captioner") == list_files(job / "model")
    for name, message in [
        ("hf://user/absent", "could not be downloaded"),
        ("hf://user/other", "has no model.json"),
        ("hf://user", "write hf://USER/REPO"),
    ]:
        with pytest.raises(UserError, match=message):
            wsuic_tf.load(name)
