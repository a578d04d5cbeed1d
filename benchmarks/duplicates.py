"""Measures how `prepare` keeps held-out data out of training.

images     recall on altered copies of validation images, and removals of training images
sentences  what is removed from the unpaired tasks, without and with a planted leak
scale      CPU time and peak memory of `prepare` with the duplicate check on
"""

import io
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.common import build_command, create_parser, measure_command, print_table
from wsuic_tf.core.data.duplicates import DuplicateIndex, Signature, compute_signatures
from wsuic_tf.core.pixels.normalization import ImageSource, normalize_image
from wsuic_tf.core.readers.captions import read_captions
from wsuic_tf.demo.synthetic_dataset import draw_scene

type TableRow = dict[str, object]

_MAX_ALTERED_IMAGES = 500


def encode_image(image: Image.Image, image_format: str = "JPEG", **options: int) -> bytes:
    """Like most tools, drops the ICC profile and the EXIF block."""
    image.info.clear()
    image.save(output := io.BytesIO(), image_format, **options)
    return output.getvalue()


def scale_image(image: Image.Image, x: float, y: float, resampling: str = "BICUBIC") -> Image.Image:
    size = round(image.width * x), round(image.height * y)
    return image.resize(size, Image.Resampling[resampling])


ALTERATIONS: dict[str, Callable[[Image.Image], bytes]] = {
    "1/2 size": lambda image: encode_image(scale_image(image, 0.5, 0.5)),
    "1/4 size": lambda image: encode_image(scale_image(image, 0.25, 0.25, "BILINEAR")),
    "Nearest, 0.6": lambda image: encode_image(scale_image(image, 0.6, 0.6, "NEAREST")),
    "Stretched": lambda image: encode_image(scale_image(image, 1.5, 0.8)),
    "JPEG 50": lambda image: encode_image(image, quality=50),
    "JPEG 20": lambda image: encode_image(image, quality=20),
    "WebP 60": lambda image: encode_image(image, "WEBP", quality=60, method=0),
    "PNG": lambda image: encode_image(image, "PNG", compress_level=1),
}


def read_signatures(source: ImageSource) -> list[Signature]:
    return compute_signatures(normalize_image(source))


def measure_images(name: str, train: list, val: list) -> TableRow:
    """`train` and `val` hold paths or arrays."""
    index = DuplicateIndex()
    for source in val:
        index.add_image(read_signatures(source))
    removed = [i for i, source in enumerate(train) if index.contains_copy(read_signatures(source))]
    hits = []
    for source in val[:_MAX_ALTERED_IMAGES]:
        image = Image.open(source) if isinstance(source, Path) else Image.fromarray(source)
        copies = (alter(image.convert("RGB")) for alter in ALTERATIONS.values())
        hits.append([index.contains_copy(read_signatures(copy)) for copy in copies])
    recalls = (f"{recall:.1%}" for recall in np.mean(hits, axis=0))
    return {
        "Data": name,
        "Removed": f"{len(removed)} of {len(train):,}" + (f" {removed}" if removed else ""),
        **dict(zip(ALTERATIONS, recalls, strict=True)),
    }


def measure_all_images(shared_data: Path) -> Iterator[TableRow]:
    for name in ("coco5k", "flickr8k", "aerial"):
        train, val = (sorted((shared_data / name / split).iterdir()) for split in ("train", "val"))
        yield measure_images(name, train, val)
    originals = sorted((shared_data / "coco200" / "images").iterdir())
    yield measure_images("coco200", originals[100:], originals[:100])
    for size in (128, 64):
        train, val = (
            [draw_scene([0, split, index], size).image for index in range(count)]
            for split, count in enumerate([2000, 400])
        )
        yield measure_images(f"Synthetic, {size} px", train, val)


def measure_sentences(shared_data: Path) -> Iterator[TableRow]:
    from wsuic_tf import prepare

    for name in ("coco5k", "aerial"):
        directory = shared_data / name
        references = directory / "val-captions.csv"
        corpus = (directory / "sentences.txt").read_text("utf-8").splitlines()
        leak = [caption.text for caption in read_captions(references)]
        for label, sentences in {name: corpus, f"{name} + its references": corpus + leak}.items():
            with tempfile.TemporaryDirectory() as work_dir:
                (path := Path(work_dir, "sentences.txt")).write_text("\n".join(sentences), "utf-8")
                dataset = prepare(
                    Path(work_dir, "data"),
                    directory / "train",
                    path,
                    val_images=directory / "val",
                    val_captions=references,
                )
            yield {
                "Corpus": label,
                "Sentences": len(sentences),
                "Removed": len(sentences) - len(dataset.sentences),
                "Training images": len(dataset.split("train")),
            }


def measure_scale(image_counts: list[int]) -> Iterator[TableRow]:
    """The validation set is a tenth of the images, so comparing all pairs would be quadratic."""
    for image_count in image_counts:
        rng = np.random.default_rng(0)
        with tempfile.TemporaryDirectory() as work_dir:
            directory = Path(work_dir)
            for split, count in {"train": image_count * 9 // 10, "val": image_count // 10}.items():
                (directory / split).mkdir()
                for index in range(count):
                    pixels = rng.integers(256, size=(16, 16, 3), dtype=np.uint8)
                    Image.fromarray(pixels).save(directory / split / f"{index}.jpg")
            (directory / "sentences.txt").write_text("A dog runs.\n")
            inputs = {"images": "train", "val_images": "val", "sentences": "sentences.txt"}
            flags = {flag: directory / name for flag, name in inputs.items()}
            usage = measure_command(build_command("prepare", data_dir=directory / "data", **flags))
        yield {"Images": image_count, "CPU s": usage.cpu_seconds, "Peak MB": usage.peak_mb}


if __name__ == "__main__":
    argument_parser = create_parser(__doc__)
    argument_parser.add_argument("part", choices=["images", "sentences", "scale"])
    argument_parser.add_argument("--sizes", type=int, nargs="+", default=[10, 6000, 60000])
    arguments = argument_parser.parse_args()
    if arguments.part == "scale":
        print_table(measure_scale(arguments.sizes))
    else:
        measure = measure_all_images if arguments.part == "images" else measure_sentences
        print_table(measure(arguments.shared_data))
