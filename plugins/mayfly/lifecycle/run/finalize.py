"""Turns a run's artifacts, checkpoints and logs into plain files once its cluster is gone, and deletes the pieces."""

import logging

from mayfly.checkpoints.store import UPLOADS
from mayfly.errors import MayflyError, StorageError
from mayfly.lease import Lease
from mayfly.lifecycle.step.checkpoints import checkpoints_of
from mayfly.state import heartbeats
from mayfly.storage import joining, manifest
from mayfly.storage.manifest import Manifest
from mayfly.storage.run_storage import RunStorage
from mayfly.transfer.checksums import LARGE

log = logging.getLogger(__name__)


def finalize_files(lease: Lease, storage: RunStorage, *, has_failed: bool) -> list[str]:
    """
    Joins the artifacts and publishes the checkpoints. Returns what is wrong with the artifacts.

    Raises StorageError only if they cannot be joined and the run has not failed otherwise (`has_failed` is False).
    """
    if lease.holds_a_cluster:
        return []
    with heartbeats.beating(lease.run, at_once=False):
        faults = join_artifacts(lease, storage, has_failed=has_failed)
        _publish_checkpoints(lease, storage)
    return faults


def join_artifacts(lease: Lease, storage: RunStorage, *, has_failed: bool) -> list[str]:
    """Does the first half of `finalize_files`, which a named step needs before the next can read its artifacts."""
    try:
        faults = _join_the_artifacts(lease, storage, has_failed)
    except MayflyError as error:
        if not has_failed:
            raise
        log.warning("Some artifacts stay in pieces, where `download` finds them: %s", error)
        return []
    lease.step.mark_joined()
    return faults


def has_finalized_a_step(lease: Lease) -> bool:
    """Publishes a named step's checkpoints, and deletes what it needed while it ran. Returns whether that worked."""
    try:
        storage = RunStorage(lease)
        if not lease.closed and lease.step.awaits_a_join:
            return False
        is_published = _publish_checkpoints(lease, storage)
        storage.rclone.purge(storage.layout.transit)
    except MayflyError as error:
        log.warning("The files of %s stay as they were uploaded: %s", lease.step_key.title, error)
        return False
    return is_published


def _publish_checkpoints(lease: Lease, storage: RunStorage) -> bool:
    try:
        if "train" in lease.phases or lease.origin.resumes:
            checkpoints_of(lease, storage).publish(ended_well=lease.completed("train"))
    except StorageError as error:
        log.warning("Some checkpoints stay in checkpoints/%s, where `run --resume` finds them: %s", UPLOADS, error)
        return False
    finally:
        joining.delete_unfinished_uploads(storage.rclone, storage.layout)
    return True


def _join_the_artifacts(lease: Lease, storage: RunStorage, has_failed: bool) -> list[str]:
    """
    Joins the pieces of the uploads that `collect` has checked. A pod of an earlier attempt may have made other uploads.
    """
    rclone, layout = storage.rclone, storage.layout
    checked: dict[str, set[int]] = {}
    if lease.step.awaits_a_join:
        checked = manifest.mtimes_in(manifest.read_receipts(rclone, layout, lease.step.attempt, lease.job.num_nodes))

    def wanted(remote: str) -> set[int] | None:
        path = remote.removeprefix(f"{layout.tree('artifacts')}/")
        is_all_there_is = has_failed and path not in checked and not rclone.stat(remote)
        return None if is_all_there_is else checked.get(path, set())

    joining.join_the_artifacts(rclone, layout, wanted)
    return _lost_in_joining(storage) if lease.step.awaits_a_join and not has_failed else []


def _lost_in_joining(storage: RunStorage) -> list[str]:
    rclone, layout = storage.rclone, storage.layout
    listed = Manifest.parse(rclone.read(layout.manifest) or b"", layout.manifest).files
    large = {each.path: each.size for each in listed if each.size > LARGE}
    joined = {path: size for path, size, _ in rclone.inspect(layout.tree("artifacts"), large)}
    return [
        f"verdict: the pieces of {layout.tree('artifacts')}/{path} were lost or altered before they were joined, "
        "so that file is lost. Check what else writes to this storage."
        for path, size in large.items()
        if joined.get(path) != size
    ]
