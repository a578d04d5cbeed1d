"""Eq. 7 and 8 as a training task: a caption loss and the CPRC terms, on two streams."""

import keras
import numpy as np
import tensorflow as tf
from keras import ops

from cprc_tf.augmentation import AugmentedViews
from cprc_tf.classifier import SharedClassifier, compute_sentence_embedding
from cprc_tf.labeled_split import ClassTargets
from cprc_tf.losses import (
    ModalityOutputs,
    compute_binary_cross_entropy,
    compute_confidence_gate,
    compute_consistency_losses,
)
from cprc_tf.settings import CprcRecipe
from wsuic_tf.core.captioners.base import EncoderOutput, Features
from wsuic_tf.core.captioners.decoding import Decoder, sample_captions
from wsuic_tf.core.distribution.rng import StatelessRng
from wsuic_tf.core.io.arrays import Batch
from wsuic_tf.core.settings import CrossEntropyConfig, SelfCriticalConfig
from wsuic_tf.core.training.captioning import CaptionerStage
from wsuic_tf.core.training.cross_entropy import compute_cross_entropy, run_teacher_forcing
from wsuic_tf.core.training.pairs import Pairs
from wsuic_tf.core.training.self_critical import (
    CiderReward,
    compute_advantages,
    compute_policy_loss,
    compute_self_critical_terms,
)
from wsuic_tf.core.training.task import Mean, OptimizerSpec, Task, Terms, TrainingStep

_LENGTH_SAMPLE_IMAGES = 256


class Objective:
    """Create it under the strategy's scope.

    Without `classes` this is plain supervised training; without `views`, the paper's "+P".
    """

    def __init__(
        self,
        stage: CaptionerStage,
        recipe: CprcRecipe,
        config: CrossEntropyConfig | SelfCriticalConfig,
        pairs: Pairs,
        classes: ClassTargets | None,
        views: AugmentedViews | None,
    ) -> None:
        self.stage, self.recipe, self.config = stage, recipe, config
        self.pairs, self.classes, self.views = pairs, classes, views
        self.captioner = stage.model.captioner
        self.max_length = recipe.decoding.max_caption_length
        self.embeds_words = recipe.prediction.sentence_embedding == "words"
        self.classifier = None
        if classes:
            sizes = recipe.captioner.mem_dim, recipe.prediction.classifier_width, len(classes.prior)
            word_count = self.captioner.vocabulary_size if self.embeds_words else 0
            self.classifier = SharedClassifier(*sizes, stage.job.distribution.precision, word_count)
            # From 0.5, the fastest way to predict "absent" is to give all images one embedding.
            self.classifier.class_logits.set_prior(classes.prior)

    def create_task(self, validate_initial: bool) -> Task:
        config, models = self.config, dict[str, keras.Model](captioner=self.captioner)
        if self.classifier:
            models["classifier"] = self.classifier
        count = config.captions_per_image if isinstance(config, CrossEntropyConfig) else 1
        read_labels = self.classes.read_batch if self.classes else lambda _: {}
        streams = {"described": self.pairs.create_stream(self.stage.features, count, read_labels)}
        if self.views:
            streams["undescribed"] = self.views.create_stream()
        variables = [variable for model in models.values() for variable in model.trainable_weights]
        return Task(
            models,
            streams,
            self.compute_losses,
            self._compute_loss_weights(),
            [OptimizerSpec(variables, config.lr)],
            self.stage.validate,
            validate_initial,
            host_reward=CiderReward(self.pairs) if isinstance(config, SelfCriticalConfig) else None,
        )

    def _compute_loss_weights(self) -> dict[str, float]:
        """The paper sums its caption loss over a sentence and ours is per token, so its other
        terms are divided by the mean length, which keeps its lambdas meaningful."""
        captions = self.pairs.read_references(self.pairs.indices[:_LENGTH_SAMPLE_IMAGES])
        references, consistency = captions["references"], self.recipe.consistency
        mean_length = float(np.count_nonzero(references) / references.any(-1).sum())
        weights = {"caption": 1.0}
        if self.classifier:
            weights["prediction"] = self.recipe.prediction.prediction_weight / mean_length
        if self.views and self.embeds_words:
            weights["consistency"] = 1.0
        elif self.views:
            weights["prediction_consistency"] = consistency.lambda1 / mean_length
            weights["relation_consistency"] = consistency.lambda2 / mean_length
        return {name: weight for name, weight in weights.items() if weight}

    def compute_losses(self, batch: Batch, step: TrainingStep) -> Terms:
        captioner, config, targets = self.captioner, self.config, batch["targets"]
        encoded = captioner.encode(batch, step.rng)
        if isinstance(config, CrossEntropyConfig):
            loss, hidden = compute_cross_entropy(captioner, encoded, targets, config, step)
            terms, ramp_steps = {"caption": loss}, self.recipe.consistency.ramp_steps
            ramp = tf.minimum(1.0, tf.cast(step.number + 1, tf.float32) / (ramp_steps + 1))
        else:
            terms = compute_self_critical_terms(captioner, encoded, config, self.max_length, step)
            if self.classifier and not self.embeds_words:
                hidden = run_teacher_forcing(captioner, encoded, targets, step.rng)
            ramp = 1.0
        if self.classifier:
            sentences = (
                self.classifier.embed_words(targets)
                if self.embeds_words
                else compute_sentence_embedding(hidden, targets)
            )
            terms["prediction"] = self._compute_prediction_loss(batch, encoded, sentences)
        if self.views:
            features = self.views.compute_features(batch)
            terms |= self._compute_consistency_terms(features, ramp, step.rng)
        return terms

    def _compute_prediction_loss(
        self, batch: Batch, encoded: EncoderOutput, sentences: tf.Tensor
    ) -> Mean:
        """Eq. 2; the sentence's half is the mean over the image's captions."""
        assert self.classifier is not None
        sentences = tf.reshape(sentences, [encoded.image_count, -1, sentences.shape[-1]])
        logits = self.classifier(tf.concat([encoded.image[:, None], sentences], 1))
        losses = compute_binary_cross_entropy(batch["labels"][:, None], logits)
        per_image = losses[:, 0] + tf.reduce_mean(losses[:, 1:], 1)
        return Mean.from_values(per_image, batch["is_labelled"])

    def _classify_views(self, embeddings: tf.Tensor) -> ModalityOutputs:
        assert self.classifier is not None
        config = self.recipe.consistency
        by_view = tf.reshape(embeddings, [-1, config.views + 1, embeddings.shape[-1]])
        return ModalityOutputs(by_view, self.classifier(by_view, frozen=config.freeze_classifier))

    def _compute_consistency_terms(
        self, features: Features, ramp: tf.Tensor, rng: StatelessRng
    ) -> Terms:
        """Eq. 4 to 8. The views get no dropout, which would dominate their differences."""
        captioner, config = self.captioner, self.recipe.consistency
        encoded = captioner.encode(features, StatelessRng())
        image = self._classify_views(encoded.image)
        gate = compute_confidence_gate(image.logits, config.tau)
        terms = {"gate_rate": Mean.from_values(gate)}
        if self.embeds_words:
            return terms | self._compute_word_terms(encoded, image, ramp * gate, rng)
        decoder = Decoder.create(captioner, encoded)
        tokens = sample_captions(decoder, 0, self.max_length, rng, greedy=True)[:, 0]
        hidden = run_teacher_forcing(captioner, encoded, tokens, StatelessRng())
        sentence = self._classify_views(compute_sentence_embedding(hidden, tokens))
        prediction, relation = compute_consistency_losses(image, sentence, config)
        return terms | {
            "prediction_consistency": Mean.from_values(ramp * gate * tf.reduce_sum(prediction, 1)),
            "relation_consistency": Mean.from_values(ramp * gate * relation),
        }

    def _compute_word_terms(
        self, encoded: EncoderOutput, image: ModalityOutputs, gate: tf.Tensor, rng: StatelessRng
    ) -> Terms:
        """Eq. 4 and 5 on sampled words, whose policy gradient reaches the vocabulary layer."""
        assert self.classifier is not None
        captioner, config = self.captioner, self.recipe.consistency
        view_count, sample_count = config.views + 1, config.word_samples
        decoder = Decoder.create(captioner, encoded, config.sample_temperature)
        tokens = sample_captions(decoder, sample_count, self.max_length, rng)
        length = ops.shape(tokens)[-1]
        # Sample s of each of an image's views together give one value of eq. 5.
        by_view = tf.reshape(tokens, [-1, view_count, sample_count, length])
        by_sample = tf.reshape(tf.transpose(by_view, [0, 2, 1, 3]), [-1, length])
        sentence = self._classify_views(self.classifier.embed_words(by_sample))
        rows = tf.range(tf.size(gate) * sample_count) // sample_count
        image = ModalityOutputs(*(tf.gather(part, rows) for part in image))
        prediction, relation = compute_consistency_losses(image, sentence, config)
        costs = config.lambda1 * prediction + config.lambda2 * relation[:, None]
        advantages = compute_advantages(tf.reshape(-costs, [-1, sample_count, view_count]), "mean")
        # The policy loss is a mean over the views, where eq. 4 is a sum.
        advantages = view_count * gate[:, None, None] * tf.transpose(advantages, [0, 2, 1])
        advantages = tf.reshape(advantages, [-1, sample_count, 1])
        return {
            "consistency": compute_policy_loss(
                captioner, encoded, tokens, advantages, config.sample_temperature
            ),
            "prediction_consistency": Mean.from_values(tf.reduce_sum(prediction, 1)),
            "relation_consistency": Mean.from_values(relation),
        }
