"""Reads a run's metrics, and holds them against its gate and against the latest green run's."""

import logging
import math
import tempfile
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from mayfly import files
from mayfly.errors import RecordError, StorageError
from mayfly.job import nearest
from mayfly.job.gate import Gate
from mayfly.job.model import is_valid_name
from mayfly.lease import GateCheck, Lease
from mayfly.lifecycle.run_record import Latest
from mayfly.storage.layout import METRICS, RunLayout
from mayfly.storage.manifest import Manifest
from mayfly.storage.metrics import Metrics
from mayfly.storage.rclone import Rclone
from mayfly.storage.run_files import RunFiles

log = logging.getLogger(__name__)


def last_metrics(lease: Lease, storage: RunFiles) -> dict[str, float]:
    if not lease.manifest_sha256:
        return {}
    metrics = verified_metrics(storage.rclone, storage.layout, [each.metric for each in lease.job.gate])
    for warning in metrics.warnings:
        log.warning("%s", warning)
    return metrics.last


def verified_metrics(rclone: Rclone, layout: RunLayout, wanted: Collection[str]) -> Metrics:
    """Empty if the run has no manifest, or that lists no metrics."""
    manifest = rclone.read(layout.manifest)
    listed = Manifest.parse(manifest, layout.manifest).files if manifest else []
    if not (entry := next((each for each in listed if each.path == METRICS), None)):
        return Metrics()
    with tempfile.TemporaryDirectory() as scratch:
        rclone.fetch_files(layout.tree("artifacts"), [METRICS], scratch)
        if not (copy := Path(scratch, METRICS)).is_file() or files.sha256_of(copy) != entry.sha256:
            raise StorageError(f"{layout.tree('artifacts')}/{METRICS} is missing, or is not what the run wrote.")
        return Metrics.read(copy, wanted)


def checks(lease: Lease, storage: RunFiles) -> list[GateCheck]:
    """Of `lease.metrics`."""
    gates = lease.job.gate
    compared = {gate.metric for gate in gates if gate.needs_the_latest}
    return judge(gates, lease.metrics, _latest(storage, compared) if compared else None)


def judge(gates: Collection[Gate], metrics: Mapping[str, float], latest: Latest | None) -> list[GateCheck]:
    gated = {gate.metric for gate in gates}
    diverged = [
        GateCheck(metric=name, passed=False, finding=f"{name} ended as NaN.")
        for name, value in metrics.items()
        if math.isnan(value) and name not in gated
    ]
    return [
        GateCheck(metric=gate.metric, passed=passed, finding=finding)
        for gate in gates
        for passed, finding in _findings(gate, metrics, latest)
    ] + diverged


def _findings(gate: Gate, metrics: Mapping[str, float], latest: Latest | None) -> Iterator[tuple[bool, str]]:
    if (value := metrics.get(gate.metric)) is None:
        yield False, _never_appeared(gate.metric, metrics)
    elif not math.isfinite(value):
        yield False, f"{gate.metric} ended as {'NaN' if math.isnan(value) else 'infinite'}."
    else:
        for side, bound in (("min", gate.min), ("max", gate.max)):
            if isinstance(bound, float):
                yield _compare(gate.metric, value, side, bound, 0, f"the gate's {side} of {{}}")
            elif bound and latest and math.isfinite(theirs := latest.metrics.get(gate.metric, math.nan)):
                yield _compare(gate.metric, value, side, theirs, gate.tolerance, f"the {{}} of {latest.run}")
            elif bound:
                lack = f"{latest.run} has none" if latest else "there is no latest green run"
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


def _never_appeared(metric: str, metrics: Collection[str]) -> str:
    if not metrics:
        return (
            f"{metric} never appeared: the run left no metrics. "
            f'Append lines such as {{"{metric}": 0.9}} to $MAYFLY_OUTPUT_DIR/{METRICS}.'
        )
    hint = f"Did you mean `{meant}`?" if (meant := nearest(metric, metrics)) else f"It has: {', '.join(metrics)[:300]}."
    return f"{metric} never appeared in {METRICS}. {hint}"


def _latest(storage: RunFiles, wanted: Collection[str]) -> Latest | None:
    path = storage.layout.latest
    if (text := storage.rclone.read(path)) is None:
        return None
    latest = Latest.parse(text, path)
    if not is_valid_name(latest.run):
        raise RecordError(f"{path} is damaged: {latest.run!a} is no run's name. Mend or delete it.")
    if not latest.metrics.keys() >= set(wanted):  # as where an earlier release wrote it
        theirs = RunLayout(f"{path.rpartition('/')[0]}/{latest.run}")
        latest.metrics |= verified_metrics(storage.rclone, theirs, wanted).last
    return latest
