"""The keys of a `gke` placement, and what GKE refuses of them."""

import re
from datetime import timedelta
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator

from mayfly import catalog
from mayfly.job import Job
from mayfly.targets.base import ObjectionError
from mayfly.targets.pools import CloudOptions, Pool

_REGION = r"[a-z]+-[a-z]+\d+"
_ZONE = rf"({_REGION})-[a-z][a-z0-9]*"
# By chips a host, then by hosts.
_FLAT_SLICES = {
    1: {1: "1x1"},
    4: {1: "2x2", 2: "2x4", 4: "4x4", 8: "4x8", 16: "8x8", 32: "8x16", 64: "16x16"},
    8: {1: "2x4"},
}
_CUBIC_SLICES = {4: {1: "2x2x1", 2: "2x2x2", 4: "2x2x4", 8: "2x4x4", 16: "4x4x4"}}
_MOST_LABELS = 50


def _check_project(project: str) -> str:
    if not re.fullmatch(r"([a-z0-9.-]+:)?[a-z][a-z0-9-]{2,28}[a-z0-9]", project):
        raise ValueError(f"{project!r} is no project id. Give the id, as in acme-ml-123, not the name or the number.")
    return project


def _check_region(region: str) -> str:
    if zone := re.fullmatch(_ZONE, region):
        raise ValueError(f"{region} is a zone, in the region {zone[1]}. Write `zone: {region}` or `region: {zone[1]}`.")
    if not re.fullmatch(_REGION, region):
        raise ValueError(f"{region!r} is no region of Google Cloud. One is us-central1.")
    return region


def _check_zone(zone: str) -> str:
    if re.fullmatch(_REGION, zone):
        raise ValueError(f"{zone} is a region. Write `region: {zone}`, or name one of its zones, as in {zone}-b.")
    if not re.fullmatch(_ZONE, zone):
        raise ValueError(f"{zone!r} is no zone of Google Cloud. One is us-central1-a.")
    return zone


def _check_account(account: str) -> str:
    if not re.fullmatch(r"[\w.-]+@[\w.-]+\.gserviceaccount\.com", account):
        raise ValueError("give its address, as in mayfly-nodes@PROJECT.iam.gserviceaccount.com.")
    return account


_lower_case = BeforeValidator(lambda text: text.strip().lower() if isinstance(text, str) else text)
Project = Annotated[str, AfterValidator(_check_project)]
Region = Annotated[str, _lower_case, AfterValidator(_check_region)]
Zone = Annotated[str, _lower_case, AfterValidator(_check_zone)]


class GkeOptions(CloudOptions):
    project: Project | None = None
    zone: Zone | None = None
    region: Region | None = None
    zones: list[Zone] = []
    network: str | None = None
    subnetwork: str | None = None
    node_service_account: Annotated[str, AfterValidator(_check_account)] | None = None
    gpu_driver: Annotated[Literal["default", "latest"], _lower_case] = "latest"
    reservation: str | None = None
    flex_start: bool = False

    @property
    def location(self) -> str:
        return self.zone or self.region or ""

    @property
    def its_region(self) -> str:
        return self.zone.rpartition("-")[0] if self.zone else self.region or ""

    @property
    def spans_zones(self) -> bool:
        return not self.zone and len(self.zones) != 1


def tpu_topology(pool: Pool, hosts: int) -> str | None:
    slices = _CUBIC_SLICES if pool.machine.accelerator == "TPU-V5P" else _FLAT_SLICES
    return slices.get(pool.machine.count, {}).get(hosts)


def check(job: Job, options: GkeOptions, pools: list[Pool]) -> None:
    _check_location(options)
    _check_labels(job.labels)
    _check_capacity(job, options, pools[1])
    for index, pool in enumerate(pools[1:]):
        at = ("pools", index - 1) if index else ()
        machine = pool.machine
        if machine.accelerator and not machine.device:
            problem = f"GKE's name for {machine.accelerator} is unknown. Add a row with its `device` to "
            raise ObjectionError(f"{problem}{catalog.user_file('gke')}.", *at, "accelerators")
        queued, reserved = (options.flex_start, bool(options.reservation)) if not index else (False, False)
        if machine.needs and not (pool.spot or queued or (reserved and "reservation" in machine.needs)):
            ways = ["`use_spot: true`", *["`flex_start: true`"] * (not index)]
            ways += ["a `reservation`"] * (not index and "reservation" in machine.needs)
            problem = (
                f"{machine.instance_type} ({machine.accelerators}) is not sold on demand. Add {' or '.join(ways)}."
            )
            raise ObjectionError(problem, *at, "accelerators")
    if pools[1].has_tpus:
        _check_slice(job, options, pools[1])


def _check_location(options: GkeOptions) -> None:
    if not options.location:
        raise ObjectionError(
            "it is missing. Add `zone: us-central1-a`, or `region: us-central1` for a regional cluster.", "zone"
        )
    if options.zone and options.zones:
        raise ObjectionError(
            "it spreads the pools of a regional cluster. Write `region` for `zone`, or drop it.", "zones"
        )
    for zone in filter(None, [options.zone, *options.zones]):
        if options.region and not zone.startswith(f"{options.region}-"):
            raise ObjectionError(f"{zone} is not in the region {options.region}.", "zone" if options.zone else "zones")


def _check_labels(labels: dict[str, str]) -> None:
    def fits(text: str) -> bool:
        return len(text) <= 63 and text == text.lower() and not re.search(r"[^\w-]", text)

    if len(labels) > _MOST_LABELS:
        raise ObjectionError(f"gke takes {_MOST_LABELS} at most.", "labels")
    for name, value in labels.items():
        if not (fits(name) and fits(value) and name[:1].isalpha()):
            meant = ": ".join(re.sub(r"[^\w-]+", "-", text.lower())[:63] for text in (name, value))
            rule = "up to 63 lower-case letters, digits, '-' and '_', and its name starts with a letter"
            raise ObjectionError(f"a label on Google Cloud has {rule}. Write it like `{meant}`.", "labels", name)


def _check_capacity(job: Job, options: GkeOptions, pool: Pool) -> None:
    ways = [key for key in ("use_spot", "flex_start", "reservation") if getattr(options, key)]
    if len(ways) > 1:
        raise ObjectionError(f"it does not go with `{ways[0]}`. Keep one, or make them two placements.", ways[1])
    if options.flex_start and (options.min_nodes or not pool.machine.accelerator):
        raise ObjectionError("it is for a pool with accelerators that starts at zero nodes.", "flex_start")
    if options.flex_start and job.max_duration > timedelta(days=7):
        raise ObjectionError("a flex-start node lives for 7 days at most. Lower it.", "max_duration")
    if options.flex_start and int((options.kubernetes_version or "1.32").split(".")[1]) < 32:
        raise ObjectionError("flex-start needs 1.32 or later.", "kubernetes_version")
    if options.reservation and options.spans_zones:
        raise ObjectionError("a reservation lies in one zone. Name that as `zone`.", "reservation")


def _check_slice(job: Job, options: GkeOptions, pool: Pool) -> None:
    if not tpu_topology(pool, job.num_nodes):
        name = pool.machine.accelerator
        sizes = ", ".join(str(hosts) for hosts in range(1, 257) if tpu_topology(pool, hosts))
        problem = (
            f"a slice of {pool.machine.accelerators} has {sizes or 'no known number of'} nodes, not {job.num_nodes}."
        )
        raise ObjectionError(f"{problem} Slices of several nodes take {name}:4.", "num_nodes")
    if job.num_nodes > 1 and (pool.min_nodes or pool.max_nodes != job.num_nodes):
        key = "min_nodes" if pool.min_nodes else "max_nodes"
        raise ObjectionError("a TPU slice of several nodes grows and shrinks as a whole. Drop this key.", key)
    if job.num_nodes > 1 and options.spans_zones:
        raise ObjectionError("a TPU slice lies in one zone. Name that as `zone`.", "region")
