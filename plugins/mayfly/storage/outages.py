"""Trying again while a store is down."""

import time
from collections.abc import Callable
from typing import TypeVar

from mayfly.errors import ConflictError, StorageError

Result = TypeVar("Result")

_LONGEST_PAUSE = 15


def through_an_outage(
    work: Callable[[], Result],
    seconds: float,
    must_stop: Callable[[], object] = lambda: False,
    store_is_up: Callable[[], bool] = lambda: False,
) -> Result:
    """`seconds` count from the first failure. Work that fails twice while the store is up has met no outage."""
    pause, deadline, was_up = 1.0, None, False
    while True:
        try:
            return work()
        except ConflictError:
            raise
        except StorageError:
            deadline = deadline or time.monotonic() + seconds
            is_up = store_is_up()
            if (was_up and is_up) or time.monotonic() >= deadline:
                raise
            resume_at = time.monotonic() + (0 if is_up else pause)
            while not (stopped := must_stop()) and time.monotonic() < resume_at:
                time.sleep(0.1)
            if stopped:
                raise
            pause, was_up = min(pause * 2, _LONGEST_PAUSE), is_up
