"""Freezes a job's workdir into one archive, leaving behind what git would ignore."""

import logging
import os
import stat
import tarfile
from collections.abc import Collection, Iterator
from pathlib import Path

from pathspec import GitIgnoreSpec

from mayfly.errors import BadInputError

log = logging.getLogger(__name__)

Rules = tuple[tuple[Path, GitIgnoreSpec], ...]


def freeze(workdir: Path, archive: Path, leave_out: Collection[Path] = ()) -> int:
    """Returns the number of files. Links that stay inside remain links; what others point to is copied."""
    root = workdir.resolve()
    count = 0
    try:
        with tarfile.open(archive, "w:gz", compresslevel=1) as tar:
            for path, is_link in _walk(root, root, _inherited_rules(root), {*leave_out, archive}, (root,)):
                count += _add(tar, path, path.relative_to(root).as_posix(), is_link)
    except OSError as error:
        raise BadInputError(
            f"The workdir cannot be packed: {error}. Mend that, or name the file in a .gitignore."
        ) from error
    return count


def _walk(
    folder: Path, root: Path, rules: Rules, leave_out: set[Path], parents: tuple[Path, ...]
) -> Iterator[tuple[Path, bool]]:
    rules += _rules_in(folder, folder / ".gitignore")
    for path in sorted(folder.iterdir()):
        real = Path(os.path.realpath(path))
        if path.name == ".git" or real in leave_out or _is_ignored(path, rules):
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


def _rules_in(base: Path, ignore_file: Path) -> Rules:
    if not ignore_file.is_file():
        return ()
    lines = ignore_file.read_text(encoding="utf-8-sig", errors="surrogateescape").splitlines()
    return ((base, GitIgnoreSpec.from_lines(line for line in lines if _is_a_pattern(line))),)


def _is_a_pattern(line: str) -> bool:
    """Git passes over a malformed line."""
    try:
        GitIgnoreSpec.from_lines([line])
    except ValueError:
        return False
    return True


def _inherited_rules(root: Path) -> Rules:
    """The ignore files from the top of the repository down to the workdir."""
    top = next((folder for folder in (root, *root.parents) if (folder / ".git").exists()), None)
    if top is None:
        return ()
    rules = _rules_in(top, top / ".git/info/exclude")
    for folder in reversed(root.parents):
        if folder.is_relative_to(top):
            rules += _rules_in(folder, folder / ".gitignore")
    # The job names this folder, so it is wanted even where the repository ignores it as a whole.
    return () if root != top and _is_ignored(root, rules) else rules


def _is_ignored(path: Path, rules: Rules) -> bool:
    for base, spec in reversed(rules):
        relative = path.relative_to(base).as_posix() + ("/" if path.is_dir() else "")
        if (verdict := spec.check_file(relative).include) is not None:
            return verdict
    return False
