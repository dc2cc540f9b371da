"""The folder or bucket that MAYFLY_STATE names, as small files. "Missing" is never said of what could not be read."""

import hashlib
import logging
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from mayfly import connections, files, settings
from mayfly.errors import BadInputError, StateError, StorageError
from mayfly.job.bucket import Bucket
from mayfly.storage.rclone import Rclone
from mayfly.storage.remotes import remote_of
from mayfly.toolchain import RCLONE

log = logging.getLogger(__name__)

CONNECTION = "mayfly_state"
# A DAG's parse reads the open leases, and Airflow gives it 30 s.
_SECONDS_FOR_A_CALL = 20
_SECONDS_FOR_THE_HISTORY = 900
_last_lease = [("", b"")]  # the place and content of the one that this process read or wrote last


@dataclass(frozen=True)
class FolderStore:
    root: Path
    poll_seconds = 0.5

    def __str__(self) -> str:
        return str(self.root)

    def read(self, path: str) -> bytes | None:
        with self._reaching(), suppress(FileNotFoundError):
            return (self.root / path).read_bytes()
        return None

    def names(self, folder: str, *, may_be_many: bool = False) -> list[str]:
        with self._reaching(), suppress(FileNotFoundError):
            return sorted(name for name in os.listdir(self.root / folder) if not name.startswith("."))  # noqa: PTH208
        return []

    def read_all(self, folder: str, *, may_be_many: bool = False, only: Sequence[str] = ()) -> dict[str, bytes]:
        found = {}
        for name in (each for each in only or self.names(folder) if each.endswith(".json")):
            with self._reaching(), suppress(FileNotFoundError):
                try:
                    found[name] = (self.root / folder / name).read_bytes()
                except (PermissionError, IsADirectoryError) as error:  # one such file must not hide the others
                    log.warning("%s", error)
                    found[name] = b""
        return found

    def write(self, path: str, text: str) -> None:
        with self._reaching():
            settings.private_home()
            files.write_atomically(self.root / path, text)

    def delete(self, path: str) -> None:
        with self._reaching():
            (self.root / path).unlink(missing_ok=True)

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        # A share that is not mounted must not pass for an empty one.
        if self.root != settings.home() and not os.path.isdir(self.root):  # noqa: PTH112
            raise StateError(f"MAYFLY_STATE names {self.root}, which is no folder. Mount it, or create it once.")
        try:
            yield
        except OSError as error:
            raise StateError(f"Mayfly's state cannot be used: {error}. Check its permissions and space.") from None


@dataclass(frozen=True)
class BucketStore:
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
        with self._reaching(_SECONDS_FOR_THE_HISTORY if may_be_many else _SECONDS_FOR_A_CALL) as rclone:
            return sorted(self._listing(rclone, folder))

    def read_all(self, folder: str, *, may_be_many: bool = False, only: Sequence[str] = ()) -> dict[str, bytes]:
        seconds = _SECONDS_FOR_THE_HISTORY if may_be_many else _SECONDS_FOR_A_CALL
        with self._reaching(seconds) as rclone, tempfile.TemporaryDirectory() as scratch:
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
    def _reaching(self, seconds: int = _SECONDS_FOR_A_CALL) -> Iterator[Rclone]:
        # Never from Airflow's database: the state must outlive that.
        with connections.coming_from(connections.in_environment):
            try:
                remote = remote_of(self.bucket, CONNECTION if connections.find(CONNECTION) else None)
            except BadInputError as error:
                raise StateError(str(error).removesuffix(" Name another as `storage_conn_id`.")) from None
        try:
            yield Rclone(_rclone(), remote, seconds)
        except StorageError as error:
            advice = f"Check MAYFLY_STATE, and the keys in {connections.variable_of(CONNECTION)}."
            raise StateError(f"Mayfly's state cannot be used: {error}\n{advice}") from None


Store = FolderStore | BucketStore


def current() -> Store:
    place = settings.state()
    if "://" not in place:
        return FolderStore(Path(place))
    try:
        return BucketStore(Bucket.parse(place))
    except ValueError as error:
        reason = str(error).replace("`storage_conn_id`", connections.variable_of(CONNECTION))
        raise BadInputError(f"MAYFLY_STATE: {reason}") from None


def _md5_of(content: bytes) -> str:
    return hashlib.md5(content, usedforsecurity=False).hexdigest()


@cache
def _rclone() -> Path:
    return RCLONE.install()["rclone"]
