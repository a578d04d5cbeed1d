"""Reads image bytes from files and tar shards. A member's path is `shard.tar/member.jpg`."""

import functools
import os
import tarfile
from pathlib import Path, PurePosixPath

from wsuic_tf.core.io.errors import UserError
from wsuic_tf.core.pixels.limits import validate_byte_count

SHARD_SUFFIX = ".tar"


def index_shard(shard: Path) -> dict[str, tuple[int, int]]:
    """Returns the byte offset and size of each regular file in an uncompressed tar, by name."""
    status = shard.stat()
    return _read_shard_index(os.path.abspath(shard), status.st_mtime_ns, status.st_size)


@functools.lru_cache(maxsize=16)
def _read_shard_index(shard: str, *cache_key: int) -> dict[str, tuple[int, int]]:
    try:
        with tarfile.open(shard, "r:") as archive:
            return {
                PurePosixPath(member.name.lstrip("/")).as_posix(): (member.offset_data, member.size)
                for member in archive
                if member.isfile()
            }
    except tarfile.TarError as error:
        raise UserError(
            f"{shard} is not a complete, uncompressed tar archive ({error}); extract it first."
        ) from None


def read_image_bytes(path: Path) -> bytes:
    """Returns a file or shard member as stored. Error messages do not include `path`."""
    try:
        if os.path.isfile(path):
            validate_byte_count(path.stat().st_size)
            return path.read_bytes()
        for shard in path.parents:
            if shard.suffix.lower() == SHARD_SUFFIX and os.path.isfile(shard):
                return _read_member(shard, path.relative_to(shard).as_posix())
        path.stat()
    except OSError as error:
        raise UserError(error.strerror) from None
    raise UserError("not a regular file")  # Opening a FIFO would block.


def _read_member(shard: Path, name: str) -> bytes:
    members = index_shard(shard)
    if name not in members:
        raise UserError("no such member in the tar archive")
    offset, byte_count = members[name]
    validate_byte_count(byte_count)
    with open(shard, "rb") as file:
        file.seek(offset)
        return file.read(byte_count)
