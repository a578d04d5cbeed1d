"""Writes a trained model in a self-contained form, which needs no network.

Usage: wsuic export [--model=JOB_DIR] --output=DIR [--format=keras]
       wsuic export [--model=JOB_DIR] --output=FILE.tflite --format=litert [--precision=int8]

saved_model is for TF Serving. Each run adds the next version, DIR/1, DIR/2 and so on. Here
--precision=auto means float32, which runs on any CPU.

litert writes one file for phones, which `caption --model` runs without TensorFlow.
--precision=int8 quantises its encoder.

keras writes DIR as a trainable model directory that includes the encoder, for `caption --model`
and `train --init_from`.
"""

from absl import flags

from wsuic_tf.core.jobs.model_location import BUILTIN_MODEL
from wsuic_tf.core.serving import layout
from wsuic_tf.scripts import caption_flags, command_line

_MODEL = flags.DEFINE_string("model", BUILTIN_MODEL, "A job or model directory, or hf://USER/REPO.")
_OUTPUT = command_line.define_required(
    "output", "The directory to write; for saved_model, TF Serving's base path; for litert, a file."
)
_FORMAT = flags.DEFINE_enum("format", "saved_model", layout.EXPORT_FORMATS, "What to write.")
_get_caption_options = caption_flags.define_caption_flags()
_MAX_IMAGES = flags.DEFINE_integer(
    "max_images",
    layout.MAX_REQUEST_IMAGES,
    "A request with more images is rejected.",
    lower_bound=1,
)
_MAX_PIXELS = flags.DEFINE_integer(
    "max_pixels",
    layout.MAX_SERVED_PIXELS,
    "An image with more pixels is rejected before decoding.",
    lower_bound=1,
)
_PRECISION = command_line.define_precision("int8")
_OVERWRITE = command_line.define_overwrite()


def main(arguments: list[str]) -> None:
    command_line.reject_positional_arguments(arguments)
    from wsuic_tf.core.jobs.caption_options import CaptionOptions

    CaptionOptions.create(**_get_caption_options())  # Fails before TensorFlow is imported.
    from wsuic_tf.core.serving.export import export

    path = export(
        _MODEL.value,
        _OUTPUT.value,
        format=_FORMAT.value,
        precision=_PRECISION.value,
        max_images=_MAX_IMAGES.value,
        max_pixels=_MAX_PIXELS.value,
        overwrite=_OVERWRITE.value,
        **_get_caption_options(),
    )
    print(path)


if __name__ == "__main__":
    command_line.run_script(main)
