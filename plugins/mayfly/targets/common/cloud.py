"""Base classes for the targets that rent machines from a cloud. They handle prices, notes and the connection."""

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, Self

from mayfly.catalog import Machine
from mayfly.cluster import Cluster
from mayfly.job import Placement
from mayfly.job.bucket import FORMS
from mayfly.job.units import megabytes
from mayfly.mount_source import MountSource
from mayfly.targets.base import Admin, CheckResult, PlacementError, PlacementPlan, Traits
from mayfly.targets.common.helpers import connection_id, image_notes
from mayfly.targets.common.pools import SYSTEM_POOL, TRAIN_POOL, MachineCatalog, Pool, canonical


class CloudPlan(PlacementPlan):
    """
    The plan of a placement whose machines are rented, and priced from a catalog.

    :cvar traits: The target's traits.
    :cvar catalog: The machines that the cloud sells.
    :cvar price_region: The region to which the catalog's prices apply.
    """

    traits: ClassVar[Traits]
    catalog: ClassVar[MachineCatalog]
    price_region: ClassVar[str]

    @abstractmethod
    def pools(self, frozen: Sequence[Machine] = ()) -> list[Pool]:
        """
        Returns the node pools, one of which is the training pool. Raises PlacementError.

        :param frozen: The machines in `Cluster.machines`, to use in place of the catalog's current rows.
        """

    def cluster_fee(self) -> float:
        """Returns the fee for the cluster itself, in USD per hour."""
        return 0.0

    def training_pool(self, frozen: Sequence[Machine] = ()) -> Pool:
        return next(pool for pool in self.pools(frozen) if pool.name == TRAIN_POOL)

    def admit(self) -> Placement:
        machine = self.training_pool().machine
        if not self.job.bucket:
            raise PlacementError(
                f"pods on {self.placement.target} cannot reach a folder of this machine. Name a bucket: {FORMS}.",
                "storage",
            )
        if self.placement.options.get("check") and not self.placement.options.get("program"):
            raise PlacementError("it confirms the destroy of your own `program`, and there is none. Drop it.", "check")
        if machine.accelerator and self.placement.options.get("accelerators") == "none":
            problem = f"{machine.instance_type} has {machine.accelerators}, and `accelerators` says none. Keep one."
            raise PlacementError(problem, "instance_type")
        chosen: dict[str, Any] = {"instance_type": machine.instance_type}
        if machine.accelerator:
            wanted = canonical(self.job.accelerators) if self.job.accelerators else None
            # A pod takes all the chips of a TPU host.
            count = wanted.count if wanted and not wanted.are_tpus else machine.count
            chosen["accelerators"] = {"name": machine.accelerator, "count": count}
        return Placement(target=self.placement.target, **self.placement.options | chosen)

    def price_per_hour(self) -> float | None:
        total = self.cluster_fee()
        for pool in self.pools():
            if pool.paid_nodes and pool.node_price is None:
                return None
            total += pool.paid_nodes * (pool.node_price or 0)
        return round(total, 4)

    def price_per_node_hour(self) -> float | None:
        return self.training_pool().node_price

    def sized_for(self, cluster: Cluster, steps: Sequence[str], *, one_gang: bool = False) -> Self:
        """Returns the plan of the pool that serves these steps, with all its nodes or those of its largest gang."""
        own = [cluster.steps[name] for name in steps]
        size = {
            "num_nodes": max(each.gang_size if one_gang else each.width for each in own),
            "disk_size": max((each.disk_size for each in own), key=megabytes),
        }
        return replace(self, job=self.job.model_copy(update=size), placement=own[0].placement)

    def pools_of_the_steps(self, cluster: Cluster) -> list[Pool]:
        """Returns the training pools of a cluster for named steps. It is empty for a job without steps."""
        return [
            self.sized_for(cluster, steps).training_pool(cluster.steps[steps[0]].machines)
            for steps in cluster.training_pools
        ]

    def machines(self) -> list[Machine]:
        return [pool.machine for pool in self.pools()]

    def has_identity(self) -> bool:
        return self.job.bucket is not None and self.job.bucket.scheme == self.traits.own_store

    def identity_stores(self) -> Collection[str]:
        return [str(self.traits.own_store)]

    def why_not_mounted(self, source: MountSource) -> str | None:
        if not source.bucket or source.bucket.scheme != self.traits.own_store:
            return f"`{self.placement.target}` mounts only {self.traits.own_store}://"
        if source.is_file:
            return "no single file can be mounted"
        if not re.fullmatch(r"[\w./-]*", source.bucket.path, re.ASCII):  # it goes into the mount options unquoted
            return "a mount takes only letters, digits, '.', '-' and '_' in its source"
        return None

    def notes(self) -> list[str]:
        pools, training = self.pools(), self.training_pool()
        notes = image_notes(self.job, self.placement)
        notes += [self._price_note(pool) for pool in pools if pool.name != SYSTEM_POOL and pool.paid_nodes]
        notes += [self._price_note(pool) for pool in pools if pool.name == SYSTEM_POOL and pool.node_price is None]
        machine = training.machine
        if not machine.accelerator and not machine.price_source:
            notes.append(
                f"Warning: if {machine.instance_type} has GPUs, name them as `accelerators`, or they lie idle."
            )
        if 0 < self.job.gpus_per_node < machine.count:
            notes.append(
                f"Warning: the job uses {self.job.gpus_per_node} of the {machine.count} GPUs that each node bills."
            )
        if program := self.placement.options.get("program"):
            notes.append(
                f"{program} replaces Mayfly's program. The resources and the price shown are those of Mayfly's."
            )
        if training.spot:
            notes.append(
                "A spot node can be taken back at any time. The gang then restarts from its newest checkpoint."
            )
        return notes

    def connection_id(self) -> str:
        return connection_id(self.placement.options.get("conn_id"), self.traits.usual_conn_id)

    def _price_note(self, pool: Pool) -> str:
        machine = pool.machine
        if pool.node_price is None:
            return (
                f"The catalog has no price for {machine.instance_type}. Add the row `{machine.instance_type},"
                f"{machine.accelerator},{machine.count or ''},PRICE` to {self.catalog.user_file}, below "
                "the header `instance_type,accelerator,count,usd_per_hour`."
            )
        ceiling = " That is on demand: no spot price is known." if pool.spot and not machine.spot_usd_per_hour else ""
        where = "" if machine.price_source == str(self.catalog.user_file) else f" in {self.price_region}"
        return (
            f"{machine.instance_type} counts as ${pool.node_price:.2f} an hour{where} "
            f"({machine.price_date}, {machine.price_source}), without disks and traffic.{ceiling}"
        )


class CloudAdmin(Admin, ABC):
    """
    The admin of a target that needs a cloud account.

    :cvar traits: The target's traits.
    """

    traits: ClassVar[Traits]

    @abstractmethod
    def login_file(self) -> Path:
        """Returns the path of the file that the cloud's CLI writes at a login."""

    def has_visible_credentials(self, placement: Placement) -> bool:
        in_environment = any(map(os.environ.get, self.traits.credential_variables))
        conn_id = connection_id(placement.options.get("conn_id"), self.traits.usual_conn_id)
        return bool(conn_id or in_environment or self.login_file().exists())


def check_quotas(needed: Mapping[str, int], free: Mapping[str, float], where: str, page: str) -> Iterator[CheckResult]:
    """
    Compares each needed quota with what is free, for `mayfly doctor`.

    :param where: The quotas' scope in words, such as "in eastus".
    :param page: The page of the cloud's console on which to ask for more.
    """
    for name, amount in needed.items():
        if name in free:
            advice = "" if free[name] >= amount else f". Ask for more under {page}."
            yield not advice, f"quota {name} {where}: the job needs {amount}, and {free[name]:g} are free{advice}"
        else:
            yield None, f"quota {name} {where}: not reported, so not checked"
