"""The work of the `train` task: keeps a gang running until the step has succeeded or has failed for good."""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from mayfly.causes import describe
from mayfly.errors import LaunchRejectedError, MayflyError, ProvisionError, StateError, TrainingError, UnreachableError
from mayfly.gang.base import Gang
from mayfly.gang.watch import AttemptResult, GangWatch
from mayfly.lifecycle import phases
from mayfly.lifecycle.pipeline import nodes
from mayfly.lifecycle.runtime import MustWait, Runtime
from mayfly.lifecycle.step import restart_policy
from mayfly.lifecycle.step.launch import running_gang
from mayfly.lifecycle.step.lookup import current_gang
from mayfly.names import StepKey
from mayfly.state.leases import LeaseStore

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Waiting:
    """The gang is running. The caller must wait for the attempt to end, and call `reconcile` with its result."""


@dataclass(frozen=True)
class Succeeded:
    """Every rank has succeeded."""


@dataclass(frozen=True)
class Failed:
    """No further attempt follows. The lease has the cause, and the gang has been asked to stop."""

    message: str
    error: BaseException


Follow = Callable[[Gang[Any], Runtime], AttemptResult | None]


def follow_to_the_end(gang: Gang[Any], runtime: Runtime) -> AttemptResult | None:
    return poll(gang.watch(), runtime)


def poll(watch: GangWatch[Any], runtime: Runtime, until: Callable[[], bool] = lambda: False) -> AttemptResult | None:
    """Polls until the attempt ends, and returns its result. Returns None if `until` holds before that."""
    while (result := watch.poll()) is None:
        runtime.raise_if_stopped()
        if until():
            break
        runtime.clock.sleep(watch.pause)
    return result


def reconcile(
    run: str, runtime: Runtime, result: AttemptResult | None = None, follow: Follow = follow_to_the_end
) -> Waiting | Succeeded | Failed:
    """
    Launches the run's gang or finds it again, and restarts it for as long as the restart policy allows.

    Whatever it raises is worth a retry, which goes on from what the lease says. Every other failure is `Failed`.

    :param run: The run's name, or the key of a named step or a trial.
    :param result: How the current attempt has ended, if somebody else has followed it.
    :param follow: Waits for a running gang's result. It returns None to leave that to somebody else.
    """
    gang: Gang[Any] | None = None
    try:
        while not _has_succeeded(run, result, runtime):
            gang = None  # its cluster may be given up
            try:
                gang = running_gang(run, runtime)
                result = follow(gang, runtime)
            except LaunchRejectedError as error:
                result = AttemptResult(str(error), turned_away=True)
            except (ProvisionError, UnreachableError, TrainingError) as error:
                if isinstance(error, StateError) or not _was_displaced(run, runtime):
                    raise
                result = None
                continue
            if result is None:
                runtime.raise_if_stopped()
                return Waiting()
    except (StateError, MustWait):  # the gang needs no state, so a retry finds it unharmed
        raise
    except BaseException as error:
        if runtime.stopped_because and _can_go_on_restarting(run):
            raise
        return _record_failure(run, error, gang, runtime)
    phases.end(run, "train")
    return Succeeded()


def _has_succeeded(run: str, result: AttemptResult | None, runtime: Runtime) -> bool:
    """Records a failed attempt in the lease. Raises TrainingError if no other may follow it."""
    runtime.raise_if_stopped()
    if result is None:
        return False
    if result.cause is None:
        log.info("Every rank has succeeded.")
        return True
    if _was_displaced(run, runtime):
        return False
    if (key := StepKey.parse(run)).step and result.turned_away:
        nodes.record_a_rejection(key, result, runtime)
    elif not (key.step and nodes.has_noted_more_time(key, result, runtime)):
        restart_policy.record_failure(run, result, runtime.clock)
    return False


def _was_displaced(run: str, runtime: Runtime) -> bool:
    return bool((key := StepKey.parse(run)).step) and nodes.has_noted_a_displacement(key, runtime)


def _can_go_on_restarting(run: str) -> bool:
    """Returns whether a retry is to finish a restart, which may wait for hours and so must outlive its worker."""
    lease = LeaseStore().get(run)
    awaits_its_nodes = bool(lease.step_key.step) and not lease.step.attempts
    return (lease.step.is_restarting or awaits_its_nodes) and not lease.is_stopping


def _record_failure(run: str, error: BaseException, gang: Gang[Any] | None, runtime: Runtime) -> Succeeded | Failed:
    lease = phases.end(run, "train", error)
    if lease.taken_over and lease.completed("train") and not runtime.stopped_because:
        log.info("Every rank had succeeded, and the run was finished without this task: %s", lease.taken_over)
        return Succeeded()
    if gang or lease.step.has_an_open_attempt:  # whose launch may have got half way
        with suppress(MayflyError):  # `collect` asks again
            (gang or current_gang(lease, runtime)).request_stop(lease.job.stop_grace_seconds)
    return Failed(lease.taken_over or describe(error), error)
