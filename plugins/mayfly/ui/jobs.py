"""Groups the runs that a viewer may see by job, with each job's last result, metric trend and spend."""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cached_property
from operator import attrgetter
from typing import NamedTuple

from mayfly.cluster import Cluster
from mayfly.costs.ledger import Ledger, Standing
from mayfly.errors import RecordError
from mayfly.lease import Lease
from mayfly.lifecycle.publishing import Promotion, Publication, publications
from mayfly.names import RunKey
from mayfly.records import now
from mayfly.state import heartbeats
from mayfly.state.leases import LeaseStore
from mayfly.ui import dag_runs, history
from mayfly.ui.charts import Plot
from mayfly.ui.dag_runs import Schedule
from mayfly.ui.history import MetricBounds, RunSummary
from mayfly.ui.viewer import Viewer

_MONTHS_SHOWN = 12


class LiveRun(NamedTuple):
    """A run whose lease is open, and its cluster if it has one."""

    lease: Lease
    cluster: Cluster | None
    is_unattended: bool = False

    @classmethod
    def of(cls, lease: Lease, *, is_unattended: bool = False) -> "LiveRun":
        return cls(lease, next((each for each in lease.clusters if each.may_exist), None), is_unattended)

    @property
    def doing(self) -> str:
        """A few words on what the run is doing now."""
        lease = self.lease
        if lease.is_a_leak:
            return "could not be destroyed"
        if lease.kept_until:
            return "kept after a failure"
        if lease.cancelled or lease.taken_over:
            return "being cancelled"
        if lease.ending or lease.has_ended("train"):
            return "cleaning up"
        if "train" in lease.phases:
            return lease.progress or "training" + f", attempt {lease.step.attempt}" * (lease.step.attempt > 1)
        return "getting its nodes" if "provision" in lease.phases else "starting"


class Change(NamedTuple):
    """The difference in a metric between a run and the one that was the job's latest before it."""

    amount: float
    word: str  # better, worse, higher, lower or same
    since: RunSummary


class Trend(NamedTuple):
    lines: list[RunSummary]
    plot: Plot


@dataclass
class JobHistory:
    """The schedule and the runs of one job, or of one task group in a user's DAG."""

    dag_id: str
    group: str = ""
    schedule: Schedule | None = None  # None: Airflow does not serve it any more
    lines: list[RunSummary] = field(default_factory=list)  # the newest first
    promotions: Sequence[Promotion] = ()  # of any job
    all_lines: Collection[RunSummary] = ()  # of any job, since other DAGs may publish this one's too

    @property
    def title(self) -> str:
        return RunKey(self.dag_id, "", self.group).title

    @property
    def name(self) -> str:
        """The job's own name, which the commands take."""
        return next((line.job for line in self.lines if line.job), "")

    @cached_property
    def last(self) -> RunSummary | None:
        """The run that was the last to end."""
        ended = (line for line in self.lines if line.outcome != "running")
        return max(ended, key=lambda line: line.ended or line.started, default=None)

    @cached_property
    def _by_run(self) -> dict[str, RunSummary]:
        return {line.run: line for line in self.lines}

    @cached_property
    def _publications(self) -> list[Publication]:
        return self._publications_of(self.lines)

    def _publications_of(self, lines: Sequence[RunSummary]) -> list[Publication]:
        published = (Publication(line.ended or 0, line.run) for line in lines if line.is_published)
        return publications(published, {line.run for line in lines}, self.promotions)

    @cached_property
    def latest(self) -> set[str]:
        """The run that was the last to be published or promoted, for each storage that the job has had."""
        by_place: dict[tuple[str, str], list[RunSummary]] = {(x.storage, x.job): [] for x in self.lines if x.run}
        for line in self.all_lines:
            by_place.get((line.storage, line.job), []).append(line)
        return {each.run for lines in by_place.values() for each in self._publications_of(lines)[-1:]}

    @cached_property
    def promoted(self) -> dict[str, float]:
        """The time of each promoted run's last promotion."""
        return {each.run: each.at for each in self._publications if each.is_a_promotion}

    def _chosen_at(self, line: RunSummary) -> float:
        return self.promoted.get(line.run, line.ended or math.inf)

    @cached_property
    def model(self) -> RunSummary | None:
        """The run that stands for the job: its latest, or a newer one that would have been but for its gate."""
        judged = (line for line in self.lines if (line.has_a_model and line.publishes) or line.run in self.promoted)
        return max(judged, key=self._chosen_at, default=None)

    @cached_property
    def metrics(self) -> dict[str, MetricBounds]:
        """The metrics of the job's newest runs, with those of the gate first."""
        gated = next((line.bars for line in (self.model, *self.lines) if line and line.run), [])
        reported = next((line.metrics for line in self.lines if line.metrics and line.has_a_model), {})
        found: dict[str, MetricBounds] = {}
        for bar in (*gated, *(MetricBounds(name, None, []) for name in reported)):
            found.setdefault(bar.metric, bar)
        return found

    @property
    def main_metric(self) -> MetricBounds | None:
        return next(iter(self.metrics.values()), None)

    def change(self, line: RunSummary, bar: MetricBounds) -> Change | None:
        """Returns how a run's metric differs from that of the job's latest before it, if both have it."""
        earlier = self._publications[: bisect_left(self._publications, self._chosen_at(line), key=attrgetter("at"))]
        since = next((self._by_run[each.run] for each in reversed(earlier) if each.run != line.run), None)
        amount = line.metrics.get(bar.metric, math.nan) - (since.metrics if since else {}).get(bar.metric, math.nan)
        if since is None or not line.has_a_model or not math.isfinite(amount):
            return None
        if not amount:
            return Change(0, "same", since)
        if bar.higher_is_better is None:
            return Change(amount, "higher" if amount > 0 else "lower", since)
        return Change(amount, "better" if (amount > 0) == bar.higher_is_better else "worse", since)

    def trend(self, bar: MetricBounds, count: int) -> Trend | None:
        """Returns a metric's chart over the last `count` runs that have it. The line joins the published ones."""
        lines = [line for line in self.lines if bar.metric in line.metrics and line.has_a_model][:count][::-1]
        points = [(line.started, line.metrics[bar.metric]) for line in lines]
        plot = Plot(points, bar.bounds, lambda index: lines[index].is_published)
        return Trend(lines, plot) if lines else None


class Overview:
    """The live runs and the job histories that a viewer may see, for all DAGs or `only` one."""

    def __init__(self, viewer: Viewer, only: str | None = None) -> None:
        def is_shown(dag_id: str) -> bool:
            return only in (None, dag_id) and viewer.may_see(dag_id)

        unreadable: list[RecordError] = []
        # Read the open leases first, so that one that closes meanwhile is not missed.
        self._open = LeaseStore().open(unreadable.append)
        leases = [each for each in self._open if is_shown(each.owner.dag_id)]
        self.queued = dag_runs.queued(is_shown)
        promotions = Promotion.all()
        beats = heartbeats.of_all_runs() if leases else {}
        silent = {run for run, beat in beats.items() if beat and beat.until < now()}
        self.unreadable_open = len(unreadable)
        self.past = history.past()
        self.alive = [LiveRun.of(each, is_unattended=each.run in silent) for each in leases if not each.closed]
        lines = {line.run: line for line in (*map(RunSummary.of, leases), *self.past.lines)}
        by_job: dict[tuple[str, str], list[RunSummary]] = defaultdict(list)
        for line in lines.values():
            key = _first_of_the_repeated(line, lines).key
            if key != line.key and (
                line.key.dag_id == only or not all(viewer.may_see(x.dag_id) for x in (key, line.key))
            ):
                key = line.key
            by_job[key.dag_id, key.group].append(line)
        repeats = [line for line in lines.values() if line.like]
        for refusal in dag_runs.refusals(only):
            of_its_job = by_job[refusal.key.dag_id, refusal.key.group]
            if not any(_is_the_lease_of(each, refusal) for each in (*of_its_job, *repeats)):
                of_its_job.append(refusal)
        with_groups = {dag_id for dag_id, group in by_job if group}
        schedules = dag_runs.schedules(with_groups)
        with_runs = {line.key.dag_id for line in lines.values()}
        without_runs = {(dag_id, "") for dag_id in schedules.keys() - with_groups - with_runs}
        jobs = [
            JobHistory(
                dag_id,
                group,
                schedules.get(dag_id),
                sorted(by_job[dag_id, group], key=attrgetter("started"), reverse=True),
                promotions,
                lines.values(),
            )
            for dag_id, group in sorted({*without_runs, *by_job})
            if is_shown(dag_id)
        ]
        self.groups_that_run_it = [
            JobHistory(dag_id, group)
            for (dag_id, group), own in sorted(by_job.items())
            if only and group and dag_id != only and any(each.job == only for each in own) and viewer.may_see(dag_id)
        ]
        self._sees_all = all(map(is_shown, {*schedules, *(dag_id for dag_id, _ in by_job)}))
        self.jobs = sorted(jobs, key=lambda job: -job.lines[0].started if job.lines else 0)

    @cached_property
    def budgets(self) -> list[Standing]:
        """Where each budget stands. They sum up all jobs, so only a viewer who may see them all gets them."""
        return Ledger.read().catch_up(self._open) if self._sees_all else []

    @property
    def usd_per_hour(self) -> float:
        return sum(each.cluster.price_now or 0 for each in self.alive if each.cluster)

    @cached_property
    def last_day(self) -> list[RunSummary]:
        since = (now() - timedelta(days=1)).timestamp()
        return [line for job in self.jobs for line in job.lines if line.ended and line.ended > since]

    @cached_property
    def spend(self) -> dict[str, float]:
        return spend_by_month(line for job in self.jobs for line in job.lines)

    @property
    def unpriced(self) -> int:
        return sum(line.cost is None for job in self.jobs for line in job.lines)


def spend_by_month(lines: Iterable[RunSummary]) -> dict[str, float]:
    """Returns the spend for each UTC month, from the first with a cluster to this one, and for a year at most."""
    totals: dict[str, float] = defaultdict(float)
    for line in lines:
        for month, cost in line.cost_by_month.items():
            totals[month] += cost
    this_month = now().year * 12 + now().month - 1
    months = [f"{each // 12}-{each % 12 + 1:02}" for each in range(this_month - _MONTHS_SHOWN + 1, this_month + 1)]
    first = min([*totals, months[-1]])
    return {month: totals.get(month, 0.0) for month in months if month >= first}


def _first_of_the_repeated(line: RunSummary, lines: Mapping[str, RunSummary]) -> RunSummary:
    """Returns the run whose job a repeat is listed under. A repeat whose job file is gone has a DAG of its own."""
    while line.like and line.like in lines:
        line = lines[line.like]
    return line


def _is_the_lease_of(line: RunSummary, refusal: RunSummary) -> bool:
    """
    Returns whether a refusal belongs to a run with a lease, as when the `lease` task fails after writing one.

    A run that had ended before the refusal is an earlier one of the same, cleared DAG run.
    """
    return line.key == refusal.key and (line.ended is None or line.ended >= refusal.started)
