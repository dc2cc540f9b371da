"""
What `mayfly run` adds to a run: its overrides, and secrets and connections from its own environment.

They go by file, not in the run's conf. A conf is shown in the UI, and whoever may trigger a DAG can write one;
that must not be enough to change a job's commands or to name other secrets.
"""

import json
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, suppress
from datetime import datetime
from pathlib import Path

from mayfly import settings
from mayfly.errors import RecordError
from mayfly.job.units import Duration
from mayfly.lease import Lease
from mayfly.names import RunKey
from mayfly.records import NewField, Record, now
from mayfly.util import files


class RunRequest(Record):
    """The options of `mayfly run` that change a run."""

    additions = (NewField(path="like", default=None, version=1), NewField(path="user", default=None, version=1))

    overrides: dict[str, str] = {}
    target: str | None = None
    keep: Duration | None = None
    resume: str | None = None
    like: str | None = None
    user: str | None = None  # who ran the command. Airflow sees only its own login.


class Failures(Record):
    """The failures of tasks that could not be recorded in the state."""

    causes: list[tuple[datetime, str]]


class RunRequestFile:
    """The files in MAYFLY_HOME for one run: its request, its secrets and its unrecorded failures."""

    def __init__(self, key: RunKey) -> None:
        stem: Path = settings.home() / "handoff" / key.digest(length=24)
        self._request, self._secrets = stem.with_suffix(".json"), stem.with_suffix(".secrets")
        self._failures = stem.with_suffix(".failures")

    @classmethod
    def of(cls, lease: Lease) -> "RunRequestFile":
        return cls(lease.owner.key)

    def write(self, request: RunRequest, secrets: Mapping[str, str]) -> None:
        """Writes the request and the secrets, for the run's tasks to read."""
        if request != RunRequest():
            files.write_atomically(self._request, request.to_json())
        if secrets:
            files.write_atomically(self._secrets, json.dumps(secrets))

    def request(self) -> RunRequest:
        return RunRequest.parse(self._request.read_bytes(), self._request) if self._request.exists() else RunRequest()

    def secrets(self) -> dict[str, str]:
        return dict(json.loads(self._secrets.read_text())) if self._secrets.exists() else {}

    def forget_secrets(self) -> None:
        with suppress(OSError):
            self._secrets.unlink()

    def note_a_failure(self, cause: str) -> None:
        """Records that Airflow gave up a task while the state was down. The run must then be recorded as failed too."""
        with suppress(OSError):
            files.write_atomically(self._failures, Failures(causes=[*self._noted(), (now(), cause)]).to_json())

    def failure_of(self, lease: Lease) -> str | None:
        """Returns the first such failure since this lease was created."""
        return next((cause for at, cause in self._noted() if at >= lease.created), None)

    def forget_failures(self) -> None:
        with suppress(OSError):
            self._failures.unlink()

    def _noted(self) -> list[tuple[datetime, str]]:
        with suppress(OSError, RecordError):
            return Failures.parse(self._failures.read_bytes(), self._failures).causes
        return []


Connections = Callable[[RunRequestFile | None], AbstractContextManager[None]]  # makes a run's connections available
