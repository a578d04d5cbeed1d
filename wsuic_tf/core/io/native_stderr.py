"""Discards the notices that native libraries print regardless of their log level."""

import contextlib
import importlib.machinery
import os
import sys
import threading
from collections.abc import Iterator

_STDERR_DESCRIPTOR = 2
_stderr_lock = threading.Lock()


@contextlib.contextmanager
def discard_native_stderr() -> Iterator[None]:
    with _stderr_lock, open(os.devnull, "wb") as null_device:
        original_descriptor = os.dup(_STDERR_DESCRIPTOR)
        os.dup2(null_device.fileno(), _STDERR_DESCRIPTOR)
        try:
            yield
        finally:
            os.dup2(original_descriptor, _STDERR_DESCRIPTOR)
            os.close(original_descriptor)


def silence_import(package_name: str) -> None:
    """Discards stderr while that package is imported, if and when it is."""

    class SilencingFinder:
        @staticmethod
        def find_spec(name: str, *_: object) -> importlib.machinery.ModuleSpec | None:
            spec = importlib.machinery.PathFinder.find_spec(name) if name == package_name else None
            if spec and spec.loader:
                silenced = discard_native_stderr()(spec.loader.exec_module)
                spec.loader.exec_module = silenced  # type: ignore[method-assign]
            return spec

    sys.meta_path.insert(0, SilencingFinder)
