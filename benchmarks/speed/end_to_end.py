"""End-to-end times of the SigLIP recipes: training, captioning a directory, and a cold start."""

import re
import statistics
import tempfile
from collections.abc import Iterator

from benchmarks.common import build_command, measure_command
from benchmarks.speed import work
from benchmarks.speed.comparisons import build_row
from benchmarks.speed.turns import InterleavedTimer, Timing
from benchmarks.tasks import BenchmarkTasks
from wsuic_tf.core.io.files import remove_path

_TASK, _RECIPE, _SENTENCE_COUNT = "coco_sentences", "wsuic_siglip", 20_000
_TRAINING = {
    "20,000 sentences to a model": (),
    "The same, embedding 4,000 of them": ("retrieval.embedded_sentences=4000",),
}
_CAPTIONING = {
    "Photos to captions, `wsuic_siglip`": "keras",
    "The same with `merge_tokens`": "keras merged",
    "The same model in LiteRT": "float32",
    "The same with `merge_tokens` and int8": "int8 merged",
}
_COLD_START = "One photo from a cold start, built-in model"


def _measure_training(
    tasks: BenchmarkTasks, timer: InterleavedTimer, settings: tuple[str, ...]
) -> tuple[Timing, Timing]:
    """The peer pads every sentence alike, so it embeds a sample, before and after our run."""
    peer = timer.build_worker_command("peers", "embed", "siglip2")
    job_directory = tasks.get_job_directory(_TASK, _RECIPE, settings)
    remove_path(job_directory)
    flags = {"data_dir": tasks.prepare_data(_TASK).directory, "job_dir": job_directory}
    samples = timer.time_warm([peer])
    with tempfile.TemporaryDirectory() as cache_dir:
        overrides = (f"--set={setting}" for setting in settings)
        usage = measure_command(
            build_command("train_wsuic", *overrides, config=_RECIPE, cache_dir=cache_dir, **flags)
        )
    samples += timer.time_warm([peer])
    seconds = statistics.mean(sample.seconds for sample in samples) / work.SENTENCES
    return Timing(usage.seconds, usage.peak_mb), Timing(seconds * _SENTENCE_COUNT, samples[0][1])


def compare_end_to_end(
    tasks: BenchmarkTasks, timer: InterleavedTimer, only: str
) -> Iterator[dict[str, object]]:
    for title, settings in _TRAINING.items():
        if re.search(only, title):
            yield build_row(title, *_measure_training(tasks, timer, settings))
    variants = {title: each for title, each in _CAPTIONING.items() if re.search(only, title)}
    if variants:
        tasks.train_job(_TASK, _RECIPE)
        job_name = tasks.get_job_directory(_TASK, _RECIPE).name
        workers = [
            timer.build_worker_command("ours", "caption_with_job", job_name, variant)
            for variant in variants.values()
        ]
        tower = timer.build_worker_command("peers", "encode", "siglip2")
        peer, *timings = timer.time_warm([tower, *workers])
        for title, ours in zip(variants, timings, strict=True):
            yield build_row(title, ours, peer)
    if re.search(only, _COLD_START):
        command = build_command("caption", *work.list_photos(tasks.shared_data, 1))
        peer_import = [timer.peer_python, "-c", "from transformers import SiglipModel"]
        for each in (command, peer_import):  # The first use converts the model, and compiles.
            measure_command(each)
        yield build_row(_COLD_START, *timer.time_cold([command, peer_import]))
