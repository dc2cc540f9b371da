"""Reaches an Airflow that is up already, for the commands that work without one but can do more with it."""

import os
from contextlib import suppress
from datetime import datetime
from typing import TYPE_CHECKING, NamedTuple

from mayfly import settings
from mayfly.errors import MayflyError
from mayfly.standalone import instance
from mayfly.util import processes

if TYPE_CHECKING:
    from mayfly.standalone.client import AirflowApi


class QueuedRun(NamedTuple):
    """A DAG run of a job that waits for its turn, and so has no lease yet."""

    run: str
    job: str
    due: datetime


def running_airflow() -> "AirflowApi | None":
    """Returns the client of the Airflow in MAYFLY_AIRFLOW_URL, or else of this machine's own if that is up."""
    if url := os.environ.get("MAYFLY_AIRFLOW_URL"):
        from mayfly.cli.remote import connect

        return connect(url)
    if not processes.recorded(instance.pid_file()):
        return None
    from mayfly.standalone.client import AirflowApi

    running = instance.Instance.load()
    api = AirflowApi(running.url, instance.USER, instance.password())
    return api if (running.state or str(settings.home())) == settings.state() and not api.why_not_up() else None


def queued_runs() -> list[QueuedRun]:
    """Returns the runs that wait in the running Airflow. It is empty if none can be asked."""
    url, token, user, password = (os.environ.get(f"MAYFLY_AIRFLOW_{x}") for x in ("URL", "TOKEN", "USER", "PASSWORD"))
    if url and not (token or (user and password)):  # which would be asked for
        return []
    with suppress(MayflyError):
        if api := running_airflow():
            return [QueuedRun(x["run"], x["job"], datetime.fromisoformat(x["due"])) for x in api.queued_runs()]
    return []
