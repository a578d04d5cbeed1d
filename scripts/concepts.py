"""Finds the objects, instance masks and relations in images, with a WS-UIC job's networks.

Usage: wsuic concepts --model=JOB [--output=concepts.json] [--overlays=DIR] IMAGE_OR_DIRECTORY ...

A text file of image paths can replace a directory. Without --output, the JSON goes to stdout.
Unreadable images are named on stderr and skipped; the other results are written, and the exit
status is 1.
"""

from absl import flags

from wsuic_tf.core.io.errors import UserError
from wsuic_tf.scripts import command_line

_MODEL = command_line.define_required("model", "A job directory with a finished classifier stage.")
_OUTPUT = flags.DEFINE_string("output", None, "A JSON file; boxes and masks are in COCO's format.")
_OVERLAYS = flags.DEFINE_string(
    "overlays", None, "A directory for a PNG of each image's activation maps, masks and relations."
)
_OVERWRITE = command_line.define_overwrite()
_PRECISION = command_line.define_precision()


def main(arguments: list[str]) -> None:
    if not arguments:  # `find_concepts` would refuse this only after importing TensorFlow.
        raise UserError("missing IMAGE_OR_DIRECTORY; --help describes the arguments")
    from wsuic_tf.recognition.concepts import find_concepts

    find_concepts(
        arguments,
        model=_MODEL.value,
        output=_OUTPUT.value,
        overlays=_OVERLAYS.value,
        overwrite=_OVERWRITE.value,
        precision=_PRECISION.value,
    )


if __name__ == "__main__":
    command_line.run_script(main)
