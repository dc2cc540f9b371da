"""Decides whether the reaper ends the run of an open lease, and ends it."""

from contextlib import nullcontext, suppress
from datetime import datetime

from mayfly import settings
from mayfly.causes import Cause
from mayfly.errors import BusyError, ProvisionError, Reason, UnreachableError
from mayfly.lease import Lease
from mayfly.lifecycle import pending_writes
from mayfly.lifecycle.cluster import destroy
from mayfly.lifecycle.run import terminate
from mayfly.lifecycle.step.lookup import gang_of
from mayfly.reaper import orphans
from mayfly.reaper.report import Finding
from mayfly.state import heartbeats, locks
from mayfly.state.heartbeats import Heartbeat
from mayfly.state.leases import LeaseStore
from mayfly.state.stacks import new_engine
from mayfly.targets.registry import target_of
from mayfly.util.clock import Clock
from mayfly.util.durations import duration_text


def reason_to_spare(lease: Lease, heartbeat: Heartbeat | None, clock: Clock) -> str | None:
    """Returns why the run is left alone, judging from the records only. None means that it needs a closer look."""
    if _is_overdue(lease, clock):
        return None
    if where := destroy.owner_host_of(lease):
        return f"its cluster is on {where}, and only a reaper there can see it."
    if terminate.must_be_saved_elsewhere(lease) and clock.now() < lease.deadline:
        return f"its work can be saved only on {lease.owner.host}, so it is left until its deadline."
    if _is_queued(lease, clock):
        return "it has created nothing yet, and may start until its deadline."
    if until := lease.kept_until:
        return f"it is kept for debugging until {until.astimezone():%H:%M %Z}."
    return None if _is_over(lease) or _is_silent(lease, heartbeat, clock) else "its heartbeat is fresh."


def may_have_ended_unrecorded(lease: Lease, heartbeat: Heartbeat | None, clock: Clock) -> bool:
    """
    Returns whether the run may have ended while the state refused all its writes.

    Such a run looks as if it were still queued.
    """
    return _is_queued(lease, clock) and _is_silent(lease, heartbeat, clock)


def reap(run: str, clock: Clock, *, dry_run: bool) -> Finding | None:
    """Ends the run if it is abandoned or overdue. Returns None if somebody else has closed it meanwhile."""
    lease = LeaseStore().get(run)
    with nullcontext(True) if dry_run else pending_writes.allowed(lease) as was_readable:
        if not was_readable and _may_have_been_cleaned_up(lease, clock):
            raise UnreachableError("its cluster is gone, and its storage, which may hold its record, cannot be read.")
        late = None if dry_run else orphans.recheck_unrecorded(lease)
        return _reap(run, dry_run, clock) or late


def _may_have_been_cleaned_up(lease: Lease, clock: Clock) -> bool:
    """
    Returns whether a DAG may have destroyed the cluster while the state refused its writes.

    Waiting for those writes costs nothing.
    """
    cluster = lease.ready_cluster
    is_untouched = "train" in lease.phases and not _is_over(lease) and clock.now() < lease.deadline
    return bool(
        cluster
        and is_untouched
        and not destroy.owner_host_of(lease)
        and not target_of(cluster.placement).exists(cluster)
    )


def _reap(run: str, dry_run: bool, clock: Clock) -> Finding | None:
    store = LeaseStore()
    lease, heartbeat = store.get(run), heartbeats.last(run)
    if lease.closed:
        if not dry_run:
            pending_writes.record_now(lease)
            store.archive(run)
            terminate.forget_secrets(lease)
        return None
    if reason := reason_to_spare(lease, heartbeat, clock):
        return Finding("spared", run, reason)
    destroy.require_this_machine(lease)
    for_its_silence = not _is_overdue(lease, clock) and not _is_over(lease)
    if for_its_silence and (sign := _sign_of_life(lease)):
        return Finding("spared", run, f"Airflow is silent, but {sign}")
    reason = _reason_to_end(lease, heartbeat, clock)
    if dry_run:
        return Finding("due", run, reason)
    if for_its_silence:
        # After an outage of the state, this gives the live tasks time to renew their heartbeat.
        clock.sleep(heartbeats.seconds_between_beats() / 5)

    code = lease.limits.reason if _is_overdue(lease, clock) and not _is_over(lease) else Reason.REAPED
    cause = Cause(reason=code, text=f"ended by the reaper: {reason}")

    def has_come_back(current: Lease) -> bool:
        latest = heartbeats.last(run)  # after any new beat, what the pods said is out of date
        return (for_its_silence and latest != heartbeat) or reason_to_spare(current, latest, clock) is not None

    try:
        with locks.lock(f"{run}.reaping", wait=False):
            if for_its_silence and pending_writes.are_in_use() and _is_being_created(run):
                return Finding("spared", run, "no heartbeat can be written, but a task is creating its cluster.")
            if not terminate.begin_termination(run, cause, unless=has_come_back, clock=clock):
                return Finding("spared", run, "its DAG has taken it up again.")
            outcome = terminate.finish_termination(run, new_engine(), clock=clock).outcome
            terminate.forget_secrets(lease)
    except BusyError:
        return Finding("spared", run, "another reaper, or `mayfly cancel`, is ending it.")
    return Finding("ended", run, f"{reason} Its outcome is: {outcome}.")


def _is_being_created(run: str) -> bool:
    with suppress(BusyError), locks.lock(run, wait=False):
        return False
    return True


def _is_overdue(lease: Lease, clock: Clock) -> bool:
    return lease.holds_a_cluster and clock.now() >= lease.limits.destroy


def _is_queued(lease: Lease, clock: Clock) -> bool:
    """Returns whether the run has a lease and has not started, as when no worker is free. That costs nothing."""
    is_untouched = list(lease.phases) == ["lease"] and not (lease.latest_cluster or lease.is_stopping)
    return is_untouched and lease.completed("lease") and clock.now() < lease.deadline


def _is_over(lease: Lease) -> bool:
    return lease.outcome is not None or lease.taken_over is not None


def _is_silent(lease: Lease, heartbeat: Heartbeat | None, clock: Clock) -> bool:
    return clock.now() >= (heartbeat.until if heartbeat else _last_activity(lease) + settings.silence())


def _last_activity(lease: Lease) -> datetime:
    return max([lease.created, *(phase.ended or phase.started for phase in lease.phases.values())])


def _reason_to_end(lease: Lease, heartbeat: Heartbeat | None, clock: Clock) -> str:
    if _is_over(lease):
        return "the run is over, and its clean-up was not finished."
    if _is_overdue(lease, clock):
        return f"it had reached its {lease.limits.cap}."
    silence = duration_text(clock.now() - (heartbeat.at if heartbeat else _last_activity(lease)))
    state = "its clean-up was not finished" if lease.is_stopping else "no rank was training"
    return f"no task had worked on it for {silence}, and {state}."


def _sign_of_life(lease: Lease) -> str | None:
    """
    Returns a sentence on what the ranks are doing, or None if none is working.

    The pods need no Airflow to train, nor to store their results.
    """
    if lease.steps:
        running = (LeaseStore().step_of(lease, key) for key in lease.running_keys)
        return next(filter(None, (_sign_of_life(each) for each in running if each.step.attempts)), None)
    train = lease.phases.get("train")
    if not lease.ready_cluster or not train or train.ended or lease.is_stopping:
        return None
    if lease.step.is_restart_due:  # only Airflow starts the next
        return None
    try:
        gang = gang_of(lease.key)
        status = gang.status()
    except ProvisionError:
        return None
    except UnreachableError as error:
        cluster = lease.ready_cluster
        if not target_of(cluster.placement).exists(cluster):
            return None
        raise ProvisionError(
            f"Airflow is silent, and the pods cannot be asked, so the run is left until its deadline: {error}"
        ) from None
    if status.cause():
        return None
    if not status.started:
        return "its ranks are starting." if gang.is_starting(status) else None
    return "its ranks are training." if any(rank.is_saving_or_yet_to for rank in status.ranks) else None
