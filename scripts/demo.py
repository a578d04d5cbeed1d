"""Trains WS-UIC on synthetic scenes, with no image-caption pairs, and captions new scenes.

Usage: wsuic demo [--job_dir=J]
"""

import functools

from absl import flags

from wsuic_tf.scripts import command_line

_JOB_DIR = flags.DEFINE_string("job_dir", "runs/wsuic-demo", "The output directory.")
_PRECISION = command_line.define_precision()


def main(arguments: list[str]) -> None:
    command_line.reject_positional_arguments(arguments)
    from wsuic_tf.demo.runner import run_demo
    from wsuic_tf.pipeline import train

    precision = _PRECISION.value
    train_function = functools.partial(train, config="wsuic_demo", precision=precision)
    run_demo(train_function, _JOB_DIR.value, precision=precision)


if __name__ == "__main__":
    command_line.run_script(main)
