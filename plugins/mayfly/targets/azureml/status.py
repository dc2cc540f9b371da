"""Derives each rank's status from the Azure ML job and the status store, and detects dead nodes by their silence."""

import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace

from mayfly.agent.protocol import heartbeats_in, stacks_in, statuses_in
from mayfly.agent.status_store import object_heartbeat_interval
from mayfly.gang.status import GangStatus, Rank
from mayfly.step import FailureKind
from mayfly.targets.azureml.job_state import JobState
from mayfly.targets.azureml.node.config import KEPT_FILES, REQUEUED

_MISSED_HEARTBEATS_UNTIL_SUSPECT = 10
SECONDS_WITH_A_WITNESS = 90
SECONDS_WITHOUT_A_WITNESS = 900  # the nodes may be cut off from the storage while Airflow is not


@dataclass(frozen=True)
class NodeRank(Rank):
    """The status of one rank, together with the state of the job that it runs in."""

    job: JobState = field(default=JobState("", "NotStarted"))
    was_requeued: bool = False

    @property
    def node(self) -> str | None:
        return f"node {self.number} of {self.job.name}" if self.is_up else None

    @property
    def succeeded(self) -> bool:
        # The results must be stored too, since nobody can fetch files from a node.
        return super().succeeded and bool(self.report and self.report.saved)

    @property
    def has_a_live_sidecar(self) -> bool:
        return self.is_up and not (self.job.has_no_processes or self.was_requeued or self.is_silent)

    @property
    def was_preempted(self) -> bool:
        if self.succeeded or self.job.was_cancelled:
            return False
        if self.report and (self.report.preempted or self.report.done_saving):
            return self.report.preempted
        return self.job.was_preempted or self.was_requeued or (self.is_up and not self.has_a_live_sidecar)

    def own_failure(self) -> str | None:
        failure = super().own_failure()
        if not (self.report and self.report.save_error):
            return failure
        kept = f"Azure ML keeps them among the outputs of the job {self.job.name}, in {KEPT_FILES}."
        unsaved = f"rank {self.number} could not store its files: {self.report.save_error}\n{kept}"
        return f"{failure}\nThen {unsaved}" if failure else unsaved

    def _why_lost(self) -> str | None:
        if self.report and self.report.done_saving and not self.report.preempted:
            return None
        if self.was_requeued:
            return "Azure ML took back a node, and queued the job again"
        if self.job.has_no_processes:
            return f"its job is {self.job.status}" + (f": {self.job.error}" if self.job.error else "")
        if self.report and self.report.preempted:
            return "Azure ML told it to end"
        return "its node has fallen silent" if self.is_silent else None


@dataclass(frozen=True)
class JobStatus(GangStatus[NodeRank]):
    """The status of a gang that runs as an Azure ML job."""

    @property
    def job(self) -> JobState:
        return self.ranks[0].job

    def cause(self) -> str | None:
        had_ended = any(rank.report and rank.report.script_failed and not rank.report.preempted for rank in self.ranks)
        if self.job.was_cancelled and not had_ended and not self.succeeded:
            return f"the job {self.job.name} was cancelled in Azure ML, by somebody or at its timeout."
        return super().cause()

    def blame(self) -> FailureKind | None:
        return None if self.job.was_cancelled else super().blame()


def status_of(size: int, entries: Mapping[str, str], job: JobState | None) -> JobStatus:
    """Builds a gang's status from the status store's entries and the job, which is None before it is submitted."""
    reports, heartbeats, stacks = statuses_in(entries), heartbeats_in(entries), stacks_in(entries)
    if not job:
        return JobStatus([NodeRank(each, None) for each in range(size)], has_status_store=False)
    # A job's status can lag behind its nodes, so Queued proves nothing while they still send heartbeats.
    newest = max((heartbeat.at for heartbeat in heartbeats.values()), default=None)
    are_gone = (
        newest is not None and time.time() > newest + _MISSED_HEARTBEATS_UNTIL_SUSPECT * object_heartbeat_interval(size)
    )
    requeued = REQUEUED in entries or (job.is_waiting and are_gone)
    return JobStatus(
        [
            NodeRank(
                each, reports.get(each), heartbeats.get(each), stacks=stacks.get(each), job=job, was_requeued=requeued
            )
            for each in range(size)
        ]
    )


@dataclass
class SilenceDetector:
    """
    Detects dead nodes from their missing heartbeats, where the job does not report them.

    A silent rank counts as dead soon if another rank (a witness) is heard all the while, and only late if none is.

    :param clock: Returns the time in seconds.
    :param known_dead: The nodes that were found dead earlier.
    """

    clock: Callable[[], float]
    known_dead: Collection[str] = ()

    def __post_init__(self) -> None:
        self._heard: dict[int, tuple[float, float]] = {}  # each rank's newest heartbeat, and when it was first seen
        self._listening_since = self._others_since = self._anybody_at = self.clock()

    def note_an_outage(self) -> None:
        """Restarts the timers, since no heartbeat can be seen while the status store is unreachable."""
        self._listening_since = self._others_since = self.clock()

    def judge(self, status: JobStatus) -> JobStatus:
        """Records new heartbeats, and returns the status with `is_silent` set for each rank."""
        now, suspect_after = (
            self.clock(),
            _MISSED_HEARTBEATS_UNTIL_SUSPECT * object_heartbeat_interval(len(status.ranks)),
        )
        if now > self._anybody_at + suspect_after:
            self._others_since = now
        for rank in status.ranks:
            if rank.heartbeat and self._heard.get(rank.number, (None,))[0] != rank.heartbeat.at:
                self._heard[rank.number], self._anybody_at = (rank.heartbeat.at, now), now

        def is_silent(rank: NodeRank) -> bool:
            if rank.number not in self._heard or (rank.report and rank.report.done_saving):
                return False
            if rank.node in self.known_dead:
                return True
            heard_at = self._heard[rank.number][1]
            is_alone = now > max(heard_at, self._others_since) + max(SECONDS_WITH_A_WITNESS, 2 * suspect_after)
            return is_alone or now > max(heard_at, self._listening_since) + SECONDS_WITHOUT_A_WITNESS

        return replace(status, ranks=[replace(rank, is_silent=is_silent(rank)) for rank in status.ranks])
