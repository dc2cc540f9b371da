"""Named steps on the page: choosing one by the address, and laying a sweep's curves over each other."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import Annotated, NamedTuple

from fastapi import Depends, HTTPException

from mayfly.lease import Lease
from mayfly.lifecycle.pipeline import ranking
from mayfly.lifecycle.step.metrics import metrics_of
from mayfly.metrics.curves import Point
from mayfly.names import StepKey
from mayfly.state.leases import LeaseStore
from mayfly.step_lease import StepLease
from mayfly.storage.run_storage import RunStorage
from mayfly.ui.charts import Plot
from mayfly.ui.viewer import CurrentViewer

MOST_CURVES = 10  # the stylesheet has a colour for each


def _chosen(viewer: CurrentViewer, run: str, step: str | None = None, trial: int | None = None) -> Lease:
    """Returns the run that the address names, or its step or trial."""
    lease = viewer.lease(run)
    if step is None and trial is None:
        return lease
    count = lease.job.step_named(step).trial_count if step and step in lease.steps else None
    if step is None or count is None or trial not in (range(count) if count else [None]):
        raise HTTPException(404, f"{run} has no such step or trial.")
    return LeaseStore().step_of(lease, StepKey(run, step, trial))


ChosenLease = Annotated[Lease, Depends(_chosen)]


class Overlay(NamedTuple):
    """One metric's curves in several trials, on common axes."""

    axis: str
    whole: Plot
    plots: dict[int, Plot]  # by the trial's place among those shown


def trials_to_draw(whole: Lease, step: str) -> list[StepLease]:
    """Returns the trials that run now and then the best ones, as many as can be told apart."""
    begun = [each for each in ranking.ranked(LeaseStore().trials_of(whole, step)) if each.started]
    live = [each for each in begun if not each.outcome][: MOST_CURVES // 2]
    chosen = {each.number for each in [*live, *(each for each in begun if each not in live)][:MOST_CURVES]}
    return [each for each in begun if each.number in chosen]


def overlays(trials: Sequence[StepLease]) -> dict[str, Overlay]:
    """Returns a chart for each metric, with those that the sweep is judged by first."""
    with ThreadPoolExecutor(MOST_CURVES) as pool:
        reads = [pool.submit(copy_context().run, lambda x: metrics_of(x, RunStorage(x)), each) for each in trials]
    curves: dict[str, tuple[str, dict[int, Sequence[Point]]]] = {}
    for place, (trial, read) in enumerate(zip(trials, reads, strict=True)):
        for name, curve in read.result().curves_to_show(trial.job.judged_metrics).items():
            curves.setdefault(name, (curve.axis, {}))[1][place] = curve.points
    found = {}
    for name, (axis, by_place) in curves.items():
        bounds = [bound for gate in trials[0].job.gate if gate.metric == name for bound in gate.fixed_bounds]
        whole = Plot([point for points in by_place.values() for point in points], bounds)
        found[name] = Overlay(axis, whole, {place: Plot(points, within=whole) for place, points in by_place.items()})
    return found
