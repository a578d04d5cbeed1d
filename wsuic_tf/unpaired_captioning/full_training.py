"""`im_caption_full`: adversarial training of the captioner, with concept rewards."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from wsuic_tf.core.captioners.base import EncoderOutput
from wsuic_tf.core.captioners.lstm import LstmCaptioner
from wsuic_tf.core.data.input_pipeline import Stream
from wsuic_tf.core.distribution.rng import StatelessRng
from wsuic_tf.core.io.arrays import Batch, split_batch
from wsuic_tf.core.training.captioning import CaptionerStage
from wsuic_tf.core.training.concept_rewards import ConceptMatcher
from wsuic_tf.core.training.cross_entropy import compute_caption_loss
from wsuic_tf.core.training.pairs import Pairs
from wsuic_tf.core.training.self_critical import CiderReward, sample_rollouts
from wsuic_tf.core.training.task import Mean, OptimizerSpec, Task, Terms, TrainingStep
from wsuic_tf.unpaired_captioning.adversarial_losses import (
    DISCRIMINATOR_LOSS_WEIGHTS,
    compute_generator_terms,
    run_discriminator,
)
from wsuic_tf.unpaired_captioning.concept_predictions import ConceptPredictions
from wsuic_tf.unpaired_captioning.settings import FullConfig
from wsuic_tf.unpaired_captioning.text_stages import Autoencoder
from wsuic_tf.unpaired_captioning.text_streams import create_denoising_stream
from wsuic_tf.unpaired_captioning.uno_loss import UnoHead, compute_uno_weights

_UNO_HEAD_LEARNING_RATE = 1e-3


class FullTraining:
    """Create it under the strategy's scope. A network whose loss weight is 0 is not built."""

    def __init__(
        self,
        stage: CaptionerStage,
        config: FullConfig,
        pairs: Pairs,
        objects: ConceptPredictions,
        relations: ConceptPredictions | None = None,
    ) -> None:
        self.stage, self.config, self.pairs = stage, config, pairs
        self.predictions = {"objects": objects} | ({"relations": relations} if relations else {})
        self.generator = stage.model.captioner
        self.max_length = stage.recipe.decoding.max_caption_length
        self.discriminator = self.uno_head = None
        if config.adversarial:
            pretrained = Autoencoder.create(stage.job, stage.recipe, stage="sentence_gan")
            self.discriminator = pretrained.encoder
        if config.w_obj and config.uno_penalty and config.uno_weight == "learned":
            sizes = stage.features.feature_dim, len(objects.concepts)
            self.uno_head = UnoHead(*sizes, stage.job.distribution.precision)
            self.uno_head.presence.set_prior(objects.prior)

    def create_task(self) -> Task:
        config, features = self.config, self.stage.features
        models: dict[str, keras.Model] = {"captioner": self.generator}
        images = Stream(
            features.indices,
            lambda indices: split_batch(self._read_batch(indices)),
            trimmed_axes=features.trimmed_axes,
        )
        streams, loss_weights = {"images": images}, {"policy": 1.0}
        optimizers = [OptimizerSpec(self.generator.trainable_weights, config.gen_lr)]
        if self.discriminator:
            models["discriminator"] = self.discriminator
            streams["corpus"] = create_denoising_stream(
                self.stage.job.data.sentences, self.max_length
            )
            loss_weights |= DISCRIMINATOR_LOSS_WEIGHTS
            loss_weights |= {"sentence": config.w_sentence, "image_error": config.w_mse}
            optimizers.append(OptimizerSpec(self.discriminator.trainable_weights, config.dis_lr))
        if self.uno_head:
            models["uno_head"], loss_weights["uno_head"] = self.uno_head, 1.0
            variables = self.uno_head.trainable_weights
            optimizers.append(OptimizerSpec(variables, _UNO_HEAD_LEARNING_RATE))
        return Task(
            models,
            streams,
            self.compute_losses,
            loss_weights,
            optimizers,
            self.stage.validate,
            validate_initial=True,
            host_reward=CiderReward(self.pairs) if config.w_cider else None,
        )

    def _read_batch(self, indices: np.ndarray) -> Batch:
        batch = self.stage.features.read_batch(indices)
        for kind, predictions in self.predictions.items():
            batch[f"{kind}_confidence"], batch[f"{kind}_recognised"] = predictions.read_batch(
                indices
            )
        return batch | (self.pairs.read_references(indices) if self.config.w_cider else {})

    def compute_losses(self, batch: Batch, step: TrainingStep) -> Terms:
        config, terms = self.config, dict[str, Mean]()
        encoded = self.generator.encode(batch, step.rng)
        rollouts = sample_rollouts(self.generator, encoded, config, self.max_length, step.rng)
        caption_rewards: Any = 0.0
        if config.w_cider:
            rollouts, cider = step.score_on_host(rollouts)
            terms["cider"] = Mean.from_values(cider[:, : config.samples])
            caption_rewards += config.w_cider * cider[..., None]
        token_rewards = config.w_obj * self._compute_concept_rewards(batch, rollouts, terms)
        if self.discriminator:
            realism, error = self._run_adversarial_losses(batch, encoded, rollouts, step.rng, terms)
            token_rewards += config.w_adv * realism
            caption_rewards -= config.w_mse * error[..., None]
        return terms | compute_generator_terms(
            self.generator, encoded, rollouts, token_rewards, caption_rewards, config
        )

    def _count_per_sample(self, values: tf.Tensor) -> Mean:
        return Mean.from_values(tf.math.count_nonzero(values[:, : self.config.samples], -1))

    def _compute_concept_rewards(
        self, batch: Batch, rollouts: tf.Tensor, terms: Terms
    ) -> tf.Tensor:
        """The paper's R - U for each token, [B, rollouts, T]; adds its logged terms to `terms`."""
        config, total = self.config, tf.zeros_like(rollouts, tf.float32)
        reward_weights = {"objects": config.object_reward, "relations": config.relation_reward}
        for kind, predictions in self.predictions.items():
            matcher = ConceptMatcher(predictions.concepts)
            confidence, recognised = batch[f"{kind}_confidence"], batch[f"{kind}_recognised"]
            matches = matcher.match_tokens(rollouts)
            rewards = matcher.compute_rewards(matches, tf.where(recognised, confidence, 0.0))
            terms[f"recognised_{kind}"] = self._count_per_sample(rewards)
            total += reward_weights[kind] * rewards
            if kind == "objects":
                weights = self._compute_uno_weights(batch, terms)
                penalties = matcher.compute_penalties(matches, recognised, weights)
                terms["unrecognised_objects"] = self._count_per_sample(penalties)
                terms["uno_weight"] = Mean.from_values(penalties, penalties > 0)
                total -= config.uno_penalty * penalties
        return total

    def _compute_uno_weights(self, batch: Batch, terms: Terms) -> tf.Tensor:
        confidence = batch["objects_confidence"]
        if self.uno_head:
            logits = self.uno_head(batch["pooled"])
            losses = tf.nn.sigmoid_cross_entropy_with_logits(confidence, logits)
            terms["uno_head"] = Mean.from_values(losses)
            return compute_uno_weights(tf.sigmoid(logits))
        if self.config.uno_weight == "classifier":
            return compute_uno_weights(confidence)
        return tf.ones_like(confidence)

    def _run_adversarial_losses(
        self,
        batch: Batch,
        encoded: EncoderOutput,
        rollouts: tf.Tensor,
        rng: StatelessRng,
        terms: Terms,
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Adds the losses to `terms`; returns the rewards [B, rollouts, T] and the image
        reconstruction errors [B, rollouts], which pass no gradient."""
        assert self.discriminator and isinstance(self.generator, LstmCaptioner)
        sample_count, sentences = self.config.samples, batch["sentences"]
        output = run_discriminator(self.discriminator, rollouts, sentences, sample_count, rng)
        image = tf.stop_gradient(encoded.image)[:, None]
        errors = tf.reduce_mean(tf.square(image - output.latents), -1)
        terms |= output.terms | {"image_error": Mean.from_values(errors[:, :sample_count])}
        if self.config.w_sentence:
            latent = tf.stop_gradient(self.discriminator.encode(batch["input_tokens"], rng).latent)
            from_text = self.generator.encode_latent(latent)
            terms["sentence"] = compute_caption_loss(self.generator, from_text, sentences, rng)
        return output.rewards, tf.stop_gradient(errors)
