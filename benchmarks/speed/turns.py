"""Runs workers (see `work.serve_timings`) in turns, so that varying load affects all alike."""

import contextlib
import dataclasses
import math
import os
import re
import statistics
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks.common import measure_command
from benchmarks.speed.work import ANSWER


class Timing(NamedTuple):
    seconds: float
    peak_mb: int


@dataclasses.dataclass(frozen=True)
class InterleavedTimer:
    shared_data: Path
    work_dir: Path
    rounds: int
    peer_python: str
    uses_gpu: bool = False

    def build_worker_command(
        self, module: str, kind: str, subject: str = "", variant: str = ""
    ) -> list[str]:
        python = self.peer_python if module.startswith("peer") else sys.executable
        arguments = kind, subject, variant, self.shared_data, self.work_dir
        return [python, "-m", f"benchmarks.speed.{module}", *map(str, arguments)]

    def time_warm(self, workers: Sequence[list[str]]) -> list[Timing]:
        """Each worker's median. The first round warms up, and is not counted."""
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
        timings: list[list[Timing]] = [[] for _ in workers]
        with contextlib.ExitStack() as stack:
            started = [stack.enter_context(subprocess.Popen(line, **pipes)) for line in workers]
            for _ in range(self.rounds + 1):
                for worker, own in zip(started, timings, strict=True):
                    worker.stdin.write("\n")
                    answer = worker.stdout.readline().split()
                    if not answer:
                        raise SystemExit(f"{' '.join(worker.args)} failed")
                    own.append(Timing(float(answer[1]), int(answer[2])))
        return [_compute_median(own[1:]) for own in timings]

    def time_cold(self, commands: Sequence[list[str]]) -> list[Timing]:
        """Each command's median, from its start to its exit."""
        rounds = [[measure_command(command) for command in commands] for _ in range(self.rounds)]
        return [
            _compute_median([Timing(usage.seconds, usage.peak_mb) for usage in own])
            for own in zip(*rounds, strict=True)
        ]


def _compute_median(timings: Sequence[Timing]) -> Timing:
    seconds, peaks = zip(*timings, strict=True)
    return Timing(statistics.median(seconds), max(peaks))


def count_operations(worker: list[str]) -> int:
    """The arithmetic of one warm run, from oneDNN's log of it on the CPU."""
    environment = os.environ | {"ONEDNN_VERBOSE": "1", "CUDA_VISIBLE_DEVICES": "-1"}
    log = subprocess.check_output(worker, input="\n\n", env=environment, text=True)
    return sum(map(_count_logged_operations, log.split(ANSWER)[1].splitlines()))


def _count_logged_operations(line: str) -> int:
    fields = line.split(",")
    if "exec" not in fields:
        return 0
    shape = fields[-2]
    if "matmul" in fields or "gemm_api" in fields:
        left, right = (list(map(int, part.split("x"))) for part in shape.split(":")[:2])
        return 2 * math.prod(left) * right[-1]
    if "convolution" in fields or "inner_product" in fields:
        return 2 * math.prod(map(int, re.findall(r"(?:mb|ic|oc|oh|ow|kh|kw)(\d+)", shape)))
    return 0
