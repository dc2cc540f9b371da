"""The storage operations that Mayfly needs, done by rclone. None syncs: from an empty pod, that would erase the run."""

import io
import json
import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime
from fnmatch import fnmatchcase
from functools import partial
from itertools import islice, takewhile
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar

from mayfly import watchdog
from mayfly.errors import NoAnswerError, StorageError
from mayfly.transfer import local_files, rclone_names, rclone_process, rclone_server
from mayfly.transfer.checksums import CHUNK
from mayfly.transfer.local_files import unless_missing
from mayfly.transfer.parallel import STREAMS, parallel_map
from mayfly.transfer.rclone_names import encode_path
from mayfly.transfer.rclone_process import Remote
from mayfly.transfer.rclone_requests import RcloneRequest
from mayfly.watchdog import LivenessCheck

__all__ = ["Rclone", "Remote", "Stat", "in_batches"]

Content = TypeVar("Content")

_NOT_FOUND = (3, 4)
_LISTED = ("--no-traverse", "--files-from-raw", "-")
_MANY_FILES = ("--transfers=16", "--checkers=16", "--buffer-size=4M", "--max-buffer-memory=160M")
_OVERWRITE = {"NoCheckDest": True, "IgnoreTimes": True}
_LONGEST_ARGUMENT = 100_000  # of the 128 KiB that Linux allows
_FILES_WORTH_A_COMMAND = 100
_FILES_IN_ONE_COMMAND = 10_000  # rclone holds them all in memory
_PAUSES_BETWEEN_TRIES = (0.1, 1)
_SMALL = 1 << 16  # quick to send on any connection


class Stat(NamedTuple):
    """The size, MD5 and modification time of a stored file."""

    size: int
    md5: str  # empty where the store keeps none
    mtime_us: int  # of the file that it was uploaded from


class Rclone:
    """
    A client for one storage location, which is a bucket or a folder.

    Many or large files get an rclone process of their own. A bucket's small requests share one, and a folder's need
    none.

    Every call raises NoAnswerError once the store stops responding. A small request has a fixed timeout. One that may
    be long continues while its bytes move or, for a while, as long as the store answers small requests.

    :param program: The rclone executable.
    :param remote: The object store, or None if the storage is a folder.
    :param seconds: A total time limit for each call, in place of the limits above.
    :param probe: An object that may be written, to tell whether a bucket still accepts uploads.
    """

    def __init__(
        self, program: str | Path, remote: Remote | None = None, seconds: float | None = None, probe: str | None = None
    ) -> None:
        self.remote = remote
        self._seconds = seconds
        self._probe = probe
        self._program = str(program)
        self._interrupters: set[Callable[[], object]] = set()
        self.interruptions = 0

    def within(self, seconds: float | None) -> "Rclone":
        """Returns a separate client that gives each call `seconds` in total. With None it has the usual limits."""
        return Rclone(self._program, self.remote, seconds, self._probe)

    def read(self, remote: str, *, is_changing: bool = False) -> bytes | None:
        """
        Returns a file's content, or None if it or its bucket is missing.

        With `is_changing`, the content may differ from the size and checksum that the store reported.
        """
        if self.is_a_folder:
            return self._timed(f"read {remote}", partial(unless_missing, local_files.content_of, Path(remote)))
        unchecked = {"IgnoreSize": is_changing, "IgnoreChecksum": is_changing}
        with _in_the_temporary_folder(f"read {remote}"), tempfile.TemporaryDirectory() as scratch:
            copy = Path(scratch, "file")
            return copy.read_bytes() if self._copy(f"read {remote}", remote, str(copy), unchecked) else None

    def write(self, remote: str, content: bytes | Iterable[bytes]) -> None:
        """Writes a file atomically: it appears complete or not at all."""
        with _in_the_temporary_folder(f"copy to {remote}"), tempfile.NamedTemporaryFile() as draft:
            draft.writelines([content] if isinstance(content, bytes) else content)
            draft.flush()
            self.copy_file(draft.name, remote)

    def copy_file(self, source: str | Path, destination: str | Path) -> None:
        what, source, destination = f"copy to {destination}", str(source), str(destination)
        if self.is_a_folder:
            copy = partial(local_files.copy_one, source, destination, is_shared=True)
            self.on_a_folder(what, copy, source, destination)
            return
        is_small = (status := local_files.status_of(Path(source))) and status.st_size <= _SMALL
        if not self._copy(what, source, destination, {}, is_small=bool(is_small)):
            raise StorageError(f"could not {what}: {source} is missing")

    def _copy(
        self, what: str, source: str, destination: str, settings: Mapping[str, object], *, is_small: bool = False
    ) -> bool:
        """Copies one file, and returns whether the source exists."""
        request = {"_config": _OVERWRITE | {**settings}, **self._both_ends(source, destination)}
        in_the_store = source if self._is_in_the_store(source) else destination
        return (
            self._call(what, in_the_store, "operations/copyfile", request, () if is_small else (source, destination))
            is not None
        )

    def chunks(self, remote: str, start: int, count: int) -> Iterator[bytes]:
        """
        Yields exactly `count` bytes of a file from `start`.

        Raises FileNotFoundError if it is missing, and StorageError for other failures. For speed, reading from a folder
        has no timeout of its own: the caller wraps it in `on_a_folder`.
        """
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
        request = self._request(f"read {remote}", remote, self._seconds or watchdog.seconds_for_a_probe())
        with request.opened(self._root_and_path(remote)[1], start, count) as read:
            yield read

    def send(self, remote: str, chunks: Iterable[bytes]) -> None:
        """Uploads a stream to a bucket. It is tried once, and the caller must verify it."""
        request = self._request(f"copy to {remote}", remote, self._seconds, ("", remote))
        request.send(self._root_and_path(remote)[1], chunks)

    def copy_files(self, folder: Path, paths: Iterable[str], remote: str, *, is_shared: bool = True) -> None:
        """
        Uploads files from `folder` to `remote`, following links.

        In a bucket rclone checks each file's MD5. A folder is cheaper for the caller to check afterwards.
        """
        if self.is_a_folder:
            interruptions = self.interruptions
            copy = partial(local_files.copy, folder, list(paths), remote, is_shared)
            self.on_a_folder(f"copy to {remote}", lambda: copy(lambda: self.interruptions != interruptions), "", remote)
            return
        flags = ["--checksum", "--copy-links", *_MANY_FILES]
        for some in in_batches(paths):
            if self.remote and self.remote.kind == "gcs":  # with Google's client, each rclone process keeps 300 MB
                rclone_server.retire(self._program, self.remote, self._root_and_path(remote)[0])
            self._copy_listed(f"copy to {remote}", flags, str(folder), some, remote)

    def copy_large_files(self, folder: Path, paths: Iterable[str], remote: str) -> None:
        """
        Uploads large files in parts.

        A bucket checks each part's MD5. The whole file's is not computed, since one core would have to read it all.
        """
        flags = ["--ignore-times", "--no-check-dest", "--ignore-checksum", "--copy-links", "--buffer-size=0"]
        if self.remote:
            streams = 2 * STREAMS if self.remote.kind == "s3" else STREAMS  # S3 streams hold no buffers
            flags += [f"--multi-thread-streams={streams}", "--multi-thread-cutoff=0", "--s3-upload-cutoff=0"]
            flags += ["--s3-disable-checksum", "--azureblob-disable-checksum"]
            flags += [
                f"--{each}-chunk-size=16M" for each in ("s3", "azureblob") if "chunk_size" not in self.remote.options
            ]
        self._copy_listed(f"copy to {remote}", flags, str(folder), paths, remote)

    def _copy_listed(
        self,
        what: str,
        flags: list[str],
        source: str,
        paths: Iterable[str],
        destination: str,
        *,
        missing_ok: bool = False,
    ) -> None:
        listed, singly = [], []
        for path in paths:
            if rclone_names.needs_a_literal_disk(source + destination + path):
                singly.append((f"{source}/{path}", f"{destination}/{path}"))
            else:
                listed.append(path)
        self._relocate("copy", singly)
        if listed:
            command = ["copy", *flags, *_LISTED, encode_path(source), encode_path(destination)]
            self.run(what, command, _listing(listed), missing_ok=missing_ok)

    def fetch_files(self, remote: str, paths: Iterable[str], destination: str | Path) -> None:
        """
        Copies those of `paths` that exist to `destination`. The caller must verify them.

        Within one store the copy is server-side, so no byte passes through this machine.
        """
        flags = ["--ignore-times", "--ignore-checksum", *_MANY_FILES]
        for some in in_batches(paths):
            if self.is_a_folder or self._needs_one_root(remote, destination):
                self._relocate("copy", [(f"{remote}/{path}", f"{destination}/{path}") for path in some])
            else:
                self._copy_listed(f"read {remote}", flags, remote, some, str(destination), missing_ok=True)

    def move(self, remote: str, destination: str, paths: Iterable[str] | None = None) -> None:
        """Moves all the files of a folder, or those of `paths` that exist."""
        if paths is None:  # without a list, rclone refuses to move a folder's content into its own parent
            paths = self.files(remote, at_any_depth=True)
        if self.is_a_folder:
            move = partial(local_files.move, remote, list(paths), destination)
            self.on_a_folder(f"move {remote}", move, remote, destination)
            return
        if self._needs_one_root(remote, destination):
            self._relocate("move", [(f"{remote}/{path}", f"{destination}/{path}") for path in paths])
            return
        flags = ["--ignore-times", "--ignore-checksum", *_MANY_FILES, *_LISTED]
        for some in in_batches(paths):
            command = ["move", *flags, encode_path(remote), encode_path(destination)]
            self.run(f"move {remote}", command, _listing(some), missing_ok=True)

    def transfer(self, verb: Literal["copy", "move"], pairs: Iterable[tuple[str, str]]) -> None:
        """Copies or moves each file that exists to a path of its own, with few commands however scattered they are."""
        for some in in_batches(pairs):
            self._transfer_batch(verb, some)

    def _transfer_batch(self, verb: Literal["copy", "move"], pairs: Iterable[tuple[str, str]]) -> None:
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
        """
        Returns whether a transfer within this store must name both of its ends from the same root.

        rclone logs in once for each root, and on macOS it can read Google's credentials only once.
        """
        is_such_a_store = self.remote and (self.remote.kind == "azureblob" or self.remote.google_credentials)
        return bool(is_such_a_store and all(map(self._is_in_the_store, places)))

    def _is_in_the_store(self, place: str | Path) -> bool:
        return bool(self.remote and str(place).startswith(self.remote.service))

    def _relocate(self, verb: str, pairs: Sequence[tuple[str, str]]) -> None:
        """
        Copies or moves pairs of files in batches, naming each file from the root of its container.

        Between two Azure folders, rclone would sign the source as if it belonged to another account. That needs a role
        on the whole account, while a role on the container is enough for everything else.
        """
        if self.is_a_folder and verb == "copy" and pairs:
            interruptions = self.interruptions
            copy = partial(local_files.copy_existing, pairs, lambda: self.interruptions != interruptions)
            self.on_a_folder(f"copy {pairs[0][0]}", copy, *pairs[0])
            return
        batches: list[list[str]] = []
        room = 0
        for pair in pairs:
            request = {"_path": f"operations/{verb}file", **self._both_ends(*pair)}
            if (room := room - len(text := json.dumps(request)) - 1) < 0:
                batches.append([])
                room = _LONGEST_ARGUMENT - len(text)
            batches[-1].append(text)
        for batch in batches:
            what, payload = f"{verb} {pairs[0][0]}", f'{{"concurrency": 16, "inputs": [{",".join(batch)}]}}'
            command = ["rc", "--loopback", "--ignore-times", "--ignore-checksum", "job/batch", "--json", payload]
            for result in json.loads(self.run(what, command, places=pairs[0]))["results"]:
                if result and result.get("error") and result.get("status") != 404:
                    raise StorageError(f"could not {what}: {rclone_process.last_message(result['error'], self.remote)}")

    def _both_ends(self, source: str, destination: str) -> dict[str, str]:
        """Returns the source and destination as the fields of a request to copy or move a file."""
        values = (*self._root_and_path(source), *self._root_and_path(destination))
        return dict(zip(("srcFs", "srcRemote", "dstFs", "dstRemote"), values, strict=True))

    def _root_and_path(self, place: str) -> tuple[str, str]:
        if self.remote and self._is_in_the_store(place):
            container, _, path = encode_path(place.removeprefix(self.remote.service)).partition("/")
            return f"store:{container}", path
        return rclone_names.on_a_disk(os.path.abspath(place))  # noqa: PTH100

    def read_all(self, remote: str, *, pattern: str = "*.json", are_changing: bool = False) -> dict[str, bytes]:
        """
        Returns the contents of a folder's small files by name. The folder may be missing.

        With `are_changing`, the files may differ from their listing.
        """
        if self.is_a_folder:
            names = (name for name in self.children(remote) or () if fnmatchcase(name, pattern))
            contents = {name: self.read(f"{remote}/{name}") for name in names}
            return {name: content for name, content in contents.items() if content is not None}
        found = [name for name in self.files(remote) if fnmatchcase(name, pattern)]
        texts = parallel_map(lambda name: self.read(f"{remote}/{name}", is_changing=are_changing), found)
        return {name: text for name, text in zip(found, texts, strict=True) if text is not None}

    def read_each(
        self, remote: str, *, pattern: str = "*.json", are_changing: bool = False
    ) -> Iterator[tuple[str, Iterable[bytes]]]:
        """Yields each file's name and chunks: `read_all` for files too large to keep beside their parsed form."""
        if not self.is_a_folder:
            texts = self.read_all(remote, pattern=pattern, are_changing=are_changing)
            for name in sorted(texts):
                yield name, iter(partial(io.BytesIO(texts.pop(name)).read, CHUNK), b"")
            return
        for name in sorted(each for each in self.children(remote) or () if fnmatchcase(each, pattern)):
            place = f"{remote}/{name}"
            timed = partial(self._timed, f"read {place}")
            if file := timed(partial(unless_missing, lambda path: path.open("rb", buffering=0), Path(place))):
                with file:
                    yield name, iter(partial(timed, partial(local_files.reading, file.read, place, CHUNK)), b"")

    @property
    def is_a_folder(self) -> bool:
        return self.remote is None

    def stat(self, remote: str) -> Stat | None:
        """Returns a file's size, MD5 and mtime, or None if there is no such file."""
        if self.is_a_folder:
            found = self._timed(f"look at {remote}", partial(local_files.status_of, Path(remote)))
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
        for some in in_batches(paths):
            if self.is_a_folder:
                sizes = self.on_a_folder(f"list {remote}", partial(local_files.sizes_of, remote, some), remote)
                yield from ((path, size, "") for path, size in sizes.items())
                continue
            if len(some) < _FILES_WORTH_A_COMMAND:
                stats = parallel_map(self.stat, (f"{remote}/{path}" for path in some))
                yield from ((path, each.size, each.md5) for path, each in zip(some, stats, strict=True) if each)
                continue
            by_rclone_name = {encode_path(path): path for path in some}
            flags = ["--recursive", "--files-only", "--no-mimetype", "--no-modtime", "--hash", "--hash-type=md5"]
            command = ["lsjson", *flags, "--files-from-raw", "-", encode_path(remote)]
            for entry in json.loads(self.run(f"list {remote}", command, _listing(some), missing_ok=True) or "[]"):
                if path := by_rclone_name.get(entry["Path"]):
                    yield path, entry["Size"], _md5_of(entry)

    def download(self, remote: str, folder: Path, paths: Iterable[str] | None = None) -> None:
        """
        Downloads all the files of a folder, or those of `paths` that exist.

        Unlike `read`, it never mistakes another failure for "missing".
        """
        only = ["--no-traverse", "--files-from-raw", "-"] if paths else []
        self.run(f"read {remote}", ["copy", "--transfers=32", *only, remote, str(folder)], _listing(paths or ()))

    def files(self, remote: str, *, at_any_depth: bool = False, md5: bool = False) -> dict[str, tuple[int, str]]:
        """Returns the size and MD5 of each file in a folder, by relative path. The folder may be missing."""
        if self.is_a_folder:
            sizes = self.on_a_folder(f"list {remote}", partial(local_files.sizes_in, remote, at_any_depth), remote)
            return {path: (size, "") for path, size in sizes.items()}
        options = {"filesOnly": True, "recurse": at_any_depth, "showHash": md5, "hashTypes": ["md5"] * md5}
        return {path: (each["Size"], _md5_of(each)) for path, each in (self._entries(remote, options) or {}).items()}

    def children(self, remote: str) -> list[str] | None:
        """
        Returns the names of a folder's files and subfolders, or None if the folder (in a store: bucket) is missing.
        """
        if self.is_a_folder:
            return self.on_a_folder(f"list {remote}", partial(unless_missing, os.listdir, Path(remote)), remote)
        return None if (entries := self._entries(remote, {})) is None else list(entries)

    def _entries(self, remote: str, options: Mapping[str, object]) -> dict[str, Any] | None:
        request = {"opt": {"noModTime": True, "noMimeType": True, **options}}
        if (answer := self._call_on(f"list {remote}", remote, "operations/list", request, is_small=False)) is None:
            return None
        prefix = f"{self._root_and_path(remote)[1]}/"
        return {rclone_names.decode_path(each["Path"].removeprefix(prefix)): each for each in answer["list"]}

    def delete_files(self, remote: str, paths: Iterable[str]) -> None:
        """Deletes those of `paths` that exist. In folder storage, it also deletes the folders that become empty."""
        for some in in_batches(paths):
            if self.is_a_folder:
                self.on_a_folder(f"delete in {remote}", partial(local_files.delete, remote, some), "", remote)
            elif len(some) < _FILES_WORTH_A_COMMAND:
                parallel_map(self.delete_object, (f"{remote}/{path}" for path in some))
            else:
                command = ["delete", "--checkers=16", "--files-from-raw", "-", encode_path(remote)]
                self.run(f"delete in {remote}", command, _listing(some))

    def delete_object(self, remote: str) -> bool:
        """Deletes one object from a bucket, and returns whether it existed."""
        return self._call_on(f"delete {remote}", remote, "operations/deletefile", {}) is not None

    def purge(self, remote: str) -> None:
        """Deletes a folder and everything in it, if it exists."""
        if self.is_a_folder:
            delete = partial(unless_missing, shutil.rmtree, Path(remote), "delete")
            self.on_a_folder(f"delete {remote}", delete, "", remote)
        elif self.children(remote):  # a purge of nothing fails
            self._call_on(f"delete {remote}", remote, "operations/purge", {}, is_small=False)

    def interrupt(self) -> None:
        """Ends the commands that are running, which then raise StorageError."""
        self.interruptions += 1
        for end in tuple(self._interrupters):
            with suppress(OSError):
                end()

    def on_a_folder(self, what: str, work: Callable[[], Content], source: str, destination: str = "") -> Content:
        """
        Runs work that reads `source` or writes `destination`, and gives up once they stop responding.

        For a bucket it just runs the work, since those requests have their own timeouts.
        """
        if not self.is_a_folder:
            return work()
        sign_of_life = None if self._seconds else self._probing(source, destination)
        try:
            return watchdog.in_a_thread(what, work, sign_of_life, self._seconds)
        except BaseException as error:
            if isinstance(error, NoAnswerError) or not isinstance(error, Exception):  # the work was abandoned
                self.interrupt()
            raise

    def _timed(self, what: str, work: Callable[[], Content]) -> Content:
        return watchdog.in_a_thread(what, work, seconds=self._seconds)

    def _probing(self, source: str, destination: str = "") -> LivenessCheck:
        def probe() -> None:
            prober = self.within(watchdog.seconds_for_a_probe())
            if self.is_a_folder:
                local_files.probe(source, destination)
            elif self._probe and self._is_in_the_store(destination):
                prober.write(self._probe, b"probe")
            else:
                prober.stat(f"{next(filter(self._is_in_the_store, (source, destination)))}/probe")

        return watchdog.probing(probe)

    def run(
        self,
        what: str,
        arguments: list[str],
        stdin: bytes = b"",
        *,
        missing_ok: bool = False,
        places: Sequence[str] = (),
    ) -> bytes:
        """
        Runs an rclone command, and returns its standard output.

        `what` completes "could not ..." in errors. `places` are the path that it reads and perhaps the one that it
        writes, and are needed only if the arguments do not show them.
        """
        places = places or [each for each in arguments if each.startswith("/") or self._is_in_the_store(each)][:2]
        command = partial(self._run, what, [*arguments, *["--retries=1"] * missing_ok], stdin, missing_ok, places)
        return self.on_a_folder(what, command, *places) if places and not self._seconds else command()

    def _run(self, what: str, arguments: list[str], stdin: bytes, missing_ok: bool, places: Sequence[str]) -> bytes:
        with (
            rclone_process.start(self._program, self.remote, arguments) as process,
            self._watched(what, places, process.pid, process.kill),
        ):
            try:
                output, log = process.communicate(stdin, self._seconds)
            except subprocess.TimeoutExpired as error:
                message = rclone_process.last_message((error.stderr or b"").decode(errors="replace"), self.remote)
                raise NoAnswerError(what, error.timeout, message) from None
            finally:
                process.kill()
            if process.returncode == 0:
                return output
            if missing_ok and process.returncode in _NOT_FOUND:
                return b""
            message = rclone_process.last_message(log.decode(errors="replace"), self.remote)
            raise StorageError(f"could not {what}: {message or f'exit code {process.returncode}'}")

    def patiently(self, work: Callable[[], Content]) -> Content:
        """Tries the work up to three times, as an rclone command would, unless it is interrupted or out of time."""
        interruptions, began = self.interruptions, time.monotonic()
        for pause in _PAUSES_BETWEEN_TRIES:
            try:
                return work()
            except NoAnswerError:
                raise
            except StorageError:
                is_late = self._seconds and time.monotonic() + pause > began + self._seconds / 4
                if is_late or self.interruptions != interruptions:
                    raise
                time.sleep(pause)
                if self.interruptions != interruptions:
                    raise
        return work()

    def _call_on(
        self, what: str, remote: str, method: str, request: Mapping[str, object], *, is_small: bool = True
    ) -> Any:
        root, path = self._root_and_path(remote)
        return self._call(what, remote, method, {"fs": root, "remote": path, **request}, () if is_small else [remote])

    def _call(self, what: str, remote: str, method: str, request: Mapping[str, object], places: Sequence[str]) -> Any:
        """Sends a request, and returns its answer or None for "not found". Without `places` it counts as small."""
        seconds = self._seconds or (None if places else watchdog.SECONDS)
        return self.patiently(partial(self._request(what, remote, seconds, places).call, method, request))

    def _request(self, what: str, remote: str, seconds: float | None, places: Sequence[str] = ()) -> RcloneRequest:
        assert self.remote is not None
        bucket = self._root_and_path(remote)[0]
        return RcloneRequest(what, self._program, self.remote, bucket, seconds, partial(self._watched, what, places))

    @contextmanager
    def _watched(self, what: str, places: Sequence[str], pid: int, interrupter: Callable[[], object]) -> Iterator[None]:
        in_the_store = list(map(self._is_in_the_store, places))
        with ExitStack() as stack:
            self._interrupters.add(interrupter)
            stack.callback(self._interrupters.discard, interrupter)
            if self.is_a_folder:
                watchdog.delegate_to(pid)
            elif any(in_the_store) and not self._seconds:
                probing, passes_through_here = self._probing(*places), not all(in_the_store)
                stack.enter_context(watchdog.watching(what, pid, interrupter, probing, must_move=passes_through_here))
            yield


@contextmanager
def _in_the_temporary_folder(what: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(f"could not {what}: {error.filename or tempfile.tempdir}: {error.strerror}") from error


def _md5_of(entry: Mapping[str, Any]) -> str:
    return str(entry.get("Hashes", {}).get("md5", ""))


def in_batches(files: Iterable[Content]) -> Iterator[list[Content]]:
    """Yields as many files at a time as one command takes."""
    due = iter(files)
    while some := list(islice(due, _FILES_IN_ONE_COMMAND)):
        yield some


def _listing(paths: Iterable[str]) -> bytes:
    return "".join(f"{encode_path(path)}\n" for path in paths).encode()
