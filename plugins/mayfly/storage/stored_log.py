"""A rank's log as far as it is stored, in pieces of a bounded size."""

from collections.abc import Iterator

from mayfly.errors import StorageError
from mayfly.storage.rclone import Rclone

_PIECE = 16 << 20
# Somebody is watching, and a follower tries again by itself.
_IMPATIENT = ["--retries=1", "--low-level-retries=2", "--contimeout=10s", "--timeout=20s"]


def size_of(rclone: Rclone, log: str) -> int | None:
    """None if it is missing."""
    folder, _, name = log.rpartition("/")
    flags = ["--files-only", "--format=sp", *_IMPATIENT]
    lines = rclone.listing(folder, *flags)
    return next((int(size) for size, _, path in (line.partition(";") for line in lines) if path == name), None)


def read(rclone: Rclone, log: str, offset: int, size: int) -> Iterator[bytes]:
    """A later upload may replace the file meanwhile, but only by one that starts with the same bytes."""
    while offset < size:
        window = [f"--offset={offset}", f"--count={min(_PIECE, size - offset)}"]
        if not (piece := rclone.run(f"read {log}", ["cat", *window, *_IMPATIENT, log])):
            raise StorageError(f"could not read {log}: it was cut short or deleted meanwhile")
        offset += len(piece)
        yield piece
