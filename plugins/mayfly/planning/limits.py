"""
Turns `max_duration`, `max_cost` and a run's share of the budgets into deadlines.

These caps count all of a run's placements, and saving and destroying too.
"""

from dataclasses import dataclass
from datetime import datetime, timedelta

from mayfly.cluster import Cluster, Limits
from mayfly.errors import ProvisionError
from mayfly.job import Job, Placement
from mayfly.job.model import USUAL_STOP_GRACE
from mayfly.job.units import dollars
from mayfly.lease import Lease
from mayfly.targets.base import Overhead, PlacementError
from mayfly.targets.registry import target_of
from mayfly.util.clock import SYSTEM_CLOCK, Clock
from mayfly.util.durations import duration_text

# A long run tends to produce more files, so it gets longer to save them.
_SHARE_FOR_SAVING, _LONGEST_SAVE = 0.02, timedelta(minutes=15)


@dataclass(frozen=True)
class TimeLimit:
    """How long a cluster may live."""

    span: timedelta
    key: str  # of the cap that decides
    amount: str
    overhead: Overhead
    extra_grace: timedelta

    @property
    def cap(self) -> str:
        return f"{self.key} ({self.amount})"

    @property
    def to_save(self) -> timedelta:
        return max(self.overhead.save, _whole(min(self.span * _SHARE_FOR_SAVING, _LONGEST_SAVE))) + self.extra_grace

    @property
    def until_stop(self) -> timedelta:
        return self.span - self.to_save - self.overhead.destroy

    @property
    def least(self) -> timedelta:
        return self.overhead.total + self.extra_grace

    @property
    def is_enough(self) -> bool:
        return self.span >= self.least


def extra_grace(job: Job) -> timedelta:
    """Returns what a long `stop_grace` adds to a target's overhead, so that the upload keeps its time."""
    return max(max(each.stop_grace for each in job.step_jobs) - USUAL_STOP_GRACE, timedelta())


def time_limit(
    job: Job, placement: Placement, price: float | None, lease: Lease | None = None, clock: Clock = SYSTEM_CLOCK
) -> TimeLimit:
    """Returns how long a cluster at this placement may live. With a lease, only what that run has left counts."""
    overhead, extra = target_of(placement).traits.overhead, extra_grace(job)
    time_left = _whole(lease.deadline - clock.now()) if lease else job.max_duration
    key, cap = ("budget", lease.budget) if lease and lease.budget is not None else ("max_cost", job.max_cost)
    if cap is not None and price:
        seconds_bought = (cap - ((lease.cost or 0) if lease else 0)) / price * 3600
        if seconds_bought < time_left.total_seconds():
            return TimeLimit(timedelta(seconds=int(seconds_bought)), key, dollars(cap), overhead, extra)
    return TimeLimit(time_left, "max_duration", duration_text(job.max_duration), overhead, extra)


def check_limits(job: Job, placement: Placement, price: float | None) -> None:
    """Raises PlacementError for a cap that cannot be kept at this price, or that leaves no time to train."""
    if job.max_cost is not None and price is None:
        if "usd_per_hour" in target_of(placement).options.model_fields:
            raise PlacementError(
                "without a price this cap could not be kept. Give the placement a `usd_per_hour`.", "max_cost"
            )
        problem = f"the catalog has no price for a machine on {placement.target}, so this cap could not be kept."
        raise PlacementError(f"{problem} Drop it, and `mayfly plan` shows the row to add.", "max_cost")
    allowed = time_limit(job, placement, price)
    if allowed.is_enough:
        return
    least = allowed.least
    needs = (
        f"a run on {placement.target} needs at least {duration_text(least)} to start, save its work and be destroyed"
    )
    needs += (
        f", with a stop_grace of {duration_text(USUAL_STOP_GRACE + allowed.extra_grace)}" if allowed.extra_grace else ""
    )
    if allowed.key == "max_duration" or not price:
        raise PlacementError(f"{allowed.amount} is too short: {needs}. Raise it.", allowed.key)
    bought = f"{allowed.amount} buys {duration_text(allowed.span) or '0s'} at {dollars(price)} an hour"
    enough = dollars(int(price * least.total_seconds() / 36 + 1) / 100)
    raise PlacementError(f"{bought}, and {needs}. Raise it well above {enough}.", allowed.key)


def limits_of(lease: Lease, cluster: Cluster, clock: Clock = SYSTEM_CLOCK) -> Limits:
    """Returns the deadlines of a cluster whose create begins now. Raises ProvisionError if too little time is left."""
    allowed = _time_left(lease, cluster, clock)
    # The seconds since the lease are a part of the first placement's start, which `check_limits` has allowed for.
    if not (allowed.is_enough if lease.latest_cluster else allowed.until_stop > allowed.overhead.start / 2):
        raise ProvisionError(f"too little is left of the run's {allowed.cap} to start here. Raise it.")
    return _deadlines(allowed, lease, clock)


def limits_from_now(lease: Lease, cluster: Cluster, clock: Clock) -> Limits:
    """Returns a live cluster's deadlines at the price of the named step that the run has reached."""
    if cluster.limits and not (lease.cost_cap and any(each.usd_per_node_hour for each in cluster.steps.values())):
        return cluster.limits
    return _deadlines(_time_left(lease, cluster, clock), lease, clock)


def _time_left(lease: Lease, cluster: Cluster, clock: Clock) -> TimeLimit:
    step = lease.current_step
    trials_left = lease.job.step_named(step).trial_count - lease.steps[step].trials_done if step else 0
    return time_limit(lease.job, cluster.placement, cluster.price_during(step, max(1, trials_left)), lease, clock)


def _deadlines(allowed: TimeLimit, lease: Lease, clock: Clock) -> Limits:
    deadline = lease.deadline if allowed.key == "max_duration" else clock.now() + allowed.span
    destroy = deadline - allowed.overhead.destroy
    return Limits(cap=allowed.cap, stop=destroy - allowed.to_save, destroy=destroy, deadline=deadline)


def last_deadline(lease: Lease, cluster: Cluster, clock: Clock) -> datetime:
    """Returns the latest deadline among a cluster's choices. Under `max_cost` the cheapest lives longest."""
    placements = [each.placement for each in cluster.choices]
    sharers = [each for each in lease.clusters if each.placement in placements]
    longest = max(time_limit(lease.job, each.placement, each.usd_per_hour, lease, clock).span for each in sharers)
    return min(clock.now() + longest + timedelta(seconds=1), lease.deadline)  # a span is rounded down


def _whole(span: timedelta) -> timedelta:
    return timedelta(seconds=int(span.total_seconds()))
