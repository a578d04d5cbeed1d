"""The feature cache: a frozen encoder runs once for each distinct image or sentence."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import tensorflow as tf

from wsuic_tf.core.distribution.context import DistributionContext
from wsuic_tf.core.encoders.conversion.siglip import load_tokenizer, read_text_format
from wsuic_tf.core.encoders.language_check import require_english
from wsuic_tf.core.encoders.litert.int8_encoder import convert_to_int8
from wsuic_tf.core.encoders.loading import EncoderSource, load_text_checkpoint, load_text_encoder
from wsuic_tf.core.encoders.text_padding import (
    CALIBRATION_SENTENCES,
    ReducedTextEncoder,
    round_prefix_length,
)
from wsuic_tf.core.io.arrays import sample_evenly
from wsuic_tf.core.io.errors import UserError
from wsuic_tf.core.io.examples import Row
from wsuic_tf.core.io.files import compute_fingerprint
from wsuic_tf.core.io.records import RecordTable
from wsuic_tf.core.io.threads import DECODING_THREADS, map_with_prefetch
from wsuic_tf.core.jobs.keyed_store import KeyedStore
from wsuic_tf.core.pixels.decoding import decode_image, trace_decoder
from wsuic_tf.core.settings import EncoderConfig

if TYPE_CHECKING:
    from wsuic_tf.core.data.dataset import Split

FEATURE_REVISION = 1
"""Part of every directory's key. Increment it when decoding or a network's outputs change."""

_IMAGE_BATCH_SIZE, _IMAGE_SHARD_ROWS = 16, 256
_SENTENCE_BATCH_SIZE, _SENTENCE_SHARD_ROWS = 16, 1024
_LANGUAGE_SAMPLE_SIZE = 1000
_FLOAT16_MAX = float(np.finfo(np.float16).max)

type _Network = Callable[[np.ndarray], dict[str, tf.Tensor]]


@dataclasses.dataclass(frozen=True)
class View:
    """An augmented copy of each image. `name` is its cache key, so each transform needs its own."""

    name: str
    transform: Callable[[tf.Tensor, tf.Tensor], tf.Tensor]
    """(uint8 [S, S, 3], seed int64 [2]) -> uint8 [S, S, 3]; it is traced."""


@dataclasses.dataclass(frozen=True)
class CachedFeatures:
    pooled: RecordTable
    """Row: `pooled` float16 [D]."""
    grid: RecordTable
    """Row: `grid` float16 [N, D]."""


class FeatureCache:
    """One encoder's features. The weights are loaded only when an image is missing."""

    def __init__(
        self, cache_dir: Path, config: EncoderConfig, distribution: DistributionContext
    ) -> None:
        self._cache_dir = Path(cache_dir).expanduser()
        self._source = EncoderSource(config)
        self._distribution = distribution
        self._network = _load_per_device(self._source.load_encoder, distribution)
        self._uses_int8 = config.int8_cache

    @property
    def identity(self) -> str:
        """The encoder's, as in `Encoder.identity`."""
        return self._source.identity

    def get_features(
        self, split: Split, view: View | None = None, rows: np.ndarray | None = None
    ) -> CachedFeatures:
        """Features aligned with the split, or with its `rows`. Every worker must call it."""
        row_indices = range(len(split)) if rows is None else [int(row) for row in rows]
        # A model is validated on the features that it will get when it captions.
        is_int8 = self._uses_int8 and split.name == "train"

        def compute_rows(indices: list[int]) -> Iterator[Row]:
            pixels = self._read_pixels(split, [row_indices[index] for index in indices], view)
            if is_int8:
                return _split_rows(self._int8_network(image[None]) for image in pixels)
            return _encode_rows(self._network, pixels, _IMAGE_BATCH_SIZE, self._distribution)

        key = [self.identity, view.name if view else None]
        precision = "int8" if is_int8 else self._distribution.precision
        directory = _get_directory(self._cache_dir, self._source.family, key, precision)
        tables = KeyedStore(directory, ("pooled", "grid"), _IMAGE_SHARD_ROWS).get_tables(
            [split.digests[row] for row in row_indices],
            compute_rows,
            self._distribution,
            f"Encoding {split.name} images" + (f" ({view.name})" if view else ""),
        )
        return CachedFeatures(**tables)

    @functools.cached_property
    def _int8_network(self) -> Callable[[np.ndarray], dict[str, np.ndarray]]:
        return convert_to_int8(self._source.load_encoder("float32"), self._source.image_size)

    @functools.cached_property
    def _decode_image(self) -> Callable[[bytes], np.ndarray]:
        return trace_decoder(lambda data: decode_image(data, self._source.image_size))

    def _read_pixels(
        self, split: Split, row_indices: list[int], view: View | None
    ) -> Iterator[np.ndarray]:
        """Decodes and augments on CPU threads, ahead of the encoder."""
        decode, size = self._decode_image, self._source.image_size
        if view:
            specs = tf.TensorSpec([size, size, 3], tf.uint8), tf.TensorSpec([2], tf.int64)
            transform = tf.function(view.transform).get_concrete_function(*specs)

        def read_row(row: int) -> np.ndarray:
            try:
                pixels = decode(split.images[row]["image"])
            except tf.errors.InvalidArgumentError as error:
                file_name = split.annotations[row]["file_name"]
                raise UserError(
                    f"cannot decode the image {file_name}; remove it and run prepare again"
                ) from error
            if view is None:
                return pixels
            seed = compute_view_seed(split.digests[row], view)
            with tf.device("CPU"):
                return transform(tf.constant(pixels), tf.constant(seed)).numpy()

        return map_with_prefetch(read_row, row_indices, DECODING_THREADS, 2 * _IMAGE_BATCH_SIZE)


def validate_language(name: str, sentences: RecordTable, revision: str | None = None) -> None:
    """Raises `UserError` if that text tower is English-only and `sentences` are not English.

    It reads no weights, so a pipeline can call it before its first stage.
    """
    if not read_text_format(load_text_checkpoint(name, revision)).is_multilingual:
        indices = sample_evenly(range(len(sentences)), _LANGUAGE_SAMPLE_SIZE)
        require_english([sentences[index]["text"] for index in indices.tolist()], name)


def embed_sentences(
    cache_dir: Path,
    name: str,
    sentences: RecordTable,
    distribution: DistributionContext,
    revision: str | None = None,
    computed_padding: int | None = None,
) -> RecordTable:
    """SigLIP's embeddings (row: `embedding` float16 [D], not normalised), aligned with the table.

    They are keyed by text, so corpora share them. Every worker must call it. With
    `computed_padding`, the tower computes only that many padding positions and predicts the rest.
    """
    validate_language(name, sentences, revision)
    checkpoint = load_text_checkpoint(name, revision)
    get_tokenizer = functools.cache(lambda: load_tokenizer(checkpoint))

    def count_tokens(index: int) -> int:
        return get_tokenizer().count_tokens(sentences[index]["text"])

    def compute_rows(indices: list[int]) -> Iterator[Row]:
        tokenizer = get_tokenizer()
        calibration_ids = np.stack(list(map(tokenizer, CALIBRATION_SENTENCES)))
        # A corpus uses few of SigLIP 2's 256,000 embeddings, and only those are loaded.
        corpus_ids = {i for index in indices for i in tokenizer(sentences[index]["text"]).tolist()}
        empty_ids = tokenizer("")
        used_ids = np.union1d([*corpus_ids, *empty_ids], calibration_ids)
        padding_count = computed_padding if (computed_padding or 0) < len(empty_ids) else None

        def load_network(precision: str) -> _Network:
            encoder: Callable[[tf.Tensor], tf.Tensor]
            encoder = tower = load_text_encoder(checkpoint, precision, used_ids)
            if padding_count is not None:
                rows = np.searchsorted(used_ids, calibration_ids)
                padding_id = int(np.searchsorted(used_ids, empty_ids[-1]))
                encoder = ReducedTextEncoder(tower, rows, padding_id, padding_count)
            return lambda rows: {"embedding": encoder(rows)}

        def read_input(index: int) -> np.ndarray:
            row = np.searchsorted(used_ids, tokenizer(sentences[index]["text"])).astype(np.int32)
            if padding_count is None:
                return row
            return row[: round_prefix_length(count_tokens(index), len(row))]

        network = _load_per_device(load_network, distribution)
        for _, group in itertools.groupby(map(read_input, indices), len):
            inputs = list(group)
            rows = _encode_rows(network, inputs, _SENTENCE_BATCH_SIZE, distribution)
            yield from itertools.islice(rows, len(inputs))

    canonicalize = read_text_format(checkpoint).canonicalize
    keys = [compute_fingerprint(canonicalize(row["text"])) for row in sentences]
    cache_dir = Path(cache_dir).expanduser()
    key = checkpoint.digests if computed_padding is None else [checkpoint.digests, computed_padding]
    directory = _get_directory(cache_dir, "sentences", key, distribution.precision)
    store = KeyedStore(directory, ("embedding",), _SENTENCE_SHARD_ROWS)
    # In order of length, so that nearly every batch is full.
    tables = store.get_tables(keys, compute_rows, distribution, "Embedding sentences", count_tokens)
    return tables["embedding"]


def compute_view_seed(digest: str, view: View | None) -> np.ndarray:
    """int64 [2], determined by the image's `digest` and the view's name."""
    fingerprint = bytes.fromhex(compute_fingerprint([digest, view.name if view else None]))
    return np.frombuffer(fingerprint, "<u4").astype(np.int64) >> 1


def _get_directory(cache_dir: Path, prefix: str, key: object, precision: str) -> Path:
    fingerprint = compute_fingerprint([FEATURE_REVISION, key])
    return cache_dir / f"{prefix}-{precision}-{fingerprint}"


def _load_per_device(
    load_network: Callable[[str], _Network], distribution: DistributionContext
) -> _Network:
    """Calls `load_network(precision)` and traces the result at its first use on each device.

    With a single copy, every batch would transfer all the weights to its GPU.
    """

    @functools.cache
    def load_on_device(device: str) -> _Network:
        return load_network(distribution.precision)

    @functools.cache
    def trace_network(device: str, spec: tf.TensorSpec) -> _Network:
        network = load_on_device(device)
        # A function of its own for each shape, which TensorFlow would otherwise log as retracing.
        run = functools.partial(network)
        return tf.function(run, [spec], autograph=False, jit_compile=distribution.jit_compile)

    def run_network(batch: np.ndarray) -> dict[str, tf.Tensor]:
        # `LayerNorm` fuses only when the batch size is unknown.
        spec = tf.TensorSpec([None, *batch.shape[1:]], batch.dtype)
        return trace_network(tf.zeros([]).device, spec)(batch)

    return run_network


def _encode_rows(
    network: _Network,
    inputs: Iterable[np.ndarray],
    batch_size: int,
    distribution: DistributionContext,
) -> Iterator[Row]:
    """A float16 row for each input, followed by the rows of the last batch's padding."""
    return _split_rows(distribution.map(network, _stack_padded_batches(inputs, batch_size)))


def _split_rows(batches: Iterable[dict[str, np.ndarray]]) -> Iterator[Row]:
    for outputs in batches:
        for values in zip(*map(_cast_to_float16, outputs.values()), strict=True):
            yield dict(zip(outputs, values, strict=True))


def _stack_padded_batches(inputs: Iterable[np.ndarray], size: int) -> Iterator[np.ndarray]:
    """With one batch shape, XLA compiles once and a row does not depend on the other rows."""
    for batch in itertools.batched(inputs, size, strict=False):
        yield np.stack(batch + batch[-1:] * (size - len(batch)))


def _cast_to_float16(values: np.ndarray) -> np.ndarray:
    if not np.isfinite(values).all():
        raise UserError(
            "the encoder produced non-finite features; use --precision=float32, or check its "
            "weights"
        )
    return values.clip(-_FLOAT16_MAX, _FLOAT16_MAX).astype(np.float16)
