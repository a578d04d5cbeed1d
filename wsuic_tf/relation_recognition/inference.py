"""Relation recognition's inference: edge probabilities, and the relations of a new image."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from wsuic_tf.core.distribution.context import DistributionContext
from wsuic_tf.core.io.arrays import Batch, collate_rows
from wsuic_tf.core.io.examples import Row
from wsuic_tf.core.io.weights import load_weights
from wsuic_tf.core.jobs.stage_metadata import read_stage_metadata
from wsuic_tf.core.training.multilabel import MultiLabelHead
from wsuic_tf.relation_recognition.graphs import build_graph, has_edges
from wsuic_tf.relation_recognition.network import RelationNetwork
from wsuic_tf.relation_recognition.semantic_roles import order_subject_first
from wsuic_tf.relation_recognition.settings import RelationsConfig


class Relation(NamedTuple):
    name: str
    score: float
    subject: int | None
    """The index of an instance; None stands for the whole image."""
    object: int | None


class EdgeScores(NamedTuple):
    """The edges of one image."""

    endpoints: np.ndarray
    """Node indices [E, 2]."""
    probabilities: np.ndarray
    """[E, K]."""

    def pool_probabilities(self) -> np.ndarray:
        """The image's probabilities [K]: the maximum over its edges, or 0 if it has none."""
        return self.probabilities.max(axis=0, initial=0)


type EdgeScorer = Callable[[Sequence[Row]], list[EdgeScores]]
"""Takes rows of the `instances` stage."""


def trace_edge_scorer(network: RelationNetwork, scene_node: bool, jit_compile: bool) -> EdgeScorer:
    """Traces `network` once, for any number of images and nodes."""
    signature = {
        "labels": tf.TensorSpec([None, None], tf.int32),
        "scores": tf.TensorSpec([None, None], tf.float32),
        "crops": tf.TensorSpec([None, None, *network.get_config()["crop_shape"]], tf.float16),
        "boxes": tf.TensorSpec([None, None, 4], tf.float32),
    }

    @tf.function(jit_compile=jit_compile, autograph=False)
    def compute_probabilities(graph: Batch) -> tf.Tensor:
        return tf.sigmoid(network(graph))

    @tf.function(input_signature=[signature], autograph=False)
    def run_network(nodes: Batch) -> tuple[tf.Tensor, ...]:
        with tf.device("CPU"):
            graph = build_graph(nodes, scene_node, bucketed=jit_compile)
        return graph["image_indices"], graph["endpoints"], compute_probabilities(graph)

    def score_edges(images: Sequence[Row]) -> list[EdgeScores]:
        if not any(has_edges(len(image["labels"]), scene_node) for image in images):
            empty = EdgeScores(np.zeros((0, 2), int), np.zeros((0, network.relation_count)))
            return [empty] * len(images)
        image_indices, *columns = (x.numpy() for x in run_network(collate_rows(images)))
        masks = (image_indices == index for index in range(len(images)))
        return [EdgeScores(*(column[mask] for column in columns)) for mask in masks]

    return score_edges


def get_head_stage(config: RelationsConfig) -> str:
    """The linear head's stage directory, which is a subdirectory if there is a graph network."""
    return "relations" if config.network == "pooled" else "relations/pooled"


def mix_probabilities(graph: np.ndarray, pooled: np.ndarray, pooled_share: float) -> np.ndarray:
    return (1 - pooled_share) * graph + pooled_share * pooled


class RelationPredictor:
    """The networks of a finished `relations` stage. `head` is None if the stage has none."""

    def __init__(self, job_dir: Path, distribution: DistributionContext) -> None:
        directory = job_dir / "relations"
        self.config, attributes = read_stage_metadata(directory, RelationsConfig)
        self._names: list[str] = attributes["names"]
        self._threshold, self._pooled_share = attributes["threshold"], attributes["pooled_share"]
        self.head = self._score_edges = None
        if self._pooled_share > 0:
            head_dir = job_dir / get_head_stage(self.config)
            self.head = MultiLabelHead.load(head_dir, attributes["feature_dim"], len(self._names))
        if self.config.network != "pooled":
            self._log_odds = np.array(attributes["subject_odds"])
            sizes = attributes["crop_shape"], len(self._log_odds), len(self._names)
            network = RelationNetwork(self.config, *sizes, distribution.precision)
            load_weights(network, directory / "graph.safetensors")
            self._score_edges = trace_edge_scorer(
                network, self.config.scene_node, distribution.jit_compile
            )

    def predict_relations(self, nodes: Row | None, pooled: np.ndarray | None) -> list[Relation]:
        """An image's recognised relations by descending score, each on its most probable edge.

        The graph network needs the image's `nodes`, and the head its `pooled` features [D].
        """
        edges = EdgeScores(np.zeros((0, 2), int), np.zeros((0, len(self._names))))
        head_scores = np.zeros(len(self._names))
        if self._score_edges is not None and nodes is not None:
            (edges,) = self._score_edges([nodes])
        if self.head is not None and pooled is not None:
            (head_scores,) = self.head.compute_probabilities(pooled[None])
        scores = mix_probabilities(edges.pool_probabilities(), head_scores, self._pooled_share)
        relations = []
        for index in np.argsort(-scores)[: np.sum(scores > self._threshold)]:
            endpoints = (0, 0)
            if nodes is not None and len(edges.endpoints):
                pair = edges.endpoints[edges.probabilities[:, index].argmax()]
                log_odds = self._log_odds[:, index]
                endpoints = order_subject_first(pair, nodes["labels"], nodes["boxes"], log_odds)
            subject, target = (node - 1 if node else None for node in endpoints)
            relations.append(Relation(self._names[index], float(scores[index]), subject, target))
        return relations
