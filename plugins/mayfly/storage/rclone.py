"""The few things that Mayfly asks of rclone. It never syncs: from an empty pod, that would erase the run."""

import io
import json
import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from fnmatch import fnmatchcase
from functools import partial
from itertools import islice, takewhile
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar

from mayfly.errors import StorageError
from mayfly.storage import local_files, rclone_process, rclone_server
from mayfly.storage.checksums import CHUNK
from mayfly.storage.local_files import unless_missing
from mayfly.storage.parallel import STREAMS, side_by_side
from mayfly.storage.rclone_process import Remote
from mayfly.storage.rclone_requests import Request

__all__ = ["Rclone", "Remote", "Stat"]

Content = TypeVar("Content")

_NOT_FOUND = (3, 4)
# rclone shows a control character in a name as its picture, and takes names in that form too.
_PICTURES = {code: 0x2400 + code for code in range(1, 32)} | {0x7F: 0x2421}
_CONTROLS = {picture: code for code, picture in _PICTURES.items()}
_LISTED = ("--no-traverse", "--files-from-raw", "-")
_MANY_FILES = ("--transfers=16", "--checkers=16", "--buffer-size=4M", "--max-buffer-memory=160M")
_OVERWRITE = {"NoCheckDest": True, "IgnoreTimes": True}
_LONGEST_ARGUMENT = 100_000  # of the 128 KiB that Linux allows
_FILES_WORTH_A_COMMAND = 100
_FILES_IN_ONE_COMMAND = 10_000  # rclone holds them all in memory
_PAUSES_BETWEEN_TRIES = (0.1, 1)


class Stat(NamedTuple):
    size: int
    md5: str  # empty where the store keeps none
    mtime_us: int  # that of the file which it was uploaded from


class Rclone:
    """Many or large files get a process of their own. A bucket's small requests share one, and a folder's need none."""

    def __init__(self, program: str | Path, remote: Remote | None = None, seconds: float | None = None) -> None:
        self.remote = remote
        self._seconds = seconds  # that a command may take
        self._program = str(program)
        self._interrupters: set[Callable[[], object]] = set()
        self.interruptions = 0

    def within(self, seconds: float | None) -> "Rclone":
        """For small files. Against a store that answers 503, Azure's client alone retries for minutes."""
        return Rclone(self._program, self.remote, seconds)

    def read(self, remote: str, *, is_changing: bool = False) -> bytes | None:
        """None if it is missing, or its bucket is. A changing file may differ from what the store said of it."""
        if self.is_a_folder:
            return unless_missing(Path.read_bytes, Path(remote))
        unchecked = {"IgnoreSize": is_changing, "IgnoreChecksum": is_changing}
        with tempfile.TemporaryDirectory() as scratch:
            copy = Path(scratch, "file")
            return copy.read_bytes() if self._copy(f"read {remote}", remote, str(copy), unchecked) else None

    def write(self, remote: str, content: bytes | Iterable[bytes]) -> None:
        """The file appears whole or not at all."""
        with tempfile.NamedTemporaryFile() as draft:
            draft.writelines([content] if isinstance(content, bytes) else content)
            draft.flush()
            self.copy_file(draft.name, remote)

    def copy_file(self, source: str | Path, destination: str | Path) -> None:
        what = f"copy to {destination}"
        if not self.is_a_folder:
            if not self._copy(what, str(source), str(destination), {}):
                raise StorageError(f"could not {what}: {source} is missing")
            return
        local_files.copy_one(str(source), str(destination), is_shared=True)

    def _copy(self, what: str, source: str, destination: str, settings: Mapping[str, object]) -> bool:
        """Returns whether the source exists."""
        request = {"_config": _OVERWRITE | {**settings}, **self._both_ends(source, destination)}
        in_the_store = source if self._is_in_the_store(source) else destination
        return self._call(what, in_the_store, "operations/copyfile", request) is not None

    def chunks(self, remote: str, start: int, count: int) -> Iterator[bytes]:
        """Yields exactly those bytes of a file. Raises FileNotFoundError if it is missing, and else StorageError."""
        with self._opened(remote, start, count) as read:
            while count:
                if not (chunk := read(min(count, CHUNK))):
                    raise StorageError(f"could not read {remote}: it was cut short")
                count -= len(chunk)
                yield chunk

    @contextmanager
    def _opened(self, remote: str, start: int, count: int) -> Iterator[Callable[[int], bytes]]:
        if self.is_a_folder:
            if not (file := unless_missing(lambda path: path.open("rb", buffering=0), Path(remote))):
                raise FileNotFoundError(remote)
            with file:
                file.seek(start)
                yield partial(local_files.reading, file.read, remote)
            return
        with self._request(f"read {remote}", remote).opened(self._root_and_path(remote)[1], start, count) as read:
            yield read

    def send(self, remote: str, chunks: Iterable[bytes]) -> None:
        """Uploads a stream to a bucket, for a caller that checks it. It is tried once."""
        self._request(f"copy to {remote}", remote).send(self._root_and_path(remote)[1], chunks)

    def copy_files(self, folder: Path, paths: Iterable[str], remote: str, *, is_shared: bool = True) -> None:
        """Links are followed. In a bucket rclone checks each file's MD5; a folder is cheaper to check afterwards."""
        if self.is_a_folder:
            interruptions = self.interruptions
            local_files.copy(folder, list(paths), remote, is_shared, lambda: self.interruptions != interruptions)
            return
        flags = ["--checksum", "--copy-links", *_MANY_FILES, *_LISTED]
        for some in _in_batches(paths):
            if self.remote and self.remote.kind == "gcs":  # Google's client leaves each of the two with 300 MB
                rclone_server.retire(self._program, self.remote, self._root_and_path(remote)[0])
            self.run(f"copy to {remote}", ["copy", *flags, str(folder), remote], _listing(some))

    def copy_large_files(self, folder: Path, paths: Iterable[str], remote: str) -> None:
        """A bucket checks each part's MD5. The whole file's is not taken, since one core would have to read it all."""
        flags = ["--ignore-times", "--no-check-dest", "--ignore-checksum", "--copy-links", "--buffer-size=0", *_LISTED]
        if self.remote:
            streams = 2 * STREAMS if self.remote.kind == "s3" else STREAMS  # which hold no buffers there
            flags += [f"--multi-thread-streams={streams}", "--multi-thread-cutoff=0", "--s3-upload-cutoff=0"]
            flags += ["--s3-disable-checksum", "--azureblob-disable-checksum"]
            flags += [
                f"--{each}-chunk-size=16M" for each in ("s3", "azureblob") if "chunk_size" not in self.remote.options
            ]
        self.run(f"copy to {remote}", ["copy", *flags, str(folder), remote], _listing(paths))

    def fetch_files(self, remote: str, paths: Iterable[str], destination: str | Path) -> None:
        """Those of `paths` that exist, for a caller that checks them. Within one store no byte passes through here."""
        if self._needs_one_root(remote, destination):
            self._relocate("copy", [(f"{remote}/{path}", f"{destination}/{path}") for path in paths])
            return
        flags = ["--ignore-times", "--ignore-checksum", *_MANY_FILES, *_LISTED]
        for some in _in_batches(paths):
            self.run(f"read {remote}", ["copy", *flags, remote, str(destination)], _listing(some), missing_ok=True)

    def move(self, remote: str, destination: str, paths: Iterable[str] | None = None) -> None:
        """All its files, or those of `paths` that exist."""
        if paths is None:  # without a list, rclone refuses to move a folder's content into its own parent
            paths = self.files(remote, at_any_depth=True)
        if self.is_a_folder:
            for path in paths:
                unless_missing(partial(local_files.rename, Path(destination, path)), Path(remote, path), "move")
            return
        if self._needs_one_root(remote, destination):
            self._relocate("move", [(f"{remote}/{path}", f"{destination}/{path}") for path in paths])
            return
        flags = ["--ignore-times", "--ignore-checksum", *_MANY_FILES, *_LISTED]
        for some in _in_batches(paths):
            self.run(f"move {remote}", ["move", *flags, remote, destination], _listing(some), missing_ok=True)

    def transfer(self, verb: Literal["copy", "move"], pairs: Iterable[tuple[str, str]]) -> None:
        """Copies or moves each file that exists to a path of its own, with few commands however scattered they are."""
        by_folders: dict[tuple[str, str], list[str]] = {}
        scattered = []
        for source, target in pairs:
            names = zip(source.split("/")[:0:-1], target.split("/")[:0:-1], strict=False)
            if path := "/".join(reversed([name for name, _ in takewhile(lambda pair: pair[0] == pair[1], names)])):
                by_folders.setdefault((source[: -len(path) - 1], target[: -len(path) - 1]), []).append(path)
            else:
                scattered.append((source, target))
        for (source, target), paths in by_folders.items():
            if len(paths) < _FILES_WORTH_A_COMMAND or target.startswith(f"{source}/"):
                scattered += [(f"{source}/{path}", f"{target}/{path}") for path in paths]
            elif verb == "copy":
                self.fetch_files(source, paths, target)
            else:
                self.move(source, target, paths)
        self._relocate(verb, scattered)

    def _needs_one_root(self, *places: str | Path) -> bool:
        """rclone logs in once for each root, and on macOS it can read Google's credentials only once."""
        is_such_a_store = self.remote and (self.remote.kind == "azureblob" or self.remote.google_credentials)
        return bool(is_such_a_store and all(map(self._is_in_the_store, places)))

    def _is_in_the_store(self, place: str | Path) -> bool:
        return bool(self.remote and str(place).startswith(self.remote.service))

    def _relocate(self, verb: str, pairs: Sequence[tuple[str, str]]) -> None:
        """
        Names each file from its container. Between two folders of Azure's, rclone would sign the source as if it were
        another account's. That takes a role on the whole account, where one on the container does for all else.
        """
        batches: list[list[str]] = []
        room = 0
        for pair in pairs:
            request = {"_path": f"operations/{verb}file", **self._both_ends(*pair)}
            if (room := room - len(text := json.dumps(request)) - 1) < 0:
                batches.append([])
                room = _LONGEST_ARGUMENT - len(text)
            batches[-1].append(text)
        for batch in batches:
            what, order = f"{verb} {pairs[0][0]}", f'{{"concurrency": 16, "inputs": [{",".join(batch)}]}}'
            command = ["rc", "--loopback", "--ignore-times", "--ignore-checksum", "job/batch", "--json", order]
            for result in json.loads(self.run(what, command))["results"]:
                if result and result.get("error") and result.get("status") != 404:
                    raise StorageError(f"could not {what}: {rclone_process.last_message(result['error'], self.remote)}")

    def _both_ends(self, source: str, destination: str) -> dict[str, str]:
        """As a request to copy or move a file names them."""
        values = (*self._root_and_path(source), *self._root_and_path(destination))
        return dict(zip(("srcFs", "srcRemote", "dstFs", "dstRemote"), values, strict=True))

    def _root_and_path(self, place: str) -> tuple[str, str]:
        if self.remote and self._is_in_the_store(place):
            container, _, path = place.removeprefix(self.remote.service).translate(_PICTURES).partition("/")
            return f"store:{container}", path
        return "/", os.path.abspath(place).translate(_PICTURES)[1:]  # noqa: PTH100

    def read_all(self, remote: str, *, pattern: str = "*.json", are_changing: bool = False) -> dict[str, bytes]:
        """The small files of a folder that may be missing, by name. Changing ones differ from their listing."""
        if self.is_a_folder:
            names = (name for name in self.children(remote) or () if fnmatchcase(name, pattern))
            contents = {name: unless_missing(Path.read_bytes, Path(remote, name)) for name in names}
            return {name: content for name, content in contents.items() if content is not None}
        found = [name for name in self.files(remote) if fnmatchcase(name, pattern)]
        texts = side_by_side(lambda name: self.read(f"{remote}/{name}", is_changing=are_changing), found)
        return {name: text for name, text in zip(found, texts, strict=True) if text is not None}

    def read_each(
        self, remote: str, *, pattern: str = "*.json", are_changing: bool = False
    ) -> Iterator[tuple[str, Iterable[bytes]]]:
        """As `read_all`, for files that may be too long to hold beside what is made of them."""
        if not self.is_a_folder:
            texts = self.read_all(remote, pattern=pattern, are_changing=are_changing)
            for name in sorted(texts):
                yield name, iter(partial(io.BytesIO(texts.pop(name)).read, CHUNK), b"")
            return
        for name in sorted(each for each in self.children(remote) or () if fnmatchcase(each, pattern)):
            if file := unless_missing(lambda path: path.open("rb"), Path(remote, name)):
                with file:
                    yield name, iter(partial(local_files.reading, file.read, file.name, CHUNK), b"")

    @property
    def is_a_folder(self) -> bool:
        return self.remote is None

    def stat(self, remote: str) -> Stat | None:
        """None if there is no such file."""
        if self.is_a_folder:
            found = unless_missing(lambda path: path.is_file() and path.stat(), Path(remote))
            return Stat(found.st_size, "", found.st_mtime_ns // 1000) if found else None
        request = {"opt": {"filesOnly": True, "noMimeType": True, "showHash": True, "hashTypes": ["md5"]}}
        if not (item := (self._call_on(f"look at {remote}", remote, "operations/stat", request) or {}).get("item")):
            return None
        mtime = datetime.fromisoformat(item["ModTime"])
        return Stat(
            item["Size"], _md5_of(item), int(mtime.replace(microsecond=0).timestamp()) * 10**6 + mtime.microsecond
        )

    def inspect(self, remote: str, paths: Iterable[str]) -> Iterator[tuple[str, int, str]]:
        """Yields the path, size and MD5 of those files that exist. A folder keeps no MD5."""
        for some in _in_batches(paths):
            if self.is_a_folder or len(some) < _FILES_WORTH_A_COMMAND:
                places = (f"{remote}/{path}" for path in some)
                stats = map(self.stat, places) if self.is_a_folder else side_by_side(self.stat, places)
                yield from ((path, each.size, each.md5) for path, each in zip(some, stats, strict=True) if each)
                continue
            by_rclone_name = {path.translate(_PICTURES): path for path in some}
            flags = ["--recursive", "--files-only", "--no-mimetype", "--no-modtime", "--hash", "--hash-type=md5"]
            command = ["lsjson", *flags, "--files-from-raw", "-", remote]
            for entry in json.loads(self.run(f"list {remote}", command, _listing(some), missing_ok=True) or "[]"):
                if path := by_rclone_name.get(entry["Path"]):
                    yield path, entry["Size"], _md5_of(entry)

    def download(self, remote: str, folder: Path, paths: Iterable[str] | None = None) -> None:
        """All its files, or those of `paths` that exist. Unlike `read`, it takes no other failure for "missing"."""
        only = ["--no-traverse", "--files-from-raw", "-"] if paths else []
        self.run(f"read {remote}", ["copy", "--transfers=32", *only, remote, str(folder)], _listing(paths or ()))

    def files(self, remote: str, *, at_any_depth: bool = False, md5: bool = False) -> dict[str, tuple[int, str]]:
        """The size and MD5 of each file in a folder that may be missing, by its path there."""
        if self.is_a_folder:
            found = (each for each in Path(remote).glob("**/*" if at_any_depth else "*") if each.is_file())
            stats = {str(each.relative_to(remote)): self.stat(str(each)) for each in found}
            return {path: (each.size, "") for path, each in stats.items() if each}
        options = {"filesOnly": True, "recurse": at_any_depth, "showHash": md5, "hashTypes": ["md5"] * md5}
        return {path: (each["Size"], _md5_of(each)) for path, each in (self._entries(remote, options) or {}).items()}

    def children(self, remote: str) -> list[str] | None:
        """The names of its files and folders. None if the folder is missing, or in a store its bucket."""
        if self.is_a_folder:
            return unless_missing(os.listdir, Path(remote))
        return None if (entries := self._entries(remote, {})) is None else list(entries)

    def _entries(self, remote: str, options: Mapping[str, object]) -> dict[str, Any] | None:
        request = {"opt": {"noModTime": True, "noMimeType": True, **options}}
        if (answer := self._call_on(f"list {remote}", remote, "operations/list", request)) is None:
            return None
        prefix = f"{self._root_and_path(remote)[1]}/"
        return {each["Path"].removeprefix(prefix).translate(_CONTROLS): each for each in answer["list"]}

    def delete_files(self, remote: str, paths: Iterable[str]) -> None:
        """Deletes those that exist. In a folder, the folders that this leaves empty go too."""
        for some in _in_batches(paths):
            if self.is_a_folder:
                for path in some:
                    unless_missing(Path.unlink, Path(remote, path), "delete")
                    with suppress(OSError):
                        for folder in Path(path).parents[:-1]:
                            Path(remote, folder).rmdir()
            elif len(some) < _FILES_WORTH_A_COMMAND:
                side_by_side(self.delete_object, (f"{remote}/{path}" for path in some))
            else:
                command = ["delete", "--checkers=16", "--files-from-raw", "-", remote]
                self.run(f"delete in {remote}", command, _listing(some))

    def delete_object(self, remote: str) -> bool:
        """In a bucket. Returns whether it was there."""
        return self._call_on(f"delete {remote}", remote, "operations/deletefile", {}) is not None

    def purge(self, remote: str) -> None:
        if self.is_a_folder:
            unless_missing(shutil.rmtree, Path(remote), "delete")
        elif self.children(remote):  # a purge of nothing fails
            self._call_on(f"delete {remote}", remote, "operations/purge", {})

    def interrupt(self) -> None:
        """Ends the commands that are running, which then raise StorageError."""
        self.interruptions += 1
        for end in tuple(self._interrupters):
            with suppress(OSError):
                end()

    def run(self, what: str, arguments: list[str], stdin: bytes = b"", *, missing_ok: bool = False) -> bytes:
        arguments = [*arguments, *["--retries=1"] * missing_ok]
        with rclone_process.start(self._program, self.remote, arguments) as process, self._ended_by(process.kill):
            try:
                output, log = process.communicate(stdin, self._seconds)
            except subprocess.TimeoutExpired as error:
                said = rclone_process.last_message((error.stderr or b"").decode(errors="replace"), self.remote)
                raise StorageError(f"could not {what}: no answer in {self._seconds} s. {said}".strip()) from None
            finally:
                process.kill()
        if process.returncode == 0:
            return output
        if missing_ok and process.returncode in _NOT_FOUND:
            return b""
        said = rclone_process.last_message(log.decode(errors="replace"), self.remote)
        raise StorageError(f"could not {what}: {said or f'exit code {process.returncode}'}")

    def patiently(self, work: Callable[[], Content]) -> Content:
        """Tries it three times, as an rclone command would, unless it is interrupted or its time is up."""
        interruptions, began = self.interruptions, time.monotonic()
        for pause in _PAUSES_BETWEEN_TRIES:
            try:
                return work()
            except StorageError:
                is_late = self._seconds and time.monotonic() + pause > began + self._seconds / 4
                if is_late or self.interruptions != interruptions:
                    raise
                time.sleep(pause)
                if self.interruptions != interruptions:
                    raise
        return work()

    def _call_on(self, what: str, remote: str, method: str, request: Mapping[str, object]) -> Any:
        root, path = self._root_and_path(remote)
        return self._call(what, remote, method, {"fs": root, "remote": path, **request})

    def _call(self, what: str, remote: str, method: str, request: Mapping[str, object]) -> Any:
        """Returns None for "not found"."""
        return self.patiently(partial(self._request(what, remote).call, method, request))

    def _request(self, what: str, remote: str) -> Request:
        assert self.remote is not None
        return Request(what, self._program, self.remote, self._root_and_path(remote)[0], self._seconds, self._ended_by)

    @contextmanager
    def _ended_by(self, interrupter: Callable[[], object]) -> Iterator[None]:
        self._interrupters.add(interrupter)
        try:
            yield
        finally:
            self._interrupters.discard(interrupter)


def _md5_of(entry: Mapping[str, Any]) -> str:
    return str(entry.get("Hashes", {}).get("md5", ""))


def _in_batches(paths: Iterable[str]) -> Iterator[list[str]]:
    due = iter(paths)
    while some := list(islice(due, _FILES_IN_ONE_COMMAND)):
        yield some


def _listing(paths: Iterable[str]) -> bytes:
    return "".join(f"{path.translate(_PICTURES)}\n" for path in paths).encode()
