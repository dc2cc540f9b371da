"""
The `collect` task: gets every rank's files into storage, and verifies them.

The work is in `mayfly.lifecycle.step.collect`.
"""

from functools import partial

from airflow.sdk import Context

from mayfly import alerts
from mayfly.airflow.links import RunLink
from mayfly.airflow.operators.base import StoppableOperator
from mayfly.airflow.task_context import (
    cleaning_up,
    no_retry_on_known_errors,
    warn_of_a_failed_try,
)
from mayfly.errors import UnreachableError
from mayfly.lifecycle import phases


class CollectOperator(StoppableOperator):
    """Collects the run's files. Airflow retries it if the cluster or the storage is unreachable."""

    operator_extra_links = (RunLink(),)

    def operate(self, context: Context) -> None:
        from mayfly.lifecycle.step.collect import collect_once_there_is_room

        with (
            cleaning_up(context, after="train") as run,
            no_retry_on_known_errors(UnreachableError),
            phases.recorded(run, "collect"),
        ):
            try:
                collect_once_there_is_room(run, self.raise_if_stopped, partial(alerts.notify_no_room, run))
            except UnreachableError as error:
                warn_of_a_failed_try(context, self.retries, error)
                raise
