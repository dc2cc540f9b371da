"""A folder's files: listing them, their checksums, and storing them."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypedDict

from mayfly.errors import ConflictError, StorageError
from mayfly.storage.rclone import Rclone


class File(TypedDict):
    path: str
    size: int
    sha256: str
    md5: str


def printable(name: str) -> str:
    return name.encode(errors="replace").decode()


def walk(folder: Path, parents: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Follows links. Yields all that is no folder, and the links that lead back to a folder around them."""
    parents = (*parents, Path(os.path.realpath(folder)))
    with os.scandir(folder) as listing:
        entries = sorted(listing, key=lambda entry: entry.name)
    for entry in entries:
        path = folder / entry.name
        if entry.is_symlink():
            real = Path(os.path.realpath(path))
            is_a_way_down = path.is_dir() and not any(parent.is_relative_to(real) for parent in parents)
        else:
            is_a_way_down = entry.is_dir()
        yield from walk(path, parents) if is_a_way_down else (path,)


def files_in(folder: Path) -> tuple[list[str], list[str]]:
    """The paths of its files, and those of what is none: broken and circular links, sockets and pipes."""
    files: list[str] = []
    others: list[str] = []
    for path in walk(folder) if folder.is_dir() else ():
        (files if path.is_file() else others).append(str(path)[len(str(folder)) + 1 :])
    return files, others


def store(rclone: Rclone, folder: Path, paths: Sequence[str], remote: str, *, is_shared: bool = False) -> list[File]:
    """Copies and checks. Where other ranks write too, a difference is left for `collect` to explain."""
    storable = [path for path in paths if printable(path) == path]
    files: list[File] = []

    def copy_and_read_back() -> dict[str, str | None]:
        rclone.copy_files(folder, storable, remote)
        return {path: _sha256_in(remote, path) for path in storable} if rclone.is_a_folder and not is_shared else {}

    if storable:
        with ThreadPoolExecutor(1) as beside:
            copying = beside.submit(copy_and_read_back)
            files = [_measure(folder, path) for path in storable]
            checksums = copying.result()
        if is_shared:
            arrived = rclone.inspect(remote, storable, md5=False)
            fault = next((f"{remote}/{path} did not arrive" for path in storable if path not in arrived), None)
        else:
            fault = first_fault(
                rclone, remote, [each for each in files if checksums.get(each["path"]) != each["sha256"]]
            )
        if fault:
            raise StorageError(fault)
    if len(storable) < len(paths):
        odd = next(path for path in paths if printable(path) != path)
        raise StorageError(f"the name {odd!a} is not UTF-8, which storage needs")
    return files


def first_fault(rclone: Rclone, remote: str, files: Sequence[File]) -> str | None:
    """What is wrong with the stored copies, if anything."""
    if rclone.is_a_folder:
        return first_fault_in(Path(remote), files)
    stored = rclone.inspect(remote, (file["path"] for file in files), md5=True) if files else {}
    for file in files:
        if stored.get(file["path"]) != (file["size"], file["md5"]):
            return _fault(remote, file, exists=file["path"] in stored)
    return None


def first_fault_in(folder: Path, files: Sequence[File]) -> str | None:
    for file in files:
        if (checksum := _sha256_in(folder, file["path"])) != file["sha256"]:
            return _fault(folder, file, exists=checksum is not None)
    return None


def _sha256_in(folder: Path | str, path: str) -> str | None:
    try:
        with open(f"{folder}/{path}", "rb", buffering=0) as content:  # noqa: PTH123
            checksum = hashlib.sha256()
            while chunk := content.read(1 << 18):
                checksum.update(chunk)
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        return None
    except OSError as error:
        raise StorageError(f"could not read {folder}/{path}: {error.strerror}") from error
    return checksum.hexdigest()


def conflict(ranks: tuple[int, int], path: str) -> ConflictError:
    return ConflictError(
        f"Ranks {ranks[0]} and {ranks[1]} wrote different bytes to {path}; only one is kept. "
        "Write it on one rank, or put $NODE_RANK in its name."
    )


def _fault(folder: object, file: File, *, exists: bool) -> str:
    return f"{folder}/{file['path']} {'differs from what the rank wrote' if exists else 'is missing'}"


def _measure(folder: Path, path: str) -> File:
    # SHA-256 for the manifest's readers; MD5 because it is the checksum that every store reports.
    sha256, md5, size = hashlib.sha256(), hashlib.md5(usedforsecurity=False), 0
    with open(f"{folder}/{path}", "rb", buffering=0) as file:  # noqa: PTH123
        while chunk := file.read(1 << 18):
            sha256.update(chunk)
            md5.update(chunk)
            size += len(chunk)
    return {"path": path, "size": size, "sha256": sha256.hexdigest(), "md5": md5.hexdigest()}
