"""Works out what is to run again after some of the tasks of a run's steps were cleared."""

from collections.abc import Sequence
from typing import NamedTuple

from airflow.sdk import Context

from mayfly import names
from mayfly.airflow.task_context import run_key
from mayfly.errors import BadInputError
from mayfly.job.steps import StepOutline
from mayfly.lifecycle.pipeline.rerun import KeptStep

_OF_A_CLEARED_TASK = {None, "restarting", "up_for_retry"}


class StepTask(NamedTuple):
    """A task of a step, with the state of each of its instances by trial, or under None if it is not mapped."""

    step: str
    name: str
    states: dict[int | None, str | None]
    is_mapped: bool = False

    @property
    def is_partly_cleared(self) -> bool:
        return not self.states or any(state in _OF_A_CLEARED_TASK for state in self.states.values())

    @property
    def is_cleared(self) -> bool:
        return all(state in _OF_A_CLEARED_TASK for state in self.states.values())


def tasks_of(steps: Sequence[StepOutline], context: Context) -> list[StepTask]:
    """Returns the tasks that train and rank, in their order."""
    ti, key = context["ti"], run_key(context)

    def task(step: str, name: str, *, is_mapped: bool = False) -> StepTask:
        # One at a time, since the answer does not tell trial 1 of `a` from the step `a_1`.
        task_id, index = key.task_id(name), None if is_mapped else key.map_index
        found = ti.get_task_states(dag_id=ti.dag_id, run_ids=[ti.run_id], task_ids=[task_id], map_index=index)
        states = {
            int(instance.rpartition("_")[2]) if is_mapped and instance != task_id else None: state
            for instance, state in found.get(ti.run_id, {}).items()
            if state != "removed"
        }
        return StepTask(step, name, states, is_mapped)

    tasks = []
    for step in steps:
        if step.is_a_sweep:
            tasks.append(task(step.name, names.step_task(step.name), is_mapped=True))
        tasks.append(task(step.name, names.last_task_of(step.name, is_a_sweep=step.is_a_sweep)))
    return tasks


def kept_steps(tasks: Sequence[StepTask]) -> list[KeptStep]:
    """Returns the work that does not run again. Raises BadInputError if the run could not succeed without more."""
    first = next((index for index, task in enumerate(tasks) if task.is_partly_cleared), None)
    if tasks and first is None:
        raise BadInputError("No step was cleared. Clear the one that is to run again, with its downstream tasks.")
    before, after = tasks[:first], tasks[first:]
    unsuccessful = (each for each in before if not each.is_mapped and each.states[None] != "success")
    if stale := next(unsuccessful, None) or next((each for each in after[1:] if not each.is_cleared), None):
        raise BadInputError(
            f"The task `{stale.name}` has to run again, and was not cleared. "
            "Clear the first task that is to run again, with its downstream tasks."
        )
    kept: dict[str, KeptStep] = {}
    for task in (*before, *after[:1]):  # a sweep's trials come before its ranking, which has none
        succeeded = [trial for trial, state in task.states.items() if state == "success"]
        kept.setdefault(task.step, KeptStep(task.step, succeeded, is_whole=task.step != after[0].step))
    return [each for each in kept.values() if each.trials]
