"""`Recogniser` and the `concepts` subcommand, on a stored job."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from PIL import ExifTags, Image

from tests.gpu_kernels import find_ops_without_gpu_kernel
from wsuic_tf import UserError
from wsuic_tf.core.distribution.context import DistributionContext
from wsuic_tf.core.encoders.resnet import ResNet
from wsuic_tf.recognition import Recogniser, concepts
from wsuic_tf.recognition.concepts import find_concepts
from wsuic_tf.recognition.overlay_files import name_overlays


@pytest.fixture(scope="module")
def job_dir(format1_directory):
    return format1_directory / "jobs/wsuic"


@pytest.fixture(scope="module")
def image_paths(format1_directory):
    return sorted((format1_directory / "scenes/val").iterdir())


@pytest.fixture(scope="module")
def recogniser(job_dir):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("HOME", str(job_dir.parent))
        return Recogniser("~/wsuic", "float32")


@pytest.fixture
def run_concepts(tmp_path, monkeypatch, job_dir, image_paths, recogniser):
    """Runs in a working and home directory that holds images/{a,b}.png."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(concepts, "Recogniser", lambda *_: recogniser)
    Path("images").mkdir()
    for name, path in zip("ab", image_paths, strict=False):
        Image.open(path).save(f"images/{name}.png")
    return lambda *images, **flags: find_concepts(images or ["images"], model=job_dir, **flags)


def read_file_names(path):
    return [entry["file_name"] for entry in json.loads(Path(path).read_text())]


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def test_rerun_replaces_earlier_outputs_under_home(run_concepts):
    for _ in range(2):
        run_concepts("~/images", output="~/found.json", overlays="~/images/overlays")
    assert read_file_names("found.json") == ["a.png", "b.png"]
    assert {path.name for path in Path("images/overlays").iterdir()} == {"a.png.png", "b.png.png"}
    assert Image.open("images/overlays/a.png.png").size == (896, 448)


def test_inputs_are_never_replaced(run_concepts, job_dir):
    shutil.copy("images/b.png", "images/a.png.png")
    Path("list.txt").write_text("images/a.png\n")
    before = read_files(".") | read_files(job_dir)
    for source, flags, message in [
        ("images", {"output": "images/a.png"}, "is an input"),
        ("list.txt", {"output": "list.txt"}, "is an input"),
        ("images", {"output": job_dir / "job.json"}, "input directory"),
        ("images", {"overlays": "images"}, "is an input"),
        ("images", {"overlays": "list.txt"}, "not a directory"),
        ("images", {"overlays": "new", "output": "new"}, "as a directory"),
        ("images", {"overlays": "new", "output": "new/b.png.png"}, "both name"),
    ]:
        with pytest.raises(UserError, match=message):
            run_concepts(source, overwrite=True, **flags)
    assert read_files(".") | read_files(job_dir) == before


@pytest.mark.parametrize("flag", ["output", "overlays"])
def test_unrelated_file_needs_overwrite(run_concepts, flag):
    path = Path("a.png.png")
    if flag == "output":
        path.write_text('[{"image_id": 1, "file_name": "a.png", "caption": "a dog"}]')
    else:
        shutil.copy("images/b.png", path)
    content, flags = path.read_bytes(), {flag: path if flag == "output" else "."}
    with pytest.raises(UserError, match="--overwrite"):
        run_concepts("images/a.png", **flags)
    assert path.read_bytes() == content
    run_concepts("images/a.png", overwrite=True, **flags)
    assert path.read_bytes() != content


def test_skipped_image_raises_after_other_results_are_written(run_concepts, capsys):
    Path("images/a0.png").write_text("not an image")
    for output in ("found.json", None):
        with pytest.raises(UserError, match="skipped 1 of 3 images"):
            run_concepts(output=output)
    assert read_file_names("found.json") == ["a.png", "b.png"]
    assert capsys.readouterr().out == Path("found.json").read_text()
    with pytest.raises(UserError, match=r"a0\.png"):
        run_concepts("images/a0.png", output="found.json")
    assert read_file_names("found.json") == ["a.png", "b.png"]


def test_overlay_names_are_distinct_and_inside_directory():
    expected = {
        "a.jpg": "a.jpg.2.png",
        "A.jpg": "A.jpg.3.png",
        "a.jpg.png/b.jpg": "a.jpg.png/b.jpg.png",
        "../c.jpg": "_/c.jpg.png",
        "/c.jpg": "_/c.jpg.2.png",
        "C:\\d.jpg": "C__d.jpg.png",
        "e" * 251 + ".jpg": "e" * 236 + ".jpg.png",
    }
    assert list(name_overlays(expected)) == list(expected.values())


@pytest.mark.parametrize("carrier", ["exif", "xmp"])
def test_masks_follow_orientation(recogniser, image_paths, tmp_path, carrier):
    upright = Image.open(image_paths[0]).resize((96, 48))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    metadata = {"exif": exif, "xmp": b'<rdf:Description tiff:Orientation="6"/>'}[carrier]
    stored = upright.transpose(Image.Transpose.ROTATE_90)
    stored.save(tmp_path / "rotated.jpg", quality=100, subsampling=0, **{carrier: metadata})
    actual, expected = (
        recogniser.recognise(x).to_json() for x in (tmp_path / "rotated.jpg", upright)
    )
    assert (actual["width"], actual["height"]) == (96, 48) and expected["instances"]
    for first, second in zip(actual["instances"], expected["instances"], strict=True):
        assert first["segmentation"]["size"] == [48, 96]
        assert first["bbox"] == pytest.approx(second["bbox"], abs=3)


def test_xla_inference_matches_uncompiled_with_one_resnet_pass(
    recogniser, job_dir, image_paths, monkeypatch
):
    calls, graphs = [], []

    def count_call(self, pixels, call=ResNet.call):
        calls.append(self)
        return call(self, pixels)

    def record_function(*arguments, function=tf.function, **options):
        traced = function(*arguments, **options)
        if getattr(traced, "input_signature", None):
            graphs.append(traced)
        return traced

    expected_results = list(recogniser.outcomes(image_paths))
    monkeypatch.setattr(ResNet, "call", count_call)
    monkeypatch.setattr(tf, "function", record_function)
    distribution = DistributionContext(tf.distribute.get_strategy(), jit_compile=True)
    actual_results = Recogniser(job_dir, distribution=distribution).outcomes(image_paths)
    for actual, expected in zip(actual_results, expected_results, strict=True):
        assert actual.objects == pytest.approx(expected.objects, abs=1e-4)
        np.testing.assert_allclose(actual.cams, expected.cams, atol=1e-3)
        assert [each.name for each in actual.relations] == [e.name for e in expected.relations]
    assert len(calls) == 1
    assert not find_ops_without_gpu_kernel(graphs[0].get_concrete_function())
