"""The nodes that a named step gets on one cluster, and what they have cost."""

from datetime import datetime

from pydantic import BaseModel

from mayfly.catalog import Machine
from mayfly.job import Placement


class StepNodes(BaseModel):
    """
    The nodes that one step may ask a cluster for.

    :param placement: The cluster's placement, completed for this step.
    :param machines: The catalog's rows for that placement.
    :param pool: The index of its training pool. Steps on the same kind of machine share one.
    :param gang_size: The number of nodes of one gang.
    :param gangs: How many of its gangs run at once, at most.
    :param disk_size: The size of a node's disk that it asks for.
    :param usd_per_node_hour: What a node adds to the cluster's price, or None if the catalog has no price.
    """

    placement: Placement
    machines: list[Machine]
    pool: int
    gang_size: int
    gangs: int
    disk_size: str
    usd_per_node_hour: float | None

    @property
    def width(self) -> int:
        """The most nodes that the step has at once."""
        return self.gang_size * self.gangs

    @property
    def usd_per_gang_hour(self) -> float:
        return self.gang_size * (self.usd_per_node_hour or 0)


class NodeUse(BaseModel):
    """
    For how long one step's gangs have had nodes on one cluster. Its size does not grow with the number of trials.

    :param since: When the first gang asked for its nodes.
    :param until: When a gang last gave its nodes back.
    :param gang_hours: The sum of the times of the gangs that have given theirs back.
    :param holders: Since when each of the other gangs has had or awaited its nodes, by its trial.
    """

    since: datetime
    until: datetime
    gang_hours: float = 0.0
    holders: dict[int, datetime] = {}

    def hold(self, trial: int, at: datetime) -> None:
        self.holders.setdefault(trial, at)

    def release(self, trial: int, at: datetime) -> float:
        """Ends a gang's use, and returns how many hours it has lasted. Returns 0 if it had ended already."""
        if (since := self.holders.pop(trial, None)) is None:
            return 0.0
        hours = _hours(since, at)
        self.gang_hours, self.until = self.gang_hours + hours, max(self.until, at)
        return hours

    def hours(self, start: datetime, end: datetime) -> float:
        """Returns the gang-hours between two moments. Those of past gangs count as spread evenly over the step."""
        whole, within = _hours(self.since, self.until), _hours(max(self.since, start), min(self.until, end))
        live = sum(_hours(max(since, start), end) for since in self.holders.values())
        return live + (self.gang_hours * within / whole if whole else 0.0)


def _hours(start: datetime, end: datetime) -> float:
    return max(0.0, (end - start).total_seconds() / 3600)
