"""Measures confidence, and what correcting the least confident captions gains on aerial photos."""

import csv
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from scipy import stats

import wsuic_tf
from benchmarks.common import create_parser, print_table
from benchmarks.quality import Row, Validation, read_captions
from benchmarks.tasks import BenchmarkTasks
from wsuic_tf.core.data.dataset import Dataset
from wsuic_tf.core.distribution.context import DistributionContext
from wsuic_tf.core.io.files import read_json
from wsuic_tf.core.jobs.feature_cache import FeatureCache
from wsuic_tf.core.jobs.job_files import RESULTS_FILE, read_finished_results
from wsuic_tf.core.jobs.stored_model import CaptionModel
from wsuic_tf.core.readers.caption_rows import CAPTION_CHECKSUM_COLUMN, compute_caption_checksum

_CORRECTION_COUNT = 40


def caption_split(
    tasks: BenchmarkTasks, job_dir: Path, data: Dataset, split: str
) -> tuple[list[str], np.ndarray]:
    """Each image's caption and confidence, from cached features."""
    model = CaptionModel.load(job_dir / "model", "float32")
    cache = FeatureCache(tasks.cache_dir, model.encoder, DistributionContext.create_local())
    table = cache.get_features(data.split(split)).pooled
    captions, confidence = [], []
    for indices in np.array_split(np.arange(len(table)), len(table) // 100):
        features = table.read_batch(indices)
        beams = model.rank_beams(features, model.search_beams(model.create_decoder(features)))
        signals = model.compute_signals(features, beams)
        confidence.extend(model.compute_confidence(signals, features["pooled"]).numpy())
        captions.extend(map(model.vocabulary.decode, beams.tokens.numpy()[:, 0]))
    return captions, np.array(confidence)


def build_confidence_table(tasks: BenchmarkTasks) -> Iterator[Row]:
    for task, recipe in [
        ("coco_nophotos", "wsuic_siglip"),
        ("coco_nolabels", "wsuic_siglip"),
        ("coco_nolabels", "wsuic_builtin"),
        ("aerial", "wsuic_siglip"),
    ]:
        job_dir = tasks.train_job(task, recipe, ["seed=0"])
        entries = read_json(job_dir / list(read_finished_results(job_dir))[-1] / RESULTS_FILE)
        confidence = [entry["confidence"] for entry in entries]
        scores, _ = Validation(tasks, task).score_runs([read_captions(job_dir, None)])
        correlation = stats.spearmanr(confidence, scores.per_image["CIDEr"]).statistic
        yield {"Measure": f"Spearman: {recipe} on {task}", "Value": correlation}
    yield {"Measure": "AUROC: aerial against COCO photos", "Value": compute_auroc(tasks, job_dir)}


def compute_auroc(tasks: BenchmarkTasks, aerial_job: Path) -> float:
    familiar, unfamiliar = (
        caption_split(tasks, aerial_job, tasks.prepare_data(task), "val")[1]
        for task in ("aerial", "coco_nophotos")
    )
    return stats.mannwhitneyu(familiar, unfamiliar).statistic / len(familiar) / len(unfamiliar)


def correct_captions(
    tasks: BenchmarkTasks, job_dir: Path, captions: dict[str, str], name: str, seed: int
) -> Path:
    """Replaces `captions` by each photo's first true one, as a user would, and trains on them."""
    source, directory = tasks.shared_data / "aerial", tasks.work_dir / "corrections" / name
    directory.mkdir(parents=True, exist_ok=True)
    with (source / "paired/captions.csv").open(newline="") as file:
        true_captions = dict(reversed(list(csv.reader(file))))
    with (directory / "edited.csv").open("w", newline="") as file:
        csv.writer(file).writerows(
            [("file_name", "caption", CAPTION_CHECKSUM_COLUMN)]
            + [(n, true_captions[n], compute_caption_checksum(c)) for n, c in captions.items()]
        )
    validation = {"val_images": source / "val", "val_captions": source / "val-captions.csv"}
    data = wsuic_tf.prepare(
        directory / "data", source / "train", captions=directory / "edited.csv", **validation
    )
    wsuic_tf.train(
        data.directory, directory / "job", None, {"seed": seed}, init_from=job_dir, overwrite=True
    )
    return directory / "job"


def build_correction_table(tasks: BenchmarkTasks, job_dir: Path, seed_count: int) -> Iterator[Row]:
    """The photos "elsewhere" are the validation photos that resemble no corrected one."""
    data, validation = tasks.prepare_data("aerial"), Validation(tasks, "aerial")
    captions, confidence = caption_split(tasks, job_dir, data, "train")
    names = [image["file_name"] for image in data.split("train").annotations]
    for seed in range(seed_count):
        random_order = np.random.default_rng(seed).permutation(len(names))
        for kind, order in (("least confident", np.argsort(confidence)), ("random", random_order)):
            selected = {names[index]: captions[index] for index in order[:_CORRECTION_COUNT]}
            corrected_job = correct_captions(tasks, job_dir, selected, f"{kind}-{seed}", seed)
            before, after = (
                100
                * validation.score_runs([read_captions(corrected_job, stage)])[0].per_image["CIDEr"]
                for stage in ("initial", "correction")
            )
            model = CaptionModel.load(corrected_job / "model", "float32")
            cache = FeatureCache(tasks.cache_dir, model.encoder, DistributionContext.create_local())
            pooled = cache.get_features(data.split("val")).pooled.read_batch(range(len(before)))
            is_elsewhere = model.memory.compute_reliability(pooled["pooled"]).numpy() > 0.5
            yield {
                "Corrected": kind,
                "Seed": seed,
                "Before": f"{before.mean():.1f}",
                "After": f"{after.mean():.1f}",
                "Photos elsewhere": is_elsewhere.sum(),
                "Change elsewhere": f"{(after - before)[is_elsewhere].mean():+.1f}",
            }


if __name__ == "__main__":
    options = create_parser(__doc__)
    options.add_argument("--seeds", type=int, default=3)
    arguments = options.parse_args()
    all_tasks = BenchmarkTasks(arguments.shared_data, arguments.work_dir)
    print_table(build_confidence_table(all_tasks))
    aerial_job = all_tasks.train_job("aerial", "wsuic_siglip", ["seed=0"])
    print_table(build_correction_table(all_tasks, aerial_job, arguments.seeds))
