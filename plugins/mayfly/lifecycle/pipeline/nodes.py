"""
Gets the nodes for one gang of a named step, on the cluster that all steps share.

A step never gives that cluster up while another trial has nodes on it.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from typing import Any

from mayfly.cluster import Cluster
from mayfly.errors import (
    BadImageError,
    BusyError,
    ProvisionError,
    QuotaError,
    Reason,
    StateError,
    StockOutError,
    StoppedError,
    UnreachableError,
    is_transient,
)
from mayfly.gang.base import Gang
from mayfly.gang.watch import AttemptResult
from mayfly.lease import Lease
from mayfly.lifecycle.cluster.failover import Failover
from mayfly.lifecycle.runtime import MustWait, Runtime
from mayfly.lifecycle.step.lookup import current_gang, pin_image
from mayfly.names import StepKey
from mayfly.planning.limits import limits_from_now
from mayfly.state import locks, store
from mayfly.state.leases import LeaseStore
from mayfly.step_lease import NodeRequest, Refusal, StepLease
from mayfly.targets.registry import target_of

log = logging.getLogger(__name__)

_ERRORS: dict[Refusal, type[ProvisionError]] = {
    "capacity": StockOutError,
    "quota": QuotaError,
    "image": BadImageError,
    "other": ProvisionError,
    "launch": ProvisionError,
}
_MAY_PASS_WITH_ANOTHER_TRIAL = {"capacity", "quota", "launch"}
_PAUSE_AFTER_A_REFUSAL = timedelta(seconds=20)
_SECONDS_BETWEEN_LOOKS_AT_THE_LEASE = 5


def ensure_nodes(key: StepKey, runtime: Runtime) -> None:
    """
    Returns once the step's gang has its nodes, after a failover if need be.

    Raises MustWait if somebody else is to call `wait_for_nodes` first, and ProvisionError if no placement has them.
    """
    while True:
        lease = LeaseStore().get_step(key)
        cluster, request = lease.usable_cluster, lease.record.request
        if lease.is_stopping:
            raise StoppedError("the run is ending. To train again, clear the whole run or start a new one.")
        if not cluster:
            _fail_over(key, runtime)
        elif not request or request.cluster != cluster.name:
            _ask(lease, cluster, runtime)
        elif request.refusal:
            _take_the_refusal(lease, cluster, request, runtime)
        elif request.is_met:
            return
        else:
            wait_for_nodes(key, runtime)


def wait_for_nodes(key: StepKey, runtime: Runtime, until: Callable[[Lease], bool] = lambda _: False) -> None:
    """
    Waits for the answer to the step's open request, and records it. Without one, it waits out a failover.

    :param until: Takes the run's lease now and then, and returns whether to leave the request open and return.
    """
    lease = LeaseStore().get_step(key)
    cluster, request = lease.usable_cluster, lease.record.request
    if not cluster:
        with locks.lock(key.run, runtime.raise_if_stopped):
            return
    if not request or not request.is_open or request.cluster != cluster.name:
        return
    check, gang = _checker(key, cluster, runtime, until), current_gang(lease, runtime)
    outlasts = request.is_behind_others or not Failover(lease.whole, runtime.clock).has_another_than(
        lease.whole.cluster(cluster.name)
    )
    try:
        while request.not_before and runtime.clock.now() < request.not_before:
            check()
            runtime.clock.sleep(store.current().poll_seconds)
        with _one_gang_at_a_time(lease, gang, runtime, check):
            if not request.is_behind_others:  # which may take hours, in which only the others' nodes bill
                _hold(key, cluster, runtime)
            back = gang.await_nodes(check, is_new=request.is_new, outlast_a_stock_out=outlasts)
            pin_image(lease, gang)
            if request.is_behind_others:
                _hold(key, cluster, runtime)
            _record_the_answer(key, request.model_copy(update={"is_met": True}), back)  # for the lock's next holder
    except _WaitIsOver:
        return
    except (ProvisionError, UnreachableError) as error:
        if isinstance(error, StateError) or is_transient(error):
            raise
        if runtime.is_only_watching and not isinstance(error, ProvisionError):
            raise
        with suppress(ProvisionError, UnreachableError):
            gang.stop_awaiting()
        kind = next((kind for kind, each in _ERRORS.items() if isinstance(error, each)), "other")
        _record_the_answer(key, request.model_copy(update={"refusal": kind, "message": str(error)}), [])


def _record_the_answer(key: StepKey, request: NodeRequest, back: list[str]) -> None:
    if back:
        with LeaseStore().edit(key.run) as whole:
            whole.readmit(back)
    with LeaseStore().edit_step(key) as stored:
        stored.readmit(back)
        stored.record_request(request)


def record_a_rejection(key: StepKey, result: AttemptResult, runtime: Runtime) -> None:
    """Ends an attempt that the cluster never started. The next may be on the same cluster, and needs its own name."""
    with LeaseStore().edit_step(key) as lease:
        if lease.step.has_an_open_attempt and lease.record.cluster:
            lease.step.end_attempt(runtime.clock.now(), None, result.cause, silent_nodes=[], had_started=False)
            kind: Refusal = "capacity" if result.may_pass else "launch"
            lease.record_request(NodeRequest(cluster=lease.record.cluster, refusal=kind, message=str(result.cause)))


def has_noted_a_displacement(key: StepKey, runtime: Runtime) -> bool:
    """Ends the open attempt as preempted, if another trial has given up its cluster. Returns whether it has."""
    if not (lease := LeaseStore().get_step(key)).is_displaced or lease.is_stopping:
        return False
    cause = "its cluster was given up for another."
    with LeaseStore().edit_step(key) as lease:
        lease.step.end_attempt(runtime.clock.now(), "preemption", cause, silent_nodes=[], had_started=False)
    log.warning("Attempt %d has ended: %s", lease.step.attempt, cause)
    return True


def has_noted_more_time(key: StepKey, result: AttemptResult, runtime: Runtime) -> bool:
    """
    Ends an attempt that the cost cap has stopped as preempted, if money is left for another. Returns whether it has.

    A gang learns its stop time at its launch, and other trials may have ended early since.
    """
    cluster = (lease := LeaseStore().get_step(key)).usable_cluster
    if (
        result.reason not in (Reason.MAX_COST, Reason.BUDGET)
        or not cluster
        or lease.is_stopping
        or not lease.step.has_an_open_attempt
    ):
        return False
    with LeaseStore().edit(key.run) as whole:
        stored = whole.cluster(cluster.name)
        limits = limits_from_now(whole, stored, runtime.clock)
        unused = lease.limits.destroy - lease.limits.stop  # the time to save, which is no money of the others
        if limits.stop < runtime.clock.now() + unused + target_of(stored.placement).traits.overhead.start:
            return False
        stored.fix_limits(limits)
    cause = "it has used its share of the run's money, of which other trials have left a part."
    with LeaseStore().edit_step(key) as lease:
        lease.step.end_attempt(runtime.clock.now(), "preemption", cause, silent_nodes=[], had_started=True)
    log.warning("Attempt %d has ended: %s\nRestarting the gang.", lease.step.attempt, cause)
    return True


def after_an_attempt(lease: StepLease, runtime: Runtime) -> None:
    """Tells the other trials which nodes the ended attempt has lost. If it had trained, a failover begins anew."""
    has_trained = bool(lease.step.current and lease.step.current.had_started)
    with LeaseStore().edit(lease.run) as whole:
        whole.avoid_nodes(lease.step.excluded_nodes, runtime.clock.now())
        whole.record_failover(None if has_trained else whole.failover)
    with LeaseStore().edit_step(lease.step_key) as stored:
        stored.close_attempt()


def release(key: StepKey, runtime: Runtime) -> None:
    """Stops counting the step's nodes as billing."""
    with LeaseStore().edit(key.run) as whole:
        cost = whole.release_nodes(key, runtime.clock.now())
    if cost:
        with LeaseStore().edit_step(key) as lease:
            lease.add_cost(cost)


def _hold(key: StepKey, cluster: Cluster, runtime: Runtime) -> None:
    """Starts counting the step's nodes as billing."""
    with LeaseStore().edit(key.run) as whole:
        whole.cluster(cluster.name).hold_nodes(key.step, key.trial or 0, runtime.clock.now())


def _ask(lease: StepLease, cluster: Cluster, runtime: Runtime, pause: timedelta | None = None) -> None:
    """Fits the caps to the price of the step's nodes, and records a request for them."""
    key, at = lease.step_key, runtime.clock.now()
    with LeaseStore().edit(key.run) as whole:
        stored = whole.cluster(cluster.name)
        limits = limits_from_now(whole, stored, runtime.clock)
        if at >= limits.stop:
            raise StoppedError(limits.reached, reason=limits.reason)
        stored.fix_limits(limits)
    request = NodeRequest(
        cluster=cluster.name,
        is_new=lease.record.cluster != cluster.name,
        not_before=at + pause if pause else None,
        is_behind_others=bool(pause) or _another_has_nodes(lease, cluster),
    )
    with LeaseStore().edit_step(key) as current:
        current.record_request(request)


def _take_the_refusal(lease: StepLease, cluster: Cluster, request: NodeRequest, runtime: Runtime) -> None:
    """Asks again if another trial's nodes may become free, and otherwise gives the cluster up."""
    assert request.refusal is not None
    release(lease.step_key, runtime)
    may_pass, is_in_use = request.refusal in _MAY_PASS_WITH_ANOTHER_TRIAL, _another_has_nodes(lease, cluster)
    if may_pass and (is_in_use or request.is_behind_others):
        log.warning("%s\nWaiting for the nodes of another trial.", request.message)
        _ask(lease, cluster, runtime, _PAUSE_AFTER_A_REFUSAL if is_in_use else None)
    elif is_in_use:
        raise ProvisionError(request.message, reason=Reason.NO_CLUSTER)
    else:
        with _the_runs_lock(lease.run, runtime):
            whole = LeaseStore().get(lease.run)
            if (stored := whole.cluster(cluster.name)).may_exist and not stored.failure:
                Failover(whole, runtime.clock).give_up(stored, _ERRORS[request.refusal](request.message))


def _another_has_nodes(lease: StepLease, cluster: Cluster) -> bool:
    """Returns whether another trial has all its nodes. One that has only some may never get the rest."""
    for trial in cluster.holders(lease.step_key.step).keys() - {lease.number}:
        with suppress(ProvisionError):  # the cluster has ended
            other = LeaseStore().step_of(lease.whole, lease.step_key._replace(trial=trial))
            gang, request = current_gang(other), other.record.request
            is_placed = other.step.has_an_open_attempt or (request and request.is_met) or not gang.can_be_half_placed
            if is_placed and gang.holds_nodes():
                return True
    return False


def _fail_over(key: StepKey, runtime: Runtime) -> None:
    from mayfly.lifecycle.cluster.provision import replace_failed_cluster  # which imports Pulumi

    release(key, runtime)
    with _the_runs_lock(key.run, runtime):
        replace_failed_cluster(key.run, runtime)


@contextmanager
def _the_runs_lock(run: str, runtime: Runtime) -> Iterator[None]:
    """Holds the lock for creating and destroying the run's clusters, without keeping a worker waiting for it."""
    with ExitStack() as stack:
        try:
            stack.enter_context(locks.lock(run, runtime.raise_if_stopped, wait=runtime.patience is None))
        except BusyError:
            raise MustWait from None
        yield


@contextmanager
def _one_gang_at_a_time(
    lease: StepLease, gang: Gang[Any], runtime: Runtime, check: Callable[[], None]
) -> Iterator[None]:
    """Lets only one of a sweep's gangs wait with a part of its nodes, since two could each lack the other's."""
    with ExitStack() as stack:
        if gang.can_be_half_placed and lease.definition.concurrency > 1:
            gang.stop_awaiting()  # of an earlier wait, which has lost the lock
            release(lease.step_key, runtime)
            stack.enter_context(locks.lock(f"{lease.run}.placing", check))
            _wait_until_the_others_are_placed(lease.step_key, runtime, check)
        yield


def _wait_until_the_others_are_placed(key: StepKey, runtime: Runtime, check: Callable[[], None]) -> None:
    """Waits for the pods of every trial whose nodes have come. Those are free for a moment, when it is launched."""
    cluster = LeaseStore().get(key.run).ready_cluster
    for trial in cluster.holders(key.step) if cluster else ():
        while _is_moving_in(LeaseStore().get_step(key._replace(trial=trial))):
            check()
            runtime.clock.sleep(1)


def _is_moving_in(lease: StepLease) -> bool:
    request = lease.record.request
    if not (request and request.is_met and lease.usable_cluster) or lease.has_ended("train"):
        return False
    return not lease.step.has_an_open_attempt or not all(rank.node for rank in current_gang(lease).status().ranks)


class _WaitIsOver(Exception):
    """The wait's cluster has been given up, the run is ending, or the caller has something else to do."""


def _checker(key: StepKey, cluster: Cluster, runtime: Runtime, until: Callable[[Lease], bool]) -> Callable[[], None]:
    """Returns the function that a wait for nodes calls between its polls, and that raises to end it."""
    began = looked_at = runtime.clock.monotonic()

    def check() -> None:
        nonlocal looked_at
        runtime.raise_if_stopped()
        if runtime.patience is not None and runtime.clock.monotonic() > began + runtime.patience:
            raise MustWait
        if runtime.clock.monotonic() > looked_at + _SECONDS_BETWEEN_LOOKS_AT_THE_LEASE:
            looked_at, whole = runtime.clock.monotonic(), LeaseStore().get(key.run)
            if whole.is_stopping or whole.cluster(cluster.name).failure or until(whole):
                raise _WaitIsOver

    return check
