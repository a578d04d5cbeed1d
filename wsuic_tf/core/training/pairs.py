"""Images with the captions to learn for them: real, generated or matched."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import tensorflow as tf

from wsuic_tf.core.data.input_pipeline import Stream
from wsuic_tf.core.distribution.rng import BatchRng
from wsuic_tf.core.io.arrays import Batch, batch_indices, collate_rows, split_batch, stack_padded
from wsuic_tf.core.io.examples import Row
from wsuic_tf.core.io.records import RecordTable
from wsuic_tf.core.jobs.job import Job
from wsuic_tf.core.metrics.cider import CiderD
from wsuic_tf.core.settings import Recipe
from wsuic_tf.core.text.vocabulary import END, PAD
from wsuic_tf.core.training.features import FeatureSource


def append_end_token(tokens: np.ndarray, max_length: int) -> np.ndarray:
    """Zero-padded words [..., L] as targets [..., T]: at most `max_length` tokens, with END.

    A truncated caption gets no END, which would teach the model to stop in mid-phrase.
    """
    lengths = (tokens != PAD).sum(-1, keepdims=True)
    targets = np.pad(tokens, [(0, 0)] * (tokens.ndim - 1) + [(0, 1)])
    np.put_along_axis(targets, lengths, np.where(lengths > 0, END, PAD), -1)
    return targets[..., : min(max_length, lengths.max(initial=0) + 1)].astype(np.int32)


def remove_end_token(tokens: np.ndarray) -> np.ndarray:
    return np.where(tokens == END, PAD, tokens)


def build_pair_row(captions: Sequence[np.ndarray], weights: np.ndarray | None = None) -> Row:
    """One image's row of a pairs table; an image without captions is left out of training."""
    if not len(captions):
        return {"tokens": np.zeros((0, 0), np.int32), "weights": np.zeros(0, np.float32)}
    weights = np.ones(len(captions)) if weights is None else weights
    return {
        "tokens": stack_padded(captions).astype(np.int32),
        "weights": weights.astype(np.float32),
    }


def _normalize_weights(weights: np.ndarray) -> np.ndarray:
    """float32 [B, R] whose rows sum to 1, or to 0 for an image without captions."""
    return (weights / np.maximum(weights.sum(-1, keepdims=True), 1e-9)).astype(np.float32)


def get_pairs_directory(job: Job, stage: str) -> Path:
    return job.get_stage_directory(stage) / "pairs"


@dataclasses.dataclass(frozen=True)
class Pairs:
    """`table` is aligned with a feature source; `indices` are its rows that have captions."""

    table: RecordTable
    indices: np.ndarray
    max_length: int

    @classmethod
    def open(cls, directory: Path, max_length: int) -> Pairs:
        table = RecordTable.open(directory)
        return cls(table, np.flatnonzero([len(row["tokens"]) for row in table]), max_length)

    def repeat_images(self, indices: np.ndarray, count: int) -> Pairs:
        """These pairs, with each of `indices` `count` times in every epoch."""
        repeated = np.intersect1d(indices, self.indices).repeat(count - 1)
        return dataclasses.replace(self, indices=np.concatenate([self.indices, repeated]))

    def read_references(self, indices: np.ndarray) -> Batch:
        """`references` [B, R, T] as targets, and `reference_weights` [B, R] that sum to 1."""
        batch = self.table.read_batch(indices)
        weights = batch["tokens"].any(-1) * batch["weights"]
        references = append_end_token(batch["tokens"], self.max_length)
        return {"references": references, "reference_weights": _normalize_weights(weights)}

    def create_cider(self) -> CiderD:
        """CIDEr-D on token ids, with these pairs' document frequencies and END as a word."""
        batches = map(self.read_references, batch_indices(self.indices, 256))
        return CiderD.from_references(image for batch in batches for image in batch["references"])

    def create_stream(
        self,
        features: FeatureSource,
        captions_per_image: int,
        read_extras: Callable[[np.ndarray], Batch] = lambda _: {},
    ) -> Stream:
        """Batches of features, references, sampled `targets` and whatever `read_extras` adds."""

        def read_batch(indices: np.ndarray) -> Batch:
            return (
                features.read_batch(indices) | self.read_references(indices) | read_extras(indices)
            )

        def add_targets(batch: Batch, rng: BatchRng) -> Batch:
            targets = sample_targets(
                batch["references"],
                batch["reference_weights"],
                captions_per_image,
                rng.sample_uniform(),
            )
            return batch | {"targets": targets}

        return Stream(
            self.indices,
            lambda indices: split_batch(read_batch(indices)),
            add_targets,
            {"targets": -1} | features.trimmed_axes,
        )


@dataclasses.dataclass(frozen=True)
class MixedPairs(Pairs):
    """These pairs together with `other`, which gets `other_share` of each image's weight."""

    other: Pairs
    other_share: float

    @classmethod
    def from_pairs(cls, first: Pairs, other: Pairs, other_share: float) -> MixedPairs:
        indices = np.union1d(first.indices, other.indices)
        return cls(first.table, indices, first.max_length, other, other_share)

    def read_references(self, indices: np.ndarray) -> Batch:
        first, other = super().read_references(indices), self.other.read_references(indices)
        batch = collate_rows([first, other])
        weights = batch["reference_weights"] * [[[1 - self.other_share]], [[self.other_share]]]
        weights = np.concatenate(weights, -1, dtype=np.float32, casting="same_kind")
        return {
            "references": np.concatenate(batch["references"], 1),
            "reference_weights": _normalize_weights(weights),
        }


def write_described_pairs(job: Job, stage: str, described: np.ndarray) -> None:
    """Writes the `pairs` of `stage`: the captions of the `described` training images."""
    annotations, selected = job.train_split.annotations, set(described.tolist())

    def produce_pairs(indices: range) -> Iterator[Row]:
        for index in indices:
            captions = annotations[index]["captions"] if index in selected else []
            yield build_pair_row([np.array(job.data.vocabulary.encode(text)) for text in captions])

    directory = get_pairs_directory(job, stage)
    job.distribution.build_table(directory, len(annotations), produce_pairs, "Writing pairs")


def load_pairs(job: Job, recipe: Recipe, stage: str) -> Pairs:
    return Pairs.open(get_pairs_directory(job, stage), recipe.decoding.max_caption_length)


def sample_targets(
    references: tf.Tensor, weights: tf.Tensor, count: int, uniform: tf.Tensor
) -> tf.Tensor:
    """`count` of each image's `references` [B, R, T] by `weights` [B, R]: [B x count, T].

    The draws are evenly spaced from `uniform` [B], so five draws among five equally weighted
    captions give each once.
    """
    quantiles = (uniform[:, None] * 0.998 + 0.001 + np.arange(count, dtype=np.float32)) / count
    selected = tf.searchsorted(tf.cumsum(weights, -1), quantiles)
    return tf.reshape(tf.gather(references, selected, batch_dims=1), [-1, references.shape[-1]])
