"""Runs a gang as one Azure ML job. Its ranks can be reached only through the status store in the run's storage."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property
from typing import TYPE_CHECKING

from mayfly.agent.protocol import RELEASE, STACKS, STOP
from mayfly.agent.status_store import StatusFolder
from mayfly.errors import ProvisionError, StorageError, UnreachableError
from mayfly.gang.base import Gang
from mayfly.gang.status import GangStatus
from mayfly.storage.run_storage import RunStorage
from mayfly.targets.azureml.job_state import JobState
from mayfly.targets.azureml.options import compute_name
from mayfly.targets.azureml.status import JobStatus, NodeRank, SilenceDetector, status_of
from mayfly.targets.azureml.submission import Submission
from mayfly.targets.azureml.watch import JobWatch
from mayfly.targets.azureml.workspace import Workspace
from mayfly.targets.common.helpers import connection_of, wait_until

if TYPE_CHECKING:
    from mayfly.targets.azureml.vault import Vault

log = logging.getLogger(__name__)

USUAL_PROVISION_TIMEOUT = timedelta(minutes=30)
_TO_PULL_AN_IMAGE = timedelta(minutes=30)
_SECONDS_TO_END_BY_ITSELF = 30
_SECONDS_TO_CANCEL = 600
_SECONDS_FOR_THE_OUTPUTS = 3600


@dataclass
class JobGang(Gang[NodeRank]):
    """
    The ranks of one attempt, as the nodes of an Azure ML command job.

    :param submission: The job's definition and input files.
    :param vault: Returns the key vault for the job's secrets, or None if there is none.
    """

    submission: Submission
    vault: Callable[[Workspace], "Vault | None"]

    @cached_property
    def workspace(self) -> Workspace:
        return Workspace(self.spec.cluster.provider_data)

    @cached_property
    def storage(self) -> RunStorage:
        return RunStorage(self.spec)

    def take_up_renewed_keys(self) -> None:
        """Drops the cached clients, so that later calls use credentials that have been renewed."""
        vars(self).pop("storage", None)
        # Only after a change, since a new client would log in again.
        if self.workspace.api.connection != connection_of(self.spec.cluster.provider_data):
            del self.workspace

    @property
    def page(self) -> str:
        return f"https://ml.azure.com/runs/{self.submission.name}?wsid={self.spec.cluster.provider_data['workspace']}"

    def await_nodes(
        self, raise_if_stopped: Callable[[], None], *, is_new: bool, outlast_a_stock_out: bool
    ) -> list[str]:
        # A compute scales up only for a job, so the wait for nodes happens in the job's queue.
        if not is_new and not self.workspace.api.get(self.workspace.compute_id(self.submission.pool)):
            raise ProvisionError(f"the compute of {self.spec.cluster.name} was deleted.")
        return []

    def launch(self, secrets: Mapping[str, str]) -> None:
        if self.job():
            log.info("The job %s was submitted already: %s", self.submission.name, self.page)
            return
        with _storage_errors_as_unreachable():
            self.submission.store_the_inputs(self.storage.rclone, secrets, self.vault(self.workspace))
        self.workspace.submit(self.submission.job())
        log.info("Submitted a job to the compute %s: %s", compute_name(self.submission.pool), self.page)

    def watch(self) -> JobWatch:
        return JobWatch(self, self.spec.clock.timestamp)

    def status(self) -> JobStatus:
        # The job is read again after any failure, since what a rank's end means depends on the job's state by then.
        size, job = self.spec.job.num_nodes, self.job()
        with _storage_errors_as_unreachable():
            # Read after the job, so that a job that has ended always comes with its ranks' final statuses.
            entries = self._status_store.read()
        status = status_of(size, entries, job)
        if job and job.needs_a_cancel and status.cause() and (later := self.job()) and later.was_cancelled:
            return status_of(size, entries, later)
        return status

    def observer(self) -> Callable[[], JobStatus]:
        silence = SilenceDetector(self.spec.clock.timestamp, self.spec.silent_nodes)

        def look() -> JobStatus:
            self.spec.clock.sleep(1)  # callers poll as if reading the status store were free
            return silence.judge(self.status())

        return look

    def is_starting(self, status: GangStatus[NodeRank]) -> bool:
        job, started = status.ranks[0].job, self.spec.started
        if not status.has_status_store or job.has_no_processes or not started:
            return False
        deadline = started + self._time_in_the_queue + (timedelta() if job.is_waiting else _TO_PULL_AN_IMAGE)
        # Give up just before the run's limit, whose message would hide what the run was waiting for.
        deadline = min(deadline, self.spec.limits.stop - timedelta(seconds=10))
        return self.spec.clock.now() < deadline or all(rank.is_up for rank in status.ranks)

    def request_stop(self, grace_seconds: int) -> None:
        with _storage_errors_as_unreachable():
            self._status_store.write(STOP, {STOP: str(grace_seconds)})

    def ask_for_stacks(self, request: str) -> None:
        with _storage_errors_as_unreachable():
            self._status_store.write(STACKS, {STACKS: request})

    def release(self) -> None:
        # This waits for the job to end by itself: only then does Azure ML store the files that a rank could not.
        with _storage_errors_as_unreachable():
            self._status_store.write(RELEASE, {RELEASE: ""})
        status = self.status()
        if any(rank.report and rank.report.save_error for rank in status.ranks):
            self._await_the_end(
                min((self.spec.limits.destroy - self.spec.clock.now()).total_seconds(), _SECONDS_FOR_THE_OUTPUTS)
            )
        elif all(rank.report and rank.report.done_saving for rank in status.ranks):
            self._await_the_end(_SECONDS_TO_END_BY_ITSELF)

    def remove(self, status: GangStatus[NodeRank]) -> None:
        if (job := self.job()) and job.needs_a_cancel:
            self.workspace.cancel(job.name)
        self._await_the_end(_SECONDS_TO_CANCEL)  # or the next job would spend its time in the queue behind it

    def _await_the_end(self, seconds: float) -> None:
        wait_until(lambda: not (job := self.job()) or job.is_over, seconds)

    def job(self) -> JobState | None:
        return self.workspace.job(self.submission.name)

    @property
    def _status_store(self) -> StatusFolder:
        return StatusFolder(self.storage.rclone, self.submission.status_store)

    @property
    def _time_in_the_queue(self) -> timedelta:
        """
        How long the job may stay queued.

        With no other placement to try, `wait_for_capacity` is better spent in the queue than on new computes.
        """
        job = self.spec.job
        usual = job.provision_timeout or USUAL_PROVISION_TIMEOUT
        if self.spec.has_other_placements or not job.wait_for_capacity:
            return usual
        return job.max_duration if job.wait_for_capacity is True else max(usual, job.wait_for_capacity)


@contextmanager
def _storage_errors_as_unreachable() -> Iterator[None]:
    try:
        yield
    except (StorageError, OSError) as error:
        raise UnreachableError(f"the storage, by which the nodes are reached, does not answer: {error}") from None
