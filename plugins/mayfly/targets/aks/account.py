"""An Azure subscription: what Airflow's identity needs in it, and whether it has that."""

from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING

from mayfly.targets.azure_terms import actions_of, folded_family, permission_finding
from mayfly.targets.base import Finding
from mayfly.targets.pools import Pool
from mayfly.targets.rented import quota_findings

if TYPE_CHECKING:
    from mayfly.targets.aks.api import AksApi

_VERBS = {
    "Microsoft.Resources/subscriptions/resourceGroups": "read write delete",
    "Microsoft.ContainerService": "register/action",
    "Microsoft.ContainerService/managedClusters": "read write delete listClusterUserCredential/action",
    "Microsoft.ContainerService/managedClusters/agentPools": "read write delete",
    "Microsoft.ContainerService/locations": "operations/read operationresults/read",
    "Microsoft.Compute/locations/usages": "read",  # for `doctor`
}
ACTIONS = actions_of(_VERBS)
_LISTED = "\n".join(f"    {action}" for action in ACTIONS)
ADVICE = f"""The least that Airflow's own identity needs:
  On the subscription, a custom role with these actions (Contributor holds them):
{_LISTED}
  On the pods' identity:
    Microsoft.ManagedIdentity/userAssignedIdentities/read
    Microsoft.ManagedIdentity/userAssignedIdentities/federatedIdentityCredentials/*
  On the container for artifacts: Storage Blob Data Contributor
  On a placement's `registry`, if it has one: Microsoft.Authorization/roleAssignments/*
With Microsoft.Compute/virtualMachineScaleSets/virtualMachines/instanceView/read too, a lost node is noticed sooner."""
QUOTA_PAGE = "Quotas, Compute in the Azure portal"


def examine(api: "AksApi", region: str, pools: list[Pool]) -> Iterator[Finding]:
    roles = api.permissions()
    yield True, "Azure accepts the credentials"
    yield permission_finding(roles, ACTIONS, "aks", api.subscription)
    free = api.free_quota(region)
    spelled = {folded_family(name): name for name in free}
    needed: Counter[str] = Counter()
    for pool in pools:
        family = spelled.get(folded_family(pool.machine.quota), f"of {pool.machine.instance_type}")
        for name in ["lowPriorityCores"] if pool.spot else [family, "cores"]:
            needed[name] += pool.paid_nodes * (pool.machine.vcpus or 0)
    yield from quota_findings(+needed, free, f"(vCPUs) in {region}", QUOTA_PAGE)
