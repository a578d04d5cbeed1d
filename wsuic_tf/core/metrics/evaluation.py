"""The `evaluate` subcommand: scores a results file against a references file."""

import dataclasses
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from wsuic_tf.core.io.console import log
from wsuic_tf.core.io.errors import UserError
from wsuic_tf.core.io.outputs import OutputGuard, expand_path
from wsuic_tf.core.metrics import score_files
from wsuic_tf.core.metrics.alignment import align_results
from wsuic_tf.core.metrics.comparison import CONFIDENCE, Difference, compare_scores
from wsuic_tf.core.metrics.object_labels import read_object_labels
from wsuic_tf.core.metrics.scores import (
    DEFAULT_METRICS,
    Scores,
    compute_caption_statistics,
    compute_repetition_share,
    format_table,
    get_metric_title,
    parse_metric_names,
    score_caption_sets,
)
from wsuic_tf.core.readers.columns import ColumnNames
from wsuic_tf.core.readers.records import validate_column_names
from wsuic_tf.core.text.tokenizer import TokenUnit, parse_token_unit


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """`str()` gives the text that the subcommand prints."""

    names: list[str]
    """The name of the results file, then that of the compared file, if any."""
    image_count: int
    """The number of images scored."""
    scores: Scores
    """The scores of `results`."""
    compared: Scores | None
    """The scores of `compare`."""
    differences: dict[str, Difference]
    """For each metric, `scores` minus `compared`, with its bootstrap interval."""
    statistics: list[dict[str, float]]
    """For each name: `distinct`, `repeated`, `length` and `unfinished`."""

    def to_json(self) -> dict[str, Any]:
        """Returns what `--output` holds."""
        if self.compared is None:
            return self.scores.overall
        comparison = {
            key: {
                "compared": self.compared.overall[key],
                "difference": difference.value,
                "interval": difference.interval,
            }
            for key, difference in self.differences.items()
        }
        return {**self.scores.overall, "comparison": comparison}

    def __str__(self) -> str:
        rows = {self.names[0]: self.scores.overall}
        if self.compared is not None:
            rows[self.names[1]] = self.compared.overall
        is_by_character = self.scores.unit == "characters"
        lines = [
            format_table(rows),
            f"{self.image_count:,} image{'s' * (self.image_count > 1)}"
            + ", scored by character" * is_by_character,
        ]
        repeated_item = "three characters" if is_by_character else "a content word"
        for name, values in zip(self.names, self.statistics, strict=True):
            lines.append(
                f"Captions of {name}: {values['distinct']:.1%} distinct, {values['repeated']:.1%} "
                f"repeat {repeated_item}, mean length {values['length']:.1f} {self.scores.unit}"
            )
        lines += _describe_unavailable_metrics(self.scores)
        if self.differences:
            lines += [
                "",
                f"First minus second x100, with a {CONFIDENCE:.0%} paired bootstrap interval",
            ]
            lines += [_format_difference(*item) for item in self.differences.items()]
        return "\n".join(lines)


def evaluate(
    results: str | Path,
    references: str | Path,
    metrics: Iterable[str] = DEFAULT_METRICS,
    output: str | Path | None = None,
    per_image: str | Path | None = None,
    compare: str | Path | None = None,
    common_images: bool = False,
    *,
    objects: str | Path | None = None,
    groups: str | Path | None = None,
    results_column: str | None = None,
    image_column: str | None = None,
    text_column: str | None = None,
    label_column: str | None = None,
    tokenize: str = "auto",
    overwrite: bool = False,
) -> Evaluation:
    """Scores `results`, one caption for each image, against a caption file of any format.

    The arguments are the flags of `wsuic evaluate`, which docs/evaluation.md describes.
    """
    metrics = parse_metric_names(metrics)
    parse_token_unit(tokenize)
    if "chair" in metrics and not objects:
        raise UserError("--metrics=chair requires --objects, a file of each image's labels")
    if "chair" not in metrics and (objects or groups):
        raise UserError("--objects and --groups apply only to CHAIR; add chair to --metrics")
    paths = [expand_path(path) for path in ([results, compare] if compare else [results])]
    references = expand_path(references)
    objects_path, groups_path = (expand_path(path) if path else None for path in (objects, groups))
    guard = OutputGuard([*paths, references, objects_path, groups_path], overwrite=overwrite)
    output_path, per_image_path = _check_outputs(guard, output, per_image)

    validate_column_names(ColumnNames(image=image_column), [*paths, references, objects_path])
    validate_column_names(ColumnNames(text=results_column), paths, results=True)
    validate_column_names(ColumnNames(text=text_column), [references])
    validate_column_names(ColumnNames(label=label_column), [objects_path])
    aligned = align_results(
        paths,
        references,
        common_images,
        result_columns=ColumnNames(image_column, results_column),
        reference_columns=ColumnNames(image_column, text_column),
    )
    labels = None
    if objects_path:
        columns = ColumnNames(image_column, label=label_column)
        labels = read_object_labels(objects_path, groups_path, aligned.images, columns)
    scores = score_caption_sets(aligned.results, aligned.references, metrics, tokenize, labels)
    if not scores[0].overall:
        raise UserError("; ".join(_describe_unavailable_metrics(scores[0])))
    for note in dict.fromkeys(aligned.notes + [note for item in scores for note in item.notes]):
        log.warning(note)
    evaluation = Evaluation(
        names=_select_row_names(paths),
        image_count=len(aligned.images),
        scores=scores[0],
        compared=scores[1] if compare else None,
        differences=compare_scores(*scores) if compare else {},
        statistics=[_compute_statistics(captions, scores[0].unit) for captions in aligned.results],
    )
    if per_image_path:
        score_files.write_per_image_scores(per_image_path, aligned, scores)
    if output_path:
        score_files.write_json_output(output_path, evaluation.to_json())
    return evaluation


def _check_outputs(
    guard: OutputGuard, output: str | Path | None, per_image: str | Path | None
) -> tuple[Path | None, Path | None]:
    # A path without a suffix, such as /dev/stdout, gets CSV.
    if per_image and Path(per_image).suffix.lower() not in (".csv", ".json", ""):
        raise UserError(f"--per_image={per_image} has an unknown format; use .csv or .json")
    return (
        guard.check_path(output, score_files.is_scores_file) if output else None,
        guard.check_path(per_image, score_files.is_per_image_file, "--per_image")
        if per_image
        else None,
    )


def _compute_statistics(captions: Sequence[str], unit: TokenUnit) -> dict[str, float]:
    repeated = compute_repetition_share(captions, unit)
    return {**compute_caption_statistics(captions, unit), "repeated": repeated}


def _select_row_names(paths: Sequence[Path]) -> list[str]:
    """Returns the shortest names that are unique."""
    for names in ([path.name for path in paths], list(map(str, paths))):
        if len(set(names)) == len(paths):
            return names
    return ["first", "second"]


def _describe_unavailable_metrics(scores: Scores) -> list[str]:
    return [
        f"{get_metric_title(key)} was not computed: {reason}"
        for key, reason in scores.unavailable.items()
    ]


def _format_difference(key: str, difference: Difference) -> str:
    line = f"{get_metric_title(key):<8}{100 * difference.value:+7.2f}"
    if difference.interval is None:
        return f"{line}  no interval"
    low, high = difference.interval
    direction = "higher" if low > 0 else "lower" if high < 0 else "within chance"
    return f"{line}  [{100 * low:+.2f}, {100 * high:+.2f}]  {direction}"
