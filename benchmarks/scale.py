"""Time and peak memory as the data grows: a whole job, and matching on generated embeddings."""

import resource
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.common import build_command, create_parser, measure_command, print_table
from tests.tiny_encoders import write_resnet
from tests.tiny_jobs import build_tiny_overrides, format_flags
from wsuic_tf.core.retrieval.matching import match_sentences
from wsuic_tf.core.settings import MatchingConfig
from wsuic_tf.demo.synthetic_dataset import OBJECTS

_BATCH = 100


def write_data(directory: Path, count: int) -> None:
    random = np.random.default_rng(0)
    (directory / "images").mkdir(parents=True)
    names = random.choice(OBJECTS, (count, 2))
    for number in range(count):
        pixels = random.integers(256, size=(16, 16, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(directory / "images" / f"{number}.jpg")
    labels = "".join(f"{number}.jpg,{name}\n" for number, name in enumerate(names[:, 0]))
    (directory / "objects.csv").write_text(f"image,label\n{labels}")
    (directory / "sentences.txt").write_text("".join(f"a {a} beside a {b}\n" for a, b in names))


def measure_jobs(sizes: list[int]) -> Iterator[dict[str, object]]:
    """Every stage that needs no relations, for one pass over the data each."""
    for count in sizes:
        with tempfile.TemporaryDirectory() as temporary:
            directory, data = Path(temporary), Path(temporary) / "data"
            write_data(directory, count)
            files = {"objects": directory / "objects.csv", "sentences": directory / "sentences.txt"}
            prepare = measure_command(
                build_command("prepare", data_dir=data, images=directory / "images", **files)
            )
            steps = {"batch_size": _BATCH, "max_steps": count // _BATCH, "image_size": 32}
            flags = format_flags(
                build_tiny_overrides("wsuic", write_resnet(directory / "encoder"), **steps)
            )
            train = measure_command(
                build_command("train_wsuic", *flags, data_dir=data, job_dir=directory / "job")
            )
        row: dict[str, object] = {"Images": f"{count:,}"}
        for name, usage in {"prepare": prepare, "train": train}.items():
            row |= {f"{name}, CPU s": round(usage.cpu_seconds), f"{name}, MB": usage.peak_mb}
        yield row


def measure_matching(images: int, sentences: int, width: int) -> Iterator[dict[str, object]]:
    def sample_vectors(count: int, seed: int) -> np.ndarray:
        drawn = np.random.default_rng(seed).standard_normal((count, width), np.float32)
        drawn /= np.float32(width**0.5)
        return drawn

    start = time.process_time()
    match_sentences(
        sample_vectors(images, 0),
        lambda rows: sample_vectors(len(rows), rows[0] + 1),
        sentences,
        MatchingConfig(),
    )
    yield {
        "Matching": f"{images:,} x {sentences:,} x {width}",
        "CPU s": round(time.process_time() - start),
        "Peak MB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024,
    }


if __name__ == "__main__":
    options = create_parser(__doc__)
    options.add_argument("part", choices=["jobs", "matching"])
    options.add_argument("--sizes", type=int, nargs="+", default=[6000, 60000])
    options.add_argument("--images", type=int, default=100_000)
    options.add_argument("--sentences", type=int, default=2_000_000)
    options.add_argument("--width", type=int, default=768)
    arguments = options.parse_args()
    print_table(
        measure_jobs(arguments.sizes)
        if arguments.part == "jobs"
        else measure_matching(arguments.images, arguments.sentences, arguments.width)
    )
