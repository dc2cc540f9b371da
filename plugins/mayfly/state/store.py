"""
Reads and writes small files in the folder or bucket that MAYFLY_STATE names.

A file that could not be read is never reported as missing.
"""

import hashlib
import logging
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import TypeVar

from mayfly import connections, settings, watchdog
from mayfly.errors import BadInputError, NoAnswerError, RecordError, StateError, StorageError, WrongConnectionError
from mayfly.job.bucket import Bucket
from mayfly.records import Record
from mayfly.state.overlay import Overlay
from mayfly.storage.remotes import remote_of
from mayfly.toolchain import RCLONE
from mayfly.transfer.rclone import Rclone
from mayfly.util import files

log = logging.getLogger(__name__)

Result = TypeVar("Result")
Stored = TypeVar("Stored", bound=Record)

CONNECTION = "mayfly_state"
# A DAG's parse reads the open leases, and Airflow gives it 30 s.
_SECONDS_FOR_A_CALL = 20
_last_lease = [("", b"")]  # the path and content of the lease that this process read or wrote last


@dataclass(frozen=True)
class FolderStore:
    """The state in a folder, which may be a network share. Every call has a timeout."""

    root: Path
    poll_seconds = 0.5

    def __str__(self) -> str:
        return str(self.root)

    def read(self, path: str) -> bytes | None:
        return self._reach((self.root / path).read_bytes)

    def names(self, folder: str, *, may_be_many: bool = False) -> list[str]:
        found = self._reach(partial(os.listdir, self.root / folder), may_be_many)
        return sorted(name for name in found or () if not name.startswith("."))

    def read_all(self, folder: str, *, may_be_many: bool = False, only: Sequence[str] = ()) -> dict[str, bytes]:
        names = [each for each in only or self.names(folder, may_be_many=may_be_many) if each.endswith(".json")]
        return self._reach(partial(_read_each, self.root / folder, names), may_be_many) or {}

    def write(self, path: str, text: str) -> None:
        def write() -> None:
            settings.private_home()
            files.write_atomically(self.root / path, text)

        self._reach(write, may_be_missing=False)

    def delete(self, path: str) -> None:
        self._reach((self.root / path).unlink)

    def _reach(
        self, work: Callable[[], Result], may_be_long: bool = False, *, may_be_missing: bool = True
    ) -> Result | None:
        def if_mounted() -> Result:
            # A share that is not mounted must not pass for an empty one.
            if self.root != settings.home() and not os.path.isdir(self.root):  # noqa: PTH112
                raise StateError(f"MAYFLY_STATE names {self.root}, which is not a folder. Mount it, or create it once.")
            return work()

        sign_of_life = watchdog.probing(partial(os.statvfs, self.root)) if may_be_long else None
        try:
            return watchdog.in_a_thread(f"reach {self.root}", if_mounted, sign_of_life, _SECONDS_FOR_A_CALL)
        except NoAnswerError as error:
            raise StateError(f"Mayfly's state cannot be used: {error} Check that disk or share.") from None
        except OSError as error:
            if may_be_missing and isinstance(error, FileNotFoundError):
                return None
            raise StateError(
                f"Mayfly's state in {self.root} cannot be used: {error}. Check its permissions and space."
            ) from None


def _read_each(folder: Path, names: Sequence[str]) -> dict[str, bytes]:
    found = {}
    for name in names:
        try:
            found[name] = (folder / name).read_bytes()
        except FileNotFoundError:
            continue
        except (PermissionError, IsADirectoryError) as error:  # one such file must not hide the others
            log.warning("%s", error)
            found[name] = b""
    return found


@dataclass(frozen=True)
class BucketStore:
    """The state in a bucket, reached through rclone."""

    bucket: Bucket
    poll_seconds = 3.0

    def __str__(self) -> str:
        return str(self.bucket)

    def read(self, path: str) -> bytes | None:
        place, (last_place, last_content) = f"{self}/{path}", _last_lease[0]
        with self._reaching() as rclone:
            # Its checksum takes one round trip, and its content two.
            if place == last_place and (found := rclone.stat(place)) and found.md5 == _md5_of(last_content):
                return last_content
            if (content := rclone.read(place)) is None:
                self._listing(rclone, "")  # only a listing tells a missing bucket from a missing file
            else:
                self._remember(path, content)
            return content

    def names(self, folder: str, *, may_be_many: bool = False) -> list[str]:
        with self._reaching(may_be_many) as rclone:
            return sorted(self._listing(rclone, folder))

    def read_all(self, folder: str, *, may_be_many: bool = False, only: Sequence[str] = ()) -> dict[str, bytes]:
        with self._reaching(may_be_many) as rclone, tempfile.TemporaryDirectory() as scratch:
            rclone.download(f"{self}/{folder}/", Path(scratch), only)
            return {path.name: path.read_bytes() for path in sorted(Path(scratch).glob("[!.]*.json"))}

    def write(self, path: str, text: str) -> None:
        with self._reaching() as rclone:
            rclone.write(f"{self}/{path}", text.encode())
        self._remember(path, text.encode())

    def delete(self, path: str) -> None:
        with self._reaching() as rclone:
            if not rclone.delete_object(f"{self}/{path}"):
                self._listing(rclone, "")

    def _remember(self, path: str, content: bytes) -> None:
        if path.startswith("leases/open/"):
            _last_lease[0] = f"{self}/{path}", content

    def _listing(self, rclone: Rclone, folder: str) -> list[str]:
        if (found := rclone.children(place := f"{self}/{folder}".rstrip("/"))) is None:
            raise StorageError(f"could not list {place}: directory not found")
        return found

    @contextmanager
    def _reaching(self, may_be_long: bool = False) -> Iterator[Rclone]:
        # Never from Airflow's database: the state must outlive that.
        with connections.using_source(connections.in_environment):
            try:
                remote = remote_of(self.bucket, CONNECTION if connections.find(CONNECTION) else None)
            except WrongConnectionError as error:
                raise StateError(
                    f"{error.problem} Fix {connections.variable_of(CONNECTION)}, or MAYFLY_STATE."
                ) from None
            except BadInputError as error:
                raise StateError(str(error)) from None
        files.ensure_a_temporary_folder()
        try:
            yield Rclone(_rclone(), remote, None if may_be_long else _SECONDS_FOR_A_CALL)
        except (StorageError, OSError) as error:
            advice = f"Check MAYFLY_STATE, and the keys in {connections.variable_of(CONNECTION)}."
            raise StateError(f"Mayfly's state cannot be used: {error}\n{advice}") from None


Place = FolderStore | BucketStore
Store = Place | Overlay

_overlay: ContextVar[Overlay | None] = ContextVar("overlay", default=None)


def current() -> Store:
    """Returns the store to use: the overlay within `overlaid`, and otherwise the state itself."""
    return _overlay.get() or place()


@contextmanager
def overlaid(lease_path: str = "") -> Iterator[Overlay]:
    """Keeps in memory the writes that the state refuses within the block."""
    token = _overlay.set(overlay := Overlay(place(), lease_path))
    try:
        yield overlay
    finally:
        _overlay.reset(token)


@contextmanager
def without_overlay() -> Iterator[None]:
    """Bypasses any overlay within the block, so that writes go to the state or fail."""
    token = _overlay.set(None)
    try:
        yield
    finally:
        _overlay.reset(token)


def place() -> Place:
    """Returns the store that MAYFLY_STATE names, without any overlay."""
    named = settings.state()
    if "://" not in named:
        return FolderStore(Path(named))
    try:
        return BucketStore(Bucket.parse(named, key=connections.variable_of(CONNECTION)))
    except ValueError as error:
        raise BadInputError(f"MAYFLY_STATE: {error}") from None


def _md5_of(content: bytes) -> str:
    return hashlib.md5(content, usedforsecurity=False).hexdigest()


@cache
def _rclone() -> Path:
    return RCLONE.install()["rclone"]


def parse_all(kind: type[Stored], folder: str, complain: Callable[[RecordError], object]) -> list[Stored]:
    """Returns the records in a folder of the current state. Those that cannot be parsed go to `complain`."""
    state, found = current(), []
    for name, content in state.read_all(folder).items():
        try:
            found.append(kind.parse(content, f"{state}/{folder}/{name}"))
        except RecordError as error:
            complain(error)
    return found
