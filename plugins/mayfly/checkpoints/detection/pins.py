"""Hard links and copies that hold a finished file's bytes, so that the script may delete or replace its own."""

import os
import shutil
import weakref
from contextlib import suppress
from itertools import count
from pathlib import Path

PINS = ".pinned"  # beside the checkpoint folder, since a link cannot leave its file system
_SHARE_LEFT_FREE = 0.1  # below this, the kubelet evicts pods

Stamp = tuple[int, int]


def stamp_of(file: str | Path) -> Stamp | None:
    """Returns a file's size and time. A hard link does not keep a file from being overwritten in place."""
    try:
        stat = os.stat(file)  # noqa: PTH116
    except OSError:
        return None
    return stat.st_size, stat.st_mtime_ns


class Pin:
    """Its file goes when nothing refers to it any more."""

    __slots__ = ("__weakref__", "file", "is_a_copy")

    def __init__(self, file: str, *, is_a_copy: bool) -> None:
        self.file, self.is_a_copy = file, is_a_copy
        weakref.finalize(self, _remove, file).atexit = False


class Pins:
    _numbers = count()

    def __init__(self, results: Path) -> None:
        self.folder = results / PINS
        self.folder.mkdir(exist_ok=True)
        disk = shutil.disk_usage(self.folder)
        self.floor = min(disk.total * _SHARE_LEFT_FREE, disk.free / 2)

    def link(self, file: str) -> Pin:
        place = self._new_place()
        try:
            os.link(file, place)
        except PermissionError:  # another user's file
            return self.copy(file)
        return Pin(place, is_a_copy=False)

    def copy(self, file: str) -> Pin:
        pin = Pin(self._new_place(), is_a_copy=True)
        shutil.copy2(file, pin.file)
        return pin

    def spare_bytes(self) -> float:
        return shutil.disk_usage(self.folder).free - self.floor

    def _new_place(self) -> str:
        return f"{self.folder}/{next(self._numbers)}"


def _remove(file: str) -> None:
    with suppress(OSError):
        os.unlink(file)  # noqa: PTH108
