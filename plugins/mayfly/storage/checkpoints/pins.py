"""A version's files, held by hard links, so that the script may delete or replace its own while they upload."""

import json
import os
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from mayfly.storage.checkpoints.offers import StoredFile

PINS = ".pinned"  # beside the checkpoint folder, since a link cannot leave its file system


@dataclass(frozen=True)
class Pin:
    results: Path
    id: str

    @property
    def folder(self) -> Path:
        return self.results / PINS / self.id

    @property
    def exists(self) -> bool:
        return self._note.exists()

    def create(self, paths: Sequence[str], inherited: Sequence[StoredFile] = ()) -> None:
        """`inherited` are restored files that nobody has touched since, and that are in storage already."""
        for parent in {os.path.dirname(path) for path in paths} | {""}:  # noqa: PTH120
            (self.folder / parent).mkdir(parents=True, exist_ok=True)
        source, folder = f"{self.results}/checkpoints", str(self.folder)
        for path in paths:
            file = f"{source}/{path}"
            file = os.path.realpath(file) if os.path.islink(file) else file  # noqa: PTH114
            try:
                os.link(file, f"{folder}/{path}")
            except PermissionError:  # another user's file
                shutil.copy2(file, f"{folder}/{path}")
        self._write_note(paths, inherited)

    def contents(self) -> tuple[dict[str, list[int]], list[StoredFile]]:
        note = json.loads(self._note.read_text())
        return note["stamps"], note["inherited"]

    def is_unchanged(self, stamps: Mapping[str, list[int]]) -> bool:
        """A hard link does not keep a file from being overwritten in place."""
        return self._stamps(list(stamps)) == stamps

    def detach(self) -> bool:
        """Turns the links into copies, if there is room. False if the script was quicker."""
        stamps = self.contents()[0]
        if 3 * sum(size for size, _ in stamps.values()) < shutil.disk_usage(self.folder).free:
            draft = self.folder.with_suffix(".draft")
            for path, stamp in stamps.items():
                shutil.copy2(self.folder / path, draft)
                if not self.is_unchanged({path: stamp}):
                    return False
                draft.replace(self.folder / path)
        return True

    def restamp(self) -> None:
        """For a copy of a pin, whose files have new times."""
        stamps, inherited = self.contents()
        self.folder.mkdir(exist_ok=True)
        self._write_note(list(stamps), inherited)

    def drop(self) -> None:
        for path in (self._note, self.folder.with_suffix(".draft")):
            path.unlink(missing_ok=True)
        shutil.rmtree(self.folder, ignore_errors=True)

    @property
    def _note(self) -> Path:
        return self.folder.with_suffix(".json")

    def _write_note(self, paths: Sequence[str], inherited: Sequence[StoredFile]) -> None:
        self._note.write_text(json.dumps({"stamps": self._stamps(paths), "inherited": inherited}))

    def _stamps(self, paths: Sequence[str]) -> dict[str, list[int]]:
        folder = str(self.folder)
        stats = ((path, os.stat(f"{folder}/{path}")) for path in paths)  # noqa: PTH116
        return {path: [stat.st_size, stat.st_mtime_ns] for path, stat in stats}
