"""The stages that learn from sentences alone: `obj2sen`, `sentence_ae` and `sentence_gan`."""

import dataclasses
from typing import Any

import keras
import tensorflow as tf

from wsuic_tf.core.captioners.base import EncoderOutput
from wsuic_tf.core.captioners.lstm import LstmCaptioner
from wsuic_tf.core.data.input_pipeline import Stream
from wsuic_tf.core.distribution.rng import StatelessRng
from wsuic_tf.core.io.arrays import Batch
from wsuic_tf.core.io.weights import load_weights
from wsuic_tf.core.jobs.job import Job
from wsuic_tf.core.settings import Recipe
from wsuic_tf.core.text.concepts import Concepts
from wsuic_tf.core.training.cross_entropy import compute_caption_loss
from wsuic_tf.core.training.loop import train_task
from wsuic_tf.core.training.self_critical import sample_rollouts
from wsuic_tf.core.training.task import OptimizerSpec, Task, Terms, TrainingStep
from wsuic_tf.unpaired_captioning.adversarial_losses import (
    DISCRIMINATOR_LOSS_WEIGHTS,
    compute_generator_terms,
    run_discriminator,
)
from wsuic_tf.unpaired_captioning.sequence_encoder import SequenceEncoder
from wsuic_tf.unpaired_captioning.settings import AdversarialConfig, Obj2senConfig, TextConfig
from wsuic_tf.unpaired_captioning.text_streams import create_denoising_stream, create_keyword_stream


@dataclasses.dataclass(frozen=True)
class Autoencoder:
    """A sequence encoder, and a decoder that has the captioner's shape."""

    encoder: SequenceEncoder
    decoder: LstmCaptioner

    @classmethod
    def create(
        cls, job: Job, recipe: Recipe, objects: Concepts | None = None, stage: str = ""
    ) -> Autoencoder:
        """Encodes the classes of `objects`, or else words; with `stage`, from its weights."""
        config, precision = recipe.captioner, job.distribution.precision
        word_count = len(job.data.vocabulary)
        decoder = LstmCaptioner(config, word_count, 1, precision)
        input_size = word_count if objects is None else len(objects) + 1
        autoencoder = cls(SequenceEncoder(config, input_size, precision), decoder)
        for name, model in autoencoder.models.items() if stage else ():
            load_weights(model, job.get_stage_directory(stage) / f"{name}.safetensors")
        return autoencoder

    @property
    def models(self) -> dict[str, keras.Model]:
        return {"sequence_encoder": self.encoder, "decoder": self.decoder}

    def encode(self, input_tokens: tf.Tensor, rng: StatelessRng) -> EncoderOutput:
        return self.decoder.encode_latent(self.encoder.encode(input_tokens, rng).latent)

    def create_task(self, stream: Stream, config: TextConfig) -> Task:
        """Reconstructs each batch's `sentences` from its `input_tokens`."""

        def compute_losses(batch: Batch, step: TrainingStep) -> Terms:
            encoded = self.encode(batch["input_tokens"], step.rng)
            loss = compute_caption_loss(self.decoder, encoded, batch["sentences"], step.rng)
            return {"caption": loss}

        variables = [*self.encoder.trainable_weights, *self.decoder.trainable_weights]
        optimizers = [OptimizerSpec(variables, config.lr)]
        return Task(self.models, {"corpus": stream}, compute_losses, {"caption": 1.0}, optimizers)


def train_obj2sen(
    job: Job, recipe: Recipe, objects: Concepts, config: Obj2senConfig
) -> dict[str, Any]:
    """Learns to generate a sentence from the objects that it mentions, given in random order."""
    stream = create_keyword_stream(
        job.data.sentences, recipe.decoding.max_caption_length, objects, config.keyword_keep_prob
    )

    def create_task() -> Task:
        return Autoencoder.create(job, recipe, objects).create_task(stream, config)

    return train_task(job, "obj2sen", create_task, config)[1]


def train_sentence_ae(job: Job, recipe: Recipe, config: TextConfig) -> dict[str, Any]:
    """Pretrains the discriminator's LSTM as the encoder of a denoising autoencoder."""
    stream = create_denoising_stream(job.data.sentences, recipe.decoding.max_caption_length)

    def create_task() -> Task:
        return Autoencoder.create(job, recipe).create_task(stream, config)

    return train_task(job, "sentence_ae", create_task, config)[1]


def train_sentence_gan(job: Job, recipe: Recipe, config: AdversarialConfig) -> dict[str, Any]:
    """Pretrains the discriminator against sentences generated from random latents."""
    max_length = recipe.decoding.max_caption_length

    def create_task() -> Task:
        autoencoder = Autoencoder.create(job, recipe, stage="sentence_ae")
        generator, discriminator = autoencoder.decoder, autoencoder.encoder

        def compute_losses(batch: Batch, step: TrainingStep) -> Terms:
            sentences, rng = batch["sentences"], step.rng
            latent = rng.sample_normal(sentences.shape[0], recipe.captioner.emb_dim)
            encoded = generator.encode_latent(latent)
            rollouts = sample_rollouts(generator, encoded, config, max_length, rng)
            output = run_discriminator(discriminator, rollouts, sentences, config.samples, rng)
            return output.terms | compute_generator_terms(
                generator, encoded, rollouts, output.rewards, 0.0, config
            )

        return Task(
            models=autoencoder.models,
            streams={"corpus": create_denoising_stream(job.data.sentences, max_length)},
            compute_losses=compute_losses,
            loss_weights={"policy": 1.0} | DISCRIMINATOR_LOSS_WEIGHTS,
            optimizers=[
                OptimizerSpec(generator.trainable_weights, config.gen_lr),
                OptimizerSpec(discriminator.trainable_weights, config.dis_lr),
            ],
        )

    return train_task(job, "sentence_gan", create_task, config)[1]
