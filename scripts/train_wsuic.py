"""Trains a captioner from images, unpaired sentences and image-level labels.

Usage: wsuic train --data_dir=D --job_dir=J [--config=NAME|PATH] [--set=KEY=VALUE ...]
"""

from wsuic_tf.scripts import command_line, training_flags
from wsuic_tf.settings import WsuicRecipe

training_flags.define_flags(
    WsuicRecipe,
    "by default wsuic with labels, and wsuic_siglip without; wsuic_paper, wsuic_dino",
)


def main(arguments: list[str]) -> None:
    options = training_flags.parse_train_options(WsuicRecipe, arguments)
    from wsuic_tf.pipeline import train

    train(**options)


if __name__ == "__main__":
    command_line.run_script(main)
