"""The trigger that waits for a named step's turn or nodes in Airflow's triggerer."""

import json
from collections.abc import AsyncIterator
from functools import partial
from typing import Any

from airflow.triggers.base import BaseTrigger, TriggerEvent

from mayfly.airflow import trial_tasks
from mayfly.airflow.connections import in_airflow
from mayfly.airflow.task_context import alert_on_refused_login
from mayfly.airflow.trigger import in_a_thread
from mayfly.causes import describe
from mayfly.errors import StateError, StoppedError
from mayfly.lifecycle.pipeline import waiting
from mayfly.lifecycle.request import RunRequestFile
from mayfly.lifecycle.runtime import Runtime
from mayfly.names import StepKey
from mayfly.state.leases import LeaseStore
from mayfly.util import files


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
                waiting.wait(key, runtime, partial(trial_tasks.one_has_ended_or_idles, self.task_instance))
        except StoppedError:
            return None
        except Exception as error:
            is_an_outage = has_read and isinstance(error, StateError)  # which a worker finds too, and defers again
            return None if is_an_outage else describe(error)
        return None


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
