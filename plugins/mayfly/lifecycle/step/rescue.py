"""Stops a gang, waits for its uploads, and fetches from its pods what they could not store."""

import logging
import math
import time
from collections.abc import Callable, Container
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from mayfly.agent.upload import save_rank
from mayfly.errors import (
    MayflyError,
    NoAnswerError,
    NoRoomError,
    PodsUnreachableError,
    ProvisionError,
    StateError,
    StoppedError,
    StorageError,
    TrainingError,
    UnreachableError,
)
from mayfly.gang.base import Gang
from mayfly.gang.status import GangStatus, Rank
from mayfly.lease import Lease
from mayfly.lifecycle.runtime import Runtime
from mayfly.lifecycle.step import fetch
from mayfly.lifecycle.step.checkpoints import checkpoints_of
from mayfly.lifecycle.step.lookup import gang_of
from mayfly.storage.run_storage import RunStorage
from mayfly.transfer.retry import retry_storage
from mayfly.util import files

log = logging.getLogger(__name__)

_LEAST_SECONDS_FOR_UPLOADS, _SECONDS_FOR_UPLOADS = 30, 3600
_SECONDS_BETWEEN_PROGRESS_LOGS = 30
_SECONDS_BETWEEN_UPLOADS = 300  # of files that fit nowhere else. A storage that is up may still be too small.


def save_pod_files(
    lease: Lease,
    done: Container[int],
    raise_if_stopped: Callable[[], None],
    grace: int | None = None,
    *,
    for_good: bool = True,
    runtime: Runtime | None = None,
) -> GangStatus[Rank] | None:
    """
    Stops the gang, waits for its uploads, and fetches what its pods could not store.

    Returns the gang's last status, or None if the cluster is gone. Unless `for_good` is set, as it is at the end of a
    run, a pod that goes while it is read is just one more lost node.
    """
    try:
        gang = gang_of(lease.key, runtime)
        gang.request_stop(lease.job.stop_grace_seconds if grace is None else grace)
        status = _wait_for_uploads(gang, raise_if_stopped)
    except (TrainingError, ProvisionError):
        log.warning("The cluster is gone, so only what the ranks had stored by then is kept.")
        return None
    except StateError:
        raise
    except UnreachableError as error:
        raise PodsUnreachableError(f"the pods cannot be asked for their files: {error}") from error
    failures: list[Exception] = []
    for rank in status.ranks:
        if (
            rank.is_saving_or_yet_to and gang.spec.clock.now() >= lease.limits.destroy
        ):  # fetching it all instead would take longer yet
            failures.append(StorageError(f"rank {rank.number} had not stored everything within {lease.limits.cap}."))
        elif not gang.can_download_results:
            continue
        elif rank.report and not rank.report.saved and rank.has_a_live_sidecar and rank.number not in done:
            try:
                warn_of_skipped(rank.number, fetch.fetch_rank(gang, rank))
            except (UnreachableError, NoRoomError) as error:
                failures.append(error)
    kinds = {type(error) for error in failures}
    if failures and (for_good or NoRoomError in kinds):
        with suppress(StorageError):
            store_what_was_fetched(lease, 0, raise_if_stopped)
        with suppress(MayflyError):
            if NoRoomError in kinds and store_is_up(RunStorage(lease)):
                gang.ask_to_save_again(str(int(gang.spec.clock.timestamp() / _SECONDS_BETWEEN_UPLOADS)))
        safe = [f"The files and the log of {_rank_of(each)} are safe in {each}" for each in fetch.fetched(lease)]
        kind = (
            NoRoomError if NoRoomError in kinds else PodsUnreachableError if UnreachableError in kinds else StorageError
        )
        raise kind("\n".join([*map(str, failures), *safe]))
    for failure in failures:
        log.warning("%s", failure)
    if not lease.kept_until:
        with suppress(UnreachableError):  # it only speeds up the destroy
            gang.release()
    return status


def store_what_was_fetched(lease: Lease, seconds: float, raise_if_stopped: Callable[[], None]) -> None:
    """
    Uploads the files that were fetched from pods, and retries through an outage of up to `seconds`.

    This is the only time that a run's results pass through Airflow.
    """
    failures, deadline = [], time.monotonic() + seconds
    outage: StorageError | None = None
    for folder in fetch.fetched(lease):
        rank = _rank_of(folder)
        try:
            storage = RunStorage(lease)
            outage = outage or _wait_for_the_store(storage, deadline - time.monotonic(), raise_if_stopped)
            if outage:  # each rank would wait as long again
                raise outage
            number = int(folder.name.removeprefix("rank-"))
            checkpoints = partial(checkpoints_of(lease, storage).store_fetched, folder, number)
            save = partial(save_rank, storage.rclone, folder, storage.layout, lease.step.attempt, number, checkpoints)
            is_up, tell = partial(store_is_up, storage), partial(log.warning, "%s")
            retry_storage(save, deadline - time.monotonic(), raise_if_stopped, is_up, tell=tell)
        except StoppedError:
            log.warning("The files and the log of %s are safe in %s", rank, folder)
            raise
        except MayflyError as error:
            outage = error if isinstance(error, NoAnswerError) else outage
            reason = fetch.why_it_was_fetched(folder) or error
            failures.append(f"the final upload of {rank} failed: {reason}\nIts files and its log are safe in {folder}")
        else:
            if fetch.has_unlisted_checkpoints(folder):
                failures.append(f"{rank} {fetch.why_it_was_fetched(folder)}\nThey are safe in {folder}")
                continue
            log.info("The files of %s have now reached storage.", rank)
            files.remove_tree(folder)
            with suppress(OSError):  # unless another rank's files had to stay
                folder.parent.rmdir()
    if failures:
        raise StorageError("\n".join(failures))


def _wait_for_the_store(
    storage: RunStorage, seconds: float, raise_if_stopped: Callable[[], None]
) -> StorageError | None:
    """
    Probes the store until it takes a write, and returns the last error if it has not within `seconds`.

    A whole upload takes minutes to fail, since the store's client retries each of its requests, and the cluster bills.
    """
    try:
        retry_storage(storage.probe, seconds, raise_if_stopped, tell=partial(log.warning, "%s"))
    except StorageError as error:
        return error
    return None


def store_is_up(storage: RunStorage) -> bool:
    with suppress(StorageError):
        storage.probe()
        return True
    return False


def warn_of_skipped(rank: int, paths: list[str]) -> None:
    for path in paths:
        log.warning("Rank %d: %s was not stored. It is a broken or circular link, a socket or a pipe.", rank, path)


def _rank_of(folder: Path) -> str:
    return folder.name.replace("-", " ")


def _pass_on_warnings(status: GangStatus[Rank], last_event_at: dict[int, float]) -> None:
    """Logs each rank's warnings since its script ended, when `train` may have stopped listening."""
    for rank in status.ranks:
        since = last_event_at.get(rank.number) or (rank.report and rank.report.ended_at) or math.inf
        for at, text, is_a_warning in rank.heartbeat.events if rank.heartbeat else ():
            if is_a_warning and at > since:
                log.warning("Rank %d: %s", rank.number, text)
                last_event_at[rank.number] = at


def _wait_for_uploads(gang: Gang[Any], raise_if_stopped: Callable[[], None]) -> GangStatus[Rank]:
    spec = gang.spec
    within_the_cap = (spec.limits.destroy - spec.clock.now()).total_seconds()
    grace = spec.job.stop_grace_seconds
    deadline = spec.clock.monotonic() + min(
        max(within_the_cap, _LEAST_SECONDS_FOR_UPLOADS), grace + _SECONDS_FOR_UPLOADS
    )
    look, pause, logged_at, last_event_at = gang.observer(), 0.1, spec.clock.monotonic(), dict[int, float]()
    while True:
        status = look()
        _pass_on_warnings(status, last_event_at)
        saving = sum(rank.is_saving_or_yet_to for rank in status.ranks)
        if not saving or spec.clock.monotonic() > deadline:
            return status
        if spec.clock.monotonic() > logged_at + _SECONDS_BETWEEN_PROGRESS_LOGS:
            logged_at = spec.clock.monotonic()
            text = "%d of %d ranks are still storing their files. `mayfly down %s` gives those up."
            log.info(text, saving, len(status.ranks), spec.run)
        raise_if_stopped()
        spec.clock.sleep(pause)
        pause = min(1.2 * pause, 1)  # most last uploads are brief
