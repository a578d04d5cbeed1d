"""A thread pool with bounded prefetching."""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

DECODING_THREADS = min(os.process_cpu_count() or 1, 4)
"""Capped because each thread may hold a full-resolution image in memory."""


def map_with_prefetch[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], thread_count: int, buffer_size: int
) -> Iterator[Result]:
    """`Executor.map` on a pool that lives as long as the returned iterator."""
    with ThreadPoolExecutor(thread_count) as pool:
        yield from pool.map(function, items, buffersize=buffer_size)
