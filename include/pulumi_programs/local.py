"""The Pulumi program for an upstream Kubernetes on this machine. `pulumi-resource-mayfly` serves the resource."""

import pulumi


def program(
    *,
    name: str,
    folder: str,
    nodes: int,
    gpus_per_node: int,
    shared_folders: list[str],
    writable_layers: list[str],
    labels: dict[str, str] | None = None,
    real_gpus: bool = False,
) -> None:
    cluster = pulumi.CustomResource(
        "mayfly:local:Cluster",
        name,
        {
            "folder": folder,
            "nodes": nodes,
            "gpusPerNode": gpus_per_node,
            **({"realGpus": True} if real_gpus else {}),
            "sharedFolders": shared_folders,
            "writableLayers": writable_layers,
            "labels": labels,
            "kubeconfigPath": None,
        },
    )
    pulumi.export("kubeconfig_path", vars(cluster)["kubeconfigPath"])
