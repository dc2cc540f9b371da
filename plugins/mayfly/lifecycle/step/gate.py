"""Checks a run's last metrics against its gate, which may compare them with those of the latest successful run."""

import logging
import math
from collections.abc import Collection, Iterator

from mayfly.causes import Cause
from mayfly.errors import Reason, RecordError
from mayfly.job import nearest
from mayfly.job.gate import Gate
from mayfly.job.values import is_valid_name
from mayfly.lease import Lease
from mayfly.lifecycle.record import Latest
from mayfly.lifecycle.step.metrics import Metrics, last_values_in, metrics_of
from mayfly.step import GateCheck
from mayfly.step_lease import StepLease
from mayfly.storage.run_storage import RunStorage, whole_layout_of
from mayfly.transfer.layout import METRICS, RunLayout

log = logging.getLogger(__name__)


def last_metrics(lease: Lease, storage: RunStorage) -> dict[str, float]:
    """Returns the last value of each of the run's metrics, and logs the warnings about them."""
    if not lease.step.manifest_sha256:
        return {}
    metrics = metrics_of(lease, storage, for_the_verdict=True)
    for warning in metrics.warnings:
        log.warning("%s", warning)
    return metrics.last


def checks(lease: Lease, storage: RunStorage) -> list[GateCheck]:
    """
    Returns the gate's results for `lease.step.metrics`.

    If a value is NaN or missing, the stored metrics are read to tell what that means.
    """
    gates, values = lease.job.gate, lease.step.metrics
    compared = {gate.metric for gate in gates if gate.needs_the_latest}
    is_plain = all(gate.metric in values for gate in gates) and not any(map(math.isnan, values.values()))
    metrics = Metrics(last=values) if is_plain else metrics_of(lease, storage, for_the_verdict=True)
    return judge(gates, metrics, _latest(lease, storage, compared) if compared else None)


def missed(lease: Lease, storage: RunStorage) -> list[Cause]:
    """Puts the gate's results in `lease.step`, and returns a cause for each that is a miss."""
    lease.step.record_gate(checks(lease, storage))
    for check in (each for each in lease.step.gate if each.passed):
        log.info("The gate is passed: %s", check.finding)
    return [Cause(reason=Reason.GATE, text=f"gate: {each.finding}") for each in lease.step.gate if not each.passed]


def judge(gates: Collection[Gate], metrics: Metrics, latest: Latest | None) -> list[GateCheck]:
    """Returns a result for each bound of each gate, and a failure for each other metric whose NaN is not harmless."""
    gated = {gate.metric for gate in gates}
    diverged = [
        GateCheck(metric=name, passed=False, finding=f"{name} ended as NaN.")
        for name, value in metrics.last.items()
        if math.isnan(value) and name not in gated and name not in metrics.harmless_nans
    ]
    return [
        GateCheck(metric=gate.metric, passed=passed, finding=finding)
        for gate in gates
        for passed, finding in _findings(gate, metrics, latest)
    ] + diverged


def _findings(gate: Gate, metrics: Metrics, latest: Latest | None) -> Iterator[tuple[bool, str]]:
    if (value := metrics.last.get(gate.metric)) is None:
        yield False, _has_no_value(gate.metric, metrics)
    elif not math.isfinite(value):
        yield False, f"{gate.metric} ended as {'NaN' if math.isnan(value) else 'infinite'}."
    else:
        for side, bound in (("min", gate.min), ("max", gate.max)):
            if isinstance(bound, float):
                yield _compare(gate.metric, value, side, bound, 0, f"the gate's {side} of {{}}")
            elif bound and latest and math.isfinite(theirs := latest.metrics.get(gate.metric, math.nan)):
                yield _compare(gate.metric, value, side, theirs, gate.tolerance, f"the {{}} of {latest.run}")
            elif bound:
                lack = f"{latest.run} has none" if latest else "there is no earlier successful run"
                yield True, f"{gate.metric} is {value:.6g}, and {lack} to compare it with."


def _compare(metric: str, value: float, side: str, bound: float, tolerance: float, whose: str) -> tuple[bool, str]:
    sign, beyond = (1, "below") if side == "min" else (-1, "above")
    limit = bound - sign * tolerance
    passed = sign * value >= sign * limit or (tolerance > 0 and math.isclose(value, limit, rel_tol=1e-12))
    # Two numbers that differ must not read the same.
    ours, theirs = f"{value:.6g}", f"{bound:.6g}"
    if ours == theirs and not passed:
        ours, theirs = repr(value), repr(bound)
    relation = f"{'not ' * passed}{f'more than {tolerance:g} ' * bool(tolerance)}{beyond}"
    return passed, f"{metric} is {ours}, {relation} {whose.format(theirs)}."


def _has_no_value(metric: str, metrics: Metrics) -> str:
    if why := metrics.stale.get(metric):
        return f"{metric} {why}. Have the script log it once more at its end."
    if not (names := list(metrics.last)):
        return (
            f"{metric} never appeared: the run left no metrics. Let the framework log below $MAYFLY_CHECKPOINT_DIR, "
            f'or append lines such as {{"{metric}": 0.9}} to $MAYFLY_OUTPUT_DIR/{METRICS}.'
        )
    if longer := [f"`{name}`" for name in names if name.endswith(f"/{metric}")]:
        return f"{metric} never appeared among the run's metrics. Did you mean {' or '.join(longer[:5])}?"
    hint = f"Did you mean `{meant}`?" if (meant := nearest(metric, names)) else f"It has: {', '.join(names)[:300]}."
    return f"{metric} never appeared among the run's metrics. {hint}"


def _latest(lease: Lease, storage: RunStorage, wanted: Collection[str]) -> Latest | None:
    """Returns the latest successful run. For a named step, its metrics are those of the step of that name."""
    path = whole_layout_of(lease).latest
    if (text := storage.rclone.read(path)) is None:
        return None
    latest = Latest.parse(text, path)
    if not is_valid_name(latest.run):
        raise RecordError(f"{path} is damaged: {latest.run!a} is not a run's name. Fix or delete it.")
    if isinstance(lease, StepLease):
        is_the_last = lease.step_key.step == next(reversed(lease.whole.steps))
        usual = latest.metrics if is_the_last else {}  # as when the job had no steps yet
        return latest.model_copy(update={"metrics": latest.steps.get(lease.step_key.step, usual)})
    if not latest.metrics.keys() >= set(wanted):  # as when an earlier release wrote it
        theirs = RunLayout(f"{path.rpartition('/')[0]}/{latest.run}")
        latest.metrics = last_values_in(storage.rclone, theirs, wanted) | latest.metrics
    return latest
