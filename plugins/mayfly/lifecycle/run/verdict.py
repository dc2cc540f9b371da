"""
The work of the `verdict` task: decides whether the run has succeeded.

Success takes evidence: every rank succeeded, the artifacts are verified, no cluster is left, and the gate is passed.
"""

import hashlib
import logging
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from datetime import datetime

from mayfly.causes import Cause
from mayfly.errors import MayflyError, Reason, StorageError, UnreachableError
from mayfly.lease import Lease
from mayfly.lifecycle import publishing, usage
from mayfly.lifecycle.phases import PHASES
from mayfly.lifecycle.pipeline import results
from mayfly.lifecycle.record import RunRecord
from mayfly.lifecycle.request import RunRequestFile
from mayfly.lifecycle.run.finalize import finalize_files
from mayfly.lifecycle.step import gate
from mayfly.records import now
from mayfly.state import heartbeats, locks
from mayfly.state.leases import LeaseStore
from mayfly.storage import joining
from mayfly.storage.run_storage import RunStorage
from mayfly.targets.registry import target_of

log = logging.getLogger(__name__)


def decide(run: str, task_states: Mapping[str, str | None] | None, *, may_retry: bool = False) -> Lease:
    """
    Decides the run's outcome, and returns the lease with it. Writes run.json, and latest.json if it publishes.

    :param task_states: Airflow's state of each task, or None if the run is ended in place of its DAG.
    :param may_retry: Whether a cloud or a store that cannot be reached raises UnreachableError, rather than fail a run
        that is otherwise successful.
    """
    with locks.lock(f"{run}.files"):
        lease = LeaseStore().get(run)
        if not lease.closed and (lease := _decide(lease, task_states, may_retry)).closed:
            RunRequestFile.of(lease).forget_failures()
        return lease


def _decide(lease: Lease, task_states: Mapping[str, str | None] | None, may_retry: bool) -> Lease:
    causes, ended = _known_causes(lease, task_states), now()
    try:
        storage = RunStorage(lease)
        if causes and not _answers(storage):
            judged = None
        elif lease.steps:
            judged = _results_of_the_steps(lease, storage, has_failed=bool(causes))
            causes = causes or _missing_evidence(lease, storage)
            lease.step.record_usage(usage.measure(lease))
        else:
            judged, causes = lease, causes or _missing_evidence(lease, storage)
            causes += _coded(Reason.STORAGE, finalize_files(lease, storage, has_failed=bool(causes)))
            with suppress(MayflyError) if causes else nullcontext():
                lease.step.record_metrics(gate.last_metrics(lease, storage))
            lease.step.record_usage(usage.measure(lease))
        with _one_at_a_time(lease):
            causes = causes or (_missed_gates(lease, judged) if judged else [])
            _publish(lease, causes, ended, storage)
    except MayflyError as error:
        if isinstance(error, UnreachableError | StorageError) and not causes and may_retry:
            raise UnreachableError(str(error)) from error
        if causes:
            log.warning("run.json was not stored: %s", error)
        else:
            causes = [Cause.of(error).in_phase("verdict")]
            _retract(lease, causes, ended)
    with LeaseStore().edit(lease.run) as stored:
        stored.step.take_results_of(lease.step)
        stored.conclude(causes, ended)
        return stored


def _answers(storage: RunStorage) -> bool:
    """Asks the storage once, so that a failed run does not wait for a dead one again with each file and each trial."""
    try:
        storage.rclone.stat(storage.layout.record)
    except StorageError as error:
        log.warning("The files stay as they were uploaded, where `download` and `run --resume` find them: %s", error)
        return False
    return True


def _results_of_the_steps(lease: Lease, storage: RunStorage, *, has_failed: bool) -> Lease | None:
    """Finalizes the steps' files, and gives the run the last one's results. Returns that step, if it has any."""
    with heartbeats.beating(lease.run, at_once=False):
        if not lease.holds_a_cluster:
            results.finalize_steps(lease)
            joining.delete_unfinished_uploads(storage.rclone, storage.layout)
        with suppress(MayflyError) if has_failed else nullcontext():
            return results.adopt(lease, storage)
    return None


def _known_causes(lease: Lease, task_states: Mapping[str, str | None] | None) -> list[Cause]:
    """Returns the causes that the records show, before the storage and the cloud are asked."""
    has_failed_before = task_states is None and bool(lease.cause)  # Airflow shows that failure, so it stays
    if has_failed_before:
        causes = [each for each in lease.causes if each.reason != Reason.CLUSTER_ALIVE]
    else:
        causes = faults(lease, dict.fromkeys(PHASES, "success") if task_states is None else task_states)
    if (unrecorded := RunRequestFile.of(lease).failure_of(lease)) and (causes or task_states is None):
        others = (each for each in causes if each.reason != Reason.TASK_KILLED and each.text not in unrecorded)
        causes = [Cause(reason=Reason.UNREACHABLE, text=unrecorded), *others]
    takeover = lease.takeover
    if takeover and (causes or has_failed_before) and not any(takeover.text in each.text for each in causes):
        causes.append(takeover)
    return causes


def faults(lease: Lease, task_states: Mapping[str, str | None]) -> list[Cause]:
    """
    Returns why the run has not succeeded so far. A phase passes only if its task's state and its record both say so.
    """
    recorded = {name: lease.phases[name].cause for name in PHASES if name in lease.phases}
    errors = {name: cause.in_phase(name) for name, cause in recorded.items() if cause}
    if lease.steps and (of_a_step := recorded.get("train")):  # it begins with the step's name
        errors["train"] = of_a_step
    doubtful = next((name for name in PHASES if not lease.completed(name) or task_states.get(name) != "success"), None)
    causes = list(errors.values())
    if lease.cancellation and doubtful:
        causes = [lease.cancellation, *(errors[name] for name in ("collect", "destroy") if name in errors)]
    elif doubtful and doubtful not in errors:
        state = task_states.get(doubtful) or "no state"
        task = lease.current_step if doubtful == "train" and lease.steps else doubtful
        text = f"{task}: the task was killed, or marked by hand, before it could finish (Airflow: {state})."
        causes.insert(0, Cause(reason=Reason.TASK_KILLED, text=text))
    alive = (
        f"{cluster.name} may still be running. The reaper tries again: `mayfly reap` runs it now."
        for cluster in lease.clusters
        if cluster.may_exist
    )
    return causes + _coded(Reason.CLUSTER_ALIVE, alive)


def _coded(reason: Reason, texts: Iterable[str]) -> list[Cause]:
    return [Cause(reason=reason, text=text) for text in texts]


def _missing_evidence(lease: Lease, storage: RunStorage) -> list[Cause]:
    survivors = (
        f"verdict: {cluster.name} exists although it was destroyed."
        for cluster in lease.clusters
        if cluster.state != "planned" and target_of(cluster.placement).exists(cluster)
    )
    missing = _coded(Reason.DESTROY_FAILED, survivors)
    manifest = storage.rclone.read(storage.layout.manifest)
    if manifest is None or hashlib.sha256(manifest).hexdigest() != lease.step.manifest_sha256:
        text = f"verdict: {storage.layout.manifest} is missing, or is not the one that `collect` wrote."
        missing.append(Cause(reason=Reason.STORAGE, text=text))
    return missing


def _one_at_a_time(lease: Lease) -> AbstractContextManager[object]:
    """
    Returns a lock on the job's latest.json, if a gate compares with it.

    Otherwise two runs that end together could both beat the latest, and the worse of them replace it last.
    """
    if not any(each.needs_the_latest for each in lease.job.step_jobs[-1].gate):
        return nullcontext()
    return publishing.lock_on_the_latest(lease)


def _missed_gates(lease: Lease, judged: Lease) -> list[Cause]:
    """Judges the run's gate. That of a last step is judged again only if the latest run may have changed since."""
    if judged is not lease and not any(each.needs_the_latest for each in judged.job.gate):
        return []
    missed = gate.missed(judged, RunStorage(judged))
    lease.step.record_gate(judged.step.gate)
    kept = "The artifacts are kept, and the run does not become the job's latest."
    return [*missed, Cause(reason=Reason.GATE, text=kept)] if missed else []


def _publish(lease: Lease, causes: list[Cause], ended: datetime, storage: RunStorage) -> None:
    lease.conclude(causes, ended)
    storage.rclone.write(storage.layout.record, (record := RunRecord.of(lease)).to_json().encode())
    if not lease.holds_a_cluster:
        try:
            storage.rclone.purge(storage.layout.transit)
        except StorageError as error:
            log.warning("The workdir's archive stays in storage: %s", error)
    if record.published:
        publishing.write_latest(record, storage)


def _retract(lease: Lease, causes: list[Cause], ended: datetime) -> None:
    """Rewrites run.json as failed. One that says success may have been written just before the failure."""
    try:
        _publish(lease, causes, ended, RunStorage(lease))
    except MayflyError as error:
        log.warning("run.json was not stored: %s", error)
