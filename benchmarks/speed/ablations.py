"""Times each speed optimisation against the plain implementation, interleaved in one process."""

import contextlib
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import keras
import tensorflow as tf

from benchmarks.speed import ours, work
from wsuic_tf.core.captioners import decoding
from wsuic_tf.core.jobs import stored_model
from wsuic_tf.core.layers import recurrence
from wsuic_tf.core.training import cross_entropy, optimizer


def _compute_builtin_losses(logits: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
    return tf.nn.sparse_softmax_cross_entropy_with_logits(targets, logits)


_ABLATIONS = {
    "LSTM-512 cross-entropy with Keras's Adam in place of `FusedAdam`": (
        "lstm",
        ours.build_cross_entropy_step,
        [(optimizer, "FusedAdam", keras.optimizers.Adam)],
    ),
    "LSTM-512 cross-entropy with TensorFlow's softmax loss": (
        "lstm",
        ours.build_cross_entropy_step,
        [(cross_entropy, "compute_softmax_losses", _compute_builtin_losses)],
    ),
    "AoANet cross-entropy with products for the padding": (
        "aoanet",
        ours.build_cross_entropy_step,
        [(recurrence, "is_compiling", lambda: True)],
    ),
    "LSTM-512 beam 3 without kernels prepared outside the loop": (
        "lstm",
        ours.build_beam_search,
        [(module, "prepare_decoding_kernels", lambda _: {}) for module in (decoding, stored_model)],
    ),
}


def measure_ablations(rounds: int) -> Iterator[dict[str, object]]:
    for title, (architecture, build_run, patches) in _ABLATIONS.items():
        arguments = work.WorkerArguments(architecture, "auto", Path(), Path())
        optimized = build_run(arguments)
        optimized()
        with contextlib.ExitStack() as stack:
            for patch in patches:
                stack.enter_context(mock.patch.object(*patch))
            plain = build_run(arguments)
            plain()  # The patches apply while it is traced.
        seconds: list[list[float]] = [[], []]
        for _ in range(rounds):
            for run, timings in zip((optimized, plain), seconds, strict=True):
                start = time.perf_counter()
                run()
                timings.append(time.perf_counter() - start)
        optimized_seconds, plain_seconds = map(statistics.median, seconds)
        yield {"Work": title, "Time": f"{plain_seconds / optimized_seconds:.2f}x"}
