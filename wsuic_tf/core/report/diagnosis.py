"""Warnings about a job, derived from its stages' results and curves."""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from wsuic_tf.core.jobs.job_files import Curves, Results

_MIN_DISTINCT_FRACTION, _MAX_UNFINISHED_FRACTION = 0.1, 0.1
_MIN_REWARD_POINTS, _MIN_RELATIVE_REWARD_CHANGE = 4, 0.01
_MAX_DISCRIMINATOR_ACCURACY = 0.99
_MAX_LISTED_CLASSES = 20


def find_data_warnings(missing_classes: Mapping[str, Sequence[str]]) -> Iterator[str]:
    for kind, names in missing_classes.items():
        if names:
            ellipsis = ", ..." if len(names) > _MAX_LISTED_CLASSES else ""
            yield (
                f"The training text never mentions these {kind}, so no caption can: "
                f"{', '.join(names[:_MAX_LISTED_CLASSES])}{ellipsis}. "
                "Add sentences about them, or aliases."
            )


def find_stage_warnings(results: Mapping[str, Any], curves: Curves) -> Iterator[str]:
    """`results` is empty for a stage that has not finished."""
    caption_statistics = results.get("statistics", {})
    distinct = caption_statistics.get("distinct", 1)
    if results.get("mode_collapse") or distinct < _MIN_DISTINCT_FRACTION:
        yield (
            f"Captions are nearly identical: only {distinct:.0%} are distinct. "
            "Train for more steps, or check that the labels belong to these images."
        )
    if caption_statistics.get("unfinished", 0) > _MAX_UNFINISHED_FRACTION:
        yield (
            f"{caption_statistics['unfinished']:.0%} of the captions end mid-phrase. "
            "Raise max_caption_length, or train for more steps."
        )
    if results.get("step") == 0:
        yield "No checkpoint scored higher than the stage's initial model, so that one was kept."
    rewards = [value for _, value in curves.get("reward", ())]
    # A falling reward is normal while the discriminator improves; only a constant one is reported.
    if len(rewards) >= _MIN_REWARD_POINTS:
        midpoint = len(rewards) // 2
        early, late = statistics.fmean(rewards[:midpoint]), statistics.fmean(rewards[midpoint:])
        if abs(late - early) <= _MIN_RELATIVE_REWARD_CHANGE * abs(early):
            yield "The reward is flat, so this stage had little effect. Try a higher learning rate."
    accuracy = curves.get("discriminator_accuracy")
    if accuracy and accuracy[-1][1] > _MAX_DISCRIMINATOR_ACCURACY:
        yield "The discriminator detects every generated caption. Lower dis_lr or w_obj."


def describe_mode_collapse(results: Results, model_stage: str) -> str | None:
    """Returns the likely cause and fix if the model of `model_stage` has collapsed, else None."""
    if not results[model_stage].get("mode_collapse"):
        return None
    captioner_stages = [name for name, each in results.items() if "mode_collapse" in each]
    origin = next(name for name in captioner_stages if results[name]["mode_collapse"])
    problem = f"the model of stage {model_stage} gives nearly every image the same caption"
    if origin != captioner_stages[0]:
        return (
            f"{problem}; the collapse began in stage {origin}, most likely because its learning "
            "rate is too high, so lower it"
        )
    return (
        f"{problem}; stage {origin} never learned to use the image, most likely because it had "
        "too few steps or the text does not describe these images, so raise its max_steps or "
        "correct the data"
    )
