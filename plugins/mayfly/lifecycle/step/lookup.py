"""Finds a run's gang from its lease."""

from typing import Any

from mayfly.cluster import Cluster
from mayfly.errors import MayflyError, StateError, TrainingError
from mayfly.gang.base import Gang
from mayfly.gang.spec import GangSpec
from mayfly.gang.watch import AttemptResult
from mayfly.lease import Lease
from mayfly.lifecycle.runtime import Runtime
from mayfly.state.leases import LeaseStore
from mayfly.targets.registry import target_of


def gang_of(run: str, runtime: Runtime | None = None) -> Gang[Any]:
    """Returns the gang of the run's current attempt. Raises TrainingError if the run has no cluster."""
    return current_gang(LeaseStore().get(run), runtime)


def current_gang(lease: Lease, runtime: Runtime | None = None) -> Gang[Any]:
    """Does the same as `gang_of`, for a caller that has just read the lease."""
    if not (cluster := lease.ready_cluster):
        raise TrainingError("this run has no cluster. To train again, clear the whole run or start a new one.")
    return target_of(cluster.placement).gang(gang_spec(lease, cluster, runtime))


def pin_image(lease: Lease, gang: Gang[Any]) -> None:
    """Fixes the image that the gang's nodes have just pulled, for every rank and attempt of the run."""
    image = gang.spec.image
    if image not in lease.image_digests and (digest := gang.image_digest()):
        with LeaseStore().edit(lease.run) as whole:
            whole.pin_image(image, digest)


def unrecorded_result(lease: Lease) -> AttemptResult | None:
    """Returns how the training has ended, if it has and the lease does not say so yet."""
    is_training = "train" in lease.phases and not (lease.has_ended("train") or lease.step.is_restarting)
    if lease.ready_cluster and is_training and not lease.steps:
        try:
            status = gang_of(lease.key).status()
        except StateError:
            raise
        except MayflyError:
            return None
        if status.succeeded or (status.cause() and not lease.ending):
            return AttemptResult(None) if status.succeeded else AttemptResult.of(status, lease.limits)
    return None


def gang_spec(lease: Lease, cluster: Cluster, runtime: Runtime | None = None) -> GangSpec:
    """Returns the spec of the current attempt's gang on this cluster."""
    runtime = runtime or Runtime()
    step, attempt, limits = lease.step, lease.step.current, cluster.limits or lease.limits
    begun = attempt or lease.phases.get("train")  # the oldest leases have no attempts
    came_up = (each.started for each in step.attempts.values() if each.ended and each.had_started)
    return GangSpec(
        **lease.step_key._asdict(),
        date=lease.date,
        job=lease.job.at(cluster.placement),
        cluster=cluster,
        limits=limits,
        labels=lease.labels(limits.deadline),
        inputs=lease.inputs,
        workdir_sha256=lease.workdir_sha256,
        image_digests=lease.image_digests,
        storage_conn_id=lease.storage_conn_id,
        owner_host=lease.owner_host,
        keep=lease.keep,
        attempt=step.attempt,
        started=begun.started if begun else None,
        resume_from=tuple((attempt and attempt.resume_from) or ()),
        silent_nodes=tuple(attempt.silent_nodes if attempt else ()),
        excluded_until=lease.lost_nodes | step.excluded_nodes,
        has_had_attempts=bool(step.attempts),
        has_started_here=any(cluster.since and started >= cluster.since for started in came_up),
        follows_a_failure=any(each.failure for each in lease.clusters),
        has_other_placements=any(each.placement != cluster.placement for each in lease.clusters),
        build_pod=runtime.build_pod,
        clock=runtime.clock,
    )
