"""Applies a job's `retention`, at most once a day."""

from datetime import timedelta

from mayfly.job.units import size_text
from mayfly.lease import Lease
from mayfly.lifecycle import pruning
from mayfly.reaper.report import Finding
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
    leases, deadline = pruning.closed_runs_beside(newest), clock.monotonic() + _SECONDS_OF_A_PASS
    done: dict[str, int] = {}
    for lease in leases:
        ages = ((False, rule.retention.files), (True, rule.retention.checkpoints))
        only_checkpoints = next((only for only, age in ages if age and pruning.is_older(lease, age)), None)
        outcome = (
            None
            if only_checkpoints is None
            else pruning.prune(lease, only_checkpoints=only_checkpoints, dry_run=dry_run)
        )
        if outcome and not outcome.kept_because:
            done[lease.run] = outcome.size
            if clock.monotonic() > deadline:
                break
    else:
        if leases and rule.retention.files:
            pruning.prune_workdirs(leases, dry_run=dry_run)
        if not dry_run and rule.is_current():  # unless a newer run has changed it meanwhile
            rule.model_copy(update={"applied": clock.now()}).save()
    text = f"{size_text(sum(done.values()))} of {len(done)} old runs, by its `retention`." + " (dry run)" * dry_run
    return Finding("pruned", rule.job_folder, text) if done else None
