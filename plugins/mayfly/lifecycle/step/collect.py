"""The work of the `collect` task: stops the gang, gets every file into storage, checks it, and writes the manifest."""

import hashlib
import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import timedelta
from functools import partial

from tenacity import Retrying, retry_if_exception_type, stop_after_attempt, wait_exponential

from mayfly import settings
from mayfly.causes import describe
from mayfly.checkpoints import names
from mayfly.checkpoints.detection.changes import NO_FILE
from mayfly.errors import MayflyError, NoRoomError, StateError, StoppedError, StorageError, UnreachableError
from mayfly.lease import Lease
from mayfly.lifecycle import pending_writes, phases
from mayfly.lifecycle.step import rescue
from mayfly.lifecycle.step.checkpoints import add_to_the_artifacts, checkpoints_of
from mayfly.state import locks
from mayfly.state.leases import LeaseStore
from mayfly.storage import manifest
from mayfly.storage.run_storage import RunStorage
from mayfly.transfer import pieces
from mayfly.transfer.retry import retry_storage
from mayfly.util.clock import SYSTEM_CLOCK, Clock

log = logging.getLogger(__name__)

Alert = Callable[[str, str], None]  # is given the cause and the advice

_SECONDS_OF_AN_OUTAGE = 60
_BETWEEN_LOOKS_FOR_ROOM = timedelta(seconds=10)


def collect(run: str, raise_if_stopped: Callable[[], None], clock: Clock = SYSTEM_CLOCK) -> None:
    """Stores and verifies the run's results, before its cluster is destroyed. It is safe to repeat."""
    with LeaseStore().edit(run) as lease:
        lease.begin_teardown()
    with locks.lock(f"{run}.files", raise_if_stopped):
        lease = LeaseStore().get(run)
        if lease.closed or (lease.taken_over and lease.completed("collect")):
            log.info("%s has ended, and there is nothing more to collect.", lease.step_key.title)
        elif lease.steps:
            from mayfly.lifecycle.pipeline.conclude import collect_steps  # which calls this function for each

            collect_steps(lease, raise_if_stopped, clock)
        else:
            _collect(lease, raise_if_stopped, clock)


def collect_once_there_is_room(
    run: str, raise_if_stopped: Callable[[], None], alert: Alert, clock: Clock = SYSTEM_CLOCK
) -> None:
    """
    Runs `collect`, and retries for as long as the caps allow if a pod's files do not fit on this machine.

    The pods are kept meanwhile.
    """
    has_alerted = False
    while True:
        try:
            return collect(run, raise_if_stopped, clock)
        except NoRoomError as error:
            pending_writes.try_to_record(lease := LeaseStore().get(run))
            if clock.now() + _BETWEEN_LOOKS_FOR_ROOM >= lease.limits.destroy:
                raise NoRoomError(f"{error}\nThey are lost, since the run's {lease.limits.cap} is used up.") from None
            if not has_alerted:
                log.warning("%s\n%s", error, advice_without_room(lease))
                alert(str(error), advice_without_room(lease))
            has_alerted, resume_at = True, clock.now() + _BETWEEN_LOOKS_FOR_ROOM
        while clock.now() < resume_at:
            raise_if_stopped()
            clock.sleep(0.5)


def advice_without_room(lease: Lease) -> str:
    until = f"{lease.limits.destroy.astimezone():%Y-%m-%d %H:%M:%S %Z}"
    return (
        f"The pod is kept, and bills, until {until}, which is all that its {lease.limits.cap} allows. "
        f"Fix the storage or make room in {settings.home()}, and the run goes on. Or copy them out with "
        f"`mayfly exec {lease.step_key.arguments} -- sh -c 'tar -c -C $MAYFLY_OUTPUT_DIR .' > artifacts.tar`, "
        f"and end the run with `mayfly down {lease.run}`."
    )


def collect_with_retries(run: str, work: Callable[[], None]) -> None:
    """
    Runs `work` as the `collect` phase, with a few retries.

    It is for a caller that is about to destroy the cluster, and that Airflow does not retry.
    """
    retrying = Retrying(
        retry=retry_if_exception_type(UnreachableError),
        stop=stop_after_attempt(3),
        wait=wait_exponential(2),
        reraise=True,
    )
    with phases.recorded(run, "collect"):
        retrying(work)


def collect_if_skipped(
    run: str, raise_if_stopped: Callable[[], None], alert: Alert, clock: Clock = SYSTEM_CLOCK
) -> None:
    """
    Collects the results if the `collect` task has not.

    That task may have been marked by hand, or have used up its retries while the state was down.
    """
    lease = LeaseStore().get(run)
    if lease.ready_cluster and "train" in lease.phases and not lease.has_ended("collect") and not lease.taken_over:
        try:
            collect_with_retries(run, partial(collect_once_there_is_room, run, raise_if_stopped, alert, clock))
        except (StateError, StoppedError):
            raise
        except Exception as error:
            log.warning("Not all the work was saved: %s", describe(error))


def _collect(lease: Lease, raise_if_stopped: Callable[[], None], clock: Clock) -> None:
    done: set[int] = set()
    if lease.completed("train"):
        with suppress(MayflyError):  # storage that fails must not keep the pods' files from being rescued
            storage = RunStorage(lease)
            done = manifest.ranks_with_a_receipt(
                storage.rclone, storage.layout, lease.step.attempt, lease.job.num_nodes
            )
    has_had_a_gang = bool(lease.step.attempts) if lease.step_key.step else "train" in lease.phases
    if has_had_a_gang and len(done) < lease.job.num_nodes:
        rescue.save_pod_files(lease, done, raise_if_stopped)
        rescue.store_what_was_fetched(lease, _seconds_to_retry(lease, clock), raise_if_stopped)
    storage = RunStorage(lease)
    is_up = partial(rescue.store_is_up, storage)
    seconds = _seconds_to_retry(lease, clock)
    checksum, awaits_a_join, faults = retry_storage(
        partial(_verify, lease), seconds, raise_if_stopped, is_up, tell=partial(log.warning, "%s")
    )
    if checksum:
        with LeaseStore().edit(lease.key) as stored:
            stored.step.record_manifest(checksum, awaits_a_join=awaits_a_join)
    if faults:
        raise StorageError("\n".join(faults))


def _seconds_to_retry(lease: Lease, clock: Clock) -> float:
    """Returns how long to wait for a store that is down. It is short, since the cluster bills meanwhile."""
    return min(_SECONDS_OF_AN_OUTAGE, (lease.limits.destroy - clock.now()).total_seconds() / 2)


def _verify(lease: Lease) -> tuple[str | None, bool, list[str]]:
    """
    Verifies the stored files, and writes the manifest.

    Returns the manifest's checksum if there is anything to list, whether any file is in pieces, and what is wrong.
    """
    storage, job = RunStorage(lease), lease.job
    checkpoints = checkpoints_of(lease, storage)
    snapshots = checkpoints.commit_pending() if "train" in lease.phases else []
    # A damaged checkpoint fails the run, but the artifacts still get their manifest.
    damage = [fault] if snapshots and (fault := checkpoints.damage_in(snapshots[0])) else []
    has_checkpoints = bool(snapshots and snapshots[0].entries)
    del snapshots[bool(job.artifacts_from_checkpoints) :]  # frees memory for the receipts
    receipts = manifest.read_receipts(storage.rclone, storage.layout, lease.step.attempt, job.num_nodes)
    missing = sorted(set(range(job.num_nodes)) - set(receipts))
    if missing and lease.completed("train"):
        raise StorageError(
            f"rank {missing[0]} succeeded, but its receipt is not in {storage.layout.root}: its files were deleted "
            "there, or its pod was lost while it held them."
        )
    if not receipts:
        log.info("No rank has left any artifacts.")
        return None, False, damage
    verified = manifest.verify(storage.rclone, storage.layout, receipts)
    faults = [*_cut_off_artifacts(lease, receipts), *(damage or add_to_the_artifacts(checkpoints, snapshots, verified))]
    checksum = hashlib.sha256()
    for piece in verified.json_pieces():
        checksum.update(piece)
    storage.rclone.write(storage.layout.manifest, verified.json_pieces())
    for rank, receipt in receipts.items():
        rescue.warn_of_skipped(rank, receipt.skipped)
        for path, why in receipt.not_stored.items():
            log.warning("Rank %d: %s does not count as a checkpoint: %s.", rank, path, why)
        for path in receipt.held_logs:
            log.warning("Rank %d: a process still had the log %s open when the script ended.", rank, path)
    size = sum(entry.size for entry in verified.files)
    if not faults:
        log.info("Verified the artifacts (files: %d, size: %.1f MB)", len(verified.files), size / 1e6)
    if not verified.files and not faults and lease.completed("train"):
        log.warning(
            "%s",
            manifest.no_artifacts(lease.step_key.arguments, storage.layout, has_checkpoints=has_checkpoints),
        )
    reported = faults if lease.completed("train") else damage
    has_large_files = any("mtime_ns" in each for receipt in receipts.values() for each in receipt.artifacts)
    return checksum.hexdigest(), has_large_files and pieces.are_used(storage.rclone), reported


def _cut_off_artifacts(lease: Lease, receipts: Mapping[int, manifest.Receipt]) -> list[str]:
    def is_an_artifact(path: str) -> bool:
        kind, _, inside = path.partition("/")
        return kind == "artifacts" or any(names.matches(inside, glob) for glob in lease.job.artifacts_from_checkpoints)

    killed = [
        f"rank {rank} was still writing {path} when its script ended, and Mayfly had to kill the writer, so the file "
        "may be cut short. Let the script wait for it, as `wait` does in a shell."
        for rank, receipt in receipts.items()
        for path in filter(is_an_artifact, receipt.cut_off)
    ]
    return killed or [
        f"artifacts_from_checkpoints: rank {rank}'s {path} was not stored, since {why}."
        for rank, receipt in receipts.items()
        for path, why in receipt.not_stored.items()
        if is_an_artifact(path) and why != NO_FILE
    ]
