"""The TFRecord container, without TensorFlow: each record between its length and checksums."""

import struct
from collections.abc import Iterable
from pathlib import Path

import google_crc32c

_HEADER_BYTES, _FOOTER_BYTES = 12, 4


def write_records(path: Path, records: Iterable[bytes]) -> list[int]:
    """Returns the byte offset of each record, then that of the end of the file."""
    offsets = [0]
    with open(path, "wb") as file:
        for record in records:
            file.writelines((_build_header(record), record, _compute_masked_crc(record)))
            offsets.append(offsets[-1] + _HEADER_BYTES + len(record) + _FOOTER_BYTES)
    return offsets


def extract_record(framed: bytes) -> bytes | None:
    """Returns the record in the bytes between two offsets; None if a checksum does not match."""
    record = framed[_HEADER_BYTES:-_FOOTER_BYTES]
    expected = _build_header(record) + _compute_masked_crc(record)
    return record if framed[:_HEADER_BYTES] + framed[-_FOOTER_BYTES:] == expected else None


def _build_header(record: bytes) -> bytes:
    length = struct.pack("<Q", len(record))
    return length + _compute_masked_crc(length)


def _compute_masked_crc(data: bytes) -> bytes:
    """TFRecord's checksum: CRC-32C, rotated and offset."""
    crc = google_crc32c.value(data)
    return struct.pack("<I", (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF)
