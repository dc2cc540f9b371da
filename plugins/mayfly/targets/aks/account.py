"""An Azure subscription: what Airflow's identity needs in it, and whether it has that."""

from collections import Counter
from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any

from mayfly.targets.base import Finding
from mayfly.targets.cloud import quota_findings
from mayfly.targets.pools import Pool

if TYPE_CHECKING:
    from mayfly.targets.aks.api import AzureApi

_VERBS = {
    "Microsoft.Resources/subscriptions/resourceGroups": "read write delete",
    "Microsoft.ContainerService": "register/action",
    "Microsoft.ContainerService/managedClusters": "read write delete listClusterUserCredential/action",
    "Microsoft.ContainerService/managedClusters/agentPools": "read write delete",
    "Microsoft.ContainerService/locations": "operations/read operationresults/read",
    "Microsoft.Compute/locations/usages": "read",  # for `doctor`
}
ACTIONS = [f"{resource}/{verb}" for resource, verbs in _VERBS.items() for verb in verbs.split()]
_LISTED = "\n".join(f"    {action}" for action in ACTIONS)
ADVICE = f"""The least that Airflow's own identity needs:
  On the subscription, a custom role with these actions (Contributor holds them):
{_LISTED}
  On the pods' identity:
    Microsoft.ManagedIdentity/userAssignedIdentities/read
    Microsoft.ManagedIdentity/userAssignedIdentities/federatedIdentityCredentials/*
  On the container for artifacts: Storage Blob Data Contributor
  On a placement's `registry`, if it has one: Microsoft.Authorization/roleAssignments/*"""
QUOTA_PAGE = "Quotas, Compute in the Azure portal"


def examine(api: "AzureApi", region: str, pools: list[Pool]) -> Iterator[Finding]:
    roles = api.permissions()
    yield True, "Azure accepts the credentials"
    if missing := [action for action in ACTIONS if not any(_allows(role, action) for role in roles)]:
        yield False, f"they lack {', '.join(missing)}. `mayfly bootstrap aks --permissions` lists all."
    else:
        yield True, f"they have the permissions that a run needs in {api.subscription}"
    free = api.free_quota(region)
    spelled = {_folded(name): name for name in free}
    needed: Counter[str] = Counter()
    for pool in pools:
        family = spelled.get(_folded(pool.machine.quota), f"of {pool.machine.instance_type}")
        for name in ["lowPriorityCores"] if pool.spot else [family, "cores"]:
            needed[name] += pool.paid_nodes * (pool.machine.vcpus or 0)
    yield from quota_findings(+needed, free, f"(vCPUs) in {region}", QUOTA_PAGE)


def _allows(role: dict[str, Any], action: str) -> bool:
    def lists(key: str) -> bool:
        return any(fnmatchcase(action.lower(), pattern.lower()) for pattern in role.get(key, []))

    return lists("actions") and not lists("notActions")


def _folded(family: str) -> str:
    """Azure spells a family with any case and spacing."""
    return family.replace(" ", "").lower()
