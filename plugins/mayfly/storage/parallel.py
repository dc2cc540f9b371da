"""How much is done at once."""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
STREAMS = min(max(16, 2 * CORES), 64)  # connections to a store, each of which is far slower than a node's network


@contextmanager
def threads(count: int) -> Iterator[ThreadPoolExecutor]:
    """Yields a pool that begins no more work once the block has failed."""
    pool = ThreadPoolExecutor(count)
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


def side_by_side(work: Callable[[Item], Result], items: Iterable[Item], count: int = STREAMS) -> list[Result]:
    due = list(items)
    if len(due) <= 1:
        return list(map(work, due))
    with threads(count) as pool:
        return list(pool.map(work, due))
