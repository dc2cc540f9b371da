"""Makes the next snapshot from the last one and the ranks' parts, as if all ranks had written to one disk."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from mayfly.checkpoints import agreement, names, selection
from mayfly.checkpoints.model import (
    FORMAT,
    SECONDS_OF_ONE_SAVE,
    Choice,
    Entry,
    Inventory,
    Part,
    Removal,
    Snapshot,
    worth_naming,
)
from mayfly.checkpoints.selection import Retention
from mayfly.errors import ConflictError
from mayfly.transfer import trees

_SAVES_NAMED = 5


@dataclass
class Assembly:
    """A new snapshot, and how it differs from the previous one."""

    snapshot: Snapshot
    has_changes: bool = False
    added: list[Entry] = field(default_factory=list)
    pruned: list[str] = field(default_factory=list)  # the members that leave storage now
    discarded: list[Entry] = field(default_factory=list)  # stored, and deleted or pruned before any record named them
    differing: list[str] = field(default_factory=list)  # small files of which the lowest rank's copy was taken
    conflicts: list[ConflictError] = field(default_factory=list)  # the saves with these conflicts were left out

    def news(self, rules: Retention) -> list[str]:
        """Returns log lines: one for each of the newest saves that the snapshot adds, and one for what it prunes."""
        sizes: Counter[str] = Counter()
        for entry in sorted(worth_naming(self.added), key=lambda each: (each.save, each.at)):
            sizes[names.title_of(entry.path)] += entry.size
        shown = list(sizes.items())[-_SAVES_NAMED:]
        lines = [f"Stored {len(sizes) - len(shown)} files and folders of checkpoints"] * (len(sizes) > len(shown))
        lines += [f"Stored the checkpoint {title} ({size / 1e6:.1f} MB)" for title, size in shown]
        if self.pruned:
            paths = ", ".join(map(names.storable, self.pruned))
            lines.append(f"Deleted from storage, since keep_checkpoints is {rules.keep}: {paths}")
        return lines

    def warning(self) -> str | None:
        if not self.differing:
            return None
        more = f" and {len(self.differing) - 1} more" * (len(self.differing) > 1)
        path = names.storable(self.differing[0])
        return f"Several ranks wrote different bytes to checkpoints/{path}{more}. The lowest rank's copy is kept."


def assemble(
    previous: Snapshot,
    parts: Mapping[int, Part],
    choice: Choice,
    attempt: int,
    rules: Retention,
    inventories: Mapping[int, Inventory],
) -> Assembly:
    """Builds the next snapshot from the previous one and the ranks' agreed saves, without the old checkpoints."""
    is_new_attempt = previous.attempt != attempt
    pruned = {} if is_new_attempt else dict(previous.pruned)
    result = Assembly(Snapshot(FORMAT, attempt, 1 if is_new_attempt else previous.number + 1, agreed=choice))
    written, removals = _chosen_changes(parts, choice)
    written = [each for each in written if not _was_pruned(each, pruned)]
    disk = _Disk(attempt, removals, written)
    base = _repaired(previous.entries, parts) if is_new_attempt else previous.entries
    old = [moved for each in base if (moved := disk.after_removals(each))]
    new = [moved for each in written if (moved := disk.after_removals(each)) and not _was_pruned(moved, pruned)]
    entries = _overlay(old, new, result)
    present = (each for entry in entries for each in names.lineage(entry.path))
    spared = {*previous.spared, *(each for part in parts.values() for each in part.spared)}.intersection(present)
    result.snapshot.entries = entries
    result.snapshot.withheld = withheld = _withheld(previous, result.snapshot, inventories)
    to_prune = selection.to_prune(selection.whole(result.snapshot), rules, spared)
    kept = selection.without(entries, to_prune)
    for entry in (*entries, *new):
        for path in to_prune.intersection(names.lineage(entry.path)):
            pruned[path] = sorted({*pruned.get(path, ()), entry.upload})
    paths = {each.path for each in kept}
    result.pruned = sorted(to_prune, key=lambda path: (getattr(names.member_at(path), "numbers", ()), path))
    result.discarded = [each for each in written if each.path not in paths and disk.is_gone(each, to_prune)]
    result.snapshot.entries = sorted(kept, key=lambda each: each.path)
    result.snapshot.spared, result.snapshot.pruned = sorted(spared), pruned
    result.snapshot = result.snapshot.with_its_id()
    before = {each.path: each for each in previous.entries}
    result.added = [each for each in kept if before.get(each.path) != each]
    result.has_changes = bool(result.added) or paths != before.keys() or withheld != previous.withheld
    result.has_changes |= result.snapshot.spared != previous.spared
    return result


def _chosen_changes(parts: Mapping[int, Part], choice: Choice) -> tuple[list[Entry], dict[int, list[Removal]]]:
    """Returns the writes and removals up to the chosen cuts, without numbered saves that still lack a stored file."""
    written: list[Entry] = []
    removals: dict[int, list[Removal]] = {}
    for rank, part in parts.items():
        upto = {stream: cut.id for stream, cut in choice.get(rank, {}).items()}
        layers = [each for each in part.layers if not each.stream or each.cut <= upto.get(each.stream, -1)]
        entries = sorted((entry for layer in layers for entry in layer.entries), key=lambda each: each.at)
        written += {entry.path: entry for entry in entries}.values()
        removals[rank] = [removal for layer in layers for removal in layer.removals]
    lacking = {item.path for each in written if not each.is_stored and (item := names.item_of(each.path))}
    return [each for each in selection.without(written, lacking) if each.is_stored], removals


def _withheld(previous: Snapshot, snapshot: Snapshot, inventories: Mapping[int, Inventory]) -> list[str]:
    """
    Returns the numbered folders that are incomplete, and so must not be restored.

    What an earlier attempt left unfinished stays withheld until the script writes it again.
    """
    saved = [each for each in snapshot.entries if not each.is_log]
    stale = {each for entry in saved if entry.attempt < snapshot.attempt for each in names.lineage(entry.path)}
    is_done = all(each.ended_well for each in inventories.values())
    early = () if is_done else _folders_with_only_logs(snapshot.entries, inventories)
    return sorted({*stale.intersection(previous.withheld), *agreement.disproved(inventories, snapshot), *early})


def _repaired(entries: list[Entry], parts: Mapping[int, Part]) -> list[Entry]:
    """Returns the entries with the restore's repairs applied. All ranks restored the same, so any rank's will do."""
    if not parts:
        return entries
    repairs = parts[min(parts)].repairs
    return [*selection.without(entries, {each.path for each in repairs.removals}), *repairs.entries]


def _was_pruned(entry: Entry, pruned: Mapping[str, Sequence[str]]) -> bool:
    return any(entry.upload in pruned.get(each, ()) for each in names.lineage(entry.path))


class _Disk:
    """Applies one rank's deletions and renames to the files of all."""

    def __init__(self, attempt: int, removals: Mapping[int, Sequence[Removal]], written: Iterable[Entry]) -> None:
        self._attempt = attempt
        self._removals: dict[str, list[tuple[int, Removal]]] = {}
        for rank, own in removals.items():
            for removal in own:
                self._removals.setdefault(removal.path, []).append((rank, removal))
        self._last_writes: dict[tuple[int, str], float] = {}  # by rank and removed path
        for entry in written:
            for path in filter(self._removals.__contains__, names.lineage(entry.path)):
                self._last_writes[entry.rank, path] = max(entry.at, self._last_writes.get((entry.rank, path), 0))

    def is_gone(self, entry: Entry, pruned: set[str]) -> bool:
        return self.after_removals(entry) is None or not pruned.isdisjoint(names.lineage(entry.path))

    def after_removals(self, entry: Entry, since: float = -1) -> Entry | None:
        """Returns the entry as other ranks' renames of its folders have moved it, or None if it was removed."""
        if not (found := self._removal_of(entry, since)):
            return entry
        rank, removal = found
        if rank == entry.rank or entry.attempt < self._attempt or not removal.moved_to or removal.path == entry.path:
            return None
        path = removal.moved_to + entry.path.removeprefix(removal.path)
        moved = replace(entry, path=path, stored_as=entry.source, at=max(entry.at, removal.at), is_moved=True)
        return self.after_removals(moved, removal.at)

    def _removal_of(self, entry: Entry, since: float) -> tuple[int, Removal] | None:
        found = [
            (rank, removal)
            for path in names.lineage(entry.path)
            for rank, removal in self._removals.get(path, ())
            if removal.at > since and self._applies(rank, removal, entry)
        ]
        return min(found, key=lambda each: (each[0] != entry.rank, each[1].at), default=None)

    def _applies(self, rank: int, removal: Removal, entry: Entry) -> bool:
        if entry.attempt < self._attempt or not removal.at:
            return entry.attempt < self._attempt
        if rank == entry.rank:
            return entry.at < removal.at
        # Ranks need not be in step: each may clear a folder before it writes its own part, or delete an old save early.
        if self._last_writes.get((rank, removal.path), 0) >= removal.at:
            return entry.at < removal.at - SECONDS_OF_ONE_SAVE
        if removal.moved_to:
            return entry.at < removal.at + 1
        return entry.at < removal.at or names.member_at(removal.path) is not None


def _overlay(old: Sequence[Entry], new: Sequence[Entry], result: Assembly) -> list[Entry]:
    """Lays the new entries over the old. The later write wins, unless two ranks wrote one path in the same save."""
    by_path = {each.path: each for each in old}
    torn: set[tuple[int, int, int]] = set()
    for entry in new:
        other = by_path.setdefault(entry.path, entry)
        if other is entry:
            continue
        if (entry.is_moved and not other.writes) or (other.is_moved and not entry.writes):
            by_path[entry.path] = entry if entry.is_moved else other  # the renaming rank's own copy is the stale one
            continue
        if not _are_of_one_save(entry, other):
            by_path[entry.path] = entry if entry.position > other.position else other
            continue
        first, second = sorted((entry, other), key=lambda each: each.rank)
        by_path[entry.path] = first
        if (first.checksum, first.link) == (second.checksum, second.link):
            continue
        if all(each.is_minor or each.is_log or each.link for each in (first, second)):
            result.differing.append(entry.path)
        else:
            result.conflicts.append(trees.conflict((first.rank, second.rank), f"checkpoints/{entry.path}"))
            torn |= {first.save_id, second.save_id}
    if torn:
        rest = [each for each in new if each.save_id not in torn]
        return _overlay(old, rest, Assembly(result.snapshot))
    folders = {folder for path in by_path for folder in names.lineage(names.parent_of(path))}
    # One rank's file may lie where another's folder does. No disk can hold both.
    return [each for each in by_path.values() if each.path not in folders]


def _are_of_one_save(one: Entry, other: Entry) -> bool:
    if one.rank == other.rank or one.attempt != other.attempt:
        return False
    if one.is_log and other.is_log:
        return True
    is_near = abs(one.at - other.at) < SECONDS_OF_ONE_SAVE or names.item_of(one.path) is not None
    return is_near and one.writes == other.writes


def _folders_with_only_logs(entries: Sequence[Entry], inventories: Mapping[int, Inventory]) -> set[str]:
    """Returns the numbered folders that hold only logs. In a series of saves, each would look like a save."""
    saved = {each for entry in entries if not entry.is_log for each in names.lineage(entry.path)}
    series = {names.group_of(path) for path in saved if names.member_at(path)}
    series.update(group for each in inventories.values() for group in each.groups)
    items = filter(None, (names.item_of(names.parent_of(each.path)) for each in entries if each.is_log))
    return {item.path for item in items if item.path not in saved and names.group_of(item.path) in series}
