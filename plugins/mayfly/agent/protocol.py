"""
The paths, keys and records that the pods and Airflow share.

The status store is one ConfigMap, or a folder in storage. Each sidecar writes its rank's status there and reads the
others', so the gang stops itself when a rank fails, even while Airflow is down. Airflow reads it too, and may add a
request to stop.
"""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from mayfly.checkpoints.model import known_fields
from mayfly.checkpoints.selection import Retention

ROOT = Path(os.environ.get("MAYFLY_RANK_ROOT", "/mayfly"))  # set where a rank is not a pod
CODE = ROOT / "code"
SCRIPTS = ROOT / "scripts"
TOOLS = ROOT / "tools"
SHELL = TOOLS / "busybox"
RCLONE = TOOLS / "rclone"
# These two are in memory, so that a rank can still report and upload when its node's disk is full or read-only.
CONTROL = ROOT / "control"  # files by which the sidecar and entrypoint.sh signal each other
PIPES = CONTROL / "pipes"  # a subfolder: in a sticky one, such as a tmpfs, users may be denied each other's pipes
PROBES = CONTROL / "probes"  # a subfolder too, since both containers rename and remove its files
SCRATCH = ROOT / "scratch"  # the sidecar's temporary files
MIRROR = SCRATCH / "results"  # links to the results, if their disk has no room for the last upload's notes
NODE_IPS = CONTROL / "node-ips"  # one a line, by rank
INBOX = ROOT / "inbox"
WORKDIR_ARCHIVE = INBOX / "workdir.tar.gz"
CHECKPOINT_ARCHIVE = INBOX / "checkpoint.tar"  # for a pod that cannot reach the storage
NOT_RECEIVED = CONTROL / "not-received"  # the errno, if an archive could not be written to the disk
HOME = ROOT / "home"  # for a script that does not run as root
RESULTS = ROOT / "results"
WORKDIR = ROOT / "workdir"
STORAGE = ROOT / "storage"  # the run's folder, if the node has it
REMOTE = ROOT / "remote/remote.json"  # otherwise, how rclone reaches the run's bucket, if there is one
SECRETS = ROOT / "secrets"
API_ACCESS = ROOT / "api"

# Keys in the status store.
STOP = "stop"  # its value is the seconds between SIGTERM and SIGKILL
RELEASE = "release"  # set once `collect` needs nothing more from the pods
SAVE_AGAIN = "save-again"  # each new value asks the ranks whose last upload failed for another
ROUND = "round"  # rank 0's request to upload the parts of a checkpoint
STACKS = "stacks"  # each new value asks the ranks for their Python stacks
LAST_STACKS = "last-stacks"  # a rank's request for them, before it stops a gang that does nothing
GRACE_AFTER_A_FAILURE = 5
_BYTES_FOR_STACKS = 120_000  # of all ranks
NO_API = "Mayfly: the cluster's API: "  # marks API errors in the sidecar's log, its only other way to report


@dataclass
class RankStatus:
    """What a rank reports in the status store: how its script started and ended, and whether its files are stored."""

    ended_at: float | None = None
    exit_code: int | None = None
    step: str = "run"
    stopped: bool = False  # by Mayfly or Kubernetes, so the exit code says nothing about the script
    limit: str | None = None  # the cause, if it was still running when the run reached a limit
    limit_reason: str | None = None  # that limit's code, unless it is one of the run's two caps
    hardware_fault: str | None = None  # what is wrong with its node's GPUs
    advice: str | None = None  # the next step, for a known error of the script
    error: str | None = None  # a failure that is not the script's
    last_lines: list[str] = field(default_factory=list)
    saved: bool = False
    held: bool = False  # the pod cannot reach the storage, by design, and keeps its files for `collect`
    save_error: str | None = None
    checkpoints_unlisted: bool = False  # that is the `save_error`, and another upload cannot fix it
    started_at: float | None = None  # of the script
    preempted: bool = False  # Kubernetes ended the pod
    stalled_for: float | None = None
    restored: list[str] = field(default_factory=list)  # the checkpoints' names
    restored_ids: str = ""
    ip: str = ""  # at which the other ranks reach it

    @property
    def ended(self) -> bool:
        return self.ended_at is not None

    @property
    def script_failed(self) -> bool:
        return self.ended and (self.exit_code != 0 or self.stopped or self.error is not None)

    @property
    def done_saving(self) -> bool:
        return self.saved or self.held or self.save_error is not None

    def to_entries(self, rank: int, size: int = 1) -> dict[str, str]:
        """Returns this status as entries of the status store, shortened to fit a gang of `size` ranks."""
        values: dict[str, Any] = asdict(self) | ({"restored": []} if rank else {})  # only rank 0's are shown
        while len(text := json.dumps(values)) > _entry_size_limit(size):
            longest = max(
                ("last_lines", "restored", "error", "save_error"), key=lambda key: len(json.dumps(values[key]))
            )
            if isinstance(value := values[longest], list):
                values[longest] = value[1:]
            else:
                values[longest] = value[: len(value) * 3 // 4]
        return {f"rank-{rank}": text}


@dataclass
class RankHeartbeat:
    """A sidecar's periodic sign of life, with its recent events and checkpoints. It is sent from the very start."""

    at: float = 0.0
    idle: float = 0.0  # seconds without progress
    events: list[tuple[float, str, bool]] = field(default_factory=list)  # when, what, and whether it is a warning
    offer: dict[str, Any] = field(default_factory=dict)  # its inventory of checkpoints
    round: str = ""  # the id of the last checkpoint round that it took part in
    stored: bool = False  # whether it stored its part of that round
    gpu_use: float | None = None  # the mean percentage over the job's window, once that is known

    def to_entries(self, rank: int, size: int = 1) -> dict[str, str]:
        """Returns this heartbeat as entries of the status store, dropping the oldest events to make it fit."""
        values = dict(vars(self))
        values["news"] = values.pop("events")  # the key that released versions use
        while len(text := json.dumps(values, separators=(",", ":"))) > _entry_size_limit(size) and values["news"]:
            values["news"] = values["news"][1:]
        return {f"pulse-{rank}": text}


class Frame(NamedTuple):
    """One line of a Python stack."""

    function: str
    file: str
    line: int

    @property
    def is_the_users(self) -> bool:
        return not re.search(r"-packages/|/lib/python\d|^<frozen", self.file)


class ProcessStack(NamedTuple):
    """The main thread's stack of one or more processes, with the innermost frame first."""

    names: list[str]
    frames: list[Frame]


@dataclass(frozen=True)
class RankStacks:
    """A rank's answer to the request `STACKS` with the value `request`, or with `is_last` to `LAST_STACKS`."""

    request: str
    is_last: bool
    processes: list[ProcessStack]

    def to_entries(self, rank: int, size: int = 1) -> dict[str, str]:
        """Returns this as entries of the status store. To fit, it drops the least telling frames, then processes."""
        names: dict[tuple[Frame, ...], list[str]] = {}
        for each in self.processes:
            names.setdefault(tuple(each.frames), []).extend(each.names)
        whole = sorted(((who, list(frames)) for frames, who in names.items()), key=lambda each: len(each[0]))
        brief = [(who, [*frames[:1], *[x for x in frames[1:] if x.is_the_users][:3]]) for who, frames in whole]
        forms = (whole, *(brief[:count] for count in range(len(brief), -1, -1)))
        texts = (json.dumps([self.request, self.is_last, each], separators=(",", ":")) for each in forms)
        return {f"stacks-{rank}": next(text for text in texts if len(text) <= _BYTES_FOR_STACKS // size)}


def _entry_size_limit(size: int) -> int:
    """Returns the most bytes for one status or heartbeat. A ConfigMap rejects a patch that takes it over 1 MiB."""
    return 900_000 // (2 * size)


def location_variables(results: Path, master_address: str, master_port: str) -> dict[str, str]:
    """Returns the script's environment variables that depend on where its gang runs."""
    return {
        "MAYFLY_OUTPUT_DIR": str(results / "artifacts"),
        "MAYFLY_CHECKPOINT_DIR": str(results / "checkpoints"),
        "MASTER_ADDR": master_address,
        "MASTER_PORT": master_port,
        "PET_MASTER_ADDR": master_address,
        "PET_MASTER_PORT": master_port,
    }


def retention() -> Retention:
    """Returns the job's rules for keeping checkpoints, from the sidecar's environment."""
    keep = os.environ["MAYFLY_KEEP_CHECKPOINTS"]
    return Retention(None if keep == "all" else int(keep), json.loads(os.environ["MAYFLY_ARTIFACT_GLOBS"]))


def heartbeat_interval(size: int) -> float:
    """Returns the seconds between heartbeats. Each rewrites the whole ConfigMap, so a large gang sends fewer."""
    return max(1, size / 8)


def statuses_in(status_store: Mapping[str, str]) -> dict[int, RankStatus]:
    """Returns each rank's status from the status store's entries. A rank appears once it is ready to start."""
    return {rank: RankStatus(**known_fields(RankStatus, values)) for rank, values in _by_rank(status_store, "rank-")}


def heartbeats_in(status_store: Mapping[str, str]) -> dict[int, RankHeartbeat]:
    return {
        rank: RankHeartbeat(**known_fields(RankHeartbeat, values | {"events": values.get("news", [])}))
        for rank, values in _by_rank(status_store, "pulse-")
    }


def stacks_in(status_store: Mapping[str, str]) -> dict[int, RankStacks]:
    return {
        rank: RankStacks(request, is_last, [ProcessStack(who, [Frame(*x) for x in frames]) for who, frames in stacks])
        for rank, (request, is_last, stacks) in _by_rank(status_store, "stacks-")
    }


def gpu_use_in(heartbeats: Iterable[RankHeartbeat | None]) -> float | None:
    """Returns the mean recent use of these ranks' GPUs, or None unless each of them knows its own."""
    uses = [each.gpu_use if each else None for each in heartbeats]
    return None if None in uses or not uses else sum(filter(None, uses)) / len(uses)


def _by_rank(status_store: Mapping[str, str], prefix: str) -> Iterator[tuple[int, Any]]:
    return (
        (int(key.removeprefix(prefix)), json.loads(text))
        for key, text in status_store.items()
        if key.startswith(prefix)
    )


def grace_if_stopping(status_store: Mapping[str, str]) -> int | None:
    """Returns the seconds between SIGTERM and SIGKILL if a stop was requested or a rank failed, otherwise None."""
    if STOP in status_store:
        return int(status_store[STOP])
    return GRACE_AFTER_A_FAILURE if any(report.script_failed for report in statuses_in(status_store).values()) else None


def is_training_over(status_store: Mapping[str, str]) -> bool:
    """Returns whether the gang is stopping, or every rank that has reported has ended. No report means no."""
    ended = [each.ended for each in statuses_in(status_store).values()]
    return grace_if_stopping(status_store) is not None or (bool(ended) and all(ended))
