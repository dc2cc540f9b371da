"""Validates an entry of `file_mounts`: its path in the container, and a `run://` or `step://` source."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import PurePosixPath

SOURCES = "gs://bucket/path, az://account/container/path, s3://bucket/path, run://JOB/latest, step://NAME, or a path"
LATEST = "latest"
DATE = "${MAYFLY_DATE}"  # in a source, it stands for the run's date

_RESERVED_TREES = (
    *("/mayfly", "/proc", "/sys", "/dev", "/run", "/var/run", "/etc"),
    *("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/opt/conda"),
)
_RESERVED = ("/tmp", "/root", "/home")


def overlap(path: str, others: Iterable[str]) -> str | None:
    """Returns the first of `others` that equals the path, contains it or lies inside it."""
    ours = PurePosixPath(path)
    return next(
        (each for each in others if ours.is_relative_to(each) or PurePosixPath(each).is_relative_to(ours)), None
    )


def check_mount_path(text: str) -> str:
    """Returns a container path in its normal form. Raises ValueError if it is invalid or reserved."""
    if not text.startswith("/"):
        raise ValueError(
            f"{text!r} is not an absolute path. The path in the container comes first, as in /data: SOURCE."
        )
    parts = [part for part in text.split("/") if part not in {"", "."}]
    if ".." in parts or re.search(r"[:\x00-\x1f\ud800-\udfff]", text):
        raise ValueError("a path in the container cannot hold `..`, a colon or a control character.")
    path = "/" + "/".join(parts)
    if taken := path if path in _RESERVED else overlap(path, _RESERVED_TREES):
        owner = "Mayfly" if taken == "/mayfly" else "the system"
        raise ValueError(f"{owner} needs {taken}. Choose a path of its own, such as /data.")
    return path


@dataclass(frozen=True)
class RunSource:
    """A `run://` source: the artifacts of a run in the job's storage, or only those below the path `part`."""

    job: str
    run: str
    part: str

    @classmethod
    def parse(cls, url: str) -> "RunSource":
        parts = [part for part in url.strip().partition("://")[2].split("/") if part]
        if len(parts) < 2 or {".", ".."} & set(parts) or not all(re.fullmatch(r"[\w.-]+", each) for each in parts[:2]):
            raise ValueError("write run://JOB/latest or run://JOB/RUN. A path among its artifacts may follow.")
        return cls(parts[0], parts[1], "/".join(parts[2:]))

    def __str__(self) -> str:
        return f"run://{self.job}/{self.run}/{self.part}".removesuffix("/")


@dataclass(frozen=True)
class StepSource:
    """A `step://` source: the artifacts of an earlier step of the run, or only those below the path `part`."""

    step: str
    part: str

    @classmethod
    def parse(cls, url: str) -> "StepSource":
        parts = [part for part in url.strip().partition("://")[2].split("/") if part]
        if not parts or {".", ".."} & set(parts):
            raise ValueError("write step://NAME, with an earlier step's name. A path among its artifacts may follow.")
        return cls(parts[0], "/".join(parts[1:]))

    def __str__(self) -> str:
        return f"step://{self.step}/{self.part}".removesuffix("/")
