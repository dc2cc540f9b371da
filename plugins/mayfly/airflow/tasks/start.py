"""lease: checks the input, and records the run before anything exists."""

from pathlib import Path
from typing import Any

from airflow.sdk import Context

from mayfly.airflow.params import overrides_from
from mayfly.airflow.tasks.cluster import ClusterOperator
from mayfly.airflow.tasks.common import final_when_explained, handoff, resolve_secrets, rounds, with_connections
from mayfly.errors import BadInputError
from mayfly.job import Job
from mayfly.lease import Origin
from mayfly.lifecycle import opening, resuming
from mayfly.lifecycle.admission import admit


class LeaseOperator(ClusterOperator):
    def __init__(self, *, job_file: str | None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.job_file = job_file

    def operate(self, context: Context) -> str:
        earlier, run = rounds(context)
        with with_connections(context), final_when_explained():
            if earlier and not earlier.closed:
                self._end_earlier_round(earlier.run)
            job, origin = self._job(context)
            resolve_secrets(job.secrets, context)
            dag_run, keep = context["dag_run"], handoff(context).request().keep
            lease = opening.new_lease(job, run, dag_run.dag_id, dag_run.run_id, keep, origin)
            resuming.check(lease.job, origin.resumes)
            opening.open_run(lease)
        return run

    def _job(self, context: Context) -> tuple[Job, Origin]:
        if self.job_file is None:
            raise BadInputError("The job's file is gone. Put it back, and start the job again.")
        path, request = Path(self.job_file), handoff(context).request()
        from_conf = overrides_from(context["dag_run"].conf or {}, admit(path, request.overrides, request.target))
        overrides = request.overrides | from_conf
        origin = Origin(job_file=self.job_file, overrides=overrides, target=request.target, resumes=request.resume)
        return admit(path, overrides, request.target), origin

    def _end_earlier_round(self, run: str) -> None:
        """The run was cleared while it was live. From now on, its tasks see only the new round."""
        from mayfly.lifecycle import takeover

        if takeover.begin(run, "cleared in Airflow while it was running."):
            takeover.finish(run, self.engine)
