"""Finalizes checkpoints: records an attempt's last saves, and moves a run's kept files to their final paths."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from mayfly.checkpoints import agreement, names, selection
from mayfly.checkpoints.assembly import Assembly, assemble
from mayfly.checkpoints.model import FORMAT, Entry, Inventory, Part, Snapshot
from mayfly.checkpoints.selection import Retention
from mayfly.checkpoints.store import UPLOADS, V1_UPLOADS, CheckpointStore, no_snapshot, upload_folder
from mayfly.checkpoints.uploads import store_what_is_left
from mayfly.errors import ConflictError
from mayfly.storage import joining
from mayfly.storage.checkpoints.plain_files import copy_files, plain_files
from mayfly.storage.checkpoints.v1.store import V1Store
from mayfly.transfer import trees

log = logging.getLogger(__name__)

_warn = partial(log.warning, "%s")


@dataclass(frozen=True)
class RunCheckpoints:
    """A run's checkpoints, as Airflow and the commands see them."""

    store: CheckpointStore
    rules: Retention
    attempt: int  # the run's newest attempt
    size: int  # the number of ranks

    def snapshots(self) -> list[Snapshot]:
        """Returns the snapshots, newest first, with the one that `commit_pending` would add. It writes nothing."""
        stored = self.store.snapshots(_warn) or V1Store(self.store).snapshots(_warn)
        pending = self._pending(stored, self.store.parts(self.attempt, self.size, _warn, stored))
        return [pending.snapshot, *stored] if pending and pending.has_changes else stored

    def commit_pending(self) -> list[Snapshot]:
        """
        Records the last saves of an attempt that has ended, and returns all snapshots, the newest first.

        It can be repeated. It deletes nothing, since the newest save may yet prove damaged. A conflict is raised once
        the rest is recorded.
        """
        stored = self.store.snapshots(_warn)
        parts = self.store.parts(self.attempt, self.size, _warn, stored)
        if not parts and not any(each.entries and not _is_from_v1(each) for each in stored):
            return self._commit_v1(stored)
        if pending := self._pending(stored, parts):
            if pending.has_changes:
                self.store.add(pending.snapshot)
                stored = [pending.snapshot, *stored]
                for line in pending.news(self.rules):
                    log.info("%s", line)
                if warning := pending.warning():
                    _warn(warning)
            if pending.conflicts:
                raise pending.conflicts[0]
        return stored

    def store_fetched(self, results: Path, rank: int) -> None:
        """Uploads what a rank had left to store, from a copy of its results."""
        store_what_is_left(self.store, results, self.attempt, rank)
        V1Store(self.store).store_fetched(results, self.attempt, rank)

    def damage_in(self, snapshot: Snapshot) -> str | None:
        """Returns the first fault in what this attempt has stored of the saves that would be restored, if any."""
        newest = [each for each in selection.restorable(snapshot, self.rules) if each.attempt == self.attempt]
        fault = self.store.first_fault(newest)
        return fault and f"{fault}. Check what else writes to this storage."

    def publish(self, *, ended_well: bool) -> None:
        """Moves the kept files to checkpoints/PATH. Call it only once no pod is left that could overwrite them."""
        if {UPLOADS, V1_UPLOADS}.isdisjoint(self.store.rclone.children(self.store.root) or ()):
            return
        try:
            snapshots = self.commit_pending()
        except ConflictError:  # `collect` has reported it
            snapshots = self.store.snapshots()
        newest, rclone, root = snapshots[0] if snapshots else no_snapshot(), self.store.rclone, self.store.root
        files, dangling_links = plain_files(newest.entries)
        for link in dangling_links:
            _warn(f"checkpoints/{trees.printable(link.path)} links to {trees.printable(link.link)}, which is not kept.")
        files += self._unproven(newest)
        joining.join(rclone, {f"{root}/{each.stored_at}" for each in files if each.pieces_sha256})
        copy_files(self.store, [each for each in files if each.stored_as], root)
        rclone.transfer("move", ((f"{root}/{e.stored_at}", f"{root}/{e.path}") for e in files if not e.stored_as))
        V1Store(self.store).publish_the_unproven(self.attempt, self.size, _warn)
        V1Store(self.store).forget()
        self._keep_only(snapshots[: 1 if ended_well else self.rules.snapshots], snapshots)

    def copy_from_run(self, earlier: "RunCheckpoints") -> list[Entry]:
        """Copies another run's newest saves, and the ones before as a fallback. Returns what will be restored."""
        snapshots, uploads = earlier.snapshots()[:2], dict[tuple[tuple[str, str], str], str]()
        if not snapshots:
            return []
        kept = selection.whole(snapshots[0])
        old = selection.to_prune(kept, replace(self.rules, keep=self.rules.keep and 2), snapshots[0].spared)
        wanted = [selection.without(kept, old), *(selection.restorable(each, self.rules) for each in snapshots[1:])]
        # Attempts no longer tell the saves apart, and two nodes' clocks may differ.
        saves = sorted({(each.attempt, each.save) for entries in wanted for each in entries})
        order, copies = {save: number for number, save in enumerate(saves)}, []
        for age, (snapshot, entries) in enumerate(zip(snapshots, wanted, strict=True)):
            due = [each for each in entries if not each.link and (each.place, each.path) not in uploads]
            copy_files(earlier.store, due, f"{self.store.root}/{upload_folder(0, str(age))}")
            uploads |= {(each.place, each.path): upload_folder(0, str(age)) for each in due}
            taken = [
                replace(
                    each,
                    attempt=0,
                    save=order[each.attempt, each.save],
                    upload=uploads.get((each.place, each.path), ""),
                    stored_as=names.storable(each.path) if names.storable(each.path) != each.path else "",
                )
                for each in entries
            ]
            copies.append(Snapshot(FORMAT, 0, 2 - age, taken, snapshot.spared).with_its_id())
        for copy in reversed(copies):
            self.store.add(copy)
        return selection.restorable(copies[0], self.rules)

    def _pending(self, stored: Sequence[Snapshot], parts: dict[int, Part]) -> Assembly | None:
        """Assembles a snapshot from the ranks' last parts. Returns None if there are none, or they are outdated."""
        previous = stored[0] if stored else no_snapshot()
        if not parts or previous.attempt > self.attempt:
            return None
        # A lost rank counts with what it had stored by then.
        inventories = {
            rank: replace(parts[rank].inventory if rank in parts else Inventory(), is_last=True)
            for rank in range(self.size)
        }
        choice = agreement.choose(inventories, previous, self.attempt)
        return assemble(previous, parts, choice, self.attempt, self.rules, inventories)

    def _commit_v1(self, stored: list[Snapshot]) -> list[Snapshot]:
        """Commits the last saves of format 1, and rewrites its records as snapshots, which is all that pods read."""
        v1, conflict = V1Store(self.store), None
        try:
            v1.commit_pending(self.attempt, self.size, self.rules.keep or 1000, _warn)
        except ConflictError as error:
            conflict = error
        if converted := v1.snapshots(_warn):
            for snapshot in (each for each in reversed(converted) if each not in stored):
                self.store.add(snapshot)
            self.store.withdraw([each for each in stored if each.id not in {other.id for other in converted}])
        if conflict:
            raise conflict
        return converted or stored

    def _unproven(self, newest: Snapshot) -> list[Entry]:
        """
        Returns the files that the script closed with no sign that they are complete, unless their paths are taken.
        """
        parts = self.store.parts(self.attempt, self.size, known=[newest])
        taken = {each for entry in newest.entries for each in names.lineage(entry.path)}
        unproven: dict[str, Entry] = {}
        for rank, part in parts.items():
            agreed = newest.agreed_in(self.attempt).get(rank, {})
            later = [
                each for each in part.layers if each.stream and each.cut > getattr(agreed.get(each.stream), "id", 0)
            ]
            for layer in later:
                unproven = {e.path: e for e in selection.without(unproven.values(), {r.path for r in layer.removals})}
                unproven |= {
                    e.path: e
                    for e in layer.entries
                    if e.checksum and names.title_of(e.path) not in taken and e.path not in taken
                }
        for title in dict.fromkeys((*map(names.title_of, unproven), *map(names.storable, newest.withheld))):
            _warn(f"checkpoints/{title} is stored, but was not known to be whole, so no run resumes from it.")
        return plain_files(unproven.values())[0]

    def _keep_only(self, kept: Sequence[Snapshot], snapshots: Sequence[Snapshot]) -> None:
        """
        Deletes the records and uploads that the `kept` snapshots do not need.

        Of an older snapshot, only the files that were overwritten since stay, for `run --resume` to fall back on.
        """
        current = {each.path: each for each in kept[0].entries} if kept else {}
        overwritten = {
            snapshot.id: {
                each.stored_at
                for each in snapshot.entries
                if each.path in current and each.place != current[each.path].place and not each.is_log and not each.link
            }
            for snapshot in kept[1:]
        }
        self.store.withdraw([each for each in snapshots[1:] if not overwritten.get(each.id)])
        needed = {path for paths in overwritten.values() for path in paths}
        large = {each.stored_at for snapshot in kept[1:] for each in snapshot.entries if each.pieces_sha256}
        joining.join(self.store.rclone, (f"{self.store.root}/{path}" for path in needed & large))
        for folder in (UPLOADS, V1_UPLOADS):
            if not any(path.startswith(f"{folder}/") for path in needed):
                self.store.rclone.purge(f"{self.store.root}/{folder}")
                continue
            found = self.store.rclone.files(f"{self.store.root}/{folder}", at_any_depth=True)
            self.store.rclone.delete_files(self.store.root, {f"{folder}/{path}" for path in found} - needed)


def _is_from_v1(snapshot: Snapshot) -> bool:
    return (
        all(each.link or each.upload.startswith(f"{V1_UPLOADS}/") for each in snapshot.entries) and not snapshot.agreed
    )
