"""Reads what a cloud's own checks have found about a node's GPUs."""

import re

from mayfly.gang.kubernetes.options import KubernetesObject
from mayfly.gang.kubernetes.pods import GPU
from mayfly.gang.kubernetes.status import Pod

# GKE's, and those of the node problem detector on AKS. A throttled clock makes nothing fail.
_BAD_IF_TRUE = re.compile(r"xid|gpumissing|nvlink|gpuecc", re.IGNORECASE)
_BAD_IF_FALSE = "AcceleratedHardwareReady"  # on EKS


def fault_of(node: KubernetesObject, pod: Pod) -> str | None:
    """Returns what a Node says has gone wrong with a pod's GPUs, or None. Older and others' faults do not count."""
    status, began = node.get("status", {}), pod["metadata"]["creationTimestamp"]
    for each in status.get("conditions", []):
        if (each.get("lastTransitionTime") or began) >= began and each["status"] == (
            "False" if each["type"] == _BAD_IF_FALSE else _BAD_IF_TRUE.search(each["type"]) and "True"
        ):
            details = " ".join(f"{each.get('reason', '')} {each.get('message', '')}".split())[:200]
            return f"it has the condition {each['type']}={each['status']}" + f" ({details})" * bool(details)
    usable, present = (int(status.get(kind, {}).get(GPU, 0)) for kind in ("allocatable", "capacity"))
    held = sum(int(each.get("resources", {}).get("limits", {}).get(GPU, 0)) for each in pod["spec"]["containers"])
    # All are withdrawn while the device plugin restarts, which says nothing about them.
    return f"Kubernetes has withdrawn {present - usable} of its {present} GPUs" if 0 < usable < held else None
