"""Detects resized, recompressed and re-encoded copies of held-out images.

A 64-bit perceptual hash (pHash) selects candidates through an index. A thumbnail comparison then
confirms each, because the hash ignores colour and collides on simple drawings.
"""

import itertools
from collections.abc import Iterable
from typing import NamedTuple

import imagehash
import numpy as np

from wsuic_tf.core.pixels.normalization import NormalizedImage

_HASH_INPUT_SIDE = 32
_THUMBNAIL_SIDE = 16
_CHUNK_COUNT, _CHUNK_BITS, _CHUNK_RADIUS = 4, 16, 2
MAX_HAMMING_DISTANCE = _CHUNK_COUNT * (_CHUNK_RADIUS + 1) - 1
"""Hashes this close differ by at most `_CHUNK_RADIUS` bits in one of their chunks."""
_PROBE_MASKS = np.array(
    [
        sum(1 << bit for bit in bits)
        for radius in range(_CHUNK_RADIUS + 1)
        for bits in itertools.combinations(range(_CHUNK_BITS), radius)
    ]
)

# Root-mean-square differences between thumbnails, in 8-bit levels; see benchmarks/duplicates.py.
_MAX_RGB_ERROR = 7.0
_MAX_LUMA_ERROR, _MAX_RGB_ERROR_AT_EQUAL_LUMA = 3.0, 16.0
"""Chroma subsampling blurs the colours of a small copy and preserves its luma."""
_FLAT_IMAGE_ERROR, _ERROR_PER_CONTRAST = 2.0, 0.5
"""Low-contrast images resemble each other, so their tolerance is proportionally lower."""
_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)


class Signature(NamedTuple):
    perceptual_hash: int
    thumbnail: bytes
    """uint8 [16 * 16, 3]."""


def compute_signatures(image: NormalizedImage) -> list[Signature]:
    """Returns one signature, or two if metadata changes how the image is displayed."""
    return [
        Signature(
            int.from_bytes(np.packbits(imagehash.phash(thumbnail).hash).tobytes()),
            thumbnail.reduce(_HASH_INPUT_SIDE // _THUMBNAIL_SIDE).tobytes(),
        )
        for thumbnail in image.create_thumbnails(_HASH_INPUT_SIDE)
    ]


class _ChunkTable(NamedTuple):
    """Signatures sorted by chunk. Bucket `b` is the slice `starts[b]:starts[b + 1]`."""

    starts: np.ndarray
    hashes: np.ndarray
    indices: np.ndarray


class DuplicateIndex:
    """Multi-index hashing: each signature is in one bucket for each chunk of its hash."""

    def __init__(self) -> None:
        self._signatures: dict[Signature, None] = {}
        self._table: _ChunkTable | None = None
        self._indexed: list[Signature] = []

    def add_image(self, signatures: Iterable[Signature]) -> None:
        self._signatures |= dict.fromkeys(signatures)
        self._table = None

    def contains_copy(self, signatures: Iterable[Signature]) -> bool:
        return any(
            _matches_any_thumbnail(signature, candidates)
            for signature in signatures
            if (candidates := self.find_candidates(signature))
        )

    def find_candidates(self, query: Signature) -> list[Signature]:
        """Returns every indexed signature within `MAX_HAMMING_DISTANCE` of `query`."""
        table = self._table = self._table or self._build_table()
        query_hash = np.uint64(query.perceptual_hash)
        buckets = (_compute_buckets(query_hash)[:, None] ^ _PROBE_MASKS).ravel()
        ends = table.starts[buckets + 1]
        sizes = ends - table.starts[buckets]
        entries = np.repeat(ends - sizes.cumsum(), sizes) + np.arange(sizes.sum())
        is_near = np.bitwise_count(table.hashes[entries] ^ query_hash) <= MAX_HAMMING_DISTANCE
        return [self._indexed[index] for index in set(table.indices[entries[is_near]].tolist())]

    def _build_table(self) -> _ChunkTable:
        self._indexed = list(self._signatures)
        hashes = np.array([signature.perceptual_hash for signature in self._indexed], np.uint64)
        buckets = _compute_buckets(hashes).ravel()
        order = buckets.argsort()
        starts = buckets[order].searchsorted(np.arange((_CHUNK_COUNT << _CHUNK_BITS) + 1))
        indices = order // _CHUNK_COUNT
        return _ChunkTable(starts.astype(np.int32), hashes[indices], indices)


def _compute_buckets(hashes: np.ndarray | np.uint64) -> np.ndarray:
    """uint64 [...] to int64 [..., chunks]: each chunk's value, with its position as high bits."""
    return np.asarray(hashes)[..., None].view(np.uint16) + (np.arange(_CHUNK_COUNT) << _CHUNK_BITS)


def _stack_thumbnails(signatures: Iterable[Signature]) -> np.ndarray:
    """Returns float32 [N, 16 * 16, 3]."""
    data = b"".join(signature.thumbnail for signature in signatures)
    return np.frombuffer(data, np.uint8).reshape(-1, _THUMBNAIL_SIDE**2, 3).astype(np.float32)


def _matches_any_thumbnail(query: Signature, candidates: Iterable[Signature]) -> bool:
    pixels = _stack_thumbnails([query])
    differences = _stack_thumbnails(candidates) - pixels
    rgb_errors = np.sqrt(np.square(differences).mean(axis=(1, 2)))
    luma_errors = np.sqrt(np.square(differences @ _LUMA_WEIGHTS).mean(axis=1))
    tolerances = np.minimum(
        np.where(luma_errors <= _MAX_LUMA_ERROR, _MAX_RGB_ERROR_AT_EQUAL_LUMA, _MAX_RGB_ERROR),
        _FLAT_IMAGE_ERROR + _ERROR_PER_CONTRAST * pixels.std(axis=1).mean(),
    )
    return bool((rgb_errors <= tolerances).any())
