"""
The Pulumi program for one run's GKE cluster.

The pools are inline, so the cluster takes one create and one delete. All but the system pool start empty, so no
accelerator bills while the control plane is built.
"""

from typing import Any, TypedDict

import pulumi
from pulumi_gcp import container


class SystemPool(TypedDict):
    """The settings of the pool that runs Kubernetes' own pods. Every other pool has them too."""

    name: str
    machine_type: str
    disk_gb: int


class Pool(SystemPool):
    """The settings of an autoscaling node pool."""

    gpu_type: str | None
    gpus: int
    tpu_topology: str | None  # set for a TPU slice of several hosts
    spot: bool
    notice_seconds: int | None  # a spot node's preemption notice, if longer than the default
    flex_start: bool
    queued: bool
    reservation: str | None
    min_nodes: int
    max_nodes: int
    local_ssds: int
    gvnic: bool
    fast_socket: bool


class Network(TypedDict):
    """The cluster's network settings. None leaves a setting to GKE."""

    name: str | None
    subnetwork: str | None
    pods_range: str | None
    services_range: str | None
    private_nodes: bool
    private_endpoint: bool
    authorized_networks: list[str]


def program(
    *,
    name: str,
    project: str,
    location: str,
    zones: list[str],
    labels: dict[str, str],
    kubernetes_version: str | None,
    network: Network,
    node_service_account: str | None,
    gpu_driver: str,
    no_upgrades: list[str],
    mounts_buckets: bool,
    system_pool: SystemPool,
    pools: list[Pool],
    frees_idle_nodes: bool = False,
) -> None:
    def node_config(pool: SystemPool) -> container.ClusterNodePoolNodeConfigArgs:
        return container.ClusterNodePoolNodeConfigArgs(
            machine_type=pool["machine_type"],
            disk_size_gb=pool["disk_gb"],
            service_account=node_service_account,
            oauth_scopes=["https://www.googleapis.com/auth/cloud-platform"],
            resource_labels=labels,
            workload_metadata_config=container.ClusterNodePoolNodeConfigWorkloadMetadataConfigArgs(mode="GKE_METADATA"),
        )

    system = container.ClusterNodePoolArgs(
        name=system_pool["name"],
        initial_node_count=1,  # in each zone
        node_config=node_config(system_pool),
    )
    cluster = container.Cluster(
        name,
        container.ClusterArgs(
            name=name,  # or Pulumi would add a suffix that no lease knows
            project=project,
            location=location,
            node_locations=zones or None,
            deletion_protection=False,
            resource_labels=labels,
            min_master_version=kubernetes_version,
            workload_identity_config=container.ClusterWorkloadIdentityConfigArgs(
                workload_pool=f"{project}.svc.id.goog"
            ),
            addons_config=_storage_fuse() if mounts_buckets else None,
            logging_config=container.ClusterLoggingConfigArgs(enable_components=["SYSTEM_COMPONENTS", "WORKLOADS"]),
            monitoring_config=container.ClusterMonitoringConfigArgs(enable_components=["SYSTEM_COMPONENTS"]),
            maintenance_policy=_no_upgrades(*no_upgrades),
            # The usual profile lets the nodes of a step that has ended bill for ten more minutes.
            cluster_autoscaling=container.ClusterClusterAutoscalingArgs(autoscaling_profile="OPTIMIZE_UTILIZATION")
            if frees_idle_nodes
            else None,
            node_pools=[system, *(_autoscaling(pool, node_config(pool), gpu_driver) for pool in pools)],
            **_networking(network),
        ),
        # GKE fills in fields of a pool, and any difference there would have a second `up` replace the cluster.
        pulumi.ResourceOptions(ignore_changes=["nodePools"]),
    )
    pulumi.export("name", cluster.name)


def _networking(network: Network) -> dict[str, Any]:
    arguments: dict[str, Any] = {
        "network": network["name"],
        "subnetwork": network["subnetwork"],
        "networking_mode": "VPC_NATIVE",
    }
    if network["pods_range"] or network["services_range"]:
        arguments["ip_allocation_policy"] = container.ClusterIpAllocationPolicyArgs(
            cluster_secondary_range_name=network["pods_range"], services_secondary_range_name=network["services_range"]
        )
    if network["private_nodes"]:
        from_any_region = container.ClusterPrivateClusterConfigMasterGlobalAccessConfigArgs(enabled=True)
        arguments["private_cluster_config"] = container.ClusterPrivateClusterConfigArgs(
            enable_private_nodes=True,
            enable_private_endpoint=network["private_endpoint"],
            master_global_access_config=from_any_region if network["private_endpoint"] else None,
        )
    if network["authorized_networks"] or network["private_endpoint"]:  # the latter requires a list, even an empty one
        arguments["master_authorized_networks_config"] = container.ClusterMasterAuthorizedNetworksConfigArgs(
            cidr_blocks=[
                container.ClusterMasterAuthorizedNetworksConfigCidrBlockArgs(cidr_block=each)
                for each in network["authorized_networks"]
            ],
            gcp_public_cidrs_access_enabled=False,  # or any customer's machine at Google would be admitted
        )
    return arguments


def _storage_fuse() -> container.ClusterAddonsConfigArgs:
    driver = container.ClusterAddonsConfigGcsFuseCsiDriverConfigArgs(enabled=True)
    return container.ClusterAddonsConfigArgs(gcs_fuse_csi_driver_config=driver)


def _no_upgrades(start: str, end: str) -> container.ClusterMaintenancePolicyArgs:
    """
    Returns a maintenance policy that forbids upgrades between two times.

    A cluster on a release channel may not turn `auto_upgrade` off, but it may exclude a span of time.
    """
    return container.ClusterMaintenancePolicyArgs(
        # The provider takes no policy without a window.
        daily_maintenance_window=container.ClusterMaintenancePolicyDailyMaintenanceWindowArgs(start_time="12:00"),
        maintenance_exclusions=[
            container.ClusterMaintenancePolicyMaintenanceExclusionArgs(
                exclusion_name="training",
                start_time=start,
                end_time=end,
                exclusion_options=container.ClusterMaintenancePolicyMaintenanceExclusionExclusionOptionsArgs(
                    scope="NO_UPGRADES"
                ),
            )
        ],
    )


def _autoscaling(
    pool: Pool, config: container.ClusterNodePoolNodeConfigArgs, gpu_driver: str
) -> container.ClusterNodePoolArgs:
    config.spot = pool["spot"]
    if pool["gpu_type"]:  # GKE taints the nodes, installs the driver and runs the device plugin
        driver = container.ClusterNodePoolNodeConfigGuestAcceleratorGpuDriverInstallationConfigArgs(
            gpu_driver_version=gpu_driver
        )
        config.guest_accelerators = [
            container.ClusterNodePoolNodeConfigGuestAcceleratorArgs(
                type=pool["gpu_type"], count=pool["gpus"], gpu_driver_installation_config=driver
            )
        ]
    if pool["notice_seconds"]:
        config.kubelet_config = container.ClusterNodePoolNodeConfigKubeletConfigArgs(
            shutdown_grace_period_seconds=pool["notice_seconds"], shutdown_grace_period_critical_pods_seconds=10
        )
    if pool["local_ssds"]:
        config.ephemeral_storage_local_ssd_config = (
            container.ClusterNodePoolNodeConfigEphemeralStorageLocalSsdConfigArgs(local_ssd_count=pool["local_ssds"])
        )
    if pool["gvnic"]:
        config.gvnic = container.ClusterNodePoolNodeConfigGvnicArgs(enabled=True)
    if pool["fast_socket"]:
        config.fast_socket = container.ClusterNodePoolNodeConfigFastSocketArgs(enabled=True)
    if pool["reservation"]:
        config.reservation_affinity = container.ClusterNodePoolNodeConfigReservationAffinityArgs(
            consume_reservation_type="SPECIFIC_RESERVATION",
            key="compute.googleapis.com/reservation-name",
            values=[pool["reservation"]],
        )
    if pool["flex_start"]:
        config.flex_start = True
        config.reservation_affinity = container.ClusterNodePoolNodeConfigReservationAffinityArgs(
            consume_reservation_type="NO_RESERVATION"
        )
    autoscaling = container.ClusterNodePoolAutoscalingArgs(location_policy="ANY")
    if topology := pool["tpu_topology"]:  # GKE compares a slice with the maximum of one zone
        autoscaling.min_node_count, autoscaling.max_node_count = pool["min_nodes"], pool["max_nodes"]
    else:
        autoscaling.total_min_node_count, autoscaling.total_max_node_count = pool["min_nodes"], pool["max_nodes"]
    return container.ClusterNodePoolArgs(
        name=pool["name"],
        initial_node_count=0,
        autoscaling=autoscaling,
        queued_provisioning=container.ClusterNodePoolQueuedProvisioningArgs(enabled=True) if pool["queued"] else None,
        management=container.ClusterNodePoolManagementArgs(auto_repair=not pool["flex_start"], auto_upgrade=True),
        placement_policy=container.ClusterNodePoolPlacementPolicyArgs(type="COMPACT", tpu_topology=topology)
        if topology
        else None,
        node_config=config,
    )
