"""
Finds a run's checkpoints from its lease, and adds those that `artifacts_from_checkpoints` matches to its artifacts.
"""

from collections.abc import Sequence
from dataclasses import replace

from mayfly.checkpoints import names, selection
from mayfly.checkpoints.model import Entry, Snapshot
from mayfly.checkpoints.selection import Retention
from mayfly.checkpoints.store import CheckpointStore
from mayfly.errors import StorageError
from mayfly.lease import Lease
from mayfly.storage.checkpoints.finalize import RunCheckpoints
from mayfly.storage.checkpoints.plain_files import copy_files, place_of, plain_files
from mayfly.storage.manifest import Manifest, ManifestEntry
from mayfly.storage.run_storage import RunStorage
from mayfly.transfer import large_files, trees

_PATHS_SHOWN = 20


def checkpoints_of(lease: Lease, storage: RunStorage | None = None) -> RunCheckpoints:
    storage, job = storage or RunStorage(lease), lease.job
    rules = Retention(None if job.keep_checkpoints == "all" else job.keep_checkpoints, job.artifacts_from_checkpoints)
    return RunCheckpoints(CheckpointStore(storage.rclone, storage.layout), rules, lease.step.attempt, job.num_nodes)


def has_a_checkpoint(checkpoints: RunCheckpoints) -> bool:
    """Returns whether the newest snapshot holds more than logs."""
    return any(not entry.is_log for snapshot in checkpoints.snapshots()[:1] for entry in snapshot.entries)


def add_to_the_artifacts(checkpoints: RunCheckpoints, snapshots: Sequence[Snapshot], manifest: Manifest) -> list[str]:
    """Copies the matching files within storage, and adds them to the manifest. Returns what is wrong."""
    store, globs = checkpoints.store, checkpoints.rules.artifact_globs
    if not globs:
        return []
    files = plain_files(selection.whole(snapshots[0]))[0] if snapshots else []
    listed = {each.path: each.sha256 for each in manifest.files}
    chosen = [_with_sha256(store, each) for each in files if any(names.matches(each.path, glob) for glob in globs)]
    due = [each for each in chosen if each.path not in listed]
    copy_files(store, due, store.layout.tree("artifacts"))
    if fault := trees.first_fault(
        store.rclone, store.layout.tree("artifacts"), [each.as_file(each.path) for each in due]
    ):
        raise StorageError(f"{fault}. Check what else writes to this storage.")
    manifest.files += [ManifestEntry(path=each.path, size=each.size, sha256=each.sha256) for each in due]
    manifest.files.sort(key=lambda each: each.path)
    tops = sorted({each.path.partition("/")[0] for each in files})
    found = ", ".join(map(repr, tops[:_PATHS_SHOWN])) + " and more" * (len(tops) > _PATHS_SHOWN) if tops else "nothing"
    return [
        *(
            f"artifacts_from_checkpoints: {glob!r} matches no finished file in $MAYFLY_CHECKPOINT_DIR, which holds "
            f"{found}. A pattern starts at that folder, and `**/*.pt` finds such files at any depth."
            for glob in globs
            if not any(names.matches(each.path, glob) for each in chosen)
        ),
        *(
            f"artifacts_from_checkpoints: {each.path!r} is in $MAYFLY_OUTPUT_DIR too, with other bytes. Rename one."
            for each in chosen
            if listed.get(each.path, each.sha256) != each.sha256
        ),
    ]


def _with_sha256(store: CheckpointStore, entry: Entry) -> Entry:
    """
    Returns the entry with its checksum. A large file has none if no pattern matched the name under which it was stored.
    """
    if entry.sha256:
        return entry
    return replace(entry, sha256=large_files.sha256_of(store.rclone, place_of(store, entry), entry.as_file(entry.path)))
