"""The versions of checkpoints that a rank holds by pins: what can be pinned, and when a pin is let go."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from mayfly.gang.pod.entries import Entry
from mayfly.storage import trees
from mayfly.storage.checkpoints.archives import examine
from mayfly.storage.checkpoints.offers import State, Version
from mayfly.storage.checkpoints.pins import Pin

NEWEST_PINNED = 3
_SECONDS_FOR_A_ROUND = 10  # within which a version that was offered may be asked for
_NO_FILE = "it is a broken or circular link, a socket or a pipe"
_TORCH_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt")


class UnfitError(Exception):
    """Why a file or folder cannot be stored as it is."""


@dataclass
class Held:
    version: Version
    pin: Pin
    paths: Sequence[str] = field(repr=False)
    needs_no_proof: bool = False  # that its writer lives on
    is_ready: bool = True  # unless it is being copied
    is_a_copy: bool = False

    @property
    def changes_with_its_file(self) -> bool:
        return not self.is_a_copy and not self.version.stored and self.version.present and not self.version.is_folder


@dataclass
class Holdings:
    versions: list[Held] = field(default_factory=list)  # the oldest first
    wanted: set[str] = field(default_factory=set)  # by an upload, so their pins outlast a drop

    def __iter__(self) -> Iterator[Held]:
        return iter(tuple(self.versions))

    def of(self, name: str | None) -> list[Held]:
        return [held for held in self if held.version.name == name]

    def drop(self, unwanted: Iterable[Held]) -> None:
        for held in list(unwanted):
            self.versions.remove(held)
            if held.version.id not in self.wanted:
                held.pin.drop()

    def await_copies(self) -> None:
        while not all(held.is_ready for held in self):
            time.sleep(0.002)

    def let_go(self, keep: int, now: float) -> None:
        """A pin of what the script has deleted or replaced takes disk space."""
        newer: Counter[str] = Counter()
        uploaded: set[str] = set()
        for held in self.versions[::-1]:
            version, series = held.version, held.version.series
            newer[series] += 1
            is_surplus = newer[series] > max(keep, NEWEST_PINNED) or (series in uploaded and not version.present)
            if is_surplus and version.id not in self.wanted and now > version.at + _SECONDS_FOR_A_ROUND:
                self.drop([held])
            uploaded |= {series} if version.stored else set()


def version_of(entry: Entry, state: State) -> Version:
    name, was = trees.printable(entry.name), entry.was and trees.printable(entry.was)
    at = entry.at if entry.outdated_at is None else entry.outdated_at
    return Version("", name, entry.generation, entry.began, at, state, entry.is_folder, not entry.size, was=was)


def hold(
    entry: Entry, place: Path, pin: Pin, points_to: str | None, not_stored: dict[str, str], *, script_has_ended: bool
) -> Held:
    """Adds the parts that it leaves out to `not_stored`. Raises UnfitError."""
    name, is_link = entry.name, bool(points_to) and place.is_symlink()
    is_folder = place.is_dir() and not is_link
    paths: list[str] = []
    others: list[str] = []
    if is_folder:
        paths, others = ([f"{name}/{path}" for path in each] for each in trees.files_in(place))
    elif not is_link:
        (paths if place.is_file() else others).append(name)
    if odd := next((path for path in (name, *paths) if trees.printable(path) != path), None):
        raise UnfitError(f"the name {odd!a} is not UTF-8, which storage needs")
    if others == [name]:
        raise UnfitError(_NO_FILE)
    if others and not script_has_ended:  # such a link may lead into the script's container, and is copied at the end
        raise UnfitError(f"{others[0]} is a link that leads out of the folder, or no file")
    not_stored |= {f"checkpoints/{path}": _NO_FILE for path in others}
    inherited = [entry.inherited[path] for path in paths if path in entry.inherited]
    paths = [path for path in paths if path not in entry.inherited]
    pin.create(paths, inherited)
    for path in paths:
        if (not is_folder or path.endswith(_TORCH_SUFFIXES)) and examine(pin.folder / path) == "cut":
            entry.distrust(path)
            raise UnfitError(f"{path} is cut short")
    is_marked = entry.measure({path: size for path, (size, _) in pin.contents()[0].items()})
    is_whole = not is_folder or entry.renamed or entry.has_a_newer_sibling or entry.outdated_at is not None
    version = version_of(entry, "marked" if is_marked else "whole" if is_whole else "quiet")
    version = replace(version, id=pin.id, is_folder=is_folder, is_link=is_link, points_to=points_to)
    version.is_empty = not (paths or is_link)
    return Held(version, pin, paths, entry.renamed or is_link or (is_folder and version.state != "quiet"))
