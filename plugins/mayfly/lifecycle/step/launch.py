"""
Launches a gang for the `train` task: the first, or the next after one has ended.

A retried task can repeat any part of it.
"""

import logging
import tarfile
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from tenacity import Retrying, retry_if_exception, wait_fixed

from mayfly.agent.protocol import GRACE_AFTER_A_FAILURE
from mayfly.checkpoints.model import Snapshot
from mayfly.checkpoints.restore import restore
from mayfly.errors import LoginRefusedError, ProvisionError, StateError, StoppedError, StorageError, is_transient
from mayfly.gang.base import Gang
from mayfly.gang.watch import API_OUTAGE_SECONDS
from mayfly.job.units import size_text
from mayfly.lease import Lease
from mayfly.lifecycle.cluster.failover import Failover
from mayfly.lifecycle.pipeline import nodes
from mayfly.lifecycle.runtime import Runtime
from mayfly.lifecycle.step import rescue, restart_policy
from mayfly.lifecycle.step.checkpoints import checkpoints_of
from mayfly.lifecycle.step.lookup import current_gang, gang_of
from mayfly.state import locks
from mayfly.state.leases import LeaseStore
from mayfly.step_lease import StepLease
from mayfly.storage import joining
from mayfly.storage.checkpoints.finalize import RunCheckpoints
from mayfly.storage.run_storage import RunStorage
from mayfly.transfer.retry import retry_storage
from mayfly.util import files

log = logging.getLogger(__name__)

Result = TypeVar("Result")

_SECONDS_OF_AN_OUTAGE = 3600  # of the store
_warn = partial(log.warning, "%s")


def running_gang(run: str, runtime: Runtime) -> Gang[Any]:
    """
    Returns the gang of the run's open attempt, and launches that first if need be. Raises LaunchRejectedError.

    A gang that has been launched is only found again, with no call to a cluster that may be down just now.
    """
    if isinstance(lease := LeaseStore().get(run), StepLease):
        return _running_gang_of_a_step(lease, runtime)
    step = lease.step
    was_rejected = step.has_an_open_attempt and lease.has_only_failed_clusters
    if step.current and step.current.launched and not step.is_restart_due and not was_rejected:
        return current_gang(lease, runtime)
    waits = _Waits(run, runtime)
    if step.is_restart_due:
        _close_attempt(lease, waits)
    elif was_rejected:
        _undo_launch(lease, waits)
    if step.is_restart_due or was_rejected:
        from mayfly.lifecycle.cluster.provision import ensure_nodes  # Pulumi takes a second to import

        waits.through_an_api_outage(partial(ensure_nodes, run, runtime))
    return _launch(run, runtime, waits)


def _running_gang_of_a_step(lease: StepLease, runtime: Runtime) -> Gang[Any]:
    key, waits = lease.step_key, _Waits(lease.key, runtime)
    if lease.is_displaced and nodes.has_noted_a_displacement(key, runtime):
        lease = LeaseStore().get_step(key)
    step = lease.step
    if step.current and step.current.launched and not step.is_restart_due:
        return current_gang(lease, runtime)
    if step.is_restart_due and lease.record.closed_attempt != step.attempt:
        _close_attempt(lease, waits)
        nodes.after_an_attempt(lease, runtime)
    if not step.has_an_open_attempt:
        waits.through_an_api_outage(partial(nodes.ensure_nodes, key, runtime))
    return _launch(lease.key, runtime, waits)


@dataclass(frozen=True)
class _Waits:
    """Retries through outages during a launch, until the run is stopped or reaches its cap."""

    run: str
    runtime: Runtime

    def raise_if_over(self) -> None:
        self.runtime.raise_if_stopped()
        if (lease := LeaseStore().get(self.run)).is_stopping:
            raise StoppedError("the run is ending. To train again, clear the whole run or start a new one.")
        if self.runtime.clock.now() >= lease.limits.stop:
            raise StoppedError(lease.limits.reached, reason=lease.limits.reason)

    def through_a_storage_outage(self, work: Callable[[Lease, RunStorage], Result], lease: Lease) -> Result:
        storage = RunStorage(lease)
        once, is_up = partial(work, lease, storage), partial(rescue.store_is_up, storage)
        return retry_storage(once, _SECONDS_OF_AN_OUTAGE, self.raise_if_over, is_up, tell=_warn)

    def through_an_api_outage(self, work: Callable[[], Result]) -> Result:
        clock = self.runtime.clock
        failed_at: list[float] = []  # the work itself may have waited for hours before

        def is_an_outage(error: BaseException) -> bool:
            if isinstance(error, StateError) or not is_transient(error):
                return False
            log.warning("The cluster or its cloud does not answer. Trying again: %s", error)
            with suppress(StateError):
                self.raise_if_over()
            if isinstance(error, LoginRefusedError):
                failed_at.clear()
            failed_at.append(clock.monotonic())
            return failed_at[-1] < failed_at[0] + API_OUTAGE_SECONDS

        return Retrying(retry=retry_if_exception(is_an_outage), wait=wait_fixed(5), sleep=clock.sleep)(work)


def _close_attempt(lease: Lease, waits: _Waits) -> None:
    """Saves what the ended attempt has left, and removes its gang."""
    with locks.lock(f"{lease.key}.files", waits.raise_if_over):
        _clear_away(lease, waits)
        stored_ids = waits.through_a_storage_outage(_fence_and_commit, lease)
    restart_policy.raise_if_no_progress(lease, stored_ids)
    if lease.step.current and lease.step.current.faulty_nodes:
        _start_over_unless_it_can_be_replaced(LeaseStore().get(lease.key), waits.runtime)


def _start_over_unless_it_can_be_replaced(lease: Lease, runtime: Runtime) -> None:
    """Gives up a cluster on which the next attempt would get a faulty node again, or wait for its place in vain."""
    whole, cluster = LeaseStore().get(lease.run), lease.ready_cluster
    if not cluster or cluster.failure or not cluster.faulty_nodes or whole.running_keys[1:]:
        return
    if cluster.placement.options.get("min_nodes") or not current_gang(lease).can_avoid_nodes:
        error = ProvisionError(f"{cluster.faulty_nodes[0]} is faulty, and only a new cluster replaces it.")
        Failover(whole, runtime.clock).give_up(cluster, error, start_over=True)


def _undo_launch(lease: Lease, waits: _Waits) -> None:
    """Destroys the cluster that has rejected the gang, so that the same attempt can be launched on another."""
    from mayfly.lifecycle.cluster.provision import destroy_failed_cluster

    if lease.is_stopping:  # a cap is left to the failover, whose message says more
        waits.raise_if_over()
    waits.through_an_api_outage(partial(destroy_failed_cluster, lease.run, waits.runtime))
    with LeaseStore().edit(lease.run) as stored:
        stored.step.forget_launch()
    # A rank that came up too late may have left a receipt, which must not vouch for the next gang's.
    waits.through_a_storage_outage(
        lambda _, storage: storage.rclone.purge(storage.layout.attempts_transit(lease.step.attempt)), lease
    )


def _launch(run: str, runtime: Runtime, waits: _Waits) -> Gang[Any]:
    gang_of(run)  # raises if there is no cluster
    with locks.lock(f"{run}.files", waits.raise_if_over):  # so that no gang starts behind the back of `collect`
        waits.raise_if_over()
        _begin_attempt(run, waits)
        gang = gang_of(run, runtime)
        log.info("Starting attempt %d (ranks: %d)", gang.spec.attempt, gang.spec.job.num_nodes)
        waits.through_an_api_outage(lambda: gang.launch(runtime.secrets(gang.spec.job.secrets)))
    with LeaseStore().edit(run) as stored:
        stored.step.mark_launched(runtime.clock.now())
    return current_gang(stored, runtime)


def _clear_away(lease: Lease, waits: _Waits) -> None:
    """
    Removes the ended attempt's pods. The survivors may hold the newest checkpoint, so their files are saved first.
    """
    waits.raise_if_over()
    if lease.ready_cluster and not lease.ready_cluster.failure:
        empty = partial(
            rescue.save_pod_files,
            lease,
            (),
            waits.raise_if_over,
            GRACE_AFTER_A_FAILURE,
            for_good=False,
            runtime=waits.runtime,
        )
        if status := waits.through_an_api_outage(empty):
            waits.through_an_api_outage(partial(gang_of(lease.key, waits.runtime).remove, status))
    rescue.store_what_was_fetched(lease, _SECONDS_OF_AN_OUTAGE, waits.raise_if_over)


def _fence_and_commit(lease: Lease, storage: RunStorage) -> list[str]:
    """
    Fences off the ended attempt, whose pods may live on unseen, and commits its last checkpoints.

    Returns the ids of the stored checkpoints. This comes before the lease moves to the next attempt, since whoever ends
    the run looks only at the newest.
    """
    checkpoints = checkpoints_of(lease, storage)
    checkpoints.store.fence_off(lease.step.attempt + 1)
    return [each.id for each in checkpoints.commit_pending()]


def _begin_attempt(run: str, waits: _Waits) -> None:
    """Opens the next attempt in the lease, and chooses the checkpoints that it resumes from."""
    with LeaseStore().edit(run) as lease:
        attempt = lease.step.begin_attempt(waits.runtime.clock.now(), resumes_a_run=bool(lease.origin.resumes))
    # An older release may have chosen records of format 1, which today's pods do not read.
    if attempt.resume_from is not None and not any(each.startswith("attempt-") for each in attempt.resume_from):
        return
    snapshots = waits.through_a_storage_outage(_hand_over, lease)
    times = [each.at for newest in snapshots[:1] for each in newest.entries if each.attempt and not each.is_log]
    with LeaseStore().edit(run) as stored:
        written = datetime.fromtimestamp(max(times), UTC) if times else None
        stored.step.choose_checkpoints([each.id for each in snapshots], written)


def _hand_over(lease: Lease, storage: RunStorage) -> list[Snapshot]:
    """Sets the last attempt's artifacts aside, and returns the checkpoints that this one may resume from."""
    checkpoints, layout, last = checkpoints_of(lease, storage), storage.layout, lease.step.attempt - 1
    snapshots = checkpoints.store.snapshots(_warn) or checkpoints.commit_pending()
    joining.join_the_artifacts(storage.rclone, layout)
    storage.rclone.move(layout.tree("artifacts"), layout.earlier_artifacts(last))
    if not snapshots or all(each.is_log for each in snapshots[0].entries):
        log.warning("No whole checkpoint has been stored, so training starts from the beginning.")
    if snapshots and (archive := gang_of(lease.key).checkpoint_archive):
        _pack_checkpoints(checkpoints, snapshots, archive)
    return snapshots


def _pack_checkpoints(checkpoints: RunCheckpoints, snapshots: list[Snapshot], archive: Path) -> None:
    archive.parent.mkdir(parents=True, exist_ok=True)
    needed = 2 * sum(each.size for each in snapshots[0].entries)
    if not files.has_room(archive.parent, needed + files.ROOM_LEFT_FREE):
        raise StorageError(f"{archive.parent} needs {size_text(needed)} free to pack the checkpoint for the pods")
    with tempfile.TemporaryDirectory(dir=archive.parent) as scratch, tarfile.open(archive, "w") as tar:
        Path(scratch, "checkpoints").mkdir()
        restore(checkpoints.store, snapshots, checkpoints.rules, Path(scratch), _warn)
        for path in (*Path(scratch).glob("checkpoints/*"), *Path(scratch).glob(".*.json")):
            tar.add(path, path.relative_to(scratch))
