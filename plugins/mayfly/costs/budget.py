"""Gives a new run its share of the budgets, and finds the budgets that are worth an alert."""

import logging
import math

from mayfly.costs.ledger import Budget, Ledger, Standing, month_of, prices_of, still_possible
from mayfly.errors import BadInputError
from mayfly.job import Placement
from mayfly.job.units import dollars
from mayfly.lease import Lease
from mayfly.planning.limits import time_limit
from mayfly.records import now
from mayfly.state.leases import LeaseStore
from mayfly.targets.registry import target_of

log = logging.getLogger(__name__)

WARNING_PERCENT = 80


def add_within_the_budgets(lease: Lease) -> None:
    """
    Stores a new run's lease, capped at what its budgets have left. Raises BadInputError if that is too little.

    The lease is stored under the ledger's lock, so the next run finds its share taken.
    """
    if not Ledger.read().budgets:
        LeaseStore().add(lease)
        return
    with Ledger.edit() as ledger:
        standings = [each for each in ledger.catch_up() if each.budget.covers(lease.job)]
        for budget in (each for each in ledger.budgets if not each.covers(lease.job)):
            if {"labels", f"labels.{budget.label.partition('=')[0]}"} & lease.origin.all_overrides.keys():
                log.warning("With its overridden `labels`, this run does not count under %s.", budget)
        try:
            if standings:
                _cap(lease, min(standings, key=lambda each: each.left))
            ledger.unsettled.append(lease.run)
        finally:
            ledger.save()
        LeaseStore().add(lease)


def _require_a_price(placement: Placement, price: float | None, budget: Budget) -> None:
    target = target_of(placement)
    if price is None or (target.traits.needs_a_stated_price and placement.options.get("usd_per_hour") is None):
        fix = (
            "Give it a `usd_per_hour`, which may be 0."
            if "usd_per_hour" in target.options.model_fields
            else "Add its machine to the catalog, as `mayfly plan` shows."
        )
        raise BadInputError(f"The placement on {placement.target} has no price, so {budget} could not be kept. {fix}")


def _cap(lease: Lease, standing: Standing) -> None:
    budget, prices = standing.budget, prices_of(lease)
    for cluster, price in zip(lease.clusters, prices, strict=True):
        _require_a_price(cluster.placement, price, budget)
    if standing.unreadable and any(prices):
        raise BadInputError(
            f"The lease of {standing.unreadable[0]} cannot be read, so nobody knows what is left of {budget}. "
            "`mayfly ls` says why. To go on without that run's cost, set the budget again."
        )
    if still_possible(lease) <= standing.left:
        return
    lease.cap_at(math.floor(standing.left * 100) / 100)
    limits = [time_limit(lease.job, x.placement, price, lease) for x, price in zip(lease.clusters, prices, strict=True)]
    if any(each.is_enough or each.key != "budget" for each in limits):
        log.warning("This run gets at most %s, which is what is left of %s.", dollars(standing.left), budget)
        return
    least = min((price or 0) * each.least.total_seconds() / 3600 for price, each in zip(prices, limits, strict=True))
    if standing.left + standing.reserved < least:
        budget.blocked_in = month_of(now())
    reserved = f", and live runs may spend {dollars(standing.reserved)} more" * bool(standing.reserved)
    advice = "Wait for them, give them a lower `max_cost`, or raise" if standing.reserved else "Raise"
    raise BadInputError(
        f"Only {dollars(standing.left)} is left of {budget}, and this run needs at least {dollars(least)}. "
        f"{dollars(standing.spent)} is spent{reserved}. {advice} it with `mayfly budget set`."
    )


def take_due_alerts() -> list[tuple[Standing, int]]:
    """Returns each budget that has just passed 80% or been used up, with that percentage, and only once."""
    if not Ledger.read().budgets:
        return []
    month, due = month_of(now()), []
    with Ledger.edit() as ledger:
        before = ledger.model_copy(deep=True)
        for standing in ledger.catch_up():
            budget, is_high = standing.budget, standing.percent >= WARNING_PERCENT
            # Runs stop short of their caps, so the last dollars are never spent.
            level = (
                100
                if standing.percent >= 100 or (is_high and budget.blocked_in == month)
                else WARNING_PERCENT * is_high
            )
            if level and (month, level) > budget.alerted:
                budget.alerted = month, level
                due.append((standing, level))
        if ledger != before:
            ledger.save()
    return due
