"""Jobs of format 1 record no files or checksums, and are protected all the same."""

import json
import shutil
from pathlib import Path

import pytest

import cprc_tf
import wsuic_tf
from wsuic_tf.core.io.owned_files import compute_checksums, list_files
from wsuic_tf.core.jobs.job_files import read_finished_results, read_job
from wsuic_tf.core.jobs.stage_files import list_stage_files

JOB = Path("jobs/cprc")


@pytest.fixture
def train(format1_directory, tmp_path, monkeypatch):
    for name in ("data", "resnet", JOB):
        shutil.copytree(format1_directory / name, tmp_path / name)
    monkeypatch.chdir(tmp_path)
    overrides = json.loads((format1_directory / "expected.json").read_text())["cprc"]["overrides"]

    def train(job_dir=JOB, config="cprc", seed=0, **options):
        settings = overrides | {"seed": seed} if config == "cprc" else ()
        return cprc_tf.train("data", job_dir, config, settings, precision="float32", **options)

    return train


def test_every_stored_file_is_attributed(format1_directory):
    for job in (format1_directory / "jobs").iterdir():
        assert set(read_job(job)["model_files"]) == list_files(job / "model")
        assert read_job(job)["config_checksum"]
        for name in read_job(job)["stages"]:
            assert list_stage_files(job / name) == list_files(job / name) - {"stage.json"}


def test_overwrite_deletes_only_our_files(train):
    names = ["model/card.md", "warmup/best.safetensors", "warmup/model/card.md"]
    for name in names:
        (JOB / name).write_text("mine")
    train(seed=1, overwrite=True, stages=["described"])
    assert {name for name in list_files(JOB) if name.startswith(("model", "warmup"))} == {*names}


def test_rewritten_config_resumes_the_job(train):
    results = train()
    assert "\nself_critical:" not in (JOB / "config.yaml").read_text()
    assert train(config=JOB / "config.yaml") == results


@pytest.mark.parametrize("directory", ["model", "cross_entropy/model"])
def test_truncated_model_is_restored_from_its_copy(train, directory):
    path = JOB / directory / "captioner.safetensors"
    content = path.read_bytes()
    path.write_bytes(content[:-1])
    train()
    assert path.read_bytes() == (JOB / "model/captioner.safetensors").read_bytes() == content


@pytest.mark.parametrize(
    "name", ["cross_entropy/model/captioner.safetensors", "described/pairs/00000.tfrecord"]
)
def test_flipped_byte_is_not_copied(train, name):
    content = bytearray((JOB / name).read_bytes())
    content[-9] ^= 1
    (JOB / name).write_bytes(content)
    with pytest.raises(wsuic_tf.UserError, match=f"{name} is corrupt"):
        train("other", reuse=[JOB])


def test_report_reads_without_changing_the_job(train):
    names = list_files(JOB) - {"report.html"}
    before = compute_checksums(JOB, names)
    assert "cross_entropy" in wsuic_tf.write_report(JOB).read_text()
    assert compute_checksums(JOB, names) == before


@pytest.mark.parametrize(("repeat_count", "expected"), [(8, False), (9, True)])
def test_mode_collapse_is_derived_from_validation_captions(train, repeat_count, expected):
    captions = ["a"] * repeat_count + list("bc")[: 10 - repeat_count]
    entries = [{"caption": caption} for caption in captions]
    (JOB / "warmup" / "val_results.json").write_text(json.dumps(entries))
    assert read_finished_results(JOB)["warmup"]["mode_collapse"] is expected
