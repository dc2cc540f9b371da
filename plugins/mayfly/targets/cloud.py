"""What the targets share that create a managed Kubernetes: pools, prices, notes and the connection."""

import os
import re
from abc import abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any, ClassVar

from mayfly import catalog, connections
from mayfly.catalog import Machine
from mayfly.job import Job, Placement
from mayfly.job.bucket import FORMS
from mayfly.job.units import size_text
from mayfly.lease import Cluster, Input
from mayfly.targets.base import Finding, ObjectionError, Overhead
from mayfly.targets.pools import Pool, canonical
from mayfly.targets.remote import image_notes
from mayfly.targets.with_pods import PodTarget

NAMESPACE = "mayfly"
_USABLE_SHARE_OF_A_DISK = 0.85  # beyond it, the kubelet evicts pods
_GB_FOR_THE_SYSTEM = 10


class CloudTarget(PodTarget):
    overhead = Overhead(start=timedelta(minutes=10), save=timedelta(minutes=3), destroy=timedelta(minutes=10))
    cluster_fee: ClassVar[float] = 0.0
    price_region: ClassVar[str]

    @abstractmethod
    def pools(self, job: Job, placement: Placement, frozen: Sequence[Machine] = ()) -> list[Pool]:
        """The system pool, the training pool, and then the placement's own. Raises ObjectionError."""

    @abstractmethod
    def login_file(self) -> Path:
        """What the cloud's command line leaves after a login."""

    def admit(self, job: Job, placement: Placement) -> Placement:
        machine = self.pools(job, placement)[1].machine
        if not job.bucket:
            raise ObjectionError(
                f"pods on {self.name} cannot reach a folder of this machine. Name a bucket: {FORMS}.", "storage"
            )
        if machine.accelerator and placement.options.get("accelerators") == "none":
            problem = f"{machine.instance_type} has {machine.accelerators}, and `accelerators` says none. Keep one."
            raise ObjectionError(problem, "instance_type")
        chosen: dict[str, Any] = {"instance_type": machine.instance_type}
        if machine.accelerator:
            wanted = canonical(job.accelerators) if job.accelerators else None
            # A pod takes all the chips of a TPU host.
            count = wanted.count if wanted and not wanted.are_tpus else machine.count
            chosen["accelerators"] = {"name": machine.accelerator, "count": count}
        return Placement(target=self.name, **placement.options | chosen)

    def price_per_hour(self, job: Job, placement: Placement) -> float | None:
        total = self.cluster_fee
        for pool in self.pools(job, placement):
            if pool.paid_nodes and pool.node_price is None:
                return None
            total += pool.paid_nodes * (pool.node_price or 0)
        return round(total, 4)

    def machines(self, job: Job, placement: Placement) -> list[Machine]:
        return [pool.machine for pool in self.pools(job, placement)]

    def has_identity(self, job: Job, placement: Placement) -> bool:
        return job.bucket is not None and job.bucket.scheme == self.own_store

    def identity_stores(self, placement: Placement) -> Collection[str]:
        return [str(self.own_store)]

    def why_not_mounted(self, source: Input) -> str | None:
        if not source.bucket or source.bucket.scheme != self.own_store:
            return f"`{self.name}` mounts only {self.own_store}://"
        if source.is_file:
            return "the driver mounts no single file"
        if not re.fullmatch(r"[\w./-]*", source.bucket.path, re.ASCII):  # it stands, unquoted, among mount options
            return "the driver takes only letters, digits, '.', '-' and '_' in a path"
        return None

    def room_for_copies(self, job: Job, placement: Placement) -> tuple[int, str]:
        disk_gb = self.pools(job, placement)[1].disk_gb
        room = int((disk_gb * _USABLE_SHARE_OF_A_DISK - _GB_FOR_THE_SYSTEM) * 2**30)
        return room, f"about {size_text(room)} to spare of a `disk_size` of {disk_gb}GB"

    def notes(self, job: Job, placement: Placement) -> list[str]:
        pools = self.pools(job, placement)
        notes = image_notes(job)
        notes += [self._price_note(pool) for pool in pools[1:] if pool.paid_nodes]
        notes += [self._price_note(pools[0])] if pools[0].node_price is None else []
        machine = pools[1].machine
        if job.num_nodes > 1 and (machine.network not in {"", "gvnic"} or machine.accelerator in {"H100", "H200"}):
            notes.append(
                f"Warning: these {machine.accelerator} nodes talk by plain TCP, since a faster network takes more than "
                "a pool setting. Training across them can be several times slower; prefer fewer, larger nodes."
            )
        if not machine.accelerator and not machine.price_source:
            notes.append(
                f"Warning: if {machine.instance_type} has GPUs, name them as `accelerators`, or they lie idle."
            )
        if 0 < job.gpus_per_node < machine.count:
            notes.append(f"Warning: the job uses {job.gpus_per_node} of the {machine.count} GPUs that each node bills.")
        if growing := [pool.name for pool in pools[1:] if pool.max_nodes > pool.paid_nodes]:
            notes.append(f"The price leaves out the nodes that pods of your own may add to: {', '.join(growing)}.")
        if pools[1].spot:
            notes.append(
                "A spot node can be taken back at any time. The gang then restarts from its newest checkpoint."
            )
        return notes

    def namespace(self, cluster: Cluster) -> str:
        return NAMESPACE

    def connection_id(self, placement: Placement) -> str:
        """Empty for the machine's own credentials."""
        assert self.usual_conn_id is not None
        if named := placement.options.get("conn_id"):
            return connections.get(named).conn_id
        return self.usual_conn_id if connections.find(self.usual_conn_id) else ""

    def has_visible_credentials(self, placement: Placement) -> bool:
        in_environment = any(map(os.environ.get, self.credential_variables))
        return bool(self.connection_id(placement) or in_environment or self.login_file().exists())

    def _price_note(self, pool: Pool) -> str:
        machine = pool.machine
        if pool.node_price is None:
            return (
                f"The catalog has no price for {machine.instance_type}. Add the row `{machine.instance_type},"
                f"{machine.accelerator},{machine.count or ''},PRICE` to {catalog.user_file(self.name)}, below "
                "the header `instance_type,accelerator,count,usd_per_hour`."
            )
        ceiling = " That is on demand: no spot price is known." if pool.spot and not machine.spot_usd_per_hour else ""
        where = "" if machine.price_source == str(catalog.user_file(self.name)) else f" in {self.price_region}"
        return (
            f"{machine.instance_type} counts as ${pool.node_price:.2f} an hour{where} "
            f"({machine.price_date}, {machine.price_source}), without disks and traffic.{ceiling}"
        )


def quota_findings(needed: Mapping[str, int], free: Mapping[str, float], where: str, page: str) -> Iterator[Finding]:
    for name, amount in needed.items():
        if name in free:
            advice = "" if free[name] >= amount else f". Ask for more under {page}."
            yield not advice, f"quota {name} {where}: the job needs {amount}, and {free[name]:g} are free{advice}"
        else:
            yield None, f"quota {name} {where}: not reported, so not checked"
