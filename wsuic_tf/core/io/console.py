"""Progress bars and messages, all on stderr."""

import logging
import sys
import threading
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

log = logging.getLogger("wsuic")
# The default lock is shared between processes, and starts a second Python interpreter to track it.
tqdm.set_lock(threading.RLock())

_LOG_INTERVAL_SECONDS = 30


class _LineWriter:
    """A stream that writes each refresh of a progress bar as a separate line."""

    def write(self, text: str) -> None:
        if text.strip():
            print(text.strip(), file=sys.stderr, flush=True)

    def flush(self) -> None:
        pass


def show_progress(
    items: Iterable[Any] | None,
    title: str,
    total: int | None = None,
    done: int = 0,
    unit: str = "it",
) -> tqdm[Any]:
    """Returns a progress bar. If stderr is not a terminal, it logs a line every 30 seconds."""
    options: dict[str, Any] = {"mininterval": 0.2, "dynamic_ncols": True}
    if not sys.stderr.isatty():
        options = {
            "file": _LineWriter(),
            "mininterval": _LOG_INTERVAL_SECONDS,
            "delay": _LOG_INTERVAL_SECONDS,
        }
    return tqdm(
        items, title, total, leave=False, initial=done, unit=unit, maxinterval=60, **options
    )
