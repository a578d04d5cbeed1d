"""Writes a job's report: scores, curves, captioned photos and warnings, as one HTML page.

Usage: wsuic report --job_dir=J

Training writes it when it ends; this also shows a job that is running or was stopped.
"""

from wsuic_tf.scripts import command_line

_JOB_DIR = command_line.define_required("job_dir", "The job directory, which receives the page.")


def main(arguments: list[str]) -> None:
    command_line.reject_positional_arguments(arguments)
    from wsuic_tf.core.report.page import write_report

    print(write_report(_JOB_DIR.value))


if __name__ == "__main__":
    command_line.run_script(main)
