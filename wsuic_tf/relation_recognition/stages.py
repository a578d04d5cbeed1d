"""The `relations` stage: the graph network, the linear head, and their mixture."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from scipy import special

from wsuic_tf.core.data.input_pipeline import Stream
from wsuic_tf.core.distribution.rng import BatchRng
from wsuic_tf.core.io.arrays import Batch, batch_indices
from wsuic_tf.core.io.errors import UserError
from wsuic_tf.core.io.examples import Row
from wsuic_tf.core.io.records import RecordTable
from wsuic_tf.core.jobs.job import Job
from wsuic_tf.core.jobs.stage_metadata import write_stage_metadata
from wsuic_tf.core.training.calibration import compute_log_likelihood
from wsuic_tf.core.training.loop import train_task
from wsuic_tf.core.training.multilabel import (
    LabeledImages,
    Predictor,
    compute_multilabel_loss,
    list_prediction_splits,
    train_head,
    write_predictions,
)
from wsuic_tf.core.training.task import OptimizerSpec, Task, Terms, TrainingStep
from wsuic_tf.relation_recognition.graphs import build_graph, has_edges
from wsuic_tf.relation_recognition.inference import (
    EdgeScorer,
    get_head_stage,
    mix_probabilities,
    trace_edge_scorer,
)
from wsuic_tf.relation_recognition.network import RelationNetwork
from wsuic_tf.relation_recognition.semantic_roles import compute_subject_log_odds
from wsuic_tf.relation_recognition.settings import RelationsConfig

_PREDICTION_BATCH_SIZE = 128
_CANDIDATE_SHARES = np.linspace(0, 1, 11)


class _Component(NamedTuple):
    """One trained network of the mixture."""

    predictors: dict[str, Predictor]
    """By the name of the split."""
    attributes: dict[str, Any]
    """What the stage's metadata needs to rebuild it."""


def train_relations(job: Job, config: RelationsConfig) -> dict[str, Any]:
    """Trains the graph network, the linear head or both, and labels the training images."""
    labeled, directory = LabeledImages(job.data, "relations"), job.get_stage_directory("relations")
    share = 1.0 if config.network == "pooled" else config.pooled_share
    components: dict[str, _Component] = {}
    if share != 0:
        components["pooled"] = _train_pooled_head(job, labeled, config)
    if config.network != "pooled":
        components["graph"] = _train_graph_network(job, labeled, config)
    held_out = {name: each.predictors[labeled.split.name] for name, each in components.items()}
    if share is None:
        share = _select_pooled_share(labeled, held_out["graph"], held_out["pooled"])

    def predict(split: str, indices: np.ndarray) -> np.ndarray:
        outputs: dict[str, Any] = {
            name: component.predictors[split](indices) for name, component in components.items()
        }
        return mix_probabilities(outputs.get("graph", 0), outputs.get("pooled", 0), share)

    metrics = labeled.evaluate(functools.partial(predict, labeled.split.name), config.threshold)
    threshold, predict_train = metrics["threshold"], functools.partial(predict, "train")
    write_predictions(job, directory / "train", len(job.train_split), predict_train, threshold)
    attributes = {"names": labeled.class_names, "threshold": threshold, "pooled_share": share}
    for component in components.values():
        attributes |= component.attributes
    job.distribution.run_on_chief(lambda: write_stage_metadata(directory, config, **attributes))
    if len(components) > 1:
        metrics["pooled_share"] = share
        for name, predictor in held_out.items():
            own_metrics = labeled.evaluate(predictor, None)
            metrics |= {f"{name}_{key}": own_metrics[key] for key in ("mAP", "micro_ap")}
    return metrics


def _select_pooled_share(labeled: LabeledImages, graph: Predictor, pooled: Predictor) -> float:
    """The share that maximises the likelihood of the held-out labels."""
    indices = labeled.held_out_indices
    outputs, targets = (graph(indices), pooled(indices)), labeled.read_targets(indices)
    likelihoods = [
        compute_log_likelihood(mix_probabilities(*outputs, share), targets)
        for share in _CANDIDATE_SHARES
    ]
    return float(_CANDIDATE_SHARES[np.argmax(likelihoods)])


def _train_pooled_head(job: Job, labeled: LabeledImages, config: RelationsConfig) -> _Component:
    cache, splits = job.get_feature_cache(config.encoder), list_prediction_splits(job.data)
    tables = {split.name: cache.get_features(split).pooled for split in splits}
    features, stage = tables[labeled.split.name], get_head_stage(config)
    head = train_head(job, stage, features, labeled, config, config.head_lr, config.prior_std)
    predictors = {name: head.create_predictor(table) for name, table in tables.items()}
    return _Component(predictors, {"feature_dim": head.feature_dim})


def _train_graph_network(job: Job, labeled: LabeledImages, config: RelationsConfig) -> _Component:
    directory, data = job.get_stage_directory("instances"), job.data
    tables = {s.name: RecordTable.open(directory / s.name) for s in list_prediction_splits(data)}
    nodes = tables[labeled.split.name]
    if data.objects is None or data.relations is None or not len(nodes):
        raise UserError(
            "the graph network needs object labels and the instances stage; "
            "without them, use --set=relations.network=pooled"
        )
    log_odds = compute_subject_log_odds(data.sentences, data.objects, data.relations)
    score_edges = train_edge_scorer(job, nodes, labeled, len(log_odds), config)
    return _Component(
        {name: _create_predictor(score_edges, table) for name, table in tables.items()},
        {"crop_shape": nodes[0]["crops"].shape[1:], "subject_odds": log_odds.round(2).tolist()},
    )


def _create_predictor(score_edges: EdgeScorer, nodes: RecordTable) -> Predictor:
    def predict(indices: np.ndarray) -> np.ndarray:
        batches = batch_indices(indices, _PREDICTION_BATCH_SIZE)
        images = (edges for batch in batches for edges in score_edges([nodes[i] for i in batch]))
        return np.stack([edges.pool_probabilities() for edges in images])

    return predict


def _create_graph_stream(
    nodes: RecordTable, labeled: LabeledImages, scene_node: bool, bucketed: bool
) -> Stream:
    usable = [i for i in labeled.training_indices if has_edges(len(nodes[i]["labels"]), scene_node)]
    if not usable:
        raise UserError(
            "no image with relation labels has two instances; use --set=relations.scene_node=true"
        )

    def read_examples(indices: np.ndarray) -> Iterator[Row]:
        for index, targets in zip(indices, labeled.read_targets(indices), strict=True):
            yield {**nodes[index], "targets": targets}

    def build_batch(batch: Batch, rng: BatchRng) -> Batch:
        return build_graph(batch, scene_node, bucketed) | {"targets": batch["targets"]}

    return Stream(np.array(usable), read_examples, build_batch)


def train_edge_scorer(
    job: Job, nodes: RecordTable, labeled: LabeledImages, object_count: int, config: RelationsConfig
) -> EdgeScorer:
    """Trains the graph network. An image's logit for a relation is the maximum over its edges."""
    distribution = job.distribution
    stream = _create_graph_stream(nodes, labeled, config.scene_node, distribution.jit_compile)
    sizes = nodes[0]["crops"].shape[1:], object_count, len(labeled.class_names)

    @functools.cache  # Validation and the caller share one trace.
    def get_scorer(network: RelationNetwork) -> EdgeScorer:
        return trace_edge_scorer(network, config.scene_node, distribution.jit_compile)

    def create_task() -> Task:
        network = RelationNetwork(config, *sizes, distribution.precision)
        network.logits.bias.assign(special.logit(labeled.frequencies))

        def compute_losses(batch: Batch, step: TrainingStep) -> Terms:
            edge_logits, targets = network.compute_edge_logits(batch, step.rng), batch["targets"]
            # The segment id of padding is -1, which the op drops.
            logits = tf.math.unsorted_segment_max(
                edge_logits, batch["image_indices"], tf.shape(targets)[0]
            )
            return {"labels": compute_multilabel_loss(logits, targets)}

        return Task(
            models={"graph": network},
            streams={"graphs": stream},
            compute_losses=compute_losses,
            loss_weights={"labels": 1.0},
            optimizers=[OptimizerSpec(network.trainable_weights, config.lr)],
            validate=lambda: labeled.validate(_create_predictor(get_scorer(network), nodes)),
            uses_collectives=config.network == "gnn_br",
        )

    return get_scorer(train_task(job, "relations", create_task, config)[0].models["graph"])
