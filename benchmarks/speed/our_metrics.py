"""The metrics benchmark for this package, in a process without TensorFlow."""

from benchmarks.speed import work
from wsuic_tf.core.metrics.scores import score_captions


def build_metrics_run(arguments: work.WorkerArguments) -> work.Run:
    images = work.read_scored_captions(arguments.shared_data)
    return lambda: score_captions([texts[0] for texts in images], [texts[1:] for texts in images])


if __name__ == "__main__":
    work.serve_timings({"metrics": build_metrics_run})
