"""Checkpoints: one file, replaced atomically, with the variables and the run's progress."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np

from wsuic_tf.core.io.console import log
from wsuic_tf.core.io.errors import CorruptFileError
from wsuic_tf.core.io.migration import weights as migration
from wsuic_tf.core.io.weights import (
    Arrays,
    assign_arrays,
    get_named_weights,
    read_arrays,
    write_arrays,
)
from wsuic_tf.core.training.optimizer import get_optimizer_state
from wsuic_tf.core.training.task import Task
from wsuic_tf.core.training.trainer import Trainer


@dataclasses.dataclass
class Progress:
    """What a run has recorded. `best_metrics` are those of `best_weights`, with their `step`."""

    history: list[dict[str, float]] = dataclasses.field(default_factory=list)
    best_metrics: dict[str, float] = dataclasses.field(default_factory=dict)
    best_weights: Arrays = dataclasses.field(default_factory=dict)


def copy_to_numpy(variables: dict[str, Any]) -> Arrays:
    return {name: np.array(variable.numpy()) for name, variable in variables.items()}


class TrainingState:
    """Every variable that a run needs to continue unchanged, by name."""

    def __init__(self, task: Task, trainer: Trainer) -> None:
        weights = {name: get_named_weights(model) for name, model in task.models.items()}
        self._models = {name: (task.models[name], list(weights[name])) for name in weights}
        self.weights = {
            f"{model}/{name}": weight
            for model, named_weights in weights.items()
            for name, weight in named_weights.items()
        }
        names = {id(weight): name for name, weight in self.weights.items()}
        self._optimizer_states = [
            get_optimizer_state(optimizer, index, [names[id(v)] for v in spec.variables])
            for index, (optimizer, spec) in enumerate(
                zip(trainer.optimizers, task.optimizers, strict=True)
            )
        ]
        self._variables: dict[str, Any] = {"step": trainer.step}
        self._variables |= {f"weights/{name}": weight for name, weight in self.weights.items()}
        for state in self._optimizer_states:
            self._variables |= state
        self.averages = {
            name: average
            for name in self.weights
            if (average := self._variables.get(f"average/{name}")) is not None
        }
        """The moving average of each weight that has one."""
        self._loss_scales = {
            f"optimizer_{index}/{name}": getattr(optimizer, name)
            for index, optimizer in enumerate(trainer.optimizers)
            for name in ("dynamic_scale", "step_counter")
            if hasattr(optimizer, name)
        }

    def save(self, path: Path, progress: Progress) -> None:
        arrays = {name: np.asarray(variable.numpy()) for name, variable in self._variables.items()}
        arrays |= {f"best/{name}": value for name, value in progress.best_weights.items()}
        loss_scales = {name: v.numpy().item() for name, v in self._loss_scales.items()}
        write_arrays(
            path,
            arrays,
            history=progress.history,
            best=progress.best_metrics,
            loss_scales=loss_scales,
        )

    def restore(self, path: Path) -> Progress:
        """Restores the variables from the checkpoint at `path`, if there is a readable one."""
        if not path.exists():
            return Progress()
        try:
            arrays, metadata = read_arrays(path)
        except CorruptFileError as error:
            log.warning("%s is corrupt (%s); this stage restarts at step 0", path, error.cause)
            return Progress()
        arrays = migration.name_checkpoint(arrays, self._models, self._optimizer_states)
        best_weights = {name: arrays.pop(f"best/{name}") for name in self.weights}
        assign_arrays(self._variables, arrays, path)
        # The precision may differ from the interrupted run's, so these are optional.
        for name, value in metadata.get("loss_scales", {}).items():
            if name in self._loss_scales:
                self._loss_scales[name].assign(value)
        return Progress(metadata["history"], metadata["best"], best_weights)
