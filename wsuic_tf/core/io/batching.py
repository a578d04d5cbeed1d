"""Batched inference in which an unreadable input does not fail the rest of its batch."""

import itertools
from collections.abc import Callable, Iterable, Iterator

from wsuic_tf.core.io.errors import UserError
from wsuic_tf.core.io.threads import DECODING_THREADS, map_with_prefetch


def map_batches_isolating_errors[Source, Content, Result](
    read: Callable[[Source], Content],
    run: Callable[[list[Content]], Iterable[Result]],
    sources: Iterable[Source],
    batch_size: int,
) -> Iterator[Result | UserError]:
    """Yields, for each source in order, its result or the UserError that `read` raised.

    Threads read the next batch while `run` processes the current one.
    """

    def read_or_return_error(source: Source) -> Content | UserError:
        try:
            return read(source)
        except UserError as error:
            return error

    contents = map_with_prefetch(read_or_return_error, sources, DECODING_THREADS, batch_size)
    for batch in itertools.batched(contents, batch_size, strict=False):
        readable = [content for content in batch if not isinstance(content, UserError)]
        results = iter(list(run(readable)) if readable else ())
        for content in batch:
            yield content if isinstance(content, UserError) else next(results)
