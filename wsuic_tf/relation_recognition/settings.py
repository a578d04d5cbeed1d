"""Relation recognition's settings. The defaults suit thousands of images on a CPU."""

from typing import Literal

from pydantic import PositiveFloat, PositiveInt

from wsuic_tf.core.settings import EncoderConfig, KeepProbability, TrainingConfig, UnitInterval


class RelationsConfig(TrainingConfig):
    """Relation recognition."""

    network: Literal["gnn_br", "gnn", "pooled"] = "gnn_br"
    """`gnn_br` is the paper's graph network; `gnn` has no BatchNorm, residuals or GELU; `pooled` is
    a linear head that needs no instances."""
    batch_size: PositiveInt = 128
    max_steps: PositiveInt = 400
    save_checkpoint_steps: PositiveInt = 50
    threshold: UnitInterval | None = None
    """The probability above which a relation is recognised; by default it is calibrated."""
    lr: PositiveFloat = 0.003
    """The graph network's learning rate."""
    graph_width: PositiveInt = 64
    """The graph network's width."""
    graph_keep_prob: KeepProbability = 0.8
    """The keep probability of dropout in the graph network."""
    appearance_keep_prob: KeepProbability = 1.0
    """The keep probability of dropout on the nodes' stored appearance."""
    scene_node: bool = True
    """Whether the whole image is a node too, so that a single instance has an edge."""
    pooled_share: UnitInterval | None = None
    """The linear head's share in the probabilities; by default held-out labels choose it."""
    encoder: EncoderConfig = EncoderConfig(name="timm/resnet50.a1_in1k")
    """What the linear head reads. The classifier's encoder is in the cache already."""
    head_lr: PositiveFloat = 0.04
    """The linear head's learning rate."""
    prior_std: PositiveFloat = 3.0
    """The standard deviation of the linear head's Gaussian prior; smaller regularises more."""
