"""The `output` task of a task group, which the user's own tasks follow."""

from typing import Any

from airflow.sdk import BaseOperator, Context
from airflow.sdk.exceptions import AirflowFailException

from mayfly.airflow.task_context import current_lease, with_connections


class OutputOperator(BaseOperator):
    """
    Returns the result of a successful run.

    Tasks cannot follow `verdict` itself, since Airflow connects what follows a group to the tasks before its teardowns.
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(multiple_outputs=True, **kwargs)

    def execute(self, context: Context) -> dict[str, Any]:
        from mayfly.lifecycle.publishing import result_of

        with with_connections(context):
            lease = current_lease(context)
        if lease.outcome != "success":  # the tasks before this one were marked by hand
            raise AirflowFailException(lease.cause or f"{lease.run} has no verdict yet. Clear the task `verdict`.")
        return result_of(lease)
