"""The few things that Mayfly asks of rclone. It never syncs: from an empty pod, that would erase the run."""

import json
import os
import re
import subprocess
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from itertools import islice, takewhile
from pathlib import Path
from typing import Literal, TypeVar

from mayfly.errors import StorageError

Content = TypeVar("Content")

_NOT_FOUND = (3, 4)
# rclone shows a control character in a name as its picture, and takes names in that form too.
_PICTURES = {code: 0x2400 + code for code in range(1, 32)} | {0x7F: 0x2421}
_LISTED = ("--no-traverse", "--files-from-raw", "-")
_MANY_FILES = ("--transfers=16", "--checkers=16", "--buffer-size=4M", "--max-buffer-memory=160M")
# Callers retry through an outage. By itself rclone would sit one out in silence, for many minutes.
_IMPATIENT = ("--retries-sleep=1s", "--low-level-retries=3", "--contimeout=15s", "--timeout=2m")
_LONGEST_ARGUMENT = 100_000  # of the 128 KiB that Linux allows
_FILES_WORTH_A_COMMAND = 100
_FILES_IN_ONE_UPLOAD = 20_000  # rclone holds them all in memory
_SECRET_OPTION = re.compile("key|secret|token|credentials|sas_url|password")


@dataclass(frozen=True)
class Remote:
    """An object store. rclone takes no URLs, so `service` is the part of them that the remote's name replaces."""

    service: str
    options: Mapping[str, str] = field(repr=False)
    google_credentials: str | None = field(default=None, repr=False)  # of a kind that rclone takes only from a file


class Rclone:
    def __init__(self, program: str | Path, remote: Remote | None = None, seconds: float | None = None) -> None:
        self._seconds = seconds  # that a command may take
        self._program = str(program)
        self._remote = remote
        self._running: set[subprocess.Popen[bytes]] = set()

    def within(self, seconds: float | None) -> "Rclone":
        """For small files. Against a store that answers 503, Azure's client alone retries for minutes."""
        return Rclone(self._program, self._remote, seconds)

    def read(self, remote: str) -> bytes | None:
        """None if it is missing. Object stores answer that with success and no bytes."""
        if self.is_a_folder:
            return _unless_missing(Path.read_bytes, Path(remote)) or None
        return self.run(f"read {remote}", ["cat", remote], missing_ok=True) or None

    def write(self, remote: str, content: bytes | Iterable[bytes]) -> None:
        """The file appears whole or not at all."""
        with tempfile.NamedTemporaryFile() as draft:
            draft.writelines([content] if isinstance(content, bytes) else content)
            draft.flush()
            self.copy_file(draft.name, remote)

    def copy_file(self, source: str | Path, destination: str | Path, *, still_growing: bool = False) -> None:
        if self._is_within_azure(source, destination):
            self._relocate("copy", [(str(source), str(destination))])
            return
        flags = ["--local-no-check-updated"] if still_growing else []
        self.run(f"copy to {destination}", ["copyto", "--ignore-times", *flags, str(source), str(destination)])

    def copy_files(self, folder: Path, paths: Iterable[str], remote: str) -> None:
        """Links are followed. In a bucket rclone checks each file's MD5; a folder is cheaper to check afterwards."""
        flags = ["--checksum", "--copy-links", *_MANY_FILES, *_LISTED]
        flags += [] if self._remote else ["--ignore-checksum"]
        due = iter(paths)
        while listed := _listing(islice(due, _FILES_IN_ONE_UPLOAD)):
            self.run(f"copy to {remote}", ["copy", *flags, str(folder), remote], listed)

    def fetch_files(self, remote: str, paths: Iterable[str], destination: str | Path) -> None:
        """Those of `paths` that exist, for a caller that checks them. Within one store no byte passes through here."""
        if self._is_within_azure(remote, destination):
            self._relocate("copy", [(f"{remote}/{path}", f"{destination}/{path}") for path in paths])
            return
        flags = ["--ignore-times", "--ignore-checksum", *_MANY_FILES, *_LISTED]
        self.run(f"read {remote}", ["copy", *flags, remote, str(destination)], _listing(paths), missing_ok=True)

    def move(self, remote: str, destination: str, paths: Iterable[str] | None = None) -> None:
        """All its files, or those of `paths` that exist."""
        if self.is_a_folder and not os.path.lexists(remote):  # which rclone does not report as "not found"
            return
        if paths is None:  # without a list, rclone refuses to move a folder's content into its own parent
            paths = self.listing(remote, "-R", "--files-only")
        if self._is_within_azure(remote, destination):
            self._relocate("move", [(f"{remote}/{path}", f"{destination}/{path}") for path in paths])
        elif listed := _listing(paths):
            flags = ["--ignore-times", "--ignore-checksum", *_MANY_FILES, *_LISTED]
            self.run(f"move {remote}", ["move", *flags, remote, destination], listed, missing_ok=True)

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

    def _is_within_azure(self, *places: str | Path) -> bool:
        if not self._remote or self._remote.options.get("type") != "azureblob":
            return False
        return all(str(each).startswith(self._remote.service) for each in places)

    def _relocate(self, verb: str, pairs: Sequence[tuple[str, str]]) -> None:
        """
        Names each file from its container. Between two folders of Azure's, rclone would sign the source as if it were
        another account's. That takes a role on the whole account, where one on the container does for all else.
        """
        batches: list[list[str]] = []
        room = 0
        for pair in pairs:
            request = {"_path": f"operations/{verb}file"}
            for side, place in zip(("src", "dst"), pair, strict=True):
                request |= dict(zip((f"{side}Fs", f"{side}Remote"), self._root_and_path(place), strict=True))
            if (room := room - len(text := json.dumps(request)) - 1) < 0:
                batches.append([])
                room = _LONGEST_ARGUMENT - len(text)
            batches[-1].append(text)
        for batch in batches:
            what, order = f"{verb} {pairs[0][0]}", f'{{"concurrency": 16, "inputs": [{",".join(batch)}]}}'
            command = ["rc", "--loopback", "--ignore-times", "--ignore-checksum", "job/batch", "--json", order]
            for result in json.loads(self.run(what, command))["results"]:
                if result and result.get("error") and result.get("status") != 404:
                    raise StorageError(f"could not {what}: {self._last_message(result['error'])}")

    def _root_and_path(self, place: str) -> tuple[str, str]:
        if self._remote and place.startswith(self._remote.service):
            container, _, path = place.removeprefix(self._remote.service).translate(_PICTURES).partition("/")
            return f"store:{container}", path
        return "/", os.path.abspath(place).translate(_PICTURES)[1:]  # noqa: PTH100

    def read_all(self, remote: str, *, pattern: str = "*.json", are_changing: bool = False) -> dict[str, bytes]:
        """The small files of a folder that may be missing, by name. Changing ones differ from their listing."""
        if self.is_a_folder:
            names = (name for name in _unless_missing(os.listdir, Path(remote)) or () if fnmatchcase(name, pattern))
            contents = {name: _unless_missing(Path.read_bytes, Path(remote, name)) for name in names}
            return {name: content for name, content in contents.items() if content is not None}
        flags = [f"--include=/{pattern}", *_MANY_FILES, *(["--ignore-size", "--ignore-checksum"] * are_changing)]
        with tempfile.TemporaryDirectory() as scratch:
            self.run(f"read {remote}", ["copy", *flags, remote, scratch], missing_ok=True)
            return {path.name: path.read_bytes() for path in Path(scratch).iterdir()}

    @property
    def is_a_folder(self) -> bool:
        return self._remote is None

    def inspect(self, remote: str, paths: Iterable[str], *, md5: bool) -> dict[str, tuple[int, str | None]]:
        """The size and MD5 of those files that exist."""
        by_rclone_name = {path.translate(_PICTURES): path for path in paths}
        flags = ["--recursive", "--files-only", "--no-mimetype", "--no-modtime", "--files-from-raw", "-"]
        flags += ["--hash", "--hash-type", "md5"] if md5 else []
        answer = self.run(f"list {remote}", ["lsjson", *flags, remote], _listing(by_rclone_name), missing_ok=True)
        entries = [entry for entry in json.loads(answer or "[]") if entry["Path"] in by_rclone_name]
        return {by_rclone_name[entry["Path"]]: (entry["Size"], entry.get("Hashes", {}).get("md5")) for entry in entries}

    def download(self, remote: str, folder: Path, paths: Iterable[str] | None = None) -> None:
        """All its files, or those of `paths` that exist. Unlike `read`, it takes no other failure for "missing"."""
        only = ["--no-traverse", "--files-from-raw", "-"] if paths else []
        self.run(f"read {remote}", ["copy", "--transfers=32", *only, remote, str(folder)], _listing(paths or ()))

    def listing(self, remote: str, *flags: str) -> list[str]:
        """The lines of `rclone lsf`, for a folder that may be missing."""
        lines = self.run(f"list {remote}", ["lsf", *flags, remote], missing_ok=True)
        return lines.decode(errors="replace").split("\n")[:-1]

    def names(self, remote: str) -> list[str]:
        return self.run(f"list {remote}", ["lsf", "--files-only", remote]).decode().splitlines()

    def delete_file(self, remote: str, path: str) -> None:
        """Deleting what is missing succeeds."""
        self.run(f"delete {remote}/{path}", ["delete", "--files-from-raw", "-", remote], _listing([path]))

    def delete_files(self, remote: str, paths: Iterable[str]) -> None:
        """Deletes those that exist. In a folder, the folders that this leaves empty go too."""
        if not self.is_a_folder:
            self.run(
                f"delete in {remote}", ["delete", "--checkers=16", "--files-from-raw", "-", remote], _listing(paths)
            )
            return
        for path in paths:
            _unless_missing(Path.unlink, Path(remote, path), "delete")
            with suppress(OSError):
                for folder in Path(path).parents[:-1]:
                    Path(remote, folder).rmdir()

    def interrupt(self) -> None:
        """Ends the commands that are running, which then raise StorageError."""
        for process in tuple(self._running):
            process.kill()

    def purge(self, remote: str) -> None:
        if self.listing(remote):  # a purge of nothing fails
            self.run(f"delete {remote}", ["purge", remote])

    def run(self, what: str, arguments: list[str], stdin: bytes = b"", *, missing_ok: bool = False) -> bytes:
        # The user's own RCLONE_* settings, such as a filter or a dry run, must not reach these commands.
        env = {name: value for name, value in os.environ.items() if not name.startswith("RCLONE_")}
        if remote := self._remote:  # by the environment, since anybody can read a command line
            env |= {f"RCLONE_CONFIG_STORE_{name.upper()}": value for name, value in remote.options.items()}
            arguments = [re.sub(f"^{re.escape(remote.service)}", "store:", each) for each in arguments]
        command = [self._program, "--config=", *_IMPATIENT, *arguments]
        if missing_ok:
            command.append("--retries=1")
        with ExitStack() as stack:
            if remote and remote.google_credentials:
                file = stack.enter_context(tempfile.NamedTemporaryFile(buffering=0))
                file.write(remote.google_credentials.encode())
                env["GOOGLE_APPLICATION_CREDENTIALS"] = file.name
            pipe = subprocess.PIPE
            process = stack.enter_context(subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, env=env))
            self._running.add(process)
            stack.callback(self._running.discard, process)
            stack.callback(process.kill)
            try:
                output, log = process.communicate(stdin, self._seconds)
            except subprocess.TimeoutExpired as error:
                said = self._last_message((error.stderr or b"").decode(errors="replace"))
                raise StorageError(f"could not {what}: no answer in {self._seconds} s. {said}".strip()) from None
        if process.returncode == 0:
            return output
        if missing_ok and process.returncode in _NOT_FOUND:
            return b""
        said = self._last_message(log.decode(errors="replace")) or f"exit code {process.returncode}"
        raise StorageError(f"could not {what}: {said}")

    def _last_message(self, log: str) -> str:
        """Azure's and Google's errors run over several lines, and may quote a signed URL."""
        message = re.split(r"(?m)^[0-9/: ]{19,}[A-Z]+ *: ", log.strip())[-1]
        for name, value in self._remote.options.items() if self._remote else ():
            message = message.replace(value, "***") if _SECRET_OPTION.search(name) else message
        return " ".join(re.sub(r"sig=[^&\s\"]+", "sig=***", message).replace("-" * 80, "").split())[:600]


def _unless_missing(act: Callable[[Path], Content], path: Path, verb: str = "read") -> Content | None:
    """For a folder's small files: rclone takes a tenth of a second to start, while a cluster waits."""
    try:
        return act(path)
    except FileNotFoundError:
        return None
    except OSError as error:
        raise StorageError(f"could not {verb} {path}: {error.strerror}") from error


def _listing(paths: Iterable[str]) -> bytes:
    return "".join(f"{path.translate(_PICTURES)}\n" for path in paths).encode()
