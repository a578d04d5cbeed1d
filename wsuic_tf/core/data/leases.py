"""Keeps `prepare` from deleting tables that a process has open.

A lease is an open, read-only handle on one file of the tables. On POSIX systems the handle also
holds a shared `flock`; on Windows an open file cannot be deleted. The operating system releases
both when the process is killed, and neither needs write access.
"""

import contextlib
import os
import sys
import weakref
from pathlib import Path

if sys.platform != "win32":
    import fcntl


class Lease:
    """Protects `path` from `delete_unless_leased` until this object is garbage-collected."""

    def __init__(self, path: Path) -> None:
        descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, descriptor)
        if sys.platform != "win32":
            # On a file system without locks, `delete_unless_leased` deletes nothing.
            with contextlib.suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_SH)


def delete_unless_leased(path: Path) -> bool:
    """Returns whether `path` is now absent."""
    try:
        if sys.platform == "win32":
            path.unlink()
        else:
            with open(path, "r+b") as file:  # NFS grants an exclusive lock only to a writer.
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                path.unlink()
    except FileNotFoundError:
        return True
    except OSError:
        return False
    return True
