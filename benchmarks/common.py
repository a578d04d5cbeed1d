"""What the benchmarks share: their directories, tables and measured subprocesses."""

import argparse
import json
import resource
import subprocess
import sys
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple


def create_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--shared_data", type=Path, default=Path("../shared/data"))
    parser.add_argument("--work_dir", type=Path, default=Path("runs/benchmarks"))
    return parser


def print_table(rows: Iterable[Mapping[str, object]]) -> None:
    """Markdown, a row at a time, since each may take minutes."""
    columns: list[str] = []
    for row in rows:
        if not columns:
            columns = list(row)
            print("\n|", " | ".join(columns), "|\n" + "|---" * len(columns) + "|")
        values = (row.get(column, "") for column in columns)
        cells = (f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in values)
        print("|", " | ".join(cells), "|", flush=True)


def build_command(script: str, *arguments: object, **flags: object) -> list[str]:
    """The command line of one of `scripts/`."""
    named = [f"--{name}={value}" for name, value in flags.items()]
    return [sys.executable, "-m", f"wsuic_tf.scripts.{script}", *named, *map(str, arguments)]


class Usage(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_mb: int


def measure_command(command: list[str]) -> Usage:
    """Runs a command, which must succeed.

    A small process starts it, because a child's peak memory begins at its parent's.
    """
    result = subprocess.run([sys.executable, __file__, *command], capture_output=True, text=True)
    if result.returncode:
        raise SystemExit(f"{' '.join(command)} failed:\n{result.stderr}")
    return Usage(*json.loads(result.stdout))


if __name__ == "__main__":
    start = time.perf_counter()
    subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
    seconds, used = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
    print(json.dumps(Usage(seconds, used.ru_utime + used.ru_stime, used.ru_maxrss // 1024)))
