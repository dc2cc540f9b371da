"""The Pulumi resource `mayfly:local:Cluster`, which `targets/plugin.py` serves. Its id is its folder."""

from pathlib import Path
from typing import Any

from mayfly.targets.local import gpus
from mayfly.targets.local.cluster import host
from mayfly.targets.local.cluster.spec import LocalCluster
from mayfly.toolchain import CLUSTER_TOOLS


def create(inputs: dict[str, Any]) -> tuple[str, dict[str, str]]:
    nodes, gpus_per_node = int(inputs["nodes"]), int(inputs["gpusPerNode"])
    claims = gpus.claim(nodes * gpus_per_node) if inputs.get("realGpus") else {}
    spec = LocalCluster(
        folder=inputs["folder"],
        nodes=nodes,
        gpus_per_node=gpus_per_node,
        shared_folders=inputs["sharedFolders"],
        writable_layers=inputs["writableLayers"],
        programs={name: str(path) for tool in CLUSTER_TOOLS for name, path in tool.paths().items()},
        labels=inputs.get("labels", {}),
        gpu_devices={each.uuid: each.device for each in claims},
        shared_devices=list(gpus.shared_devices()) if claims else [],
    )
    try:
        return spec.folder, {"kubeconfigPath": str(host.start(spec, [each.fileno() for each in claims.values()]))}
    finally:
        for claim in claims.values():
            claim.close()


def exists(resource_id: str) -> bool:
    return host.is_running(Path(resource_id))


def delete(resource_id: str) -> None:
    host.remove(Path(resource_id))
