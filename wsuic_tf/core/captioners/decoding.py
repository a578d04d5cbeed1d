"""One batched, in-graph loop for greedy, sampled and beam decoding."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from keras import ops

from wsuic_tf.core.captioners.base import Captioner, EncoderOutput, State
from wsuic_tf.core.captioners.token_selection import (
    MASKED_LOGIT,
    build_logit_mask,
    sample_tokens,
    select_top_k_tokens,
)
from wsuic_tf.core.distribution.rng import StatelessRng
from wsuic_tf.core.distribution.xla import is_compiling
from wsuic_tf.core.layers.dense import prepare_decoding_kernels, use_kernels
from wsuic_tf.core.layers.recurrence import restore_shapes
from wsuic_tf.core.text.vocabulary import END, PAD, START

FREE_TOKEN = -1
"""Marks the positions that `fill_free_tokens` samples."""
UNFINISHED_PENALTY = 1e4
# Blocking among a few more candidates is much cheaper than a mask [N, V] over the logits.
_SPARE_CANDIDATES = 4


class Decoder(NamedTuple):
    """All that decoding needs from a model, for N = image_count x copies captions."""

    image_count: int | tf.Tensor
    vocabulary_size: int
    create_state: Callable[[tf.Tensor, tf.Tensor], State]
    """(N, max_length) to the initial state."""
    step: Callable[[tf.Tensor, tf.Tensor, State, tf.Tensor], tuple[tf.Tensor, State]]
    """(tokens [N], position, state, logit_bias [V]) to (biased logits [N, V], state)."""

    @classmethod
    def create(
        cls, captioner: Captioner, encoded: EncoderOutput, temperature: float = 1.0
    ) -> Decoder:
        kernels = prepare_decoding_kernels(captioner)

        @use_kernels(kernels)
        def create_state(caption_count: tf.Tensor, max_length: tf.Tensor) -> State:
            return captioner.create_state(encoded, caption_count, max_length)

        @use_kernels(kernels)
        def step(
            tokens: tf.Tensor, position: tf.Tensor, state: State, logit_bias: tf.Tensor
        ) -> tuple[tf.Tensor, State]:
            hidden, state, _ = captioner.step(tokens, position, state, encoded)
            return captioner.compute_logits(hidden, temperature, logit_bias), state

        return cls(encoded.image_count, captioner.vocabulary_size, create_state, step)


class Hypotheses(NamedTuple):
    tokens: tf.Tensor
    """int32 [B, copies, T]: words, END (unless `max_length` was reached), then padding."""
    scores: tf.Tensor
    """[B, copies]: log-probabilities in beam search, and 0 otherwise."""


class _Selection(NamedTuple):
    """Each [B, copies]. `parents` is the hypothesis that each token extends; None is itself."""

    tokens: tf.Tensor
    scores: tf.Tensor
    parents: tf.Tensor | None = None


class _LoopState(NamedTuple):
    position: tf.Tensor
    last_tokens: tf.Tensor
    finished: tf.Tensor
    hypotheses: Hypotheses
    decoder_state: State


type _Select = Callable[[tf.Tensor, _LoopState], _Selection]
"""(logits [N, V], the loop's state) to the next tokens."""


def _run_decoding_loop(
    decoder: Decoder,
    copies: int | tf.Tensor,
    max_length: int | tf.Tensor,
    select_tokens: _Select,
    allow_end: bool = True,
) -> Hypotheses:
    """Under XLA, T is `max_length`; otherwise it is the length of the longest caption."""
    shape = [decoder.image_count, copies]
    first_bias = build_logit_mask(decoder.vocabulary_size, (END,))  # No caption is empty.
    later_bias = build_logit_mask(decoder.vocabulary_size) if allow_end else first_bias
    first_rows, positions = tf.range(decoder.image_count)[:, None] * copies, tf.range(max_length)

    def run_step(loop: _LoopState) -> list[_LoopState]:
        position, last_tokens, finished, (history, _), state = loop
        logit_bias = tf.where(position == 0, first_bias, later_bias)
        logits, state = decoder.step(tf.reshape(last_tokens, [-1]), position, state, logit_bias)
        tokens, scores, parents = select_tokens(logits, loop)
        if parents is not None:
            rows = tf.reshape(first_rows + parents, [-1])
            state = tf.nest.map_structure(lambda part: tf.gather(part, rows), state)
            history = tf.gather(history, parents, batch_dims=1)
            finished = tf.gather(finished, parents, batch_dims=1)
        tokens = tf.where(finished, PAD, tokens)
        hypotheses = Hypotheses(tf.where(positions == position, tokens[..., None], history), scores)
        updated = _LoopState(position + 1, tokens, finished | (tokens == END), hypotheses, state)
        return [restore_shapes(updated, loop)]

    initial = _LoopState(
        tf.constant(0),
        tf.fill(shape, START),
        tf.fill(shape, False),
        Hypotheses(tf.zeros([*shape, max_length], tf.int32), tf.zeros(shape)),
        decoder.create_state(decoder.image_count * copies, max_length),
    )
    (final,) = tf.while_loop(
        lambda loop: ~tf.reduce_all(loop.finished),
        run_step,
        [initial],
        maximum_iterations=max_length,
    )
    tokens, scores = map(tf.stop_gradient, final.hypotheses)
    return Hypotheses(tokens if is_compiling() else tokens[..., : final.position], scores)


def count_tokens(tokens: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(tf.cast(tokens != PAD, tf.float32), -1)


def beam_search(
    decoder: Decoder,
    beam_size: int | tf.Tensor,
    max_length: int | tf.Tensor,
    length_factor: float = 0.0,
    is_repeatable: np.ndarray | None = None,
) -> Hypotheses:
    """The `beam_size` best captions, best first; a size of 1 is greedy decoding.

    Captions are ranked by log-probability / length ** `length_factor`. A finished caption keeps
    its score, and outranks any that `max_length` truncated. A token occurs twice in a caption
    only where `is_repeatable` [V] holds.
    """
    spare_count = 0 if is_repeatable is None else _SPARE_CANDIDATES
    k = tf.minimum(beam_size + spare_count, decoder.vocabulary_size)
    first_candidate_only = tf.one_hot(0, k, 0.0, MASKED_LOGIT)
    first_beam_only = tf.one_hot(0, beam_size, 0.0, MASKED_LOGIT)

    def select_tokens(logits: tf.Tensor, loop: _LoopState) -> _Selection:
        log_probabilities, tokens = select_top_k_tokens(logits, k)
        log_probabilities = tf.reshape(log_probabilities, [-1, beam_size, k])
        if is_repeatable is not None:
            candidates = tf.reshape(tokens, [-1, beam_size, k])
            is_used = tf.reduce_any(candidates[..., None] == loop.hypotheses.tokens[:, :, None], -1)
            is_blocked = is_used & ~tf.gather(is_repeatable, candidates)
            log_probabilities = tf.where(is_blocked, MASKED_LOGIT, log_probabilities)
        log_probabilities = tf.where(
            loop.finished[..., None], first_candidate_only, log_probabilities
        )
        # At position 0, mask every beam except beam 0 to prevent duplicate hypotheses.
        scores = tf.where(loop.position == 0, first_beam_only, loop.hypotheses.scores)
        scores = scores[..., None] + log_probabilities
        lengths = count_tokens(loop.hypotheses.tokens) + tf.cast(~loop.finished, tf.float32)
        normalized = tf.reshape(scores / lengths[..., None] ** length_factor, [-1, beam_size * k])
        best = tf.math.top_k(normalized, beam_size).indices

        def gather_best(values: tf.Tensor) -> tf.Tensor:
            return tf.gather(tf.reshape(values, [-1, beam_size * k]), best, batch_dims=1)

        return _Selection(gather_best(tokens), gather_best(scores), best // k)

    tokens, scores = _run_decoding_loop(decoder, beam_size, max_length, select_tokens)
    normalized = scores / count_tokens(tokens) ** length_factor
    normalized -= tf.where(tf.reduce_any(tokens == END, -1), 0.0, UNFINISHED_PENALTY)
    return reorder_hypotheses(Hypotheses(tokens, scores), normalized)


def reorder_hypotheses(hypotheses: Hypotheses, ranks: tf.Tensor) -> Hypotheses:
    """By descending `ranks` [B, copies]."""
    order = tf.math.top_k(ranks, ops.shape(ranks)[1]).indices
    return Hypotheses(*(tf.gather(part, order, batch_dims=1) for part in hypotheses))


def sample_captions(
    decoder: Decoder, sample_count: int, max_length: int, rng: StatelessRng, greedy: bool = False
) -> tf.Tensor:
    """Sampled tokens [B, sample_count, T]; with `greedy`, the greedy caption is appended."""
    copies, size = sample_count + greedy, decoder.vocabulary_size

    def select_tokens(logits: tf.Tensor, loop: _LoopState) -> _Selection:
        logits, tokens = tf.reshape(logits, [-1, copies, size]), []
        if sample_count:
            rows = tf.reshape(logits[:, :sample_count], [-1, size])
            sampled = sample_tokens(rows, rng.fold_in(loop.position))
            tokens.append(tf.reshape(sampled, [-1, sample_count]))
        if greedy:
            tokens.append(tf.math.top_k(logits[:, -1]).indices)
        return _Selection(tf.concat(tokens, 1), loop.hypotheses.scores)

    return _run_decoding_loop(decoder, copies, max_length, select_tokens).tokens


def fill_free_tokens(decoder: Decoder, forced: tf.Tensor, rng: StatelessRng) -> tf.Tensor:
    """`forced` [N, T] with a sampled token, never END, in place of each `FREE_TOKEN`."""
    caption_count, length = ops.shape(forced)
    copies = caption_count // decoder.image_count

    def select_tokens(logits: tf.Tensor, loop: _LoopState) -> _Selection:
        given = tf.gather(forced, loop.position, axis=1)
        sampled = sample_tokens(logits, rng.fold_in(loop.position))
        tokens = tf.where(given == FREE_TOKEN, sampled, given)
        return _Selection(tf.reshape(tokens, [-1, copies]), loop.hypotheses.scores)

    tokens = _run_decoding_loop(decoder, copies, length, select_tokens, allow_end=False).tokens
    return pad_tokens(tf.reshape(tokens, [caption_count, -1]), length)


def pad_tokens(tokens: tf.Tensor, length: int | tf.Tensor) -> tf.Tensor:
    """int32 [N, T] to [N, length]. `tf.pad` has no int32 kernel for GPUs."""
    row_count, current_length = ops.shape(tokens)
    return tf.concat([tokens, tf.zeros([row_count, length - current_length], tf.int32)], 1)
