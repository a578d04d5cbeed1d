"""Our time beside the peers', and as a share of the CPU's matrix-product rate."""

import math
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.common import build_command
from benchmarks.speed import work
from benchmarks.speed.turns import InterleavedTimer, Timing, count_operations
from wsuic_tf.core.distribution.hardware import cpu_has_bfloat16

WITH_A_PEER = {
    "AoANet cross-entropy step": ("cross_entropy", "aoanet"),
    "LSTM-512 cross-entropy step": ("cross_entropy", "lstm"),
    "Transformer cross-entropy step": ("cross_entropy", "transformer"),
    "AoANet self-critical step": ("self_critical", "aoanet"),
    "LSTM-512 self-critical step": ("self_critical", "lstm"),
    "AoANet beam 3": ("beam", "aoanet"),
    "LSTM-512 beam 3": ("beam", "lstm"),
    "Transformer beam 3": ("beam", "transformer"),
    **{f"Encoding, {family}": ("encode", family) for family in work.ENCODERS},
    "Photos to captions, `wsuic`": ("caption", "inception"),
}
WITHOUT_A_PEER = {
    "Adversarial, 10 steps": ("step", "adversarial"),
    "CPRC, 10 steps": ("step", "cprc"),
    "IRNet, 10 steps": ("step", "irnet"),
    "GNN-BR, 10 steps": ("step", "relations"),
    "Matching": ("matching", ""),
}


def _format_rate_share(result: int, ours: Timing, products: Timing) -> str:
    rate, limit = result / ours.seconds, work.PRODUCT_OPERATIONS / products.seconds
    return f"{rate / limit:.0%} of {limit / 1e9:.0f}"


def build_row(
    title: str, ours: Timing, peer: Timing, tuned: Timing | None = None, share: str = ""
) -> dict[str, object]:
    return {
        "Work": title,
        "Ours, s": ours.seconds,
        "Peer, s": peer.seconds,
        "Ratio": f"{peer.seconds / ours.seconds:.1f}x",
        "To the tuned peer": f"{tuned.seconds / ours.seconds:.1f}x" if tuned else "",
        "Share of GFLOP/s": share,
        "Peak MB, ours / peer": f"{ours.peak_mb} / {peer.peak_mb}",
    }


def compare_with_peers(timer: InterleavedTimer, only: str) -> Iterator[dict[str, object]]:
    for title, (kind, subject) in WITH_A_PEER.items():
        if not re.search(only, title):
            continue
        worker = timer.build_worker_command("ours", kind, subject, "auto")
        # Tuning is bfloat16, fused Adam and channels last; otherwise it is the peer as shipped.
        tunable = cpu_has_bfloat16() or timer.uses_gpu or subject in ("inception", "resnet")
        tunable |= kind in ("cross_entropy", "self_critical")
        peers = [
            timer.build_worker_command("peers", kind, subject, how)
            for how in ["", *["tuned"] * tunable]
        ]
        limit = timer.build_worker_command("ours", "products", "", "auto")
        products, ours, shipped, *tuned = timer.time_warm([limit, worker, *peers])
        result = count_operations(worker)
        yield build_row(
            title, ours, shipped, *tuned, share=_format_rate_share(result, ours, products)
        )
    if re.search(only, "Metrics") and not timer.uses_gpu:
        yield from _compare_metrics(timer)


def _compare_metrics(timer: InterleavedTimer) -> Iterator[dict[str, object]]:
    sides = [
        timer.build_worker_command(side, "metrics") for side in ("our_metrics", "peer_metrics")
    ]
    yield build_row("Metrics, 5,000 images", *timer.time_warm(sides))
    with tempfile.TemporaryDirectory() as temporary:
        files = work.write_scored_captions(timer.shared_data, Path(temporary))
        peer = [timer.peer_python, "-m", "benchmarks.speed.peer_metrics", *map(str, files.values())]
        yield build_row(
            "Metrics, the whole command",
            *timer.time_cold([build_command("evaluate", **files), peer]),
        )


def compare_with_hardware(timer: InterleavedTimer, only: str) -> Iterator[dict[str, object]]:
    for title, (kind, subject) in WITHOUT_A_PEER.items():
        if re.search(only, title):
            precision = "float32" if kind == "matching" else "auto"
            worker = timer.build_worker_command("steps", kind, subject, precision)
            products, ours = timer.time_warm(
                [timer.build_worker_command("ours", "products", "", precision), worker]
            )
            result = (
                2 * math.prod(work.MATCHING) if kind == "matching" else count_operations(worker)
            )
            yield {
                "Work": title,
                "Seconds": ours.seconds,
                "Share of GFLOP/s": _format_rate_share(result, ours, products),
                "Peak MB": ours.peak_mb,
            }
