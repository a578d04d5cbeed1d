"""Scores masks and relations on synthetic scenes and COCO images, and times the random walk."""

import collections
import contextlib
import functools
import io
import time
import tracemalloc
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from scipy import ndimage

import wsuic_tf
from benchmarks.common import create_parser, print_table
from wsuic_tf.core.jobs.stage_metadata import read_stage_metadata
from wsuic_tf.core.settings.recipes import load_recipe
from wsuic_tf.core.training.calibration import (
    compute_average_precision,
    compute_mean_average_precision,
)
from wsuic_tf.demo.runner import run_demo
from wsuic_tf.demo.synthetic_dataset import RELATIONS, draw_scene
from wsuic_tf.object_recognition.instances import STRIDE, extract_instances, propagate_instances
from wsuic_tf.object_recognition.settings import InstancesConfig
from wsuic_tf.recognition.recogniser import Recogniser
from wsuic_tf.recognition.results import Recognition
from wsuic_tf.settings import WsuicRecipe

_SCENE_COUNT = 200
_CAM_BACKGROUNDS = (0.25, 0.35, 0.45, 0.55)
"""CAMs alone are scored at each, since the job's own threshold is tuned for IRNet."""


class Mask(NamedTuple):
    class_name: str
    run_lengths: dict[str, Any]
    score: float = 1.0


type Comparison = tuple[list[Mask], list[Mask]]
"""One image's predicted masks, by descending score, and its true masks."""


def select_class(masks: list[Mask], class_name: str) -> list[Mask]:
    return [mask for mask in masks if mask.class_name == class_name]


def encode_mask(mask: np.ndarray, size: tuple[int, int]) -> dict[str, Any]:
    resized = Image.fromarray(mask).resize(size[::-1])
    return coco_mask.encode(np.asfortranarray(resized, np.uint8))


def compute_iou(first: Mask, second: Mask) -> float:
    return coco_mask.iou([first.run_lengths], [second.run_lengths], [False]).item()


def compute_ap50(images: list[Comparison]) -> float:
    """The mean over the true classes of average precision at a mask IoU of 0.5."""
    class_precisions = []
    for class_name in {mask.class_name for _, expected in images for mask in expected}:
        scores, matches, true_count = [], [], 0
        for predicted, expected in images:
            unmatched = select_class(expected, class_name)
            true_count += len(unmatched)
            for mask in select_class(predicted, class_name):
                ious = [compute_iou(mask, other) for other in unmatched]
                scores.append(mask.score)
                matches.append(max(ious, default=0) > 0.5)
                if matches[-1]:
                    unmatched.pop(int(np.argmax(ious)))
        precision = compute_average_precision(np.array(scores), np.array(matches))
        class_precisions.append(precision * sum(matches) / true_count)
    return float(np.mean(class_precisions))


def extract_masks(recognition: Recognition, config: InstancesConfig) -> dict[str, list[Mask]]:
    """Each method's masks at the image's size, by descending score."""
    names, probabilities = list(recognition.objects), np.array([*recognition.objects.values()])
    height, width = recognition.cams.shape[1:]
    inputs = recognition.cams, np.arange(len(names)), (STRIDE * height, STRIDE * width)
    results = {"IRNet": recognition.instances}
    for background in sorted({*_CAM_BACKGROUNDS, config.background}):
        cam_config = config.model_copy(update={"background": background})
        instances = extract_instances(*inputs, cam_config, probabilities)
        results[f"CAMs above {background}"] = [(names[each.label], each) for each in instances]
    size = recognition.size
    return {
        method: [Mask(name, encode_mask(each.mask, size), each.score) for name, each in instances]
        for method, instances in results.items()
    }


def evaluate_synthetic_scenes(job_dir: Path) -> Iterator[dict[str, object]]:
    if not (job_dir / "model").exists():
        run_demo(functools.partial(wsuic_tf.train, config="wsuic_demo"), job_dir)
    recogniser = Recogniser(job_dir)
    config, _ = read_stage_metadata(job_dir / "instances", InstancesConfig)
    images: dict[str, list[Comparison]] = collections.defaultdict(list)
    touching: dict[str, list[Comparison]] = collections.defaultdict(list)
    relation_scores, relation_targets = [], []
    for scene in (draw_scene([99, index]) for index in range(_SCENE_COUNT)):
        recognition = recogniser.recognise(scene.image)
        true_masks = (encode_mask(mask, recognition.size) for mask in scene.masks)
        expected = list(map(Mask, scene.objects, true_masks, strict=True))
        repeated = [mask for mask in expected if scene.objects.count(mask.class_name) > 1]
        for method, predicted in extract_masks(recognition, config).items():
            images[method].append((predicted, expected))
            if repeated:
                touching[method].append((select_class(predicted, repeated[0].class_name), repeated))
        scores = {relation.name: relation.score for relation in recognition.relations}
        relation_scores.append([scores.get(name, 0.0) for name in RELATIONS])
        true_names = {name for _, name, _ in scene.relations}
        relation_targets.append([name in true_names for name in RELATIONS])
    for method in images:
        yield {
            "Drawn scenes": method,
            "AP50": compute_ap50(images[method]),
            "AP50, touching objects of one class": compute_ap50(touching[method]),
        }
    mean_ap = compute_mean_average_precision(np.array(relation_scores), np.array(relation_targets))
    print(f"\nRelation mAP: {mean_ap:.3f}")


def train_on_coco(source: Path, work_dir: Path, recipe: str) -> Path:
    """Trains object recognition on the labels in `source`, and returns the job directory."""
    data_dir, job_dir = work_dir / "data" / "coco_masks", work_dir / "jobs" / f"coco_masks-{recipe}"
    if not (data_dir / "manifest.json").exists():
        files = {"sentences": source / "sentences.txt", "objects": source / "objects.csv"}
        wsuic_tf.prepare(data_dir, source / "train", **files)
    stages, cache_dir = ["classifier", "irnet", "instances"], work_dir / "cache"
    wsuic_tf.train(data_dir, job_dir, recipe, stages=stages, cache_dir=cache_dir, overwrite=True)
    return job_dir


def compare_coco_masks(job_dir: Path, directory: Path) -> dict[str, list[Comparison]]:
    """Each method's comparisons, by ascending image id. A crowd counts as one true instance."""
    config, _ = read_stage_metadata(job_dir / "instances", InstancesConfig)
    with contextlib.redirect_stdout(io.StringIO()):
        coco = COCO(directory / "instances.json")
    image_ids = sorted(coco.imgs)
    paths = (directory / "images" / coco.imgs[image_id]["file_name"] for image_id in image_ids)
    images: dict[str, list[Comparison]] = collections.defaultdict(list)
    for image_id, recognition in zip(image_ids, Recogniser(job_dir).outcomes(paths), strict=True):
        assert isinstance(recognition, Recognition), recognition
        expected = [
            Mask(coco.cats[annotation["category_id"]]["name"], coco.annToRLE(annotation))
            for annotation in coco.imgToAnns[image_id]
        ]
        for method, predicted in extract_masks(recognition, config).items():
            images[method].append((predicted, expected))
    return images


def measure_random_walk() -> Iterator[dict[str, object]]:
    """On smooth random maps for a 640x480 image with five classes, which reach `max_seeds`."""
    noise = np.random.default_rng(0).normal(size=(8, 120, 160)).astype(np.float32)
    fields = ndimage.gaussian_filter(noise, 6, axes=(1, 2))
    fields /= np.abs(fields).max()
    inputs = fields[:5].clip(0), np.arange(5), fields[5] ** 2, 20 * fields[6:].transpose(1, 2, 0)
    for name in ("wsuic", "wsuic_paper"):
        config = load_recipe(WsuicRecipe, name).instances
        start = time.process_time()
        propagate_instances(*inputs, (480, 640), config)
        seconds = time.process_time() - start
        tracemalloc.start()
        propagate_instances(*inputs, (480, 640), config)
        peak_megabytes = tracemalloc.get_traced_memory()[1] // 2**20
        tracemalloc.stop()
        yield {"Walk at 640x480": name, "CPU seconds": seconds, "Peak MB": peak_megabytes}


if __name__ == "__main__":
    options = create_parser(__doc__)
    options.add_argument("parts", nargs="+", choices=["scenes", "coco", "walk"])
    arguments = options.parse_args()
    if "scenes" in arguments.parts:
        print_table(evaluate_synthetic_scenes(arguments.work_dir / "demo"))
    if "coco" in arguments.parts:
        for recipe in ("wsuic", "wsuic_dino"):
            job = train_on_coco(arguments.shared_data / "coco5k", arguments.work_dir, recipe)
            images = compare_coco_masks(job, arguments.shared_data / "coco200")
            print_table({recipe: name, "AP50": compute_ap50(each)} for name, each in images.items())
    if "walk" in arguments.parts:
        print_table(measure_random_walk())
