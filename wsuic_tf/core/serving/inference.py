"""Captioning in this process, with a job, a model directory or an export."""

import dataclasses
import functools
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError

from wsuic_tf.core.distribution.context import DistributionContext
from wsuic_tf.core.encoders.single_image import is_single_image_slow
from wsuic_tf.core.io.errors import CorruptFileError, UserError
from wsuic_tf.core.io.outputs import expand_path
from wsuic_tf.core.jobs.caption_options import CaptionOptions
from wsuic_tf.core.jobs.model_location import find_model_directory, resolve_model_path
from wsuic_tf.core.jobs.stored_model import CaptionModel
from wsuic_tf.core.layers.dense import Kernels
from wsuic_tf.core.pixels.decoding import decode_image, trace_decoder
from wsuic_tf.core.serving import layout
from wsuic_tf.core.serving.graph import NetworkOutputs, TrainedNetworks
from wsuic_tf.core.serving.inputs import stack_regions
from wsuic_tf.core.serving.local_predictor import ImageDecoder, LocalPredictor, build_prediction
from wsuic_tf.core.serving.manifest import (
    CORRUPTION_REMEDY,
    compute_export_fingerprint,
    read_verified_manifest,
)
from wsuic_tf.core.serving.predictor import Prediction, translate_graph_error
from wsuic_tf.core.serving.saving import save_model
from wsuic_tf.core.serving.search_settings import SearchSettings
from wsuic_tf.core.text.vocabulary import SPECIALS, Vocabulary

# XLA compiles once per input shape, so batches and region counts are padded up to these.
_BATCH_BUCKETS = (1, 4, 16)
_MIN_REGION_BUCKET = 16
_MAX_CACHED_FUNCTIONS = 8


def load(path: str | Path, precision: str = "auto") -> LocalPredictor:
    """The part of `loading.load` that needs TensorFlow: every model that is a directory."""
    directory = resolve_model_path(path)
    context = DistributionContext.create_local(precision)
    if version_directory := layout.find_export(directory):
        return ExportPredictor(version_directory, precision)
    return KerasPredictor(find_model_directory(directory), context)


class TensorFlowPredictor(LocalPredictor):
    batch_size = _BATCH_BUCKETS[-1]

    def _create_image_decoder(self, image_size: int) -> ImageDecoder:
        decode = trace_decoder(lambda data: decode_image(data, image_size))

        def decode_or_raise(data: bytes) -> np.ndarray:
            try:
                return decode(data)
            except tf.errors.InvalidArgumentError as error:
                raise translate_graph_error(error.message) from None

        return decode_or_raise

    def _stack_inputs(self, batch: Sequence[np.ndarray]) -> np.ndarray:
        return stack_regions(batch) if self.region_dim else np.stack(batch)


class ExportPredictor(TensorFlowPredictor):
    """Runs one version of an export."""

    def __init__(self, directory: Path, precision: str) -> None:
        self.manifest = read_verified_manifest(directory)
        self._validate_precision(directory, precision, self.manifest.precision)
        super().__init__(self.manifest.image_size, self.manifest.feature_dim, self.manifest.options)
        self._directory = directory
        self._module = _load_saved_model(directory)
        self._generate_captions = getattr(self._module, self.manifest.function_name)
        self._takes_options = self.has_embeddings = self.manifest.model_fingerprint is not None
        self._get_settings = functools.lru_cache(_MAX_CACHED_FUNCTIONS)(self._build_settings)

    def resolve_options(self, options: CaptionOptions) -> CaptionOptions:
        unsupported = sorted(options.get_changes().keys() - {"beam_size", "raw_text"})
        if unsupported and not self._takes_options:
            raise UserError(
                f"{self._directory} is from a release without {unsupported[0]}; "
                "export the model again"
            )
        return super().resolve_options(options)

    def _compute_fingerprint(self) -> str:
        return self.manifest.model_fingerprint or compute_export_fingerprint(self._directory)

    def _build_settings(self, options: CaptionOptions) -> SearchSettings:
        words = self._module.list_words().numpy()[len(SPECIALS) :] if options.banned_words else ()
        vocabulary = Vocabulary(map(bytes.decode, words), self.manifest.token_unit)
        return SearchSettings.from_options(options, self.manifest.beam_size, vocabulary)

    def _predict_batch(
        self, batch: Sequence[np.ndarray], options: CaptionOptions
    ) -> list[Prediction]:
        # The graphs of release 0.1.0 do not pad a single image themselves.
        is_unpadded = len(batch) == 1 and not self._takes_options
        if is_unpadded and is_single_image_slow(self.manifest.precision):
            return self._predict_batch([*batch, *batch], options)[:1]
        inputs, settings = self._stack_inputs(batch), self._get_settings(options)
        if not self._takes_options:
            outputs = self._generate_captions(inputs, np.int32(settings.beam_size))
            return [Prediction(text.decode()) for text in outputs[layout.CAPTION_OUTPUT].numpy()]
        outputs = self._generate_captions(inputs, *map(np.int32, settings), options.raw_text)
        texts, embeddings = outputs[layout.CAPTIONS_OUTPUT], outputs[layout.EMBEDDING_OUTPUT]
        columns = texts.numpy(), embeddings.numpy(), outputs[layout.CONFIDENCE_OUTPUT].numpy()
        return [
            build_prediction(map(bytes.decode, row), embedding, confidence, options)
            for row, embedding, confidence in zip(*columns, strict=True)
        ]


class KerasPredictor(TensorFlowPredictor):
    """Runs the Keras models of a model directory.

    Decoding reads a snapshot of the captioner's weights, cast and laid out once. The weights can
    change only after `.captioner` has been accessed, so from then on it reads the live variables.
    """

    def __init__(self, directory: Path, context: DistributionContext) -> None:
        model = CaptionModel.load(directory, context.precision)
        self._networks = TrainedNetworks.load_encoder_for(model, context.precision)
        super().__init__(self._networks.image_size, model.feature_dim, model.options)
        self._directory = directory.absolute()
        self._jit_compile = context.jit_compile
        self._kernels: Kernels | None = None
        self._get_function = functools.lru_cache(_MAX_CACHED_FUNCTIONS)(self._build_function)
        self._initial_checksums: dict[str, int] = {}

    @property
    def encoder(self) -> keras.Model | None:
        if (
            encoder := self._networks.encoder
        ) is not None and "encoder" not in self._initial_checksums:
            self._initial_checksums["encoder"] = _compute_weights_checksum(encoder)
        return encoder

    @property
    def captioner(self) -> keras.Model:
        model = self._networks.model
        if "captioner" not in self._initial_checksums:
            self._initial_checksums["captioner"] = _compute_weights_checksum(model.captioner)
            self._kernels = {}
            self._get_function.cache_clear()
        return model.captioner

    @property
    def vocabulary(self) -> Vocabulary:
        return self._networks.model.vocabulary

    def save(self, directory: str | Path) -> Path:
        if self._has_changed("encoder"):
            raise UserError(
                "the encoder's weights have changed, and a model directory stores only the "
                "pretrained encoder; train only `.captioner`, or call `.encoder.save('x.keras')`"
            )
        model = self._networks.model
        if model.mode_collapse and self._has_changed("captioner"):
            model = dataclasses.replace(model, mode_collapse=False)  # It described the old weights.
        return save_model(model, expand_path(directory), self._directory)

    def _has_changed(self, name: str) -> bool:
        checksum = self._initial_checksums.get(name)
        return checksum is not None and checksum != _compute_weights_checksum(getattr(self, name))

    def _compute_fingerprint(self) -> str:
        return self._networks.model.compute_fingerprint()

    def _predict_batch(
        self, batch: Sequence[np.ndarray], options: CaptionOptions
    ) -> list[Prediction]:
        inputs = self._stack_inputs(batch)
        function = self._get_function(options.model_copy(update={"raw_text": False}))
        outputs = function(pad_to_buckets(inputs) if self._jit_compile else inputs)
        to_text = self.vocabulary.decode if options.raw_text else self.vocabulary.format_caption
        columns = outputs.tokens, outputs.embeddings, outputs.confidence
        return [
            build_prediction(map(to_text, rows), embedding, confidence, options)
            for rows, embedding, confidence in zip(
                *(each.numpy()[: len(batch)] for each in columns), strict=True
            )
        ]

    def _build_function(self, options: CaptionOptions) -> Callable[[np.ndarray], NetworkOutputs]:
        """The numeric part, from inputs to tokens. XLA supports no strings."""
        networks, model = self._networks, self._networks.model
        if self._kernels is None:
            self._kernels = model.freeze_kernels()
        kernels = self._kernels
        settings = SearchSettings.from_options(options, model.decoding.beam_size, model.vocabulary)
        function = tf.function(
            lambda inputs: networks.generate_tokens(inputs, settings, kernels),
            autograph=False,
            jit_compile=self._jit_compile,
        )
        return function.get_concrete_function(networks.input_spec)


def pad_to_buckets(inputs: np.ndarray) -> np.ndarray:
    """Zero-pads pixels [B, S, S, 3] or regions [B, N, D]: B to a bucket, N to a power of 2."""
    padding = [(0, 0)] * inputs.ndim
    padding[0] = (0, min(size for size in _BATCH_BUCKETS if size >= len(inputs)) - len(inputs))
    if inputs.ndim == 3:
        region_count = inputs.shape[1]
        bucket = max(_MIN_REGION_BUCKET, 1 << (region_count - 1).bit_length())
        padding[1] = (0, bucket - region_count)
    return np.pad(inputs, padding)


def _compute_weights_checksum(network: keras.Model) -> int:
    values = (weight.numpy().tobytes() for weight in network.weights)
    return functools.reduce(lambda checksum, data: zlib.crc32(data, checksum), values, 0)


def _load_saved_model(directory: Path) -> tf.Module:
    try:
        return tf.saved_model.load(str(directory))
    except tf.errors.ResourceExhaustedError:
        raise
    except (OSError, IndexError, RuntimeError, ValueError, DecodeError, tf.errors.OpError) as error:
        in_variables = isinstance(error, tf.errors.OpError | IndexError) or "variables/" in str(
            error
        )
        path = directory / (layout.VARIABLES_DATA_FILE if in_variables else layout.GRAPH_FILE)
        raise CorruptFileError(path, "TensorFlow cannot load it", CORRUPTION_REMEDY) from error
