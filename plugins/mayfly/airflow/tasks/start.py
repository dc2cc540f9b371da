"""lease: checks the input, and records the run before anything exists."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from airflow.sdk import Context

from mayfly.airflow.params import overrides_from
from mayfly.airflow.tasks.cluster import ClusterOperator
from mayfly.airflow.tasks.common import final_when_explained, handoff, resolve_secrets, rounds, with_connections
from mayfly.errors import BadInputError, MayflyError
from mayfly.job import Job
from mayfly.lease import LeaseStore
from mayfly.lifecycle import opening, phases, verdict
from mayfly.lifecycle.admission import admit
from mayfly.lifecycle.collecting import collect


class LeaseOperator(ClusterOperator):
    def __init__(self, *, job_file: str | None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.job_file = job_file

    def operate(self, context: Context) -> str:
        earlier, run = rounds(context)
        with with_connections(context), final_when_explained():
            if earlier and not earlier.closed:
                self._end_earlier_round(earlier.run)
            job = self._job(context)
            resolve_secrets(job.secrets, context)
            opening.open_run(opening.new_lease(job, run, context["dag_run"].dag_id, context["dag_run"].run_id))
        return run

    def _job(self, context: Context) -> Job:
        if self.job_file is None:
            raise BadInputError("The job's file is gone. Put it back, and start the job again.")
        path, request = Path(self.job_file), handoff(context).request()
        from_conf = overrides_from(context["dag_run"].conf or {}, admit(path, request.overrides, request.target))
        return admit(path, request.overrides | from_conf, request.target)

    def _end_earlier_round(self, run: str) -> None:
        """The run was cleared while it was live. From now on, its tasks see only the new round."""
        with LeaseStore().edit(run) as lease:
            lease.cancelled = "cleared in Airflow while it was running."
        try:
            with suppress(MayflyError), phases.recorded(run, "collect"):
                collect(run, self.raise_if_stopped)
        finally:
            self.destroy(run)
        verdict.decide(run, {})
