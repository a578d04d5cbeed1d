"""The estimate of a run's remaining time, on a simulated clock."""

import pytest

from wsuic_tf.core.io.console import log
from wsuic_tf.core.jobs.remaining_time import RemainingTimeEstimator
from wsuic_tf.core.settings import CrossEntropyConfig, PolicyConfig, TrainingConfig

STAGES = {
    "classifier": TrainingConfig(max_steps=101),
    "im_caption": CrossEntropyConfig(max_steps=1001, batch_size=10, captions_per_image=2),
    "teacher": None,
    "policy": PolicyConfig(max_steps=2000, batch_size=10, samples=4),
}


@pytest.fixture
def simulate_stage(monkeypatch):
    """Takes a stage and its (seconds since its start, step) updates; returns the logged lines."""
    lines, times = [], [0.0]
    estimator = RemainingTimeEstimator(lambda: times[-1])
    estimator.schedule_stages(STAGES)
    monkeypatch.setattr(log, "info", lambda message, *values: lines.append(message % values))

    def run_updates(name, *updates):
        lines.clear()
        start_time = times[-1]
        estimator.start_stage(name)
        estimator.start_loop(STAGES[name])
        for seconds, step in updates:
            times.append(start_time + seconds)
            estimator.record_step(step)
        return [line.removeprefix("Estimated time left: ") for line in lines]

    return run_updates


def test_estimate_uses_measured_rates_and_names_excluded_stages(simulate_stage):
    assert simulate_stage("classifier", (9, 1), (14, 51), (19, 101)) == [
        "5 s, plus stages with no measured rate (im_caption, teacher, policy)"
    ]
    # 900 steps at 1 s, 80,000 captions at 0.05 s, and 60 s of setup. Then both rates double.
    assert simulate_stage("im_caption", (60, 1), (160, 101), (170, 111), (1060, 501)) == [
        "1 h 23 min, plus stages with no measured rate (teacher)",
        "2 h 31 min, plus stages with no measured rate (teacher)",
    ]


def test_resumed_stage_is_extrapolated_from_its_remaining_steps(simulate_stage):
    simulate_stage("classifier")
    simulate_stage("im_caption")
    lines = simulate_stage("policy", (30, 1500), (230, 1600), (1030, 2000))
    assert lines == ["13 min, plus stages with no measured rate (teacher)"]
