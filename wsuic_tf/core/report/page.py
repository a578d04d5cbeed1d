"""Renders a job directory as one self-contained HTML page. Does not import TensorFlow."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import jinja2
import yaml

from wsuic_tf.core.io.outputs import expand_path, open_output
from wsuic_tf.core.io.owned_files import build_conflict_error
from wsuic_tf.core.jobs.job_files import (
    HISTORY_FILE,
    REPORT_FILE,
    STAGE_FILE,
    VALIDATION_PREFIX,
    Curves,
    is_report_replaceable,
    read_curves,
    read_finished_records,
    read_job,
)
from wsuic_tf.core.jobs.stage_files import verify_stage_files
from wsuic_tf.core.metrics.display import SELECTION_KEY, format_metrics, format_value, scale_metrics
from wsuic_tf.core.metrics.scores import get_metric_title
from wsuic_tf.core.report.diagnosis import find_data_warnings, find_stage_warnings
from wsuic_tf.core.report.pictures import PICTURES_DIRECTORY, read_sections

_CHART_WIDTH, _CHART_HEIGHT, _MAX_CHART_POINTS = 200, 64, 200
_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__, "."),
    autoescape=True,
    trim_blocks=True,
    lstrip_blocks=True,
)


def _build_chart(title: str, points: Sequence[tuple[int, float]]) -> dict[str, Any]:
    steps, values = zip(*points, strict=True)
    low, high = min(values), max(values)
    sampled_points = [*points[: -1 : len(points) // _MAX_CHART_POINTS + 1], points[-1]]
    line = [
        (
            round(_CHART_WIDTH * step / max(steps[-1], 1), 1),
            round(_CHART_HEIGHT * ((high - value) / (high - low) if high > low else 0.5), 1),
        )
        for step, value in sampled_points
    ]
    extremes = {"low": low, "high": high, "last": values[-1]}
    labels = {name: format_value(title, value) for name, value in extremes.items()}
    return labels | {"line": line, "steps": f"{steps[-1]:,}"}


def _build_charts(curves: Curves) -> dict[str, dict[str, Any]]:
    scaled: Curves = {}
    for key, points in _name_selection_curve(curves).items():
        for step, value in points:
            for title, scaled_value in scale_metrics({key: value}).items():
                scaled.setdefault(title, []).append((step, scaled_value))
    return {title: _build_chart(title, points) for title, points in scaled.items()}


def _name_selection_curve(curves: Curves) -> Curves:
    """Earlier releases stored validation CIDEr-D or log-likelihood only as the selection score."""
    points = curves.get(VALIDATION_PREFIX + SELECTION_KEY, [])
    consensus = dict(curves.get(f"{VALIDATION_PREFIX}consensus", []))
    if f"{VALIDATION_PREFIX}micro_ap" in curves:
        return {f"{VALIDATION_PREFIX}log_likelihood": points} | curves
    # Without validation captions the score is the consensus or 0; a collapse makes it negative.
    cider = [(step, value) for step, value in points if 0 < value != consensus.get(step)]
    return {f"{VALIDATION_PREFIX}CIDEr": cider} | curves


def _omit_sections(settings: str, names: Collection[str]) -> str:
    if not names:
        return settings
    values = {key: value for key, value in yaml.safe_load(settings).items() if key not in names}
    return yaml.safe_dump(values, sort_keys=False, allow_unicode=True)


def _is_report_input(name: str) -> bool:
    return name == HISTORY_FILE or name.startswith(f"{PICTURES_DIRECTORY}/")


def _render_report(directory: Path) -> str:
    job, records = read_job(directory), read_finished_records(directory)
    results = {name: record["results"] for name, record in records.items()}
    warnings = [("data", text) for text in find_data_warnings(job["missing_classes"])]
    stages = []
    unstarted = [name for name in job["stages"] if not (directory / name / STAGE_FILE).exists()]
    for name in (name for name in job["stages"] if name not in unstarted):
        verify_stage_files(directory / name, _is_report_input)
        stage_results, curves = results.get(name, {}), read_curves(directory / name)
        warnings += [(name, text) for text in find_stage_warnings(stage_results, curves)]
        metrics = {
            key: value for key, value in stage_results.items() if type(value) in (int, float)
        }
        stages.append(
            {
                "name": name,
                "seconds": records[name].get("seconds") if name in records else None,
                "metrics": format_metrics(metrics, " · "),
                "charts": _build_charts(curves),
            }
        )
    scored = {name: each for name, each in results.items() if "scores" in each}
    return _TEMPLATES.get_template("report.html").render(
        title=directory.resolve().name,
        warnings=warnings,
        stages=stages,
        scored=scored,
        metrics={key: get_metric_title(key) for each in scored.values() for key in each["scores"]},
        sections=read_sections(
            directory / name / file for name, record in records.items() for file in record["files"]
        ),
        settings=_omit_sections(job["settings"], unstarted),
        chart_size=(_CHART_WIDTH, _CHART_HEIGHT),
    )


def write_report(job_dir: str | Path) -> Path:
    """Writes `report.html` into the job directory, finished or not, and returns its path."""
    directory = expand_path(job_dir)
    page = _render_report(directory)
    if not is_report_replaceable(directory):
        raise build_conflict_error(directory / REPORT_FILE)
    with open_output(directory / REPORT_FILE) as file:
        file.write(page)
    return directory / REPORT_FILE
