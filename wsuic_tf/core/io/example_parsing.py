"""Parses the records of `examples.serialize_row` in the graph."""

import math
from typing import Any

import numpy as np
import tensorflow as tf

from wsuic_tf.core.io.examples import INTEGER_DTYPES, FeatureSpec, Schema


def parse_examples(records: tf.Tensor, schema: Schema) -> dict[str, tf.Tensor]:
    """Serialized arrays and bytes [B] to tensors [B, *max_shape], padded with zeros.

    An array whose shape varies between rows also gives `<name>/shape`, int32 [B, rank].
    """
    features: dict[str, Any] = {}
    for name, spec in schema.items():
        if spec.dtype == "float32" or spec.dtype in INTEGER_DTYPES:
            dtype = tf.float32 if spec.dtype == "float32" else tf.int64
            features[name] = tf.io.FixedLenSequenceFeature([], dtype, allow_missing=True)
        else:
            features[name] = tf.io.FixedLenFeature([], tf.string)
        if spec.max_shape and spec.min_shape != spec.max_shape:
            features[f"{name}/shape"] = tf.io.FixedLenFeature([len(spec.max_shape)], tf.int64)
    parsed = tf.io.parse_example(records, features)
    for name, spec in schema.items():
        if spec.max_shape is None:
            continue
        values, size = parsed[name], math.prod(spec.max_shape)
        if not size:
            parsed[name] = tf.zeros([tf.size(records), *spec.max_shape], spec.dtype)
            continue
        if values.dtype == tf.string:
            values = _decode_raw(values, spec)
        values = tf.cast(tf.pad(values, [[0, 0], [0, size - tf.shape(values)[1]]]), spec.dtype)
        if f"{name}/shape" in parsed:
            parsed[f"{name}/shape"] = shapes = tf.cast(parsed[f"{name}/shape"], tf.int32)
            if spec.min_shape and spec.min_shape[1:] != spec.max_shape[1:]:
                values = _pad_inner_axes(values, shapes, spec.max_shape)
        parsed[name] = tf.reshape(values, [-1, *spec.max_shape])
    return parsed


def _decode_raw(values: tf.Tensor, spec: FeatureSpec) -> tf.Tensor:
    """Byte strings [B] to flat arrays [B, size], padded with zeros."""
    if spec.min_shape == spec.max_shape:
        return tf.io.decode_raw(values, spec.dtype)
    # Padded decoding has no float16 kernel, so it decodes integers of the same width.
    integer_dtype = f"int{8 * np.dtype(spec.dtype).itemsize}"
    return tf.bitcast(tf.io.decode_raw(values, integer_dtype, True, spec.padded_bytes), spec.dtype)


def _pad_inner_axes(values: tf.Tensor, shapes: tf.Tensor, max_shape: tuple[int, ...]) -> tf.Tensor:
    """Flat arrays [B, size] of `shapes` [B, rank] to flat arrays of `max_shape`."""
    offsets, valid = 0, True
    for axis, coordinates in enumerate(np.indices(max_shape, np.int32).reshape(len(max_shape), -1)):
        offsets = offsets * shapes[:, axis, None] + coordinates
        valid &= tf.less(coordinates, shapes[:, axis, None])
    gathered = tf.gather(values, tf.where(valid, offsets, 0), batch_dims=1)
    return tf.where(valid, gathered, tf.zeros([], values.dtype))
