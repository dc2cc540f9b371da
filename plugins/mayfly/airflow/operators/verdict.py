"""
The `verdict` task: decides whether the run succeeded, and then emits the Asset's event or an alert.

The work is in `mayfly.lifecycle.run.verdict`.
"""

import logging
from typing import Any

from airflow.sdk import Asset, Context
from airflow.sdk.exceptions import AirflowFailException, AirflowSkipException

from mayfly import alerts, names
from mayfly.airflow.job_source import JobSource
from mayfly.airflow.links import RunLink, airflow_url
from mayfly.airflow.operators.base import StoppableOperator
from mayfly.airflow.skips import was_skipped_by_the_dag
from mayfly.airflow.task_context import (
    current_and_next_run,
    request_file,
    run_key,
    with_connections,
)
from mayfly.causes import describe
from mayfly.lease import Lease
from mayfly.lifecycle import pending_writes
from mayfly.lifecycle.phases import PHASES
from mayfly.state.leases import LeaseStore
from mayfly.storage.run_storage import layout_of

log = logging.getLogger(__name__)


class VerdictOperator(StoppableOperator):
    """
    Fails unless the run succeeded, which sets the DAG run's state.

    Returns the run's location in storage.

    :param source: Where the job comes from. It says whom to alert if the run has no lease.
    :param asset: The Asset that gets an event when the run succeeds.
    """

    operator_extra_links = (RunLink(),)

    def __init__(self, *, source: JobSource, asset: Asset, **kwargs: Any) -> None:
        super().__init__(outlets=[asset], **kwargs)
        self.source, self.asset = source, asset

    def operate(self, context: Context) -> str:
        from mayfly.lifecycle.publishing import result_of
        from mayfly.lifecycle.record import RunRecord
        from mayfly.lifecycle.run import verdict

        ti, key = context["ti"], run_key(context)
        with with_connections(context):
            try:
                states = _task_states(ti, key, lease := current_and_next_run(context)[0])
                # If the lease task failed, a closed lease is from before the DAG run was cleared.
                if lease is None or (lease.closed and states.get("lease") != "success"):
                    lease = None
                else:
                    with pending_writes.allowed(lease, may_exist=not lease.closed):
                        lease = verdict.decide(lease.run, states, may_retry=ti.try_number <= ti.max_tries)
            except Exception as error:
                if ti.try_number > ti.max_tries:
                    self._alert_without_a_lease(context, describe(error), is_refusal=False)
                raise
            if lease:
                ti.xcom_push(names.RECORD_XCOM, RunRecord.of(lease).to_json())
                alerts.notify_run_ended(lease)
            elif states.get("lease") == "failed":
                why = ti.xcom_pull(task_ids=key.task_id("lease"), key=names.REFUSAL_XCOM, map_indexes=key.map_index)
                self._alert_without_a_lease(context, why or "The task `lease` failed: see its log.", is_refusal=True)
            alerts.notify_budgets()
        # A retried destroy and the reaper need the secrets until the stored lease is closed.
        if lease is None or (lease.closed and LeaseStore().get(lease.run).closed):
            request_file(context).forget_secrets()
        if lease is None and key.group and self._was_never_due(context, states["lease"]):
            raise AirflowSkipException("The tasks before this group did not let it start, so nothing was created.")
        if lease is None:
            raise AirflowFailException("The run was refused or cancelled before anything was created: see `lease`.")
        if lease.outcome != "success":
            raise AirflowFailException(lease.cause)
        if faults := verdict.faults(lease, states):  # a task of a successful run was cleared, and then failed
            raise AirflowFailException("\n".join(each.text for each in faults))
        who = "step" if lease.steps else "rank"
        log.info("Every %s succeeded, the artifacts are verified and the cluster is gone.", who)
        if lease.job.publish:
            context["outlet_events"][self.asset].extra = result_of(lease)
        else:
            ti.task.outlets = []  # Airflow emits an event for each outlet of a task that succeeds
            log.info("It is not published. `mayfly promote %s` makes it the job's latest.", lease.run)
        return layout_of(lease).root

    def _was_never_due(self, context: Context, state_of_the_lease: str | None) -> bool:
        """Returns whether a branch or an earlier failure has kept the group from starting."""
        if state_of_the_lease != "skipped":
            return state_of_the_lease == "upstream_failed"
        return was_skipped_by_the_dag(self.dag.get_task(run_key(context).task_id("lease")), context["ti"])

    def _alert_without_a_lease(self, context: Context, cause: str, *, is_refusal: bool) -> None:
        key, url = run_key(context), airflow_url()
        alerts.notify_run_without_lease(key, self.source.alerts(), cause, url and key.page(url), is_refusal=is_refusal)


def _task_states(ti: Any, key: names.RunKey, lease: Lease | None) -> dict[str, str | None]:
    """Returns the states of the run's other tasks, by the names of their phases."""
    steps = lease.job.all_steps if lease else []
    training = [names.last_task_of(each.name, is_a_sweep=bool(each.matrix)) for each in steps] or ["train"]
    ids = {name: key.task_id(name) for name in (*PHASES, *training)}
    states = ti.get_task_states(
        dag_id=ti.dag_id, run_ids=[ti.run_id], task_ids=list(ids.values()), map_index=key.map_index
    )
    suffix = f"_{key.map_index}" * (key.map_index >= 0)
    found = {name: states.get(ti.run_id, {}).get(task_id + suffix) for name, task_id in ids.items()}
    train = next((found[name] for name in training if found[name] != "success"), "success")
    return {name: found[name] for name in PHASES} | {"train": train}
