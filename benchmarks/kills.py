"""Kills prepare, training and export at random moments, and compares with an uninterrupted run."""

import random
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import tensorflow as tf

from benchmarks.common import build_command, create_parser, measure_command, print_table
from tests.tiny_encoders import write_resnet
from tests.tiny_jobs import (
    assert_same_weights,
    build_tiny_overrides,
    format_flags,
    read_stage_weights,
)
from wsuic_tf.core.jobs.job_files import read_finished_results
from wsuic_tf.demo.synthetic_dataset import write_scenes


def build_commands(temporary: Path, run: str) -> dict[str, list[str]]:
    scenes, data, job = temporary / "scenes", temporary / run / "data", temporary / run / "job"
    files = {name: scenes / f"{name}.csv" for name in ("objects", "relations", "val_captions")}
    files |= {"images": scenes / "train", "val_images": scenes / "val"}
    settings = build_tiny_overrides(
        "wsuic", temporary / "encoder", max_steps=30, save_checkpoint_steps=10
    )
    return {
        "prepare": build_command(
            "prepare", data_dir=data, sentences=scenes / "sentences.txt", **files
        ),
        "train": build_command("train_wsuic", *format_flags(settings), data_dir=data, job_dir=job),
        "export": build_command("export", model=job, output=temporary / run / "export"),
    }


def kill_after_timeout(command: list[str], seconds: float) -> bool:
    """False if the command finished first."""
    try:
        subprocess.run(command, capture_output=True, check=True, timeout=seconds)
    except subprocess.TimeoutExpired:  # `run` has sent SIGKILL.
        return True
    return False


def read_exported_weights(run: Path) -> list[np.ndarray]:
    newest = max(run.glob("export/[0-9]*"), key=lambda path: int(path.name))
    reader = tf.train.load_checkpoint(str(newest / "variables" / "variables"))
    return [reader.get_tensor(n) for n in sorted(reader.get_variable_to_shape_map()) if "/" in n]


def main(temporary: Path, kills: int) -> None:
    write_scenes(temporary / "scenes", 300, 20, size=64)
    write_resnet(temporary / "encoder")
    start_up = measure_command([sys.executable, "-c", "import tensorflow"]).seconds
    seconds = {
        name: measure_command(line).seconds
        for name, line in build_commands(temporary, "uninterrupted").items()
    }
    rng, job, rows = random.Random(0), temporary / "interrupted" / "job", []
    for name, command in build_commands(temporary, "interrupted").items():
        # Work that survives adds up, so the kills of training are spread over its whole length.
        count = kills - 2 * (kills // 8) if name == "train" else kills // 8
        window = (seconds[name] - start_up) * (1.5 / count if name == "train" else 0.6)
        locations = []
        for _ in range(count):
            if kill_after_timeout(command, start_up + rng.uniform(0, window)):
                begun = sorted(job.glob("*/stage.json"), key=lambda path: path.stat().st_mtime)
                locations.append(begun[-1].parent.name if begun and name == "train" else name)
        measure_command(command)
        rows.append(
            {"Command": name, "Kills": len(locations), "In": ", ".join(dict.fromkeys(locations))}
        )
    print_table(rows)
    trained = [name for name in read_finished_results(job) if read_stage_weights(job / name)]
    for name in trained:
        assert_same_weights(job / name, temporary / "uninterrupted" / "job" / name)
    np.testing.assert_equal(
        *(read_exported_weights(temporary / run) for run in ("interrupted", "uninterrupted"))
    )
    print(f"\nThe weights of {len(trained)} stages and of the export are identical, bit for bit.")


if __name__ == "__main__":
    options = create_parser(__doc__)
    options.add_argument("--kills", type=int, default=24)
    with tempfile.TemporaryDirectory() as directory:
        main(Path(directory), options.parse_args().kills)
