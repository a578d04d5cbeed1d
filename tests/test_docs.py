"""Runs the commands and the Python blocks of the documentation as written, at a tiny size."""

import contextlib
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import wsuic_tf
from tests.subcommands import run_subcommand
from tests.tiny_encoders import write_siglip, write_tokenizer
from tests.tiny_jobs import build_tiny_overrides, format_flags
from wsuic_tf.core.io.files import read_json

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *sorted(ROOT.glob("docs/*.md"))]
WALKTHROUGHS = [ROOT / "README.md", ROOT / "docs/own-data.md"]
TUTORIAL = ROOT / "docs/tutorial.md"
REFERENCE_PAGES = [page for page in PAGES if page not in (*WALKTHROUGHS, TUTORIAL)]
# `export` needs captions that differ between images.
MEMORIZING = {"keep_prob": 1, "feature_keep_prob": 1, "sentences_per_image": 1}
MEMORIZING |= {"im_caption.max_steps": 400, "im_caption.lr": 0.02, "im_caption.batch_size": 16}
MEMORIZING |= {
    "text_decoder.max_steps": 300,
    "text_decoder.lr": 0.02,
    "text_decoder.batch_size": 16,
}
# These need COCO and Visual Genome, a server or a hub repository, so only their flags are checked.
# test_builtin_model.py runs the command without a model.
UNRUNNABLE = re.compile(r"data/coco|dataset_coco|--server|hf://|caption docs/photos")


def read_code_blocks(page, languages):
    """Returns (language, code) for each block, in order."""
    return re.findall(rf"```({languages})\n(.*?)```", page.read_text(), re.DOTALL)


def parse_commands(code):
    """Returns the lines of a shell block that call the product."""
    lines = code.replace("\\\n", "").splitlines()
    return [shlex.split(line, comments=True) for line in lines if re.match("wsuic|cprc", line)]


def read_commands(pages):
    """Returns the commands of the pages in order, each once."""
    blocks = [code for page in pages for _, code in read_code_blocks(page, "bash|sh")]
    return list(dict.fromkeys(tuple(line) for code in blocks for line in parse_commands(code)))


def build_training_flags(program, encoder, is_exported):
    overrides = build_tiny_overrides(program, encoder, image_size=64)
    overrides["use_self_training"] = False  # Other tests cover the stages that are turned off.
    if program == "wsuic":
        overrides |= {"use_relations": False, "instances.source": "cams"}
        overrides |= {"w_adv": 0, "w_mse": 0, "w_sentence": 0}
        overrides |= MEMORIZING if is_exported else {}
    else:
        overrides |= {"lambda1": 0, "lambda2": 0}
    return format_flags(overrides)


def check_command(command, encoder, is_exported=False):
    """Runs `command` in the working directory, and asserts that it succeeds without log noise."""
    if UNRUNNABLE.search(" ".join(command)):
        status, output = run_subcommand([*command[:2], "--help"])
        flags = {argument.partition("=")[0] for argument in command if argument[:2] == "--"}
        assert flags <= set(output.split()), command
    elif command[1] == "train":
        flags = build_training_flags(command[0], encoder, is_exported)
        status, output = run_subcommand([*command, *flags])
    else:
        status, output = run_subcommand(command)
    assert status == 0, f"{command}\n{output}"
    assert not re.search(r"tensorflow/|WARNING|oneDNN", output), f"{command}\n{output}"


def copy_user_files(scenes, directory):
    """Writes the inputs that the walk-throughs and the tutorial may name."""
    shutil.copytree(scenes.train, directory / "photos")
    shutil.copytree(scenes.val, directory / "val_photos")
    shutil.copy(min(scenes.val.iterdir()), directory / "photo.jpg")
    (directory / "docs").symlink_to(ROOT / "docs")
    for path in (scenes.sentences, scenes.objects, scenes.captions, scenes.val_captions):
        shutil.copy(path, directory)


@pytest.fixture(scope="module")
def workspace(tmp_path_factory, scenes, tiny_resnet):
    """The directory that the walk-throughs' commands leave."""
    directory = tmp_path_factory.mktemp("workspace")
    copy_user_files(scenes, directory)
    with contextlib.chdir(directory):
        for command in read_commands(WALKTHROUGHS):
            check_command(command, tiny_resnet, is_exported="--job_dir=jobs/unpaired" in command)
    return directory


@pytest.fixture
def example_files(workspace, tmp_path, monkeypatch, scenes, scene_data):
    """Changes to a directory with every file that the reference pages name."""
    monkeypatch.chdir(tmp_path)
    for name in ("photos", "jobs"):
        Path(name).symlink_to(workspace / name)
    for name in ("data", "D"):
        shutil.copytree(scene_data, name)
    shutil.copytree(workspace / "jobs/few", "job")
    for name, path in zip(["dog.jpg", "photo.jpg"], sorted(scenes.val.iterdir()), strict=False):
        shutil.copy(path, name)
    references = {name: scene.sentences for name, scene in scenes.truth.items()}
    Path("val_captions.json").write_text(json.dumps(references))
    for name, index in {"results.json": 0, "new.json": 0, "old.json": 1}.items():
        entries = [
            {"image_id": image, "file_name": image, "caption": sentences[index]}
            for image, sentences in references.items()
        ]
        Path(name).write_text(json.dumps(entries))
    labels = (f"{name},{scene.objects[0]}\n" for name, scene in scenes.truth.items())
    Path("val_objects.csv").write_text("image,label\n" + "".join(labels))
    Path("synonyms.txt").write_text("circle, ring\n")


def test_walkthroughs_caption_export_and_report(workspace, scenes):
    file_names = [entry["file_name"] for entry in read_json(workspace / "results.json")]
    assert file_names == sorted(path.name for path in scenes.train.iterdir())
    assert (workspace / "jobs/unpaired/report.html").exists()
    assert (workspace / "export/1/saved_model.pb").exists()


def test_installed_command_writes_no_tensorflow_logs(workspace):
    """The other commands are forked after TensorFlow's import, so this one is a new process."""
    command = [Path(sys.executable).with_name("wsuic"), "caption", "--model=jobs/few", "photo.jpg"]
    environment = {key: value for key, value in os.environ.items() if not key.startswith("TF_")}
    process = subprocess.run(command, cwd=workspace, env=environment, capture_output=True)
    assert process.returncode == 0 and process.stdout.startswith(b"photo.jpg\t"), process.stderr
    assert not re.search(rb"tensorflow/|WARNING|oneDNN", process.stderr), process.stderr


def test_tutorial_blocks_run_in_order(tmp_path, tmp_path_factory, monkeypatch, scenes):
    sentences = scenes.sentences.read_text().lower().splitlines()
    encoder = write_tokenizer(write_siglip(tmp_path_factory.mktemp("siglip")), sentences)
    copy_user_files(scenes, tmp_path)
    monkeypatch.chdir(tmp_path)
    variables = {}
    for language, code in read_code_blocks(TUTORIAL, "bash|sh|python"):
        if language == "python":
            exec(code, variables)
        else:
            for command in parse_commands(code):
                check_command(command, encoder, is_exported=True)
    assert list(tmp_path.rglob("saved_model.pb"))


def test_reference_pages_commands_run(example_files, tiny_resnet):
    Path("results.json").unlink()  # A command writes it.
    commands = read_commands(REFERENCE_PAGES)
    assert len(commands) >= 15
    for command in commands:
        flags = ["--overwrite"] * (command[1] == "train")  # The pages reuse one job directory.
        if "--job_dir=jobs/dinov2" in command:  # On the tiny encoder, it repeats `jobs/unpaired`.
            flags.append("--stages=classifier")
        check_command([*command, *flags], tiny_resnet)


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=[pytest.mark.hub] * (page.name == "encoders.md"), id=page.name)
        for page in PAGES
        if page != TUTORIAL and read_code_blocks(page, "python")
    ],
)
def test_python_blocks_run(page, example_files):
    photo = Path("photo.jpg")
    variables = {"data": photo.read_bytes(), "pil_image": Image.open(photo), "many_paths": [photo]}
    variables["array"] = np.asarray(variables["pil_image"])
    for _, code in read_code_blocks(page, "python"):
        exec(code, variables)
    if page.name == "keras.md":
        corrections = variables["corrections"]
        assert wsuic_tf.load("tuned").caption(list(corrections)) == list(corrections.values())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_code_paths_exist(page):
    text = page.read_text()
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)(?:#([^)]+))?\)", text):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text().lower(), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings}, anchor
    for path in re.findall(r"`((?:wsuic_tf|cprc_tf|tests|benchmarks|configs)/[\w/.]+)`", text):
        assert (ROOT / path).exists(), path
