"""Work that goes on beside the main thread's."""

import contextvars
import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

log = logging.getLogger(__name__)

_SECONDS_TO_A_RETRY = 5


def failure_within(seconds: float, work: Callable[[], object]) -> Exception | None:
    """Waits for the work, but no longer than this. It then goes on unseen."""
    failures: list[Exception] = []

    def attempt() -> None:
        try:
            work()
        except Exception as error:
            failures.append(error)

    thread = threading.Thread(target=contextvars.copy_context().run, args=(attempt,), daemon=True)
    thread.start()
    thread.join(seconds)
    return next(iter(failures), None)


@contextmanager
def repeating(work: Callable[[], object], seconds: float) -> Iterator[None]:
    """After a failure it tries again sooner. It has ended when the block has."""
    stop = threading.Event()

    def repeat() -> None:
        failing = False
        while not stop.wait(min(seconds, _SECONDS_TO_A_RETRY) if failing else seconds):
            try:
                work()
                failing = False
            except Exception as error:
                if not failing:
                    log.warning("%s", error)
                failing = True

    thread = threading.Thread(target=repeat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
