"""Stops a gang, waits for its uploads, and fetches from its pods what they could not store."""

import logging
import os
import shutil
import tarfile
import time
from collections.abc import Callable, Container
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from tenacity import retry, retry_if_exception_type, stop_after_attempt, wait_exponential

from mayfly import files, settings
from mayfly.errors import (
    MayflyError,
    PodsUnreachableError,
    ProvisionError,
    StateError,
    StoppedError,
    StorageError,
    TrainingError,
    UnreachableError,
)
from mayfly.gang.api import API_ERRORS, said_by
from mayfly.gang.base import Gang
from mayfly.gang.status import GangStatus, Rank
from mayfly.lease import Lease
from mayfly.lifecycle.run_checkpoints import checkpoints_of
from mayfly.lifecycle.training import gang_of
from mayfly.records import now
from mayfly.storage.outages import through_an_outage
from mayfly.storage.run_files import RunFiles
from mayfly.storage.upload import save_rank

log = logging.getLogger(__name__)

_LEAST_SECONDS_FOR_UPLOADS, _SECONDS_FOR_UPLOADS = 30, 3600
_SECONDS_BETWEEN_NEWS = 30
_FETCH_ERRORS = (*API_ERRORS, StorageError, tarfile.TarError)
_FETCHED = ".fetched"  # written last, with the reason


def empty_the_pods(
    lease: Lease,
    done: Container[int],
    raise_if_stopped: Callable[[], None],
    grace: int | None = None,
    *,
    for_good: bool = True,
) -> GangStatus[Rank] | None:
    """None if the cluster is gone. Unless it is `for_good`, a pod that goes while it is read is one more lost node."""
    try:
        gang = gang_of(lease.run)
        gang.request_stop(lease.job.stop_grace_seconds if grace is None else grace)
        status = _wait_for_uploads(gang, raise_if_stopped)
    except (TrainingError, ProvisionError):
        log.warning("The cluster is gone, so only what the ranks had stored by then is kept.")
        return None
    except StateError:
        raise
    except API_ERRORS as error:
        raise PodsUnreachableError(f"the pods cannot be asked for their files: {said_by(error)}") from error
    failures: list[Exception] = []
    for rank in status.ranks:
        if rank.is_saving_or_yet_to and now() >= lease.limits.destroy:  # fetching it all instead would take longer yet
            failures.append(StorageError(f"rank {rank.number} had not stored everything within {lease.limits.cap}."))
        elif not gang.can_download_results:
            continue
        elif rank.report and not rank.report.saved and rank.has_a_live_sidecar and rank.number not in done:
            try:
                _fetch_rank(gang, rank)
            except UnreachableError as error:
                failures.append(error)
    if failures and for_good:
        with suppress(StorageError):
            store_what_was_fetched(lease, 0, raise_if_stopped)
        safe = [f"The files and the log of {_rank_of(each)} are safe in {each}" for each in _fetched(lease)]
        may_pass = any(isinstance(error, UnreachableError) for error in failures)
        raise (PodsUnreachableError if may_pass else StorageError)("\n".join([*map(str, failures), *safe]))
    for failure in failures:
        log.warning("%s", failure)
    if not lease.kept_until:
        with suppress(*API_ERRORS):  # it only speeds up the destroy
            gang.release()
    return status


def store_what_was_fetched(lease: Lease, seconds: float, raise_if_stopped: Callable[[], None]) -> None:
    """Sits out an outage of that long. The only time that a run's results pass through Airflow."""
    failures, deadline = [], time.monotonic() + seconds
    for folder in _fetched(lease):
        rank = _rank_of(folder)
        try:
            storage = RunFiles(lease)
            number = int(folder.name.removeprefix("rank-"))
            checkpoints = partial(checkpoints_of(lease, storage).store_fetched, folder, number)
            save = partial(save_rank, storage.rclone, folder, storage.layout, lease.attempt, number, checkpoints)
            through_an_outage(save, deadline - time.monotonic(), raise_if_stopped, partial(store_is_up, storage))
        except StoppedError:
            log.warning("The files and the log of %s are safe in %s", rank, folder)
            raise
        except MayflyError as error:
            reason = (folder / _FETCHED).read_text() or error
            failures.append(f"the final upload of {rank} failed: {reason}\nIts files and its log are safe in {folder}")
        else:
            log.info("The files of %s have now reached storage.", rank)
            files.remove_tree(folder)
            with suppress(OSError):  # unless another rank's files had to stay
                folder.parent.rmdir()
    if failures:
        raise StorageError("\n".join(failures))


def store_is_up(storage: RunFiles) -> bool:
    with suppress(StorageError):
        storage.probe()
        return True
    return False


def warn_of_skipped(rank: int, paths: list[str]) -> None:
    for path in paths:
        log.warning("Rank %d: %s was not stored. It is a broken or circular link, a socket or a pipe.", rank, path)


def _fetched(lease: Lease) -> list[Path]:
    return sorted(mark.parent for mark in (settings.home() / "rescue" / lease.run).glob(f"rank-*/{_FETCHED}"))


def _rank_of(folder: Path) -> str:
    return folder.name.replace("-", " ")


def _wait_for_uploads(gang: Gang[Any], raise_if_stopped: Callable[[], None]) -> GangStatus[Rank]:
    lease = gang.lease
    within_the_cap = (lease.limits.destroy - now()).total_seconds()
    grace = lease.job.stop_grace_seconds
    deadline = time.monotonic() + min(max(within_the_cap, _LEAST_SECONDS_FOR_UPLOADS), grace + _SECONDS_FOR_UPLOADS)
    look, pause, told_at = gang.observer(), 0.1, time.monotonic()
    while True:
        status = look()
        saving = sum(rank.is_saving_or_yet_to for rank in status.ranks)
        if not saving or time.monotonic() > deadline:
            return status
        if time.monotonic() > told_at + _SECONDS_BETWEEN_NEWS:
            told_at = time.monotonic()
            text = "%d of %d ranks are still storing their files. `mayfly down %s` gives those up."
            log.info(text, saving, len(status.ranks), lease.run)
        raise_if_stopped()
        time.sleep(pause)
        pause = min(1.2 * pause, 1)  # most last uploads are brief


def _fetch_rank(gang: Gang[Any], rank: Rank) -> None:
    assert rank.report is not None
    folder = settings.home() / "rescue" / gang.lease.run / f"rank-{rank.number}"
    if (folder / _FETCHED).exists():
        return
    files.remove_tree(folder)
    folder.mkdir(parents=True)
    if rank.report.held:
        log.info("Fetching the files of rank %d from its pod.", rank.number)
    else:
        log.warning("Rank %d could not store its files. Fetching them from its pod to %s", rank.number, folder)
    try:
        warn_of_skipped(rank.number, _fetch(gang, rank, folder))
    except _FETCH_ERRORS as error:
        # The task's retries are worth the wait: `destroy` takes the only copy.
        raise UnreachableError(f"The files of rank {rank.number} could not be fetched: {said_by(error)}") from error
    (folder / _FETCHED).write_text(rank.report.save_error or "")


@retry(retry=retry_if_exception_type(_FETCH_ERRORS), stop=stop_after_attempt(6), wait=wait_exponential(), reraise=True)
def _fetch(gang: Gang[Any], rank: Rank, folder: Path) -> list[str]:
    archive = folder.with_suffix(".tar")
    skipped = gang.download_results(rank, archive)
    _unpack(archive, folder)
    return skipped


def _unpack(archive: Path, folder: Path) -> None:
    """Plain files below `folder` only: the archive comes from a pod that ran other people's code."""
    with tarfile.open(archive) as tar:
        for member in tar:
            path, original = (Path(os.path.normpath(folder / name)) for name in (member.name, member.linkname))
            if not path.is_relative_to(folder) or not (member.isfile() or member.islnk()):
                continue
            path.parent.mkdir(parents=True, exist_ok=True)
            path.unlink(missing_ok=True)
            if member.islnk() and original.is_relative_to(folder):
                with suppress(OSError):  # not every disk can
                    path.hardlink_to(original)
            if not path.exists() and (content := tar.extractfile(member)):
                with path.open("wb") as file:
                    shutil.copyfileobj(content, file)
    archive.unlink()
