"""Decides whether a failed gang gets another attempt."""

import logging
from collections.abc import Collection
from datetime import datetime

from mayfly.checkpoints.model import has_progressed
from mayfly.errors import ProvisionError, Reason, StockOutError, TrainingError
from mayfly.gang.watch import AttemptResult
from mayfly.lease import Lease
from mayfly.lifecycle import pending_writes
from mayfly.lifecycle.cluster.failover import Failover
from mayfly.names import StepKey
from mayfly.state.leases import LeaseStore, retry_state
from mayfly.util.clock import SYSTEM_CLOCK, Clock

log = logging.getLogger(__name__)

_FALSE_STARTS = 5  # in a row. Something that keeps the pods from ever starting is not a preemption.
_FAULTS_WITHOUT_PROGRESS = 3  # in a row. Good hardware seldom fails that often, so the job may be the cause.
_LOSSES_WITHOUT_PROGRESS = 10  # in a row. A script can bring down its own node.


def record_failure(run: str, result: AttemptResult, clock: Clock = SYSTEM_CLOCK) -> None:
    """
    Records the restart or failover that follows a failed attempt, so that a retried task does it too.

    Raises TrainingError if nothing follows.
    """
    if not result.turned_away:
        _end_attempt(run, result, clock)
        return
    lease = LeaseStore().get(run)
    if (cluster := lease.ready_cluster) and not cluster.failure:  # the same attempt goes to the next placement
        Failover(lease, clock).give_up(cluster, (StockOutError if result.may_pass else ProvisionError)(result.cause))


@retry_state
def _end_attempt(run: str, result: AttemptResult, clock: Clock) -> None:
    pending_writes.apply_pending(run)
    if not _must_record_the_end(LeaseStore().get(run), result, clock):  # this check needs no writable state
        return
    if result.faulty_nodes:
        with LeaseStore().edit(StepKey.parse(run).run) as whole:
            whole.avoid_faulty_nodes(result.faulty_nodes)
    with LeaseStore().edit(run) as lease:
        if not _must_record_the_end(lease, result, clock):
            return
        lease.step.end_attempt(
            clock.now(), result.blame, result.cause, silent_nodes=result.silent_nodes, had_started=result.had_started
        )
        lease.step.record_faulty_nodes(result.faulty_nodes)
    allowed = lease.job.max_restarts_on_errors
    count = f"restart {_errors(lease)} of {allowed} on errors" if result.blame == "error" else "a preemption"
    count = f"without {', '.join(result.faulty_nodes)}" if result.faulty_nodes else count
    log.warning("Attempt %d has ended: %s\nRestarting the gang (%s).", lease.step.attempt, result.cause, count)
    # Airflow keeps only the log of a task's last deferral.
    log.info("Its output stays in `mayfly logs %s --attempt %d`.", lease.step_key.arguments, lease.step.attempt)


def _must_record_the_end(lease: Lease, result: AttemptResult, clock: Clock) -> bool:
    """Returns whether the attempt's end is not in the lease yet. Raises TrainingError if no restart is allowed."""
    if lease.step.is_restart_due:  # a write that only seemed to fail
        return False
    if (objection := why_no_restart(lease, result, clock.now())) is not None:
        raise TrainingError("\n".join(filter(None, [result.cause, objection])), reason=result.reason, rank=result.rank)
    return True


def why_no_restart(lease: Lease, result: AttemptResult, at: datetime) -> str | None:
    """Returns why the gang is not restarted, or None if it is. The text is empty if the cause says it all."""
    if not result.blame or lease.is_stopping:
        return ""
    if result.blame == "error" and _errors(lease) >= (allowed := lease.job.max_restarts_on_errors):
        return f"No restart is left of `max_restarts_on_errors: {allowed}`." if allowed else ""
    recent = [each.had_started for each in lease.step.attempts.values() if each.ended][1 - _FALSE_STARTS :]
    if not result.had_started and len(recent) == _FALSE_STARTS - 1 and not any(recent):
        return f"{_FALSE_STARTS} attempts in a row ended before all their ranks had started."
    return f"No time is left within the run's {lease.limits.cap} to restart." if at >= lease.limits.stop else None


def raise_if_no_progress(lease: Lease, checkpoints: Collection[str]) -> None:
    """
    Raises TrainingError if many attempts in a row were preempted without storing a new checkpoint.

    Call it after an attempt, with the ids of all checkpoints that are stored by then.
    """
    faults = list(lease.step.attempts.values())[-_FAULTS_WITHOUT_PROGRESS:]
    are_all_faults = sum(bool(each.faulty_nodes) for each in faults) == _FAULTS_WITHOUT_PROGRESS
    if are_all_faults and not has_progressed(faults[0].resume_from or (), checkpoints):
        raise TrainingError(
            f"{faults[-1].cause}\n{len(faults)} attempts in a row met a hardware fault before they had stored a "
            "checkpoint. Have those GPUs reset or replaced, or train at another placement.",
            reason=Reason.HARDWARE,
        )
    losses = [each for each in lease.step.attempts.values() if each.ended_by == "preemption"][
        -_LOSSES_WITHOUT_PROGRESS:
    ]
    if len(losses) == _LOSSES_WITHOUT_PROGRESS and not has_progressed(losses[0].resume_from or (), checkpoints):
        raise TrainingError(
            f"{losses[-1].cause}\n{len(losses)} attempts in a row lost a rank before they had stored a checkpoint. "
            "Save more often, and check that the script does not exhaust its node or signal its own container.",
            reason=Reason.PREEMPTED,
        )


def _errors(lease: Lease) -> int:
    return sum(each.ended_by == "error" for each in lease.step.attempts.values())
