"""Ends named steps and trials: saves their files, frees their nodes, and decides their outcomes."""

import logging
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from mayfly.causes import Cause, describe, headline
from mayfly.errors import MayflyError, NoRoomError, Reason, StateError, StoppedError, StorageError, UnreachableError
from mayfly.lease import Lease
from mayfly.lifecycle import phases, usage
from mayfly.lifecycle.pipeline import nodes, ranking
from mayfly.lifecycle.run import finalize
from mayfly.lifecycle.runtime import Runtime
from mayfly.lifecycle.step import gate
from mayfly.lifecycle.step.collect import Alert, collect, collect_once_there_is_room, collect_with_retries
from mayfly.lifecycle.step.lookup import current_gang, unrecorded_result
from mayfly.names import StepKey
from mayfly.state import locks
from mayfly.state.leases import LeaseStore
from mayfly.step_lease import StepLease
from mayfly.storage.run_storage import RunStorage
from mayfly.util.clock import Clock

log = logging.getLogger(__name__)

OF_A_STOP = {Reason.CANCELLED, Reason.REAPED, Reason.TASK_KILLED}
_KILLED = Cause(reason=Reason.TASK_KILLED, text="its task was killed, or marked by hand, before it could finish.")


def finish(key: StepKey, runtime: Runtime, alert: Alert, *, may_retry: bool = False) -> StepLease:
    """
    Ends a step or a trial, whose training is stopped if it has not ended, and returns it with its outcome.

    :param may_retry: Whether a store that is down raises, rather than fail a step that is otherwise successful.
    """
    if (lease := _stop(LeaseStore().get_step(key), runtime.clock)).whole.closed:
        return lease
    if not lease.closed and not lease.has_ended("collect"):
        work = partial(collect_once_there_is_room, str(key), runtime.raise_if_stopped, alert, runtime.clock)
        _collect(key, partial(collect_with_retries, str(key), work), raises=(StateError, StoppedError))
    lease = _conclude(key, runtime, may_retry)
    if key.trial is None:
        with LeaseStore().edit(key.run) as whole:
            whole.conclude_step(key.step, lease.causes, runtime.clock.now())
    return lease


def finish_sweep(run: str, step: str, runtime: Runtime, alert: Alert) -> Lease:
    """Decides a sweep's outcome once all its tasks have ended, and returns the run's lease with it."""
    leases = LeaseStore()
    if (whole := leases.get(run)).current_step != step or whole.steps[step].outcome:
        return whole
    for trial in [_stop(each, runtime.clock) for each in _unfinished(whole, step)]:
        finish(trial.step_key, runtime, alert)
    trials = leases.trials_of(leases.get(run), step)
    ranking.report(trials)
    causes, best = ranking.outcome_of(trials)
    with leases.edit(run) as whole:
        if whole.is_stopping and any(each.outcome != "success" for each in trials):  # so none is known to be the best
            causes = [whole.cancellation or whole.takeover or _KILLED]
        whole.conclude_step(step, causes, runtime.clock.now(), best)
    return whole


def collect_steps(whole: Lease, raise_if_stopped: Callable[[], None], clock: Clock) -> None:
    """
    Ends whatever step is unfinished when the run is cleaned up.

    An error that is worth another try is raised, after all other trials have been saved.
    """
    step, runtime, leases = whole.current_step, Runtime(clock=clock), LeaseStore()
    if step is None or not whole.steps[step].started or whole.steps[step].outcome:
        return
    unfinished, failures = [_stop(each, clock) for each in _unfinished(whole, step)], []
    for lease in unfinished:
        try:
            if not lease.completed("collect"):
                work = partial(_collect_as_a_phase, lease.key, raise_if_stopped, clock)
                _collect(lease.step_key, work, raises=(UnreachableError, NoRoomError, StoppedError))
            _conclude(lease.step_key, runtime, may_retry=False)
        except (UnreachableError, NoRoomError) as error:
            failures.append(error)
    if failures:
        raise failures[0]
    trials = leases.trials_of(leases.get(whole.run), step)
    causes, best = (trials[0].causes, None) if trials[0].step_key.trial is None else ranking.outcome_of(trials)
    # The best of some trials is not the sweep's best.
    was_cut_short = any(not each.record.ended or each.reason in OF_A_STOP for each in trials)
    if was_cut_short and (not causes or whole.cancellation):
        causes = [whole.cancellation or _KILLED]
    with leases.edit(whole.run) as stored:
        stored.conclude_step(step, causes, clock.now(), best)
    unsaved = (leases.get_step(each.step_key) for each in unfinished)
    if errors := [f"{x.label}: {cause.text}" for x in unsaved if (cause := x.phases["collect"].cause)]:
        raise StorageError("\n".join(errors))


def _collect_as_a_phase(key: str, raise_if_stopped: Callable[[], None], clock: Clock) -> None:
    with phases.recorded(key, "collect"):
        collect(key, raise_if_stopped, clock)


def _collect(key: StepKey, work: Callable[[], None], raises: tuple[type[MayflyError], ...]) -> None:
    """Runs a step's `collect`. Its record has any failure, so only those in `raises` are passed on."""
    try:
        work()
    except raises as error:
        if isinstance(error, StateError | StoppedError):  # so that the next try collects again
            with suppress(StateError):
                phases.begin(str(key), "collect")
        raise
    except Exception as error:
        log.warning("Not all of its work was saved: %s", describe(error))


def _unfinished(whole: Lease, step: str) -> list[StepLease]:
    running = whole.steps[step].running
    trials = LeaseStore().trials_of(whole, step)
    return [each for each in trials if not each.record.ended and (each.started or each.number in running)]


def _stop(lease: StepLease, clock: Clock) -> StepLease:
    """Ends the phase `train` of a step whose task has not, and asks its gang to stop."""
    if lease.closed or lease.has_ended("train"):
        return lease
    result = unrecorded_result(lease)
    with LeaseStore().edit_step(lease.step_key) as stored:
        if not stored.has_ended("train"):
            stored.end_phase("train", clock.now(), result.failure if result else stored.cancellation or _KILLED)
    if lease.step.has_an_open_attempt and not result:
        with suppress(MayflyError):  # `collect` asks again
            current_gang(lease).request_stop(lease.job.stop_grace_seconds)
    return LeaseStore().get_step(lease.step_key)


def _conclude(key: StepKey, runtime: Runtime, may_retry: bool) -> StepLease:
    """Frees the nodes and the turn of a step that has been collected, and only then judges its results."""
    leases = LeaseStore()
    with locks.lock(f"{key}.files", runtime.raise_if_stopped):
        lease = leases.get_step(key)
        is_gone = not lease.kept_until and (lease.closed or _has_cleared_its_gang(lease))
        if not lease.kept_until:
            nodes.release(key, runtime)
        with leases.edit(key.run) as whole:
            whole.end_turn(key)
            whole.record_failover(None if lease.completed("train") else whole.failover)
        if lease.closed:
            return lease
        causes = _judge(lease, may_retry)
        lease.step.record_usage(usage.measure(leases.get_step(key)))  # read again, now that its cost is final
        # Trials do it for themselves, which is sooner than one after another. A step would hold up the next.
        is_finalized = key.trial is not None and is_gone and finalize.has_finalized_a_step(lease)
        with leases.edit_step(key) as stored:
            stored.step.take_results_of(lease.step)
            stored.conclude(causes, runtime.clock.now())
            if is_finalized:
                stored.mark_finalized()
    return leases.get_step(key)


def _has_cleared_its_gang(lease: StepLease) -> bool:
    if not lease.ready_cluster or not (lease.step.attempts or lease.record.request):
        return True
    if lease.whole.ending:  # it goes with the cluster
        return False
    try:
        current_gang(lease).clear()
    except MayflyError as error:
        log.warning("Its pods could not be removed, and stay until the cluster goes: %s", headline(str(error)))
        return False
    return True


def _judge(lease: StepLease, may_retry: bool) -> list[Cause]:
    """Returns why the step has failed, and puts its metrics and its gate's results in `lease.step`."""
    trained, collected = (lease.phases[name].cause for name in ("train", "collect"))
    causes = [each for each in (trained, collected and collected.in_phase("collect")) if each]
    try:
        storage = RunStorage(lease)
        faults = finalize.join_artifacts(lease, storage, has_failed=bool(causes))
        causes = [*causes, *(Cause(reason=Reason.STORAGE, text=text) for text in faults)]
        lease.step.record_metrics(gate.last_metrics(lease, storage))
        return causes or gate.missed(lease, storage)
    except MayflyError as error:
        if isinstance(error, UnreachableError | StorageError) and not causes and may_retry:
            raise UnreachableError(str(error)) from error
        return causes or [Cause.of(error)]
