"""
Reads one rank's log in one attempt, from its pod or from storage.

The pod's file, the stored log and a rescued one all start with the same bytes. So a reader that keeps its offset can
switch between them at any time, and neither repeats nor skips a line.
"""

import logging
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial

from mayfly import settings
from mayfly.agent.upload import LOG
from mayfly.errors import PodsUnreachableError, StorageError, UnreachableError
from mayfly.lease import Lease
from mayfly.lifecycle.step.pod_log import PodLog
from mayfly.state.leases import LeaseStore
from mayfly.storage.run_storage import RunStorage, is_elsewhere
from mayfly.transfer.stored_log import StoredLog

log = logging.getLogger(__name__)

_SECONDS_AN_EXEC = 10
_SECONDS_BETWEEN_LOOKS = 1
_SECONDS_BETWEEN_LOOKS_IN_STORAGE = 5
_SECONDS_OF_A_BRIEF_OUTAGE = 5  # a pod that ends cuts its stream, which is not worth a warning
_SECONDS_FOR_STORAGE_AFTER_THE_RUN = 120


class RankLog:
    """A reader of one rank's log in one attempt, which keeps its offset across sources."""

    def __init__(self, lease: Lease, attempt: int, rank: int) -> None:
        self.lease = lease  # as last read
        self.found = False  # whether any source has the log, even an empty one
        self._attempt, self._rank = attempt, rank
        self._offset = 0
        self._pod: PodLog | None = None
        self._state = _Outages()

    @property
    def has_begun(self) -> bool:
        return "train" in self.lease.phases and self.lease.step.attempt >= self._attempt

    def so_far(self) -> Iterator[bytes]:
        """Yields what the rank has written until now."""
        try:
            yield from self._from_the_pod_with_a_retry()
        except PodsUnreachableError as error:
            log.warning("%s The stored log may lack the newest lines.", error)
        if not self._pod_answered:
            yield from self._from_storage()

    def to_its_end(self) -> Iterator[bytes]:
        """
        Follows the log until the next attempt has begun or the run has ended. While it waits it yields empty pieces.
        """
        pod, storage = _Outages(), _Outages()
        next_look_in_storage = 0.0
        while not self.lease.outcome and self.lease.step.attempt <= self._attempt:
            if not self._is_whole:
                with pod.tolerated():
                    yield from self._from_the_pod(_SECONDS_AN_EXEC)
            if self.has_begun and not self._pod_answered and time.monotonic() >= next_look_in_storage:
                if not is_elsewhere(self.lease):
                    with storage.tolerated():
                        yield from self._from_storage()
                next_look_in_storage = time.monotonic() + _SECONDS_BETWEEN_LOOKS_IN_STORAGE
            yield from self._reload_lease(at_once=self._pod_answered and not self._is_whole)
        if self.has_begun and not self._is_whole:
            yield from self._rest_from_storage(storage)

    @property
    def _pod_answered(self) -> bool:
        return bool(self._pod and self._pod.answered)

    @property
    def _is_whole(self) -> bool:
        return bool(self._pod and self._pod.is_whole)

    def _reload_lease(self, *, at_once: bool = False) -> Iterator[bytes]:
        yield b""
        time.sleep(0 if at_once else _SECONDS_BETWEEN_LOOKS)
        with self._state.tolerated():
            self.lease = LeaseStore().get(self.lease.key)

    def _from_the_pod_with_a_retry(self) -> Iterator[bytes]:
        started = time.monotonic()
        offset = self._offset
        try:
            yield from self._from_the_pod(0)
        except PodsUnreachableError:
            if self._offset == offset and time.monotonic() > started + _SECONDS_OF_A_BRIEF_OUTAGE:
                raise
            time.sleep(_SECONDS_BETWEEN_LOOKS)
            yield from self._from_the_pod(0)

    def _from_the_pod(self, seconds: float) -> Iterator[bytes]:
        cluster = self.lease.ready_cluster
        if not (cluster and self.has_begun and self.lease.step.attempt == self._attempt):
            self._pod = None
            return
        if not self._pod or self._pod.cluster.name != cluster.name:
            self._pod = PodLog(self.lease, cluster, self._rank)
        try:
            yield from self._counted(self._pod.read(self._offset, seconds))
        except PodsUnreachableError:
            self._pod = None
            raise
        self.found |= self._pod.answered

    def _rest_from_storage(self, outages: "_Outages") -> Iterator[bytes]:
        """
        Yields the rest of the stored log, which must come before the next attempt's lines.

        It retries through an outage, but only for a limited time once the run has ended.
        """
        deadline = time.monotonic() + _SECONDS_FOR_STORAGE_AFTER_THE_RUN
        while time.monotonic() < deadline and not is_elsewhere(self.lease):
            with outages.tolerated():
                yield from self._from_storage()
                return
            if not self.lease.outcome:
                deadline = time.monotonic() + _SECONDS_FOR_STORAGE_AFTER_THE_RUN
            yield from self._reload_lease()
        yield from self._from_storage()

    def _from_storage(self) -> Iterator[bytes]:
        """Yields the stored log, or else a rescued one, which is complete and exists because the storage failed."""
        rescued = settings.home() / "rescue" / self.lease.key / f"rank-{self._rank}" / LOG
        if self.lease.step.attempt == self._attempt and self.lease.has_ended("collect") and rescued.is_file():
            self.found = True
            with rescued.open("rb") as file:
                file.seek(self._offset)
                yield from self._counted(iter(partial(file.read, 1 << 20), b""))
            return
        stored = StoredLog(self._storage.rclone, self._storage.layout.log(self._attempt, self._rank))
        if (size := stored.size()) is not None:
            self.found = True
            yield from self._counted(stored.read(self._offset, size))

    def _counted(self, pieces: Iterable[bytes]) -> Iterator[bytes]:
        for piece in pieces:
            self._offset += len(piece)
            self.found |= bool(piece)
            yield piece

    @cached_property
    def _storage(self) -> RunStorage:
        return RunStorage(self.lease)


class _Outages:
    """Tolerates the outages of one source, and warns once of each that lasts."""

    def __init__(self) -> None:
        self._since: float | None = None
        self._mentioned = False

    @contextmanager
    def tolerated(self) -> Iterator[None]:
        try:
            yield
        except (UnreachableError, StorageError) as error:
            self._since = self._since or time.monotonic()
            if not self._mentioned and time.monotonic() >= self._since + _SECONDS_OF_A_BRIEF_OUTAGE:
                self._mentioned = True
                log.warning("%s. Still trying.", str(error).rstrip("."))
        else:
            self._since, self._mentioned = None, False
