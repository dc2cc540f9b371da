"""A run's heartbeat, which whoever works on the run renews. It is stored apart from the lease, so it needs no lock."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import copy_context
from datetime import datetime
from functools import partial

from mayfly import settings
from mayfly.errors import RecordError, StateError
from mayfly.names import StepKey
from mayfly.records import Record, now
from mayfly.state import session, store
from mayfly.util import background

log = logging.getLogger(__name__)

_FOLDER = "leases/beats"


class Heartbeat(Record):
    """When somebody last worked on a run, and until when the reaper takes that as a sign of life."""

    at: datetime
    until: datetime  # by the writer's setting, so that a reaper with a shorter one ends no run early


def seconds_between_beats() -> float:
    return settings.silence().total_seconds() / 10


def beat(run: str) -> None:
    store.current().write(f"{_FOLDER}/{run}.json", Heartbeat(at=now(), until=now() + settings.silence()).to_json())


@contextmanager
def beating(run: str, *, at_once: bool = True) -> Iterator[None]:
    """Renews the run's heartbeat in the background for as long as the block lasts. It takes a step's key too."""
    run = StepKey.parse(run).run

    def first_beat() -> None:
        with suppress(StateError):
            beat(run)

    if at_once:
        session.in_background(first_beat)

    def beat_for_others() -> None:
        with store.without_overlay():
            beat(run)

    # The triggerer uses the context to route a warning to the right task's log.
    with background.repeating(partial(copy_context().run, beat_for_others), seconds_between_beats()):
        yield


def last(run: str) -> Heartbeat | None:
    content = store.current().read(f"{_FOLDER}/{run}.json")
    return _parse(run, content) if content else None


def of_all_runs() -> dict[str, Heartbeat | None]:
    contents = {name.removesuffix(".json"): content for name, content in store.current().read_all(_FOLDER).items()}
    return {run: _parse(run, content) for run, content in contents.items()}


def forget(run: str) -> None:
    store.current().delete(f"{_FOLDER}/{run}.json")


def _parse(run: str, content: bytes) -> Heartbeat | None:
    """Parses a heartbeat, or returns None for a damaged one, which the next beat overwrites."""
    try:
        return Heartbeat.parse(content, f"The heartbeat of {run}")
    except RecordError as error:
        log.warning("%s", error)
        return None
