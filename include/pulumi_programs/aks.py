"""
The Pulumi program for one run's AKS cluster, in a resource group of its own.

The cluster is the only slow create. The spot pools, the workload identity and the role assignments follow it in
parallel. Deleting the resource group is the only slow delete.
"""

from typing import Any, TypedDict

import pulumi
from pulumi_azure_native import authorization, containerservice, managedidentity, resources

# At a price of -1, a node is evicted only for lack of capacity.
_SPOT: dict[str, Any] = {"scale_set_priority": "Spot", "scale_set_eviction_policy": "Delete", "spot_max_price": -1}


class Pool(TypedDict):
    """The settings of one node pool."""

    name: str
    vm_size: str
    spot: bool
    min_nodes: int
    max_nodes: int
    disk_gb: int
    taints: list[str]


class Federation(TypedDict):
    """A federated credential, which lets a ServiceAccount of this cluster act as a long-lived managed identity."""

    resource_group: str
    identity: str
    subject: str


class Grant(TypedDict):
    """A role assignment on a resource outside the cluster's resource group."""

    name: str
    scope: str
    role: str


class Network(TypedDict):
    """The cluster's network settings. None leaves a setting to AKS."""

    subnet: str | None
    pod_cidr: str | None
    service_cidr: str | None
    dns_service_ip: str | None
    outbound_type: str | None
    private: bool
    private_dns_zone: str | None
    authorized_networks: list[str]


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
    subnet_grant: Grant | None,
    cluster_identity: str | None,
    tier: str,
    network: Network,
    frees_idle_nodes: bool = False,
) -> None:
    group = resources.ResourceGroup(
        name, resources.ResourceGroupArgs(resource_group_name=name, location=region, tags=tags)
    )
    with_the_group = pulumi.ResourceOptions(deleted_with=group)

    # A spot pool cannot be inline, and an inline pool with a minimum would bill while the control plane is built.
    later = [pool for pool in pools if pool["spot"] or pool["min_nodes"]]
    inline = [_inline_pool(pool, zones, tags, network) for pool in pools if pool not in later]
    system = containerservice.ManagedClusterAgentPoolProfileArgs(
        name=system_pool["name"],
        mode="System",
        type="VirtualMachineScaleSets",
        os_type="Linux",
        vm_size=system_pool["vm_size"],
        os_disk_size_gb=system_pool["disk_gb"],
        count=system_pool["min_nodes"],
        vnet_subnet_id=network["subnet"],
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
        identity=_identity(cluster_identity),
        sku=containerservice.ManagedClusterSKUArgs(name="Base", tier=tier),
        support_plan="AKSLongTermSupport" if tier == "Premium" else None,
        # By default a dead node holds its place in the pool for 20 minutes, which blocks its replacement.
        auto_scaler_profile=containerservice.ManagedClusterPropertiesAutoScalerProfileArgs(
            scale_down_unready_time="2m",
            scale_down_delay_after_add="1m" if frees_idle_nodes else "5m",
            scale_down_unneeded_time="1m" if frees_idle_nodes else None,  # the default is ten minutes
        ),
        api_server_access_profile=_access(network),
        linux_profile=_login(ssh_public_key) if ssh_public_key else None,
        network_profile=containerservice.ContainerServiceNetworkProfileArgs(
            network_plugin="azure",
            network_plugin_mode="overlay",
            pod_cidr=network["pod_cidr"],
            service_cidr=network["service_cidr"],
            dns_service_ip=network["dns_service_ip"],
            outbound_type=network["outbound_type"],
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
    added: list[pulumi.Resource] = []  # one at a time: AKS refuses a pool while it creates another
    for pool in later:
        resource = containerservice.AgentPool(
            pool["name"],
            agent_pool_name=pool["name"],
            resource_group_name=group.name,
            resource_name_=cluster.name,
            opts=pulumi.ResourceOptions(deleted_with=group, depends_on=added[-1:]),
            **_autoscaling(pool, zones, tags, network),
            **(_SPOT if pool["spot"] else {}),
        )
        added.append(resource)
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
        _grant(name, registry_grant, kubelets)
    if subnet_grant:
        _grant(
            f"{name}-subnet", subnet_grant, cluster.identity.apply(lambda known: known.principal_id if known else "")
        )
    pulumi.export("name", cluster.name)


def _grant(name: str, grant: Grant, principal: pulumi.Input[str]) -> None:
    authorization.RoleAssignment(
        name,
        authorization.RoleAssignmentArgs(
            role_assignment_name=grant["name"],
            scope=grant["scope"],
            role_definition_id=grant["role"],
            principal_id=principal,
            principal_type="ServicePrincipal",
        ),
    )


def _identity(own: str | None) -> containerservice.ManagedClusterIdentityArgs:
    kinds = containerservice.ResourceIdentityType
    # A preview echoes this list where a map is expected, and Pulumi's SDK then fails.
    listed = [own] if own and not pulumi.runtime.is_dry_run() else None
    return containerservice.ManagedClusterIdentityArgs(
        type=kinds.USER_ASSIGNED if own else kinds.SYSTEM_ASSIGNED, user_assigned_identities=listed
    )


def _access(network: Network) -> containerservice.ManagedClusterAPIServerAccessProfileArgs | None:
    if network["private"]:
        return containerservice.ManagedClusterAPIServerAccessProfileArgs(
            enable_private_cluster=True,
            private_dns_zone=network["private_dns_zone"] or "system",
            enable_private_cluster_public_fqdn=not network["private_dns_zone"],
        )
    ranges = network["authorized_networks"]
    return containerservice.ManagedClusterAPIServerAccessProfileArgs(authorized_ip_ranges=ranges) if ranges else None


def _blob_driver() -> containerservice.ManagedClusterStorageProfileArgs:
    driver = containerservice.ManagedClusterStorageProfileBlobCSIDriverArgs(enabled=True)
    return containerservice.ManagedClusterStorageProfileArgs(blob_csi_driver=driver)


def _login(key: str) -> containerservice.ContainerServiceLinuxProfileArgs:
    keys = [containerservice.ContainerServiceSshPublicKeyArgs(key_data=key)]
    ssh = containerservice.ContainerServiceSshConfigurationArgs(public_keys=keys)
    return containerservice.ContainerServiceLinuxProfileArgs(admin_username="azureuser", ssh=ssh)


def _inline_pool(
    pool: Pool, zones: list[str], tags: dict[str, str], network: Network
) -> containerservice.ManagedClusterAgentPoolProfileArgs:
    return containerservice.ManagedClusterAgentPoolProfileArgs(
        name=pool["name"], **_autoscaling(pool, zones, tags, network)
    )


def _autoscaling(pool: Pool, zones: list[str], tags: dict[str, str], network: Network) -> dict[str, Any]:
    """Returns the arguments of an autoscaling pool, whether it is inline or a resource of its own."""
    return {
        "mode": "User",
        "type": "VirtualMachineScaleSets",
        "os_type": "Linux",
        "vm_size": pool["vm_size"],
        "os_disk_size_gb": pool["disk_gb"],
        "availability_zones": zones or None,
        "vnet_subnet_id": network["subnet"],
        "enable_auto_scaling": True,
        "count": pool["min_nodes"],
        "min_count": pool["min_nodes"],
        "max_count": pool["max_nodes"],
        "node_taints": pool["taints"] or None,
        "tags": tags,  # pools do not inherit the cluster's tags
    }
