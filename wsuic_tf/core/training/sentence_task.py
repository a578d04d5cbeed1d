"""Cross-entropy on sentences, from their noisy embeddings, and on pairs, from their images."""

import dataclasses

import numpy as np

from wsuic_tf.core.data.input_pipeline import Stream
from wsuic_tf.core.distribution.rng import BatchRng
from wsuic_tf.core.io.arrays import Batch, split_batch
from wsuic_tf.core.retrieval.memory import CorpusMemory
from wsuic_tf.core.settings import SentenceTrainingConfig
from wsuic_tf.core.training.captioning import CaptionerStage
from wsuic_tf.core.training.cross_entropy import compute_cross_entropy
from wsuic_tf.core.training.pairs import Pairs
from wsuic_tf.core.training.task import OptimizerSpec, Task, Terms, TrainingStep


def create_sentence_stream(memory: CorpusMemory, noise: float) -> Stream:
    """`sentence_vectors` [B, D], with noise of about that length, and `sentence_targets` [B, T]."""

    def read_batch(indices: np.ndarray) -> Batch:
        vectors = memory.center_sentences(memory.embeddings[indices])
        return {"sentence_vectors": vectors, "sentence_targets": memory.tokens[indices]}

    def add_noise(batch: Batch, rng: BatchRng) -> Batch:
        width = memory.embeddings.shape[1]
        offsets = (rng.sample_uniform(width) - 0.5) * (noise * (12 / width) ** 0.5)
        return batch | {"sentence_vectors": batch["sentence_vectors"] + offsets}

    return Stream(
        np.arange(len(memory)).repeat(memory.counts),
        lambda indices: split_batch(read_batch(indices)),
        add_noise,
        {"sentence_targets": -1},
    )


def create_sentence_task(
    stage: CaptionerStage,
    memory: CorpusMemory | None,
    pairs: Pairs | None,
    config: SentenceTrainingConfig,
) -> Task:
    """Trains on the sentences of `memory` and on `pairs`, of which one may be missing."""
    model, streams, weights = stage.model, {}, {}
    captioner = model.captioner
    if memory and len(memory):
        streams["sentences"] = create_sentence_stream(memory, config.noise)
        weights["sentence"] = 1.0 * config.batch_size
    if pairs:
        # Retrieval runs once for each image, as the examples are written.
        def read_inputs(indices: np.ndarray) -> Batch:
            inputs = model.prepare_features(stage.features.read_batch(indices))
            return {name: np.asarray(values) for name, values in inputs.items()}

        features = dataclasses.replace(stage.features, read_batch=read_inputs)
        stream = pairs.create_stream(features, config.captions_per_image)
        streams["pairs"] = dataclasses.replace(stream, batch_size=config.image_batch_size)
        weights["caption"] = 1.0 * config.image_batch_size * config.captions_per_image

    def compute_losses(batch: Batch, step: TrainingStep) -> Terms:
        inputs = {}
        if "sentence" in weights:
            vectors = batch["sentence_vectors"]
            inputs["sentence"] = model.wrap_vectors(vectors), batch["sentence_targets"]
        if "caption" in weights:
            inputs["caption"] = batch, batch["targets"]
        return {
            name: compute_cross_entropy(
                captioner, captioner.encode(features, step.rng), targets, config, step
            )[0]
            for name, (features, targets) in inputs.items()
        }

    return Task(
        models={"captioner": captioner},
        streams=streams,
        compute_losses=compute_losses,
        loss_weights={name: weight / sum(weights.values()) for name, weight in weights.items()},
        optimizers=[OptimizerSpec(captioner.trainable_weights, config.lr)],
        validate=stage.validate,
    )
