"""File operations for storage that is a folder. For a small file, rclone would take several times as long."""

import math
import os
import secrets
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

from mayfly import watchdog
from mayfly.errors import StorageError
from mayfly.transfer import checksums
from mayfly.transfer.parallel import parallel_map

Content = TypeVar("Content")

_ANEW = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
_AT_ONCE = 4  # with more, they mostly wait for Python's lock
_QUICK_COPY_SECONDS = 0.001  # threads would spend more on passing that lock than they save
_FEW = 100  # too few to gain from copying in turn, and the first may be large
_GRACE_SECONDS = 0.05  # for a hitch among the first copies


def copy(folder: Path, paths: Sequence[str], remote: str, is_shared: bool, must_stop: Callable[[], bool]) -> None:
    """Copies files from `folder` to `remote`."""
    _for_each(paths, lambda path: copy_one(f"{folder}/{path}", f"{remote}/{path}", is_shared=is_shared), must_stop)


def copy_existing(pairs: Sequence[tuple[str, str]], must_stop: Callable[[], bool]) -> None:
    """Copies each source that is a file to its destination."""

    def copy_pair(pair: tuple[str, str]) -> None:
        try:
            if status_of(Path(pair[0])):
                copy_one(*pair, is_shared=True)
        except StorageError:
            if status_of(Path(pair[0])):  # otherwise it was deleted meanwhile
                raise

    _for_each(pairs, copy_pair, must_stop)


def _for_each(items: Sequence[Content], copy_item: Callable[[Content], None], must_stop: Callable[[], bool]) -> None:
    """Runs several copies at once, since on a network share each waits for round trips. Many quick ones run in turn."""

    def copy_in_turn(some: Sequence[Content]) -> None:
        for item in some:
            if must_stop():
                raise StorageError("could not copy the files: it was interrupted")
            copy_item(item)

    done, began = 0, time.monotonic()
    while max(done, _FEW) < len(items) and time.monotonic() - began < _GRACE_SECONDS + done * _QUICK_COPY_SECONDS:
        copy_in_turn([items[done]])
        done += 1
    step = math.ceil((len(items) - done) / _AT_ONCE) or 1
    parallel_map(copy_in_turn, (items[start : start + step] for start in range(done, len(items), step)))


def copy_one(source: str, destination: str, *, is_shared: bool) -> None:
    """Copies a file and its mtime. With `is_shared`, where others read or write too, the copy appears atomically."""
    folder = destination.rpartition("/")[0] or "."
    draft = f"{folder}/{secrets.token_hex(8)}.partial" if is_shared else destination
    try:
        status = os.stat(source)  # noqa: PTH116
        watchdog.note_progress()
        try:
            descriptor = os.open(draft, _ANEW, 0o666)
        except FileNotFoundError:
            Path(folder).mkdir(parents=True, exist_ok=True)
            descriptor = os.open(draft, _ANEW, 0o666)
        try:
            for chunk in checksums.read(source, 0, status.st_size):
                while chunk:
                    chunk = chunk[os.write(descriptor, chunk) :]
            with suppress(PermissionError):  # some shares refuse
                os.utime(descriptor, ns=(status.st_atime_ns, status.st_mtime_ns))
        finally:
            os.close(descriptor)
        if is_shared:
            watchdog.note_progress()
            os.replace(draft, destination)  # noqa: PTH105
    except OSError as error:
        with suppress(OSError):
            if is_shared or not isinstance(error, InterruptedError):  # if abandoned, a later try may own the file
                Path(draft).unlink()
        raise StorageError(f"could not copy to {destination}: {error.strerror}") from error


def append(source: Path, destination: Path, size: int) -> None:
    """Extends the copy of a growing file to `size` bytes."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    with destination.open("ab") as copy:
        for chunk in checksums.read(source, copy.tell(), max(0, size - copy.tell())):
            copy.write(chunk)


def content_of(file: Path) -> bytes:
    with file.open("rb", buffering=0) as opened:
        return b"".join(iter(partial(reading, opened.read, str(file), 1 << 20), b""))


def probe(source: str, destination: str) -> None:
    """
    Checks that the disks or shares of both paths respond, with requests that no cache can answer.

    It also writes at the destination, since a frozen file system blocks only writes.
    """
    for place in filter(None, (source, destination)):
        os.statvfs(folder := next(filter(Path.is_dir, (Path(place), *Path(place).parents))))
    if destination:
        tempfile.TemporaryFile(dir=folder).close()


def sizes_in(folder: str, at_any_depth: bool) -> dict[str, int]:
    found = Path(folder).glob("**/*" if at_any_depth else "*")
    return sizes_of(folder, (str(each.relative_to(folder)) for each in found))


def sizes_of(folder: str, paths: Iterable[str]) -> dict[str, int]:
    """Returns the size of each of the paths that is a file."""
    return {path: status.st_size for path in paths if (status := status_of(Path(folder, path)))}


def status_of(file: Path) -> os.stat_result | None:
    """Returns a file's `stat`, or None if it is missing or is not a file."""
    return unless_missing(lambda path: path.stat() if path.is_file() else None, file)


def move(folder: str, paths: Sequence[str], destination: str) -> None:
    for path in paths:
        watchdog.note_progress()
        unless_missing(partial(_rename, Path(destination, path)), Path(folder, path), "move")


def delete(folder: str, paths: Sequence[str]) -> None:
    """Deletes the files that exist, and the folders that this leaves empty."""
    for path in paths:
        watchdog.note_progress()
        unless_missing(Path.unlink, Path(folder, path), "delete")
        with suppress(OSError):
            for parent in Path(path).parents[:-1]:
                Path(folder, parent).rmdir()


def _rename(destination: Path, source: Path) -> None:
    source.lstat()  # so that a missing file makes no folder
    destination.parent.mkdir(parents=True, exist_ok=True)
    source.replace(destination)


def reading(read: Callable[[int], bytes], path: str, count: int) -> bytes:
    """Calls `read(count)`, reporting progress to the watchdog and turning an OSError into a StorageError."""
    try:
        watchdog.note_progress()
        return read(count)
    except OSError as error:
        raise StorageError(f"could not read {path}: {error.strerror}") from error


def unless_missing(act: Callable[[Path], Content], path: Path, verb: str = "read") -> Content | None:
    """Returns `act(path)`, or None if the path is missing. Any other OSError becomes a StorageError."""
    try:
        return act(path)
    except FileNotFoundError:
        return None
    except OSError as error:
        raise StorageError(f"could not {verb} {path}: {error.strerror}") from error
