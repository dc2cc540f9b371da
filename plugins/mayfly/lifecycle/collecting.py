"""Before the cluster goes: stop the gang, get every file into storage, check it, and write the manifest."""

import hashlib
import logging
import os
import shutil
import tarfile
import time
from collections.abc import Callable, Container
from contextlib import suppress
from pathlib import Path

from tenacity import Retrying, retry, retry_if_exception_type, stop_after_attempt, wait_exponential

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
from mayfly.gang.client import GangClient
from mayfly.gang.pod.protocol import GRACE_WHEN_CANCELLED
from mayfly.gang.status import GangStatus, Rank
from mayfly.lease import Lease
from mayfly.lifecycle import phases
from mayfly.lifecycle.training import Training
from mayfly.records import now
from mayfly.state import claims
from mayfly.state.leases import LeaseStore
from mayfly.storage import manifest
from mayfly.storage.run_files import RunFiles
from mayfly.storage.upload import save_rank

log = logging.getLogger(__name__)

_SECONDS_FOR_UPLOADS = 3600
_FETCH_ERRORS = (*API_ERRORS, StorageError, tarfile.TarError)


def collect(run: str, raise_if_stopped: Callable[[], None]) -> None:
    with LeaseStore().edit(run) as lease:
        lease.ending = True
    with claims.held(f"{run}.files", raise_if_stopped):
        lease = LeaseStore().get(run)
        if lease.closed or (lease.taken_over and lease.completed("collect")):
            log.info("The run has ended, and there is nothing more to collect.")
        else:
            _collect(lease, raise_if_stopped)


def collect_patiently(run: str, raise_if_stopped: Callable[[], None]) -> None:
    """For a caller that is about to destroy the cluster, and has no retries of Airflow's behind it."""
    retrying = Retrying(
        retry=retry_if_exception_type(UnreachableError),
        stop=stop_after_attempt(3),
        wait=wait_exponential(2),
        reraise=True,
    )
    with phases.recorded(run, "collect"):
        retrying(collect, run, raise_if_stopped)


def collect_if_nobody_has(run: str, raise_if_stopped: Callable[[], None]) -> None:
    """That task may have been marked by hand, or have used up its retries while the state was down."""
    lease = LeaseStore().get(run)
    if lease.ready_cluster and "train" in lease.phases and not lease.has_ended("collect") and not lease.taken_over:
        try:
            collect_patiently(run, raise_if_stopped)
        except (StateError, StoppedError):
            raise
        except Exception as error:
            log.warning("Not all the work was saved: %s", phases.describe(error))


def _collect(lease: Lease, raise_if_stopped: Callable[[], None]) -> None:
    def read_receipts() -> dict[int, manifest.Receipt]:
        storage = RunFiles(lease)
        return manifest.read_receipts(storage.rclone, storage.layout, lease.attempt, lease.job.num_nodes)

    receipts = {}
    if lease.completed("train"):
        with suppress(MayflyError):  # storage that fails must not keep the pods' files from being rescued
            receipts = read_receipts()
    if "train" in lease.phases and len(receipts) < lease.job.num_nodes:
        _empty_the_pods(lease, receipts, raise_if_stopped)
        receipts = read_receipts()
    storage = RunFiles(lease)
    missing = sorted(set(range(lease.job.num_nodes)) - set(receipts))
    if missing and lease.completed("train"):
        raise StorageError(
            f"rank {missing[0]} succeeded, but its receipt is not in {storage.layout.root}: its files were deleted "
            "there, or its pod was lost while it held them."
        )
    if not receipts:
        log.info("No rank has left anything.")
        return
    for rank, receipt in receipts.items():
        _warn_of_skipped(rank, receipt.skipped)
    verified = manifest.verify(storage.rclone, storage.layout, receipts)
    text = verified.to_json().encode()
    storage.rclone.write(storage.layout.manifest, text)
    with LeaseStore().edit(lease.run) as stored:
        stored.manifest_sha256 = hashlib.sha256(text).hexdigest()
    size = sum(entry.size for entry in verified.files)
    log.info("Verified the artifacts (files: %d, size: %.1f MB)", len(verified.files), size / 1e6)


def _warn_of_skipped(rank: int, paths: list[str]) -> None:
    for path in paths:
        log.warning("Rank %d: %s was not stored. It is a broken or circular link, a socket or a pipe.", rank, path)


def _empty_the_pods(lease: Lease, done: Container[int], raise_if_stopped: Callable[[], None]) -> None:
    try:
        training = Training(lease.run)
        training.gang.request_stop(GRACE_WHEN_CANCELLED)
        ranks = _wait_for_uploads(training, raise_if_stopped).ranks
    except (TrainingError, ProvisionError):
        log.warning("The cluster is gone, so only what the ranks had stored by then is kept.")
        return
    except StateError:
        raise
    except API_ERRORS as error:
        raise PodsUnreachableError(f"the pods cannot be asked for their files: {said_by(error)}") from error
    failures: list[Exception] = []
    for rank in ranks:
        if rank.is_saving_or_yet_to and now() >= lease.limits.destroy:  # fetching it all instead would take longer yet
            failures.append(StorageError(f"rank {rank.number} had not stored everything within {lease.limits.cap}."))
        elif rank.report and not rank.report.saved and rank.has_a_live_sidecar and rank.number not in done:
            try:
                _rescue(training, rank)
            except (StorageError, UnreachableError) as error:
                failures.append(error)
    if failures:
        may_pass = any(isinstance(error, UnreachableError) for error in failures)
        raise (PodsUnreachableError if may_pass else StorageError)("\n".join(map(str, failures)))
    if not lease.kept_until:
        with suppress(*API_ERRORS):  # it only speeds up the destroy
            training.gang.release()


def _wait_for_uploads(training: Training, raise_if_stopped: Callable[[], None]) -> GangStatus:
    within_the_cap = (training.lease.limits.destroy - now()).total_seconds()
    deadline = time.monotonic() + min(max(within_the_cap, GRACE_WHEN_CANCELLED), _SECONDS_FOR_UPLOADS)
    while True:
        status = training.gang.status()
        if not any(rank.is_saving_or_yet_to for rank in status.ranks) or time.monotonic() > deadline:
            return status
        raise_if_stopped()
        time.sleep(0.5)


def _rescue(training: Training, rank: Rank) -> None:
    """The only time that a run's results pass through Airflow."""
    assert rank.pod is not None
    assert rank.report is not None
    lease = training.lease
    folder = settings.home() / "rescue" / lease.run / f"rank-{rank.number}"
    folder.mkdir(parents=True, exist_ok=True)
    if rank.report.held:
        log.info("Fetching the files of rank %d from its pod.", rank.number)
    else:
        log.warning("Rank %d could not store its files. Fetching them from its pod.", rank.number)
    try:
        _warn_of_skipped(rank.number, _fetch(training.gang, rank.pod["metadata"]["name"], folder))
    except _FETCH_ERRORS as error:
        # After a good training, the task's retries are worth the wait: `destroy` takes the only copy.
        kind = UnreachableError if rank.report.held else StorageError
        raise kind(f"The files of rank {rank.number} could not be fetched: {said_by(error)}") from error
    try:
        storage = RunFiles(lease)
        save_rank(storage.rclone, folder, storage.layout, lease.attempt, rank.number)
    except MayflyError as error:
        raise StorageError(f"The files and the log of rank {rank.number} are safe in {folder}") from error
    log.info("The files of rank %d have now reached storage.", rank.number)
    files.remove_tree(folder)
    with suppress(OSError):  # unless another rank's files had to stay
        folder.parent.rmdir()


# The pod holds the only copy, and `destroy` comes next.
@retry(retry=retry_if_exception_type(_FETCH_ERRORS), stop=stop_after_attempt(6), wait=wait_exponential(), reraise=True)
def _fetch(gang: GangClient, pod: str, folder: Path) -> list[str]:
    archive = folder.with_suffix(".tar")
    skipped = gang.download_results(pod, archive)
    _unpack(archive, folder)
    return skipped


def _unpack(archive: Path, folder: Path) -> None:
    """Plain files below `folder` only: the archive comes from a pod that ran other people's code."""
    with tarfile.open(archive) as tar:
        for member in tar:
            path = Path(os.path.normpath(folder / member.name))
            if (
                path.is_relative_to(folder)
                and (member.isfile() or member.islnk())
                and (content := tar.extractfile(member))
            ):
                path.parent.mkdir(parents=True, exist_ok=True)
                with path.open("wb") as file:
                    shutil.copyfileobj(content, file)
    archive.unlink()
