"""The work that has no peer: ten steps of a recipe's stage, and matching."""

from unittest import mock

import numpy as np

from benchmarks.speed import work
from benchmarks.tasks import BenchmarkTasks
from wsuic_tf.core.retrieval.matching import match_sentences
from wsuic_tf.core.settings import MatchingConfig
from wsuic_tf.core.training.loop import _TrainingRun

_STAGES = {
    "adversarial": ("coco_unpaired", "wsuic", "im_caption_full"),
    "cprc": ("coco_few", "cprc", "cross_entropy"),
    "irnet": ("coco_unpaired", "wsuic", "irnet", "irnet.max_images=32"),
    "relations": (
        "unpaired",
        "wsuic",
        "relations",
        "relations.pooled_share=0",
        "instances.source=cams",
    ),
}
_STEPS = 10


class _ReadyToTrainError(Exception):
    """Carries a trainer out of its stage."""


def build_stage_steps(arguments: work.WorkerArguments) -> work.Run:
    task, recipe, stage, *settings = _STAGES[arguments.subject]
    tasks = BenchmarkTasks(arguments.shared_data, arguments.work_dir)
    run_steps = _TrainingRun._run_steps

    def abort_at_stage(run: _TrainingRun, iterator: object, first_step: int) -> None:
        if run.stage == stage:
            raise _ReadyToTrainError(run.trainer, iterator)
        run_steps(run, iterator, first_step)

    unfinished = f"{stage}.save_summary_steps=49"  # No finished stage can be reused for it.
    try:
        with mock.patch.object(_TrainingRun, "_run_steps", abort_at_stage):
            tasks.train_job(task, recipe, [unfinished, *settings])
    except _ReadyToTrainError as ready:
        trainer, iterator = ready.args
    return lambda: trainer.run_steps(iterator, _STEPS)


def build_matching(_: work.WorkerArguments) -> work.Run:
    *counts, width = work.MATCHING
    vectors = np.random.default_rng(0).standard_normal((sum(counts), width), np.float32)
    images, sentences = np.split(vectors / width**0.5, counts[:1])
    config = MatchingConfig(sentences_per_image=32)
    return lambda: match_sentences(images, sentences.__getitem__, len(sentences), config)


if __name__ == "__main__":
    work.serve_timings({"step": build_stage_steps, "matching": build_matching})
