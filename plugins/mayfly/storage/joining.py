"""Makes plain files of what was stored in pieces, and deletes the parts of uploads that were cut off."""

import logging
from collections.abc import Collection, Iterable

from mayfly.errors import StorageError
from mayfly.storage import pieces, unfinished
from mayfly.storage.layout import RunLayout
from mayfly.storage.parallel import side_by_side
from mayfly.storage.rclone import Rclone
from mayfly.storage.stored_log import StoredLog

log = logging.getLogger(__name__)

_FILES_AT_ONCE = 4


def join(rclone: Rclone, remotes: Iterable[str]) -> None:
    """Joins those of the files whose pieces are all there, and deletes all their pieces. No pod may be writing them."""

    def join_one(remote: str) -> None:
        if (found := pieces.find(rclone, remote)) and (store := rclone.remote):
            from mayfly.storage.google_compose import compose  # slow to import

            rclone.patiently(lambda: compose(store, found, remote))
        rclone.purge(f"{remote}{pieces.SUFFIX}")

    if pieces.are_used(rclone):
        side_by_side(join_one, remotes, _FILES_AT_ONCE)


def join_the_artifacts(rclone: Rclone, layout: RunLayout) -> None:
    if pieces.are_used(rclone):
        join(
            rclone,
            (f"{layout.root}/{each}" for each in unfinished.read(rclone, layout) if each.startswith("artifacts/")),
        )


def finish_uploads(rclone: Rclone, layout: RunLayout) -> None:
    """For a run that has no pod left. Can be repeated."""
    if not (paths := unfinished.read(rclone, layout)):
        return
    logs = [each for each in paths if each.startswith("logs/")]
    join(rclone, (f"{layout.root}/{each}" for each in paths if each not in logs))
    for path in logs:
        StoredLog(rclone, f"{layout.root}/{path}").join()
    try:
        _discard_parts(rclone, layout, paths)
    except StorageError as error:
        log.warning("Parts of an upload that was cut off may stay in %s, where they are billed: %s", layout.root, error)
    else:
        rclone.purge(layout.unfinished)


def _discard_parts(rclone: Rclone, layout: RunLayout, paths: Collection[str]) -> None:
    """Neither store lists them with its objects."""

    def discard_blocks(path: str) -> None:
        if not rclone.stat(f"{layout.root}/{path}"):  # any write discards them
            rclone.write(f"{layout.root}/{path}", b"")
            rclone.delete_files(layout.root, [path])

    if rclone.remote and rclone.remote.kind == "azureblob":
        side_by_side(discard_blocks, paths)
    elif rclone.remote and rclone.remote.kind == "s3":
        # By a prefix of the key, and the run's own folder is a prefix of its next round's.
        for folder in {f"{layout.root}/{each.partition('/')[0]}" for each in paths}:
            rclone.run(f"abort the uploads to {folder}", ["backend", "cleanup", folder, "--option=max-age=-1h"])
