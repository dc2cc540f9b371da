"""
The two tasks around a sweep's trials: one lists them, and one decides the sweep's outcome.

The work is in `mayfly.lifecycle.pipeline.conclude`.
"""

import logging
from functools import partial
from typing import Any

from airflow.sdk import Context
from airflow.sdk.exceptions import AirflowFailException, AirflowSkipException

from mayfly import alerts
from mayfly.airflow.links import RunLink
from mayfly.airflow.operators.base import StoppableOperator
from mayfly.airflow.task_context import current_lease, with_connections, working_on_the_run
from mayfly.job.matrix import variables_text
from mayfly.job.steps import JobStep
from mayfly.lifecycle.runtime import Runtime
from mayfly.state import heartbeats
from mayfly.state.leases import LeaseStore
from mayfly.util.text import without_controls

log = logging.getLogger(__name__)

_LONGEST_LABEL = 200  # Airflow stores 250 characters


def labels_of(step: JobStep) -> list[str]:
    """Returns the name under which Airflow shows each trial."""
    labels = (f"{trial}: {variables_text(step.variables(trial))}" for trial in range(step.trial_count or 1))
    return [without_controls(" ".join(each.split()))[:_LONGEST_LABEL] for each in labels]


class _OfASweep(StoppableOperator):
    def __init__(self, *, step: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.step = step


class TrialListOperator(_OfASweep):
    """Returns a label for each of the sweep's trials, over which Airflow maps their task."""

    def operate(self, context: Context) -> list[str]:
        lease = current_lease(context)
        if self.step not in lease.steps:  # it was added to the job's file after this run had begun
            return ["none"]
        return labels_of(lease.job.step_named(self.step))


class SweepOperator(_OfASweep):
    """Ranks the trials once all have ended, and fails unless the sweep has succeeded. Returns the best one's number."""

    operator_extra_links = (RunLink(),)
    _runtime: Runtime | None = None

    def operate(self, context: Context) -> int | None:
        from mayfly.lifecycle.pipeline.conclude import finish_sweep

        self._runtime = Runtime()
        with working_on_the_run(context) as run, with_connections(context), heartbeats.beating(run):
            if self.step not in (lease := LeaseStore().get(run)).steps:
                return None
            if lease.current_step != self.step and not lease.steps[self.step].outcome:
                raise AirflowSkipException(f"The step `{lease.current_step}` has not succeeded.")
            state = finish_sweep(run, self.step, self._runtime, partial(alerts.notify_no_room, run)).steps[self.step]
        if state.outcome != "success":
            raise AirflowFailException("\n".join(each.text for each in state.causes))
        return state.best

    def on_kill(self) -> None:
        super().on_kill()
        if self._runtime:
            self._runtime.stop("the task got SIGTERM.")
