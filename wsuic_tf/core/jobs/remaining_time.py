"""Estimates the time left in a training run, from the step rates that the run has measured."""

import math
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

from wsuic_tf.core.io.console import log
from wsuic_tf.core.settings import TrainingConfig

_MIN_LOG_INTERVAL_SECONDS, _LOG_INTERVAL_FRACTION = 60, 0.05


class Estimate(NamedTuple):
    seconds: float
    excluded_stages: list[str]
    """The later stages that `seconds` omits, because no measured rate applies to them."""


class RemainingTimeEstimator:
    """Extrapolates the current training loop, and later ones from the measured time per caption.

    Step times differ a hundredfold between stages. The time per caption is comparable among the
    stages that train on text, since their networks have the same width.
    """

    def __init__(self, clock: Callable[[], float] = time.perf_counter) -> None:
        self._clock = clock
        self._later_stages: dict[str, TrainingConfig | None] = {}
        self._config = TrainingConfig()
        self._loop_start_time = self._setup_seconds = self._loop_seconds = 0.0
        self._last_update: tuple[int, float] | None = None
        """The step and the time of the current loop's last `record_step`."""
        self._loop_step_count = 0
        self._caption_count, self._caption_seconds = 0, 0.0
        self._next_log_time = -math.inf

    def schedule_stages(self, stages: Mapping[str, TrainingConfig | None]) -> None:
        """`stages` are those that will run, each with the settings of its loop if it has one."""
        self._later_stages = dict(stages)
        if step_count := sum(config.max_steps for config in stages.values() if config):
            log.info(
                "Stages to run: %d, with %s training steps; a time estimate will follow",
                len(stages),
                f"{step_count:,}",
            )

    def start_stage(self, name: str) -> None:
        self._later_stages.pop(name, None)

    def start_loop(self, config: TrainingConfig) -> None:
        self._config, self._loop_start_time = config, self._clock()
        self._last_update, self._next_log_time = None, -math.inf
        self._loop_step_count, self._loop_seconds = 0, 0.0

    def record_step(self, step: int) -> None:
        """Logs the estimate if it is due. A loop's first call ends its setup, such as tracing."""
        now, previous = self._clock(), self._last_update
        self._last_update = step, now
        if previous is None:
            self._setup_seconds = now - self._loop_start_time
            return
        step_count, seconds = step - previous[0], now - previous[1]
        self._loop_step_count += step_count
        self._loop_seconds += seconds
        if captions_per_step := self._config.captions_per_step:
            self._caption_count += step_count * captions_per_step
            self._caption_seconds += seconds
        estimate = self._compute_estimate(step)
        if estimate.seconds and now >= self._next_log_time:
            log.info("%s", _format_estimate(estimate))
            interval = max(_MIN_LOG_INTERVAL_SECONDS, _LOG_INTERVAL_FRACTION * estimate.seconds)
            self._next_log_time = now + interval

    def _compute_estimate(self, step: int) -> Estimate:
        seconds = (self._config.max_steps - step) * self._loop_seconds / self._loop_step_count
        excluded_stages = []
        for name, config in self._later_stages.items():
            if config and config.captions_per_step and self._caption_count:
                caption_count = config.max_steps * config.captions_per_step
                seconds += caption_count * self._caption_seconds / self._caption_count
                seconds += self._setup_seconds
            else:
                excluded_stages.append(name)
        return Estimate(seconds, excluded_stages)


def _format_estimate(estimate: Estimate) -> str:
    hours, minutes = divmod(round(estimate.seconds / 60), 60)
    if estimate.seconds < 90:
        duration = f"{math.ceil(estimate.seconds)} s"
    else:
        duration = f"{hours} h {minutes} min" if hours else f"{minutes} min"
    if excluded := ", ".join(estimate.excluded_stages):
        return f"Estimated time left: {duration}, plus stages with no measured rate ({excluded})"
    return f"Estimated time left: {duration}"
