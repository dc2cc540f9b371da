"""Named steps on the page: choosing one by the address, and laying the curves of trials or runs over each other."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import Annotated, NamedTuple

from fastapi import Depends, HTTPException

from mayfly.airflow.connections import in_airflow
from mayfly.errors import MayflyError
from mayfly.lease import Lease
from mayfly.lifecycle.pipeline import ranking
from mayfly.lifecycle.pruned import require_files
from mayfly.lifecycle.request import RunRequestFile
from mayfly.lifecycle.step.metrics import Metrics, metrics_of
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


def overlays(trials: Sequence[Lease]) -> tuple[dict[str, Overlay], list[str]]:
    """Returns a chart for each metric, with those that are judged first, and why any curves cannot be read."""
    with ThreadPoolExecutor(MOST_CURVES) as pool:
        reads = [pool.submit(copy_context().run, _metrics_of, each) for each in trials]
    problems = list(dict.fromkeys(str(error) for each in reads if isinstance(error := each.exception(), MayflyError)))
    curves: dict[str, tuple[str, dict[int, Sequence[Point]]]] = {}
    for place, (trial, read) in enumerate(zip(trials, reads, strict=True)):
        metrics = Metrics() if isinstance(read.exception(), MayflyError) else read.result()
        for name, curve in metrics.curves_to_show(trial.job.judged_metrics).items():
            curves.setdefault(name, (curve.axis, {}))[1][place] = curve.points
    found = {}
    for name, (axis, by_place) in curves.items():
        bounds = [bound for gate in trials[0].job.gate if gate.metric == name for bound in gate.fixed_bounds]
        whole = Plot([point for points in by_place.values() for point in points], bounds)
        found[name] = Overlay(axis, whole, {place: Plot(points, within=whole) for place, points in by_place.items()})
    return found, problems


def _metrics_of(lease: Lease) -> Metrics:
    with in_airflow(RunRequestFile.of(lease)):
        if not (metrics := metrics_of(lease, RunStorage(lease))).curves:
            require_files(lease)
        return metrics
