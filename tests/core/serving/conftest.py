"""One tiny model of each kind with its export, and photos in every mode that must be served."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.core.serving.models import REGION_DIM, write_job
from wsuic_tf.core.serving import inference
from wsuic_tf.core.serving.captioning import caption_images
from wsuic_tf.core.serving.export import export
from wsuic_tf.core.serving.inference import load


@pytest.fixture(scope="session")
def photos(tmp_path_factory) -> list[Path]:
    """All differ in size and content, and are in one directory in this order."""
    directory = tmp_path_factory.mktemp("photos")
    random = np.random.default_rng(0)
    kinds = [("jpg", "RGB", orientation) for orientation in range(1, 9)]
    kinds += [("jpg", "L", 1), ("jpg", "CMYK", 1), ("png", "P", 1), ("png", "RGBA", 6)]
    for index, (suffix, mode, orientation) in enumerate(kinds):
        image = Image.fromarray(random.integers(0, 256, (2, 2, 4), np.uint8))
        image = image.resize((40 + 30 * index, 50 + 20 * index))
        exif = Image.Exif()
        exif[0x0112] = orientation
        image = image if mode == "RGBA" else image.convert("RGB").convert(mode)
        image.save(directory / f"{index:02d}.{suffix}", exif=exif)
    Image.fromarray(random.integers(0, 65536, (9, 7), np.uint16)).save(directory / "12.png")
    return sorted(directory.iterdir())


@pytest.fixture(scope="session")
def regions() -> list[np.ndarray]:
    random = np.random.default_rng(0)
    return [random.random((count, REGION_DIM), np.float32) for count in (3, 1, 7, 4)]


@pytest.fixture(scope="session")
def job(tmp_path_factory, tiny_resnet, photos) -> Path:
    return write_job(tmp_path_factory.mktemp("job"), "lstm", tiny_resnet, photos)


@pytest.fixture(scope="session")
def model(job):
    return load(job, "float32")


@pytest.fixture(scope="session")
def captions(model, photos) -> list[str]:
    texts = [model.caption(photo) for photo in photos]
    assert len(set(texts)) >= 10, (
        "captions must differ between photos, or a misalignment would be undetected"
    )
    return texts


@pytest.fixture(scope="session")
def image_export(tmp_path_factory, job) -> Path:
    """The base directory, moved after it was written."""
    directory = tmp_path_factory.mktemp("export")
    export(job, directory / "written", max_images=16, max_pixels=1_000_000)
    return (directory / "written").rename(directory / "moved")


@pytest.fixture(scope="session")
def loaded_export(image_export):
    return load(image_export)


@pytest.fixture(scope="session")
def region_job(tmp_path_factory) -> Path:
    return write_job(tmp_path_factory.mktemp("region_job"), "aoanet")


@pytest.fixture(scope="session")
def region_model(region_job):
    return load(region_job, "float32")


@pytest.fixture(scope="session")
def region_export(tmp_path_factory, region_job) -> Path:
    return export(region_job, tmp_path_factory.mktemp("region_export")).parent


@pytest.fixture
def run_caption(monkeypatch, capsys, job, model, region_job, region_model):
    """Runs the subcommand on preloaded models; returns its lines as (label, *captions)."""
    monkeypatch.setattr(inference, "load", lambda path, _: {job: model}.get(path, region_model))

    def run_subcommand(*images, model=job, **options):
        capsys.readouterr()
        caption_images(images, model=model, **options)
        return [tuple(line.split("\t")) for line in capsys.readouterr().out.splitlines()]

    return run_subcommand


@pytest.fixture
def truncated_jpeg(tmp_path, photos) -> Path:
    """A JPEG whose header is valid, so only decoding detects the truncation."""
    data = photos[7].read_bytes()
    path = tmp_path / "truncated photo.jpg"
    path.write_bytes(data[: len(data) // 2])
    return path
