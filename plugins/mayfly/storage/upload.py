"""Stores what one rank left, and then its receipt: the list of its files with their checksums."""

import hashlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mayfly.errors import StorageError
from mayfly.storage.layout import RunLayout
from mayfly.storage.rclone import Rclone

KINDS = ("artifacts", "checkpoints")
LOG = "output.log"
RECEIPT_VERSION = 1


def save_rank(rclone: Rclone, folder: Path, layout: RunLayout, attempt: int, rank: int) -> None:
    """`folder` holds LOG and a folder of each kind. One part's failure does not keep the others from being tried."""
    failures = []
    receipt: dict[str, Any] = {"version": RECEIPT_VERSION, "skipped": []}
    try:
        rclone.copy_file(folder / LOG, layout.log(attempt, rank), still_growing=True)
    except StorageError as error:
        failures.append(str(error))
    for kind in KINDS:
        try:
            receipt[kind] = _save_tree(rclone, folder / kind, layout.tree(kind), receipt["skipped"])
        except (StorageError, OSError) as error:
            failures.append(str(error))
    if failures:
        raise StorageError("; ".join(failures))
    rclone.write(layout.receipt(attempt, rank), json.dumps(receipt).encode())


def _save_tree(rclone: Rclone, folder: Path, remote: str, skipped: list[str]) -> list[dict[str, Any]]:
    entries = []
    for path in walk(folder) if folder.is_dir() else ():
        relative = path.relative_to(folder).as_posix()
        if not path.is_file():
            skipped.append(printable(f"{folder.name}/{relative}"))
        elif printable(relative) != relative:
            raise StorageError(f"the name {relative!a} is not UTF-8, which storage needs")
        else:
            entries.append({"path": relative, **_measure(path)})
    if paths := [entry["path"] for entry in entries]:
        rclone.copy_files(folder, paths, remote)
        if missing := sorted(set(paths) - set(rclone.inspect(remote, paths, md5=False))):
            raise StorageError(f"{len(missing)} files did not arrive in {remote}, among them {missing[0]}")
    return entries


def printable(name: str) -> str:
    return name.encode(errors="replace").decode()


def walk(folder: Path, parents: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Follows links. Yields all that is no folder, and the links that lead back to a folder around them."""
    parents = (*parents, Path(os.path.realpath(folder)))
    for path in sorted(folder.iterdir()):
        real = Path(os.path.realpath(path))
        if path.is_dir() and not any(parent.is_relative_to(real) for parent in parents):
            yield from walk(path, parents)
        else:
            yield path


def _measure(path: Path) -> dict[str, Any]:
    # SHA-256 for the manifest's readers; MD5 because it is the checksum that every store reports.
    sha256, md5, size = hashlib.sha256(), hashlib.md5(usedforsecurity=False), 0
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            sha256.update(chunk)
            md5.update(chunk)
            size += len(chunk)
    return {"size": size, "sha256": sha256.hexdigest(), "md5": md5.hexdigest()}
