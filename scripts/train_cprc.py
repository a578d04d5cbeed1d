"""Trains a captioner from a few captioned images and many uncaptioned ones.

Usage: cprc train --data_dir=D --job_dir=J [--config=NAME|PATH] [--set=KEY=VALUE ...]
"""

from cprc_tf.settings import CprcRecipe
from wsuic_tf.scripts import command_line, training_flags

training_flags.define_flags(CprcRecipe, "cprc, the default; cprc_paper, cprc_siglip, supervised")


def main(arguments: list[str]) -> None:
    options = training_flags.parse_train_options(CprcRecipe, arguments)
    from cprc_tf.pipeline import train

    train(**options)


if __name__ == "__main__":
    command_line.run_script(main)
