"""Captions images with a trained model, an export, or a TF Serving server.

Usage: wsuic caption [--model=JOB_OR_EXPORT] IMAGE_OR_DIRECTORY ...
       wsuic caption --model=JOB_OR_EXPORT --output=captions.csv DIRECTORY
       wsuic caption --model=JOB_OR_EXPORT --data_dir=DIR --split=val --output=captions.json
       wsuic caption --server=http://localhost:8501 IMAGE_OR_DIRECTORY ...

A text file of image paths can replace a directory. Without --output, each image gets one line on
stdout: its path, a tab and its caption. With a .csv or .jsonl --output, the same command again
captions only new and changed images, and keeps edited rows. Unreadable images are named on stderr
and skipped; the other captions are written, and the exit status is 1.
"""

from absl import flags

from wsuic_tf.core.serving import layout
from wsuic_tf.scripts import caption_flags, command_line

_MODEL = flags.DEFINE_string(
    "model",
    None,
    "A job or model directory, an export or one of its versions, a .tflite file, or "
    "hf://USER/REPO. By default the model that comes with the package.",
)
_SERVER = flags.DEFINE_string(
    "server",
    None,
    "Instead of --model: http://HOST:8501 or grpc://HOST:8500. Add /v1/models/NAME unless the "
    f"model is named {layout.MODEL_NAME}, and /versions/N to pin a version.",
)
_TIMEOUT = flags.DEFINE_float("timeout", layout.TIMEOUT_SECONDS, "Seconds per --server request.")
_DATA_DIR = flags.DEFINE_string("data_dir", None, "Instead of images: a directory from `prepare`.")
_SPLIT = flags.DEFINE_string(
    "split", None, "The split of --data_dir: val (the default), test or train."
)
_OUTPUT = flags.DEFINE_string(
    "output",
    None,
    "A .csv or .jsonl file with a row for each image, or a .json file of COCO results.",
)
_SIDECARS = flags.DEFINE_bool(
    "sidecars", False, "Write photo.txt beside photo.jpg. A file from elsewhere is never replaced."
)
_EMBEDDINGS = flags.DEFINE_bool("embeddings", False, "Add each image's embedding to --output.")
_OVERWRITE = flags.DEFINE_bool(
    "overwrite",
    False,
    "Replace an --output that is unrelated or has another model's rows, but never an input.",
)
_get_caption_options = caption_flags.define_caption_flags()
_PRECISION = command_line.define_precision()


def main(arguments: list[str]) -> None:
    from wsuic_tf.core.serving.captioning import caption_images

    caption_images(
        arguments,
        model=_MODEL.value,
        server=_SERVER.value,
        data_dir=_DATA_DIR.value,
        split=_SPLIT.value,
        output=_OUTPUT.value,
        overwrite=_OVERWRITE.value,
        sidecars=_SIDECARS.value,
        embeddings=_EMBEDDINGS.value,
        precision=_PRECISION.value,
        timeout=_TIMEOUT.value,
        **_get_caption_options(),
    )


if __name__ == "__main__":
    command_line.run_script(main)
