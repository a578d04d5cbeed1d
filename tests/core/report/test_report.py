"""The report: its warnings, and the page as a browser shows it."""

import csv
import json
import os
import re
import shutil
import subprocess

import pytest

import cprc_tf
import wsuic_tf
from tests.tiny_jobs import build_tiny_overrides
from wsuic_tf.core.io.owned_files import list_files
from wsuic_tf.core.jobs.job_files import read_finished_records
from wsuic_tf.core.report.diagnosis import find_data_warnings, find_stage_warnings

MARKUP = "<img src=x onerror=alert(1)> & <b>bold</b>"
PROBE = """<script>console.log("probe"); onload = () => document.title = JSON.stringify({
  sections: [...document.querySelectorAll("section")].map(section => section.id),
  broken: [...document.images].filter(image => !image.naturalWidth).length,
  images: document.images.length,
  overflows: document.documentElement.scrollWidth > innerWidth,
  scores: document.querySelector("#scores tr:last-child").innerText.split("\\t"),
  literal: document.body.innerText.split(%s).length - 1,
})</script>"""


@pytest.fixture(scope="module")
def job(tmp_path_factory, scenes, tiny_resnet):
    """A CPRC job without its data directory, with markup in a file name and in its reference."""
    directory = tmp_path_factory.mktemp("report")
    shutil.copytree(scenes.val, directory / "val")
    (directory / "val" / "val-00000.png").rename(directory / "val" / "<i>.png")
    rows = [(name, scene.sentences[0]) for name, scene in scenes.truth.items()][1:]
    with (directory / "references.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("image", "caption"), ("<i>.png", MARKUP), *rows])
    held_out = {"val_images": directory / "val", "val_captions": directory / "references.csv"}
    wsuic_tf.prepare(directory / "data", scenes.train, captions=scenes.captions, **held_out)
    overrides = build_tiny_overrides(
        "cprc", tiny_resnet, use_warmup=False, use_self_training=False, lambda1=0.01
    )
    results = cprc_tf.train(directory / "data", directory / "job", None, overrides)
    shutil.rmtree(directory / "data")
    return directory / "job", results["cross_entropy"]


def test_page_is_self_contained_and_escapes_markup(job):
    written = (job[0] / "report.html").read_text()
    page = wsuic_tf.write_report(job[0]).read_text()
    assert page == written and "gate_rate" in page
    assert "&lt;i&gt;.png" in page and "<i>" not in page and MARKUP not in page
    assert all(link.startswith("data:") for link in re.findall(r'(?:src|href)="([^"]*)', page))


def test_browser_renders_every_section(job, tmp_path):
    browser = next(filter(None, map(shutil.which, ["chromium", "google-chrome"])), None)
    if not browser:
        pytest.skip("no chromium or google-chrome on PATH")
    # The page's policy forbids scripts. The rest of it stays, so a blocked image or style fails.
    page = (job[0] / "report.html").read_text()
    page = page.replace("default-src 'none';", "default-src 'none'; script-src 'unsafe-inline';")
    (tmp_path / "page.html").write_text(page + PROBE % json.dumps(MARKUP))
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
    flags += ["--disable-background-networking", "--disable-component-update", "--dump-dom"]
    flags += [f"--user-data-dir={tmp_path}/profile", *["--no-sandbox"] * (os.geteuid() == 0)]
    command = [browser, *flags, "--enable-logging=stderr", (tmp_path / "page.html").as_uri()]
    process = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120)
    console_messages = re.findall(r':CONSOLE\b.*?\] "(.*)", source', process.stderr)
    assert console_messages == ["probe"], (
        process.stderr
    )  # The probe's own shows that logging works.
    rendered = json.loads(re.search("<title>(.*)</title>", process.stdout)[1])
    section_ids = {"warnings", "scores", "random", "best", "worst", "attention", "views", "stages"}
    assert set(rendered["sections"]) == section_ids | {"least_confident"}
    assert rendered["images"] > 24 and not rendered["broken"] and not rendered["overflows"]
    assert rendered["scores"][6] == f"{100 * job[1]['scores']['CIDEr']:.1f}"
    assert rendered["literal"] == 4


def test_each_training_problem_produces_a_warning():
    def format_warnings(results, **curves):
        points = {name: list(enumerate(values)) for name, values in curves.items()}
        return " ".join(find_stage_warnings(results, points))

    assert format_warnings({"statistics": {"distinct": 0.8}, "step": 9}, reward=[1, 2, 3, 4]) == ""
    assert "nearly identical" in format_warnings({"statistics": {"distinct": 0.01}})
    assert "reward is flat" in format_warnings({}, reward=[1, 1.001, 0.999, 1])
    assert "discriminator" in format_warnings({}, discriminator_accuracy=[0.6, 1.0])
    (missing,) = find_data_warnings({"objects": ["yak"], "relations": []})
    assert "yak" in missing


def test_non_job_directory_raises_user_error(tmp_path):
    with pytest.raises(wsuic_tf.UserError, match="not a job directory"):
        wsuic_tf.write_report(tmp_path)
    assert not any(tmp_path.iterdir())


def test_real_stages_record_every_file_that_they_write(job):
    for name, record in read_finished_records(job[0]).items():
        assert list_files(job[0] / name) == {*record["files"], "stage.json"}


def test_report_refuses_to_replace_another_file(job, tmp_path):
    directory = shutil.copytree(job[0], tmp_path / "job")
    (directory / "report.html").write_text("<h1>My report</h1>")
    with pytest.raises(wsuic_tf.UserError, match=r"report\.html is not a file that"):
        wsuic_tf.write_report(directory)
    assert (directory / "report.html").read_text() == "<h1>My report</h1>"


@pytest.mark.parametrize(
    "name",
    [
        "job.json",
        *(
            f"cross_entropy/{name}"
            for name in ("stage.json", "history.jsonl", "pictures/best.json")
        ),
    ],
)
@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[: len(data) // 2],
        lambda data: b"[]",
        lambda data: data.replace(b"0", b"1", 1),
    ],
    ids=["truncated", "wrong_type", "changed_digit"],
)
def test_damaged_file_is_named(job, tmp_path, name, damage):
    path = shutil.copytree(job[0], tmp_path / "job") / name
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(wsuic_tf.UserError, match=re.escape(f"{path} is corrupt")):
        wsuic_tf.write_report(tmp_path / "job")


def test_validation_curve_has_the_scale_of_the_score_table(job):
    page = (job[0] / "report.html").read_text()
    assert f"CIDEr-D {100 * job[1]['scores']['CIDEr']:.1f}" in page
    assert "val/CIDEr-D <b>" in page and not re.search(r"\bscore (<b>|\d)", page)


def test_curves_of_earlier_release_get_metric_names(format1_directory, tmp_path):
    job_dir = shutil.copytree(format1_directory / "jobs/wsuic", tmp_path / "job")
    page = wsuic_tf.write_report(job_dir).read_text()
    assert "val/CIDEr-D <b>" in page and "val/score" not in page
