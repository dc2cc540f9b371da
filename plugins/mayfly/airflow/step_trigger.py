"""The trigger that waits for a named step's turn or nodes in Airflow's triggerer."""

import json
import time
from collections.abc import AsyncIterator, Collection
from functools import partial
from typing import Any

from airflow.sdk.execution_time.task_runner import RuntimeTaskInstance
from airflow.triggers.base import BaseTrigger, TriggerEvent

from mayfly.airflow.connections import in_airflow
from mayfly.airflow.task_context import ENDED_STATES, alert_on_refused_login, states_of_trials
from mayfly.airflow.trigger import in_a_thread
from mayfly.causes import describe
from mayfly.errors import StateError, StoppedError
from mayfly.lifecycle.pipeline import waiting
from mayfly.lifecycle.request import RunRequestFile
from mayfly.lifecycle.runtime import Runtime
from mayfly.names import StepKey
from mayfly.state.leases import LeaseStore
from mayfly.util import files

_SECONDS_BETWEEN_LOOKS_AT_AIRFLOW = 20
_AT_WORK = {"queued", "running", "deferred"}
# By DAG run and task: when one of its triggers last asked, and the trials that were not at work then.
_looks: dict[tuple[str, ...], tuple[float, set[int]]] = {}


class StepTrigger(BaseTrigger):
    """
    Fires when a trial has its turn, or a step's request for nodes has an answer.

    :param key: The step or the trial.
    :param pods: As JSON, a placeholder before and after the operator has built it. The triggerer has no operator, and
        makes the same changes to the placeholders that it creates.
    """

    def __init__(self, key: str, pods: str | None = None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.key, self.pods = key, pods

    def serialize(self) -> tuple[str, dict[str, Any]]:
        return f"{__name__}.StepTrigger", {"key": self.key, "pods": self.pods}

    async def run(self) -> AsyncIterator[TriggerEvent]:
        build_pod = partial(with_the_same_changes, *json.loads(self.pods)) if self.pods else _leave_it_to_a_worker
        runtime = Runtime(build_pod=build_pod, is_only_watching=True)
        failure = await in_a_thread(partial(self._wait, runtime), partial(runtime.stop, "the wait was stopped."))
        yield TriggerEvent({"run": self.key, "waited": True, "unreachable": failure})

    def _wait(self, runtime: Runtime) -> str | None:
        """Returns why this process cannot do the waiting, if it cannot."""
        key, has_read = StepKey.parse(self.key), False
        try:
            files.ensure_a_temporary_folder()
            lease, has_read = LeaseStore().get(key.run), True
            with in_airflow(RunRequestFile.of(lease)), alert_on_refused_login(key.run):
                waiting.wait(key, runtime, self._needs_a_look)
        except StoppedError:
            return None
        except Exception as error:
            is_an_outage = has_read and isinstance(error, StateError)  # which a worker finds too, and defers again
            return None if is_an_outage else describe(error)
        return None

    def _needs_a_look(self, running: Collection[int]) -> bool:
        """
        Returns whether a trial that has its turn has lost its task, or cannot get one of Airflow's places for it.

        Waking one waiting task settles the first, and frees a place for the second.
        """
        ti: Any = self.task_instance
        asked_at, was_idle = _looks.setdefault(where := (ti.dag_id, ti.run_id, ti.task_id), (time.monotonic(), set()))
        if time.monotonic() < asked_at + _SECONDS_BETWEEN_LOOKS_AT_AIRFLOW:
            return False
        for stale in [each for each, look in list(_looks.items()) if time.monotonic() > look[0] + 600]:
            _looks.pop(stale, None)
        _looks[where] = time.monotonic(), was_idle
        states = states_of_trials(RuntimeTaskInstance, ti, running)
        idle = {trial for trial, state in states.items() if state not in _AT_WORK}
        _looks[where] = time.monotonic(), idle
        return bool(idle & was_idle) or not ENDED_STATES.isdisjoint(states.values())


def _leave_it_to_a_worker(pod: dict[str, Any]) -> dict[str, Any]:
    raise StoppedError("only a worker can build this pod.")


def with_the_same_changes(before: Any, after: Any, other: Any) -> Any:
    """Returns `other` with the changes that made `after` of `before`. Where `other` differs from `before`, it wins."""
    if other == before:
        return after
    if not all(isinstance(each, dict) for each in (before, after, other)):
        return other
    kept = {key: value for key, value in after.items() if key in other or key not in before}
    own = {key: value for key, value in other.items() if value != before.get(key)}
    return kept | {key: with_the_same_changes(before.get(key), after.get(key), value) for key, value in own.items()}
