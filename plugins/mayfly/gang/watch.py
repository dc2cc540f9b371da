"""Follows a gang to its end, one poll at a time, so that a task and a trigger can both drive it."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from mayfly.errors import StorageError
from mayfly.gang.api import API_ERRORS, said_by
from mayfly.gang.client import GangClient
from mayfly.gang.pod.protocol import GRACE_AFTER_A_FAILURE, GRACE_WHEN_CANCELLED
from mayfly.gang.status import GangStatus, Rank
from mayfly.lease import Limits

log = logging.getLogger(__name__)
output_log = logging.getLogger("mayfly.output")

POLL_SECONDS = 1.0
_API_OUTAGE_SECONDS = 600
_LINES_A_POLL = 1000
_FIRST_LOOK_BACK_SECONDS = 600  # a trigger may start well after its gang


@dataclass(frozen=True)
class Ending:
    cause: str | None  # None is success, with proof from every rank


@dataclass
class GangWatch:
    gang: GangClient
    start_deadline: float
    limits: Limits
    check_cluster: Callable[[], object]  # raises if the target knows that the cluster has ended
    workdir_to_send: Path | None = None  # to pods that cannot fetch it
    clock: Callable[[], float] = time.time

    def __post_init__(self) -> None:
        self._answered_at = self.clock()
        self._followed_at = self.clock() - _FIRST_LOOK_BACK_SECONDS
        self._warned_at = float("-inf")
        self._last_line = 0
        self._sent_to: set[int] = set()
        self._announced = False
        self._failure: tuple[float, str] | None = None

    def poll(self) -> Ending | None:
        try:
            status = self.gang.status()
            self._answered_at = self.clock()
            self._send_workdir(status)
            self._narrate(status)
            return Ending(None) if status.succeeded else self._ending_if_failed(status)
        except API_ERRORS as error:
            if self._warned_at < self._answered_at:
                self._warned_at = self._answered_at
                log.warning("The cluster cannot be reached, and training goes on unseen: %s", said_by(error))
            with suppress(*API_ERRORS):
                self.check_cluster()
            if self.clock() - self._answered_at > _API_OUTAGE_SECONDS:
                return Ending(f"the cluster's API has not answered for {_API_OUTAGE_SECONDS} s: {said_by(error)}")
            return None

    def _send_workdir(self, status: GangStatus) -> None:
        for rank in status.ranks if self.workdir_to_send else ():
            if rank.pod and rank.has_a_live_sidecar and not rank.report and rank.number not in self._sent_to:
                assert self.workdir_to_send is not None
                started = self.clock()
                try:
                    self.gang.send_workdir(rank.pod["metadata"]["name"], self.workdir_to_send)
                except (StorageError, *API_ERRORS) as error:
                    log.warning("The workdir did not reach rank %d: %s", rank.number, said_by(error))
                else:
                    self._sent_to.add(rank.number)
                    self.start_deadline += self.clock() - started  # a slow uplink is no late pod

    def _ending_if_failed(self, status: GangStatus) -> Ending | None:
        if not status.has_a_board:
            return Ending("the gang was deleted from its cluster.")
        if self._failure is None:
            overdue = self._overdue(status)
            if not (cause := status.cause() or overdue):
                return None
            self.gang.request_stop(GRACE_WHEN_CANCELLED if cause == overdue else GRACE_AFTER_A_FAILURE)
            if cause == overdue:
                return Ending(cause)
            self._failure = self.clock(), cause
        # Waiting for the others to stop gives the true order of the failures. Their uploads are for `collect`.
        noticed, first_cause = self._failure
        if any(rank.is_training for rank in status.ranks) and self.clock() < noticed + GRACE_AFTER_A_FAILURE + 5:
            return None
        return Ending(status.cause() or first_cause)

    def _overdue(self, status: GangStatus) -> str | None:
        only_saves = all(rank.report and rank.report.ended for rank in status.ranks)
        if self.clock() > (self.limits.destroy if only_saves else self.limits.stop).timestamp():
            return self.limits.reached
        if not status.started and self.clock() > self.start_deadline:
            late = next(rank for rank in status.ranks if not rank.report)
            return f"rank {late.number} did not start in time: {late.why_pending}"
        return None

    def _narrate(self, status: GangStatus) -> None:
        if status.started and not self._announced:
            self._announced = True
            nodes = [f"rank {rank.number} on {rank.pod['spec'].get('nodeName')}" for rank in status.ranks if rank.pod]
            log.info("The gang is up: %s", ", ".join(nodes))
        # The live view is a courtesy. The stored log is the record.
        with suppress(*API_ERRORS):
            self._follow(status.ranks[0])

    def _follow(self, leader: Rank) -> None:
        if not (leader.pod and leader.report):
            return
        asked_at = self.clock()
        seconds = int(asked_at - self._followed_at) + 5
        echoed = self.gang.echoed_output(leader.pod["metadata"]["name"], seconds, _LINES_A_POLL)
        self._followed_at = asked_at
        numbered = (line.partition(" ") for line in echoed)
        new = [
            (int(number), text) for number, _, text in numbered if number.isdecimal() and int(number) > self._last_line
        ]
        if len(new) == _LINES_A_POLL:
            log.info("Rank 0 writes faster than this log follows. Its stored log has every line.")
        for number, text in new:
            output_log.info("%s", text)
            self._last_line = number
