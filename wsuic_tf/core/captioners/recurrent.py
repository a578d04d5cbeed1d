"""The base of the recurrent captioners: one cell serves both stepping and teacher forcing."""

import abc
from typing import ClassVar

import tensorflow as tf
from keras import ops

from wsuic_tf.core.captioners.base import Captioner, EncoderOutput, StepOutput
from wsuic_tf.core.distribution.rng import StatelessRng
from wsuic_tf.core.layers.dense import MixedDense
from wsuic_tf.core.layers.recurrence import Carry, PackedSteps, Project, scan_cell
from wsuic_tf.core.text.vocabulary import PAD

type Offsets = dict[MixedDense, tf.Tensor]


class RecurrentCaptioner(Captioner):
    """The state is a tuple of `carry_size` tensors [N, D]."""

    carry_size: ClassVar[int] = 2

    @abc.abstractmethod
    def _compute_offsets(
        self, embeddings: tf.Tensor, encoded: EncoderOutput, image_indices: tf.Tensor
    ) -> Offsets:
        """For each layer of the cell, its bias plus what `embeddings` [M, E] contribute.

        `image_indices` [M] is the image of each of those rows.
        """

    @abc.abstractmethod
    def _run_cell(
        self, project: Project, carry: Carry, encoded: EncoderOutput, rng: StatelessRng
    ) -> StepOutput: ...

    def create_state(
        self, encoded: EncoderOutput, caption_count: int | tf.Tensor, max_length: int | tf.Tensor
    ) -> Carry:
        return (tf.zeros([caption_count, self.config.mem_dim]),) * self.carry_size

    def step(
        self, tokens: tf.Tensor, position: tf.Tensor, state: Carry, encoded: EncoderOutput
    ) -> StepOutput:
        embeddings = self._embed_tokens(tokens, StatelessRng())
        image_indices = encoded.compute_image_indices(ops.shape(tokens)[0])
        offsets = self._compute_offsets(embeddings, encoded, image_indices)

        def project(layer: MixedDense, inputs: tf.Tensor) -> tf.Tensor:
            return layer.get_kernel().multiply_inputs(inputs) + offsets[layer]

        return self._run_cell(project, state, encoded, StatelessRng())

    def teacher_force(
        self, input_tokens: tf.Tensor, encoded: EncoderOutput, rng: StatelessRng
    ) -> tf.Tensor:
        caption_count, length = ops.shape(input_tokens)
        tokens = tf.transpose(input_tokens)
        steps = PackedSteps(tokens != PAD)
        embeddings = steps.pack_rows(self._embed_tokens(tokens, rng))
        image_indices = tf.gather(encoded.compute_image_indices(caption_count), steps.sequences)
        offsets = {
            layer: tf.broadcast_to(offset, [ops.shape(embeddings)[0], offset.shape[-1]])
            for layer, offset in self._compute_offsets(embeddings, encoded, image_indices).items()
        }

        def run_cell(project: Project, carry: Carry, rng: StatelessRng) -> tuple[tf.Tensor, Carry]:
            return self._run_cell(project, carry, encoded, rng)[:2]

        state = self.create_state(encoded, caption_count, length)
        hidden = tf.transpose(scan_cell(run_cell, steps, offsets, state, rng), [1, 0, 2])
        return rng.apply_dropout(hidden, self.config.keep_prob)
