"""Lays out a run's phases, clusters and attempts on one time axis."""

from datetime import datetime
from typing import NamedTuple

from mayfly.causes import headline
from mayfly.lease import Lease
from mayfly.lifecycle.phases import PHASES
from mayfly.records import now


class Span(NamedTuple):
    """One bar of the timeline."""

    label: str
    kind: str  # done, live, failed, preempted or cluster
    start: float  # in percent of the run
    width: float
    seconds: float
    note: str
    is_inner: bool = False  # a part of `train`


def timeline(lease: Lease) -> list[Span]:
    last = lease.ended if lease.closed and lease.ended else now()
    first = (
        min((each.started for each in lease.phases.values()), default=last) if lease.step_key.step else lease.created
    )
    whole = max((last - first).total_seconds(), 1e-3)

    def span(label: str, kind: str, start: datetime, end: datetime | None, note: str | None) -> Span:
        seconds = max(0.0, ((end or last) - start).total_seconds())
        offset = max(0.0, min(99.6, (start - first).total_seconds() / whole * 100))
        width = min(100 - offset, max(0.4, seconds / whole * 100))
        return Span(label, kind, round(offset, 2), round(width, 2), seconds, headline(note))

    spans = []
    begun = [(name, lease.phases[name]) for name in PHASES if name in lease.phases]
    for index, (name, phase) in enumerate(begun):
        # A task that is killed notes no end.
        end = phase.ended or next((later.started for _, later in begun[index + 1 :]), None)
        error = phase.error or ("Cut short." if (end or lease.outcome) and not phase.ended else None)
        kind = "failed" if error else "done" if end else "live"
        spans.append(span(name, kind, phase.started, end, error))
        for step, state in lease.steps.items() if name == "train" else ():
            if state.started:
                ended_as = {"success": "done", "failed": "failed"}.get(state.outcome or "", kind)
                spans.append(span(step, ended_as, state.started, state.ended or end, None)._replace(is_inner=True))
        for number, each in lease.step.attempts.items() if name == "train" else ():
            if each.ended:
                ended_as = "preempted" if each.ended_by == "preemption" else "failed"
                note = f"{'Preempted: ' * (ended_as == 'preempted' and not each.faulty_nodes)}{each.cause or ''}"
                spans.append(
                    span(f"attempt {number}", ended_as, each.started, each.ended, note)._replace(is_inner=True)
                )
            else:
                spans.append(span(f"attempt {number}", kind, each.started, end, None)._replace(is_inner=True))
    if lease.step_key.step:
        return spans
    for cluster in sorted((each for each in lease.clusters if each.since), key=lambda each: each.since or last):
        assert cluster.since is not None
        label, why = f"on {cluster.placement.target}", cluster.failure and f"Given up: {cluster.failure}"
        spans.append(span(label, "cluster", cluster.since, cluster.until, why))
    return spans
