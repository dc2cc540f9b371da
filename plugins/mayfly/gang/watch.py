"""Follows a gang to its end, one poll at a time, so that a task and a trigger can both drive it."""

import logging
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from mayfly.errors import StorageError
from mayfly.gang.api import API_ERRORS, said_by
from mayfly.gang.client import GangClient
from mayfly.gang.liveness import Liveness
from mayfly.gang.pod.protocol import GRACE_AFTER_A_FAILURE, GRACE_WHEN_CANCELLED
from mayfly.gang.status import Blame, GangStatus, Rank
from mayfly.lease import Limits

log = logging.getLogger(__name__)
output_log = logging.getLogger("mayfly.output")

POLL_SECONDS = 1.0
API_OUTAGE_SECONDS = 3600  # the pods train on without it
_SECONDS_TO_TELL_A_BUG_FROM_A_LOSS = 300
_SECONDS_FOR_A_KUBELETS_REASON = 10
_LINES_A_POLL = 1000
_FIRST_LOOK_BACK_SECONDS = 600  # a trigger may start well after its gang


@dataclass(frozen=True)
class Ending:
    cause: str | None  # None is success, with proof from every rank
    blame: Blame | None = None  # None: another attempt would do no better
    silent_nodes: list[str] = field(default_factory=list)
    had_started: bool = True


@dataclass
class GangWatch:
    gang: GangClient
    start_deadline: float
    limits: Limits
    check_cluster: Callable[[], object]  # raises if the target knows that the cluster has ended
    archives_to_send: Sequence[Path] = ()  # to pods that cannot fetch them
    can_wait_for_nodes: bool = False  # which only those of this machine need not
    clock: Callable[[], float] = time.time

    def __post_init__(self) -> None:
        self._answered_at = self.clock()
        self._followed_at = self.clock() - _FIRST_LOOK_BACK_SECONDS
        self._warned_at = float("-inf")
        self._last_line = 0
        self._sent_to: set[int] = set()
        self._announced = False
        self._liveness = Liveness(self.gang.node_answers, self.clock, nodes_are_local=not self.can_wait_for_nodes)
        self._news_until: dict[int, float] = {}
        self._failure: tuple[float, str] | None = None

    def poll(self) -> Ending | None:
        try:
            asked_at, status = self.clock(), self.gang.status()
            self._answered_at = self.clock()
            self._liveness.note_a_lag(self._answered_at - asked_at)
            status = self._liveness.judge(status)
            self._send_archives(status)
            self._narrate(status)
            return Ending(None) if status.succeeded else self._ending_if_failed(status)
        except API_ERRORS as error:
            self._liveness.note_an_outage()
            if self._warned_at < self._answered_at:
                self._warned_at = self._answered_at
                log.warning("The cluster cannot be reached, and training goes on unseen: %s", said_by(error))
            with suppress(*API_ERRORS):
                self.check_cluster()
            if self.clock() - self._answered_at > API_OUTAGE_SECONDS:
                return Ending(f"the cluster's API has not answered for {API_OUTAGE_SECONDS} s: {said_by(error)}")
            return None

    def _send_archives(self, status: GangStatus) -> None:
        for rank in status.ranks if self.archives_to_send else ():
            if rank.pod and rank.has_a_live_sidecar and not rank.report and rank.number not in self._sent_to:
                started = self.clock()
                try:
                    for archive in self.archives_to_send:
                        self.gang.send(rank.pod["metadata"]["name"], archive)
                except (StorageError, *API_ERRORS) as error:
                    log.warning("What rank %d needs to start did not reach it: %s", rank.number, said_by(error))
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
                lacks_a_node = cause != self.limits.reached and any(not rank.node for rank in status.ranks)
                return Ending(cause, "preemption" if lacks_a_node and self.can_wait_for_nodes else None, [], False)
            self._failure = self.clock(), cause
        noticed, first_cause = self._failure
        if self.clock() < noticed + self._seconds_to_place_the_blame(status):
            return None
        silent = [rank.node for rank in status.ranks if rank.is_silent and rank.node]
        return Ending(status.cause() or first_cause, status.blame(), silent, status.started)

    def _seconds_to_place_the_blame(self, status: GangStatus) -> float:
        if preempted := [rank for rank in status.ranks if rank.was_preempted]:
            return _SECONDS_FOR_A_KUBELETS_REASON * all(rank.may_be_over_its_share for rank in preempted)
        if not any(rank.is_training for rank in status.ranks):  # their uploads are for `collect`
            return 0
        # A healthy rank stops within seconds. One that does not may be dead or dying, and the cause of the crash.
        can_restart = self.clock() < self.limits.stop.timestamp()
        return _SECONDS_TO_TELL_A_BUG_FROM_A_LOSS if can_restart else GRACE_AFTER_A_FAILURE + 5

    def _overdue(self, status: GangStatus) -> str | None:
        only_saves = all(rank.report and rank.report.ended for rank in status.ranks)
        if self.clock() > (self.limits.destroy if only_saves else self.limits.stop).timestamp():
            return self.limits.reached
        late = next((rank for rank in status.ranks if not rank.is_up), None)
        if late and self.clock() > self.start_deadline:
            unmounted = late.pod and late.node and self.gang.mount_failure(late.pod["metadata"]["name"])
            return f"rank {late.number} did not start in time: {unmounted or late.why_pending}"
        return None

    def _narrate(self, status: GangStatus) -> None:
        if status.started and not self._announced:
            self._announced = True
            log.info("The gang is up: %s", ", ".join(f"rank {rank.number} on {rank.node}" for rank in status.ranks))
            if (leader := status.ranks[0].report) and leader.restored:
                log.info("It goes on from the checkpoint %s", ", ".join(leader.restored))
        for rank in status.ranks:
            for at, text, is_a_warning in rank.pulse.news if rank.pulse else ():
                if at > self._news_until.get(rank.number, 0):
                    self._news_until[rank.number] = at
                    who = f"Rank {rank.number}: " if is_a_warning else ""
                    log.log(logging.WARNING if is_a_warning else logging.INFO, "%s%s", who, text)
        # The live view is a courtesy. The stored log is the record.
        with suppress(*API_ERRORS):
            self._follow(status.ranks[0])

    def _follow(self, leader: Rank) -> None:
        if not (leader.pod and leader.report) or self._liveness.is_in_doubt(leader):  # asking a dead node hangs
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
