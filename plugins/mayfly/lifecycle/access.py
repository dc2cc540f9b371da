"""What a job needs besides its file: extras and connections. All of it is checked before anything is created."""

from pydantic import ValidationError

from mayfly import connections
from mayfly.errors import BadInputError
from mayfly.gang.credentials import docker_config
from mayfly.job import Job, Placement
from mayfly.job.pod_config import TRAIN_CONTAINER, overlay
from mayfly.lease import Cluster
from mayfly.storage.remotes import USUAL_CONNECTIONS, has_keys, remote_of
from mayfly.targets.registry import target_of


def connection_ids(job: Job) -> set[str]:
    """All that a run may ask for."""
    ids = {job.storage_conn_id, job.registry_auth, *(USUAL_CONNECTIONS[job.bucket.scheme] if job.bucket else ())}
    ids |= {each.options.get("conn_id") or target_of(each).usual_conn_id for each in job.placements}
    return set(filter(None, ids))


def check_offline(job: Job) -> None:
    """What is too slow for `admit`, or depends on the machine that runs the job."""
    for placement in job.placements:
        target_of(placement).check_extra()
        _check_pod_config(job.at(placement))


def planned_cluster(name: str, job: Job, placement: Placement) -> Cluster:
    target, there = target_of(placement), job.at(placement)
    return Cluster(
        name=name,
        placement=placement,
        usd_per_hour=target.price_per_hour(there, placement),
        machines=target.machines(there, placement),
        found=target.locate(there, placement),
    )


def storage_connection(job: Job) -> str | None:
    """The one by which Airflow reaches the job's bucket, and so do the pods that have no identity there."""
    if not (bucket := job.bucket):
        return None
    at_home = [each for each in job.placements if target_of(each).own_store == bucket.scheme]
    named = job.storage_conn_id or next(filter(None, (each.options.get("conn_id") for each in at_home)), None)
    usual = USUAL_CONNECTIONS[bucket.scheme]
    candidates = [named] if named else [each for each in usual if connections.find(each)]
    with_keys = [each for each in candidates if has_keys(remote_of(bucket, each))]
    for placement in job.placements:
        if not with_keys and not target_of(placement).has_identity(job, placement):
            lack = (
                f"the connection {candidates[0]} holds no keys" if candidates else f"there is no connection {usual[0]}"
            )
            raise BadInputError(
                f"Pods on `{placement.target}` have no identity for {bucket}, and {lack}. Add the keys there (Admin, "
                "Connections in Airflow, or an AIRFLOW_CONN_ variable), or name another as `storage_conn_id`."
            )
    return next(iter(with_keys or candidates), None)


def check_registry(job: Job) -> None:
    if any(target_of(placement).pulls_images for placement in job.placements):
        docker_config(job)


def _check_pod_config(job: Job) -> None:
    if not job.pod_config:
        return
    from kubernetes.client import V1PodTemplateSpec

    try:
        V1PodTemplateSpec.model_validate(overlay({"spec": {"containers": [{"name": TRAIN_CONTAINER}]}}, job.pod_config))
    except ValidationError as error:
        problem = error.errors()[0]
        reason = "a Pod has no such field" if problem["type"] == "extra_forbidden" else problem["msg"].lower()
        path = ".".join(map(str, problem["loc"]))
        raise BadInputError(f"pod_config.{path}: {reason}. `kubectl explain pod.spec` lists the fields.") from None
