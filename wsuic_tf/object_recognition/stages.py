"""The three stages of object recognition: `classifier`, `irnet` and `instances`."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from wsuic_tf.core.data.dataset import Split
from wsuic_tf.core.encoders.convolution import compute_spatial_mean
from wsuic_tf.core.io.console import log
from wsuic_tf.core.io.examples import Row
from wsuic_tf.core.io.records import RecordTable
from wsuic_tf.core.io.weights import load_weights, save_weights
from wsuic_tf.core.jobs.job import Job
from wsuic_tf.core.jobs.stage_metadata import read_stage_metadata, write_stage_metadata
from wsuic_tf.core.training.loop import train_task
from wsuic_tf.core.training.multilabel import (
    LabeledImages,
    MultiLabelHead,
    Predictor,
    list_prediction_splits,
    train_head,
    write_predictions,
)
from wsuic_tf.core.training.task import Task
from wsuic_tf.object_recognition.appearance import (
    AppearanceProjection,
    build_grid_nodes,
    sample_cells,
)
from wsuic_tf.object_recognition.classifier import (
    CamClassifier,
    create_fine_tuning_task,
    trace_embedder,
)
from wsuic_tf.object_recognition.images import ImageRunner, Sample
from wsuic_tf.object_recognition.instance_finder import (
    PROJECTION_FILE,
    InstanceFinder,
    get_frozen_backbone,
)
from wsuic_tf.object_recognition.instances import extract_instances
from wsuic_tf.object_recognition.irnet_training import create_irnet_stream, create_irnet_task
from wsuic_tf.object_recognition.pixel_labels import compute_pixel_labels
from wsuic_tf.object_recognition.settings import ClassifierConfig, InstancesConfig, IrnetConfig

type _TrainedHead = tuple[MultiLabelHead, dict[str, Predictor]]
"""The head, and a predictor for each split by name."""
type _NodeProducer = Callable[[Split, range], Iterator[Row]]

_PROJECTION_IMAGE_COUNT = 48
_GRID_MASK_SHAPE = (64, 64)


def train_classifier(job: Job, config: ClassifierConfig) -> dict[str, Any]:
    """Trains the object classifier, and writes its predictions for the images of both splits."""
    labeled, directory = LabeledImages(job.data, "objects"), job.get_stage_directory("classifier")
    train = _fine_tune_classifier if config.trainable_stages else _train_linear_classifier
    head, predictors = train(job, labeled, config)
    metrics = labeled.evaluate(predictors[labeled.split.name], config.threshold)
    threshold = metrics["threshold"]
    for split in list_prediction_splits(job.data):
        predict = predictors[split.name]
        write_predictions(job, directory / split.name, len(split), predict, threshold)
    attributes = {"names": labeled.class_names, "threshold": threshold}
    job.distribution.run_on_chief(
        lambda: write_stage_metadata(directory, config, **attributes, feature_dim=head.feature_dim)
    )
    return metrics


def _train_linear_classifier(
    job: Job, labeled: LabeledImages, config: ClassifierConfig
) -> _TrainedHead:
    cache, splits = job.get_feature_cache(config.encoder), list_prediction_splits(job.data)
    tables = {split.name: getattr(cache.get_features(split), config.head_input) for split in splits}
    features = tables[labeled.split.name]
    head = train_head(job, "classifier", features, labeled, config, config.lr, config.prior_std)
    return head, {name: head.create_predictor(table) for name, table in tables.items()}


def _fine_tune_classifier(
    job: Job, labeled: LabeledImages, config: ClassifierConfig
) -> _TrainedHead:
    runner = ImageRunner(config, job.distribution)
    with job.distribution.strategy.scope():
        class_count = len(labeled.class_names)
        classifier = CamClassifier.create(config, class_count, job.distribution.precision)
    embed_images = trace_embedder(classifier, runner)

    def create_task() -> Task:
        return create_fine_tuning_task(classifier, labeled, runner, embed_images, config)

    def predict(split: Split, indices: np.ndarray) -> np.ndarray:
        return classifier.head.compute_probabilities(embed_images(split.images, indices))

    train_task(job, "classifier", create_task, config)
    splits = list_prediction_splits(job.data)
    return classifier.head, {split.name: functools.partial(predict, split) for split in splits}


def _load_classifier(job: Job, config: ClassifierConfig) -> CamClassifier:
    directory = job.get_stage_directory("classifier")
    class_count = len(read_stage_metadata(directory, ClassifierConfig)[1]["names"])
    return CamClassifier.create(config, class_count, job.distribution.precision, directory)


def train_irnet(
    job: Job, classifier_config: ClassifierConfig, config: IrnetConfig
) -> dict[str, Any]:
    """Derives pixel labels from the CAMs of labelled images, and trains IRNet on them."""
    labeled, directory = LabeledImages(job.data, "objects"), job.get_stage_directory("irnet")
    runner = ImageRunner(classifier_config, job.distribution)
    with job.distribution.strategy.scope():  # A compiled step needs its weights on its own device.
        classifier = _load_classifier(job, classifier_config)
        backbone = get_frozen_backbone(classifier, classifier_config)
    indices = labeled.sample_indices(config.max_images)

    def read_sample(index: int) -> Sample:
        pixels = runner.read_pixels(labeled.split.images[index]["image"])
        return Sample(pixels, np.flatnonzero(labeled.read_targets(np.array([index]))))

    compute_cams = runner.trace_network(lambda *inputs: {"cams": classifier.compute_cams(*inputs)})

    def produce_rows(positions: range) -> Iterator[Row]:
        for (pixels, class_ids, _), outputs in compute_cams(map(read_sample, indices[positions])):
            cams = outputs["cams"][: len(class_ids)]
            yield {"labels": compute_pixel_labels(cams, pixels, config)}

    pixel_labels = job.distribution.build_table(
        directory / "pixel_labels", len(indices), produce_rows, "Labelling pixels"
    )

    def read_example(position: int) -> Row:
        return {"image": labeled.split.images[indices[position]]["image"], **pixel_labels[position]}

    stream = create_irnet_stream(len(indices), read_example, runner.decode_pixels, config)
    task, _ = train_task(job, "irnet", lambda: create_irnet_task(backbone, stream, config), config)
    head = task.models["irnet"].displacement
    compute_means = runner.trace_network(
        lambda pixels, _: {"mean": compute_spatial_mean(head(backbone(pixels)))}
    )
    samples = (Sample(read_sample(i).pixels) for i in indices[: config.drift_images])
    mean = np.mean([outputs["mean"] for _, outputs in compute_means(samples)], axis=0).tolist()
    job.distribution.run_on_chief(lambda: write_stage_metadata(directory, config, drift=mean))
    return {"images": len(indices)}


def store_instance_settings(job: Job, config: InstancesConfig) -> dict[str, Any]:
    """The `instances` stage of a job without a graph network: only new images are segmented."""
    directory = job.get_stage_directory("instances")
    job.distribution.run_on_chief(lambda: write_stage_metadata(directory, config, nodes=None))
    return {}


def find_instances(
    job: Job, classifier_config: ClassifierConfig, config: InstancesConfig
) -> dict[str, Any]:
    """Writes the nodes of each image's graph.

    Labelled images also get their predicted classes, so that GNN-BR is trained on the same
    distribution of graphs as it is applied to.
    """
    directory = job.get_stage_directory("instances")
    # A fine-tuned head does not apply to the cached features.
    uses_grid = config.cached_nodes and not classifier_config.trainable_stages
    create_producer = _create_grid_producer if uses_grid else _create_pixel_producer
    produce_rows = create_producer(job, classifier_config, config)
    for split in list_prediction_splits(job.data):
        rows = functools.partial(produce_rows, split)
        job.distribution.build_table(directory / split.name, len(split), rows, "Finding instances")
    nodes = "grid" if uses_grid else "crops"
    job.distribution.run_on_chief(lambda: write_stage_metadata(directory, config, nodes=nodes))
    counts = np.array([len(row["labels"]) - 1 for row in RecordTable.open(directory / "train")])
    if not counts.any():
        log.warning("no instance was found; lower classifier.threshold or instances.min_area")
    return {
        "instances_per_image": counts.mean().item(),
        "images_without": (counts == 0).mean().item(),
    }


def _read_predictions(
    job: Job, split: Split, indices: range
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Each image's recognised class ids [P], and its probabilities [C]."""
    predictions = RecordTable.open(job.get_stage_directory("classifier") / split.name)
    for row in (predictions[index] for index in indices):
        yield np.flatnonzero(row["recognised"]), row["probability"]


def _create_pixel_producer(
    job: Job, classifier_config: ClassifierConfig, config: InstancesConfig
) -> _NodeProducer:
    runner = ImageRunner(classifier_config, job.distribution)
    classifier = _load_classifier(job, classifier_config)
    projection = _fit_projection(job, classifier, runner, config.node_channels)
    finder = InstanceFinder(
        job.directory, classifier, classifier_config, config, runner, projection
    )

    def produce_rows(split: Split, indices: range) -> Iterator[Row]:
        samples = (
            Sample(runner.read_pixels(split.images[index]["image"]), *prediction)
            for index, prediction in zip(
                indices, _read_predictions(job, split, indices), strict=True
            )
        )
        for segmentation in finder.segment_images(samples):
            assert segmentation.nodes is not None
            yield segmentation.nodes

    return produce_rows


def _create_grid_producer(
    job: Job, classifier_config: ClassifierConfig, config: InstancesConfig
) -> _NodeProducer:
    """Segments the CAMs of the cached grid, so no network runs."""
    directory = job.get_stage_directory("classifier")
    _, attributes = read_stage_metadata(directory, ClassifierConfig)
    head = MultiLabelHead.load(directory, attributes["feature_dim"], len(attributes["names"]))
    class_weights, mean = head.logits.kernel.numpy().T, head.normalization.mean.numpy()
    cache = job.get_feature_cache(classifier_config.encoder)
    grids = {s.name: cache.get_features(s).grid for s in list_prediction_splits(job.data)}

    def produce_rows(split: Split, indices: range) -> Iterator[Row]:
        predictions = _read_predictions(job, split, indices)
        for index, (class_ids, probabilities) in zip(indices, predictions, strict=True):
            grid = grids[split.name][index]["grid"].astype(np.float32)
            scores = np.maximum(class_weights[class_ids] @ (grid - mean).T, 0)
            scores /= scores.max(axis=1, keepdims=True) + 1e-5
            cams = scores.reshape(len(class_ids), *[math.isqrt(len(grid))] * 2)
            instances = extract_instances(cams, class_ids, _GRID_MASK_SHAPE, config, probabilities)
            yield build_grid_nodes(instances, grid)

    return produce_rows


def _fit_projection(
    job: Job, classifier: CamClassifier, runner: ImageRunner, width: int
) -> AppearanceProjection:
    projection = AppearanceProjection(classifier.backbone.widths[1:], width)
    path = job.get_stage_directory("instances") / PROJECTION_FILE
    sample_features = runner.trace_network(
        lambda pixels, _: {
            f"c{level}": sample_cells(maps)
            for level, maps in enumerate(classifier.backbone(pixels)[1:], 2)
        }
    )

    def fit_and_save() -> None:
        if path.exists():  # A resumed stage must match its finished shards.
            return
        labeled = LabeledImages(job.data, "objects")
        rows = (labeled.split.images[i] for i in labeled.sample_indices(_PROJECTION_IMAGE_COUNT))
        samples = (Sample(runner.read_pixels(row["image"])) for row in rows)
        cells = [outputs for _, outputs in sample_features(samples)]
        projection.adapt([np.concatenate([c[name] for c in cells]) for name in sorted(cells[0])])
        save_weights(projection, path)

    job.distribution.run_on_chief(fit_and_save)
    load_weights(projection, path)
    return projection
