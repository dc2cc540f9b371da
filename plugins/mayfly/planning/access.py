"""Checks the package extras and the connections that a job needs, before anything is created."""

from collections.abc import Iterable

from mayfly import connections
from mayfly.cluster import Cluster
from mayfly.errors import BadInputError, UnreachableError
from mayfly.gang.credentials import docker_config
from mayfly.job import Job, Placement
from mayfly.job.bucket import Bucket
from mayfly.job.pod_config import TRAIN_CONTAINER, overlay
from mayfly.job.values import FileMount
from mayfly.lease import Lease
from mayfly.planning.steps import cluster_for_steps, job_of_the_cluster
from mayfly.storage.remotes import USUAL_CONNECTIONS, check_rclone_support, has_keys, remote_of
from mayfly.targets.base import check_extra
from mayfly.targets.registry import plan_of, target_of


def connection_ids(job: Job) -> set[str]:
    """Returns the ids of all connections that a run of the job may ask for."""
    ids = {job.storage_conn_id, job.registry_auth, *(USUAL_CONNECTIONS[job.bucket.scheme] if job.bucket else ())}
    ids |= {each.options.get("conn_id") or target_of(each).traits.usual_conn_id for each in job.placements}
    for mount in (mount for each in job.step_jobs for mount in each.file_mounts.values()):
        ids |= {mount.conn_id, *(USUAL_CONNECTIONS[mount.bucket.scheme] if mount.bucket else ())}
    return set(filter(None, ids))


def check_offline(job: Job) -> None:
    """Runs the offline checks that are too slow for DAG parsing, or depend on the machine that runs the job."""
    for placement in job.placements:
        check_extra(placement.target, target_of(placement).traits)
        for each in job.step_jobs:
            _check_pod_config(each.at(placement))


def planned_cluster(name: str, job: Job, placement: Placement) -> Cluster:
    if job.has_steps:
        cluster = cluster_for_steps(name, job, placement)
        cluster.add_provider_data(plan_of(job_of_the_cluster(job, cluster), cluster.placement).resolve_account())
        return cluster
    plan = plan_of(job.at(placement), placement)
    return Cluster(
        name=name,
        placement=placement,
        usd_per_hour=plan.price_per_hour(),
        machines=plan.machines(),
        provider_data=plan.resolve_account(),
    )


def check_placements(lease: Lease) -> None:
    """
    Raises BadInputError if the cloud is sure to refuse every placement.

    A placement that only may be wrong is left to be tried.
    """
    objections = []
    for cluster in lease.clusters:
        try:
            objection = target_of(cluster.placement).program(cluster).objection(job_of_the_cluster(lease.job, cluster))
        except UnreachableError:
            return
        if not objection:
            return
        objections.append(f"{cluster.placement.target}: {objection}")
    raise BadInputError("\n".join(dict.fromkeys(objections)))


def storage_connection(job: Job) -> str | None:
    """
    Returns the connection by which Airflow reaches the job's bucket.

    Pods that have no identity for the bucket use it too.
    """
    if not (bucket := job.bucket):
        return None
    conn_id = _connection_for(job, bucket, job.storage_conn_id)
    without_identity = [each for each in job.placements if not plan_of(job, each).has_identity()]
    _require_keys(bucket, conn_id, without_identity, "`storage_conn_id`")
    return conn_id


def source_connection(job: Job, mount: FileMount) -> str | None:
    assert mount.bucket is not None
    return _connection_for(job, mount.bucket, job.conn_id_of(mount))


def check_source_keys(job: Job, mount: FileMount, conn_id: str | None, copiers: Iterable[Placement]) -> None:
    """Raises BadInputError if a placement that copies this source has neither an identity nor keys for it."""
    assert mount.bucket is not None
    without_identity = [each for each in copiers if mount.bucket.scheme not in plan_of(job, each).identity_stores()]
    _require_keys(mount.bucket, conn_id, without_identity, "the source's `conn_id`")


def _connection_for(job: Job, bucket: Bucket, named: str | None) -> str | None:
    at_home = [each for each in job.placements if target_of(each).traits.own_store == bucket.scheme]
    named = named or next(filter(None, (each.options.get("conn_id") for each in at_home)), None)
    candidates = [named] if named else [each for each in USUAL_CONNECTIONS[bucket.scheme] if connections.find(each)]
    with_keys = [each for each in candidates if has_keys(remote_of(bucket, each))]
    if chosen := next(iter(with_keys or candidates), None):
        check_rclone_support(connections.get(chosen))
    return chosen


def _require_keys(bucket: Bucket, conn_id: str | None, without_identity: list[Placement], key: str) -> None:
    if without_identity and not (conn_id and has_keys(remote_of(bucket, conn_id))):
        usual = USUAL_CONNECTIONS[bucket.scheme][0]
        lack = f"the connection {conn_id} holds no keys" if conn_id else f"there is no connection {usual}"
        raise BadInputError(
            f"Pods on `{without_identity[0].target}` have no identity for {bucket}, and {lack}. Add the keys there "
            f"(Admin, Connections in Airflow, or an AIRFLOW_CONN_ variable), or name another as {key}."
        )


def check_registry(job: Job) -> None:
    if any(target_of(placement).traits.pulls_images for placement in job.placements):
        docker_config(job)


def _check_pod_config(job: Job) -> None:
    if not job.pod_config:
        return
    from mayfly.gang.kubernetes.pod_schema import SchemaError, check_pod

    try:
        check_pod(overlay({"spec": {"containers": [{"name": TRAIN_CONTAINER}]}}, job.pod_config))
    except SchemaError as error:
        raise BadInputError(f"pod_config{error}. `kubectl explain pod.spec` lists the fields.") from None
