"""
The `provision` task: creates the run's cluster, and waits for its nodes.

The work is in `mayfly.lifecycle.cluster.provision`.
"""

from functools import partial
from typing import Any, cast

from airflow.sdk import Context

from mayfly.airflow.links import RunLink
from mayfly.airflow.operators.base import StoppableOperator
from mayfly.airflow.operators.train import TrainOperator
from mayfly.airflow.task_context import no_retry_on_known_errors, with_connections, working_on_the_run
from mayfly.lifecycle import phases
from mayfly.lifecycle.runtime import Runtime
from mayfly.state.leases import LeaseStore

_GOT_SIGTERM = "the task got SIGTERM."


class ProvisionOperator(StoppableOperator):
    """
    Tries the job's placements in turn, until one has its nodes.

    :param train_task_id: The task that builds the pods, so that the placeholders ask for the nodes that the ranks need.
        It is None with named steps, which ask for their own nodes.
    """

    operator_extra_links = (RunLink(),)
    _runtime: Runtime | None = None

    def __init__(self, *, train_task_id: str | None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.train_task_id = train_task_id

    def operate(self, context: Context) -> None:
        from mayfly.lifecycle.cluster.provision import provision

        self._runtime = Runtime()
        if self.train_task_id:
            train = cast(TrainOperator, self.dag.get_task(self.train_task_id))
            train.render_template_fields(context)
            self._runtime.build_pod = partial(train.build_pod, context)
        with working_on_the_run(context) as run:
            RunLink().show_now(context)
            if LeaseStore().get(run).completed("provision"):  # it was cleared along with another task
                return
            with with_connections(context), no_retry_on_known_errors(), phases.recorded(run, "provision"):
                self.raise_if_stopped()
                provision(run, self._runtime)
                self.raise_if_stopped()

    def on_kill(self) -> None:
        super().on_kill()
        if self._runtime:
            self._runtime.stop(_GOT_SIGTERM)
