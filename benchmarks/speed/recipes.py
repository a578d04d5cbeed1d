"""Each recipe as one `train` command on a COCO task, and where its time goes."""

import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from benchmarks.common import build_command, measure_command
from benchmarks.tasks import BenchmarkTasks
from wsuic_tf.core.io.files import read_json, remove_path
from wsuic_tf.core.jobs.job_files import TIMING_FILE, read_finished_results

RECIPES = {
    "wsuic": "coco_unpaired",
    "cprc": "coco_few",
    "supervised": "coco_few",
    "wsuic_dino": "coco_unpaired",
    "wsuic_siglip": "coco_nolabels",
    "cprc_siglip": "coco_few",
}
_OVERHEADS = ("tracing", "validation", "checkpoints")


def _count_cached_rows(cache_dir: Path) -> int:
    return sum(len(read_json(keys)) for keys in cache_dir.glob("*/shard-*/keys.json"))


def measure_recipes(tasks: BenchmarkTasks, only: str) -> Iterator[dict[str, object]]:
    """They share the feature cache, which is empty in a new `work_dir`."""
    for recipe, task in RECIPES.items():
        if not re.search(only, recipe):
            continue
        job, cached = tasks.get_job_directory(task, recipe), _count_cached_rows(tasks.cache_dir)
        remove_path(job)
        script = "train_wsuic" if recipe.startswith("wsuic") else "train_cprc"
        directories = {
            "data_dir": tasks.prepare_data(task).directory,
            "cache_dir": tasks.cache_dir,
        }
        usage = measure_command(build_command(script, config=recipe, job_dir=job, **directories))
        results = read_finished_results(job).values()
        loops = {file.parent: read_json(file) for file in job.rglob(TIMING_FILE)}
        seconds = sum(map(Counter, loops.values()), Counter())
        waits = {at: loop["waiting_for_input"] / loop["steps"] for at, loop in loops.items()}
        heads = [waits.pop(at) for at in loops if (at / "head.safetensors").exists()]
        scores = [stage["scores"]["CIDEr"] for stage in results if "scores" in stage]
        yield {
            "Recipe": f"`{recipe}`, *{task}*",
            "Encoded": f"{_count_cached_rows(tasks.cache_dir) - cached:,}",
            "Minutes": usage.seconds / 60,
            "Peak MB": usage.peak_mb,
            **{name.capitalize(): f"{seconds[name] / usage.seconds:.1%}" for name in _OVERHEADS},
            "Input wait, worst stage": f"{max(waits.values()):.1%}",
            "Of a linear head": f"{max(heads):.0%}" if heads else "",
            "CIDEr-D": 100 * scores[-1],
        }
