"""Deletes the files of old runs. It never touches a live run, a job's latest, or what a live run reads."""

from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import NamedTuple

from mayfly.errors import RecordError
from mayfly.job.values import is_valid_name
from mayfly.lease import Lease
from mayfly.lifecycle import pruned
from mayfly.lifecycle.pruned import Pruned
from mayfly.lifecycle.record import Latest
from mayfly.lifecycle.run.repeat import archives_of
from mayfly.records import now
from mayfly.state import locks
from mayfly.state.leases import LeaseStore
from mayfly.storage.run_storage import RunStorage, layout_of

_KEPT = ("run.json", "pruned.json")
_OF_CHECKPOINTS = ("checkpoints", "checkpoint-index")


class Outcome(NamedTuple):
    """What was deleted of a run, or would be. With `kept_because`, nothing."""

    run: str
    size: int = 0
    kept_because: str | None = None


def is_older(lease: Lease, age: timedelta) -> bool:
    return lease.closed and lease.ended is not None and lease.ended < now() - age


def prune(lease: Lease, *, only_checkpoints: bool, dry_run: bool = False) -> Outcome | None:
    """Deletes a closed run's files but run.json. Returns None if none were left. It is safe to repeat."""
    storage = RunStorage(lease)
    rclone, root = storage.rclone, storage.layout.root
    earlier = Pruned.of(storage)
    if earlier and earlier.is_done and (only_checkpoints or not earlier.only_checkpoints):
        return None
    only_checkpoints &= not earlier or earlier.only_checkpoints  # an interrupted one is finished
    sizes = {path: size for path, (size, _) in rclone.files(root, at_any_depth=True).items() if path not in _KEPT}
    places = _checkpoint_folders(lease) if only_checkpoints else {path.partition("/")[0] for path in sizes}
    doomed = {path: size for path, size in sizes.items() if not only_checkpoints or _is_in(path, places)}
    if not doomed and not earlier:
        return None
    note = Pruned(at=now(), only_checkpoints=only_checkpoints)
    with locks.lock(pruned.LOCK):
        if why := _why_it_stays(lease, storage):
            return Outcome(lease.run, kept_because=why)
        if not dry_run:
            note.save(storage)
    if not dry_run:
        # Files first, so that no manifest outlives what it lists.
        rclone.delete_files(root, sorted(places & sizes.keys()))
        for folder in sorted(places - sizes.keys()):
            if not only_checkpoints or any(path.startswith(f"{folder}/") for path in doomed):
                rclone.purge(f"{root}/{folder}")
        note.model_copy(update={"is_done": True}).save(storage)
    return Outcome(lease.run, sum(doomed.values()))


def prune_workdirs(leases: Sequence[Lease], just_pruned: Sequence[str] = (), *, dry_run: bool = False) -> int:
    """
    Deletes the archives that only pruned runs have used, and returns their size.

    :param leases: All runs of one job in one storage.
    :param just_pruned: Runs that count as pruned, whatever their folders say.
    """
    storage = RunStorage(leases[-1])
    stored = storage.rclone.files(folder := storage.layout.kept_workdirs)
    users: dict[str, list[Lease]] = {}
    for lease in reversed(leases):
        for checksum in archives_of(lease):
            users.setdefault(f"{checksum}.tar.gz", []).append(lease)

    def is_pruned(lease: Lease) -> bool:
        note = None if lease.run in just_pruned else Pruned.of(storage, layout_of(lease).root)
        return lease.run in just_pruned or bool(note and not note.only_checkpoints)

    unused = {name for name in stored.keys() & users.keys() if all(map(is_pruned, users[name]))}
    if not unused:
        return 0
    with locks.lock(pruned.LOCK):
        others = _runs_in(storage) - {lease.run for lease in leases}
        newer = [*_live_runs(), *LeaseStore().closed(sorted(others), lambda _: None)]
        # A run that has no lease here, as one of another installation, may have used any of them.
        notes = (
            Pruned.of(storage, f"{storage.layout.job_folder}/{run}") for run in others - {lease.run for lease in newer}
        )
        if not all(note and not note.only_checkpoints for note in notes):
            return 0
        needed = [*newer, *(each for lease in newer if not lease.closed for each in _forerunners(lease))]
        unused -= {f"{checksum}.tar.gz" for lease in needed for checksum in archives_of(lease)}
        if not dry_run:
            storage.rclone.delete_files(folder, sorted(unused))
    return sum(stored[name][0] for name in unused)


def closed_runs_beside(lease: Lease) -> list[Lease]:
    """Returns the closed runs that have a folder beside this one's, without reading any other job's."""
    runs = LeaseStore().closed(sorted(_runs_in(RunStorage(lease))), lambda _: None)
    return [each for each in runs if layout_of(each).latest == layout_of(lease).latest]


def _runs_in(storage: RunStorage) -> set[str]:
    names = storage.rclone.children(storage.layout.job_folder) or ()
    return {name for name in names if is_valid_name(name) and not name.startswith((".", "latest.json"))}


def _checkpoint_folders(lease: Lease) -> set[str]:
    steps = [
        f"steps/{step.name}/" + (f"{trial}/" if step.matrix else "")
        for step in lease.job.all_steps
        for trial in range(step.trial_count or 1)
    ]
    return {prefix + name for prefix in ("", *steps) for name in _OF_CHECKPOINTS}


def _is_in(path: str, folders: set[str]) -> bool:
    parts = path.split("/")
    return any("/".join(parts[:depth]) in folders for depth in (1, 3, 4))


def _why_it_stays(lease: Lease, storage: RunStorage) -> str | None:
    if (text := storage.rclone.read(storage.layout.latest)) and Latest.parse(
        text, storage.layout.latest
    ).run == lease.run:
        return "it is the job's latest"
    root = storage.layout.root
    for live in _live_runs():
        places = [each.location.rstrip("/") for each in live.all_inputs.values() if each.location]
        reads_it = any(f"{root}/".startswith(f"{each}/") or each.startswith(f"{root}/") for each in places)
        if reads_it or lease.run in [each.run for each in (live, *_forerunners(live))]:
            return f"the live run {live.run} reads it"
    return None


def _live_runs() -> list[Lease]:
    def refuse(error: RecordError) -> None:
        raise RecordError(f"{error}\nNothing is pruned until then, since that run may read any other.")

    return [each for each in LeaseStore().open(refuse) if not each.closed]


def _forerunners(lease: Lease) -> list[Lease]:
    """Returns the runs that this one repeats or resumes, and those that they resume."""
    return [each for name in (lease.origin.like, lease.origin.resumes) for each in _chain(name)]


def _chain(run: str | None) -> Iterator[Lease]:
    while run and (lease := LeaseStore().find(run)):
        yield lease
        run = lease.origin.resumes if lease.steps else None
