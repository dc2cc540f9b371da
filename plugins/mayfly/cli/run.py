"""`mayfly run`: triggers the job's DAG, follows the run, and cancels it on Ctrl-C."""

import os
import secrets
import signal
import time
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path

import psutil

from mayfly import alerts, connections, settings
from mayfly.cli.live import connections_of, run_named
from mayfly.cli.machine import set_up
from mayfly.cli.preempting import Preempter
from mayfly.cli.progress import LogFiles, Progress
from mayfly.cli.project import JOBS, current_project, find_job_file, request_from
from mayfly.cli.summary import show_summary
from mayfly.cli.terminal import on_interrupt, print_error, say
from mayfly.cli.ui import instance_for
from mayfly.errors import AirflowUnavailableError, BadInputError, MayflyError
from mayfly.job import Job
from mayfly.job.steps import have_the_same_tasks, outline_of
from mayfly.lease import Lease
from mayfly.lifecycle import pending_writes
from mayfly.lifecycle.record import RunRecord
from mayfly.lifecycle.request import RunRequest, RunRequestFile
from mayfly.lifecycle.run import repeat
from mayfly.lifecycle.run.resume import check_resumable
from mayfly.names import REAPER_DAG, RunKey
from mayfly.planning import access
from mayfly.planning.discovery import dag_id_for
from mayfly.planning.validation import load_job
from mayfly.records import now
from mayfly.standalone import instance, pauses
from mayfly.standalone.session import Session, airflow_session
from mayfly.state import programs
from mayfly.state.leases import LeaseStore
from mayfly.state.scan_scopes import Recheck
from mayfly.targets.registry import target_of
from mayfly.util import files, processes
from mayfly.util.durations import parse_duration

_PARSE_SECONDS = 120
_LEAVING = "Ctrl-C again leaves that to Airflow."


def run_job(
    name: str | None,
    assignments: Sequence[str],
    target: str | None,
    keep: str | None,
    resume: str | None,
    preempt_after: Sequence[str],
    like: str | None = None,
) -> int:
    """Runs a job on the standalone Airflow, and returns the exit code."""
    request = request_from(assignments, target)
    request.user, earlier = settings.user(), None if like is None else run_named(like)
    if earlier:
        if name not in (None, earlier.job.name):
            raise BadInputError(f"--like: {earlier.run} brings its own job, so leave out {name}.")
        request.like, request.resume = earlier.run, resume and run_named(resume).run
        with connections_of(earlier):
            repeat.check_repeatable(earlier, request.overrides)
        name = str(_file_for_the_dag(earlier))
        if "publish" not in request.overrides:
            say("A repeat does not become the job's latest. `mayfly promote` can make it that afterwards.")
    elif resume is not None:
        name = _inherit_from_earlier_run(run_named(resume), name, request)
    if name is None:
        raise BadInputError("Name a JOB, a run to continue with --resume RUN, or one to repeat with --like RUN.")
    path = find_job_file(name)
    try:
        request.keep = None if keep is None else parse_duration(keep)
    except ValueError as error:
        raise BadInputError(f"--keep: {error}") from None
    load_job(path)  # the DAG is built from the file as it stands, so --set cannot fix it
    if earlier:
        job = repeat.job_like(earlier, request.overrides, request.target)
    else:
        job = load_job(path, request.overrides, request.target)
    preempter = Preempter(preempt_after, job)
    project = path.parents[2] if path.parent.match(str(JOBS)) else current_project()
    on_interrupt()
    began = now()
    try:
        set_up(job)
        if request.resume:
            with connections_of(run_named(request.resume)):
                check_resumable(job, request.resume)
        settings.silence()  # an invalid setting fails here, and not later in a task
        needs_a_sweep = bool(LeaseStore().open() or Recheck.all(lambda _: None))
        with airflow_session(instance_for(project, port=0, runs_schedules=False)) as session:
            dag_id = dag_id_for(path, job.name, session.instance.jobs_folder)
            if dag_id != job.name and (job.publish or not earlier):
                say(
                    f"Another file has the name `{job.name}`, so this one runs as {dag_id}. In one storage they share "
                    f"{job.name}/ and its latest.json; to keep them apart, set `name`.",
                    "yellow",
                )
            _warn_of_another_environment(job)
            # A file outside the jobs folder was linked only just now, so it needs a newer parse.
            _wait_for_dag(session, dag_id, began if path.parent == session.instance.jobs_folder else now())
            if needs_a_sweep and not session.instance.runs_schedules:
                session.api.trigger(REAPER_DAG, f"mayfly__{secrets.token_hex(4)}", {})
            with pauses.unpaused(session.api, dag_id):
                return _Run(session, dag_id, preempter).run_to_end(job, request)
    except KeyboardInterrupt:
        print_error("Interrupted.")
        return 1


def _file_for_the_dag(earlier: Lease) -> Path:
    """Returns a job file whose DAG has the tasks of an earlier run: its own if that still fits, and else a copy."""
    with suppress(BadInputError):
        if earlier.origin.job_file and not earlier.owner.group:
            job = load_job(own := Path(earlier.origin.job_file))
            if job.name == earlier.job.name and have_the_same_tasks(
                *(outline_of(x.all_steps) for x in (job, earlier.job))
            ):
                return own
    copy = repeat.copies() / earlier.run / f"{earlier.job.name}.yaml"
    files.write_atomically(copy, repeat.source_of(earlier).to_yaml())
    return copy


def _inherit_from_earlier_run(earlier: Lease, name: str | None, request: RunRequest) -> str:
    """
    Makes the request resume an earlier run with that run's overrides, and returns the job to run.

    The job file is read as it is now, so that a fixed script is picked up.
    """
    origin, request.resume = earlier.origin, earlier.run
    if name is None and earlier.owner.group and not origin.job_file:
        raise BadInputError(
            f"The job of {earlier.run} is built in the DAG {earlier.owner.dag_id}. Give its task group the override "
            f"`resume`, or name a JOB."
        )
    own = origin.job_file if origin.job_file and Path(origin.job_file).is_file() else earlier.job.name
    if name is None or name == earlier.job.name or str(Path(name).resolve()) == origin.job_file:
        if carried := {key: value for key, value in origin.all_overrides.items() if key not in request.overrides}:
            say(f"As in {earlier.run}: {', '.join(f'{key}={value}' for key, value in carried.items())}")
        request.overrides, request.target = carried | request.overrides, request.target or origin.target
    return name or own


def _warn_of_another_environment(job: Job) -> None:
    """
    Warns if the running Airflow has other credential variables than this shell.

    Connections and secrets are passed with a run, but not the variables that the clouds' libraries and kubectl read by
    themselves.
    """
    names = {name for placement in job.placements for name in target_of(placement).traits.credential_variables}
    if not names or not (supervisor := processes.recorded(instance.pid_file())):
        return
    with suppress(psutil.Error):
        theirs = supervisor.environ()
        if differing := sorted(name for name in names if theirs.get(name) != os.environ.get(name)):
            say(
                f"Airflow was running already, with another {' and '.join(differing)} than this shell, and the run "
                "gets Airflow's. To use yours, start `mayfly ui` again from here, or give the placement a `conn_id`.",
                "yellow",
            )


def _wait_for_dag(session: Session, dag_id: str, since: datetime) -> None:
    """Waits until Airflow has read the file as it is now."""
    deadline, has_asked = time.monotonic() + _PARSE_SECONDS, False
    while time.monotonic() < deadline:
        dag = session.api.get("dags", dag_id)
        if dag and not dag["is_stale"] and datetime.fromisoformat(dag["last_parsed_time"]) > since:
            if "mayfly" not in {tag["name"] for tag in dag["tags"]}:
                raise BadInputError(f"{dag['fileloc']} has a DAG named {dag_id} too. Give the job another `name`.")
            return
        if not has_asked:
            session.api.parse_jobs_soon()
            has_asked = True
        session.raise_if_gone()
        time.sleep(0.2)
    errors = [each["stack_trace"] for each in session.api.get("importErrors")["import_errors"]]
    raise AirflowUnavailableError(
        "\n".join([f"Airflow has not loaded {dag_id}. See its dag-processor's log.", *errors])
    )


class _Run:
    """One run on the standalone Airflow, from its trigger to its summary."""

    def __init__(self, session: Session, dag_id: str, preempter: Preempter) -> None:
        self._session, self._api, self._dag_id, self._preempter = session, session.api, dag_id, preempter
        self._id = f"mayfly__{now():%Y-%m-%dT%H-%M-%S}_{secrets.token_hex(2)}"
        self._progress = Progress(LogFiles(instance.task_logs(dag_id, self._id)))
        self._signals: list[int] = []

    def run_to_end(self, job: Job, request: RunRequest) -> int:
        on_interrupt(lambda received, _: self._signals.append(received))
        conn_ids = access.connection_ids(job) | alerts.connection_ids(job.alerts)
        wanted = [*job.all_secrets, *map(connections.variable_of, conn_ids)]
        from_shell = {name: os.environ[name] for name in wanted if name in os.environ}
        request_file = RunRequestFile(RunKey(self._dag_id, self._id))
        request_file.write(request, from_shell)
        if self._api.get("dags", self._dag_id, "dagRuns", state="running")["total_entries"] >= job.max_active_runs:
            say(f"{job.name} is running already. This run waits for its turn (max_active_runs: {job.max_active_runs}).")
        self._due = datetime.fromisoformat(self._api.trigger(self._dag_id, self._id, {})["run_after"])
        state = self._follow()
        if state is None:
            print_error("Leaving. Airflow finishes the clean-up in the background; `mayfly ls` shows when it is done.")
            return 1
        lease = self._lease()
        if not (lease and lease.holds_a_cluster):  # a destroy that is tried again needs the connections
            request_file.forget_secrets()
        if lease and not lease.closed:
            with connections_of(lease), pending_writes.allowed(lease):
                lease = self._lease()
        if self._progress.refusal:
            raise BadInputError(self._progress.refusal)
        if lease is None or lease.outcome is None:
            what = (
                "was cancelled before anything was created"
                if not lease and (self._signals or not instance.task_logs(self._dag_id, self._id).exists())
                else "ended without a verdict"
            )
            raise MayflyError(f"The run {what}. Its task logs are in {instance.task_logs(self._dag_id, self._id)}.")
        self._preempter.finish()
        folder = "" if lease.outcome == "success" else f", or {instance.task_logs(self._dag_id, self._id)}"
        show_summary(RunRecord.of(lease), f"Task logs: `mayfly ui`{folder}", files_are_here=not lease.job.bucket)
        if lease.outcome == "success" and state != "success":
            raise MayflyError("But Airflow has marked the run as failed. `mayfly ui` shows why.")
        return 0 if lease.outcome == "success" else 1

    def _follow(self) -> str | None:
        """Shows progress until the run ends, and returns its state. Returns None if the user does not wait for that."""
        cancelled = False
        while len(self._signals) < 2:
            self._session.raise_if_gone()
            dag_run = self._api.get("dags", self._dag_id, "dagRuns", self._id)
            self._progress.show_news()
            if self._preempter.is_waiting:
                self._preempter.look(self._lease())
            if dag_run is None or dag_run["state"] in {"success", "failed"}:
                return str(dag_run["state"]) if dag_run else "deleted"
            if self._signals and not cancelled:
                cancelled = self._cancel(only_if_clean=True)
            if cancelled and dag_run["state"] == "queued":
                # It would wait for its turn, perhaps for hours, only to be told that it was cancelled.
                self._api.delete_run(self._dag_id, self._id)
            time.sleep(0.5)
        if not cancelled:
            self._cancel(only_if_clean=False)
        return None

    def _cancel(self, *, only_if_clean: bool) -> bool:
        """Cancels the run and returns True. With `only_if_clean`, returns False while the lease task is at work."""
        # The lease task takes seconds. If interrupted, it could write its lease after the verdict had found none.
        lease_task = self._api.get("dags", self._dag_id, "dagRuns", self._id, "taskInstances", "lease")
        if only_if_clean and lease_task and lease_task["state"] in {"queued", "running"}:
            return False
        why = f"cancelled with {'Ctrl-C' if self._signals[0] == signal.SIGINT else 'SIGTERM'} in `mayfly run`."
        if (lease := self._lease()) and not LeaseStore().request_cancel(lease.run, why):
            say(f"Only the clean-up is left. {_LEAVING}", "yellow")
            return True
        steps = ": the work is saved, and then the cluster is destroyed" if lease else ""
        say(f"Cancelling{steps}. {_LEAVING}", "yellow")
        if not (lease and programs.is_being_created(lease.clusters)):
            self._api.mark_failed(self._dag_id, self._id)
        return True

    def _lease(self) -> Lease | None:
        return LeaseStore().current_and_next_run(RunKey(self._dag_id, self._id), self._due)[0]
