"""The demos: a real job on synthetic scenes, then captions for held-out scenes."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from wsuic_tf.core.data.prepare import prepare
from wsuic_tf.core.io.arrays import stack_padded
from wsuic_tf.core.io.console import log
from wsuic_tf.core.io.outputs import expand_path
from wsuic_tf.core.jobs.job_files import require_job_or_empty
from wsuic_tf.core.metrics.scores import compute_caption_statistics, score_captions
from wsuic_tf.core.serving.inference import load
from wsuic_tf.core.text.concepts import Concepts
from wsuic_tf.core.text.vocabulary import Vocabulary
from wsuic_tf.demo.synthetic_dataset import OBJECTS, RELATIONS, Scene, write_scenes

_PRINTED_SCENE_COUNT = 8
_OBJECT_PATTERN, _RELATION_PATTERN = re.compile("|".join(OBJECTS)), re.compile("|".join(RELATIONS))


def run_demo(
    train: Callable[[Path, Path], Any],
    job_dir: str | Path,
    scenes: int = 600,
    described: int = 0,
    size: int = 128,
    precision: str = "auto",
) -> dict[str, float]:
    """Runs `train(data_dir, job_dir)`, prints captions, and returns the scores of those.

    With `described` captioned scenes the data is CPRC's; with none, sentences and labels.
    """
    job_dir = expand_path(job_dir)
    directory = job_dir / "demo"
    require_job_or_empty(job_dir, [directory])
    log.info("Drawing %d scenes to train on", scenes)
    files = write_scenes(directory / "scenes", scenes, scenes // 6, described, size)
    unpaired_inputs: dict[str, Any] = {"sentences": files.sentences, "relations": files.relations}
    prepare(
        directory / "data",
        files.train,
        objects=files.objects,
        val_images=files.val,
        val_captions=files.val_captions,
        **({"captions": files.captions} if described else unpaired_inputs),
    )
    train(directory / "data", job_dir)

    captions = load(job_dir, precision).caption([files.val / name for name in files.truth])
    val_scenes = list(files.truth.values())
    cider = score_captions(captions, [scene.sentences for scene in val_scenes]).per_image["CIDEr"]
    print(f"\n{'Unseen scene':<16}{'Shows':<28}{'CIDEr-D':>8}  Caption")
    for name, scene, score, caption in zip(
        list(files.truth)[:_PRINTED_SCENE_COUNT], val_scenes, cider, captions, strict=False
    ):
        print(f"{name:<16}{', '.join(scene.objects):<28}{100 * score:>8.0f}  {caption}")
    metrics = compute_object_scores(captions, val_scenes)
    metrics |= compute_relation_scores(captions, val_scenes)
    print(
        f"\nOver {len(val_scenes)} unseen scenes, {metrics['precision']:.0%} of the objects "
        f"named are in the image,\n{metrics['recall']:.0%} of those in the image are named, and "
        f"{metrics['distinct']:.0%} of the captions are distinct.\n"
        f"{metrics['relation_share']:.0%} of the captions have a spatial word; "
        f"{metrics['true_relation_words']:.0%} of those words hold in the image,\nand "
        f"{metrics['true_relations']:.0%} hold between the two objects named, in that order.\n"
        f"The scenes are in {files.val}; open {job_dir / 'report.html'} to see them captioned."
    )
    return metrics


def compute_object_scores(captions: Sequence[str], scenes: Sequence[Scene]) -> dict[str, float]:
    """Returns `precision` and `recall` of the mentioned classes, and the `distinct` fraction."""
    vocabulary = Vocabulary.build(captions)
    tokens = stack_padded([np.array(vocabulary.encode(caption)) for caption in captions])
    mentioned = Concepts.from_names(OBJECTS, vocabulary).find_mentions(tokens)
    present = np.array([[name in scene.objects for name in OBJECTS] for scene in scenes])
    true_positives = int((mentioned & present).sum())
    return {
        "precision": true_positives / max(int(mentioned.sum()), 1),
        "recall": true_positives / int(present.sum()),
        "distinct": compute_caption_statistics(captions)["distinct"],
    }


def compute_relation_scores(captions: Sequence[str], scenes: Sequence[Scene]) -> dict[str, float]:
    """Returns the share of captions with a spatial word, and two shares of those words: the ones
    that hold anywhere in the scene, and the ones that hold between the nearest objects named."""
    word_results, triple_results = [], []
    for caption, scene in zip(map(str.lower, captions), scenes, strict=True):
        triples = {(scene.objects[i], name, scene.objects[j]) for i, name, j in scene.relations}
        triples |= {triple[::-1] for triple in triples if triple[1] == "next to"}
        for match in _RELATION_PATTERN.finditer(caption):
            before, after = caption[: match.start()], caption[match.end() :]
            subject = _OBJECT_PATTERN.findall(before)[-1:]
            is_reciprocal = after.startswith((" each other", " the other"))
            target = subject if is_reciprocal else _OBJECT_PATTERN.findall(after)[:1]
            word_results.append(any(name == match[0] for _, name, _ in triples))
            triple_results.append((*subject, match[0], *target) in triples)
    has_relation = [bool(_RELATION_PATTERN.search(caption.lower())) for caption in captions]
    return {
        "relation_share": sum(has_relation) / len(captions),
        "true_relation_words": sum(word_results) / max(len(word_results), 1),
        "true_relations": sum(triple_results) / max(len(triple_results), 1),
    }
