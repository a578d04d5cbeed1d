"""A job keeps using the hub commit that it started with."""

import shutil

import huggingface_hub
import pytest
import safetensors.numpy

from wsuic_tf.core.jobs.job_files import read_job, write_job
from wsuic_tf.core.jobs.stages import Stage
from wsuic_tf.core.training.job_runner import run_job
from wsuic_tf.settings import WsuicRecipe

NAME, FIRST_COMMIT, SECOND_COMMIT = "someone/tiny", "1" * 40, "2" * 40


@pytest.fixture
def move_main(tmp_path, monkeypatch, tiny_resnet):
    """Points `main` of a model in an offline hub cache at a new commit with different weights."""

    def fail_download(name, file_name, **options):
        assert file_name == "config.json"
        raise huggingface_hub.errors.LocalEntryNotFoundError("offline")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", fail_download)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    repository = tmp_path / "hub" / "models--someone--tiny"

    def move_main(commit):
        path = shutil.copytree(tiny_resnet, repository / "snapshots" / commit) / "model.safetensors"
        weights = safetensors.numpy.load_file(path)
        weights["conv1.weight"] = weights["conv1.weight"] + int(commit[0])
        safetensors.numpy.save_file(weights, path)
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs" / "main").write_text(commit)

    return move_main


@pytest.mark.parametrize("is_recorded", [True, False])
def test_resume_and_reuse_keep_the_first_commit(tmp_path, scene_data, move_main, is_recorded):
    def build_stages(job, recipe):
        revisions = [recipe.encoder.revision, recipe.classifier.encoder.revision]
        return [Stage("only", lambda: {"revisions": revisions}, {"encoder": recipe.encoder})]

    def train(name, reuse=()):
        # The encoder of `relations` is unreachable, and no stage uses it.
        overrides = {"encoder.name": NAME, "classifier.encoder.name": NAME}
        options = {"stages": (), "cache_dir": None, "precision": "float32", "overwrite": False}
        arguments = scene_data, tmp_path / name, None, overrides
        results = run_job(WsuicRecipe, build_stages, *arguments, reuse=reuse, **options)
        return results["only"]["revisions"]

    move_main(FIRST_COMMIT)
    assert train("job") == [FIRST_COMMIT] * 2
    if not is_recorded:
        write_job(tmp_path / "job", read_job(tmp_path / "job") | {"encoder_revisions": {}})
    move_main(SECOND_COMMIT)
    assert train("copy", [tmp_path / "job"]) == train("job") == [FIRST_COMMIT] * 2
    assert read_job(tmp_path / "job")["encoder_revisions"] == {NAME: FIRST_COMMIT}
    assert train("new") == [SECOND_COMMIT] * 2
