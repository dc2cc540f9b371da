"""The interface that a target implements. docs/internals/adding-a-target.md shows how to write one."""

import importlib.util
import runpy
import socket
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from pydantic import BaseModel

from mayfly import settings
from mayfly.catalog import Machine
from mayfly.cluster import Cluster
from mayfly.errors import BadInputError
from mayfly.gang.base import Gang
from mayfly.gang.error_patterns import ErrorPattern
from mayfly.gang.spec import GangSpec
from mayfly.job import Job, Placement
from mayfly.job.model import PlacementOptions
from mayfly.job.units import megabytes
from mayfly.mount_source import MountSource
from mayfly.toolchain import Tool

CheckResult = tuple[bool | None, str]  # whether a check passed (None: not checked), and the message


class PlacementError(Exception):
    """
    Raised when a job cannot run at a placement.

    :param problem: What is wrong, and how to fix it.
    :param key: The path of the offending key. It is looked for in the placement first, and then in the job.
    """

    def __init__(self, problem: str, *key: str | int) -> None:
        super().__init__(problem)
        self.key = key


@dataclass(frozen=True)
class BootstrapStack:
    """
    A long-lived Pulumi stack with which `mayfly bootstrap` prepares a cloud account.

    :param name: The stack's name.
    :param program: The name of its program in include/pulumi_programs/, without `.py`.
    :param env: The environment variables with the Pulumi provider's credentials.
    :param inputs: The keyword arguments of the program.
    :param next_steps: Takes the stack's outputs, and returns what the user should do next.
    :param first_cluster: A regex for an error that occurs only in an account that has never had a cluster, and a
        placement. After that error, bootstrap creates and destroys a cluster there, and tries again.
    :param afterwards: Takes the stack's outputs, and changes a resource that the stack must not own.
    :param bill: A note for the user on what the stack costs by itself, and how to remove it.
    :param is_removed_by_hand: Whether users delete its resources without Pulumi, so that its state may be stale.
    :param disowned_types: Resource types that an earlier release's program had, and that must not be deleted.
    """

    name: str
    program: str
    env: dict[str, str]
    inputs: dict[str, Any]
    next_steps: Callable[[dict[str, Any]], str] = lambda _: ""
    first_cluster: tuple[str, Placement] | None = None
    afterwards: Callable[[dict[str, Any]], None] | None = None
    bill: str = ""
    is_removed_by_hand: bool = False
    disowned_types: Sequence[str] = ()


@dataclass(frozen=True)
class Overhead:
    """
    The time that a run needs besides training, which its limits on duration and cost must allow for.

    :param start: The time to create the cluster and start the ranks.
    :param save: The default `stop_grace`, plus the time for the last upload.
    :param destroy: The time to delete the cluster.
    """

    start: timedelta
    save: timedelta
    destroy: timedelta

    @property
    def total(self) -> timedelta:
        return self.start + self.save + self.destroy


@dataclass(frozen=True)
class ListedCluster:
    """
    A cluster that `Target.inventory` found.

    :param cluster: A record with just enough in it to reach the cluster and to delete it.
    :param labels: The labels that the cluster carries in the cloud.
    """

    cluster: Cluster
    labels: Mapping[str, str]


@dataclass(frozen=True, kw_only=True)
class Traits:
    """
    The facts about a target that depend on no job.

    :param overhead: The time that a run needs besides training.
    :param account_keys: The keys of `Cluster.provider_data` that `Target.inventory` needs.
    :param extra_modules: The modules that the package's extra, which is named after the target, installs.
    :param pulls_images: Whether the nodes pull images with the job's `registry_auth`.
    :param has_a_console: Whether each gang has a web page. See `Gang.page`.
    :param usual_conn_id: The Airflow connection to use if a placement names none.
    :param credential_variables: The environment variables that select the credentials if there is no connection.
    :param own_store: The URL scheme of the buckets that the placement's connection reaches too, such as `gs`.
    :param knows_its_cloud: Whether the nodes are certain to be outside every cloud but that of `own_store`.
    :param error_patterns: The patterns that classify the error of a failed create.
    :param needs_a_stated_price: Whether a budget refuses a placement without `usd_per_hour`, which else counts as free.
    """

    overhead: Overhead
    account_keys: Sequence[str]
    extra_modules: Sequence[str] = ()
    pulls_images: bool = True
    has_a_console: bool = False
    usual_conn_id: str | None = None
    credential_variables: Sequence[str] = ()
    own_store: str | None = None
    knows_its_cloud: bool = True
    error_patterns: Sequence[ErrorPattern] = ()
    needs_a_stated_price: bool = False


@dataclass(frozen=True)
class PlacementPlan(ABC):
    """
    Validates, describes and prices a job at one placement.

    DAG parsing uses it, so it must not call a cloud or need the target's extra.

    :param job: The job as it runs at this placement. See `Job.at`.
    :param placement: The placement, which names this target.
    """

    job: Job
    placement: Placement

    @abstractmethod
    def admit(self) -> Placement:
        """Validates the placement, and returns it with choices such as the machine filled in. Raises PlacementError."""

    @abstractmethod
    def resources(self) -> list[str]:
        """Returns the lines in which `mayfly plan` lists the resources that a run creates."""

    @abstractmethod
    def notes(self) -> list[str]:
        """Returns notes on how a run here differs from what the job file asks for, or what its author may expect."""

    def price_per_hour(self) -> float | None:
        """Returns the cluster's price in USD per hour. With None, which means unknown, `max_cost` is refused."""
        return None

    def price_per_node_hour(self) -> float | None:
        """Returns the part of that price that each training node makes, if the nodes go while no step needs them."""
        return 0.0

    def machines(self) -> list[Machine]:
        """Returns the catalog's rows that a run depends on, for `Cluster.machines`."""
        return []

    def own_images(self) -> list[str]:
        """Returns the images that the nodes pull although the job file does not name them."""
        return []

    def can_share_a_cluster(self, other: Placement) -> bool:
        """Returns whether a cluster here can have an empty pool for another placement. See `Cluster.choices`."""
        return False

    def has_identity(self) -> bool:
        """Returns whether the ranks reach the job's bucket through a cloud identity, and so need no keys."""
        return False

    def identity_stores(self) -> Collection[str]:
        """Returns the URL schemes of the `file_mounts` that the ranks can read without keys."""
        return ()

    def why_not_mounted(self, source: MountSource) -> str | None:
        """Returns why a source must be copied, or None if it can be mounted."""
        return f"`{self.placement.target}` mounts nothing"

    def mounted(self, inputs: Mapping[str, MountSource]) -> dict[str, MountSource]:
        """Returns the `file_mounts` that are mounted here, and not copied."""
        wanted = {path: each for path, each in inputs.items() if self.job.file_mounts[path].mode == "mount"}
        return {path: each for path, each in wanted.items() if not each.missing and not self.why_not_mounted(each)}

    def room_for_copies(self) -> tuple[int, str]:
        """Returns how many bytes the copied `file_mounts` may take on a node, and that limit in words."""
        return megabytes(self.job.disk_size) * 2**20, f"a `disk_size` of {self.job.disk_size}"

    def resolve_account(self) -> dict[str, str]:
        """
        Returns the initial `Cluster.provider_data`, which pins the cloud account. Raises BadInputError.

        The account must be pinned because a "not found" from another account would not prove that the cluster is gone.
        This method may read connections. It must not call a cloud, since an outage at one placement must not cause the
        run to be refused.
        """
        return {}


@dataclass(frozen=True)
class ClusterSpec:
    """
    The facts about a run that its Pulumi program needs.

    :param job: The job as it runs at the cluster's placement. For named steps it is one job that covers them all.
    :param labels: The labels to put on everything that the program creates. The reaper finds a cluster by them.
    :param inputs: The sources of the job's `file_mounts`, by their path in the container.
    :param created: When the run was created.
    :param deadline: When the cluster must be gone.
    """

    job: Job
    labels: dict[str, str]
    inputs: Mapping[str, MountSource]
    created: datetime
    deadline: datetime


@dataclass(frozen=True)
class Program(ABC):
    """
    The Pulumi program of one cluster, and the lookups before and after it runs.

    :param cluster: The record of the cluster to create.
    :cvar deletes: Whether `pulumi destroy` deletes the cluster. If not, `Target.delete` does, and the stack is only
        discarded.
    :cvar transient_failure: A regex for the errors of `pulumi up` that a retry can fix.
    """

    cluster: Cluster

    deletes: ClassVar[bool] = True
    transient_failure: ClassVar[str | None] = None

    @property
    def path(self) -> Path:
        """The Python file whose function `program` declares the resources."""
        return bundled_program(self.cluster.placement.target)

    def objection(self, job: Job) -> str | None:
        """Asks the cloud whether the placement is usable, and returns why not, or None. Raises UnreachableError."""
        return None

    def prepare(self, job: Job) -> dict[str, str]:
        """Looks up and returns additions to `Cluster.provider_data`, just before the create."""
        return {}

    def room_for_copies(self) -> int | None:
        """Returns how many bytes the copied `file_mounts` may take on a node, if only `prepare` could find that out."""
        return None

    def environment(self) -> dict[str, str]:
        """Returns the environment variables with the Pulumi provider's credentials."""
        return {}

    @abstractmethod
    def inputs(self, spec: ClusterSpec) -> dict[str, Any]:
        """Returns the keyword arguments of the function `program`."""

    def load(self, spec: ClusterSpec) -> Callable[[], None]:
        """Returns the program, bound to its inputs."""
        return load_program(self.path, self.inputs(spec))

    def describe(self) -> dict[str, str]:
        """Looks up and returns additions to `Cluster.provider_data` after the create. Never include a credential."""
        return {}


class Admin:
    """
    A target's part in `mayfly setup`, `doctor` and `bootstrap`. The base class checks and creates nothing.

    :cvar bootstrap_options: The model of the flags of `mayfly bootstrap`, or None if the target has no bootstrap.
    :cvar permissions: A text for the user that lists the minimum permissions of Airflow's identity.
    """

    bootstrap_options: ClassVar[type[BaseModel] | None] = None
    permissions: ClassVar[str] = ""

    def check_machine(self) -> None:
        """Raises MachineError, within seconds, if this machine cannot drive the target."""

    def tools(self, placement: Placement) -> Sequence[Tool]:
        """Returns the programs that the target needs besides Pulumi and rclone."""
        return ()

    def has_visible_credentials(self, placement: Placement) -> bool:
        """Returns whether any credentials are set up on this machine. It does not ask a metadata server."""
        return True

    def examine(self, job: Job, cluster: Cluster) -> Iterator[CheckResult]:
        """Checks credentials, permissions and quota for `mayfly doctor`. It creates nothing."""
        yield from ()

    def bootstrap(self, options: Any) -> list[BootstrapStack]:
        """
        Returns the stacks that prepare an account, given an instance of `bootstrap_options`.

        A NAT gets a stack of its own, so that a later bootstrap leaves it alone.
        """
        raise NotImplementedError


class Target(ABC):
    """
    A place where clusters run, such as GKE. It plans placements, and creates, finds and deletes clusters.

    :cvar name: The value of `target` in a placement, which is also the name of the entry point.
    :cvar options: The model of the keys that a placement may have besides `target`.
    :cvar traits: The facts about the target that depend on no job.
    :cvar admin: The target's part in `mayfly setup`, `doctor` and `bootstrap`.
    """

    name: ClassVar[str]
    options: ClassVar[type[PlacementOptions]]
    traits: ClassVar[Traits]
    admin: ClassVar[Admin] = Admin()

    @abstractmethod
    def plan(self, job: Job, placement: Placement) -> PlacementPlan:
        """Returns the offline plan of the job at this placement."""

    @abstractmethod
    def program(self, cluster: Cluster) -> Program:
        """Returns the Pulumi program that creates the cluster."""

    @abstractmethod
    def exists(self, cluster: Cluster) -> bool:
        """Asks the cloud, never Pulumi, whether any part of the cluster is left. Raises UnreachableError."""

    @abstractmethod
    def delete(self, cluster: Cluster) -> None:
        """Deletes the cluster by name, without Pulumi's state, and waits until it is gone. It may be gone already."""

    @abstractmethod
    def inventory(self, provider_data: Mapping[str, str], installation: str) -> list[ListedCluster]:
        """
        Lists the clusters in one account. Raises UnreachableError if the list may be incomplete.

        :param provider_data: The account, as the values of `Traits.account_keys`.
        :param installation: The value of this installation's label. Every cluster with it must be listed. Others may
            be.
        """

    @abstractmethod
    def has_live_ranks(self, cluster: Cluster) -> bool:
        """Returns whether ranks still run on a cluster whose lease is lost. Raises UnreachableError."""

    @abstractmethod
    def gang(self, spec: GangSpec) -> Gang[Any]:
        """Returns the gang of one attempt on the spec's cluster."""


def bundled_program(name: str) -> Path:
    """Returns the path of one of the Pulumi programs that ship with Mayfly."""
    return settings.bundled() / "include" / "pulumi_programs" / f"{name}.py"


def load_program(path: Path, inputs: Mapping[str, Any]) -> Callable[[], None]:
    """Returns the function `program` of a Python file, bound to its inputs."""
    return partial(runpy.run_path(str(path))["program"], **inputs)


def this_host() -> dict[str, str]:
    """Returns the provider data of a cluster that only this machine, with this MAYFLY_HOME, can see."""
    return {"home": settings.home_id(), "where": f"{socket.gethostname()}:{settings.home()}"}


def owner_host(provider_data: Mapping[str, str]) -> str | None:
    """Returns the only machine that can see a cluster or an account, or None if this machine can see it."""
    is_remote = "home" in provider_data and provider_data["home"] != settings.home_id()
    return provider_data["where"] if is_remote else None


def check_extra(name: str, traits: Traits) -> None:
    """Raises BadInputError if the packages that a target needs are not installed."""
    for module in traits.extra_modules:
        parts = module.split(".")  # one by one, since `find_spec` raises for a missing parent
        if not all(importlib.util.find_spec(".".join(parts[: end + 1])) for end in range(len(parts))):
            raise BadInputError(
                f"The target `{name}` needs an extra: {module} is missing. Install Mayfly again, as in: "
                f"pip install '/path/to/mayfly[{name}]', or 'airflow-provider-mayfly[{name}] @ git+URL'"
            )
