"""What `interfaces` times: each subcommand's inputs, as a command and as a call in Python."""

import dataclasses
import functools
import itertools
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import wsuic_tf
from benchmarks.common import build_command
from benchmarks.speed import work
from benchmarks.tasks import BenchmarkTasks
from wsuic_tf.core.io.files import remove_path
from wsuic_tf.core.serving import layout

_LARGE_PHOTOS, _LARGE_PHOTO_COUNT = "16 photos of 12 megapixels", 16
INPUT_SIZES = {
    "caption": ("1 photo", "64 photos", _LARGE_PHOTOS),
    "concepts": ("1 photo", "64 photos"),
    "prepare": ("200 photos", "6,000 photos"),
    "evaluate": ("10 images", "5,000 images"),
    "export": ("`wsuic`", "`wsuic_siglip`"),
    "report": ("`wsuic_siglip`", "`wsuic`"),
}
_JOBS = {
    "`wsuic`": ("coco_unpaired", "wsuic"),
    "`wsuic_siglip`": ("coco_sentences", "wsuic_siglip"),
}


def _parse_count(size: str) -> int:
    return int(size.split()[0].replace(",", ""))


@dataclasses.dataclass(frozen=True)
class BenchmarkCases:
    tasks: BenchmarkTasks

    @property
    def directory(self) -> Path:
        return self.tasks.work_dir / "interfaces"

    def get_job_directory(self, recipe: str = "`wsuic`") -> Path:
        return self.tasks.get_job_directory(*_JOBS[recipe])

    def list_photos(self, size: str) -> list[Path]:
        """COCO photos, which no recipe was tuned on."""
        if size == _LARGE_PHOTOS:
            return sorted(self.directory.glob("*.jpg"))
        return work.list_photos(self.tasks.shared_data, _parse_count(size))

    def build_flags(self, subcommand: str, size: str) -> dict[str, Any]:
        data, output = self.tasks.shared_data, self.directory / "output"
        match subcommand:
            case "prepare":
                small = data / "coco200/images", data / "coco200/captions.json"
                large = data / "flickr8k/train", data / "flickr8k/paired/captions.token.txt"
                images, captions = small if size == INPUT_SIZES[subcommand][0] else large
                return {"data_dir": output, "images": images, "captions": captions}
            case "evaluate":
                return work.write_scored_captions(data, self.directory, _parse_count(size))
            case "export":
                return {"model": self.get_job_directory(size), "output": output}
            case "report":
                return {"job_dir": self.get_job_directory(size)}
        return {"model": self.get_job_directory()}

    def build_command(self, subcommand: str, size: str) -> list[str]:
        photos = self.list_photos(size) if subcommand in ("caption", "concepts") else ()
        command = build_command(subcommand, *photos, **self.build_flags(subcommand, size))
        # With an existing output, `prepare` would skip its work.
        return ["sh", "-c", 'rm -rf "$0" && exec "$@"', str(self.directory / "output"), *command]


def write_inputs(tasks: BenchmarkTasks) -> None:
    cases = BenchmarkCases(tasks)
    remove_path(cases.directory)
    cases.directory.mkdir(parents=True)
    for job in _JOBS.values():
        tasks.train_job(*job)
    wsuic_tf.export(cases.get_job_directory(), cases.directory / "export")
    wsuic_tf.export(cases.get_job_directory(), cases.directory / "model.tflite", format="litert")
    for photo in work.list_photos(tasks.shared_data, _LARGE_PHOTO_COUNT):
        Image.open(photo).resize((4000, 3000)).save(cases.directory / photo.name, quality=90)


def _create_cases(arguments: work.WorkerArguments) -> BenchmarkCases:
    return BenchmarkCases(BenchmarkTasks(arguments.shared_data, arguments.work_dir))


def build_python_run(arguments: work.WorkerArguments) -> work.Run:
    cases, subcommand, size = _create_cases(arguments), arguments.subject, arguments.variant
    if subcommand == "caption":
        return functools.partial(
            wsuic_tf.load(cases.get_job_directory()).caption, cases.list_photos(size)
        )
    if subcommand == "concepts":
        from wsuic_tf.recognition.recogniser import Recogniser

        recogniser = Recogniser(cases.get_job_directory())
        return lambda: [item.to_json() for item in recogniser.outcomes(cases.list_photos(size))]
    function = wsuic_tf.write_report if subcommand == "report" else getattr(wsuic_tf, subcommand)
    flags = cases.build_flags(subcommand, size)

    def run_subcommand() -> None:
        remove_path(cases.directory / "output")
        function(**flags)

    return run_subcommand


def build_saved_model_run(arguments: work.WorkerArguments) -> work.Run:
    """The default export, which is float32, in requests of the maximum size."""
    import tensorflow as tf

    cases = _create_cases(arguments)
    loaded = tf.saved_model.load(str(cases.directory / "export" / "1"))
    photos = (path.read_bytes() for path in cases.list_photos(arguments.variant))
    requests = list(itertools.batched(photos, layout.MAX_REQUEST_IMAGES, strict=False))
    return lambda: [loaded.signatures[layout.SIGNATURE](tf.constant(item)) for item in requests]


def build_litert_run(arguments: work.WorkerArguments) -> work.Run:
    cases = _create_cases(arguments)
    predictor = wsuic_tf.load(cases.directory / "model.tflite")
    return functools.partial(predictor.caption, cases.list_photos(arguments.variant))


def build_encoder_run(_: work.WorkerArguments) -> work.Run:
    import tensorflow as tf

    from wsuic_tf.core.encoders.loading import load_encoder
    from wsuic_tf.core.settings import EncoderConfig

    encoder = load_encoder(EncoderConfig(), "float32")
    pixels = np.random.default_rng(0).integers(256, size=(1, *[encoder.image_size] * 2, 3))
    return functools.partial(tf.function(encoder, autograph=False), tf.constant(pixels, tf.uint8))


if __name__ == "__main__":
    work.serve_timings(
        {
            "python": build_python_run,
            "saved_model": build_saved_model_run,
            "litert": build_litert_run,
            "encoder": build_encoder_run,
        }
    )
