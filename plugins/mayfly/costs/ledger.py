"""
The budgets and what the closed runs have cost under each, in one file of the state.

Live runs are read from their leases, so no check ever has to read the history.
"""

import calendar
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from pydantic import BaseModel

from mayfly.errors import Reason, RecordError
from mayfly.job import Job
from mayfly.job.units import dollars
from mayfly.lease import Lease
from mayfly.planning.steps import widest_price
from mayfly.records import Record, now
from mayfly.state import locks, store
from mayfly.state.leases import LeaseStore

_PATH = "budgets.json"
_LONGEST_EDIT = timedelta(minutes=2)


def month_of(moment: datetime) -> str:
    return f"{moment.astimezone(UTC):%Y-%m}"


class Budget(BaseModel):
    """
    One monthly budget.

    :param label: The `NAME=VALUE` of the jobs that it covers, or nothing for all.
    :param settled: The cost of the closed runs, by month.
    :param blocked_in: The last month in which it has refused or stopped a run.
    :param alerted: The last month with an alert, and that alert's percentage.
    """

    usd: float
    label: str = ""
    settled: dict[str, float] = {}
    blocked_in: str = ""
    alerted: tuple[str, int] = ("", 0)

    def __str__(self) -> str:
        return f"the budget of {dollars(self.usd)} a month" + f" for {self.label}" * bool(self.label)

    def covers(self, job: Job) -> bool:
        name, _, value = self.label.partition("=")
        return not self.label or job.labels.get(name) == value

    def settle(self, lease: Lease) -> None:
        for month, usd in lease.cost_by_month.items() if self.covers(lease.job) else ():
            self.settled[month] = round(self.settled.get(month, 0) + usd, 4)


class Standing(NamedTuple):
    """A budget in the current month. `reserved` is what its live runs may still spend."""

    budget: Budget
    spent: float
    reserved: float
    unreadable: Sequence[str] = ()  # runs whose cost is unknown

    @property
    def left(self) -> float:
        return max(0.0, self.budget.usd - self.spent - self.reserved)

    @property
    def percent(self) -> float:
        return 100 * self.spent / self.budget.usd

    @property
    def forecast(self) -> float:
        """The month's cost if it goes on as it has. The first hours count as a whole day."""
        at = now()
        days = (at - at.replace(day=1, hour=0, minute=0, second=0, microsecond=0)) / timedelta(days=1)
        return self.spent * calendar.monthrange(at.year, at.month)[1] / max(1.0, days)


class Ledger(Record):
    """
    The content of budgets.json.

    :param unsettled: The runs that were live at the last look, and so are in no budget's `settled` yet.
    """

    budgets: list[Budget] = []
    unsettled: list[str] = []

    @classmethod
    def read(cls) -> "Ledger":
        state = store.current()
        return cls() if (text := state.read(_PATH)) is None else cls.parse(text, f"{state}/{_PATH}")

    @classmethod
    @contextmanager
    def edit(cls) -> Iterator["Ledger"]:
        """Yields the ledger under its lock. `save` it within the block."""
        with locks.lock("budgets", lifetime=_LONGEST_EDIT):
            yield cls.read()

    def save(self) -> None:
        store.current().write(_PATH, self.to_json()) if self.budgets else store.current().delete(_PATH)

    def catch_up(self, open_leases: Iterable[Lease] | None = None) -> list[Standing]:
        """Settles the runs that have closed since the last look, and returns where each budget stands."""
        leases, month = LeaseStore(), month_of(now())
        live = [each for each in (leases.open() if open_leases is None else open_leases) if not each.closed]
        unreadable = []
        for run in sorted(set(self.unsettled) - {each.run for each in live}):
            try:
                lease = leases.find(run)
            except RecordError:
                unreadable.append(run)
                continue
            if lease and lease.closed:
                self._settle(lease, month)
            elif lease:  # it has begun since the listing
                live.append(lease)
        self.unsettled = sorted([*unreadable, *(each.run for each in live)])
        standings = []
        for budget in self.budgets:
            own = [each for each in live if budget.covers(each.job)]
            spent = budget.settled.get(month, 0) + sum(each.cost_by_month.get(month, 0) for each in own)
            standings.append(Standing(budget, spent, sum(map(still_possible, own)), unreadable))
        return standings

    def _settle(self, lease: Lease, month: str) -> None:
        for budget in (each for each in self.budgets if each.covers(lease.job)):
            budget.settle(lease)
            if lease.reason == Reason.BUDGET:
                budget.blocked_in = month

    def put(self, usd: float, label: str, leases: Iterable[Lease]) -> None:
        """Sets a budget, and counts afresh what all runs so far have cost."""
        self.budgets = sorted(
            [*(x for x in self.budgets if x.label != label), Budget(usd=usd, label=label)], key=lambda x: x.label
        )
        for budget in self.budgets:
            budget.settled = {}
        self.unsettled = []
        for lease in leases:
            self.unsettled += [lease.run] * (not lease.closed)
            for budget in self.budgets if lease.closed else ():
                budget.settle(lease)


def prices_of(lease: Lease) -> list[float | None]:
    """Returns the highest price in USD per hour of each cluster that the run may use."""
    return [widest_price(each) if each.steps else each.usd_per_hour for each in lease.clusters]


def still_possible(lease: Lease) -> float:
    """Returns the most that a live run can still cost within its caps."""
    hours = max(0.0, (lease.deadline - now()) / timedelta(hours=1))
    by_time = hours * max(each or 0 for each in prices_of(lease))
    return by_time if lease.cost_cap is None else max(0.0, min(by_time, lease.cost_cap - (lease.cost or 0)))
