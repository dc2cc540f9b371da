"""The inputs of the Pulumi program for AKS, and the lookups before it runs."""

import uuid
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from mayfly.cluster import Cluster
from mayfly.errors import ProvisionError, UnreachableError
from mayfly.gang.kubernetes.pods import GPU, account_of
from mayfly.job import Job
from mayfly.targets.aks import account, network
from mayfly.targets.aks.error_patterns import TRANSIENT_FAILURE
from mayfly.targets.aks.options import (
    ACR_PULL,
    REPOSITORY_READER,
)
from mayfly.targets.aks.plan import AksPlan, api_of, options_of
from mayfly.targets.base import ClusterSpec
from mayfly.targets.common.azure_rules import role_id
from mayfly.targets.common.managed_kubernetes import NAMESPACE
from mayfly.targets.common.own_program import ReplaceableProgram
from mayfly.targets.common.pools import Pool

NODES_SUFFIX = "-nodes"


class AksProgram(ReplaceableProgram):
    """Supplies the inputs of include/pulumi_programs/aks.py."""

    transient_failure = TRANSIENT_FAILURE

    def prepare(self, job: Job) -> dict[str, str]:
        api, options, provider_data, additions = (
            api_of(self.cluster.provider_data),
            options_of(self.cluster.placement),
            self.cluster.provider_data,
            {},
        )
        if "identity" in provider_data:
            if not (identity := api.get(provider_data["identity"])):
                raise ProvisionError(
                    f"the pods' identity {provider_data['identity']} does not exist. Run `mayfly bootstrap aks`, name "
                    "another as `identity`, or give the pods keys with `storage_conn_id`."
                )
            additions["client_id"] = identity["properties"]["clientId"]
        if self.cluster.state != "planned":  # a second `up` must get the same inputs
            return additions
        if "cluster_identity" in provider_data and not api.get(provider_data["cluster_identity"]):
            raise ProvisionError(f"there is no identity {provider_data['cluster_identity']}. Check `cluster_identity`.")
        if "subnet" in provider_data:
            additions |= network.look_up(api, options, provider_data["subnet"], job.num_nodes + 1)
        with suppress(UnreachableError):  # this read permission is optional
            registry = api.get(provider_data["registry"]) if "registry" in provider_data else None
            if registry and registry["properties"].get("roleAssignmentMode") == "AbacRepositoryPermissions":
                additions["registry_role"] = REPOSITORY_READER
        return additions | {"system_size": self.available_pools(job)[0].machine.instance_type}

    def available_pools(self, job: Job) -> list[Pool]:
        """Returns the pools. Unless the placement names a system size, it picks one that the subscription can get."""
        options, pools = (
            options_of(self.cluster.placement),
            AksPlan(job, self.cluster.placement).pools(self.cluster.machines),
        )
        if options.system_instance_type:
            return pools
        return account.with_a_system_size(api_of(self.cluster.provider_data), str(options.region), pools)

    def environment(self) -> dict[str, str]:
        return api_of(self.cluster.provider_data).provider_environment()

    def is_found_by_name(self, resource_type: str, inputs: Mapping[str, Any]) -> bool:
        names = {self.cluster.name, *(grant["name"] for grant in grants(self.cluster).values())}
        keys = ("resourceGroupName", "federatedIdentityCredentialResourceName", "roleAssignmentName")
        return resource_type.startswith("azure-native:") and any(str(inputs.get(key)) in names for key in keys)

    def inputs(self, spec: ClusterSpec) -> dict[str, Any]:
        options, provider_data = options_of(self.cluster.placement), self.cluster.provider_data
        system, *pools = (
            _pool_inputs(each, spec.job) for each in AksPlan(spec.job, self.cluster.placement).pools_of(self.cluster)
        )
        system["vm_size"] = provider_data.get("system_size", system["vm_size"])
        federation = None
        if "identity" in provider_data:
            parts, subject = (
                provider_data["identity"].split("/"),
                f"system:serviceaccount:{NAMESPACE}:{account_of(spec.job)}",
            )
            federation = {"resource_group": parts[4], "identity": parts[-1], "subject": subject}
        return {
            "name": self.cluster.name,
            "node_resource_group": node_group(self.cluster),
            "region": options.region,
            "zones": list(options.zones),
            "tags": spec.labels,
            "kubernetes_version": options.kubernetes_version,
            "ssh_public_key": options.ssh_public_key,
            "mounts_buckets": bool(AksPlan(spec.job, self.cluster.placement).mounted(spec.inputs)),
            "system_pool": system,
            "pools": pools,
            "federation": federation,
            "registry_grant": grants(self.cluster).get("registry"),
            "subnet_grant": grants(self.cluster).get("subnet"),
            "cluster_identity": provider_data.get("cluster_identity"),
            "tier": options.tier.capitalize(),
            "network": network.program_inputs(options, provider_data),
        } | ({"frees_idle_nodes": True} if self.cluster.steps else {})


def node_group(cluster: Cluster) -> str:
    """Returns the name of the nodes' resource group. AKS's default can be too long for a node's label."""
    return cluster.name + NODES_SUFFIX


def grants(cluster: Cluster) -> dict[str, dict[str, str]]:
    """
    Returns the cluster's role assignments outside its resource group.

    Each is under the key of `Cluster.provider_data` that holds its scope.
    """
    provider_data = cluster.provider_data
    roles = {"registry": (provider_data.get("registry_role", ACR_PULL), cluster.name)}
    if "cluster_identity" not in provider_data:
        roles["subnet"] = network.NETWORK_CONTRIBUTOR, f"{cluster.name}/subnet"
    return {
        key: {
            "name": str(uuid.uuid5(uuid.NAMESPACE_URL, name)),
            "scope": provider_data[key],
            "role": role_id(provider_data[key].split("/")[2], role),
        }
        for key, (role, name) in roles.items()
        if key in provider_data
    }


def _pool_inputs(pool: Pool, job: Job) -> dict[str, Any]:
    # A dead node counts until the autoscaler removes it, and the autoscaler never shrinks a pool at its minimum.
    needs_a_spare_slot = pool.trains and not pool.spot and pool.min_nodes == pool.max_nodes == job.num_nodes
    return {
        "name": pool.name,
        "vm_size": pool.machine.instance_type,
        "spot": pool.spot,
        "min_nodes": pool.min_nodes,
        "max_nodes": pool.max_nodes + needs_a_spare_slot,
        "disk_gb": pool.disk_gb,
        "taints": [f"{GPU}=present:NoSchedule"] if pool.gpus else [],
    }
