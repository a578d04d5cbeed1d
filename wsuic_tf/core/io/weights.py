"""A network's weights by name, and checksummed safetensors files."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import google_crc32c
import keras
import numpy as np
import safetensors
import safetensors.numpy

from wsuic_tf.core.io.errors import CorruptFileError, UserError
from wsuic_tf.core.io.files import compute_fingerprint, write_atomically
from wsuic_tf.core.io.migration import weights as migration

type Arrays = dict[str, np.ndarray]


def get_named_weights(layer: keras.layers.Layer) -> dict[str, keras.Variable]:
    """The weights, in Keras's order, by the path of layer names below `layer`."""
    names = {id(weight): weight.name for weight in layer.weights}
    for sublayer in layer._flatten_layers(include_self=False, recursive=False):
        for name, weight in get_named_weights(sublayer).items():
            names[id(weight)] = f"{sublayer.name}/{name}"
    weights = {names[id(weight)]: weight for weight in layer.weights}
    if len(weights) < len(names):
        raise ValueError(f"the sublayers of {layer.name} need distinct names")
    return weights


def _compute_checksum(arrays: Arrays, metadata: Mapping[str, str]) -> str:
    descriptions = {
        name: [array.dtype.name, array.shape, google_crc32c.value(array.tobytes())]
        for name, array in arrays.items()
    }
    return compute_fingerprint([descriptions, metadata])


def write_arrays(path: Path, arrays: Arrays, **metadata: Any) -> None:
    """`metadata` is anything that JSON holds."""
    header = {key: json.dumps(value) for key, value in metadata.items()}
    header["checksum"] = _compute_checksum(arrays, header)
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(safetensors.numpy.save(arrays, header))


def read_arrays(path: Path) -> tuple[Arrays, dict[str, Any]]:
    """The arrays and the metadata that `write_arrays` was given."""
    try:
        with safetensors.safe_open(path, "numpy") as file:
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            header = file.metadata() or {}
    except (FileNotFoundError, safetensors.SafetensorError) as error:
        raise CorruptFileError(path, error) from error
    checksum = header.pop("checksum", None)
    if not migration.is_positional(arrays) and checksum != _compute_checksum(arrays, header):
        raise CorruptFileError(path, "checksum mismatch")
    return arrays, {key: json.loads(value) for key, value in header.items()}


def assign_arrays(variables: Mapping[str, Any], arrays: Arrays, path: Path) -> None:
    """Assigns each variable the array of its name, read from `path`. Shapes must match."""
    if mismatched := sorted(variables.keys() ^ arrays.keys()):
        problem = "missing" if mismatched[0] in variables else "unexpected"
        raise UserError(f"{path}: weight {mismatched[0]} is {problem} for these settings")
    for name, variable in variables.items():
        actual, expected = arrays[name].shape, tuple(variable.shape)
        if actual != expected:
            raise UserError(f"{path}: weight {name} has shape {actual}; expected {expected}")
    for name, variable in variables.items():
        variable.assign(arrays[name])


def save_weights(model: keras.layers.Layer, path: Path) -> None:
    weights = get_named_weights(model)
    write_arrays(path, {name: np.asarray(weight.numpy()) for name, weight in weights.items()})


def load_weights(model: keras.layers.Layer, path: Path) -> None:
    """Loads what `save_weights` wrote into a built model."""
    path, weights = migration.locate_weights(path), get_named_weights(model)
    arrays, _ = read_arrays(path)
    assign_arrays(weights, migration.name_weights(arrays, model, list(weights)), path)


def compute_weights_fingerprint(model: keras.layers.Layer) -> str:
    """Stages store it, so it must not change between releases for the same weights."""
    weights = get_named_weights(model)
    names = migration.sort_by_position(model, list(weights))
    return compute_fingerprint([float(np.sum(weights[name].numpy())) for name in names])
