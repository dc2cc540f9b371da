"""Fetches the files that a pod could not store to a folder in MAYFLY_HOME, without filling that disk."""

import errno
import logging
import os
import shutil
import tarfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO, Any

from tenacity import (
    RetryCallState,
    retry,
    retry_if_exception_type,
    stop_after_attempt,
    stop_before_delay,
    wait_exponential,
)

from mayfly import settings
from mayfly.errors import NoRoomError, StorageError, UnreachableError
from mayfly.gang.base import Gang
from mayfly.gang.status import Rank
from mayfly.job.units import size_text
from mayfly.lease import Lease
from mayfly.util import files

log = logging.getLogger(__name__)

_FETCH_ERRORS = (UnreachableError, OSError, StorageError, tarfile.TarError)
_FETCHED = ".fetched"  # written last, with the reason
_UNLISTED = ".checkpoints-unlisted"
_UNLISTED_IN_OLDER_PODS = "could not list its last checkpoints"  # which have no field for it
_OF_THIS_DISK = {errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES, errno.EFBIG}
_LEAST_LEFT_FREE, _MOST_LEFT_FREE = 2 * files.ROOM_LEFT_FREE, 1 << 30


def fetched(lease: Lease) -> list[Path]:
    """Returns the folder of each rank whose files have been fetched completely."""
    return sorted(mark.parent for mark in _folder_of(lease.key).glob(f"rank-*/{_FETCHED}"))


def why_it_was_fetched(folder: Path) -> str:
    return (folder / _FETCHED).read_text()


def has_unlisted_checkpoints(folder: Path) -> bool:
    """Returns whether a rank's fetched folder holds checkpoints that storing it leaves behind."""
    return (folder / _UNLISTED).exists()


def fetch_rank(gang: Gang[Any], rank: Rank) -> list[str]:
    """
    Fetches a rank's files from its pod, and returns the names of those that cannot be stored.

    Raises NoRoomError or UnreachableError, and then leaves nothing behind.
    """
    assert rank.report is not None
    folder = _folder_of(str(gang.spec.step_key)) / f"rank-{rank.number}"
    if (folder / _FETCHED).exists():
        return []
    try:
        skipped = _fetch(gang, rank, folder)
        with _on_this_disk():
            if rank.report.checkpoints_unlisted or (rank.report.save_error or "").startswith(_UNLISTED_IN_OLDER_PODS):
                (folder / _UNLISTED).touch()
            files.write_atomically(folder / _FETCHED, rank.report.save_error or "")
    except BaseException as error:
        with suppress(OSError):
            files.remove_tree(folder)
            folder.parent.rmdir()
        if isinstance(error, NoRoomError):
            why = (
                f"could not store its files ({rank.report.save_error})" if rank.report.save_error else "holds its files"
            )
            raise NoRoomError(f"Rank {rank.number} {why}, and they cannot be fetched to {folder}: {error}.") from None
        if isinstance(error, _FETCH_ERRORS):  # the task's retries are worth the wait: `destroy` deletes the only copy
            raise UnreachableError(f"The files of rank {rank.number} could not be fetched: {error}") from error
        raise
    return skipped


def _folder_of(run: str) -> Path:
    return settings.home() / "rescue" / run


def _warn(state: RetryCallState) -> None:
    if state.outcome and (error := state.outcome.exception()):
        log.warning("Fetching from the pod failed, and is tried again: %s", error)


@retry(
    retry=retry_if_exception_type(_FETCH_ERRORS),
    stop=stop_after_attempt(6) | stop_before_delay(60),
    wait=wait_exponential(),
    before_sleep=_warn,
    reraise=True,
)
def _fetch(gang: Gang[Any], rank: Rank, folder: Path) -> list[str]:
    assert rank.report is not None
    size = gang.size_of_results(rank)
    left_free = min(max(size // 10, _LEAST_LEFT_FREE), _MOST_LEFT_FREE)
    with _on_this_disk():
        files.remove_tree(folder)
        folder.mkdir(parents=True)
    if (free := files.free_bytes(folder)) < size + left_free:
        raise NoRoomError(f"they need {size_text(size + left_free)}, and that disk has {size_text(int(free))} free")
    if rank.report.held:
        log.info("Fetching the files of rank %d from its pod.", rank.number)
    else:
        log.warning("Rank %d could not store its files. Fetching them from its pod to %s", rank.number, folder)
    return gang.download_results(rank, partial(unpack, folder=folder))


def unpack(stream: IO[bytes], folder: Path) -> None:
    """Unpacks a tar, but only plain files below `folder`, since it comes from a pod that ran other people's code."""
    with tarfile.open(fileobj=stream, mode="r|", bufsize=1 << 16) as tar, _on_this_disk():
        for member in tar:
            path, original = (Path(os.path.normpath(folder / name)) for name in (member.name, member.linkname))
            if not path.is_relative_to(folder):
                continue
            if member.isfile() and (content := tar.extractfile(member)):
                _write(content, path)
            elif member.islnk() and original.is_relative_to(folder) and original != path:
                try:
                    _make_way_for(path).hardlink_to(original)
                except OSError:  # not every disk has hard links
                    with original.open("rb") as content:
                        _write(content, path)


def _write(content: IO[bytes], path: Path) -> None:
    with files.create_keeping_reserve(_make_way_for(path)) as file:  # others write to this disk too
        shutil.copyfileobj(content, file, 1 << 20)


def _make_way_for(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    return path


@contextmanager
def _on_this_disk() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in _OF_THIS_DISK:
            raise NoRoomError(error.strerror) from None
        raise
