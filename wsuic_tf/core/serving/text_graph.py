"""`Vocabulary.format_caption` and `Vocabulary.decode` in core TensorFlow ops, for exports."""

from collections.abc import Mapping

import tensorflow as tf

from wsuic_tf.core.text.vocabulary import END, SPECIALS, Vocabulary


def format_captions(vocabulary: Vocabulary, tokens: tf.Tensor, raw_text: tf.Tensor) -> tf.Tensor:
    """Tokens [B, K, T] to strings [B, K]. Only padding may follow END."""
    style, words = vocabulary.style, vocabulary.words[len(SPECIALS) :]
    empty_pieces = [""] * len(SPECIALS)
    styled_pieces, first_pieces, endings = (
        tf.constant([*empty_pieces, *map(format_word, words)])
        for format_word in (
            vocabulary.get_styled_piece,
            vocabulary.format_first_piece,
            vocabulary.format_ending,
        )
    )
    end_column = tf.fill(tf.shape(tokens[..., :1]), END)
    previous = tf.concat([end_column, tokens[..., :-1]], -1)
    following = tf.concat([tokens[..., 1:], end_column], -1)
    pieces = tf.gather(styled_pieces, tokens)
    pieces = _replace_pieces(pieces, style.pieces_before, vocabulary, tokens, following)
    pieces = _replace_pieces(pieces, style.pieces_after, vocabulary, tokens, previous)
    pieces = tf.where(previous == END, tf.gather(first_pieces, tokens), pieces)
    pieces += tf.where(following < len(SPECIALS), tf.gather(endings, tokens), "")
    pieces = tf.where(raw_text, tf.gather(vocabulary.pieces, tokens), pieces)
    text = tf.strings.reduce_join(pieces, axis=-1)
    return tf.strings.regex_replace(text, vocabulary.extra_space_pattern, r"\1")


def _replace_pieces(
    pieces: tf.Tensor,
    table: Mapping[str, Mapping[str, str]],
    vocabulary: Vocabulary,
    tokens: tf.Tensor,
    neighbors: tf.Tensor,
) -> tf.Tensor:
    """Looks up each (token, neighbour) by binary search, which needs no table to initialise."""
    ids, size = vocabulary.ids, len(vocabulary)
    entries = sorted(
        (ids[word] * size + ids[neighbor], piece)
        for word, pieces_by_neighbor in table.items()
        for neighbor, piece in pieces_by_neighbor.items()
        if word in ids and neighbor in ids
    )
    if not entries:
        return pieces
    keys = tf.constant([key for key, _ in entries], tf.int64)
    queries = tf.cast(tokens, tf.int64) * size + tf.cast(neighbors, tf.int64)
    indices = tf.minimum(tf.searchsorted(keys, tf.reshape(queries, [-1])), len(entries) - 1)
    indices = tf.reshape(indices, tf.shape(queries))
    replacements = tf.gather([piece for _, piece in entries], indices)
    return tf.where(tf.gather(keys, indices) == queries, replacements, pieces)
