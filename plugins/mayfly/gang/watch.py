"""Follows a gang to its end, one poll at a time, so that a task and a trigger can both drive it."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Generic, Self

from mayfly import connections
from mayfly.agent.protocol import GRACE_AFTER_A_FAILURE, gpu_use_in
from mayfly.causes import Cause
from mayfly.cluster import Limits
from mayfly.errors import LoginRefusedError, Reason, UnreachableError
from mayfly.gang.status import GangStatus, Rank, RankType
from mayfly.job.gpu_policy import IDLE_PERCENT
from mayfly.step import FailureKind

log = logging.getLogger(__name__)

POLL_SECONDS = 1.0
_OUTAGES = (UnreachableError, OSError)  # this machine's own lack of files or memory says nothing against the gang
_SECONDS_BETWEEN_LOGINS = 10
API_OUTAGE_SECONDS = 3600  # the ranks train on without it
_SECONDS_TO_TELL_A_BUG_FROM_A_LOSS = 300


@dataclass(frozen=True)
class AttemptResult:
    """How an attempt has ended. The trigger's event carries these fields, so their names are stored."""

    cause: str | None  # None is success, with proof from every rank
    blame: FailureKind | None = None  # None: another attempt would do no better
    silent_nodes: list[str] = field(default_factory=list)
    had_started: bool = True
    turned_away: bool = False  # the placement never started the gang, so the same attempt goes to another
    may_pass: bool = False  # that was for lack of capacity
    reason: str = field(default=Reason.OTHER, compare=False)
    rank: int | None = field(default=None, compare=False)  # the one that failed first
    faulty_nodes: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, status: GangStatus[Rank], limits: Limits, fallback: str | None = None) -> Self:
        """Returns the result of a gang that has failed. `fallback` is the cause if the status no longer shows one."""
        silent = [rank.node for rank in status.ranks if rank.is_silent and rank.node]
        return cls(
            status.cause() or fallback,
            status.blame(),
            silent,
            status.started,
            reason=(status.limit_reason or limits.reason) if status.limit else status.reason(),
            rank=status.first_failed_rank(),
            faulty_nodes=[rank.node for rank in status.faulty_ranks if rank.node],
        )

    @property
    def failure(self) -> Cause | None:
        return None if self.cause is None else Cause(reason=self.reason, text=self.cause, rank=self.rank)


class GangWatch(ABC, Generic[RankType]):
    """Polls a gang, logs its progress, and decides when and how its attempt has ended."""

    limits: Limits
    stop_grace_seconds: int
    clock: Callable[[], float]

    def __post_init__(self) -> None:
        self._answered_at = self.clock()
        self._warned_at = self._refused_at = float("-inf")
        self._announced = False
        self.has_answered = False
        self.failure_to_answer: str | None = None  # the error of the last poll
        self._last_event_at: dict[int, float] = {}
        self._failure: tuple[float, str] | None = None
        self.on_idle_gpus: Callable[[], None] | None = None  # called once, when they have done nothing for long

    @abstractmethod
    def _look(self) -> GangStatus[RankType]:
        """Returns the gang's status, with its dead nodes marked."""

    @abstractmethod
    def _note_an_outage(self) -> None:
        """Handles a poll that got no answer. Raises if the target knows that the cluster has ended."""

    @abstractmethod
    def _request_stop(self, grace_seconds: int) -> None: ...

    @abstractmethod
    def _result_if_late(self, status: GangStatus[RankType]) -> AttemptResult | None:
        """Returns the attempt's result if its ranks have not all come up in time."""

    @abstractmethod
    def _follow(self, status: GangStatus[RankType]) -> None:
        """Passes rank 0's new lines on to the task log."""

    def _with_node_faults(self, status: GangStatus[RankType]) -> GangStatus[RankType]:
        """Returns the status of a failed gang, with what the platform says about each node's GPUs."""
        return status

    @property
    def pause(self) -> float:
        """The seconds to wait until the next poll."""
        return _SECONDS_BETWEEN_LOGINS if self._refused_at >= self._answered_at else POLL_SECONDS

    def poll(self) -> AttemptResult | None:
        """Looks at the gang once. Returns the attempt's result if it has ended, and otherwise None."""
        try:
            status = self._look()
            self._answered_at, self.has_answered, self.failure_to_answer = self.clock(), True, None
            self._narrate(status)
            return AttemptResult(None) if status.succeeded else self._result_if_failed(status)
        except _OUTAGES as error:
            self.failure_to_answer = str(error)
            connections.invalidate_cache()
            if self._warned_at < self._answered_at:
                self._warned_at = self._answered_at
                log.warning("The cluster cannot be reached. If it still exists, training goes on unseen: %s", error)
            with suppress(*_OUTAGES):
                self._note_an_outage()
            if isinstance(error, LoginRefusedError):  # ending the run would gain nothing, since no destroy could work
                self._refused_at = self.clock()
                return AttemptResult(str(error)) if self.clock() > self.limits.deadline.timestamp() else None
            if self.clock() - max(self._answered_at, self._refused_at) > API_OUTAGE_SECONDS:
                return AttemptResult(
                    f"the cluster's API has not answered for {API_OUTAGE_SECONDS} s: {error}", reason=Reason.UNREACHABLE
                )
            return None

    def _result_if_failed(self, status: GangStatus[RankType]) -> AttemptResult | None:
        if not status.has_status_store:
            return AttemptResult("the gang was deleted from its cluster.")
        if self._failure is None:
            cause, overdue = status.cause(), self._ending_at_a_cap(status) or self._result_if_late(status)
            if overdue and (cause is None or (status.limit and overdue.reason == self.limits.reason)):
                self._request_stop(self.stop_grace_seconds)
                return overdue
            if not cause:
                return None
            # A rank that was stopped ends the others by itself. Asking again would cut short a cancel's grace.
            if not any(rank.report and rank.report.stopped and not rank.report.preempted for rank in status.ranks):
                self._request_stop(GRACE_AFTER_A_FAILURE)
            self._failure = self.clock(), cause
        noticed, first_cause = self._failure
        if self.clock() < noticed + self._seconds_to_place_the_blame(status):
            return None
        return AttemptResult.of(self._with_node_faults(status), self.limits, first_cause)

    def _seconds_to_place_the_blame(self, status: GangStatus[RankType]) -> float:
        """Returns how long to wait after a failure, to tell an error of the script from a lost node."""
        if status.faulty_ranks or any(rank.was_preempted for rank in status.ranks):
            return 0
        if not any(rank.is_training for rank in status.ranks):  # their uploads are for `collect`
            return 0
        # A healthy rank stops within seconds. One that does not may be dead or dying, and the cause of the crash.
        can_restart = self.clock() < self.limits.stop.timestamp()
        return _SECONDS_TO_TELL_A_BUG_FROM_A_LOSS if can_restart else GRACE_AFTER_A_FAILURE + 5

    def _ending_at_a_cap(self, status: GangStatus[RankType]) -> AttemptResult | None:
        only_saves = all(rank.report and rank.report.ended for rank in status.ranks)
        is_reached = self.clock() > (self.limits.destroy if only_saves else self.limits.stop).timestamp()
        return AttemptResult(self.limits.reached, had_started=False, reason=self.limits.reason) if is_reached else None

    def _narrate(self, status: GangStatus[RankType]) -> None:
        """Logs the gang's start, the ranks' new events and rank 0's new output."""
        if status.started and not self._announced:
            self._announced = True
            log.info("The gang is up: %s", ", ".join(f"rank {rank.number} on {rank.node}" for rank in status.ranks))
            if (leader := status.ranks[0].report) and leader.restored:
                log.info("It goes on from the checkpoint %s", ", ".join(leader.restored))
        for rank in status.ranks:
            for at, text, is_a_warning in rank.heartbeat.events if rank.heartbeat else ():
                if at > self._last_event_at.get(rank.number, 0):
                    self._last_event_at[rank.number] = at
                    who = f"Rank {rank.number}: " if is_a_warning else ""
                    log.log(logging.WARNING if is_a_warning else logging.INFO, "%s%s", who, text)
        use = gpu_use_in(rank.heartbeat for rank in status.ranks if rank.is_training)
        if use is not None and use < IDLE_PERCENT and (tell := self.on_idle_gpus):
            self.on_idle_gpus = None
            tell()
        # The live output is best effort. The stored log is complete.
        with suppress(*_OUTAGES):
            self._follow(status)
