"""Every subcommand through each of its interfaces, on a small input and a large one."""

import re
import sys
from collections.abc import Iterator

from benchmarks.speed.subcommands import INPUT_SIZES, BenchmarkCases, write_inputs
from benchmarks.speed.turns import InterleavedTimer, Timing
from benchmarks.tasks import BenchmarkTasks

# TensorFlow's import with the garbage collector set as our commands set it, which is faster.
_IMPORT_TENSORFLOW = "import gc; gc.set_threshold(50_000); import tensorflow; gc.freeze()"


def _format_timing(timing: Timing) -> str:
    return f"{timing.seconds:.3g} s, {timing.peak_mb} MB"


def measure_interfaces(
    tasks: BenchmarkTasks, timer: InterleavedTimer, only: str
) -> Iterator[dict[str, object]]:
    """A command is timed from its start; Python and the exports are loaded and warm."""
    write_inputs(tasks)
    cases = BenchmarkCases(tasks)
    for subcommand, sizes in INPUT_SIZES.items():
        for size in sizes if re.search(only, subcommand) else ():
            (command,) = timer.time_cold([cases.build_command(subcommand, size)])
            kinds = ["python", *["saved_model", "litert"] * (subcommand == "caption")]
            workers = [
                timer.build_worker_command("subcommands", kind, subcommand, size) for kind in kinds
            ]
            python, *served = timer.time_warm(workers)
            yield {
                "Subcommand": f"`{subcommand}`",
                "Input": size,
                "Command line": _format_timing(command),
                "Python": _format_timing(python),
                "SavedModel": _format_timing(served[0]) if served else "",
                "LiteRT": _format_timing(served[1]) if served else "",
            }


def measure_latencies(
    tasks: BenchmarkTasks, timer: InterleavedTimer
) -> Iterator[dict[str, object]]:
    size = INPUT_SIZES["caption"][0]
    commands = [
        BenchmarkCases(tasks).build_command("caption", size),
        [sys.executable, "-c", _IMPORT_TENSORFLOW],
    ]
    workers = [
        timer.build_worker_command("subcommands", kind, "caption", size)
        for kind in ("saved_model", "encoder")
    ]
    pairs = {
        "Cold start / importing TensorFlow": timer.time_cold(commands),
        "Warm request to an export / its encoder": timer.time_warm(workers),
    }
    for title, (total, baseline) in pairs.items():
        yield {
            "One photo": title,
            "Seconds": f"{total.seconds:.3g} / {baseline.seconds:.3g}",
            "Difference": total.seconds - baseline.seconds,
            "Ratio": total.seconds / baseline.seconds,
        }
