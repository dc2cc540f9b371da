"""Node pools on a cloud: the placement keys that describe them, and the choice of each pool's machine."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, Field

from mayfly import catalog
from mayfly.catalog import Machine
from mayfly.gang.images import Mirror
from mayfly.job import Accelerators, Job
from mayfly.job.accelerators import PoolAccelerators
from mayfly.job.fields import ConnectionId, Strict
from mayfly.job.model import PlacementOptions
from mayfly.job.units import Size, megabytes
from mayfly.targets.base import PlacementError
from mayfly.targets.common.own_program import CheckScript, ProgramFile

TRAIN_POOL, SYSTEM_POOL = "train", "system"
OLDEST_KUBERNETES = (1, 29)  # native sidecars, and a Job's limit of retries per index

_RESERVED_MEMORY = ((0, 4, 0.25), (4, 8, 0.2), (8, 16, 0.1), (16, 128, 0.06), (128, math.inf, 0.02))  # by range of GB
_ALIASES = {"TPU": "TPU-V6E", "A100-40GB": "A100", "H100-80GB": "H100"}


def _check_pool_name(name: str) -> str:
    if not re.fullmatch(r"[a-z][a-z0-9]{0,11}", name) or name in {TRAIN_POOL, SYSTEM_POOL}:
        raise ValueError(f"use up to 12 lower-case letters and digits, other than {TRAIN_POOL} and {SYSTEM_POOL}.")
    return name


def _check_version(version: str) -> str:
    match = re.fullmatch(r"v?((\d+)\.(\d+)(\.\d+(-gke\.\d+)?)?)", version)
    if not match or (int(match[2]), int(match[3])) < OLDEST_KUBERNETES:
        raise ValueError(f"write a version from {'.'.join(map(str, OLDEST_KUBERNETES))} on, as in 1.34.")
    return match[1]


class PoolOptions(Strict):
    """The keys of one entry in a placement's `pools`, which are extra pools for the user's own pods."""

    name: Annotated[str, AfterValidator(_check_pool_name)]
    instance_type: str | None = None
    accelerators: PoolAccelerators | None = None
    use_spot: bool = False
    min_nodes: int = Field(default=0, ge=0, le=1000)
    max_nodes: int | None = Field(default=None, ge=1, le=1000)
    disk_size: Size | None = None


class CloudOptions(PlacementOptions):
    """The placement keys of every target that rents machines. docs/guides/clouds.md describes them."""

    conn_id: ConnectionId | None = None
    image_mirror: Mirror | None = None
    instance_type: str | None = None
    use_spot: bool = False
    min_nodes: int = Field(default=0, ge=0, le=1000)
    max_nodes: int | None = Field(default=None, ge=1, le=1000)
    program: ProgramFile | None = None
    check: CheckScript | None = None


class ManagedKubernetesOptions(CloudOptions):
    """The placement keys of every target that creates a managed Kubernetes cluster."""

    system_instance_type: str | None = None
    kubernetes_version: Annotated[str, AfterValidator(_check_version)] | None = None
    pools: list[PoolOptions] = []


@dataclass(frozen=True)
class Pool:
    """
    A node pool whose machine has been chosen.

    :param name: The pool's name in the cloud.
    :param machine: The catalog's row for its nodes.
    :param spot: Whether its nodes are spot machines.
    :param min_nodes: The autoscaler's minimum.
    :param max_nodes: The autoscaler's maximum.
    :param paid_nodes: The number of nodes while the job trains.
    :param disk_gb: The size of a node's disk.
    :param trains: Whether it is a training pool.
    """

    name: str
    machine: Machine
    spot: bool
    min_nodes: int
    max_nodes: int
    paid_nodes: int
    disk_gb: int
    trains: bool = False

    @property
    def has_tpus(self) -> bool:
        return self.machine.accelerator.startswith("TPU")

    @property
    def gpus(self) -> int:
        return 0 if self.has_tpus else self.machine.count

    @property
    def node_price(self) -> float | None:
        """A node's price in USD per hour. The on-demand price, an upper bound, stands in for a missing spot price."""
        spot = self.machine.spot_usd_per_hour if self.spot else None
        return self.machine.usd_per_hour if spot is None else spot

    def __str__(self) -> str:
        return self.describe("on demand")

    def describe(self, billing: str) -> str:
        """Returns a line for `plan`. `billing` is how the nodes are paid for, unless they are spot nodes."""
        size = self.min_nodes if self.min_nodes == self.max_nodes else f"{self.min_nodes} to {self.max_nodes}"
        kind = "spot" if self.spot else billing
        machine = f"{self.machine.instance_type} ({self.machine.accelerators})"
        return f"pool {self.name}: {size} x {machine}, {kind}, {self.disk_gb} GB disk"


@dataclass(frozen=True)
class MachineCatalog:
    """
    The machines that a cloud sells, and the rules for choosing one for a pool.

    :param target: The target's name, which is also that of its CSV file in `mayfly/catalog/`.
    :param system_machine: The default instance type of the system pool.
    :param machine_pattern: A regex for valid instance types, used for those that the catalog does not list.
    :param disk_gb: The disk sizes that the cloud allows.
    :param attaches_gpus_to: A regex for the instance types that come without GPUs and take some on request.
    :param catalog_of: Another target that has the same machines, and whose CSV file is used.
    :param least_disk_gb: The smallest disk that a pool gets, whatever was asked for.
    :param picks_for_cpus: A regex for the instance types without accelerators that may be chosen automatically.
    :param runs_kubernetes: Whether the nodes run Kubernetes, which reserves a part of each machine.
    """

    target: str
    system_machine: str
    machine_pattern: str
    disk_gb: range
    attaches_gpus_to: str = "(?!)"
    catalog_of: str = ""
    least_disk_gb: int = 0
    picks_for_cpus: str = ".*"
    runs_kubernetes: bool = True

    @property
    def user_file(self) -> Path:
        return catalog.user_file(self.catalog_of or self.target)

    def training_pool(self, job: Job, options: CloudOptions, frozen: Machine | None) -> Pool:
        """Returns the job's training pool. A `frozen` machine is used as it is. Raises PlacementError."""
        size = job.num_nodes
        if options.max_nodes is not None and options.max_nodes < size:
            raise PlacementError(f"the job needs {size} nodes, and the pool may have {options.max_nodes}.", "max_nodes")
        machine = frozen or self._large_enough(job, options.instance_type)
        return self._pool(TRAIN_POOL, options, job.accelerators, size, job.disk_size, (), machine)

    def _large_enough(self, job: Job, instance_type: str | None) -> Machine:
        """Returns the default machine for the accelerators, or else the smallest with enough `cpus` and `memory`."""
        usual = self._machine(instance_type, job.accelerators, ())
        if not (lacking := self._lacking(usual, job)):
            return usual
        alike = [each for each in self._to_pick_from() if each.accelerators == usual.accelerators and each.vcpus]
        fitting = (each for each in alike if not self._lacking(each, job) and (each.memory_gb or not job.memory))
        smallest = min(fitting, key=lambda each: (each.vcpus, each.memory_gb or 0), default=None)
        if smallest and not instance_type:
            return smallest
        # Users ask for a machine's advertised size. The script then requests a little less: see `most_for_a_script`.
        as_sold = (each for each in ([usual] if instance_type else alike) if not self._lacking(each, job, as_sold=True))
        if barely := next((each for each in as_sold if each.memory_gb or not job.memory), None):
            return barely
        shown = usual if instance_type else max(alike or [usual], key=lambda each: _as_sold(each)[lacking] or 0)
        key = self._lacking(shown, job, as_sold=True) or lacking
        unit, asked = (" cores", f"{job.cpus or 0:g}") if key == "cpus" else ("GB", job.memory)
        kind = f"with {usual.accelerators}" if usual.accelerator else "without accelerators"
        which = "" if instance_type else f", the largest {kind},"
        advice = f"name {smallest.instance_type}" if smallest else "name a larger machine"
        raise PlacementError(
            f"{shown.instance_type}{which} has {_as_sold(shown)[key]:g}{unit} on {self.target}, "
            f"not {asked}. Ask for less, or {advice} as the placement's `instance_type`.",
            key,
        )

    def _to_pick_from(self) -> list[Machine]:
        known = catalog.machines(self.catalog_of or self.target)
        return [each for each in known if each.accelerator or re.fullmatch(self.picks_for_cpus, each.instance_type)]

    def _lacking(self, machine: Machine, job: Job, *, as_sold: bool = False) -> str | None:
        """Returns `cpus` or `memory` if the catalog shows that the machine has too little of it for the job."""
        asked = {"cpus": job.cpus or 0, "memory": megabytes(job.memory) / 1024 if job.memory else 0}
        amounts = _as_sold(machine) if as_sold else self.most_for_a_script(machine)
        return next((key for key, has in amounts.items() if has is not None and has < asked[key]), None)

    def most_for_a_script(self, machine: Machine) -> dict[str, float | None]:
        """Returns the most `cpus` and `memory` (in GB) that a script can request on a machine, or None if unknown."""
        cpus, memory = machine.vcpus, machine.memory_gb
        if not self.runs_kubernetes:
            return _as_sold(machine)
        # The kubelet's share is GKE's, which is larger than AKS's. The rest is for the daemons and our sidecar.
        reserved = sum(max(0, min(memory or 0, end) - start) * share for start, end, share in _RESERVED_MEMORY)
        return {
            "cpus": cpus and math.floor(2 * (cpus * 0.9975 - 0.96)) / 2,
            "memory": memory and math.floor(memory - reserved - 1),
        }

    def pools(
        self, job: Job, options: ManagedKubernetesOptions, frozen: Sequence[Machine], system_nodes: int = 1
    ) -> list[Pool]:
        """
        Returns the system pool, the training pool, and then the placement's own pools.

        :param frozen: The machines that were chosen earlier, in the same order. If it is empty, they are chosen now.
        """
        chosen = iter(frozen)
        system = next(chosen, None) or self._system_machine(options.system_instance_type or self.system_machine)
        pools = [
            Pool(SYSTEM_POOL, system, False, system_nodes, system_nodes, system_nodes, 64),
            self.training_pool(job, options, next(chosen, None)),
        ]
        for index, own in enumerate(options.pools):
            if any(pool.name == own.name for pool in pools):
                raise PlacementError(f"there is a pool `{own.name}` already. Rename one.", "pools", index, "name")
            accelerators = own.accelerators if isinstance(own.accelerators, Accelerators) else None
            disk_size, at = own.disk_size or job.disk_size, ("pools", index)
            pools.append(self._pool(own.name, own, accelerators, 0, disk_size, at, next(chosen, None)))
        return pools

    def _system_machine(self, instance_type: str) -> Machine:
        try:
            return self._machine(instance_type, None, ())
        except PlacementError as objection:
            raise PlacementError(str(objection), "system_instance_type") from None

    def _pool(
        self,
        name: str,
        options: CloudOptions | PoolOptions,
        accelerators: Accelerators | None,
        needed: int,
        disk_size: str,
        at: tuple[str | int, ...],
        frozen: Machine | None,
    ) -> Pool:
        least = max(needed, options.min_nodes)
        most = options.max_nodes or max(least, 1)
        if options.min_nodes > most:
            raise PlacementError(f"it is above `max_nodes`, which is {most}. Lower it.", *at, "min_nodes")
        disk_gb = math.ceil(megabytes(disk_size) / 1024)
        if disk_gb not in self.disk_gb:
            limits = f"{self.disk_gb[0]}GB to {self.disk_gb[-1]}GB"
            key = (*at, "disk_size") if getattr(options, "disk_size", None) else ("disk_size",)
            raise PlacementError(f"a node on {self.target} has a disk of {limits}, not {disk_size}.", *key)
        machine = frozen or self._machine(options.instance_type, accelerators, at)
        disk_gb = max(disk_gb, self.least_disk_gb)
        return Pool(name, machine, options.use_spot, options.min_nodes, most, least, disk_gb, name == TRAIN_POOL)

    def _machine(self, instance_type: str | None, wanted: Accelerators | None, at: tuple[str | int, ...]) -> Machine:
        known = catalog.machines(self.catalog_of or self.target)
        name, count = (canonical(wanted).name, wanted.count) if wanted else ("", 0)
        of_that_kind = [each for each in known if each.accelerator == name]
        if instance_type is None:
            if machine := next((x for x in self._to_pick_from() if (x.accelerator, x.count) == (name, count)), None):
                return machine
            raise PlacementError(self._no_such_accelerators(name, count, known), *at, "accelerators")
        same = [each for each in known if each.instance_type.lower() == instance_type.lower()]
        if not same and not re.fullmatch(self.machine_pattern, instance_type, re.IGNORECASE | re.ASCII):
            example = (of_that_kind or known)[0].instance_type
            raise PlacementError(
                f"{instance_type!r} is not a machine type on {self.target}. An example is {example}.",
                *at,
                "instance_type",
            )
        if machine := next((each for each in same if (each.accelerator, each.count) == (name, count)), None):
            return machine
        if same and not re.match(self.attaches_gpus_to, instance_type):
            if not wanted or (same[0].accelerator == name and same[0].count > count):
                return same[0]
            problem = f"{same[0].instance_type} has {same[0].accelerators}, not {name}:{count}."
            raise PlacementError(
                f"{problem} Give the placement `accelerators` that fit, or drop this key.", *at, "instance_type"
            )
        device = of_that_kind[0].device if wanted and of_that_kind else ""
        return Machine(instance_type=instance_type, accelerator=name, count=count, device=device)

    def _no_such_accelerators(self, name: str, count: int, known: list[Machine]) -> str:
        """Returns the message for accelerators that no machine has."""
        offered = list(dict.fromkeys(each.accelerators for each in known if each.accelerator))
        if similar := [each for each in offered if each.startswith((f"{name}:", f"{name}-"))]:
            return f"{self.target} has no machine with {name}:{count}. It has {', '.join(similar)}."
        names = list(dict.fromkeys(each.partition(":")[0] for each in offered))
        return (
            f"{self.target} has no {name}. It has {', '.join(names)}. A placement may name `accelerators` of its "
            f"own, and {self.user_file} may add machines."
        )


def _as_sold(machine: Machine) -> dict[str, float | None]:
    return {"cpus": machine.vcpus, "memory": machine.memory_gb}


def canonical(accelerators: Accelerators) -> Accelerators:
    """Returns the accelerators under the catalog's name for them, such as A100 for A100-40GB."""
    return Accelerators(name=_ALIASES.get(accelerators.name, accelerators.name), count=accelerators.count)
