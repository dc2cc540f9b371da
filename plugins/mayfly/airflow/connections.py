"""Where a task, a trigger and a command get their connections."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager
from functools import cache
from pathlib import Path

from mayfly import connections
from mayfly.airflow.standalone import instance
from mayfly.connections import Connection
from mayfly.lifecycle.handoff import Handoff


def in_airflow(handoff: Handoff) -> AbstractContextManager[None]:
    """What `mayfly run` had in its environment comes first, as Airflow's own environment does."""

    def source(conn_id: str) -> Connection | None:
        from airflow import sdk
        from airflow.sdk.exceptions import AirflowNotFoundException
        from airflow.sdk.log import mask_secret

        if found := connections.in_environment(conn_id, handoff.secrets()):
            mask_secret({"password": found.password, **found.extra})
            return found
        try:
            return Connection.parse(conn_id, sdk.Connection.get(conn_id).as_json())
        except AirflowNotFoundException:
            return None

    return connections.coming_from(source)


def in_a_command(handoff: Handoff | None = None) -> AbstractContextManager[None]:
    @cache
    def source(conn_id: str) -> Connection | None:
        variables = {**os.environ, **(handoff.secrets() if handoff else {})}
        stored = (_stored(conn_id, environment) for environment in _airflows())
        return connections.in_environment(conn_id, variables) or next(filter(None, stored), None)

    return connections.coming_from(source)


def _airflows() -> Iterator[dict[str, str]]:
    """The environments of the user's own Airflow, and of the one behind `run` and `ui`."""
    if (home := os.environ.get("AIRFLOW_HOME")) and any(Path(home).glob("*")):  # importing Airflow would fill it
        yield dict(os.environ)
    if instance.database().exists():
        plain = {name: value for name, value in os.environ.items() if not name.startswith("AIRFLOW")}
        secrets = {name: value for name, value in os.environ.items() if name.startswith("AIRFLOW__SECRETS__")}
        yield plain | secrets | {"AIRFLOW_HOME": str(instance.folder())}


def _stored(conn_id: str, environment: dict[str, str]) -> Connection | None:
    """In a process of its own, since importing Airflow takes over the logging and fixes which Airflow it is."""
    command = [sys.executable, "-P", "-m", __name__, conn_id]
    answer = subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    return Connection.parse(conn_id, answer.stdout.splitlines()[-1]) if answer.returncode == 0 else None


if __name__ == "__main__":
    from airflow.models.connection import Connection as Stored

    print(Stored.get_connection_from_secrets(sys.argv[1]).as_json(), file=sys.__stdout__)
