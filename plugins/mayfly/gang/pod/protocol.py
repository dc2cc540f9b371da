"""
What the pods and Airflow agree on.

The board is one ConfigMap. Each sidecar writes its rank's report there and reads the others', so the gang stops
itself when a rank fails, also while Airflow is down. Airflow reads it, and may add a request to stop.
"""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path

CODE = Path("/mayfly/code")
SCRIPTS = Path("/mayfly/scripts")
TOOLS = Path("/mayfly/tools")
SHELL = TOOLS / "busybox"
RCLONE = TOOLS / "rclone"
CONTROL = Path("/mayfly/control")  # files by which the sidecar and entrypoint.sh signal each other
WORKDIR_ARCHIVE = CONTROL / "workdir.tar.gz"
RESULTS = Path("/mayfly/results")
WORKDIR = Path("/mayfly/workdir")
STORAGE = Path("/mayfly/storage")  # the run's folder, if the node has it
REMOTE = Path("/mayfly/remote/remote.json")  # else how rclone reaches its bucket, if it has one
SECRETS = Path("/mayfly/secrets")
API_ACCESS = Path("/mayfly/api")

STOP = "stop"  # the board's key; its value is the seconds between SIGTERM and SIGKILL
RELEASE = "release"  # the board's key, once `collect` needs nothing more from the pods
GRACE_AFTER_A_FAILURE = 5
GRACE_WHEN_CANCELLED = 30


@dataclass
class Report:
    ended_at: float | None = None
    exit_code: int | None = None
    step: str = "run"
    stopped: bool = False  # by Mayfly or Kubernetes, so the exit code says nothing about the script
    limit: str | None = None  # the cause, if it was still running when the run reached a cap
    error: str | None = None  # a failure that is not the script's
    last_lines: list[str] = field(default_factory=list)
    saved: bool = False
    held: bool = False  # the pod cannot reach the storage, by design, and keeps its files for `collect`
    save_error: str | None = None
    started_at: float | None = None  # of the script

    @property
    def ended(self) -> bool:
        return self.ended_at is not None

    @property
    def script_failed(self) -> bool:
        return self.ended and (self.exit_code != 0 or self.stopped)

    @property
    def done_saving(self) -> bool:
        return self.saved or self.held or self.save_error is not None

    def to_board(self, rank: int) -> dict[str, str]:
        return {f"rank-{rank}": json.dumps(asdict(self))}


def reports_on(board: Mapping[str, str]) -> dict[int, Report]:
    """A rank appears once it is ready to start."""
    known = {each.name for each in fields(Report)}
    texts = {int(key.removeprefix("rank-")): text for key, text in board.items() if key.startswith("rank-")}
    return {
        rank: Report(**{name: value for name, value in json.loads(text).items() if name in known})
        for rank, text in texts.items()
    }


def grace_if_stopping(board: Mapping[str, str]) -> int | None:
    if STOP in board:
        return int(board[STOP])
    return GRACE_AFTER_A_FAILURE if any(report.script_failed for report in reports_on(board).values()) else None
