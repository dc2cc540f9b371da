"""What the rest of Mayfly asks of a target."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

from pydantic import BaseModel

from mayfly.gang.support import PodSupport
from mayfly.job import Job, Placement
from mayfly.lease import Cluster, Lease
from mayfly.toolchain import Tool


class Target(ABC):
    """The Pulumi program of a target is `program` in include/pulumi_programs/<target>.py."""

    options: ClassVar[type[BaseModel]]
    """The keys that a placement may have besides `target`."""

    @abstractmethod
    def objections(self, job: Job) -> dict[str, str]:
        """Why the job cannot run here, by the job's key at fault. Offline and fast: DAG parsing calls it."""

    @abstractmethod
    def resources(self, job: Job, placement: Placement) -> list[str]:
        """What a run creates, for people."""

    @abstractmethod
    def notes(self, job: Job, placement: Placement) -> list[str]:
        """Where a run here differs from what the job file asks for."""

    @abstractmethod
    def price_per_hour(self, job: Job, placement: Placement) -> float:
        """In USD."""

    @abstractmethod
    def check_machine(self) -> None:
        """Raises MachineError, within seconds, if this machine cannot drive the target."""

    @abstractmethod
    def tools(self, placement: Placement) -> Sequence[Tool]:
        """The programs that it needs besides Pulumi and rclone."""

    @abstractmethod
    def program_inputs(self, lease: Lease, cluster: Cluster) -> dict[str, Any]:
        """The keyword arguments of its Pulumi program."""

    @abstractmethod
    def exists(self, cluster: Cluster) -> bool:
        """The target's own word, never Pulumi's. Raises when it cannot tell."""

    @abstractmethod
    def remove_by_name(self, cluster: Cluster) -> None:
        """Deletes what Pulumi's state forgot. Removing something already gone succeeds."""

    @abstractmethod
    def kubeconfig(self, cluster: Cluster) -> dict[str, Any]:
        """Built afresh by whoever needs it, and never stored in Airflow. Raises if the cluster has ended."""

    @abstractmethod
    def pod_support(self, lease: Lease, cluster: Cluster) -> PodSupport:
        """What the gang's pods need in order to run on this cluster."""
