"""The Pulumi program for one run's autoscaling compute, in an existing Azure ML workspace."""

from collections.abc import Sequence
from typing import TypedDict

import pulumi
from pulumi_azure_native import machinelearningservices as ml


class Compute(TypedDict):
    """What differs between the computes of a run whose steps need several kinds of machine."""

    name: str
    vm_size: str
    max_nodes: int


def program(
    *,
    name: str,
    resource_group: str,
    workspace: str,
    region: str,
    description: str,
    tags: dict[str, str],
    identity: str,
    vm_size: str,
    spot: bool,
    min_nodes: int,
    max_nodes: int,
    idle_seconds: int,
    subnet: str | None,
    private_nodes: bool,
    more_computes: Sequence[Compute] = (),
) -> None:
    computes = {"compute": Compute(name=name, vm_size=vm_size, max_nodes=max_nodes)}
    computes |= {f"compute-{number}": each for number, each in enumerate(more_computes, 2)}
    for resource, compute in computes.items():
        nodes = ml.AmlComputePropertiesArgs(
            vm_size=compute["vm_size"],
            vm_priority="LowPriority" if spot else "Dedicated",
            os_type="Linux",
            scale_settings=ml.ScaleSettingsArgs(
                min_node_count=min_nodes,
                max_node_count=compute["max_nodes"],
                node_idle_time_before_scale_down=f"PT{idle_seconds}S",
            ),
            remote_login_port_public_access="Disabled",  # the default opens it
            subnet=ml.ResourceIdArgs(id=subnet) if subnet else None,
            enable_node_public_ip=not private_nodes,
        )
        # A preview echoes this list where a map is expected, and Pulumi's SDK then fails.
        identities = None if pulumi.runtime.is_dry_run() else [identity]
        ml.Compute(
            resource,
            ml.ComputeArgs(
                compute_name=compute["name"],
                resource_group_name=resource_group,
                workspace_name=workspace,
                location=region,
                tags=tags,
                identity=ml.ManagedServiceIdentityArgs(type="UserAssigned", user_assigned_identities=identities),
                properties=ml.AmlComputeArgs(
                    compute_type="AmlCompute", description=description, disable_local_auth=True, properties=nodes
                ),
            ),
            # Azure's delete demands a parameter that the provider does not send, so the adapter deletes it by name.
            pulumi.ResourceOptions(retain_on_delete=True),
        )
