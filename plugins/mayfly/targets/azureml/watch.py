"""Follows an Azure ML job, through its queue and to its end."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

from mayfly.agent.output import as_shown
from mayfly.errors import StorageError, UnreachableError
from mayfly.gang.log_relay import LogRelay
from mayfly.gang.status import GangStatus
from mayfly.gang.watch import AttemptResult, GangWatch
from mayfly.targets.azureml.job_state import JobState
from mayfly.targets.azureml.status import JobStatus, NodeRank, SilenceDetector
from mayfly.transfer.stored_log import StoredLog

if TYPE_CHECKING:
    from mayfly.targets.azureml.gang import JobGang

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LOOKS, _SECONDS_BETWEEN_CALM_LOOKS = 1, 5  # each counts against ARM's limit
_SECONDS_BETWEEN_LOOKS_AT_THE_COMPUTE = 30
_SECONDS_FOR_THE_JOB_TO_END = 60  # after it has succeeded. The studio would otherwise show it as cancelled.
_SECONDS_FOR_THE_LAST_LINES = 15
_SECONDS_FOR_AN_ERROR = 600  # a job that is Finalizing has no error text yet
_MOST_BYTES_A_LOOK = 256 << 10


@dataclass
class JobWatch(GangWatch[NodeRank]):
    """Polls an Azure ML job until its attempt has a result, and relays rank 0's log from storage."""

    gang: "JobGang"
    clock: Callable[[], float] = time.time

    def __post_init__(self) -> None:
        super().__post_init__()
        self.limits, self.stop_grace_seconds = self.gang.spec.limits, self.gang.spec.job.stop_grace_seconds
        self._silence = SilenceDetector(self.clock)
        self._status: JobStatus | None = None
        self._next_look = self._next_reason = 0.0
        self._succeeded_at: float | None = None
        self._finalizing_since: float | None = None
        self._logged: set[str] = set()
        self._offset, self._log_is_whole = 0, False
        self._relay = LogRelay(self.gang.spec.step_key.arguments, self.gang.spec.attempt, self.clock)

    def poll(self) -> AttemptResult | None:
        if self.clock() < self._next_look:
            return None
        ending, status = super().poll(), self._status
        is_calm = status and (status.job.is_waiting or all(rank.is_training for rank in status.ranks))
        self._next_look = self.clock() + (_SECONDS_BETWEEN_CALM_LOOKS if is_calm else _SECONDS_BETWEEN_LOOKS)
        if ending and ending.cause is None and status and not status.job.has_no_processes:
            self._succeeded_at = self._succeeded_at or self.clock()
            return ending if self.clock() > self._succeeded_at + _SECONDS_FOR_THE_JOB_TO_END else None
        return ending

    def _look(self) -> JobStatus:
        self._status = self._silence.judge(self.gang.status())
        return self._status

    def _note_an_outage(self) -> None:
        # An outage of the storage alone is no reason to end a job that is running.
        self._silence.note_an_outage()
        self.gang.take_up_renewed_keys()
        if (job := self.gang.job()) and not job.is_over:
            self._warned_at = self._answered_at = self.clock()

    def _request_stop(self, grace_seconds: int) -> None:
        self.gang.request_stop(grace_seconds)

    def _result_if_failed(self, status: GangStatus[NodeRank]) -> AttemptResult | None:
        job, is_anybody_up = status.ranks[0].job, any(rank.is_up for rank in status.ranks)
        has_a_cause_of_its_own = (
            job.was_cancelled
            or job.was_preempted
            or (is_anybody_up and job.has_no_processes)
            or any(rank.was_requeued or (rank.report and rank.report.error) for rank in status.ranks)
        )
        if status.started or not status.has_status_store or has_a_cause_of_its_own:
            return super()._result_if_failed(status)
        if job.has_no_processes:
            return self._ending_without_ranks(job)
        return super()._result_if_failed(status) if self.gang.is_starting(status) else self._give_up_waiting(job)

    def _ending_without_ranks(self, job: JobState) -> AttemptResult | None:
        self._finalizing_since = self._finalizing_since or self.clock()
        if not job.is_over and self.clock() < self._finalizing_since + _SECONDS_FOR_AN_ERROR:
            return None
        cause = f"the job ended before its ranks had started. {job.error or 'It gives no reason.'}\n{self.gang.page}"
        if self.gang.spec.has_started_here:  # so the image and the permissions are fine
            return AttemptResult(cause, "preemption", had_started=False)
        return AttemptResult(cause, turned_away=True)

    def _give_up_waiting(self, job: JobState) -> AttemptResult:
        if job.is_waiting:
            why = self.gang.workspace.why_no_nodes(self.gang.submission.pool) or "Its compute names no reason."
            advice = "Try again later, add another placement, or raise `provision_timeout`."
            cause = f"the job stayed {job.status} for too long. {why}\n{advice}"
        else:
            cause = f"the job is {job.status}, and its ranks did not start in time.\n{self.gang.page}"
        self._request_stop(0)  # a rank that reports after this sees it, and never starts its script
        if self._look().started:
            return AttemptResult("its nodes arrived just after the wait for them had timed out.", "preemption")
        return AttemptResult(cause, turned_away=True, may_pass=job.is_waiting)

    def _result_if_late(self, status: GangStatus[NodeRank]) -> AttemptResult | None:
        return None  # `_ending_if_failed` has already treated a late start as a rejected launch

    def _seconds_to_place_the_blame(self, status: GangStatus[NodeRank]) -> float:
        for_the_log = _SECONDS_FOR_THE_LAST_LINES * status.ranks[0].is_saving_or_yet_to
        for_the_error = _SECONDS_FOR_THE_JOB_TO_END * (status.ranks[0].job.status == "Finalizing")
        return max(super()._seconds_to_place_the_blame(status), for_the_log, for_the_error)

    def _follow(self, status: GangStatus[NodeRank]) -> None:
        leader, job = status.ranks[0], status.ranks[0].job
        if not status.started and status.has_status_store:
            self._log_once(f"The job is {job.status}.")
        if job.is_waiting and self.clock() >= self._next_reason:
            self._next_reason = self.clock() + _SECONDS_BETWEEN_LOOKS_AT_THE_COMPUTE
            with suppress(UnreachableError):
                if why := self.gang.workspace.why_no_nodes(self.gang.submission.pool):
                    self._log_once(f"Its compute says: {why}")
        is_whole = bool(leader.report and leader.report.done_saving)
        if leader.report and not self._log_is_whole:
            with suppress(StorageError):
                self._relay_new_lines(is_whole)
                self._log_is_whole = is_whole

    def _log_once(self, message: str) -> None:
        if message not in self._logged:
            self._logged.add(message)
            log.info("%s", message)

    def _relay_new_lines(self, is_whole: bool) -> None:
        """Relays the new lines of rank 0's stored log. `is_whole` says that no more will come."""
        storage = self.gang.storage
        stored = StoredLog(storage.rclone, storage.layout.log(self.gang.spec.attempt, 0))
        size = stored.size() or 0
        start = max(self._offset, size - _MOST_BYTES_A_LOOK)
        *lines, rest = b"".join(stored.read(start, size)).split(b"\n")
        if after_a_gap := start > self._offset:
            del lines[:1]
        if rest and (is_whole or b"\r" in rest):  # a progress bar may never end its line
            lines, rest = [*lines, rest], b""
        self._offset = max(start, size) - len(rest)
        self._relay.pass_on(map(as_shown, lines), after_a_gap=after_a_gap, are_the_last=is_whole)
