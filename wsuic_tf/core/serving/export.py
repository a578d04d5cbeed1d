"""Writes a job's model as a self-contained SavedModel for TF Serving, LiteRT file or directory."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import filelock
import tensorflow as tf

from wsuic_tf.core.distribution.context import resolve_precision
from wsuic_tf.core.encoders.single_image import trace_for_runtime
from wsuic_tf.core.io.console import log
from wsuic_tf.core.io.errors import UserError
from wsuic_tf.core.io.files import write_atomically
from wsuic_tf.core.io.outputs import OutputGuard, expand_path
from wsuic_tf.core.jobs.caption_options import CaptionOptions
from wsuic_tf.core.jobs.job_files import MODEL_FILE
from wsuic_tf.core.jobs.model_location import (
    BUILTIN_MODEL,
    find_model_directory,
    resolve_model_path,
)
from wsuic_tf.core.jobs.stored_model import CaptionModel
from wsuic_tf.core.pixels.decoding import assert_condition, decode_image
from wsuic_tf.core.serving import layout
from wsuic_tf.core.serving.graph import TrainedNetworks
from wsuic_tf.core.serving.litert.conversion import write_litert_file
from wsuic_tf.core.serving.litert.model_file import is_litert_path, is_model_file
from wsuic_tf.core.serving.manifest import Manifest, write_manifest
from wsuic_tf.core.serving.saving import save_model
from wsuic_tf.core.serving.search import SETTINGS_SPEC
from wsuic_tf.core.serving.search_settings import SearchSettings
from wsuic_tf.core.serving.text_graph import format_captions
from wsuic_tf.core.serving.warmup import write_warmup
from wsuic_tf.core.text.vocabulary import Vocabulary

type _ServeFunction = Callable[[tf.Tensor], dict[str, tf.Tensor]]

# TF Serving ignores entries whose names are not numbers.
_LOCK_FILE = ".wsuic-export.lock"


def export(
    model: str | Path = BUILTIN_MODEL,
    output: str | Path | None = None,
    *,
    format: str = "saved_model",
    beam_size: int | None = None,
    num_captions: int | None = None,
    max_length: int | None = None,
    banned_words: str | Iterable[str] | None = None,
    raw_text: bool = False,
    precision: str = "auto",
    max_images: int = layout.MAX_REQUEST_IMAGES,
    max_pixels: int = layout.MAX_SERVED_PIXELS,
    overwrite: bool = False,
) -> Path:
    """Exports the job, model directory or hub repository `model`, and returns the written path.

    `saved_model` adds a version under `output`, which rejects a request of more than `max_images`
    images, or with an image of more than `max_pixels` pixels. Its `auto` precision is float32, as
    the serving hardware is unknown. `keras` writes `output` as a model directory with its encoder.
    `litert` writes the file `output` in float32 or int8; `overwrite` lets it replace another kind.
    """
    options = CaptionOptions.create(
        beam_size=beam_size,
        num_captions=num_captions,
        max_length=max_length,
        banned_words=banned_words,
        raw_text=raw_text,
    )
    if not output:
        raise UserError("output is required: the directory or file to write")
    if format not in layout.EXPORT_FORMATS:
        raise UserError(f"format={format} is invalid; use {' or '.join(layout.EXPORT_FORMATS)}")
    if min(max_images, max_pixels) < 1:
        raise UserError(
            f"max_images ({max_images}) and max_pixels ({max_pixels}) must be at least 1"
        )
    _validate_precision(format, precision)
    source_directory, output_path = _find_source_directory(model), expand_path(output)
    if overwrite and format != "litert":
        raise UserError("overwrite applies only to format=litert")
    if format == "saved_model":
        _check_base_directory(output_path)
        precision = "float32" if precision == "auto" else resolve_precision(precision)
        loaded_model = _load_exportable_model(source_directory, precision, options)
        return _add_version(loaded_model, output_path, precision, max_images, max_pixels)

    if (max_images, max_pixels) != (layout.MAX_REQUEST_IMAGES, layout.MAX_SERVED_PIXELS):
        raise UserError("max_images and max_pixels apply only to format=saved_model")
    if format == "litert":
        guard = OutputGuard([source_directory], overwrite=overwrite)
        guard.check_path(output_path, is_model_file)
    loaded_model = _load_exportable_model(source_directory, "float32", options)
    if format == "litert":
        write_litert_file(loaded_model, output_path, "int8" if precision == "int8" else "float32")
    else:
        save_model(loaded_model, output_path, source_directory, is_export=True)
    log.info("Exported %s", output_path)
    return output_path


def _validate_precision(format: str, precision: str) -> None:
    supported = layout.PRECISIONS_BY_FORMAT[format]
    if precision not in ("auto", *supported):
        raise UserError(
            f"precision={precision} does not apply to format={format}; use {' or '.join(supported)}"
        )


def _add_version(
    model: CaptionModel, base_directory: Path, precision: str, max_images: int, max_pixels: int
) -> Path:
    # No request can exceed these: the graph counts images in int32 and pixels in int64.
    max_images, max_pixels = min(int(max_images), tf.int32.max), min(int(max_pixels), tf.int64.max)
    networks = TrainedNetworks.load_encoder_for(model, precision)
    manifest = Manifest(
        architecture=model.captioner.config.architecture,
        image_size=networks.image_size,
        feature_dim=model.feature_dim,
        beam_size=model.options.beam_size or model.decoding.beam_size,
        precision=precision,
        function_name="generate_captions",
        model_fingerprint=model.compute_fingerprint(),
        options=model.options,
        token_unit=model.vocabulary.unit,
    )
    module = build_module(networks)
    serve = _bind_options(module, manifest, model.vocabulary)
    if manifest.image_size:
        signature = _build_image_signature(serve, manifest.image_size, max_images, max_pixels)
    else:
        signature = _build_feature_signature(serve, manifest.feature_dim, max_images)

    with (
        _reserve_next_version(base_directory) as version_directory,
        write_atomically(version_directory) as staging_directory,
    ):
        # Serving needs no gradients, and tracing them takes longer than the rest.
        options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
        tf.saved_model.save(module, str(staging_directory), {layout.SIGNATURE: signature}, options)
        write_manifest(staging_directory, manifest)
        write_warmup(staging_directory / layout.WARMUP_FILE, manifest, max_pixels)
    log.info("Exported %s in %s", version_directory, precision)
    return version_directory


def build_module(networks: TrainedNetworks) -> tf.Module:
    """A module with `generate_captions(inputs, *search_settings, raw_text)` and `list_words()`.

    The first returns `captions` [B, K], their `score` [B, K], `embedding` [B, F] and
    `confidence` [B].
    The module holds the variables that it reads and no Keras object: a tracked Keras model saves
    each weight twice, and loads in Python but not in TF Serving.
    """
    kernels, vocabulary = networks.model.freeze_kernels(), networks.model.vocabulary

    def generate_captions(inputs: tf.Tensor, *arguments: tf.Tensor) -> dict[str, tf.Tensor]:
        *settings, raw_text = arguments
        with trace_for_runtime(may_use_onednn=True):
            outputs = networks.generate_tokens(inputs, SearchSettings(*settings), kernels)
        return {
            layout.CAPTIONS_OUTPUT: format_captions(vocabulary, outputs.tokens, raw_text),
            layout.SCORE_OUTPUT: outputs.scores,
            layout.EMBEDDING_OUTPUT: outputs.embeddings,
            layout.CONFIDENCE_OUTPUT: outputs.confidence,
        }

    module = tf.Module()
    input_signature = [networks.input_spec, *SETTINGS_SPEC, tf.TensorSpec([], tf.bool)]
    module.generate_captions = tf.function(generate_captions, input_signature, autograph=False)
    module.list_words = tf.function(lambda: tf.constant(vocabulary.words), [], autograph=False)
    module.weights = list(module.generate_captions.get_concrete_function().variables)
    return module


def _bind_options(module: tf.Module, manifest: Manifest, vocabulary: Vocabulary) -> _ServeFunction:
    """Fixes the options, because TF Serving has no optional inputs and cannot batch scalar ones."""
    options = manifest.options
    settings = SearchSettings.from_options(options, manifest.beam_size, vocabulary)
    version = options.format_model_version(str(manifest.model_fingerprint))

    def serve(inputs: tf.Tensor) -> dict[str, tf.Tensor]:
        outputs = module.generate_captions(inputs, *settings, options.raw_text)
        captions = tf.ensure_shape(outputs[layout.CAPTIONS_OUTPUT], [None, settings.caption_count])
        return {
            layout.CAPTION_OUTPUT: captions[:, 0],
            layout.SCORE_OUTPUT: outputs[layout.SCORE_OUTPUT][:, 0],
            layout.CONFIDENCE_OUTPUT: outputs[layout.CONFIDENCE_OUTPUT],
            layout.VERSION_OUTPUT: tf.fill([tf.shape(captions)[0]], version),
        } | ({layout.CAPTIONS_OUTPUT: captions} if options.num_captions else {})

    return serve


def _find_source_directory(model: str | Path) -> Path:
    path = resolve_model_path(model)
    if layout.find_export(path) or is_litert_path(path):
        raise UserError(f"{path} is already an export; give the --job_dir of a finished `train`")
    return find_model_directory(path)


def _check_base_directory(base_directory: Path) -> None:
    if (base_directory.exists() and not base_directory.is_dir()) or any(
        (base_directory / name).exists() for name in (layout.GRAPH_FILE, MODEL_FILE)
    ):
        raise UserError(
            f"{base_directory} cannot hold versions; "
            "give a new directory or an export's base directory"
        )


def _load_exportable_model(
    directory: Path, precision: str, options: CaptionOptions
) -> CaptionModel:
    model = CaptionModel.load(directory, precision)
    if model.mode_collapse:
        raise UserError(
            f"the model in {directory} gives every image the same caption (mode collapse); "
            "train it for more steps or on more data, then export it"
        )
    if model.memory and len(model.memory):
        log.warning(
            "this model holds %d sentences of its training text, which anyone with the export can "
            "read. If they are private, train with --set=keep_sentences=false",
            len(model.memory),
        )
    return dataclasses.replace(model, options=model.options.apply_overrides(options))


@contextlib.contextmanager
def _reserve_next_version(base_directory: Path) -> Iterator[Path]:
    """Yields an unused version path, which no other export can take until the block ends."""
    base_directory.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(base_directory / _LOCK_FILE):
        yield base_directory / str(max(layout.list_versions(base_directory), default=0) + 1)


def _build_image_signature(
    serve: _ServeFunction, size: int, max_images: int, max_pixels: int
) -> tf.types.experimental.PolymorphicFunction:
    def serve_images(image_bytes: tf.Tensor) -> dict[str, tf.Tensor]:
        with _assert_batch_size(image_bytes, max_images):
            pixels = tf.map_fn(
                lambda data: decode_image(data, size, max_pixels),
                image_bytes,
                parallel_iterations=1,  # A request holds one full-resolution image at a time.
                fn_output_signature=tf.TensorSpec([size, size, 3], tf.uint8),
            )
        return serve(pixels)

    spec = tf.TensorSpec([None], tf.string, layout.IMAGE_INPUT)
    return tf.function(serve_images, [spec], autograph=False)


def _build_feature_signature(
    serve: _ServeFunction, feature_dim: int, max_images: int
) -> tf.types.experimental.PolymorphicFunction:
    def serve_features(features: tf.Tensor) -> dict[str, tf.Tensor]:
        region_count = tf.shape(features)[1]
        in_range = tf.reduce_all(tf.abs(features) <= tf.float16.max)  # False for NaN too.
        with (
            _assert_batch_size(features, max_images),
            assert_condition(
                (region_count >= 1) & (region_count <= layout.MAX_REGIONS),
                f"an image takes 1 to {layout.MAX_REGIONS} regions",
            ),
            assert_condition(in_range, "the features must be finite and within float16's range"),
        ):
            return serve(tf.identity(features))

    spec = tf.TensorSpec([None, None, feature_dim], tf.float32, layout.FEATURE_INPUT)
    return tf.function(serve_features, [spec], autograph=False)


def _assert_batch_size(
    batch: tf.Tensor, max_images: int
) -> contextlib.AbstractContextManager[None]:
    batch_size = tf.shape(batch)[0]
    return assert_condition(
        (batch_size >= 1) & (batch_size <= max_images), f"a request takes 1 to {max_images} images"
    )
