"""Lets a sweep's triggers notice a trial whose task is in trouble. They share one look at Airflow among them."""

import time
from collections.abc import Callable, Collection
from typing import Any

from airflow.sdk.execution_time.task_runner import RuntimeTaskInstance

from mayfly.airflow.task_context import ENDED_STATES, states_of_trials

_SECONDS_BETWEEN_LOOKS, _SECONDS_REMEMBERED = 20, 600
_AT_WORK = {"queued", "running", "deferred"}
# By question, DAG run and task: when one of its triggers last asked, and the trials that were not at work then.
_looks: dict[tuple[str, ...], tuple[float, set[int]]] = {}


def one_has_ended(ti: Any, running: Callable[[], Collection[int]]) -> bool:
    """Returns whether a trial that has its turn has lost its task. Any other trial's task can end it in its place."""
    states, _ = _look("ended", ti, running)
    return not ENDED_STATES.isdisjoint(states)


def one_has_ended_or_idles(ti: Any, running: Collection[int]) -> bool:
    """Also returns True if such a trial cannot get one of Airflow's places. Waking a waiting task frees one."""
    states, idles = _look("idle", ti, lambda: running)
    return idles or not ENDED_STATES.isdisjoint(states)


def _look(question: str, ti: Any, running: Callable[[], Collection[int]]) -> tuple[list[str | None], bool]:
    """Returns the tasks' states, and whether one has idled since the last look. It is empty until a look is due."""
    where = question, ti.dag_id, ti.run_id, ti.task_id
    asked_at, was_idle = _looks.setdefault(where, (time.monotonic(), set()))
    if time.monotonic() < asked_at + _SECONDS_BETWEEN_LOOKS:
        return [], False
    for stale in [each for each, look in list(_looks.items()) if time.monotonic() > look[0] + _SECONDS_REMEMBERED]:
        _looks.pop(stale, None)
    _looks[where] = time.monotonic(), was_idle
    states = states_of_trials(RuntimeTaskInstance, ti, running())
    idle = {trial for trial, state in states.items() if state not in _AT_WORK}
    _looks[where] = time.monotonic(), idle
    return list(states.values()), bool(idle & was_idle)
