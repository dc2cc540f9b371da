"""Splits the time and the cost of a run or a step into its parts, from its lease and its ranks' telemetry."""

import logging
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime

from mayfly.causes import describe
from mayfly.lease import Lease
from mayfly.lifecycle.step.findings import findings_in
from mayfly.lifecycle.step.telemetry import digests_of
from mayfly.records import now
from mayfly.state.leases import LeaseStore
from mayfly.step import Attempt
from mayfly.step_lease import StepLease
from mayfly.telemetry.digest import Digest
from mayfly.usage import PARTS, GpuUsage, Usage

log = logging.getLogger(__name__)

Period = tuple[str, datetime, datetime]  # with its key in PARTS


def measure(lease: Lease) -> Usage | None:
    """Returns the usage to record for a run or a step that has ended. Its outcome never depends on this."""
    if isinstance(lease, StepLease) and lease.record.kept_from:
        return None
    try:
        return usage_of(lease, digests_of(lease))
    except Exception as error:
        log.warning("The cost could not be split into its parts: %s", describe(error))
        return None


def usage_of(lease: Lease, digests: Sequence[Digest]) -> Usage | None:
    """Returns the usage so far, or None if there has been no cluster. Waiting is what no other part accounts for."""
    if not lease.latest_cluster:
        return None
    seconds, usd = dict.fromkeys(PARTS, 0.0), dict.fromkeys(PARTS, 0.0)
    for part, start, end in periods_of(lease, digests):
        seconds[part] += 3600 * sum(each.hours(start, end) for each in lease.clusters)
        usd[part] += lease.cost_between(start, end)
    gpus, findings = _gpu_usage(digests), findings_in(digests, lease)
    if lease.steps:
        steps = list(_of_the_steps(lease))
        for step, own in steps:
            for part in PARTS.keys() - {"waiting"}:
                seconds[part] += own.seconds[part] / step.definition.concurrency
                usd[part] += own.usd[part] if own.usd else 0
        gpus, findings = GpuUsage.of_all([own.gpus for _, own in steps if own.gpus]), _findings_of_the_steps(steps)
    span = (lease.started, lease.ended) if isinstance(lease, StepLease) else (None, None)
    seconds["waiting"] = 3600 * sum(each.hours(*span) for each in lease.clusters) - sum(seconds.values())
    usd["waiting"] = (lease.cost or 0) - sum(usd.values())
    return Usage(
        seconds={part: round(max(0, value), 1) for part, value in seconds.items()},
        usd=None if lease.cost is None else {part: round(max(0, value), 4) for part, value in usd.items()},
        gpus=gpus,
        findings=findings,
    )


def periods_of(lease: Lease, digests: Sequence[Digest]) -> list[Period]:
    """Returns the parts other than waiting, in the order of time."""
    ends = {name: phase.ended for name, phase in lease.phases.items()}
    begun = {name: phase.started for name, phase in lease.phases.items()}
    saved = ends.get("collect") or begun.get("destroy") or lease.ended
    periods: list[Period] = []
    for number, attempt in lease.step.attempts.items():
        own, following = [each for each in digests if each.attempt == number], lease.step.attempts.get(number + 1)
        is_known_to_have_trained = attempt.had_started and (attempt.ended or lease.completed("train"))
        if own or is_known_to_have_trained:
            periods += _of_an_attempt(attempt, own, following, attempt.ended or saved or now(), ends.get("train"))
    if saved and not lease.step_key.step:
        periods.append(("deleting", saved, now()))
    return [each for each in periods if each[1] < each[2]]


def _of_an_attempt(
    attempt: Attempt, digests: Sequence[Digest], following: Attempt | None, until: datetime, trained: datetime | None
) -> Iterator[Period]:
    def latest(times: Sequence[float], not_before: datetime) -> datetime:
        """The ranks wait for each other. Their clocks may be off, so the lease's times bound them."""
        return min(max(datetime.fromtimestamp(max(times), UTC), not_before), until)

    if digests:
        # Its ranks can be up before the launch is recorded.
        up = latest([each.up for each in digests], datetime.min.replace(tzinfo=UTC))
        is_over = bool(attempt.ended or trained) or all(each.ended for each in digests)
        over = latest([each.seen_until for each in digests], up) if is_over else until
        began = min(over, latest([each.run_began or over.timestamp() for each in digests], up))
    else:
        up, began, over = attempt.started, attempt.started, attempt.ended or trained or until
    kept = over
    if following and following.resume_from is not None and (digests or following.resumes_work_until):
        kept = min(max(following.resumes_work_until or began, began), over)
    yield from [("setup", up, began), ("training", began, kept), ("redone", kept, over)]
    if not attempt.ended:
        yield "saving", over, until


def _gpu_usage(digests: Sequence[Digest]) -> GpuUsage | None:
    parts = []
    for digest in digests:
        hours = max(0, digest.seen_until - (digest.run_began or digest.seen_until)) / 3600
        parts += [
            GpuUsage(
                mean_use_percent=each.use / each.samples,
                peak_memory_mib=each.peak_memory_mib,
                memory_mib=each.memory_total_mib,
                hours=hours,
            )
            for each in digest.totals.values()
            if each.samples
        ]
    return GpuUsage.of_all(parts)


def _of_the_steps(whole: Lease) -> Iterator[tuple[StepLease, Usage]]:
    for name in whole.steps:
        for lease in LeaseStore().trials_of(whole, name):
            is_live = lease.started and not lease.record.ended
            if own := measure(lease) if is_live else lease.step.usage:
                yield lease, own


def _findings_of_the_steps(steps: Sequence[tuple[StepLease, Usage]]) -> list[str]:
    """Returns those of each step. One trial speaks for a sweep: the best if it has any, and else the first that has."""
    chosen: dict[str, list[str]] = {}
    for lease, own in steps:
        _, name, trial = lease.step_key
        if own.findings and (trial == lease.state.best or name not in chosen):
            where = name if trial is None else f"{name}, trial {trial}"
            chosen[name] = [f"{where}: {each}" for each in own.findings]
    return [each for findings in chosen.values() for each in findings]
