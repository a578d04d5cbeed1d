"""Version 1 of `job.json` and `stage.json`, which record neither file names nor checksums."""

import collections
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

from wsuic_tf.core.io.errors import CorruptFileError
from wsuic_tf.core.io.files import compute_file_checksum, compute_fingerprint, read_json
from wsuic_tf.core.io.owned_files import Checksums, list_files

DELETED_SETTINGS = frozenset(
    [
        "consistency.lambda_words",
        "im_caption.latent_lr",
        "im_caption.latent_contrast",
        "im_caption_full.concept_focus",
    ]
)
"""The keys in the inputs of version 1 stages that are no longer settings."""

_MODEL_FILES = ("model.json", "vocabulary.txt", "captioner.safetensors")
_ENCODER_FILE = r"""
    encoder/(
        (config|preprocessor_config|tokenizer|tokenizer_config|special_tokens_map)\.json
        | model(-\d+-of-\d+)?\.safetensors(\.index\.json)?
        | (spiece|tokenizer)\.model
    )"""
_MODEL_FILE = re.compile("|".join([*map(re.escape, _MODEL_FILES), _ENCODER_FILE]), re.VERBOSE)
# Every name that version 1 wrote into a stage directory.
_STAGE_FILE = re.compile(
    rf"""
    model/({_MODEL_FILE.pattern})
    | {_ENCODER_FILE}
    | (network|concepts|val_results)\.json
    | (pairs|sentences|train|pixel_labels)/\d{{5}}\.(tfrecord|index\.npy)
    | pictures/(random|best|worst|attention|concepts|views)\.json
    | (pooled/)?(history\.jsonl|timing\.json|tensorboard/events\.out\.tfevents\..*)
    | (pooled/)?(
        absence_head|backbone|captioner|checkpoint|classifier|decoder|discriminator|graph|head
        |irnet|projection|reader
    )\.safetensors
    """,
    re.VERBOSE,
)
_COLLAPSE_MIN_IMAGES, _COLLAPSE_FRACTION, _MAX_UNSCORED_IMAGES = 10, 0.8, 512
_MAX_CONFIG_BYTES = 100_000
_INVALID_CHECKSUM = "invalid"


def upgrade_job(document: dict[str, Any], path: Path) -> dict[str, Any]:
    config_path = path.with_name("config.yaml")
    is_readable = config_path.is_file() and config_path.stat().st_size < _MAX_CONFIG_BYTES
    settings = config_path.read_text("utf-8", "replace") if is_readable else ""
    model_files = filter(_MODEL_FILE.fullmatch, list_files(path.with_name("model")))
    added: dict[str, Any] = {
        "settings": settings,
        "config_checksum": compute_file_checksum(config_path) if _is_generated(settings) else None,
        "encoder_revisions": {},
        "recipes": yaml.safe_load(Path(__file__).with_name("recipes.yaml").read_bytes()),
        "model_files": sorted(model_files),
    }
    return _add_checksum(added | document)


def upgrade_stage(document: dict[str, Any], path: Path) -> dict[str, Any]:
    """Identifies the stage's files by name. `recover_checksums` supplies their checksums."""
    names = set(filter(_STAGE_FILE.fullmatch, list_files(path.parent)))
    if "statistics" in (results := document.get("results", {})):
        names |= {f"model/{name}" for name in _MODEL_FILES}
        distinct, _ = (float(results["statistics"][key]) for key in ("distinct", "length"))
        results.setdefault("mode_collapse", _detect_mode_collapse(path.parent, distinct))
    if "results" not in document and document["inputs"].get("im_caption.latent_lr"):
        document["inputs"] = {}  # Its checkpoint is of a deleted objective, so the stage restarts.
    return _add_checksum({"files": dict.fromkeys(sorted(names))} | document)


def _add_checksum(document: dict[str, Any]) -> dict[str, Any]:
    content = {key: value for key, value in document.items() if key != "format_version"}
    return {"checksum": compute_fingerprint(content)} | content


def _is_generated(settings: str) -> bool:
    """Whether `settings` is a complete recipe in exactly the layout that version 1 wrote."""
    try:
        if any(isinstance(event, yaml.AliasEvent) for event in yaml.parse(settings)):
            return False
        recipe = yaml.safe_load(settings)
    except yaml.YAMLError, ValueError, RecursionError:
        return False
    is_complete = isinstance(recipe, dict) and {"method", "seed", "matching"} <= recipe.keys()
    return is_complete and yaml.safe_dump(recipe, sort_keys=False, allow_unicode=True) == settings


def _detect_mode_collapse(directory: Path, distinct: float) -> bool:
    if not (path := directory / "val_results.json").exists():
        # At most 512 images were captioned, so this fraction implies one caption for all.
        return 0 < distinct <= 1 / _MAX_UNSCORED_IMAGES
    counts = collections.Counter(entry["caption"] for entry in read_json(path))
    total = counts.total()
    return total >= _COLLAPSE_MIN_IMAGES and max(counts.values()) > _COLLAPSE_FRACTION * total


def has_collapsed_captioner(directory: Path) -> bool:
    """Whether the last finished captioner of the job or stage in `directory` has collapsed."""
    job_path = directory / "job.json"
    for stage in reversed(read_json(job_path)["stages"] if job_path.is_file() else ["."]):
        path = directory / stage / "stage.json"
        if statistics := path.is_file() and read_json(path).get("results", {}).get("statistics"):
            return _detect_mode_collapse(path.parent, statistics["distinct"])
    return False


def recover_checksums(directory: Path, names: Iterable[str], is_published: bool) -> Checksums:
    """Returns the checksums of a version 1 stage's files; that of a damaged file matches nothing.

    Damage shows only where a file's own format reveals it or, if the stage `is_published`, where
    the file differs from its copy in the job's model directory.
    """
    checksums = {}
    for name in names:
        paths = [directory / name]
        if is_published and name.startswith("model/"):
            paths.append(directory.parent / name)
        candidates = {compute_file_checksum(path) for path in paths if _is_well_formed(path)}
        if len(candidates) > 1:
            cause = f"it differs from its copy {paths[1]}"
            raise CorruptFileError(paths[0], cause, "delete the damaged one of the two")
        checksums[name] = next(iter(candidates), None) or _INVALID_CHECKSUM
    return checksums


def _is_well_formed(path: Path) -> bool:
    # `report` imports this module, and must not wait for these.
    import numpy as np
    import safetensors
    import tensorflow as tf

    if not path.is_file():
        return False
    try:
        match path.suffix:
            case ".json":
                json.loads(path.read_bytes())
            case ".jsonl":
                list(map(json.loads, path.read_bytes().splitlines()))
            case ".npy":
                np.load(path)
            case ".safetensors":
                safetensors.safe_open(path, "numpy")
            case ".tfrecord":  # The reader verifies each record's CRC.
                collections.deque(tf.data.TFRecordDataset(str(path)).batch(256), maxlen=0)
    except ValueError, EOFError, safetensors.SafetensorError, tf.errors.DataLossError:
        return False
    return True
