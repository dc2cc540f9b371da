"""
Who has a checkpoint's file open. The kernel also closes the files of a process that is killed, so a close proves
nothing unless its writer is still there afterwards. Only the script's container can see that: entrypoint.sh answers.
"""

import os
import re
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

# These end with their work. The script's `-e` vouches for them, if it lives on.
_COPIERS = {"busybox", "coreutils", "cat", "cp", "dd", "gzip", "head", "install", "mv", "pigz", "rsync", "tail", "tar"}
_COPIERS |= {"curl", "tee", "wget", "xz", "zip", "zstd"}
_SECONDS_TO_ANSWER = 5


def as_listed(path: str) -> str:
    """BusyBox shows what it cannot print as one or several question marks."""
    return re.sub(r"[^ ->@-~]+", "?", path)


@dataclass(frozen=True)
class Writer:
    pid: str
    program: str

    @property
    def is_a_copier(self) -> bool:
        return self.program in _COPIERS


@dataclass
class Sight:
    writers: dict[str, set[Writer]] = field(default_factory=dict)  # by `as_listed` path in the checkpoint folder
    alive: set[str] = field(default_factory=set)

    @classmethod
    def parse(cls, text: str, folder: Path) -> "Sight":
        programs = dict(re.findall(r"(?m) /proc/(\d+)/exe -> (?:.*/)?(.*)$", text))
        sight, pid = cls(alive=set(programs)), ""
        for line in text.split("\n"):
            if header := re.fullmatch(r"/proc/(\d+)/fd:", line):
                pid = header[1]
            elif line[2:3] == "w" and (path := line.partition(f" -> {folder}/")[2]):
                sight.writers.setdefault(as_listed(path), set()).add(Writer(pid, programs.get(pid, "")))
        return sight

    def writers_of(self, name: str) -> dict[str, set[Writer]]:
        listed = as_listed(name)
        return {path: writers for path, writers in self.writers.items() if path.partition("/")[0] == listed}


class Writers:
    def __init__(self, control: Path, folder: Path) -> None:
        self._control, self._folder = control, folder
        self._questions = os.open(control / "ask", os.O_RDWR | os.O_NONBLOCK)

    def look(self) -> Sight | None:
        """None without an answer."""
        token, deadline = str(time.time_ns()), time.monotonic() + _SECONDS_TO_ANSWER
        with suppress(BlockingIOError):
            os.write(self._questions, f"{token}\n".encode())
        while time.monotonic() < deadline:
            if (text := self._read("open-files")).startswith(token):
                return Sight.parse(text, self._folder)
            if (self._control / "exit").exists():
                return Sight()
            time.sleep(0.003)
        return None

    def at_the_stop(self) -> Sight:
        """Just before the script got SIGTERM."""
        return Sight.parse(self._read("stopping"), self._folder)

    def _read(self, name: str) -> str:
        try:
            return (self._control / name).read_text(errors="replace")
        except FileNotFoundError:
            return ""
