"""Version 1 of weight files and checkpoints, which identify a weight by its position."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

_POSITIONAL_KEY = re.compile(r"\d+\.\w+|(state|best)\.\d+")
_FILE_STEMS = {"sequence_encoder": "reader", "uno_head": "absence_head"}

_NORMALIZATION = "pooled_normalization grid_normalization"
_ATTENTION = "output_bias embedding output_projection grid_projection"
_LAYER_ORDERS = {
    "LstmCaptioner": "output_bias pooled_projection embedding token_gates lstm image_gates "
    f"output_projection {_NORMALIZATION}",
    "Att2in": f"{_ATTENTION} key query score token_gates maxout region_candidates {_NORMALIZATION}",
    "UpDown": f"{_ATTENTION} key query score pooled_projection token_gates image_gates "
    f"attention_lstm language_lstm {_NORMALIZATION}",
    "AoANet": f"{_ATTENTION} refiner region_norm value_key token_gates lstm query_norm query gate "
    f"{_NORMALIZATION}",
}
"""Every other network still lists its weights in the order of version 1."""


def is_positional(arrays: Mapping[str, np.ndarray]) -> bool:
    return bool(arrays) and all(map(_POSITIONAL_KEY.fullmatch, arrays))


def locate_weights(path: Path) -> Path:
    """`path`, or the file that holds the same network in version 1."""
    former_path = path.with_stem(_FILE_STEMS.get(path.stem, path.stem))
    return former_path if former_path.exists() and not path.exists() else path


def sort_by_position(model: object, names: Sequence[str]) -> list[str]:
    """The `names` of a model's weights, in the order in which version 1 stored them."""
    if not (order := _LAYER_ORDERS.get(type(model).__name__)):
        return list(names)
    return sorted(names, key=lambda name: order.split().index(re.sub(r"(_\d+)?/.*", "", name)))


def _assign_names(values: Sequence[np.ndarray], names: Sequence[str]) -> dict[str, np.ndarray]:
    """A surplus value gets its position as a name, so that the caller reports the mismatch."""
    return dict(zip([*names, *map(str, range(len(names), len(values)))], values, strict=False))


def name_weights(
    arrays: dict[str, np.ndarray], model: object, names: Sequence[str]
) -> dict[str, np.ndarray]:
    """The arrays of a weight file by their current `names`."""
    if not is_positional(arrays):
        return arrays
    keys = sorted(arrays, key=lambda key: int(key.partition(".")[0]))
    return _assign_names([arrays[key] for key in keys], sort_by_position(model, names))


def name_checkpoint(
    arrays: dict[str, np.ndarray],
    models: Mapping[str, tuple[object, Sequence[str]]],
    optimizers: Sequence[Mapping[str, np.ndarray]],
) -> dict[str, np.ndarray]:
    """The arrays of a checkpoint by their current names.

    Args:
        arrays: As read from the file.
        models: Each model and the names of its weights, by the model's name.
        optimizers: Each optimizer's initial state by name, from which its counters are taken.
    """
    if not is_positional(arrays):
        return arrays
    weight_names = [
        f"{model_name}/{name}"
        for model_name, (model, names) in models.items()
        for name in sort_by_position(model, names)
    ]
    names = ["step", *(f"weights/{name}" for name in weight_names)]
    counters = {}
    for state in optimizers:
        slots = (
            f"{s}/{name}" for s in ("momentum", "velocity", "average") for name in weight_names
        )
        names += [name for name in slots if name in state]
        for name in state.keys() - names:
            is_iterations = name.endswith("/iterations")
            counters[name] = arrays["state.0"] if is_iterations else np.asarray(state[name])

    def list_arrays(prefix: str) -> list[np.ndarray]:
        count = sum(key.startswith(prefix) for key in arrays)
        return [arrays[f"{prefix}.{index}"] for index in range(count)]

    best = _assign_names(list_arrays("best"), [f"best/{name}" for name in weight_names])
    return _assign_names(list_arrays("state"), names) | best | counters
