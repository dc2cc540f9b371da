"""
An AKS cluster for one run, in a resource group of its own. The cluster is the one long create; spot pools, the
workload identity and the registry's role follow side by side. Deleting the group is the one long delete.
"""

from typing import Any, TypedDict

import pulumi
from pulumi_azure_native import authorization, containerservice, managedidentity, resources

# At a price of -1, a node goes only for lack of capacity.
_SPOT: dict[str, Any] = {"scale_set_priority": "Spot", "scale_set_eviction_policy": "Delete", "spot_max_price": -1}


class Pool(TypedDict):
    name: str
    vm_size: str
    spot: bool
    min_nodes: int
    max_nodes: int
    disk_gb: int
    taints: list[str]


class Federation(TypedDict):
    """Lets a ServiceAccount of this cluster act as a lasting managed identity."""

    resource_group: str
    identity: str
    subject: str


class Grant(TypedDict):
    name: str
    scope: str
    role: str


def program(
    *,
    name: str,
    node_resource_group: str,
    region: str,
    zones: list[str],
    tags: dict[str, str],
    kubernetes_version: str | None,
    ssh_public_key: str | None,
    mounts_buckets: bool,
    system_pool: Pool,
    pools: list[Pool],
    federation: Federation | None,
    registry_grant: Grant | None,
) -> None:
    group = resources.ResourceGroup(
        name, resources.ResourceGroupArgs(resource_group_name=name, location=region, tags=tags)
    )
    with_the_group = pulumi.ResourceOptions(deleted_with=group)

    # Spot cannot be inline. Nor may a pool with a minimum be: it would bill while the control plane is built.
    later = [pool for pool in pools if pool["spot"] or pool["min_nodes"]]
    inline = [_inline_pool(pool, zones, tags) for pool in pools if pool not in later]
    system = containerservice.ManagedClusterAgentPoolProfileArgs(
        name=system_pool["name"],
        mode="System",
        type="VirtualMachineScaleSets",
        os_type="Linux",
        vm_size=system_pool["vm_size"],
        os_disk_size_gb=system_pool["disk_gb"],
        count=system_pool["min_nodes"],
        tags=tags,
    )
    # By keyword: the SDK fails on the ...Args class of a resource that has an input called `resource_name`.
    cluster = containerservice.ManagedCluster(
        name,
        resource_name_=name,
        resource_group_name=group.name,
        node_resource_group=node_resource_group,
        location=region,
        dns_prefix=name,
        tags=tags,
        kubernetes_version=kubernetes_version,
        enable_rbac=True,
        identity=containerservice.ManagedClusterIdentityArgs(
            type=containerservice.ResourceIdentityType.SYSTEM_ASSIGNED
        ),
        linux_profile=_login(ssh_public_key) if ssh_public_key else None,
        network_profile=containerservice.ContainerServiceNetworkProfileArgs(
            network_plugin="azure", network_plugin_mode="overlay"
        ),
        oidc_issuer_profile=containerservice.ManagedClusterOIDCIssuerProfileArgs(enabled=True),
        security_profile=containerservice.ManagedClusterSecurityProfileArgs(
            workload_identity=containerservice.ManagedClusterSecurityProfileWorkloadIdentityArgs(enabled=True)
        ),
        storage_profile=_blob_driver() if mounts_buckets else None,
        # By default AKS would reimage a node under a running job.
        auto_upgrade_profile=containerservice.ManagedClusterAutoUpgradeProfileArgs(
            upgrade_channel="none", node_os_upgrade_channel="None"
        ),
        agent_pool_profiles=[system, *inline],
        opts=with_the_group,
    )
    for pool in later:
        containerservice.AgentPool(
            pool["name"],
            agent_pool_name=pool["name"],
            resource_group_name=group.name,
            resource_name_=cluster.name,
            opts=with_the_group,
            **_autoscaling(pool, zones, tags),
            **(_SPOT if pool["spot"] else {}),
        )
    if federation:
        managedidentity.FederatedIdentityCredential(
            name,
            federated_identity_credential_resource_name=name,
            resource_group_name=federation["resource_group"],
            resource_name_=federation["identity"],
            issuer=cluster.oidc_issuer_profile.apply(lambda profile: profile.issuer_url if profile else ""),
            subject=federation["subject"],
            audiences=["api://AzureADTokenExchange"],
        )
    if registry_grant:
        # Images are pulled by the kubelets' identity, not by the cluster's.
        kubelets = cluster.identity_profile.apply(lambda known: (known or {})["kubeletidentity"].object_id or "")
        authorization.RoleAssignment(
            name,
            authorization.RoleAssignmentArgs(
                role_assignment_name=registry_grant["name"],
                scope=registry_grant["scope"],
                role_definition_id=registry_grant["role"],
                principal_id=kubelets,
                principal_type="ServicePrincipal",
            ),
        )
    pulumi.export("name", cluster.name)


def _blob_driver() -> containerservice.ManagedClusterStorageProfileArgs:
    driver = containerservice.ManagedClusterStorageProfileBlobCSIDriverArgs(enabled=True)
    return containerservice.ManagedClusterStorageProfileArgs(blob_csi_driver=driver)


def _login(key: str) -> containerservice.ContainerServiceLinuxProfileArgs:
    keys = [containerservice.ContainerServiceSshPublicKeyArgs(key_data=key)]
    ssh = containerservice.ContainerServiceSshConfigurationArgs(public_keys=keys)
    return containerservice.ContainerServiceLinuxProfileArgs(admin_username="azureuser", ssh=ssh)


def _inline_pool(
    pool: Pool, zones: list[str], tags: dict[str, str]
) -> containerservice.ManagedClusterAgentPoolProfileArgs:
    return containerservice.ManagedClusterAgentPoolProfileArgs(name=pool["name"], **_autoscaling(pool, zones, tags))


def _autoscaling(pool: Pool, zones: list[str], tags: dict[str, str]) -> dict[str, Any]:
    """The arguments that both kinds of pool take."""
    return {
        "mode": "User",
        "type": "VirtualMachineScaleSets",
        "os_type": "Linux",
        "vm_size": pool["vm_size"],
        "os_disk_size_gb": pool["disk_gb"],
        "availability_zones": zones or None,
        "enable_auto_scaling": True,
        "count": pool["min_nodes"],
        "min_count": pool["min_nodes"],
        "max_count": pool["max_nodes"],
        "node_taints": pool["taints"] or None,
        "tags": tags,  # the cluster's do not reach its pools
    }
