"""Names and files shared by exports, their loader and the client. Does not import TensorFlow."""

from pathlib import Path

from wsuic_tf.core.jobs.job_files import JOB_FILE, MODEL_DIRECTORY, MODEL_FILE

PRECISIONS_BY_FORMAT = {
    "saved_model": ("float32", "bfloat16", "float16"),
    "litert": ("float32", "int8"),
    "keras": ("float32",),
}
EXPORT_FORMATS = tuple(PRECISIONS_BY_FORMAT)

SIGNATURE = "serving_default"
IMAGE_INPUT, FEATURE_INPUT = "image_bytes", "features"
CAPTION_OUTPUT, SCORE_OUTPUT = "caption", "score"
CAPTIONS_OUTPUT, VERSION_OUTPUT, EMBEDDING_OUTPUT = "captions", "model_version", "embedding"
CONFIDENCE_OUTPUT = "confidence"
MODEL_NAME = "captioner"
"""The model's name in configs/serving, and therefore the client's default."""

MAX_REQUEST_IMAGES = 32
MAX_SERVED_PIXELS = 52_000_000  # Just above the photos of 50-megapixel phones.
MAX_REGIONS = 1024
TIMEOUT_SECONDS = 60.0

GRAPH_FILE = "saved_model.pb"
VARIABLES_DATA_FILE = "variables/variables.data-00000-of-00001"
MANIFEST_FILE = "assets.extra/wsuic.json"
WARMUP_FILE = "assets.extra/tf_serving_warmup_requests"


def list_versions(base_directory: Path) -> dict[int, Path]:
    """The entries that TF Serving treats as versions: all whose name is a number."""
    entries = base_directory.iterdir() if base_directory.is_dir() else ()
    return {int(entry.name): entry for entry in entries if entry.name.isdecimal()}


def find_export(path: Path) -> Path | None:
    """Returns `path` if it is one version of an export, or else the highest version under it.

    A job or model directory is never an export, even if `export --output` wrote versions into it.
    """
    if any(
        (path / name).is_file()
        for name in (JOB_FILE, MODEL_FILE, Path(MODEL_DIRECTORY, MODEL_FILE))
    ):
        return None
    newest_first = [entry for _, entry in sorted(list_versions(path).items(), reverse=True)]
    return next(filter(_is_export_version, [path, *newest_first]), None)


def _is_export_version(directory: Path) -> bool:
    """Either file suffices, so that a damaged version is reported instead of skipped."""
    return (directory / GRAPH_FILE).is_file() or (directory / MANIFEST_FILE).is_file()
