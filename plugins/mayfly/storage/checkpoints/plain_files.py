"""Turns a snapshot into plain files, with its links resolved, and copies them to a store or a folder."""

from collections.abc import Collection, Iterable
from dataclasses import replace
from pathlib import Path

from mayfly.checkpoints import names
from mayfly.checkpoints.model import Entry
from mayfly.checkpoints.store import CheckpointStore
from mayfly.storage import joining
from mayfly.transfer import large_files
from mayfly.transfer.rclone import in_batches

_LONGEST_CHAIN = 8  # of links that point to links


def plain_files(entries: Collection[Entry]) -> tuple[list[Entry], list[Entry]]:
    """Returns the files, with a copy of its target in place of each link, and the links that lead to nothing."""

    def files_of(link: Entry, depth: int) -> list[Entry]:
        if depth > _LONGEST_CHAIN or names.is_within(link.path, link.link):
            return []
        found = []
        for each in entries:
            if names.is_within(each.path, link.link):
                at_the_link = _at(each, link.path + each.path.removeprefix(link.link))
                found += files_of(at_the_link, depth + 1) if each.link else [at_the_link]
            elif each.link and names.is_within(link.link, each.path):
                found += files_of(replace(link, link=each.link + link.link.removeprefix(each.path)), depth + 1)
        return found

    targets = [(link, files_of(link, 0)) for link in entries if link.link]
    files = [*(each for each in entries if not each.link), *(file for _, found in targets for file in found)]
    return [_at(each, names.storable(each.path)) for each in files], [link for link, found in targets if not found]


def copy_files(store: CheckpointStore, files: Iterable[Entry], destination: str | Path) -> None:
    """Copies the files that exist, and leaves checking them to the caller. No pod may be writing a large one."""
    rclone, entries = store.rclone, [each for each in files if not each.link]
    joining.join(rclone, {f"{store.root}/{each.stored_at}" for each in entries if each.pieces_sha256})
    for some in in_batches(entries):
        unmoved = {path for path, _, _ in rclone.inspect(store.root, sorted({each.stored_at for each in some}))}
        pairs = []
        for entry in some:
            path = names.storable(entry.path)
            pairs.append(
                (f"{store.root}/{entry.stored_at if entry.stored_at in unmoved else path}", f"{destination}/{path}")
            )
        rclone.transfer("copy", [(source, target) for source, target in pairs if source != target])


def place_of(store: CheckpointStore, entry: Entry) -> str:
    """Returns where a large file is. It may have been moved to its own name by now."""
    uploaded = f"{store.root}/{entry.stored_at}"
    return uploaded if large_files.find(store.rclone, uploaded) else f"{store.root}/{names.storable(entry.path)}"


def _at(entry: Entry, path: str) -> Entry:
    return entry if path == entry.path else replace(entry, path=path, stored_as=entry.source * (entry.source != path))
