"""Regenerates the tables of caption quality in docs/results.md.

Finished jobs are not rerun and keep their recipes: delete WORK_DIR/jobs after changing one.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from scipy import stats

from benchmarks.common import create_parser, print_table
from benchmarks.quality_tables import TABLES, Variant
from benchmarks.tasks import BenchmarkTasks
from wsuic_tf.core.io.arrays import stack_padded
from wsuic_tf.core.io.files import read_json
from wsuic_tf.core.jobs.job_files import RESULTS_FILE, read_curves, read_finished_results
from wsuic_tf.core.metrics.chair import ObjectLabels
from wsuic_tf.core.metrics.comparison import compare_scores
from wsuic_tf.core.metrics.object_labels import read_object_labels
from wsuic_tf.core.metrics.scores import (
    References,
    Scores,
    compute_caption_statistics,
    compute_repetition_share,
)
from wsuic_tf.core.readers.columns import ColumnNames
from wsuic_tf.core.readers.image_names import ImageKey

Row = dict[str, object]


class Validation:
    """Scores captions of a task's validation images."""

    def __init__(self, tasks: BenchmarkTasks, task: str) -> None:
        self.data = tasks.prepare_data(task)
        annotations = list(self.data.split("val").annotations)
        self.references = [image["captions"] for image in annotations]
        self.labels: ObjectLabels | None = None
        if task.startswith("coco"):
            directory = tasks.shared_data / "coco5k"
            keys = [ImageKey.from_references(image["file_name"]) for image in annotations]
            paths = directory / "val-objects.csv", directory / "synonyms.txt"
            self.labels = read_object_labels(*paths, keys, ColumnNames())

    def compute_object_recall(self, captions: list[str]) -> float:
        """The share of the images' labels that their captions name."""
        objects, encode = self.data.objects, self.data.vocabulary.encode
        mentions = objects.find_mentions(stack_padded([np.array(encode(c)) for c in captions]))
        present = np.array([np.isin(objects.names, list(names)) for names in self.labels.labels])
        return (mentions & present).sum() / present.sum()

    def score_runs(self, runs: list[list[str]]) -> tuple[Scores, Row]:
        """The scores of each image, averaged over the seeds' `runs`, and the row's cells."""
        metrics = ["cider", "bleu", *["chair"] * bool(self.labels)]
        unit = self.data.vocabulary.unit
        scores = [
            References(self.references, unit, self.labels).score(run, metrics) for run in runs
        ]
        cider = np.array([each.per_image["CIDEr"] for each in scores])
        shares = {
            "Distinct": [compute_caption_statistics(run)["distinct"] for run in runs],
            "Repeats": list(map(compute_repetition_share, runs)),
        }
        if self.labels:
            shares["CHAIRs"] = [each.overall["CHAIRs"] for each in scores]
        if self.labels and self.data.objects:
            shares["Recall"] = list(map(self.compute_object_recall, runs))
        cells = {
            "CIDEr-D": f"{100 * cider.mean():.1f}",
            "Seeds": ", ".join(f"{100 * score:.1f}" for score in cider.mean(1)),
            "BLEU-4": f"{100 * np.mean([each.overall['Bleu_4'] for each in scores]):.1f}",
            **{name: f"{np.mean(values):.0%}" for name, values in shares.items()},
        }
        return Scores({"CIDEr": cider.mean()}, {"CIDEr": cider.mean(0)}), cells


def read_captions(job_dir: Path, stage: str | None) -> list[str]:
    stage = stage or list(read_finished_results(job_dir))[-1]
    return [entry["caption"] for entry in read_json(job_dir / stage / RESULTS_FILE)]


def build_table(
    tasks: BenchmarkTasks, variants: Sequence[Variant], seed_count: int
) -> Iterator[Row]:
    all_scores = list[Scores]()
    for number, variant in enumerate(variants):
        jobs = [
            tasks.train_job(variant.task, variant.recipe, [*variant.settings, f"seed={seed}"])
            for seed in range(seed_count)
        ]
        runs = [read_captions(job, variant.stage) for job in jobs]
        scores, cells = Validation(tasks, variant.task).score_runs(runs)
        all_scores.append(scores)
        gain = ""
        if variant.baseline is not None:
            difference = compare_scores(scores, all_scores[variant.baseline])["CIDEr"]
            low, high = (100 * bound for bound in difference.interval)
            gain = f"{100 * difference.value:+.1f} [{low:+.1f}, {high:+.1f}] on {variant.baseline}"
        yield {"": number, "Row": variant.name, "Gain": gain} | cells


def build_criterion_table(tasks: BenchmarkTasks, seed_count: int) -> Iterator[Row]:
    """Spearman's correlation with validation CIDEr-D, over every checkpoint of every stage."""
    for seed in range(seed_count):
        job = tasks.train_job("coco_unpaired", "wsuic", [f"seed={seed}"])
        points = {
            (criterion, score)
            for curves in (read_curves(job / stage) for stage in read_finished_results(job))
            if "val/consensus" in curves
            for (_, criterion), (_, score) in zip(
                curves["val/consensus"], curves["val/score"], strict=True
            )
        }
        correlation = stats.spearmanr(*zip(*points, strict=True)).statistic
        yield {"Seed": seed, "Checkpoints": len(points), "Spearman": correlation}


if __name__ == "__main__":
    options = create_parser(__doc__)
    options.add_argument("tables", nargs="+", choices=[*TABLES, "criterion"])
    options.add_argument("--seeds", type=int, default=3)
    arguments = options.parse_args()
    all_tasks = BenchmarkTasks(arguments.shared_data, arguments.work_dir)
    for table in arguments.tables:
        if table == "criterion":
            print_table(build_criterion_table(all_tasks, arguments.seeds))
        else:
            print_table(build_table(all_tasks, TABLES[table], arguments.seeds))
