"""Packs a job's workdir into one archive, without the files that git ignores."""

import gzip
import os
import stat
import tarfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from mayfly.errors import BadInputError
from mayfly.storage.gitignore import Selection
from mayfly.util import files

_TIME_OF_EVERY_FILE = 1_577_836_800  # 2020, since a zip file, such as a wheel, cannot hold 1970


@dataclass(frozen=True)
class Entry:
    path: Path
    is_link: bool = False
    size: int | None = None  # None for a folder


@dataclass
class Contents:
    """
    The entries of a workdir that go into its archive, and those that are ignored.

    A link within the workdir stays a link. Any other link is replaced by a copy of its target.
    """

    root: Path
    entries: list[Entry] = field(default_factory=list)
    ignored: list[Path] = field(default_factory=list)  # a folder stands for all that is in it
    warnings: list[str] = field(default_factory=list)
    files: int = 0

    @classmethod
    def of(cls, workdir: Path, leave_out: Collection[Path] = ()) -> "Contents":
        contents = cls(root := workdir.resolve())
        with _translating_os_errors():
            contents._walk(root, Selection.at(root, contents.warnings), leave_out, (root,))
        return contents

    def _walk(self, folder: Path, selection: Selection, leave_out: Collection[Path], parents: tuple[Path, ...]) -> None:
        for path in sorted(folder.iterdir()):
            real = Path(os.path.realpath(path)) if path.is_symlink() else parents[-1] / path.name
            if path.name == ".git" or real in leave_out:
                continue
            if not selection.takes(path, leads_outside=path.is_symlink() and not real.is_relative_to(self.root)):
                self.ignored.append(path)
            elif path.is_symlink() and (real.is_relative_to(self.root) or not path.exists()):
                self._add_file(Entry(path, is_link=True, size=0))
            elif path.is_dir() and not any(parent.is_relative_to(real) for parent in parents):
                self.entries.append(Entry(path))
                count, ignored = self.files, len(self.ignored)
                self._walk(path, selection.within(path), leave_out, (*parents, real))
                if self.files == count and self.ignored[ignored:]:
                    self.ignored[ignored:] = [path]
            elif path.is_file():
                self._add_file(Entry(path, size=path.stat().st_size))
            else:
                self.warnings.append(f"{path} stays behind: it is a socket, a pipe or a link to a folder around it.")

    def _add_file(self, entry: Entry) -> None:
        self.entries.append(entry)
        self.files += 1


def freeze(contents: Contents, archive: Path) -> None:
    """Writes the contents to a gzipped tar archive. It holds no times, so the same files give the same bytes."""
    with (
        _translating_os_errors(),
        files.create_keeping_reserve(archive) as file,
        gzip.GzipFile("", "wb", 1, file, mtime=0) as packed,
        tarfile.open(None, "w", packed) as tar,
    ):
        for entry in contents.entries:
            _add(tar, entry.path, entry.path.relative_to(contents.root).as_posix(), entry.is_link)


@contextmanager
def _translating_os_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BadInputError(
            f"The workdir cannot be packed: {error}. Fix that, or name the file in a .gitignore."
        ) from error


def _add(tar: tarfile.TarFile, path: Path, name: str, is_link: bool) -> None:
    entry = tarfile.TarInfo(name)
    if is_link:
        entry.type = tarfile.SYMTYPE
        entry.linkname = os.path.relpath(path.resolve(), path.parent) if path.exists() else str(path.readlink())
        tar.addfile(entry)
        return
    status = path.stat()
    entry.mtime = _TIME_OF_EVERY_FILE
    # The image may run as any user, and the folder is private to the pod.
    entry.mode = 0o777 if path.is_dir() or status.st_mode & stat.S_IXUSR else 0o666
    if path.is_dir():
        entry.type = tarfile.DIRTYPE
        tar.addfile(entry)
        return
    entry.size = status.st_size
    with path.open("rb") as content:
        tar.addfile(entry, content)
