"""The status of a gang's ranks, and the cause when the gang has failed."""

import signal
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Generic, TypeVar

from mayfly.agent.gpu_errors import advice_on
from mayfly.agent.protocol import RankHeartbeat, RankStacks, RankStatus
from mayfly.errors import Reason
from mayfly.gang import stacks
from mayfly.step import FailureKind
from mayfly.util.durations import duration_text

_RANKS_EXPLAINED = 4


@dataclass(frozen=True)
class Rank(ABC):
    """The status of one rank, which is one node of the gang. A subclass adds what its platform knows about the node."""

    number: int
    report: RankStatus | None
    heartbeat: RankHeartbeat | None = None
    is_silent: bool = False  # neither the rank nor its node answers
    stacks: RankStacks | None = None
    node_fault: str | None = None  # what its platform says is wrong with its GPUs

    @property
    @abstractmethod
    def node(self) -> str | None: ...

    @property
    @abstractmethod
    def was_preempted(self) -> bool: ...

    @property
    @abstractmethod
    def has_a_live_sidecar(self) -> bool: ...

    @abstractmethod
    def _why_lost(self) -> str | None:
        """Returns why the platform has lost the rank, or None if it has not."""

    @property
    def succeeded(self) -> bool:
        """
        Whether the script succeeded and the last upload has ended. `collect` fetches any files that it could not store.
        """
        return bool(self.report and self.report.done_saving and not self.report.script_failed)

    @property
    def is_up(self) -> bool:
        """
        Whether the rank's sidecar has been heard from. It may still be fetching data, for which there is no time limit.
        """
        return bool(self.report or self.heartbeat)

    @property
    def is_training(self) -> bool:
        return bool(self.report and not self.report.ended and self.has_a_live_sidecar)

    @property
    def is_saving_or_yet_to(self) -> bool:
        return bool(self.report and not self.report.done_saving and self.has_a_live_sidecar)

    @property
    def hardware_fault(self) -> str | None:
        """What is wrong with its node's GPUs, unless its script has succeeded anyway."""
        return None if self.succeeded else (self.report and self.report.hardware_fault) or self.node_fault

    def own_failure(self) -> str | None:
        """
        Returns why this rank has failed, or None.

        A rank that was stopped only because another had failed also gives None.
        """
        report = self.report
        if fault := self.hardware_fault:
            headline = f"rank {self.number} lost its node {self.node} to a hardware fault: {fault}"
            return _with_last_lines(headline, report) if report else f"{headline}."
        if report and report.error:
            return _with_last_lines(f"rank {self.number} {report.error}", report)
        if report and report.script_failed and not report.stopped:
            headline = f"rank {self.number} failed: `{report.step}` {_exit(report.exit_code)}"
            return "\n".join(filter(None, [_with_last_lines(headline, report), report.advice]))
        if not self.succeeded and (trouble := self._why_lost()):
            return "\n".join(
                filter(None, [f"rank {self.number} was lost: {trouble.removesuffix('.')}.", advice_on(trouble)])
            )
        return None


RankType = TypeVar("RankType", bound=Rank, covariant=True)


@dataclass(frozen=True)
class GangStatus(Generic[RankType]):
    """The status of all ranks of a gang at one moment."""

    ranks: Sequence[RankType]
    has_status_store: bool = True

    @property
    def started(self) -> bool:
        return all(rank.report for rank in self.ranks)

    @property
    def succeeded(self) -> bool:
        return all(rank.succeeded for rank in self.ranks)

    def cause(self) -> str | None:
        """
        Returns why the gang has failed, or None.

        The earliest failure comes first, since it often causes the later ones.
        """
        if limit := self.limit:
            return "\n".join([limit, *stacks.summary_of(self._last_stacks)])
        if self.reason() == Reason.STALLED:
            return self._stall
        by_time = self._suspects()
        if failures := [failure for rank in by_time if (failure := rank.own_failure())]:
            more = len(failures) - _RANKS_EXPLAINED
            return "\nThen ".join(failures[:_RANKS_EXPLAINED]) + (
                f"\nAnd {more} more: see their logs." if more > 0 else ""
            )
        reports = {rank.number: rank.report for rank in by_time if rank.report}
        if stopped := [number for number, report in reports.items() if report.stopped]:
            return f"rank {stopped[0]} was stopped before its script had ended."
        return None

    def reason(self) -> Reason:
        """Returns the code for `cause`, unless that is a limit."""
        if self.faulty_ranks:
            return Reason.HARDWARE
        if any(rank.was_preempted for rank in self.ranks):
            return Reason.PREEMPTED
        if self._stall:
            return Reason.STALLED
        reports = (rank.report for rank in self.ranks if rank.report and not rank.report.error)
        return (
            Reason.SCRIPT_FAILED if any(each.script_failed and not each.stopped for each in reports) else Reason.OTHER
        )

    def first_failed_rank(self) -> int | None:
        """Returns the rank that `cause` names first, if it names one."""
        if self.limit or self.reason() == Reason.STALLED:
            return None
        stopped = (rank for rank in self._suspects() if rank.report and rank.report.stopped)
        return next((rank.number for rank in (*filter(Rank.own_failure, self._suspects()), *stopped)), None)

    def _suspects(self) -> list[RankType]:
        """Returns the faulty or else the preempted ranks, or else all, in the order in which they ended."""
        preempted = [rank for rank in self.ranks if rank.was_preempted]
        return sorted(
            self.faulty_ranks or preempted or self.ranks, key=lambda rank: (rank.report and rank.report.ended_at) or 0
        )

    def blame(self) -> FailureKind | None:
        """
        Returns the kind of failure for the restart policy, or None if a restart would not help.

        A lost rank makes the others crash, so it outweighs their errors. torchrun's exit code does not tell the two
        apart.
        """
        if self.limit:
            return None
        if self.faulty_ranks or any(rank.was_preempted for rank in self.ranks):
            return "preemption"
        failed = (rank.report for rank in self.ranks if rank.own_failure())
        return "error" if self._stall or any(report and report.started_at for report in failed) else None

    @property
    def faulty_ranks(self) -> list[RankType]:
        return [rank for rank in self.ranks if rank.hardware_fault]

    @property
    def limit(self) -> str | None:
        """The message of the limit at which the ranks stopped themselves, if they did."""
        return self._at_a_limit.limit if self._at_a_limit else None

    @property
    def limit_reason(self) -> str | None:
        """That limit's code, unless it is one of the run's two caps."""
        return self._at_a_limit.limit_reason if self._at_a_limit else None

    @property
    def _at_a_limit(self) -> RankStatus | None:
        reports = (rank.report for rank in self.ranks if rank.report and rank.report.stopped and rank.report.limit)
        # GPUs also idle because one of them has failed, and that is worth a restart.
        return next((each for each in reports if not (each.limit_reason and self.faulty_ranks)), None)

    @property
    def _last_stacks(self) -> dict[int, RankStacks]:
        return {rank.number: rank.stacks for rank in self.ranks if rank.stacks and rank.stacks.is_last}

    @property
    def _stall(self) -> str | None:
        reports = {rank.number: rank.report for rank in self.ranks if rank.report}
        if not (seconds := max((report.stalled_for or 0 for report in reports.values()), default=0)):
            return None
        span = duration_text(timedelta(seconds=seconds))
        headline = f"the job stalled: no rank printed anything or wrote a file for {span} (`stall_timeout`)."
        words = (
            _with_last_lines(
                f"Rank {number} {'was stopped' if report.stopped or not report.ended else 'had ended'}", report
            )
            for number, report in reports.items()
        )
        return "\n".join([headline, *stacks.summary_of(self._last_stacks), *words])


def _exit(code: int | None) -> str:
    if code is not None and code - 128 in set(signal.Signals):
        return f"exited with code {code} ({signal.Signals(code - 128).name})"
    return f"exited with code {code}"


def _with_last_lines(headline: str, report: RankStatus) -> str:
    if not report.last_lines:
        return f"{headline}."
    return "\n".join([f"{headline}.", "Its last lines:", *(f"  | {line}" for line in report.last_lines)])
