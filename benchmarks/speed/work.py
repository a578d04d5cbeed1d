"""The inputs that both sides get, and the loop that runs a side's work on request."""

import contextlib
import json
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

Run = Callable[[], object]

ANSWER = "timed:"
PHOTOS, SENTENCES, PRODUCT_OPERATIONS = 32, 64, 10**11
IMAGES, CAPTIONS, REGIONS, FEATURES, WORDS, LENGTH, BEAM = 16, 5, 36, 2048, 9487, 16, 3
MATCHING = 6000, 15_000, 768
"""Images, sentences and width, as in `wsuic_siglip` on Flickr8k."""
WIDTHS = {"aoanet": 1024, "lstm": 512, "transformer": 512}
ENCODERS = {
    "inception": ("timm/inception_v4.tf_in1k", 299),
    "resnet": ("timm/resnet50.tv_in1k", 224),
    "dinov2": ("facebook/dinov2-small", 224),
    "siglip2": ("google/siglip2-base-patch16-224", 224),
}


class WorkerArguments(NamedTuple):
    """What a worker is told. `variant` is our precision, or whether the peer is tuned."""

    subject: str
    variant: str
    shared_data: Path
    work_dir: Path


def create_regions() -> np.ndarray:
    return np.random.default_rng(0).random((IMAGES, REGIONS, FEATURES), np.float32)


def create_captions() -> np.ndarray:
    """Word ids [IMAGES, CAPTIONS, LENGTH], padded with 0; the lengths are about COCO's."""
    random = np.random.default_rng(0)
    lengths = (8 + random.poisson(2.5, (IMAGES, CAPTIONS, 1))).clip(max=LENGTH)
    lengths[0, 0] = LENGTH
    return random.integers(4, WORDS, (IMAGES, CAPTIONS, LENGTH)) * (np.arange(LENGTH) < lengths)


def list_photos(shared_data: Path, count: int = PHOTOS) -> list[Path]:
    return sorted((shared_data / "coco200").rglob("*.jpg"))[:count]


def read_scored_captions(shared_data: Path) -> list[list[str]]:
    """Five captions for each of 5,000 images; the first is scored against the other four."""
    by_image: dict[str, list[str]] = {}
    for line in (shared_data / "flickr8k/paired/captions.token.txt").read_text().splitlines():
        name, text = line.split("\t")
        by_image.setdefault(name.partition("#")[0], []).append(text)
    return list(by_image.values())[:5000]


def write_scored_captions(shared_data: Path, directory: Path, count: int = 5000) -> dict[str, Path]:
    """`read_scored_captions` as COCO's `results` and `references` files."""
    images = list(enumerate(read_scored_captions(shared_data)[:count]))
    truths = [{"image_id": n, "caption": text} for n, texts in images for text in texts[1:]]
    contents = {
        "results": [{"image_id": n, "caption": texts[0]} for n, texts in images],
        "references": {
            "info": {},
            "images": [{"id": n, "file_name": f"{n}.jpg"} for n, _ in images],
            "annotations": [{"id": n, **truth} for n, truth in enumerate(truths)],
        },
    }
    for name, content in contents.items():
        (directory / f"{name}.json").write_text(json.dumps(content))
    return {name: directory / f"{name}.json" for name in contents}


def _read_peak_mb() -> int:
    # `getrusage` would report the parent's peak, which a new process inherits.
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) // 1024


def serve_timings(builders: Mapping[str, Callable[[WorkerArguments], Run]]) -> None:
    """Builds the work named in argv; answers each input line with its seconds and peak MB."""
    kind, subject, variant, *directories = sys.argv[1:]
    answers = sys.stdout
    with contextlib.redirect_stdout(sys.stderr):
        run = builders[kind](WorkerArguments(subject, variant, *map(Path, directories)))
        for _ in sys.stdin:
            start = time.perf_counter()
            run()
            seconds = time.perf_counter() - start
            print(ANSWER, seconds, _read_peak_mb(), file=answers, flush=True)
