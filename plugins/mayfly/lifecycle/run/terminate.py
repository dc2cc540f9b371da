"""
Ends a run in place of its DAG, which may be dead, paused or still running.

It does the work of the DAG's own `collect`, `destroy` and `verdict`.
"""

import logging
from collections.abc import Callable
from datetime import timedelta
from functools import partial

from mayfly.causes import Cause, describe
from mayfly.errors import MayflyError, NoRoomError, PodsUnreachableError, StateError, StoppedError, UnreachableError
from mayfly.lease import Lease
from mayfly.lifecycle import pending_writes, phases
from mayfly.lifecycle.cluster.destroy import destroy
from mayfly.lifecycle.request import RunRequestFile
from mayfly.lifecycle.run import verdict
from mayfly.lifecycle.step.collect import advice_without_room, collect, collect_with_retries
from mayfly.lifecycle.step.lookup import current_gang, unrecorded_result
from mayfly.stacks import Engine
from mayfly.state.leases import LeaseStore
from mayfly.storage.run_storage import is_elsewhere
from mayfly.util import background
from mayfly.util.clock import SYSTEM_CLOCK, Clock

log = logging.getLogger(__name__)

_RETRY_PERIOD = timedelta(minutes=30)  # for pods or a storage that do not answer
_LEAST_TIME_TO_SAVE = timedelta(seconds=90)


def begin_termination(
    run: str,
    cause: Cause,
    *,
    saving: bool = True,
    unless: Callable[[Lease], bool] = lambda _: False,
    clock: Clock = SYSTEM_CLOCK,
) -> bool:
    """
    Records the takeover, after which the run creates nothing. Returns False if the run is left alone.

    `unless` is called under the lease's lock, and can call the takeover off.
    """
    store = LeaseStore()
    result = unrecorded_result(store.get(run)) if saving else None
    with store.edit(run) as lease:
        if lease.closed or unless(lease):
            return False
        if result and not lease.has_ended("train"):
            lease.end_phase("train", clock.now(), result.failure)
        lease.take_over(cause, clock.now())
    return True


def stop_training(run: str) -> bool:
    """Asks the gangs of a run that has been taken over to stop now. Returns False if one could not be reached."""
    whole = LeaseStore().get(run)
    try:
        for lease in [LeaseStore().step_of(whole, key) for key in whole.running_keys] if whole.steps else [whole]:
            if lease.ready_cluster and lease.step.has_an_open_attempt:
                current_gang(lease).request_stop(lease.job.stop_grace_seconds)
    except MayflyError as error:
        log.warning("The ranks of %s train on until the reaper stops them: %s", run, error)
        return False
    return True


def finish_termination(run: str, engine: Engine, *, saving: bool = True, clock: Clock = SYSTEM_CLOCK) -> Lease:
    """
    Saves the run's work, destroys its cluster, and returns the closed lease.

    The run succeeds if all its ranks had succeeded and its files check out. Whatever this raises, it can be called
    again.
    """
    lease, failure = LeaseStore().get(run), None
    is_in_retry_period = lease.outcome is None and clock.now() < (lease.taken_over_at or lease.created) + _RETRY_PERIOD
    if saving and "train" in lease.phases and not lease.completed("collect") and _may_have_work(lease):
        seconds = max(lease.limits.destroy - clock.now(), _LEAST_TIME_TO_SAVE).total_seconds()
        work = partial(collect_with_retries, run, partial(collect, run, engine.raise_if_stopped, clock))
        failure = background.failure_within(seconds, work)
    if isinstance(failure, StoppedError | StateError):
        raise failure
    is_within_the_cap = clock.now() < lease.limits.destroy
    if isinstance(failure, PodsUnreachableError) and is_in_retry_period and is_within_the_cap:
        raise UnreachableError(f"{failure}\nThe cluster stays for up to 30 minutes, as its pods may hold unsaved work.")
    if isinstance(failure, NoRoomError) and is_within_the_cap:
        raise UnreachableError(f"{failure}\n{advice_without_room(lease)}")
    if failure:
        log.warning("Not all the work of %s was saved: %s", run, describe(failure))
    with phases.recorded(run, "destroy"):
        destroy(run, engine)
    _record_now(lease, clock)  # without the state's locks, a verdict here could race with the DAG's
    may_retry = clock.now() < lease.deadline
    is_worth_a_retry = is_in_retry_period or (isinstance(failure, UnreachableError) and may_retry)
    if failure and is_worth_a_retry and lease.completed("train") and lease.outcome is None:
        raise UnreachableError(f"Its cluster is gone and its ranks succeeded, but its files are unchecked: {failure}")
    return verdict.decide(run, None, may_retry=may_retry and saving)


def _record_now(lease: Lease, clock: Clock) -> None:
    """
    Writes any pending writes to the state, and then the takeover again.

    Pending writes are dropped if somebody else has changed the lease, but the reason for the takeover must not be.
    """
    if pending_writes.are_in_use():
        pending_writes.record_now(lease)
        with LeaseStore().edit(lease.run) as stored:
            if lease.takeover and not stored.closed:
                stored.take_over(lease.takeover, clock.now())


def forget_secrets(lease: Lease) -> None:
    """Deletes the secrets that `mayfly run` left for the run, unless it was cleared and a rerun needs them."""
    if lease.owner.key not in {each.owner.key for each in LeaseStore().open(lambda _: None)}:
        RunRequestFile.of(lease).forget_secrets()


def must_be_saved_elsewhere(lease: Lease) -> bool:
    """Returns whether the run has work to save, and its storage is a folder on another machine."""
    return "train" in lease.phases and lease.outcome is None and is_elsewhere(lease)


def _may_have_work(lease: Lease) -> bool:
    may_yet_succeed = lease.completed("train") and lease.outcome is None
    return bool(lease.ready_cluster) or not lease.has_ended("collect") or may_yet_succeed
