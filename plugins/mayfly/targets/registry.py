"""Finds a target by name, and imports only that one."""

from functools import cache
from importlib.metadata import EntryPoint, entry_points

from mayfly.errors import MachineError
from mayfly.job import Job, Placement
from mayfly.targets.base import PlacementPlan, Target

ENTRY_POINT_GROUP = "mayfly.targets"
# These need no installed metadata, so that a stale install can never stop the reaper from deleting a cluster.
_BUILT_IN = {
    name: EntryPoint(name, f"mayfly.targets.{name}.adapter:TARGET", ENTRY_POINT_GROUP)
    for name in ("aks", "azureml", "gke", "kubernetes", "local", "pulumi")
}


@cache
def _entry_points() -> dict[str, EntryPoint]:
    """Returns the target entry points of all installed packages. None can take the name of a built-in target."""
    return {each.name: each for each in entry_points(group=ENTRY_POINT_GROUP)} | _BUILT_IN


def target_names() -> list[str]:
    return sorted(_entry_points())


def is_a_target(name: str) -> bool:
    return name in _BUILT_IN or name in _entry_points()  # the second test reads every package's metadata


@cache
def target_named(name: str) -> Target:
    """Returns the target with this name. Raises MachineError if its package is missing or broken."""
    if not is_a_target(name):
        raise MachineError(f"The target `{name}` is not installed here. Install the package that provides it.")
    entry_point = _BUILT_IN.get(name) or _entry_points()[name]
    try:
        target = entry_point.load()
    except Exception as error:  # another package may fail in any way
        raise MachineError(f"The target `{name}` cannot be loaded from {entry_point.value}: {error}") from error
    if not isinstance(target, Target) or target.name != name:
        raise MachineError(f"{entry_point.value} must be an instance of Target whose name is `{name}`.")
    return target


def target_of(placement: Placement) -> Target:
    return target_named(placement.target)


def plan_of(job: Job, placement: Placement) -> PlacementPlan:
    return target_of(placement).plan(job, placement)
