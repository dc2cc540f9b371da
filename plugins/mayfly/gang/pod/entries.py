"""One file or folder directly in the checkpoint folder, and what the kernel's news say about its latest save."""

import os
import re
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from mayfly.gang.pod.inotify import Event
from mayfly.gang.pod.writers import Sight, Writer, as_listed
from mayfly.storage.checkpoints.offers import StoredFile

# Of torch.distributed.checkpoint, Hugging Face's Trainer, Orbax, and for scripts of one's own.
WRITTEN_LAST = {".metadata", "trainer_state.json", "commit_success.txt", "_SUCCESS", "DONE", ".done", ".complete"}
_DRAFT = re.compile(
    r"(?:^|[-_.])(?:tmp|temp)(?:$|[-_.\d])|^\.|^tmp\w{8}$|\.(?:part|partial|incomplete|lock|swp)$|~$", re.I
)


def is_a_draft(name: str) -> bool:
    return bool(_DRAFT.search(name))


def has_no_number(name: str) -> bool:
    """Such a name will be written again."""
    return not re.search(r"\d", name)


@dataclass
class Entry:
    """Paths start at the checkpoint folder, and so with the entry's name."""

    name: str
    began: float
    at: float
    earlier_saves: int = 0
    is_folder: bool = False
    changed: bool = False  # since its last version was taken
    needs_a_look: bool = False
    was_opened: bool = False  # since the last look began, so that look may have missed a writer
    renamed: bool = False
    was: str | None = None
    refused_at: float | None = None  # its time when it could not be pinned
    has_a_newer_sibling: bool = False
    is_rewritten_in_place: bool = False
    outdated_at: float | None = None  # its time when the next of its series began. What is added later keeps that.
    inherited: dict[str, StoredFile] = field(default_factory=dict)
    _saves: Counter[str] = field(default_factory=Counter)
    _written: dict[str, int] = field(default_factory=dict)  # by path, the number of its last event
    _events: int = 0
    _largest: str = ""
    _created: set[str] = field(default_factory=set)
    _open: set[str] = field(default_factory=set)
    _uncounted: set[str] = field(default_factory=set)
    _writers: dict[str, set[Writer]] = field(default_factory=dict)
    _torn: set[str] = field(default_factory=set)
    _links: set[str] = field(default_factory=set)  # entrypoint.sh makes each anew at the end, which is no save
    _outdated: set[str] = field(default_factory=set)
    _is_being_removed: bool = False
    _is_saved_again: bool = False

    def note(self, event: Event, now: float) -> bool:
        """Returns whether that changed it."""
        path = event.path
        if event.kind == "opened" and path not in self._created:  # most often to be read
            self.was_opened = True
            return False
        if event.kind in {"deleted", "left"}:
            self._forget(path, event)
            self.at = now if self.changed else self.at
            return True
        self._touch(now)
        self._links |= {path} if event.is_link else set()
        self._is_being_removed &= path in self._links
        if path in self._outdated:
            self.outdated_at, self._outdated = None, set()
        if event.is_folder:
            return True
        self._events += 1
        if event.kind == "closed":
            was_there = path in self._written or path in self.inherited
            self.is_rewritten_in_place |= was_there and path not in self._uncounted
            self._is_saved_again &= path != self._largest
            self._open.discard(path)
            self._created.discard(path)
            self._uncounted.discard(path)
            self._saves[path] += 1
        elif event.kind == "opened":
            self._open.add(path)
        elif path not in self._written or event.kind != "found":
            self._uncounted.add(path)
            self.is_rewritten_in_place |= event.kind == "rewritten"
            self._created |= {path} if event.kind == "created" else set()
        if event.kind != "found" and path in self._written and self._saves[path] > (event.kind == "closed"):
            self.renamed = False
        self._written[path] = self._events
        self.inherited.pop(path, None)
        self._torn.discard(path)
        return True

    def see(self, sight: Sight, now: float, *, is_current: bool) -> None:
        """`is_current`: nothing has happened to it since the look."""
        held = sight.writers_of(self.name)
        for path, writers in held.items():
            if path not in self._writers and is_current:
                self._touch(now)
            self._writers.setdefault(path, set()).update(writers)
        if not is_current:
            return
        self.needs_a_look = False
        for listed in [path for path in self._writers if path not in held]:
            paths = [path for path in self._written if as_listed(path) == listed] if "?" in listed else [listed]
            if self._open.isdisjoint(paths):
                writers = self._writers.pop(listed)
                if not any(each.pid in sight.alive or each.is_a_copier for each in writers):
                    self._torn.update(paths)
        if not self._writers:
            self._saves.update(self._uncounted - self._open)
            self._uncounted &= self._open
            self._created &= self._open

    def trust(self) -> None:
        """The script has ended well, and so has every writer."""
        for paths in (self._open, self._torn, self._writers):
            paths.clear()
        self._is_being_removed = False

    def distrust(self, path: str) -> None:
        self._torn.add(path)

    def pardon(self, is_complete: Callable[[str], bool]) -> None:
        """A writer that ends right after its save looks like one that was killed."""
        self._torn = {path for path in self._torn if not is_complete(path)}

    def lose_track(self) -> None:
        """Only a look can tell now what is still open."""
        self._open.clear()
        self._created.clear()
        self.was_opened = True

    def outdate(self) -> None:
        if self.is_folder and self.outdated_at is None and (saved := self.paths - self._links):
            self.outdated_at, self._outdated = self.at, saved

    @property
    def paths(self) -> set[str]:
        return {*self._written, *self.inherited}

    @property
    def doubt(self) -> str | None:
        """Why it will not count, however long one waits."""
        if self._torn:
            return "its writer was killed, or ended the moment that it had closed it. Rename it into place"
        if self._is_being_removed:
            return "a file was removed from it after it seemed complete"
        return "its name is that of a temporary file" if is_a_draft(self.name) and not self.is_unfinished else None

    @property
    def is_unfinished(self) -> bool:
        return bool(self._open or self._writers or self._torn or self.needs_a_look or self._is_being_removed)

    @property
    def size(self) -> int:
        return len(self._written)

    @property
    def may_be_marked(self) -> bool:
        return any(f"{self.name}/{marker}" in self._written for marker in WRITTEN_LAST)

    @property
    def generation(self) -> int:
        """Every rank counts the saves of its largest file, and so they agree without a word."""
        return self.earlier_saves + max(1, self._saves[self._largest]) + self._is_saved_again

    def measure(self, sizes: Mapping[str, int]) -> bool:
        """Returns whether it holds a marker of this very save."""
        self._largest = max(sizes, key=sizes.__getitem__, default="")
        marked = max(self._written.get(f"{self.name}/{marker}", 0) for marker in WRITTEN_LAST)
        saves, written = self._saves[self._largest], self._written.get(self._largest, 0)
        # A save in place may begin with its small files.
        self._is_saved_again = bool(marked or has_no_number(self.name)) and any(
            self._saves[path] == saves + 1 and self._written.get(path, 0) > max(marked, written) for path in sizes
        )
        # In a first save any marker is its own. Later ones overwrite in place, and the old marker lies there meanwhile.
        is_first = saves <= 1 and not self.is_rewritten_in_place
        return bool(marked) and (is_first or marked >= written) and not self._is_saved_again

    def _touch(self, now: float) -> None:
        self.began = self.began if self.changed else now
        self.at, self.changed, self.needs_a_look, self.has_a_newer_sibling = now, True, True, False

    def _forget(self, path: str, event: Event) -> None:
        if event.kind == "deleted" and path not in self._links and not is_a_draft(path.rpartition("/")[2]):
            # What vouched for it must not vouch for the rest.
            self._is_being_removed |= self.renamed or self.has_a_newer_sibling or self.may_be_marked
            self.renamed = self.has_a_newer_sibling = False
        moved_along = (*self._written, *self.inherited) if event.is_folder and event.kind == "left" else ()
        for each in (path, *(each for each in moved_along if each.startswith(f"{path}/"))):
            for by_path in (self._written, self.inherited):
                by_path.pop(each, None)
            for paths in (self._created, self._open, self._uncounted, self._torn):
                paths.discard(each)
            self._writers.pop(as_listed(each), None)


def sibling_named_by(entry: Path) -> str | None:
    """As by a link `last.ckpt`, by DeepSpeed's file `latest`, or by the number in Megatron's."""
    if entry.is_symlink():
        target = Path(os.path.realpath(entry))
        return target.name if target.parent == entry.parent.resolve() and target.exists() else None
    if not entry.is_file() or entry.stat().st_size > 255:
        return None
    name = entry.read_bytes().strip().decode(errors="replace").removeprefix(f"{entry.parent}/")
    if "latest" in entry.name and re.fullmatch("[0-9]+", name):
        numbered = [each.name for each in entry.parent.iterdir() if re.fullmatch(rf"\D*0*{int(name)}\D*", each.name)]
        name = numbered[0] if len(numbered) == 1 else name
    is_a_name = name.isprintable() and "/" not in name and name not in {"", ".", "..", entry.name}
    return name if is_a_name and os.path.lexists(entry.parent / name) else None
