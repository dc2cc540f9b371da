"""Follows the checkpoint folder, and pins a version of each file or folder whenever a save has left it closed."""

import json
import os
import shutil
import threading
import time
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from mayfly.gang.pod.entries import Entry, has_no_number, is_a_draft, sibling_named_by
from mayfly.gang.pod.held import NEWEST_PINNED, Held, Holdings, UnfitError, hold, version_of
from mayfly.gang.pod.inotify import Event, Events
from mayfly.gang.pod.writers import Sight, Writers, as_listed
from mayfly.storage.checkpoints.archives import examine
from mayfly.storage.checkpoints.offers import Checkpoint, Offer, State, Version, series_of
from mayfly.storage.checkpoints.pins import PINS, Pin
from mayfly.storage.checkpoints.settling import LAST_OFFER

SECONDS_TO_LIVE_ON = 1.5  # an exception closes a half-written file too, and then ends the script
_SECONDS_AFTER_A_TRACEBACK = 40  # torchrun waits up to 30 for its other workers

Ending = Literal["well", "stopped", "failed"]


@dataclass
class Tracker:
    results: Path
    rank: int
    keep: int
    writers: Writers
    memory: Path  # for a sidecar that is restarted
    tracebacks: Sequence[float] = ()  # when the script printed one
    script_ended_at: Callable[[], float | None] = lambda: None
    clock: Callable[[], float] = time.time

    def __post_init__(self) -> None:
        self.not_stored: dict[str, str] = {}  # why, by path
        self._folder = self.results / "checkpoints"
        self._events = Events(self._folder)
        self._entries: dict[str, Entry] = {}
        self._held = Holdings()
        self._saves: dict[str, int] = {}  # by name, of the entries that are gone
        self._leaving: dict[int, str] = {}
        self._seen_until, self._last_id = 0.0, 0
        self._lock = threading.RLock()

    @property
    def trouble(self) -> str | None:
        return self._events.trouble

    def start(self, restored: Sequence[Checkpoint]) -> None:
        for each in restored:
            untouched = {file["path"]: file for file in each.files}
            self._entries[each.name] = Entry(each.name, 0, 0, is_folder=each.is_folder, inherited=untouched)
        is_a_restart = self.memory.exists()
        found = self._events.watch()
        if is_a_restart:
            if not (self.results / LAST_OFFER).exists():  # which names the pins that are left to store
                shutil.rmtree(self.results / PINS, ignore_errors=True)
            before = json.loads(self.memory.read_text())
            self._entries = {name: each for name, each in self._entries.items() if name not in before}
            self._saves = {name: count - os.path.lexists(self._folder / name) for name, count in before.items()}
        found = [each for each in found if each.path.partition("/")[0] not in self._entries]
        self._apply(sorted(found, key=lambda each: self._time_of(each.path.partition("/")[0])))
        self._remember()

    def look(self) -> None:
        started = self.clock()
        with self._lock:
            self._apply(self._events.read())
            for entry in self._entries.values():
                entry.needs_a_look, entry.was_opened = entry.needs_a_look or entry.was_opened, False
            is_due = any(entry.needs_a_look for entry in self._entries.values())
        sight = self.writers.look() if is_due else None
        with self._lock:
            touched = self._apply(self._events.read())
            for entry in self._entries.values() if sight else ():
                assert sight is not None
                entry.see(sight, self.clock(), is_current=entry.name not in touched)
            for entry in list(self._entries.values()):
                if self._entries.get(entry.name) is entry and self._is_at_rest(entry):
                    self._take(entry)
            self._held.let_go(self.keep, self.clock())
            self._seen_until = started

    def offer(self, newest: int = 1000) -> Offer:
        """With that many versions of each series, besides those that are still open."""
        with self._lock:
            lived_until = min(self.script_ended_at() or self._seen_until, self._seen_until)
            versions = [replace(held.version, state=self._state(held, lived_until)) for held in self._held]
            versions += [version_of(entry, "open") for entry in self._entries.values() if entry.changed]
        count: Counter[tuple[str, bool]] = Counter()
        shown = []
        for version in sorted(versions, key=lambda each: each.at, reverse=True):
            count[kind := (version.series, version.state == "open")] += 1
            shown += [version] if count[kind] <= (2 if kind[1] else newest) else []
        return Offer(self._seen_until, shown)

    def doubt_about(self, name: str) -> str | None:
        entry = self._entries.get(name)
        return self.not_stored.get(f"checkpoints/{name}") or (entry.doubt if entry and entry.changed else None)

    @contextmanager
    def holding(self, version_ids: Iterable[str]) -> Iterator[None]:
        """Keeps those versions pinned, whatever the script does meanwhile."""
        self._held.wanted = set(version_ids)
        try:
            yield
        finally:
            with self._lock:
                for version_id in self._held.wanted - {held.version.id for held in self._held}:
                    Pin(self.results, version_id).drop()
                self._held.wanted = set()

    def mark_stored(self, version_id: str) -> None:
        with self._lock:
            for held in (each for each in self._held if each.version.id == version_id):
                held.version.stored = True
                held.pin.drop()

    def await_copies(self) -> None:
        self._held.await_copies()

    def finish(self, ending: Ending, stopped_at: float | None = None) -> Offer:
        """Call once every process of the script is gone. Only what is worth storing stays pinned."""
        self.await_copies()
        with self._lock:
            self._apply(self._events.read())
            if self.trouble:
                self._apply([Event("lost track")])
            for entry in sorted(self._entries.values(), key=lambda each: each.at):
                entry.see(Sight(), self.clock(), is_current=True)
                entry.pardon(self._is_a_complete_archive)
                if ending == "well":
                    entry.trust()
                if entry.changed and not entry.is_unfinished and (ending == "well" or not is_a_draft(entry.name)):
                    self._take(entry, ending)
                if entry.changed and entry.size:
                    self.not_stored.setdefault(f"checkpoints/{entry.name}", "it was not finished")
            self._seen_until = self.clock()
            interrupted = self.writers.at_the_stop().writers
            for held in self._held:
                if ending == "well" and self._is_up_to_date(held):
                    held.version.state, held.needs_no_proof = "whole", True
                elif ending == "stopped" and not any(as_listed(path) in interrupted for path in held.paths):
                    held.needs_no_proof |= not self._had_a_traceback(held.version, before=stopped_at)
            return self._last_offer(ending)

    def _last_offer(self, ending: Ending) -> Offer:
        lived_until = self.script_ended_at() or self._seen_until
        count: Counter[str] = Counter()
        versions = [version_of(entry, "open") for entry in self._entries.values() if entry.changed]
        for held in sorted(self._held, key=lambda each: each.version.at, reverse=True):
            version = replace(held.version, state=self._state(held, lived_until))
            if version.state == "open" and version.present and not version.is_folder:
                version.state = "quiet"  # stored, and never resumed
            if version.state == "open" and version.present and not version.is_empty:
                self.not_stored.setdefault(f"checkpoints/{version.name}", "the script ended as it was being written")
            # After a failure only what is newer than the last upload, since the next attempt is waiting.
            limit = self.keep if ending == "well" else NEWEST_PINNED
            if version.state == "open" or count[version.series] >= limit:
                held.pin.drop()
            else:
                count[version.series] += (
                    limit if version.stored and ending != "well" and version.state != "quiet" else 1
                )
            versions.append(version)
        return Offer(self._seen_until, versions, is_last=True, ended_well=ending == "well")

    def _apply(self, events: Iterable[Event]) -> set[str]:
        """Returns the names of the entries that changed."""
        touched, counted = set(), set[str]()
        for event in events:
            name, below, _ = event.path.partition("/")
            if event.kind == "lost track":
                touched |= self._apply(self._missed_events(counted))
                continue
            if event.kind in {"closed", "arrived", "found"}:
                counted.add(event.path)
            if not below and event.kind in {"deleted", "left", "arrived"}:
                self._remove(name, event)
                touched.add(name)
            if event.kind in {"deleted", "left", "opened"} and name not in self._entries:
                continue
            entry = self._entries.get(name) or self._add(name, event, is_folder=bool(below) or event.is_folder)
            if entry.note(event, self.clock()):
                touched.add(name)
            if entry.is_rewritten_in_place and event.kind == "closed":
                self._held.drop(each for each in self._held.of(name) if each.changes_with_its_file)
        return touched

    def _missed_events(self, counted: Container[str]) -> list[Event]:
        """Worked out from the files. The saves of those in `counted` were noted just before the events ran out."""
        found = {event.path: event for event in self._events.watch()}
        known: set[str] = set()
        for entry in self._entries.values():
            known |= entry.paths
            entry.lose_track()
        gone = [name for name in self._entries if not os.path.lexists(self._folder / name)]
        events = [Event("deleted", path) for path in (*gone, *(known - found.keys()))]
        for time_, path in sorted((self._time_of(path), path) for path in found):
            if path not in known:
                events.append(found[path])
            elif time_ > self._events.complete_until and path not in counted:
                events.append(Event("rewritten", path))
        return events

    def _add(self, name: str, event: Event, *, is_folder: bool) -> Entry:
        series, could_be_a_save = series_of(name), not (is_a_draft(name) or (event.is_link and event.path == name))
        for sibling in self._entries.values() if could_be_a_save else ():
            # Not any file: a script may well write its metrics between two files of a save.
            sibling.has_a_newer_sibling |= is_folder or name.startswith(sibling.name)
            if sibling.is_folder and series_of(sibling.name) == series:
                sibling.outdate()
        for held in self._held:
            version = held.version
            if (
                version.state == "quiet"
                and self._is_up_to_date(held)
                and self._entries[version.name].has_a_newer_sibling
            ):
                version.state, held.needs_no_proof = "whole", True
        entry = self._entries[name] = Entry(name, self.clock(), self.clock(), self._saves.get(name, 0), is_folder)
        if event.kind == "arrived":
            entry.renamed, entry.was = True, self._leaving.pop(event.cookie, None)
        return entry

    def _remove(self, name: str, event: Event) -> None:
        if not (entry := self._entries.pop(name, None)):
            return
        self._saves[name] = entry.generation if entry.at else entry.earlier_saves
        self.not_stored.pop(f"checkpoints/{name}", None)
        if event.kind == "left":  # it goes on under its new name
            self._leaving = {event.cookie: name}
            self._held.drop(each for each in self._held.of(name) if each.version.present)
        for held in self._held.of(name):
            held.version.present = False

    def _is_at_rest(self, entry: Entry) -> bool:
        if not entry.changed or entry.is_unfinished or is_a_draft(entry.name) or self.trouble:
            return False
        if entry.refused_at == entry.at and self.clock() > entry.at + 1:
            return False
        if not all(held.is_ready for held in self._held.of(entry.name)):
            return False
        # Between two of its files a folder is closed too, and pinning it each time would take ever longer.
        is_vouched_for = entry.renamed or entry.has_a_newer_sibling or entry.may_be_marked
        return not entry.is_folder or is_vouched_for or self.clock() > entry.at + 0.03 + entry.size / 2000

    def _take(self, entry: Entry, ending: Ending | None = None) -> None:
        self._last_id = max(self._last_id + 1, int(self.clock() * 1000))
        pin = Pin(self.results, f"rank-{self.rank}-{self._last_id}")
        held: Held | None
        try:
            held = self._pin(entry, pin, ending)
        except (UnfitError, OSError) as error:  # the latter as when the script removes it just now
            self.not_stored[f"checkpoints/{entry.name}"], held = getattr(error, "strerror", None) or str(error), None
            entry.refused_at = entry.at
        if held is None or (ending is None and self._was_written_meanwhile(entry)):
            pin.drop()
            return
        self.not_stored.pop(f"checkpoints/{entry.name}", None)
        self._held.drop(
            each for each in self._held.of(entry.name) if each.version.generation == held.version.generation
        )
        for earlier in self._held.of(entry.name):
            earlier.version.present = False
        self._held.versions.append(held)
        entry.changed = False
        if not (ending and held.version.is_link):  # entrypoint.sh has made every link anew
            self._follow_pointers(held)
        self._remember()
        if ending is None and (entry.is_rewritten_in_place or (has_no_number(entry.name) and not entry.renamed)):
            held.is_ready, held.is_a_copy = False, True
            threading.Thread(target=self._detach, args=(held,), daemon=True).start()

    def _was_written_meanwhile(self, entry: Entry) -> bool:
        if entry.name in self._apply(self._events.read()):
            return True
        if not entry.was_opened:
            return False
        sight = self.writers.look()
        return sight is None or entry.name in self._apply(self._events.read()) or bool(sight.writers_of(entry.name))

    def _follow_pointers(self, new: Held) -> None:
        """Either may be pinned first, a folder or the `latest` that vouches for it."""
        pairs = [(new, each) for each in self._held.of(new.version.points_to)]
        pairs += [(each, new) for each in self._held if each.version.points_to == new.version.name]
        for pointer, target in pairs:
            is_current = target.version.is_folder and self._is_up_to_date(target)
            if is_current and self._entries[target.version.name].at <= pointer.version.at:
                target.version.state, target.needs_no_proof = "marked", True

    def _is_too_old(self, name: str) -> bool:
        series, at = series_of(name), self._entries[name].at if name in self._entries else 0
        return sum(each.at > at and series_of(each.name) == series for each in self._entries.values()) >= self.keep

    def _is_up_to_date(self, held: Held) -> bool:
        return held.version.present and not self._entries[held.version.name].changed

    def _is_a_complete_archive(self, path: str) -> bool:
        with suppress(OSError):
            return (self._folder / path).is_file() and examine(self._folder / path) == "complete"
        return False

    def _pin(self, entry: Entry, pin: Pin, ending: Ending | None) -> Held:
        place = self._folder / entry.name
        points_to = sibling_named_by(place)
        if ending == "well" and points_to and place.is_symlink() and place.is_file() and self._is_too_old(points_to):
            points_to = None  # a copy, as of the file that `best.pt` leads to
        return hold(entry, place, pin, points_to, self.not_stored, script_has_ended=ending is not None)

    def _detach(self, held: Held) -> None:
        """A name without a number will be written again, and that would change the pin too."""
        is_intact = True
        with suppress(OSError):  # the links may yet do
            is_intact = held.pin.detach()
        held.is_ready = True
        with self._lock:
            self._held.drop([held] if not is_intact and held in self._held else [])

    def _state(self, held: Held, lived_until: float) -> State:
        version = held.version
        wait = _SECONDS_AFTER_A_TRACEBACK if self._had_a_traceback(version) else SECONDS_TO_LIVE_ON
        # Even a renamed file waits, so that the other files of its save have shown up.
        is_early = not version.is_folder and self._seen_until < version.at + SECONDS_TO_LIVE_ON
        is_proven = lived_until >= version.at + wait
        is_proven |= held.needs_no_proof and not (is_early and self.script_ended_at() is None)
        return version.state if held.is_ready and is_proven else "open"

    def _had_a_traceback(self, version: Version, before: float | None = None) -> bool:
        end = min(version.at + SECONDS_TO_LIVE_ON, before or float("inf"))
        return any(version.at - 0.2 <= each <= end for each in tuple(self.tracebacks))

    def _remember(self) -> None:
        counts = self._saves | {name: entry.generation for name, entry in self._entries.items() if entry.at}
        draft = self.memory.with_suffix(".draft")
        draft.write_text(
            json.dumps({name: count for name, count in counts.items() if count > 1 or name in self._entries})
        )
        draft.replace(self.memory)

    def _time_of(self, name: str) -> float:
        with suppress(OSError):
            return (self._folder / name).lstat().st_mtime
        return 0
