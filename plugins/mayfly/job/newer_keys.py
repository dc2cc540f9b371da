"""
Stores the newer keys of a job and of a placement in a lease, so that an older Mayfly can still read it.

An older Mayfly refuses a job with an unknown key, and would leave the run's cluster alone. It also drops unknown fields
when it rewrites a lease. So a job's newer keys are kept in `origin.overrides`, which it preserves and needs only for
`--resume`. Those of a cluster's placement are kept in its `provider_data`, which is stored as `found`.
"""

import json
from collections.abc import Iterable

from pydantic import BaseModel, ValidationError

from mayfly.job.gate import Gate
from mayfly.records import Addition, Json

_PREFIX = "newer:"
_OF_A_PLACEMENT = {
    *("image_mirror", "private_nodes", "authorized_networks"),
    *("private_endpoint", "pods_range", "services_range", "long_spot_notice"),
    *("private_cluster", "private_dns_zone", "outbound_type", "cluster_identity", "pod_cidr", "service_cidr", "tier"),
    *("usd_per_hour", "program", "check", "gpus"),
}
_OF_ONE_TARGET = {"aks": {"subnet"}, "pulumi": {"config", "kubeconfig_output"}}  # newer only on this target


def set_aside(lease: Json, additions: Iterable[Addition]) -> None:
    """Moves the newer keys that the job uses into `origin.overrides`, before a lease is written."""
    job, overrides = lease["job"], lease["origin"]["overrides"]
    for addition in (each for each in additions if each.path.startswith("job.")):
        job_key = addition.path.split(".")[1]
        if used := [(parent, key) for parent, key in addition.places(lease) if addition.is_used(parent[key])]:
            overrides.setdefault(_PREFIX + job_key, json.dumps(job[job_key]))
            for parent, key in used:
                addition.hide(parent, key)
            if addition.decides_outcome:
                job["gate"].append(_gate_that_fails(job_key))


def put_back(lease: Json, job_model: type[BaseModel]) -> None:
    """Restores the job's keys after a lease is read. Those that only a later Mayfly knows stay where they are."""
    overrides = lease["origin"]["overrides"] if "origin" in lease else {}
    for name in [name for name in overrides if name.startswith(_PREFIX)]:
        job_key = name.removeprefix(_PREFIX)
        job = lease["job"] | {job_key: json.loads(overrides[name])}
        try:
            job_model.model_validate(job)
        except ValidationError:
            continue
        failing = _gate_that_fails(job_key)["metric"]
        lease["job"] = job | {"gate": [gate for gate in job["gate"] if gate["metric"] != failing]}
        del overrides[name]


def set_aside_fields(lease: Json, paths: Iterable[str]) -> None:
    """Moves fields such as `owner.group` into `origin.overrides`, since an older Mayfly would drop them."""
    for path in paths:
        part, key = path.split(".")
        if key in lease[part]:
            lease["origin"]["overrides"][_PREFIX + path] = json.dumps(lease[part].pop(key))


def put_back_fields(lease: Json, paths: Iterable[str]) -> None:
    overrides = lease["origin"]["overrides"] if "origin" in lease else {}
    for path in (each for each in paths if _PREFIX + each in overrides):
        part, key = path.split(".")
        lease[part][key] = json.loads(overrides.pop(_PREFIX + path))


def newer_placement_keys(target: str) -> set[str]:
    """Returns the placement keys of a target that an older Mayfly does not know."""
    return _OF_A_PLACEMENT | _OF_ONE_TARGET.get(target, set())


def set_aside_placement_keys(cluster: Json) -> None:
    """
    Moves the placement keys that an older Mayfly does not know into the cluster's `found`, where it ignores them.

    A cluster that is only planned keeps them, so that an older Mayfly refuses to create it without them.
    """
    placement = cluster["placement"]
    for key in (
        sorted(newer_placement_keys(placement["target"]) & placement.keys()) if cluster["state"] != "planned" else ()
    ):
        cluster["found"][_PREFIX + key] = json.dumps(placement.pop(key))


def put_back_placement_keys(cluster: Json) -> None:
    """Restores the keys of a cluster's placement after a lease is read."""
    for key in sorted(newer_placement_keys(cluster["placement"]["target"])):
        if _PREFIX + key in cluster.get("found", {}):
            cluster["placement"][key] = json.loads(cluster["found"].pop(_PREFIX + key))


def _gate_that_fails(job_key: str) -> Json:
    """Returns a gate that no run can pass. An older Mayfly shows its metric's name as the cause of the failure."""
    metric = f"`{job_key}` (a Mayfly that is too old for this key ended the run: upgrade it)"
    return Gate(metric=metric, min=0).model_dump(mode="json", exclude_unset=True)
