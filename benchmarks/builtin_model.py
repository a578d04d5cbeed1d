"""Trains the model that comes with the package, and replaces its files except the model card."""

import shutil

from benchmarks.common import create_parser
from benchmarks.tasks import BenchmarkTasks
from wsuic_tf.core.jobs.model_card import CARD_FILE
from wsuic_tf.core.jobs.model_location import (
    BUILTIN_MODEL,
    find_model_directory,
    resolve_model_path,
)

if __name__ == "__main__":
    arguments = create_parser(__doc__).parse_args()
    tasks = BenchmarkTasks(arguments.shared_data, arguments.work_dir)
    job_dir = tasks.train_job("coco_nolabels", "wsuic_builtin", ["seed=0"])
    shutil.copytree(
        find_model_directory(job_dir),
        resolve_model_path(BUILTIN_MODEL),
        ignore=shutil.ignore_patterns(CARD_FILE),
        dirs_exist_ok=True,
    )
