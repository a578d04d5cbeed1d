"""The Flickr8k, COCO and aerial tasks; their jobs share a feature cache and finished stages."""

import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import cprc_tf
import wsuic_tf

if TYPE_CHECKING:
    from wsuic_tf.core.data.dataset import Dataset

_SENTENCES = {"sentences": "unpaired/sentences.txt"}
_LABELS = {"objects": "unpaired/objects.csv", "relations": "unpaired/relations.csv"}
_DISJOINT = {"images": "unpaired/disjoint-images.txt", **_SENTENCES}
_FEW = {"captions": "few/captions.token.txt", "objects": "few/objects.csv"}
_COCO_SENTENCES = {"sentences": "sentences-20k.txt"}
_CHINESE = {"sentences": "chinese/sentences.txt", "val_captions": "chinese/val-captions.csv"}
TASKS = {
    "unpaired": _SENTENCES | _LABELS,
    "nolabels": _SENTENCES,
    "disjoint": _DISJOINT,
    "few": _FEW,
    "few_sentences": _DISJOINT | _FEW,
    "paired": {"captions": "paired/captions.token.txt"},
    "coco_unpaired": {
        "sentences": "sentences.txt",
        "objects": "objects.csv",
        "groups": "synonyms.txt",
    },
    "coco_few": {"captions": "few/captions.csv", "objects": "few/objects.csv"},
    "coco_nolabels": _COCO_SENTENCES,
    "coco_nophotos": _COCO_SENTENCES | {"images": None},
    "coco_sentences": _COCO_SENTENCES | dict.fromkeys(["images", "val_images", "val_captions"]),
    "coco_few_sentences": _COCO_SENTENCES | {"captions": "few/captions.csv"},
    "aerial": {"sentences": "sentences.txt"},
    "chinese": _DISJOINT | _CHINESE,
    "chinese_nophotos": _CHINESE | {"images": None},
}
"""The inputs of `prepare`. A task is on Flickr8k unless its name starts with `coco` or `aerial`."""


@dataclasses.dataclass(frozen=True)
class BenchmarkTasks:
    shared_data: Path
    work_dir: Path

    @property
    def cache_dir(self) -> Path:
        return self.work_dir / "cache"

    def prepare_data(self, task: str) -> Dataset:
        from wsuic_tf.core.data.dataset import Dataset  # Imports TensorFlow.

        directory = self.work_dir / "data" / task
        if (directory / "manifest.json").exists():
            return Dataset.open(directory)
        name = {"coco": "coco5k", "aerial": "aerial"}.get(task.partition("_")[0], "flickr8k")
        val_captions = "val.token.txt" if name == "flickr8k" else "val-captions.csv"
        files = {"images": "train", "val_images": "val", "val_captions": val_captions}
        source = self.shared_data / name
        paths = {flag: source / file for flag, file in (files | TASKS[task]).items() if file}
        return wsuic_tf.prepare(directory, **paths)

    def get_job_directory(self, task: str, recipe: str, settings: Sequence[str] = ()) -> Path:
        return self.work_dir / "jobs" / re.sub(r"[^\w.=-]", "", "-".join([task, recipe, *settings]))

    def train_job(
        self, task: str, recipe: str, settings: Sequence[str] = (), stages: Sequence[str] = ()
    ) -> Path:
        """Trains the job, unless it is finished, and returns its directory."""
        directory = self.get_job_directory(task, recipe, settings)
        train = wsuic_tf.train if recipe.startswith("wsuic") else cprc_tf.train
        train(
            self.prepare_data(task).directory,
            directory,
            recipe,
            settings,
            stages=stages,
            cache_dir=self.cache_dir,
            overwrite=True,
            reuse=[
                path.parent
                for path in directory.parent.glob("*/job.json")
                if path.parent != directory
            ],
        )
        return directory
