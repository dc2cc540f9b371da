"""The duties of a namespace's first process: start the daemons, reap orphans, and end when a daemon does."""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

import psutil

from mayfly import files
from mayfly.targets.local.cluster.spec import ClusterSpec


class Init:
    def __init__(self, spec: ClusterSpec, logs: Path) -> None:
        self._spec = spec
        self._logs = logs
        self._daemons: dict[int, tuple[str, subprocess.Popen[bytes]]] = {}

    def start(self, name: str, *arguments: str, command: Sequence[str] = ()) -> subprocess.Popen[bytes]:
        with (self._logs / f"{name}.log").open("wb") as log:
            command = [*(command or [self._spec.programs[name]]), *arguments]
            daemon = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=log, stderr=log)
        self._daemons[daemon.pid] = name, daemon
        return daemon

    def wait_until(self, condition: Callable[[], bool]) -> None:
        """Has no timeout: the host has one, and kills the whole cluster."""
        while not condition():
            for pid, (_, daemon) in self._daemons.items():
                if daemon.poll() is not None:
                    self._fail(pid, daemon.returncode)
            time.sleep(0.05)

    def supervise(self) -> NoReturn:
        while True:
            pid, status = os.wait()
            if pid in self._daemons:
                self._fail(pid, os.waitstatus_to_exitcode(status))

    def _fail(self, pid: int, code: int) -> NoReturn:
        name = self._daemons[pid][0]
        sys.exit(f"{name} ended with code {code}: {files.last_lines(self._logs / f'{name}.log', 5)}")


def wait_for_the_go_ahead() -> None:
    """The parent sends a byte once it has recorded and wired up this process. If it died first, so do we."""
    if not os.read(0, 1):
        sys.exit("The process that started this one has ended.")


def give_the_go_ahead(child: subprocess.Popen[bytes]) -> None:
    assert child.stdin is not None
    with child.stdin:
        child.stdin.write(b"\n")


def has_entered_its_namespaces(unshare: subprocess.Popen[bytes]) -> bool:
    """`unshare` forks only after it has made them."""
    return unshare.poll() is None and bool(psutil.Process(unshare.pid).children())
