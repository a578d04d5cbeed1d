"""The stage runner: what it skips, reuses, refuses, repairs and deletes."""

import dataclasses
import logging
import shutil

import filelock
import pytest

from cprc_tf.settings import CprcRecipe
from wsuic_tf import UserError, write_report
from wsuic_tf.core.io.files import write_atomically, write_json, write_text
from wsuic_tf.core.io.owned_files import list_files
from wsuic_tf.core.io.versions import write_versioned_json
from wsuic_tf.core.jobs import job_files
from wsuic_tf.core.jobs.job_files import CHECKPOINT_FILE, read_finished_results
from wsuic_tf.core.jobs.remaining_time import RemainingTimeEstimator
from wsuic_tf.core.jobs.stage_metadata import (
    has_stage_metadata,
    read_stage_metadata,
    write_stage_metadata,
)
from wsuic_tf.core.jobs.stages import Stage
from wsuic_tf.core.settings import CaptionerConfig, DecodingConfig
from wsuic_tf.core.settings.recipes import read_named_recipes
from wsuic_tf.core.training import job_runner
from wsuic_tf.core.training.job_runner import run_job

ALL_STAGES = ["matching", "warmup", "cross_entropy"]
MODEL_METADATA = {
    "captioner": CaptionerConfig().model_dump(),
    "decoding": DecodingConfig().model_dump(),
    "encoder": None,
    "feature_dim": 3,
}


@dataclasses.dataclass
class FakeMethod:
    """Three chained stages, of which the last two write a model that holds their `lr`."""

    data_dir: object
    failing_stage: str | None = None
    collapsed_stages: tuple = ()

    def build_stages(self, job, recipe):
        def build_stage(name, *needs):
            return Stage(
                name,
                lambda: self.run_stage(job, recipe, name),
                {name: getattr(recipe, name)},
                needs,
            )

        return [
            build_stage("matching"),
            build_stage("warmup", "matching"),
            build_stage("cross_entropy", "warmup"),
        ]

    def run_stage(self, job, recipe, name):
        self.executed.append(name)
        directory = job.get_stage_directory(name)
        if name == "matching":
            write_text(directory / "pairs" / "00000.tfrecord", "pairs")
            return {}
        write_text(directory / CHECKPOINT_FILE, "checkpoint")
        if name == self.failing_stage:
            raise KeyboardInterrupt
        write_text(directory / "history.jsonl", '{"step": 1, "loss": 2.0}\n')
        write_stage_metadata(directory, recipe.decoding)
        with write_atomically(directory / "model") as model_directory:
            write_versioned_json(model_directory / "model.json", MODEL_METADATA)
            write_text(
                model_directory / "captioner.safetensors", f"{name} {getattr(recipe, name).lr}"
            )
        return {"mode_collapse": name in self.collapsed_stages}

    def __call__(self, *overrides, job_dir="job", config=None, **options):
        """Returns the names of the stages that ran."""
        self.executed = []
        defaults = {"stages": (), "cache_dir": None, "overwrite": False, "reuse": ()}
        overrides = ["name=./encoder", "lr=1", *overrides]
        arguments = self.data_dir, job_dir, config, overrides
        run_job(
            CprcRecipe, self.build_stages, *arguments, precision="float32", **defaults | options
        )
        return self.executed


@pytest.fixture
def train(tmp_path, monkeypatch, scene_data):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "encoder").mkdir()
    return FakeMethod(scene_data)


@pytest.fixture
def job(tmp_path):
    return tmp_path / "job"


def read_model(job):
    return (job / "model" / "captioner.safetensors").read_text()


def read_files(directory):
    return {name: (directory / name).read_bytes() for name in list_files(directory)}


def flip_byte(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def test_finished_stages_are_skipped(train, job):
    assert train(stages=["matching"]) == ["matching"]
    assert train() == ["warmup", "cross_entropy"]
    before = read_files(job)
    assert train() == []
    assert read_files(job) == before and not (job / "warmup" / CHECKPOINT_FILE).exists()


def test_changed_settings_require_overwrite(train, job):
    train()
    before = read_files(job)
    with pytest.raises(UserError, match=r"stage cross_entropy .*lr was 1.0, now 2.0.*--overwrite"):
        train("cross_entropy.lr=2")
    assert read_files(job) == before
    assert train("cross_entropy.lr=2", overwrite=True) == ["cross_entropy"]
    assert read_model(job) == "cross_entropy 2.0"
    assert train("lr=3", overwrite=True) == ["warmup", "cross_entropy"]


def test_job_keeps_its_recipe_and_its_definitions(train, job, monkeypatch):
    assert train(config="supervised") == ALL_STAGES
    changed = read_named_recipes()
    changed["supervised"]["warmup"] = {"max_steps": 7}
    monkeypatch.setattr(job_runner, "read_named_recipes", lambda: dict(changed))
    assert train() == train(config="supervised") == []
    assert train(job_dir="copy", config="supervised", reuse=[job]) == []
    train(job_dir="new", config="supervised")
    assert "max_steps: 7\n" in (job.with_name("new") / "config.yaml").read_text()


def test_setting_that_a_stage_lacks_equals_its_default(train, job):
    train("sentences_per_image=16", stages=["matching"])
    record = job_files.read_stage_record(job / "matching")
    del record["inputs"]["matching.sentences_per_image"]
    job_files.write_stage_record(job / "matching", record)
    assert train("sentences_per_image=16") == ["warmup", "cross_entropy"]
    with pytest.raises(UserError, match="sentences_per_image was None, now 17"):
        train("sentences_per_image=17")


def test_changed_data_is_reported(train, job):
    train()
    record = job_files.read_stage_record(job / "matching")
    record["inputs"]["data"] = "other"
    job_files.write_stage_record(job / "matching", record)
    with pytest.raises(UserError, match="the data changed"):
        train()


def test_reuse_copies_only_equal_stages_without_user_files(train, job, tmp_path):
    train()
    (job / "warmup" / "notes.txt").write_text("mine")
    assert train("cross_entropy.lr=2", job_dir="variant", reuse=[job]) == ["cross_entropy"]
    assert list_files(tmp_path / "variant/warmup") == list_files(job / "warmup") - {"notes.txt"}
    assert train("seed=1", job_dir="other", reuse=[job]) == ALL_STAGES


def test_invalid_stage_selection_writes_nothing(train, job):
    for stages, message in (["warmup"], "needs matching"), (["third"], "no stage 'third'"):
        with pytest.raises(UserError, match=message):
            train(stages=stages)
    assert not job.exists()


def test_locked_foreign_or_newer_directory_is_refused(train, job, tmp_path):
    train()
    with filelock.FileLock(job / ".lock"), pytest.raises(UserError, match="another process"):
        train()
    write_json(tmp_path / "photos" / "notes.json", {})
    with pytest.raises(UserError, match="neither empty nor a job directory"):
        train(job_dir="photos")
    write_json(job / "job.json", {"format_version": 99})
    with pytest.raises(UserError, match="newer release"):
        train()


def test_home_directory_is_expanded(train, job, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    train(job_dir="~/job")
    assert train(job_dir="~/copy", reuse=["~/job"]) == []
    assert write_report("~/copy") == tmp_path / "copy" / "report.html"


def test_user_files_survive_resuming_and_overwriting(train, job):
    train.failing_stage = "cross_entropy"
    with pytest.raises(KeyboardInterrupt):
        train()
    train.failing_stage = None
    shutil.copytree(job / "warmup", job / "warmup_backup")
    for name in ("model/card.md", "warmup/model/card.md", "cross_entropy/best.safetensors"):
        (job / name).write_text("mine")
    for name in ("matching/pairs/notes", "report.html", "config.yaml", ".discarded"):
        (job / name).write_text("mine")
    user_files = {
        name: content
        for name, content in read_files(job).items()
        if content == b"mine" or name.startswith("warmup_backup")
    }
    assert train() == ["cross_entropy"]
    assert train("seed=1", overwrite=True) == ALL_STAGES
    assert user_files.items() <= read_files(job).items()


def test_model_card_follows_the_model_until_the_user_edits_it(train, job):
    train()
    card = job / "model" / "README.md"
    content = card.read_text()
    assert "pipeline_tag: image-to-text" in content and str(job) not in content
    card.unlink()
    assert train() == [] and card.read_text() == content
    card.write_text(edited := content.replace("Image captioner", "Aerial captioner"))
    train("lr=2", overwrite=True)
    assert card.read_text() == edited


def test_conflicting_user_file_in_model_directory_is_not_replaced(train, job):
    train(stages=["matching"])
    write_text(job / "model" / "model.json", "mine")
    with pytest.raises(UserError, match=r"model\.json is not a file that"):
        train()
    assert (job / "model" / "model.json").rename(job / "mine.json").read_text() == "mine"
    assert train() == ["cross_entropy"]


def test_data_inside_the_job_directory_survives(train, job):
    train.data_dir = shutil.copytree(train.data_dir, job / "model")
    before = read_files(train.data_dir)
    train()
    train("seed=1", overwrite=True)
    assert before.items() <= read_files(train.data_dir).items()
    with pytest.raises(UserError, match=r"--cache_dir=.* inside the directory of stage warmup"):
        train(cache_dir=job / "warmup" / "cache")


def test_config_lists_only_the_jobs_stages_and_is_not_rewritten_as_an_input(train, job):
    train()
    config = (job / "config.yaml").read_text()
    assert "\nwarmup:" in config and "\nself_critical:" not in config
    assert train(config=job / "config.yaml") == []
    train("lr=0.125", config=job / "config.yaml", overwrite=True)
    assert (job / "config.yaml").read_text() == config
    assert "lr: 0.125" in (job / "report.html").read_text()
    train("lr=0.25", overwrite=True)
    assert "lr: 0.25" in (job / "config.yaml").read_text()


def test_partial_overwrite_discards_all_stale_stages(train, job):
    train()
    train("lr=2", overwrite=True, stages=["warmup"])
    assert list(read_finished_results(job)) == ["matching", "warmup"]
    assert read_model(job) == "warmup 2.0" and not has_stage_metadata(job / "cross_entropy")
    train("lr=3", overwrite=True, stages=["matching"])
    assert not (job / "model").exists()


def test_failed_overwrite_leaves_nothing_stale(train, job):
    train()
    train.failing_stage = "warmup"
    with pytest.raises(KeyboardInterrupt):
        train("lr=2", overwrite=True)
    assert list(read_finished_results(job)) == ["matching"]
    assert not any((job / name).exists() for name in ("model", "report.html", "cross_entropy"))


@pytest.mark.parametrize("directory", ["model", "cross_entropy/model"])
def test_damaged_model_is_restored_from_its_intact_copy(train, job, directory):
    train()
    before = read_files(job)
    flip_byte(job / directory / "captioner.safetensors")
    (job / directory / "model.json").unlink()
    assert train() == []
    assert read_files(job) == before


def test_damaged_stage_without_weights_runs_again(train, job):
    train()
    flip_byte(job / "matching" / "pairs" / "00000.tfrecord")
    assert train() == ["matching"]
    assert read_model(job) == "cross_entropy 1.0"


def test_damaged_weights_require_overwrite_and_are_not_reused(train, job):
    train()
    flip_byte(job / "warmup" / "model" / "captioner.safetensors")
    before = read_files(job)
    for options in {}, {"job_dir": "other", "reuse": [job]}:
        with pytest.raises(UserError, match=r"warmup/model/captioner\.safetensors is corrupt"):
            train(**options)
    assert read_files(job) == before
    assert train(overwrite=True) == ["warmup", "cross_entropy"]


def test_damaged_history_can_be_deleted_without_retraining(train, job):
    train()
    flip_byte(job / "warmup" / "history.jsonl")
    with pytest.raises(UserError, match=r"history\.jsonl is corrupt .* delete it"):
        train(overwrite=True)
    (job / "warmup" / "history.jsonl").unlink()
    assert train() == []


def test_damaged_stage_metadata_is_not_read(train, job):
    train()
    assert read_stage_metadata(job / "warmup", DecodingConfig)[0].beam_size == 3
    path = job / "warmup" / "network.json"
    path.write_text(path.read_text().replace("3", "4"))
    with pytest.raises(UserError, match=r"network\.json is corrupt"):
        read_stage_metadata(job / "warmup", DecodingConfig)


def test_every_flipped_byte_of_a_record_is_detected(train, job):
    train()
    path = job / "warmup" / "stage.json"
    content = path.read_bytes()
    for index in range(len(content)):
        path.write_bytes(content[:index] + bytes([content[index] ^ 1]) + content[index + 1 :])
        with pytest.raises(UserError, match=r"stage\.json"):
            job_files.read_stage_record(path.parent)


def test_damaged_job_record_is_recovered_through_reuse(train, job):
    train()
    flip_byte(job / "job.json")
    with pytest.raises(UserError, match=r"job\.json is corrupt .*--reuse=job"):
        train()
    assert train(job_dir="other", reuse=[job]) == []


def test_mode_collapse_fails_after_the_report_and_stays_resumable(train, job):
    train.collapsed_stages = ("cross_entropy",)
    with pytest.raises(UserError, match="same caption; the collapse began in stage cross_entropy"):
        train()
    assert "nearly identical" in (job / "report.html").read_text()
    train.collapsed_stages = ("warmup",)
    assert train("cross_entropy.lr=0.1", overwrite=True) == ["cross_entropy"]


@pytest.mark.parametrize(
    ("overrides", "stages"),
    [(["max_steps=2"], ()), (["warmup.max_steps=2"], ()), ([], ALL_STAGES[:2])],
)
def test_short_run_reports_mode_collapse_without_failing(train, caplog, overrides, stages):
    train.collapsed_stages = ALL_STAGES
    with caplog.at_level(logging.INFO, "wsuic"):
        train(*overrides, stages=stages)
    assert "Stages: matching, warmup, cross_entropy" in caplog.text
    assert "short run" in caplog.text and "warmup never learned to use the image" in caplog.text
    assert "Caption photos" not in caplog.text


def test_report_and_config_omit_stages_that_did_not_run(train, job):
    train(stages=["matching", "warmup"])
    page = (job / "report.html").read_text()
    assert "<h3>warmup" in page and "\nwarmup:" in page and "cross_entropy" not in page
    assert "\nself_critical:" not in (job / "config.yaml").read_text()


def test_time_estimate_counts_only_pending_stages(train, monkeypatch):
    schedules = []
    monkeypatch.setattr(RemainingTimeEstimator, "schedule_stages", schedules.append)
    train("warmup.max_steps=7", stages=["matching", "warmup"])
    train("warmup.max_steps=7")
    assert [list(stages) for stages in schedules] == [["matching", "warmup"], ["cross_entropy"]]
    assert (schedules[0]["matching"], schedules[0]["warmup"].max_steps) == (None, 7)
