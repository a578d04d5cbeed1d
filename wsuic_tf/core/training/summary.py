"""The summary that ends a training run."""

import shlex

from wsuic_tf.core.io.console import log
from wsuic_tf.core.io.errors import UserError
from wsuic_tf.core.jobs.job import Job
from wsuic_tf.core.jobs.job_files import Results, is_report_replaceable, read_finished_records
from wsuic_tf.core.jobs.published_model import find_model_stage
from wsuic_tf.core.metrics.scores import format_table
from wsuic_tf.core.report.diagnosis import describe_mode_collapse
from wsuic_tf.core.report.page import write_report


def write_training_summary(job: Job, short_run_reason: str | None = None) -> Results:
    """Writes the report and logs the scores. Returns the results of each finished stage.

    Raises UserError if the job's model gives nearly every image the same caption, unless the run
    was deliberately shortened, which `short_run_reason` describes.
    """
    records = read_finished_records(job.directory)
    results = {name: record["results"] for name, record in records.items()}
    model_stage = find_model_stage(records)
    collapse = describe_mode_collapse(results, model_stage) if model_stage else None
    if job.distribution.is_chief:
        if scores := {name: each["scores"] for name, each in results.items() if "scores" in each}:
            log.info("\nOn the validation images\n%s\n", format_table(scores))
        if is_report_replaceable(job.directory):
            log.info("The report is %s", write_report(job.directory))
        else:
            log.warning("no report was written: report.html in %s is another file", job.directory)
        if short_run_reason:
            log.info("This was a short run (%s), not the full recipe", short_run_reason)
        if collapse and short_run_reason:
            log.warning("%s", collapse)
        if model_stage and not collapse:
            model_flag = shlex.quote(f"--model={job.directory}")
            log.info("Caption photos with: wsuic caption %s PHOTO_OR_DIRECTORY", model_flag)
    if collapse and not short_run_reason:
        raise UserError(f"{collapse}; then train again with --overwrite, which keeps valid stages")
    return results
