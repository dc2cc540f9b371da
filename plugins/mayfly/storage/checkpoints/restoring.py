"""Putting the newest whole checkpoint back into a folder."""

import json
import os
import shutil
from collections.abc import Callable, Container, Sequence
from pathlib import Path

from mayfly.errors import MayflyError
from mayfly.storage import trees
from mayfly.storage.checkpoints.choosing import newest
from mayfly.storage.checkpoints.offers import Checkpoint
from mayfly.storage.checkpoints.shelf import Shelf

_NOTE = ".restored.json"


class NothingToResumeError(MayflyError):
    """All that `run --resume` brought is damaged."""


def restore(shelf: Shelf, ids: Container[str], results: Path, complain: Callable[[str], object]) -> None:
    """
    Fills the checkpoint folder in `results`, from those that `ids` name. A store that fails raises StorageError: it
    must never pass for damage, or an outage would throw work away.
    """
    scratch, folder = results / ".restoring", results / "checkpoints"
    left = [each for each in shelf.checkpoints(complain) if each.id in ids]
    shutil.rmtree(scratch, ignore_errors=True)
    damaged: list[Checkpoint] = []
    fetched: set[str] = set()
    while True:
        wanted = list({each.name: each for each in reversed(newest(left, 1))}.values())
        if not (checkpoint := next((each for each in reversed(wanted) if each.id not in fetched), None)):
            break
        place = scratch / checkpoint.id
        if _fetch(shelf, checkpoint, place) and (fault := _fetch(shelf, checkpoint, place)):  # once may be the line
            complain(f"The checkpoint {checkpoint.name} is damaged, and is passed over: {fault}.")
            shutil.rmtree(place)
            damaged.append(checkpoint)
            left = [each for each in left if each != checkpoint and not _falls_back_with(each, checkpoint, left)]
        else:
            fetched.add(checkpoint.id)
    if damaged and not wanted:
        if not any(each.attempt for each in damaged):
            raise NothingToResumeError("every checkpoint of the run that it resumes is damaged")
        complain("No whole checkpoint is left, so training starts from the beginning.")
    for checkpoint in wanted:
        _put_in_place(checkpoint, scratch / checkpoint.id / checkpoint.name, folder / checkpoint.name)
    shutil.rmtree(scratch, ignore_errors=True)
    (results / _NOTE).write_text(json.dumps([[vars(each) for each in some] for some in (wanted, damaged)]))


def restored_and_damaged(results: Path) -> tuple[list[Checkpoint], list[Checkpoint]]:
    restored, damaged = json.loads((results / _NOTE).read_text()) if (results / _NOTE).exists() else ([], [])
    return [Checkpoint(**each) for each in restored], [Checkpoint(**each) for each in damaged]


def _fetch(shelf: Shelf, checkpoint: Checkpoint, folder: Path) -> str | None:
    folder.mkdir(parents=True, exist_ok=True)
    for part, paths in checkpoint.paths_by_part().items():
        shelf.rclone.fetch_files(f"{shelf.root}/{part}", paths, folder)
    fault = trees.first_fault_in(folder, checkpoint.files)
    return fault and fault.removeprefix(f"{folder}/")


def _falls_back_with(other: Checkpoint, damaged: Checkpoint, checkpoints: Sequence[Checkpoint]) -> bool:
    """A new optimizer.pt must not meet an old model.pt."""
    has_an_older = any(each.series == other.series and each.order < other.order for each in checkpoints)
    return other.round == damaged.round and other.series != damaged.series and has_an_older


def _put_in_place(checkpoint: Checkpoint, source: Path, place: Path) -> None:
    if place.is_dir() and not place.is_symlink():  # a restarted sidecar had come this far
        shutil.rmtree(place)
    place.unlink(missing_ok=True)
    if checkpoint.is_link and checkpoint.points_to:
        place.symlink_to(checkpoint.points_to)
        return
    # The script may run as any user, and may tell the newest by its time.
    for path in (source, *source.rglob("*")):
        path.chmod(0o777 if path.is_dir() else 0o666)
    source.rename(place)
    os.utime(place, (checkpoint.at, checkpoint.at))
