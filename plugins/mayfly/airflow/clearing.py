"""
Works out what is to run again after tasks were cleared in Airflow.

Airflow clears `lease` and `provision` along with any task that trains, and in a mapped group those of every index.
"""

from collections.abc import Sequence
from typing import NamedTuple

from airflow.sdk import Context

from mayfly import names
from mayfly.airflow.operators.sweep import labels_of
from mayfly.airflow.task_context import ENDED_STATES, run_key
from mayfly.errors import BadInputError
from mayfly.job import Job
from mayfly.job.steps import ONLY_STEP, StepOutline
from mayfly.lease import Lease
from mayfly.lifecycle.pipeline.rerun import KeptStep

_OF_A_CLEARED_TASK = {None, "restarting", "up_for_retry"}

States = dict[int | None, str | None]  # of a task's instances by trial, or under None if it is not mapped


class StepTask(NamedTuple):
    """A task of a step, with its states in Airflow."""

    step: str
    name: str
    states: States
    is_mapped: bool = False

    @property
    def is_partly_cleared(self) -> bool:
        return not self.states or any(state in _OF_A_CLEARED_TASK for state in self.states.values())


def tasks_of(steps: Sequence[StepOutline], context: Context) -> list[StepTask]:
    """Returns the tasks that train and rank, in their order."""
    tasks = []
    for step in steps or [StepOutline(ONLY_STEP, 0)]:
        if step.is_a_sweep:
            name = names.step_task(step.name)
            tasks.append(StepTask(step.name, name, _states_of(name, context, is_mapped=True), is_mapped=True))
        name = names.last_task_of(step.name, is_a_sweep=step.is_a_sweep)
        tasks.append(StepTask(step.name, name, _states_of(name, context)))
    return tasks


def _states_of(name: str, context: Context, *, is_mapped: bool = False) -> States:
    # One task at a time, since the answer does not tell trial 1 of `a` from the step `a_1`.
    ti, key = context["ti"], run_key(context)
    task_id, index = key.task_id(name), None if is_mapped else key.map_index
    found = ti.get_task_states(dag_id=ti.dag_id, run_ids=[ti.run_id], task_ids=[task_id], map_index=index)
    return {
        int(instance.rpartition("_")[2]) if is_mapped and instance != task_id else None: state
        for instance, state in found.get(ti.run_id, {}).items()
        if state != "removed"
    }


def kept_steps(earlier: Lease, tasks: Sequence[StepTask]) -> list[KeptStep] | None:
    """
    Returns the work that a new run takes from the earlier one, or None if there is to be no new run.

    Raises BadInputError if the earlier run has ended, and a new one could not succeed unless more is cleared.
    """
    first = next((index for index, task in enumerate(tasks) if task.is_partly_cleared), None)
    if first is None:
        return None
    if stale := next((each for index, each in enumerate(tasks) if _has_to_run_again(each, index > first)), None):
        if not earlier.closed:  # as when other trials still train
            return None
        raise BadInputError(
            f"The task `{stale.name}` has to run again, and was not cleared. "
            "Clear the first task that is to run again, with its downstream tasks."
        )
    kept: dict[str, KeptStep] = {}
    for task in tasks[: first + 1]:  # a sweep's trials come before its ranking, and stand for the step
        ended = {trial: state == "success" for trial, state in task.states.items() if state not in _OF_A_CLEARED_TASK}
        kept.setdefault(task.step, KeptStep(task.step, ended, is_whole=task.step != tasks[first].step))
    return [each for each in kept.values() if each.has_succeeded]


def _has_to_run_again(task: StepTask, is_after_a_cleared_one: bool) -> bool:
    usable = [] if is_after_a_cleared_one else ["success", "failed"] if task.is_mapped else ["success"]
    return any(state not in (*_OF_A_CLEARED_TASK, *usable) for state in task.states.values())


def check_the_clean_up(context: Context) -> None:
    """Raises BadInputError unless `destroy` is still to come, since otherwise a new cluster would be left running."""
    if _states_of("destroy", context).get(None) in ENDED_STATES:
        raise BadInputError("The task `destroy` has ended already. Clear `lease` with its downstream tasks.")


def check_the_trials(job: Job, context: Context) -> None:
    """Raises BadInputError if Airflow would map a sweep over other trials than the job's."""
    key = run_key(context)
    for step in (each for each in job.all_steps if each.matrix):
        name = names.trial_list_task(step.name)
        is_cleared = _states_of(name, context).get(None) in _OF_A_CLEARED_TASK
        if not is_cleared and context["ti"].xcom_pull(task_ids=key.task_id(name)) != labels_of(step):
            raise BadInputError(f"The task `{name}` has not listed today's trials. Clear the whole run.")
