"""Freezes a job's workdir into one archive, leaving behind what git would ignore."""

import logging
import os
import stat
import tarfile
from collections.abc import Collection, Iterator
from pathlib import Path

from mayfly.errors import BadInputError
from mayfly.gitignore import Rules, inherited_rules, is_ignored, rules_in

log = logging.getLogger(__name__)


def freeze(workdir: Path, archive: Path, leave_out: Collection[Path] = ()) -> int:
    """Returns the number of files. Links that stay inside remain links; what others point to is copied."""
    root = workdir.resolve()
    count = 0
    try:
        with tarfile.open(archive, "w:gz", compresslevel=1) as tar:
            for path, is_link in _walk(root, root, inherited_rules(root), {*leave_out, archive}, (root,)):
                count += _add(tar, path, path.relative_to(root).as_posix(), is_link)
    except OSError as error:
        raise BadInputError(
            f"The workdir cannot be packed: {error}. Mend that, or name the file in a .gitignore."
        ) from error
    return count


def _walk(
    folder: Path, root: Path, rules: Rules, leave_out: set[Path], parents: tuple[Path, ...]
) -> Iterator[tuple[Path, bool]]:
    rules += rules_in(folder, folder / ".gitignore")
    for path in sorted(folder.iterdir()):
        real = Path(os.path.realpath(path))
        if path.name == ".git" or real in leave_out or is_ignored(path, rules):
            continue
        if path.is_symlink() and (real.is_relative_to(root) or not path.exists()):
            yield path, True
        elif path.is_dir() and not any(parent.is_relative_to(real) for parent in parents):
            yield path, False
            yield from _walk(path, root, rules, leave_out, (*parents, real))
        elif path.is_file():
            yield path, False
        else:
            log.warning("%s stays behind: it is a socket, a pipe or a link to a folder around it.", path)


def _add(tar: tarfile.TarFile, path: Path, name: str, is_link: bool) -> int:
    entry = tarfile.TarInfo(name)
    if is_link:
        entry.type = tarfile.SYMTYPE
        entry.linkname = os.path.relpath(path.resolve(), path.parent) if path.exists() else str(path.readlink())
        tar.addfile(entry)
        return 1
    status = path.stat()
    entry.mtime = int(status.st_mtime)
    # The image may run as any user, and the folder is private to the pod.
    entry.mode = 0o777 if path.is_dir() or status.st_mode & stat.S_IXUSR else 0o666
    if path.is_dir():
        entry.type = tarfile.DIRTYPE
        tar.addfile(entry)
        return 0
    entry.size = status.st_size
    with path.open("rb") as content:
        tar.addfile(entry, content)
    return 1
