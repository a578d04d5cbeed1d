"""Beam search under the caption options: several captions, banned words and a length limit.

Each setting is a Python value in a loaded model, and a tensor in an export.
"""

from typing import Any

import tensorflow as tf
from keras import ops

from wsuic_tf.core.captioners.base import Features, State, prepend_start_token
from wsuic_tf.core.captioners.decoding import Decoder, Hypotheses
from wsuic_tf.core.captioners.token_selection import MASKED_LOGIT, build_logit_mask
from wsuic_tf.core.jobs.stored_model import CaptionModel
from wsuic_tf.core.layers.recurrence import restore_shapes
from wsuic_tf.core.serving.search_settings import SearchSettings
from wsuic_tf.core.text.content_words import is_dangling_token
from wsuic_tf.core.text.vocabulary import END, PAD, Vocabulary

# Both exceed any mean log-probability of a token, so they order the kinds of candidates.
_FINISHED_BONUS, _DANGLING_PENALTY = 1e3, 1e3


_SCALAR_SPEC = tf.TensorSpec([], tf.int32)
SETTINGS_SPEC = SearchSettings(
    _SCALAR_SPEC, _SCALAR_SPEC, _SCALAR_SPEC, tf.TensorSpec([None, None], tf.int32)
)


def search_captions(
    model: CaptionModel, features: Features, settings: SearchSettings
) -> Hypotheses:
    """Tokens [B, caption_count, T] and log-probabilities [B, caption_count], best first.

    If fewer distinct captions exist, the remaining rows hold only padding.
    """
    decoder = model.create_decoder(features)
    has_limit = settings.max_length > 0
    step_limit = ops.cond(
        has_limit, lambda: settings.max_length + 1, lambda: model.decoding.max_caption_length
    )
    beams = model.search_beams(
        ban_sequences(decoder, settings.banned_sequences), settings.beam_size, step_limit
    )
    tokens, scores = model.rank_beams(features, beams)
    # A beam that is wider than the number of possible captions holds masked hypotheses.
    tokens = tf.where(scores[..., None] > MASKED_LOGIT / 2, tokens, PAD)
    count = settings.caption_count
    return ops.cond(
        has_limit,
        lambda: cut_hypotheses(decoder, tokens, model.vocabulary, count),
        lambda: Hypotheses(tokens[:, :count], scores[:, :count]),
    )


def ban_sequences(decoder: Decoder, sequences: Any) -> Decoder:
    """Masks the last token of each of `sequences` [P, L] wherever the others precede it."""
    if sequences.shape[0] == 0:
        return decoder
    prefixes, last_tokens = sequences[:, :-1], sequences[:, -1]

    def create_state(caption_count: tf.Tensor, max_length: tf.Tensor) -> State:
        recent_tokens = tf.zeros([caption_count, ops.shape(prefixes)[1]], tf.int32)
        return decoder.create_state(caption_count, max_length), recent_tokens

    def step(
        tokens: tf.Tensor, position: tf.Tensor, state: State, logit_bias: tf.Tensor
    ) -> tuple[tf.Tensor, State]:
        logits, decoder_state = decoder.step(tokens, position, state[0], logit_bias)
        recent_tokens = tf.concat([state[1][:, 1:], tokens[:, None]], 1)
        is_match = tf.reduce_all((recent_tokens[:, None] == prefixes) | (prefixes == PAD), -1)
        rows = tf.range(tf.shape(tokens)[0])
        indices = tf.stack(tf.meshgrid(rows, last_tokens, indexing="ij"), -1)  # [N, P, 2]
        logits = tf.tensor_scatter_nd_add(logits, indices, tf.where(is_match, MASKED_LOGIT, 0.0))
        return logits, (decoder_state, recent_tokens)

    return decoder._replace(create_state=create_state, step=step)


def cut_hypotheses(
    decoder: Decoder, tokens: tf.Tensor, vocabulary: Vocabulary, count: int | tf.Tensor
) -> Hypotheses:
    """The `count` best distinct captions that end within the beams `tokens` [B, K, T].

    Finished beams come first, in their order. Next are the beams' prefixes, ranked by the mean
    log-probability of their tokens and END, which favours those that the model finds complete.
    """
    image_count, beam_size, length = ops.shape(tokens)
    token_scores, end_scores = _score_positions(decoder, tokens)
    # Candidate (k, t) is the first t tokens of beam k, then END.
    positions, beams = tf.range(length), tf.range(beam_size)
    scores = tf.cumsum(token_scores, -1, exclusive=True) + end_scores
    is_finished = tokens == END
    is_dangling = tf.gather(
        tf.constant([is_dangling_token(word) for word in vocabulary.words]),
        tf.concat([tokens[..., :1], tokens[..., :-1]], -1),  # LiteRT has no `tf.roll`.
    )
    ranks = tf.where(
        is_finished,
        _FINISHED_BONUS - tf.cast(beams, tf.float32)[:, None],
        scores / tf.cast(positions + 1, tf.float32) - tf.where(is_dangling, _DANGLING_PENALTY, 0.0),
    )
    differs = tf.cast(tokens[:, :, None] != tokens[:, None], tf.float32)  # [B, K, K, T]
    has_same_prefix = tf.cumsum(differs, -1, exclusive=True) == 0
    has_precedence = is_finished[:, None] | (beams < beams[:, None])[..., None]
    is_duplicate = tf.reduce_any(has_same_prefix & has_precedence, 2) & ~is_finished
    is_valid = (tokens != PAD) & (positions > 0) & ~is_duplicate
    ranks = tf.reshape(tf.where(is_valid, ranks, MASKED_LOGIT), [image_count, -1])
    best_ranks, best = tf.math.top_k(ranks, count)
    ends = (best % length)[..., None]
    selected = tf.where(positions == ends, END, tf.gather(tokens, best // length, batch_dims=1))
    is_kept = (positions <= ends) & (best_ranks > MASKED_LOGIT)[..., None]
    best_scores = tf.gather(tf.reshape(scores, [image_count, -1]), best, batch_dims=1)
    return Hypotheses(tf.where(is_kept, selected, PAD), best_scores)


def _score_positions(decoder: Decoder, tokens: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """At each position of `tokens` [B, K, T], the log-probabilities of its token and of END."""
    length = ops.shape(tokens)[-1]
    targets = tf.reshape(tokens, [-1, length])
    input_tokens, logit_bias = (
        prepend_start_token(targets),
        build_logit_mask(decoder.vocabulary_size),
    )

    def run_step(position: tf.Tensor, state: State, scores: tf.Tensor) -> tuple[Any, ...]:
        inputs = tf.gather(input_tokens, position, axis=1)
        logits, new_state = decoder.step(inputs, position, state, logit_bias)
        log_probabilities = tf.nn.log_softmax(logits)
        selected = tf.gather(log_probabilities, tf.gather(targets, position, axis=1), batch_dims=1)
        column = tf.stack([selected, log_probabilities[:, END]])[..., None]
        new_scores = tf.where(tf.range(length) == position, column, scores)
        return position + 1, *restore_shapes((new_state, new_scores), (state, scores))

    caption_count = ops.shape(targets)[0]
    initial = 0, decoder.create_state(caption_count, length), tf.zeros([2, caption_count, length])
    *_, scores = tf.while_loop(
        lambda position, *_: position < length, run_step, initial, maximum_iterations=length
    )
    return tf.reshape(scores[0], tf.shape(tokens)), tf.reshape(scores[1], tf.shape(tokens))
