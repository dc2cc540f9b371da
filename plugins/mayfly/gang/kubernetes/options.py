"""What a target adds to the gang's pods."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from mayfly import names
from mayfly.gang.credentials import StorageAccess
from mayfly.gang.payload import EXEC_PACKAGE

KubernetesObject = dict[str, Any]
Kubeconfig = Callable[[], dict[str, Any]]  # builds one afresh

ACCOUNT = "mayfly"  # the pods' ServiceAccount
PLACEHOLDERS = "placeholders"
TENANT_LABEL = "mayfly-cluster"
STEP_LABEL = "mayfly/step"


@dataclass(frozen=True)
class HostMount:
    """A path of the node that is mounted into a pod."""

    on_node: str
    in_pod: str
    writable: bool = False


@dataclass(frozen=True)
class ThisMachine:
    """
    The options for nodes that run on Airflow's machine.

    Its programs stand in for images, and its folders can be the storage.
    """

    train_mounts: Sequence[HostMount]
    sidecar_image: str
    sidecar_python: str
    sidecar_mounts: Sequence[HostMount]
    shell: str  # a static busybox
    rclone: str
    loopback: str  # the address at which pods reach this machine's 127.0.0.1
    has_gpus: bool = False  # otherwise the nodes only simulate them


@dataclass(frozen=True)
class PodOptions:
    """
    What a target adds to a gang's pods.

    :param namespace: The namespace of all the gang's objects.
    :param tenant: The cluster's name, if the namespace is shared with others. Every object then has a name that no
        other run uses, and a label by which it is deleted.
    :param step_id: What tells a named step or a trial from all others on the cluster. Mayfly sets it, not the target.
    :param train_image: The image that runs the script.
    :param image_mirror: The registry from which Mayfly's own images are pulled, if not their usual one.
    :param train_env: More variables for the script. The job's own override them.
    :param this_machine: Set only if the nodes run on Airflow's machine.
    :param start_timeout_seconds: How long the ranks may take to come up after the launch.
    :param one_pod_a_node: Whether each rank needs a node of its own. Otherwise that is only preferred.
    :param shares_nodes: Whether other people's pods run on the same nodes.
    :param quiet_heartbeat_seconds: The time between a rank's heartbeats while it has no events, if longer than usual.
    :param most_cpus: The upper bound of the script's CPU request.
    :param most_megabytes: The upper bound of the script's memory request.
    :param node_selector: The labels of the nodes that the pods may run on.
    :param provisioning_class: The class of a ProvisioningRequest, if the nodes come only for one.
    :param tolerated_taints: The keys of the taints that the pods tolerate, besides those of their accelerators.
    :param pod_labels: More labels for the ranks and the placeholders.
    :param account_annotations: Annotations for the pods' ServiceAccount.
    :param has_identity: Whether the pods reach the job's bucket with a cloud identity, and so need no keys.
    :param identity_stores: The schemes of the other buckets that they can reach in that way.
    :param mounted: The volumes of the `file_mounts` that are mounted and not copied, by their path.
    :param pod_annotations: More annotations for the ranks and the placeholders.
    :param rank_annotations: More annotations for the ranks alone.
    :param cluster_objects: Objects that are created before any pod.
    """

    namespace: str
    train_image: str
    tenant: str | None = None
    step_id: str | None = None
    image_mirror: str | None = None
    train_env: Mapping[str, str] = field(default_factory=dict)
    this_machine: ThisMachine | None = None
    start_timeout_seconds: int = 600
    one_pod_a_node: bool = True
    shares_nodes: bool = False
    quiet_heartbeat_seconds: int = 0
    most_cpus: float = math.inf
    most_megabytes: float = math.inf
    node_selector: Mapping[str, str] = field(default_factory=dict)
    provisioning_class: str | None = None
    tolerated_taints: Sequence[str] = ()
    pod_labels: Mapping[str, str] = field(default_factory=dict)
    account_annotations: Mapping[str, str] = field(default_factory=dict)
    has_identity: bool = False
    identity_stores: Collection[str] = ()
    mounted: Mapping[str, KubernetesObject] = field(default_factory=dict)
    pod_annotations: Mapping[str, str] = field(default_factory=dict)
    rank_annotations: Mapping[str, str] = field(default_factory=dict)
    cluster_objects: Sequence[KubernetesObject] = ()

    def own_name(self, name: str) -> str:
        """Returns the name of an object of which a run has only one."""
        return f"{name}-{names.digest(self.tenant, length=8)}" if self.tenant else name

    @property
    def placeholders(self) -> str:
        """The name of the placeholders' Job, and the value of their gang label."""
        return f"{PLACEHOLDERS}-{self.step_id}" if self.step_id else self.own_name(PLACEHOLDERS)

    @property
    def step_labels(self) -> dict[str, str]:
        """The label of a named step's ranks, placeholders and requests for nodes."""
        return {STEP_LABEL: self.step_id} if self.step_id else {}

    @property
    def tenant_labels(self) -> dict[str, str]:
        """The labels that every object in a shared namespace must have."""
        return {**self.pod_labels, TENANT_LABEL: self.tenant} if self.tenant else {}

    @property
    def storage_access(self) -> StorageAccess:
        return StorageAccess(
            self.has_identity, self.identity_stores, self.this_machine.loopback if self.this_machine else None
        )

    def agent_command(self, module: str, *arguments: str) -> list[str]:
        """Returns the command with which a container of a new pod runs a module of `mayfly.agent`."""
        return self.python_command("-m", f"mayfly.agent.{module}", *arguments)

    def exec_command(self, name: str, *arguments: str) -> list[str]:
        """Returns the command that runs `pack`, `receive` or `tail` in a live pod of any release."""
        return self.python_command("-m", f"{EXEC_PACKAGE}.{name}", *arguments)

    def python_command(self, *arguments: str) -> list[str]:
        python = self.this_machine.sidecar_python if self.this_machine else "python3"
        return [python, "-X", "utf8", "-S", "-B", *arguments]
