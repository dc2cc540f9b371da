"""Lists a local folder or file that is a source of `file_mounts`, and copies it into the run's storage."""

import hashlib
import json
import os
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from mayfly.errors import BadInputError
from mayfly.transfer.layout import RunLayout
from mayfly.transfer.rclone import Rclone
from mayfly.transfer.retry import retry_storage
from mayfly.transfer.trees import printable
from mayfly.util import files

_OUTAGE_SECONDS = 120


@dataclass
class Contents:
    """The files of a local source, with links followed. Paths are relative to `root`."""

    root: Path
    sizes: dict[str, int] = field(default_factory=dict)
    empty_folders: list[str] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)  # what is neither a file nor a folder
    stray_link: str | None = None  # a link that would break if the folder were moved
    unreadable: list[str] = field(default_factory=list)

    @property
    def version(self) -> str:
        """A digest of the files' names, sizes and times."""
        checksum = hashlib.sha256()
        for path, size in sorted(self.sizes.items()):
            with suppress(OSError):
                checksum.update(ascii((path, size, os.stat(f"{self.root}/{path}").st_mtime_ns)).encode())  # noqa: PTH116
        return checksum.hexdigest()[:16]

    @classmethod
    def of(cls, source: Path) -> "Contents":
        try:
            if source.is_file():
                return cls(source.parent, {source.name: source.stat().st_size})
            contents = cls(source)
            contents._add(str(source), "", (source,))
        except OSError as error:
            raise BadInputError(f"{error.filename} cannot be read ({error.strerror}).") from error
        return contents

    def _add(self, folder: str, prefix: str, around: tuple[Path, ...]) -> None:
        with os.scandir(folder) as listing:
            entries = sorted(listing, key=lambda entry: entry.name)
        if prefix and not entries:
            self.empty_folders.append(prefix.removesuffix("/"))
        for entry in entries:
            path, is_link = prefix + entry.name, entry.is_symlink()
            if is_link and not Path(entry).exists():
                self.left_out.append(path)
                continue
            if is_link and os.path.normpath(Path(prefix, Path(entry).readlink())).split("/")[0] in {"", ".."}:
                self.stray_link = self.stray_link or path
            if entry.is_file():
                self.sizes[path] = entry.stat().st_size
                continue
            real = Path(entry).resolve()
            if not entry.is_dir() or any(each.is_relative_to(real) for each in around):
                self.left_out.append(path)
            elif os.access(entry, os.R_OK | os.X_OK):
                self._add(entry.path, f"{path}/", (*around, real))
            elif entry.name != "lost+found":  # data disks have it, and only root may read it
                self.unreadable.append(path)

    @property
    def obstacle(self) -> str | None:
        """Why the source cannot be copied, or None. It can still be mounted."""
        if self.unreadable:
            return f"you may not read {printable(self.unreadable[0])}. Change that, or move it."
        odd = next((path for path in (*self.sizes, *self.empty_folders) if printable(path) != path), None)
        return odd and f"the name {printable(odd)} is not UTF-8. Rename it."


def freeze(contents: Contents, rclone: Rclone, layout: RunLayout) -> str:
    """
    Uploads the contents, and returns the SHA-256 of their manifest.

    They are stored like a run's artifacts, so that the pods fetch both in the same way.
    """
    entries = []
    for path, size in contents.sizes.items():
        file = contents.root / path
        try:
            entry = {"path": path, "size": size, "sha256": files.sha256_of(file)}
        except OSError as error:
            raise BadInputError(f"{file} cannot be read ({error.strerror}).") from error
        entries.append(entry | {"executable": True} if os.access(file, os.X_OK) else entry)
    manifest = json.dumps({"files": entries, "empty_folders": contents.empty_folders}).encode()
    retry_storage(lambda: rclone.copy_files(contents.root, contents.sizes, layout.tree("artifacts")), _OUTAGE_SECONDS)
    retry_storage(lambda: rclone.write(layout.manifest, manifest), _OUTAGE_SECONDS)
    return hashlib.sha256(manifest).hexdigest()
