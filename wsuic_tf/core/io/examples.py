"""Rows as typed `tf.train.Example` records. `example_parsing` parses them in the graph.

| Value | Feature |
|---|---|
| float32 array | `float_list` |
| int32, int64 or bool array | `int64_list` |
| any other array | its raw bytes, in a `bytes_list` |
| bytes, str, list of str | `bytes_list` |
| int | `int64_list` |

An array's shape is the `int64_list` named `<name>/shape`.
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from wsuic_tf.core.io.example_proto import Example

type Row = Mapping[str, Any]
type Schema = dict[str, FeatureSpec]

INTEGER_DTYPES = ("int32", "int64", "bool")


@dataclasses.dataclass(frozen=True)
class FeatureSpec:
    """`dtype` is an array's, or `bytes`, `scalar` (a str or an int) or `text_list`."""

    dtype: str
    min_shape: tuple[int, ...] | None = None
    max_shape: tuple[int, ...] | None = None

    @classmethod
    def from_value(cls, value: Any) -> FeatureSpec:
        if isinstance(value, np.ndarray | np.generic):
            return cls(value.dtype.name, value.shape, value.shape)
        return cls({bytes: "bytes", str: "scalar", int: "scalar", list: "text_list"}[type(value)])

    def merge_shapes(self, other: FeatureSpec) -> FeatureSpec:
        if other.dtype != self.dtype:
            raise TypeError(f"a feature has both dtype {self.dtype} and {other.dtype}")
        if self.max_shape is None or other == self:
            return self
        assert self.min_shape is not None
        assert other.min_shape is not None and other.max_shape is not None
        min_shape = tuple(map(min, self.min_shape, other.min_shape, strict=True))
        max_shape = tuple(map(max, self.max_shape, other.max_shape, strict=True))
        return FeatureSpec(self.dtype, min_shape, max_shape)

    @property
    def padded_bytes(self) -> int:
        """The size of an array after `parse_examples`; 0 for other values."""
        if self.max_shape is None:
            return 0
        return math.prod(self.max_shape) * np.dtype(self.dtype).itemsize


def update_schema(schema: Schema, specs: Mapping[str, FeatureSpec]) -> None:
    for name, spec in specs.items():
        schema[name] = schema.get(name, spec).merge_shapes(spec)


def serialize_row(row: Row) -> bytes:
    example = Example()
    features = example.features.feature
    for name, value in row.items():
        if isinstance(value, np.ndarray | np.generic):
            features[f"{name}/shape"].int64_list.value.extend(value.shape)
            if value.dtype == np.float32:
                features[name].float_list.value.extend(value.ravel().tolist())
            elif value.dtype.name in INTEGER_DTYPES:
                features[name].int64_list.value.extend(value.astype(np.int64).ravel().tolist())
            else:
                features[name].bytes_list.value.append(value.tobytes())
        elif isinstance(value, int):
            features[name].int64_list.value.append(value)
        else:
            items = value if isinstance(value, list) else [value]
            features[name].bytes_list.value.extend(
                item.encode() if isinstance(item, str) else item for item in items
            )
    return example.SerializeToString(deterministic=True)


def decode_example(example: Any, schema: Schema) -> dict[str, Any]:
    features = example.features.feature
    return {name: _decode_feature(features, name, spec.dtype) for name, spec in schema.items()}


def _decode_feature(features: Mapping[str, Any], name: str, dtype: str) -> Any:
    feature = features[name]
    match dtype:
        case "bytes":
            return feature.bytes_list.value[0]
        case "scalar" if feature.HasField("int64_list"):
            return feature.int64_list.value[0]
        case "scalar":
            return feature.bytes_list.value[0].decode()
        case "text_list":
            return [item.decode() for item in feature.bytes_list.value]
        case "float32":
            values = np.array(feature.float_list.value, dtype)
        case _ if dtype in INTEGER_DTYPES:
            values = np.array(feature.int64_list.value, dtype)
        case _:
            values = np.frombuffer(feature.bytes_list.value[0], dtype)
    return values.reshape(features[f"{name}/shape"].int64_list.value[:])
