"""
`mayfly run --airflow`: runs a job on a team's Airflow, using only its REST API.

The run uses that Airflow's job file and secrets, not this machine's.
"""

import getpass
import json
import os
import re
import secrets
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from mayfly import names
from mayfly.cli.progress import LogsByApi, Progress
from mayfly.cli.summary import show_summary
from mayfly.cli.terminal import on_interrupt, print_error, say
from mayfly.errors import AirflowUnavailableError, BadInputError, MayflyError
from mayfly.job import nearest
from mayfly.lifecycle.record import RunRecord
from mayfly.records import now
from mayfly.standalone.client import AirflowApi


def run_remotely(url: str, job: str, form_values: Mapping[str, str]) -> int:
    """Triggers and follows a run, and returns the exit code. `form_values` are fields of the job's trigger form."""
    on_interrupt()
    try:
        api = connect(url)
        conf = _conf(form_values, _dag(api, job)["params"])
    except KeyboardInterrupt:
        print_error("Interrupted.")
        return 1
    return _RemoteRun(api, job).run_to_end(conf)


def connect(url: str) -> AirflowApi:
    url = url.strip().rstrip("/")
    if "@" in url:
        raise BadInputError("--airflow: leave the login out of the URL. Set MAYFLY_AIRFLOW_USER and _PASSWORD.")
    try:
        parts = urlsplit(url)
        is_a_url = parts.scheme in {"http", "https"} and parts.hostname and parts.port != 0
    except ValueError:
        is_a_url = False
    if not is_a_url:
        raise BadInputError(f"--airflow: {url!r} is not a URL. Write it as in https://airflow.example.com.")
    token, user, password = (os.environ.get(f"MAYFLY_AIRFLOW_{name}", "") for name in ("TOKEN", "USER", "PASSWORD"))
    token = token.strip()
    if why := AirflowApi(url, token=token).why_not_up():  # a company's proxy guards this route too
        advice = "Check the URL, and behind a company's login also MAYFLY_AIRFLOW_TOKEN."
        raise AirflowUnavailableError(f"No Airflow 3 answers at {url} ({why}). {advice}")
    if not token and sys.stdin.isatty():
        user = user or input("Airflow user: ")
        password = password or getpass.getpass(f"Password of {user}: ")
    if not (token or (user and password)):
        raise BadInputError("Set MAYFLY_AIRFLOW_USER and MAYFLY_AIRFLOW_PASSWORD, or MAYFLY_AIRFLOW_TOKEN.")
    return AirflowApi(url, user, password, token=token, is_remote=True)


def _dag(api: AirflowApi, job: str) -> Any:
    if "/" in job or Path(job).suffix.lower() in {".yaml", ".yml"}:
        raise BadInputError(f"Airflow at {api.url} runs its own job files, not {job}. Deploy it, and give its name.")
    dag = api.get("dags", job, "details")
    if not dag or dag["is_stale"] or "mayfly" not in {tag["name"] for tag in dag["tags"]}:
        jobs = [each["dag_id"] for each in api.get("dags", tags="mayfly", limit=100)["dags"]]
        hint = f"Did you mean `{meant}`?" if (meant := nearest(job, jobs)) else f"Jobs: {', '.join(jobs) or 'none'}."
        raise BadInputError(f"Airflow at {api.url} has no job `{job}`. {hint}")
    if not dag["params"]:
        raise BadInputError(f"The file of {job} is broken or gone there. Airflow's import errors say why.")
    if dag["is_paused"]:
        raise BadInputError(f"{job} is paused, so its run would not start. Unpause it at {api.url}, with its schedule.")
    return dag


def _conf(form_values: Mapping[str, str], params: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the DAG run's conf, with each value checked and converted by its field in the trigger form."""
    conf: dict[str, Any] = {}
    for key, text in form_values.items():
        if key not in params:
            meant = f"envs.{key}" if f"envs.{key}" in params else nearest(key, params)
            hint = f"Did you mean `{meant}`?" if meant else "Change anything else in its job file."
            raise BadInputError(f"{key}: on a remote Airflow a run can set only {', '.join(params)}. {hint}")
        schema = params[key]["schema"]
        conf[key] = text
        if text not in schema.get("enum", [text]):
            raise BadInputError(f"{key}: the job has no `{text}`. Choose one of: {', '.join(schema['enum'])}.")
        if not re.search(schema.get("pattern", ""), text):
            raise BadInputError(f"{key}: {text!r} is not a duration. Give it a unit, as in 90m or 6h.")
        if "string" not in schema["type"]:
            with suppress(ValueError):  # Airflow then says which type it wants
                conf[key] = json.loads(text.lower().removeprefix("$") or "null", parse_constant=str)
    return conf


class _RemoteRun:
    """One run on a remote Airflow, from its trigger to its summary."""

    def __init__(self, api: AirflowApi, dag_id: str) -> None:
        self._api, self._dag_id = api, dag_id
        self._id = f"mayfly__{now():%Y-%m-%dT%H-%M-%S}_{secrets.token_hex(2)}"
        self._path = ("dags", dag_id, "dagRuns", self._id)
        self._page = names.RunKey(dag_id, self._id).page(api.url)
        self._progress = Progress(LogsByApi(api, dag_id, self._id))
        self._interrupts = 0

    def run_to_end(self, conf: Mapping[str, Any]) -> int:
        on_interrupt(lambda *_: setattr(self, "_interrupts", self._interrupts + 1))
        due = datetime.fromisoformat(self._api.trigger(self._dag_id, self._id, conf)["run_after"])
        say(f"Started on the remote Airflow: {self._page}")
        try:
            state = self._follow(names.run_name(self._dag_id, self._id, due))
        except AirflowUnavailableError as error:
            raise AirflowUnavailableError(f"{error} The run goes on there.") from None
        if state is None:
            print_error("Leaving. Airflow finishes the clean-up.")
            return 1
        if self._progress.refusal:
            raise BadInputError(self._progress.refusal)
        if (text := self._xcom("verdict", names.RECORD_XCOM)) is None:
            unknown = "was cancelled before anything was created" if self._interrupts else "ended without a verdict"
            raise MayflyError(self._xcom("lease", names.REFUSAL_XCOM) or f"The run {unknown}. See {self._page}")
        record = RunRecord.parse(text, "The run's record")
        show_summary(record, f"Logs and curves: {self._page}", files_are_here=False)
        if record.outcome == "success" and state != "success":
            raise MayflyError("But Airflow has marked the run as failed. Its page shows why.")
        return 0 if record.outcome == "success" else 1

    def _follow(self, run: str) -> str | None:
        """Shows progress until the run ends, and returns its state. Returns None if the user does not wait for that."""
        cancelled, queued_polls = False, 0
        while self._interrupts < 2:
            began = time.monotonic()
            dag_run = self._api.get(*self._path)
            self._progress.show_news()
            if dag_run is None or dag_run["state"] in {"success", "failed"}:
                return str(dag_run["state"]) if dag_run else "deleted"
            if self._interrupts and not cancelled:
                cancelled = self._cancel(run, only_if_clean=True)
            if cancelled and dag_run["state"] == "queued":
                return None
            if (queued_polls := queued_polls + (dag_run["state"] == "queued")) == 10:
                say("The run is still queued: another run of the job is live, or no scheduler is running.")
                queued_polls += 1
            # The server reads a log from its start for every answer, so a long one is asked for less often.
            wake_at, interrupts = began + min(60, max(1, 5 * (time.monotonic() - began))), self._interrupts
            while time.monotonic() < wake_at and interrupts == self._interrupts:
                time.sleep(0.1)
        if not cancelled:
            self._cancel(run, only_if_clean=False)
        return None

    def _cancel(self, run: str, *, only_if_clean: bool) -> bool:
        """Cancels the run and returns True. With `only_if_clean`, returns False while the lease task is at work."""
        # The lease task takes seconds. If interrupted, it could write its lease after the verdict had found none.
        lease_task = self._api.get(*self._path, "taskInstances", "lease")
        if only_if_clean and lease_task and lease_task["state"] in {"queued", "running"}:
            return False
        if (message := self._api.cancel(run)) is None:
            self._api.mark_failed(self._dag_id, self._id)
        say(f"{message or 'Cancelling.'} Ctrl-C again leaves that to Airflow.", "yellow")
        return True

    def _xcom(self, task: str, key: str) -> str | None:
        entry = self._api.get(*self._path, "taskInstances", task, "xcomEntries", key)
        return str(entry["value"]) if entry else None
