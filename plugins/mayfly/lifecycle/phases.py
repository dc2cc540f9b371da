"""Records in the lease when each task's work (its phase) began and how it ended. The verdict reads these records."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from mayfly.causes import Cause
from mayfly.errors import StateError
from mayfly.lease import WORK_PHASES, Lease
from mayfly.lifecycle import pending_writes
from mayfly.names import StepKey
from mayfly.records import now
from mayfly.state import heartbeats
from mayfly.state.leases import LeaseStore

PHASES = (*WORK_PHASES, "collect", "destroy")
# How often Airflow tries each task again. Retries must outlast an outage of its API server, or of a cloud.
RETRIES = {"lease": 0, "provision": 0, "train": 3, "collect": 3, "destroy": 8, "verdict": 8}


def begin(run: str, name: str) -> None:
    with LeaseStore().edit(run) as lease:
        lease.begin_phase(name, now())


def end(run: str, name: str, error: BaseException | None = None) -> Lease:
    """
    Records the end of a phase. The clean-up needs that record, so it becomes a pending write if the state refuses it.
    """
    if StepKey.parse(run).step:  # trials would overwrite each other's pending writes, and `collect` ends them anyway
        return _end(run, name, error)
    if error is None or name == "lease":
        with suppress(StateError):  # tried first, to spare a healthy run the search for pending writes
            return _end(run, name, error)
    with pending_writes.allowed(LeaseStore().get(run)):
        return _end(run, name, error)


def _end(run: str, name: str, error: BaseException | None) -> Lease:
    with LeaseStore().edit(run) as lease:
        lease.end_phase(name, now(), Cause.of(error) if error else None)
    return lease


@contextmanager
def recorded(run: str, name: str) -> Iterator[None]:
    """Records the block as a phase, and keeps the run's heartbeat going meanwhile."""
    with heartbeats.beating(run):
        begin(run, name)
        try:
            yield
            _end(run, name, None)
        except BaseException as error:
            end(run, name, error)
            raise
