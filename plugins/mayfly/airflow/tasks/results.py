"""collect and verdict."""

import logging

from airflow.sdk import Context
from airflow.sdk.exceptions import AirflowFailException

from mayfly.airflow.stoppable import StoppableOperator
from mayfly.airflow.tasks.common import (
    current_run,
    final_when_explained,
    handoff,
    rounds,
    warn_of_a_failed_try,
    with_connections,
)
from mayfly.errors import UnreachableError
from mayfly.lifecycle import phases, verdict
from mayfly.lifecycle.collecting import collect
from mayfly.storage.run_files import layout_of

log = logging.getLogger(__name__)


class CollectOperator(StoppableOperator):
    def operate(self, context: Context) -> None:
        run = current_run(context)
        with with_connections(context), final_when_explained(UnreachableError), phases.recorded(run, "collect"):
            try:
                collect(run, self.raise_if_stopped)
            except UnreachableError as error:
                warn_of_a_failed_try(context, self.retries, error)
                raise


class VerdictOperator(StoppableOperator):
    def operate(self, context: Context) -> str:
        ti = context["ti"]
        states = ti.get_task_states(dag_id=ti.dag_id, run_ids=[ti.run_id])[ti.run_id]
        lease = rounds(context)[0]
        # A closed lease under a failed lease task is an earlier round's.
        if lease is None or (lease.closed and states.get("lease") != "success"):
            handoff(context).forget_secrets()
            raise AirflowFailException("The run was refused or cancelled before anything was created: see `lease`.")
        with with_connections(context):
            lease = verdict.decide(lease.run, states, may_retry=ti.try_number <= ti.max_tries)
        if lease.closed:  # until then, a destroy that is tried again needs them
            handoff(context).forget_secrets()
        if lease.outcome != "success":
            raise AirflowFailException(lease.cause)
        if faults := verdict.faults(lease, states):  # a task of a green run was cleared, and has failed since
            raise AirflowFailException("\n".join(faults))
        log.info("Every rank succeeded, the artifacts are verified and the cluster is gone.")
        return layout_of(lease).root
