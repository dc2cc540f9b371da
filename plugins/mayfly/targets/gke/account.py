"""A Google project: what Airflow's identity needs in it, and whether it has that."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING

from mayfly.targets.base import Finding
from mayfly.targets.pools import Pool
from mayfly.targets.rented import quota_findings

if TYPE_CHECKING:
    from mayfly.targets.gke.api import GoogleApi

_VERBS = {
    "compute.instanceGroupManagers": "get list",  # the provider reads the pools' sizes
    "compute.projects": "get",  # for `doctor`, as is the next
    "compute.regions": "get",
    "container.clusters": "connect create delete get list",
    "container.operations": "get list",
    "container.configMaps": "create get update",
    "container.deployments": "create",
    "container.events": "list",
    "container.jobs": "create delete",
    "container.namespaces": "create",
    "container.pods": "create exec get getLogs list",
    "container.roleBindings": "create",
    "container.roles": "bind create escalate",
    "container.secrets": "create",
    "container.serviceAccounts": "create",
    "container.services": "create",
}
PERMISSIONS = [f"{resource}.{verb}" for resource, verbs in _VERBS.items() for verb in verbs.split()]
_LISTED = "\n".join(f"    {permission}" for permission in PERMISSIONS)
ADVICE = f"""The least that Airflow's own identity needs:
  On the project, a custom role with these permissions (roles/container.admin and roles/compute.viewer hold them):
{_LISTED}
  On the nodes' service account: roles/iam.serviceAccountUser
  On the bucket for artifacts: roles/storage.objectAdmin
With container.nodes.get and compute.instances.get too, a lost node is noticed sooner."""
_BOOTS_FROM_HYPERDISK = re.compile(r"a3-ultra|[acgmn]4|ct6e")  # which has a quota of its own
QUOTA_PAGE = "IAM & Admin, Quotas"


def examine(api: "GoogleApi", project: str, region: str, pools: list[Pool], *, on_demand: bool) -> Iterator[Finding]:
    api.token()
    yield True, "Google accepts the credentials"
    if missing := api.missing_permissions(project, PERMISSIONS):
        yield False, f"they lack {', '.join(missing)} in {project}. `mayfly bootstrap gke --permissions` lists all."
    else:
        yield True, f"they have the permissions that a run needs in {project}"
    regional = api.free_quota(project, region)
    needed: Counter[str] = Counter()
    for pool in pools if on_demand else [pools[0], *pools[2:]]:
        machine = pool.machine
        metric = machine.quota or f"of {machine.instance_type}"
        # Spot has quotas of its own once the project has been granted them, and uses the ordinary ones until then.
        spot = f"PREEMPTIBLE_{metric if machine.accelerator else 'CPUS'}"
        metric = spot if pool.spot and regional.get(spot, (0, 0))[0] else metric
        needed[metric] += pool.paid_nodes * (machine.count or machine.vcpus or 0)
    needed["SSD_TOTAL_GB"] = sum(
        pool.paid_nodes * pool.disk_gb for pool in pools if not _BOOTS_FROM_HYPERDISK.match(pool.machine.instance_type)
    )
    yield from quota_findings(+needed, {name: free for name, (_, free) in regional.items()}, f"in {region}", QUOTA_PAGE)
    if gpus := sum(pool.paid_nodes * pool.gpus for pool in pools):
        # Google writes "no limit" as -1.
        overall = {name: free for name, (limit, free) in api.free_quota(project).items() if limit >= 0}
        yield from quota_findings({"GPUS_ALL_REGIONS": gpus}, overall, f"in {project}", QUOTA_PAGE)
