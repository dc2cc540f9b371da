"""A local cluster's settings and addresses. Each cluster has a private network, so all use the same addresses."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

IMAGE = "localhost/thin:1"
MAX_NODES = 32
NODE_MODULE = "mayfly.targets.local.cluster.node"
START_TIMEOUT_SECONDS = 180
STARTED = "started"  # a file in the cluster's folder. Until it is there, a node that ends fails the start.

NETWORK = "10.213.0.0/16"
HOST_LOOPBACK = "10.213.0.2"
HOST_RESOLVER = "10.213.0.3"
UPLINK = "10.213.0.100"
CONTROL_PLANE = "10.213.1.1"
SERVICES = "10.213.200.0/24"
API_SERVICE = "10.213.200.1"
_NODE_ADDRESSES = 190  # their pod networks end below SERVICES

# The new namespaces end with their first process, and that ends with `unshare`.
UNSHARE_NODE = ("unshare", "--net", "--mount", "--uts", "--ipc", "--pid", "--fork", "--kill-child", "--mount-proc")
UNSHARE = (*UNSHARE_NODE, "--user", "--map-root-user")


def node_name(index: int) -> str:
    return f"node{index}"


def node_address(index: int) -> str:
    return f"10.213.1.{10 + index % _NODE_ADDRESSES}"


def hardware_address(address: str) -> str:
    return "02:00:" + ":".join(f"{int(part):02x}" for part in address.split("."))


def pod_network(index: int) -> str:
    return f"10.213.{10 + index % _NODE_ADDRESSES}.0/24"


def gpu_request(count: int) -> str:
    """Returns the value of NVIDIA_VISIBLE_DEVICES by which a container asks for some of its node's GPUs."""
    return f"first-{count}-of-the-node"


def layer_on_node(index: int) -> str:
    """Returns the path at which each node has its own writable view of `writable_layers[index]`."""
    return f"/run/mayfly/layer{index}"


@dataclass(frozen=True)
class LocalCluster:
    """The settings of one local cluster, which its processes read from `cluster.json` in its folder."""

    folder: str
    nodes: int
    gpus_per_node: int
    shared_folders: list[str]  # the host's folders that pods will mount
    writable_layers: list[str]
    programs: dict[str, str]
    labels: dict[str, str] = field(default_factory=dict)
    gpu_devices: dict[str, str] = field(default_factory=dict)  # by UUID, for one node after another
    shared_devices: list[str] = field(default_factory=list)  # which a pod needs beside any of those

    @classmethod
    def load(cls, folder: str) -> "LocalCluster":
        return cls(**json.loads(Path(folder, "cluster.json").read_text()))

    def save(self) -> None:
        self.path("cluster.json").write_text(json.dumps(asdict(self)))

    def path(self, *parts: str) -> Path:
        return Path(self.folder, *parts)
