"""Applies a job's `retention`, at most once a day."""

from collections.abc import Iterator
from datetime import timedelta

from mayfly.job.units import size_text
from mayfly.lease import Lease
from mayfly.lifecycle import pruning
from mayfly.reaper.report import Finding
from mayfly.state.leases import LeaseStore
from mayfly.state.retention import RetentionRule
from mayfly.storage.run_storage import is_elsewhere
from mayfly.util.clock import Clock

_BETWEEN_PASSES = timedelta(hours=24)
_SECONDS_OF_A_PASS = 60  # a sweep must not be held up. The next one goes on.


def is_due(rule: RetentionRule, clock: Clock) -> bool:
    return not rule.applied or clock.now() > rule.applied + _BETWEEN_PASSES


def apply(rule: RetentionRule, newest: Lease, clock: Clock, *, dry_run: bool) -> Finding | None:
    if is_elsewhere(newest):
        return None
    began, deadline = clock.now(), clock.monotonic() + _SECONDS_OF_A_PASS
    spared = [each.run for each in LeaseStore().open(lambda _: None)]  # they may end with an earlier time
    leases, sizes = pruning.closed_runs_beside(newest), []
    for lease, only_checkpoints in _due_runs(rule, leases):
        outcome = pruning.prune(lease, only_checkpoints=only_checkpoints, dry_run=dry_run)
        if outcome and outcome.kept_because:
            spared.append(lease.run)
        elif outcome:
            sizes.append(outcome.size)
            if clock.monotonic() > deadline:
                break
    else:
        if leases and rule.retention.files:
            pruning.prune_workdirs(leases, dry_run=dry_run)
        if not dry_run and RetentionRule.find(rule.scope) == rule:  # unless a newer run has changed it meanwhile
            rule.model_copy(update={"applied": began, "spared": spared}).save()
    runs = f"{len(sizes)} old run{'s' * (len(sizes) != 1)}"
    text = f"{size_text(sum(sizes))} of {runs}, by its `retention`." + " (dry run)" * dry_run
    return Finding("pruned", rule.scope, text) if sizes else None


def _due_runs(rule: RetentionRule, leases: list[Lease]) -> Iterator[tuple[Lease, bool]]:
    """Yields each run that has come of age since the last pass, and whether it loses only its checkpoints."""
    for lease in (each for each in leases if rule.scope_of(each) == rule.scope):
        for age, only_checkpoints in ((rule.retention.files, False), (rule.retention.checkpoints, True)):
            if age and lease.ended and pruning.is_older(lease, age):
                if not rule.applied or lease.ended >= rule.applied - age or lease.run in rule.spared:
                    yield lease, only_checkpoints
                break
