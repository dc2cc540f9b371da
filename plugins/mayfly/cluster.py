"""A run's record of one cluster: its placement, state, price and time limits."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from typing import Literal

from pydantic import BaseModel, Field

from mayfly.catalog import Machine
from mayfly.job import Placement
from mayfly.records import STORED_UNDER_ALIASES, now
from mayfly.step_nodes import NodeUse, StepNodes

INSTALLATION_LABEL, RUN_LABEL, DEADLINE_LABEL = "mayfly-installation", "mayfly-run", "mayfly-deadline"

_MOST_MESSAGES = 20


class Limits(BaseModel):
    """The deadlines of a cluster, derived from whichever of `max_duration` and `max_cost` is reached first."""

    cap: str  # the job's key and its amount, as in "max_cost ($400)"
    stop: datetime  # when training is stopped, early enough to save its work
    destroy: datetime  # when the destroy must begin
    deadline: datetime  # when the cluster must be gone

    @property
    def reason(self) -> str:
        """The job's key for this cap, which is also the reason code of a run that reaches it."""
        return self.cap.partition(" ")[0]

    @property
    def reached(self) -> str:
        """The message for a run that has reached this cap."""
        return f"the run was stopped in time to stay within its {self.cap}."


class Choice(BaseModel):
    """One choice of accelerators for which a cluster has a node pool."""

    placement: Placement
    machines: list[Machine]


class Cluster(BaseModel):
    """
    The lease's record of one try at one placement. The lease stores it before the cluster exists.

    :param name: The cluster's name, which also names its Pulumi stack.
    :param placement: The target and its options.
    :param state: How far the cluster has got. Something may exist only while this is "creating" or "ready".
    :param since: When its create began.
    :param until: When it was confirmed gone.
    :param usd_per_hour: Its price, or None if the catalog has none. The nodes of named steps come on top.
    :param machines: The catalog's rows for it. They are copied, so that editing the catalog never affects a live run.
    :param provider_data: What its target looked up before the create, and must not look up differently later.
    :param limits: Its deadlines, which are fixed when its create begins.
    :param failure: Why it was given up.
    :param is_retryable: Whether that failure may go away, as a lack of capacity does.
    :param choices: The choices for which it has a training pool. Empty if it has one only for its own placement.
    :param unclassified: The cloud's messages that match no error pattern.
    :param faulty_nodes: The nodes whose GPUs have failed, which no later gang gets.
    :param steps: The nodes that each named step may ask for.
    :param node_use: For how long each named step has had nodes.
    :param pool: The training pool that is meant, in a copy from `for_step`. It is not stored.
    """

    model_config = STORED_UNDER_ALIASES

    name: str
    placement: Placement
    state: Literal["planned", "creating", "ready", "gone"] = "planned"
    since: datetime | None = None
    until: datetime | None = None
    usd_per_hour: float | None = 0.0
    machines: list[Machine] = []
    provider_data: dict[str, str] = Field(default={}, alias="found")
    limits: Limits | None = None
    failure: str | None = None
    is_retryable: bool = Field(default=False, alias="may_pass")
    choices: list[Choice] = []
    unclassified: list[str] = []
    faulty_nodes: list[str] = []
    steps: dict[str, StepNodes] = {}
    node_use: dict[str, NodeUse] = {}
    pool: int = Field(default=0, exclude=True)

    def for_step(self, step: str) -> "Cluster":
        """Returns a copy whose placement, machines and pool are those of a named step."""
        own = self.steps[step]
        return self.model_copy(update={"placement": own.placement, "machines": own.machines, "pool": own.pool})

    @property
    def training_pools(self) -> list[list[str]]:
        """The names of the steps that each training pool serves. It is empty for a job without steps."""
        count = len({each.pool for each in self.steps.values()})
        return [[name for name, each in self.steps.items() if each.pool == pool] for pool in range(count)]

    def price_during(self, step: str | None, gangs: int | None = None) -> float | None:
        """Returns the price in USD per hour while a step has all its gangs, or at most `gangs` of them."""
        if self.usd_per_hour is None or step is None:
            return self.usd_per_hour
        own = self.steps[step]
        return round(self.usd_per_hour + own.usd_per_gang_hour * min(own.gangs, gangs or own.gangs), 4)

    @property
    def price_now(self) -> float | None:
        """The price in USD per hour with the nodes that its steps have now."""
        if self.usd_per_hour is None:
            return None
        nodes = sum(self.steps[name].usd_per_gang_hour * len(use.holders) for name, use in self.node_use.items())
        return round(self.usd_per_hour + nodes, 4)

    def hold_nodes(self, step: str, trial: int, at: datetime) -> None:
        self.node_use.setdefault(step, NodeUse(since=at, until=at)).hold(trial, at)

    def release_nodes(self, step: str, trial: int, at: datetime) -> float:
        """Ends a gang's use of its nodes, and returns what that has cost."""
        use = self.node_use.get(step)
        return use.release(trial, min(at, self.until or at)) * self.price_for_a_gang(step) if use else 0.0

    def holders(self, step: str) -> dict[int, datetime]:
        """Returns since when each of a step's trials has had or awaited nodes here."""
        return self.node_use[step].holders if step in self.node_use else {}

    def cost_of_a_holder(self, step: str, trial: int) -> float:
        since = self.holders(step).get(trial)
        return self.hours(since) * self.price_for_a_gang(step) if since else 0.0

    def price_for_a_gang(self, step: str) -> float:
        """Returns the price in USD per hour of one gang's nodes, with its share of the rest of the cluster."""
        return (self.price_during(step) or 0) / self.steps[step].gangs

    @property
    def may_exist(self) -> bool:
        return self.state in {"creating", "ready"}

    def add_provider_data(self, data: Mapping[str, str]) -> None:
        self.provider_data |= data

    def fix_limits(self, limits: Limits) -> None:
        self.limits = limits

    def offer_choices(self, clusters: Sequence["Cluster"]) -> None:
        """Plans a training pool for the placement of each of the given clusters."""
        self.choices = [Choice(placement=each.placement, machines=each.machines) for each in clusters]

    def mark_failed(self, failure: str, *, is_retryable: bool) -> None:
        """Gives the cluster up. It may still exist."""
        self.failure, self.is_retryable = failure, is_retryable

    def mark_gone(self, at: datetime) -> None:
        self.state, self.until = "gone", at

    def hand_over_to(self, successor: "Cluster", provider_data: dict[str, str], at: datetime) -> None:
        """
        Gives the running cluster to the record of the next choice, since each keeps its own price and failure.

        The two swap their names, so that the one that is gone has a name under which nothing was ever created.
        """
        successor.state, successor.since, successor.choices = self.state, at, self.choices
        successor.provider_data, self.choices = provider_data, []
        self.name, successor.name = successor.name, self.name
        self.mark_gone(at)

    def add_unclassified(self, messages: Sequence[str]) -> None:
        self.unclassified = list(dict.fromkeys([*self.unclassified, *messages]))[:_MOST_MESSAGES]

    def cost(self, start: datetime | None = None, end: datetime | None = None) -> float | None:
        """
        Returns the estimated cost in USD, or None without a price.

        It counts all nodes as billing from the create to the end, but a named step's only while it has them.
        """
        if not (hours := self.hours(start, end)) or not self.since:
            return 0.0
        until = self.until or now()
        span = (start or self.since, min(until, end or until))
        nodes = sum(self.steps[name].usd_per_gang_hour * use.hours(*span) for name, use in self.node_use.items())
        return None if self.usd_per_hour is None else hours * self.usd_per_hour + nodes

    def hours(self, start: datetime | None = None, end: datetime | None = None) -> float:
        """Returns how many hours the cluster has existed, counting only those between `start` and `end`."""
        if not self.since:
            return 0.0
        until = self.until or now()
        return max(0.0, (min(until, end or until) - max(self.since, start or self.since)).total_seconds() / 3600)

    def months(self) -> Iterator[tuple[datetime, datetime]]:
        """Yields the start and end of each calendar month (UTC) in which the cluster existed."""
        if not self.since:
            return
        start = self.since.astimezone(UTC).replace(day=1, hour=0, minute=0, second=0, microsecond=0)
        while start < (self.until or now()):
            end = (start + timedelta(days=32)).replace(day=1)
            yield start, end
            start = end
