"""The work of the task of one named step or trial, from its turn to its outcome."""

import logging
from collections.abc import Callable, Collection
from dataclasses import dataclass

from mayfly.errors import MayflyError, StateError, StoppedError, TrainingError
from mayfly.gang.watch import AttemptResult
from mayfly.lifecycle import phases
from mayfly.lifecycle.pipeline import begin, conclude
from mayfly.lifecycle.runtime import MustWait, Runtime
from mayfly.lifecycle.step.collect import Alert
from mayfly.lifecycle.step.reconcile import Failed, Follow, Succeeded, Waiting, follow_to_the_end, reconcile
from mayfly.names import StepKey
from mayfly.state import store
from mayfly.state.leases import LeaseStore
from mayfly.step_lease import StepLease

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Queued:
    """The step waits for its turn or its nodes. The caller must wait with `waiting`, and call `advance` again."""


@dataclass(frozen=True, kw_only=True)
class Task:
    """
    What only the caller of `advance` knows.

    :param follow: Waits for a running gang's result. See `reconcile`.
    :param may_retry: Whether the task is tried again if this raises.
    :param alert: Tells people that a pod's files fit nowhere.
    :param abandoned: Takes the numbers of trials, and returns those whose task has ended.
    :param starting: Takes the numbers of trials, and returns those whose task has a worker or is about to get one.
    """

    follow: Follow = follow_to_the_end
    may_retry: bool = False
    alert: Alert = lambda cause, advice: None
    abandoned: Callable[[Collection[int]], Collection[int]] = lambda _: ()
    starting: Callable[[Collection[int]], Collection[int]] = lambda _: ()


def advance(
    key: StepKey, runtime: Runtime, task: Task, result: AttemptResult | None = None
) -> Queued | Waiting | Succeeded | Failed:
    """
    Takes a step or a trial as far as it can go now. It is safe to repeat, and to call after any kill.

    :param result: How the current attempt has ended, if somebody else has followed it.
    """
    lease = LeaseStore().get_step(key)
    if not lease.closed and not lease.has_ended("train"):
        try:
            if state := _train(lease, runtime, task, result):
                return state
        except MustWait:
            runtime.raise_if_stopped()
            return Queued()
    runtime.raise_if_stopped()  # a retry saves its work
    lease = conclude.finish(key, runtime, task.alert, may_retry=task.may_retry)
    if lease.outcome == "success":
        return Succeeded()
    return Failed(str(lease.cause), MayflyError(lease.cause))


def _train(lease: StepLease, runtime: Runtime, task: Task, result: AttemptResult | None) -> Waiting | Failed | None:
    """Returns None once the phase `train` has ended."""
    if not lease.started:
        if refusal := _why_it_may_not_begin(lease):
            return Failed(refusal, TrainingError(refusal))
        _wait_for_its_turn(lease, runtime, task)
        try:
            begin.begin(lease.step_key, runtime)
        except MayflyError as error:
            if isinstance(error, StateError) or runtime.stopped_because:
                raise
            phases.end(lease.key, "train", error)
        if LeaseStore().get(lease.key).has_ended("train"):
            return None
    elif result is None:
        _has_ended_abandoned_trials(lease.step_key, lease.state.running, runtime, task)
    state = reconcile(lease.key, runtime, result, task.follow)
    if isinstance(state, Failed) and not isinstance(state.error, MayflyError):
        log.error("Mayfly has failed in an unexpected way.", exc_info=state.error)
    return state if isinstance(state, Waiting) else None


def _why_it_may_not_begin(lease: StepLease) -> str | None:
    again = "To train again, clear the whole run or start a new one."
    if (earlier := lease.whole.current_step) != lease.step_key.step:
        return f"The step `{earlier}` has not succeeded, so this one does not begin. {again}"
    if lease.state.outcome or lease.whole.is_stopping:
        return f"The step or the run has ended without this task. {again}"
    return None


def _wait_for_its_turn(lease: StepLease, runtime: Runtime, task: Task) -> None:
    """Returns once fewer than `max_parallel` trials are ahead. Raises MustWait if somebody else is to wait for that."""
    key, leases = lease.step_key, LeaseStore()
    # The first tasks start together, and the turns are for the lowest numbers, not for the quickest.
    lowest = [trial for trial in range(lease.definition.concurrency) if trial != lease.number]
    first = [] if lease.state.started else sorted([*task.starting(lowest), lease.number])
    with leases.edit(key.run) as whole:
        for trial in () if whole.steps[key.step].started else first:
            whole.join_the_queue(key._replace(trial=trial), runtime.clock.now())
        whole.join_the_queue(key, runtime.clock.now())
    while lease.number in (state := whole.steps[key.step]).queued:
        if whole.is_stopping:
            raise StoppedError("the run is ending, so this trial does not begin.")
        abandoned = _has_ended_abandoned_trials(key, state.running, runtime, task)
        if not abandoned and runtime.patience is not None:
            raise MustWait
        runtime.raise_if_stopped()
        runtime.clock.sleep(0 if abandoned else store.current().poll_seconds)
        whole = leases.get(key.run)


def _has_ended_abandoned_trials(key: StepKey, running: Collection[int], runtime: Runtime, task: Task) -> bool:
    """Ends the other trials that have their turn and no task any more. Returns whether there were any."""
    others = [trial for trial in running if trial != (key.trial or 0)]
    for trial in (abandoned := task.abandoned(others) if others else ()):
        log.info("The task of trial %d has ended, so this one makes sure that its gang has too.", trial)
        conclude.finish(key._replace(trial=trial), runtime, task.alert)
    return bool(abandoned)
