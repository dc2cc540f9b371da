"""Mounts blob containers with AKS's CSI driver. A static volume creates nothing in Azure, so nothing can leak."""

from mayfly import names
from mayfly.gang.kubernetes.options import KubernetesObject
from mayfly.job.bucket import Bucket
from mayfly.targets.common.managed_kubernetes import NAMESPACE

_ANY_SIZE = {"storage": "1Ti"}  # required, and never enforced
# Otherwise opening a file downloads all of it to the node's disk. Sizes are in MB. The usual prefetch grows with the
# cores, and the mount fails if that exceeds the pool.
_STREAMING = (
    "--block-cache",
    "--block-cache-block-size=8",
    "--block-cache-pool-size=1024",
    "--block-cache-prefetch=12",
)


def volume(path: str) -> KubernetesObject:
    """Returns the pod's volume for the mount at `path`, which begins with the step's name if there is one."""
    return {"persistentVolumeClaim": {"claimName": _name(path), "readOnly": True}}


def objects(path: str, bucket: Bucket, client_id: str) -> list[KubernetesObject]:
    """Returns the PersistentVolume and the PersistentVolumeClaim behind that volume."""
    name = _name(path)
    options = ["--read-only=true", "--allow-other=true", "--virtual-directory=true", *_STREAMING]
    options.append("--cancel-list-on-mount-seconds=0")  # or the folder would list as empty for its first 10 s
    options += [f"--subdirectory={bucket.path}"] if bucket.path else []
    attributes = {
        "protocol": "fuse2",
        "storageAccount": bucket.account,
        "containerName": bucket.name,
        "clientID": client_id,
        "mountWithWorkloadIdentityToken": "true",  # else the driver would use the identity to fetch the account's key
    }
    both = {"accessModes": ["ReadOnlyMany"], "storageClassName": ""}
    persistent = both | {
        "capacity": _ANY_SIZE,
        "persistentVolumeReclaimPolicy": "Retain",  # Delete would delete the user's container
        "mountOptions": options,
        "csi": {"driver": "blob.csi.azure.com", "volumeHandle": name, "readOnly": True, "volumeAttributes": attributes},
    }
    claim = both | {"volumeName": name, "resources": {"requests": _ANY_SIZE}}
    return [
        {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": name}, "spec": persistent},
        {
            "apiVersion": "v1",
            "kind": "PersistentVolumeClaim",
            "metadata": {"name": name, "namespace": NAMESPACE},
            "spec": claim,
        },
    ]


def _name(path: str) -> str:
    return f"mayfly-input-{names.digest(path, length=8)}"
