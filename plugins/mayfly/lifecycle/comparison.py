"""What differs between runs: their settings, code, metrics, time and cost."""

import difflib
import hashlib
import tarfile
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from mayfly.errors import StorageError
from mayfly.job.units import dollars
from mayfly.job.written import keys_of
from mayfly.lease import Lease
from mayfly.lifecycle.phases import PHASES
from mayfly.provenance import masked
from mayfly.storage.run_storage import RunStorage
from mayfly.usage import PARTS
from mayfly.util.text import duration, outcome_word

_LARGEST_TEXT, _MOST_TEXT = 200_000, 50_000_000  # of one file, and of all that are kept in memory
_LINES_OF_A_PATCH = 200

Rows = dict[str, list[str | None]]  # a value for each run, or None where it has none


def compare(leases: Sequence[Lease]) -> dict[str, Rows]:
    """Returns the rows of each section. Settings and code have only those that differ."""
    settings = _differing(_rows([_settings_of(each) for each in leases]))
    return {
        "outcome": _rows([{"outcome": outcome_word(x.outcome or "running", x.reason)} for x in leases]),
        "settings": {name: [masked({name: each})[name] for each in row] for name, row in settings.items()},
        "code": _differing(_rows([_code_of(each) for each in leases])),
        "metrics": _rows([{name: f"{value:.6g}" for name, value in x.step.metrics.items()} for x in leases]),
        "time": _rows([_times_of(each) for each in leases]),
        "cost": _rows([_costs_of(each) for each in leases]),
    }


def _rows(columns: Sequence[Mapping[str, str | None]]) -> Rows:
    rows = {name: [each.get(name) for each in columns] for column in columns for name in column}
    return {name: values for name, values in rows.items() if any(each is not None for each in values)}


def _differing(rows: Rows) -> Rows:
    return {name: values for name, values in rows.items() if len(set(values)) > 1}


def _settings_of(lease: Lease) -> dict[str, str | None]:
    keys = keys_of(lease.job)
    keys["steps"] = {step.pop("name"): step for step in keys.get("steps", ())}
    cluster = lease.latest_cluster
    keys |= {
        "ran on": cluster and f"{cluster.placement.target} {cluster.placement.details}".strip(),
        "resumed from": lease.origin.resumes,
        "date": lease.date.isoformat() if "MAYFLY_DATE" in str(keys) else None,
        "input": {path: each.identity for path, each in lease.all_inputs.items()},
    }
    return dict(_flattened("", keys))


def _flattened(path: str, value: Any) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict) and path.endswith("accelerators") and "count" in value:
        yield path, ", ".join([f"{value['name']}:{value['count']}", *value.get("alternatives", ())])
    elif isinstance(value, dict):
        for key, each in value.items():
            yield from _flattened(f"{path}.{key}" if path else key, each)
    elif isinstance(value, list) and any(isinstance(each, dict) for each in value):
        for index, each in enumerate(value):
            is_a_variable = isinstance(each, dict) and each.keys() == {"name", "value"}  # as a pod lists them
            yield from _flattened(
                *((f"{path}.{each['name']}", each["value"]) if is_a_variable else (f"{path}[{index}]", each))
            )
    elif isinstance(value, list):
        yield path, ", ".join(map(str, value))
    elif value is not None:
        yield path, str(value).lower() if isinstance(value, bool) else str(value)


def _code_of(lease: Lease) -> dict[str, str | None]:
    workdirs = {f"workdir {step}".strip(): checksum[:12] for step, checksum in _archives_by_step(lease).items()}
    images = {f"digest of {image}": digest for image, digest in lease.image_digests.items()}
    git = lease.origin.git
    return {"commit": str(git) if git else None, **workdirs, **images, "Mayfly": lease.origin.version}


def _times_of(lease: Lease) -> dict[str, str | None]:
    seconds = {"in all": (lease.ended - lease.created).total_seconds() if lease.ended else None}
    seconds |= {f"task {name}": lease.phases[name].seconds for name in PHASES if name in lease.phases}
    usage = lease.step.usage
    seconds |= {label: usage.seconds[part] or None for part, label in PARTS.items()} if usage else {}
    rows = {name: None if each is None else duration(each) for name, each in seconds.items()}
    return rows | {"GPUs": str(usage.gpus) if usage and usage.gpus else None}


def _costs_of(lease: Lease) -> dict[str, str | None]:
    usd = (lease.step.usage and lease.step.usage.usd) or {}
    parts = {PARTS[part]: dollars(amount) for part, amount in usd.items() if amount and part in PARTS}
    return {"in all": "no price" if lease.cost is None else dollars(lease.cost), **parts}


def _archives_by_step(lease: Lease) -> dict[str, str]:
    """Returns the checksum of the run's workdir under no name, or of each step's if they have several."""
    by_step = {name: each.workdir_sha256 for name, each in lease.steps.items() if each.workdir_sha256}
    return by_step if len(set(by_step.values())) > 1 else {"": lease.workdir_sha256} if lease.workdir_sha256 else {}


class FileChange(NamedTuple):
    """One file that differs between two workdirs, with a patch if it is a short text."""

    path: str
    change: str  # added, removed or changed
    patch: list[str]


class Workdirs:
    """The files of one run's workdirs. Raises StorageError if an archive is gone."""

    def __init__(self, lease: Lease) -> None:
        self._files: dict[str, tuple[str, bytes | None]] = {}
        self._room = _MOST_TEXT
        for step, checksum in _archives_by_step(lease).items():
            storage = RunStorage(lease)
            if not storage.rclone.stat(place := storage.layout.kept_workdir(checksum)):
                why = "it was pruned, or moved" if lease.origin.version else "its Mayfly kept no workdirs"
                raise StorageError(f"The files cannot be compared, since the code of {lease.run} is gone: {why}.")
            with tempfile.TemporaryDirectory() as scratch:
                storage.rclone.copy_file(place, archive := Path(scratch, "workdir.tar.gz"))
                try:
                    self._read(archive, f"{step}: " * bool(step))
                except (tarfile.TarError, OSError, EOFError) as error:
                    raise StorageError(f"{place} is damaged ({error}).") from None

    @staticmethod
    def differ(one: Lease, other: Lease) -> bool:
        return _archives_by_step(one) != _archives_by_step(other)

    def _read(self, archive: Path, prefix: str) -> None:
        with tarfile.open(archive, "r|gz") as tar:
            for member in tar:
                path = prefix + member.name
                if member.issym():
                    self._files[path] = (member.linkname, f"a link to {member.linkname}".encode(errors="replace"))
                elif file := tar.extractfile(member):
                    checksum = hashlib.sha256(text := file.read(_LARGEST_TEXT))
                    while chunk := file.read(1 << 20):
                        checksum.update(chunk)
                    is_kept = member.size <= min(_LARGEST_TEXT, self._room) and b"\0" not in text
                    self._room -= member.size * is_kept
                    self._files[path] = (f"{checksum.hexdigest()} {member.mode}", text if is_kept else None)

    def changes_to(self, other: "Workdirs") -> list[FileChange]:
        changes = []
        for path in sorted(self._files.keys() | other._files.keys()):
            (before, old), (after, new) = (each._files.get(path, ("", b"")) for each in (self, other))
            if before != after:
                change = "changed" if before and after else "added" if after else "removed"
                changes.append(FileChange(path, change, _patch(old, new) if change == "changed" else []))
        return changes


def _patch(old: bytes | None, new: bytes | None) -> list[str]:
    if old is None or new is None:
        return []
    before, after = (each.decode(errors="replace").splitlines() for each in (old, new))
    lines = list(difflib.unified_diff(before, after, lineterm="", n=2))[2:]
    more = len(lines) - _LINES_OF_A_PATCH
    return lines[:_LINES_OF_A_PATCH] + [f"... and {more} more lines"] * (more > 0)
