"""Alerts are noted in the state, so that none comes twice, and the reaper sends again what did not arrive."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime, timedelta

from mayfly import settings
from mayfly.alerts import channels
from mayfly.alerts.channels import Channel
from mayfly.alerts.messages import Alert
from mayfly.errors import MayflyError, RecordError, StateError
from mayfly.records import Record, now
from mayfly.state import claims, store

log = logging.getLogger(__name__)

_FOLDER = "alerts"
_MEMORY = timedelta(days=2)
_UNTIL_A_REMINDER = timedelta(hours=6)
_BETWEEN_TWO_SIGHTINGS = timedelta(minutes=70)  # so that an hourly reaper gets there too


class Posting(Record):
    key: str
    alert: Alert
    posted: datetime
    channels: list[Channel]  # none while it waits for a second sighting
    unsent: list[Channel]


def post(key: str, alert: Alert, to: list[Channel], *, reminding: bool = False, if_seen_twice: bool = False) -> None:
    """Once for each key. With `reminding`, again every few hours."""
    if not to:
        return
    with _opened(key) as (place, earlier):
        if earlier and earlier.channels and not (reminding and now() > earlier.posted + _UNTIL_A_REMINDER):
            return
        is_a_blip = if_seen_twice and not (earlier and now() < earlier.posted + _patience(earlier))
        to = [] if is_a_blip else to
        _deliver(Posting(key=key, alert=alert, posted=now(), channels=to, unsent=to), place)


def find(key: str) -> Posting | None:
    return _read(store.current(), key)


def withdraw(key: str) -> None:
    store.current().delete(_path(key))


def postings() -> list[Posting]:
    found = []
    for name, content in store.current().read_all(_FOLDER).items():
        with suppress(RecordError):  # the next of its key replaces it
            found.append(Posting.parse(content, name))
    return found


def tend(posting: Posting) -> None:
    """Sends what is unsent, and forgets what is old."""
    if not posting.unsent and now() < posting.posted + _MEMORY:
        return
    with _opened(posting.key) as (place, current):
        if current and now() >= current.posted + _MEMORY:
            place.delete(_path(current.key))
        elif current:
            _deliver(current, place)


def _patience(earlier: Posting) -> timedelta:
    return _BETWEEN_TWO_SIGHTINGS + (_UNTIL_A_REMINDER if earlier.channels else timedelta())


def _deliver(posting: Posting, place: store.Store) -> None:
    _save(posting, place)
    for channel in posting.unsent:
        try:
            channels.send(posting.alert, channel)
        except MayflyError as error:
            log.warning("The alert did not go out as %s, and the reaper tries again. %s", channel, error)
        else:
            log.info("An alert went out as %s: %s", channel, posting.alert.title)
            posting.unsent = [each for each in posting.unsent if each != channel]
            _save(posting, place)


@contextmanager
def _opened(key: str) -> Iterator[tuple[store.Store, Posting | None]]:
    with ExitStack() as stack:
        place = store.current()
        try:
            stack.enter_context(claims.held(f"{key}.alert"))
            posting = _read(place, key)
        except StateError:  # which is itself worth an alert
            place = store.FolderStore(settings.home())
            posting = _read(place, key)
        yield place, posting


def _read(place: store.Store, key: str) -> Posting | None:
    with suppress(RecordError):
        return Posting.parse(place.read(_path(key)) or b"", key)
    return None


def _save(posting: Posting, place: store.Store) -> None:
    with suppress(StateError):  # better twice than never
        place.write(_path(posting.key), posting.to_json())


def _path(key: str) -> str:
    return f"{_FOLDER}/{key}.json"
