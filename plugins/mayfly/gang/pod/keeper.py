"""The sidecar's care for checkpoints: one thread follows the folder, and one uploads."""

import json
import os
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict

from mayfly.errors import ConflictError
from mayfly.gang.pod.board import Board
from mayfly.gang.pod.checkpointer import Coordinator, Tell, Uploader
from mayfly.gang.pod.protocol import CONTROL, RESULTS, Pulse, Report, grace_if_stopping, reports_on
from mayfly.gang.pod.tracker import Ending, Tracker
from mayfly.gang.pod.writers import Writers
from mayfly.storage import trees
from mayfly.storage.checkpoints.offers import Offer
from mayfly.storage.checkpoints.restoring import restored_and_damaged
from mayfly.storage.checkpoints.settling import LAST_OFFER
from mayfly.storage.checkpoints.shelf import Shelf
from mayfly.storage.upload import NOT_STORED

# The board holds 1 MB for all ranks. A small gang offers more, so that its ranks also agree when they save very often.
_VERSIONS_FOR_THE_GANG, _MOST_OF_A_SERIES = 1500, 48
_SECONDS_UNTIL_A_DOUBT = 120


class Keeper:
    def __init__(
        self,
        shelf: Shelf | None,
        board: Board,
        rank: int,
        size: int,
        attempt: int,
        tracebacks: Sequence[float],
        tell: Tell,
    ) -> None:
        self.conflict: str | None = None
        self._shelf, self._board, self._rank, self._size, self._attempt, self._tell = (
            shelf,
            board,
            rank,
            size,
            attempt,
            tell,
        )
        self._keep = int(os.environ["MAYFLY_KEEP_CHECKPOINTS"])
        writers = Writers(CONTROL, RESULTS / "checkpoints")
        self._tracker = Tracker(
            RESULTS, rank, self._keep, writers, CONTROL / "saves.json", tracebacks, _script_ended_at
        )
        self._uploader = shelf and Uploader(shelf, self._tracker, board, attempt, tell)
        self._offer = Offer()
        self._uploading, self._script_has_ended = threading.Lock(), threading.Event()
        self._follower: threading.Thread | None = None
        self._told: set[str] = set()
        self._first_save_at = 0.0  # until one is stored: a script that saves often has no save that is old

    def start(self) -> None:
        """Before the script, so that nothing that it writes is missed."""
        restored, damaged = restored_and_damaged(RESULTS)
        self._tracker.start(restored)
        self._follower = threading.Thread(target=self._follow, daemon=True)
        self._follower.start()
        coordinator = None
        if self._shelf and self._rank == 0:
            gang = (self._board, self._size, self._attempt, self._keep)
            coordinator = Coordinator(self._shelf, *gang, self.pulse, self._tell, damaged)
        threading.Thread(target=self._upload, args=(coordinator,), daemon=True).start()

    def pulse(self, at: float = 0, idle: float = 0, news: Sequence[tuple[float, str, bool]] = ()) -> Pulse:
        """Takes no lock, so that a rank that is busy with a large folder never looks dead."""
        offer, (round_, stored) = self._offer, self._uploader.answer if self._uploader else ("", False)
        newest = sorted(offer.versions, key=lambda each: each.at, reverse=True)[: _VERSIONS_FOR_THE_GANG // self._size]
        brief = [{key: value for key, value in asdict(each).items() if value is not None} for each in newest]
        return Pulse(at, idle, list(news), vars(offer) | {"versions": brief}, round_, stored)

    @contextmanager
    def finishing(self, report: Report) -> Iterator[None]:
        """Notes in the results what is left to store, for the block's last upload or for `collect`."""
        self._script_has_ended.set()
        if self._follower:
            self._follower.join()
        with self._uploading:
            if self._follower and not (RESULTS / LAST_OFFER).exists():
                ending: Ending = "stopped" if report.stopped else "failed" if report.script_failed else "well"
                offer = self._tracker.finish(ending, _time_of("stopping"))
                reasons = {
                    trees.printable(path): trees.printable(why) for path, why in self._tracker.not_stored.items()
                }
                (RESULTS / NOT_STORED).write_text(json.dumps(reasons))
                (RESULTS / LAST_OFFER).write_bytes(offer.to_json())
            try:
                yield
            finally:
                with suppress(FileNotFoundError):
                    self._offer = Offer.of(json.loads((RESULTS / LAST_OFFER).read_text()))
                self._board.hurry()

    def _follow(self) -> None:
        offered_at = 0.0
        while not self._script_has_ended.wait(0.02) and not (CONTROL / "exit").exists():
            with self._surviving():
                self._tracker.look()
                if time.monotonic() > offered_at + 0.25:
                    offered_at = time.monotonic()
                    self._offer = self._tracker.offer(max(3, _MOST_OF_A_SERIES // self._size))
                    self._raise_doubts()

    def _raise_doubts(self) -> None:
        """Better now than after a lost night."""
        if trouble := self._tracker.trouble:
            self._tell_once("", f"The checkpoints cannot be followed ({trouble}), so they are stored only at the end.")
        newest = max(self._offer.versions, key=lambda each: each.at, default=None)
        if any(each.stored for each in self._offer.versions):
            self._first_save_at = float("inf")
        if not newest or newest.stored or newest.is_empty:
            return
        self._first_save_at = self._first_save_at or newest.at
        if time.time() > min(newest.at, self._first_save_at) + _SECONDS_UNTIL_A_DOUBT:
            why = self._tracker.doubt_about(newest.name)
            if why or (newest.state == "quiet" and self._rank == 0 and not self._offer.is_last):
                advice = why or "nothing shows that it is complete. Rename it into place, or write a file DONE last"
                self._tell_once(newest.series, f"The checkpoint {newest.name} does not count yet: {advice}.")

    def _tell_once(self, subject: str, warning: str) -> None:
        if subject not in self._told:
            self._told.add(subject)
            self._tell(warning, True)

    def _upload(self, coordinator: Coordinator | None) -> None:
        while self._uploader and not self.conflict:
            time.sleep(0.2)
            with self._uploading, self._surviving():
                reports = reports_on(self._board.view)
                if grace_if_stopping(self._board.view) is not None or all(each.ended for each in reports.values()):
                    return  # each rank stores the rest, and Airflow writes the records
                steps: list[Callable[[], None]] = [] if self._script_has_ended.is_set() else [self._uploader.step]
                for step in [coordinator.step, *steps] if coordinator else steps:
                    try:
                        step()
                    except ConflictError as error:
                        self.conflict = str(error)

    @contextmanager
    def _surviving(self) -> Iterator[None]:
        """A thread that died of a full disk, say, would leave the rest of the night without checkpoints."""
        try:
            yield
        except Exception as error:
            traceback.print_exc()
            self._tell(f"Checkpoints are held up: {type(error).__name__}: {error}", True)
            time.sleep(1)


def _script_ended_at() -> float | None:
    return _time_of("over") or _time_of("exit")


def _time_of(signal: str) -> float | None:
    with suppress(FileNotFoundError):
        return (CONTROL / signal).stat().st_mtime
    return None
