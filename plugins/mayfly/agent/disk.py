"""Detects that the node's disk no longer accepts writes, and lets the results be stored anyway."""

import errno
import shutil
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from mayfly.agent.protocol import MIRROR, RESULTS
from mayfly.agent.upload import DIAGNOSTICS, KINDS, LOG

_SHARE_FOR_A_WARNING = 0.15
_EVICTION = "Most clusters evict a pod at about 10% free, and its output folder is then lost."
_PROBE = 64 << 10
LAST_PROBE = 2 << 20  # more than a failed write leaves free, plus what entrypoint.sh frees at the end
_SECONDS_TO_MAKE_ROOM = 10  # for the script to free space, e.g. by deleting an old checkpoint
_ROOM_FOR_THE_LAST_UPLOAD = 64 << 20  # its notes on 100,000 files take half of that
_LARGEST_LOG_IN_MEMORY = 32 << 20


def fault_of(error: OSError) -> str:
    """Describes a failed write to the user. The text continues a sentence that starts like "rank 3"."""
    if error.errno in {errno.ENOSPC, errno.EDQUOT}:
        advice = "Write less, keep fewer checkpoints, or give the nodes a larger disk (`disk_size`)"
        return f"cannot write to its node's disk, which is full ({error.strerror}). {advice}"
    state = "is read-only" if error.errno == errno.EROFS else "is failing"
    return f"cannot write to its node's disk, which {state} ({error.strerror}). Have the node replaced, and run again"


def fault(size: int = _PROBE) -> str | None:
    """
    Describes why the disk rejects a test write, or returns None if it accepts it.

    It really writes, because the free space that a disk reports shows neither quotas nor what root may still use.
    """
    try:
        with tempfile.TemporaryFile(dir=RESULTS) as probe:
            probe.write(bytes(size))
    except OSError as error:
        return fault_of(error)
    return None


class DiskWatch:
    """
    Checks the disk every second, and warns when it is nearly full or rejects writes.

    `lasting_fault` describes the problem once writes have kept failing for several seconds.
    """

    def __init__(self, warn: Callable[[str], object]) -> None:
        self.lasting_fault: str | None = None
        self._warn = warn

    def start(self) -> None:
        threading.Thread(target=self._probe_forever, daemon=True).start()

    def _probe_forever(self) -> None:
        worked_at, has_warned = time.monotonic(), False
        free_at_the_start = shutil.disk_usage(RESULTS).free
        while True:
            time.sleep(1)
            with suppress(OSError):
                total, _, free = shutil.disk_usage(RESULTS)
                if not has_warned and free < min(total * _SHARE_FOR_A_WARNING, free_at_the_start / 2):
                    has_warned = True
                    self._warn(f"Its node's disk has {free / 2**30:.1f} GB left. {_EVICTION}")
            if found := fault():
                self._warn(f"It {found}.")
            else:
                worked_at = time.monotonic()
            self.lasting_fault = found if time.monotonic() > worked_at + _SECONDS_TO_MAKE_ROOM else None


def has_room_for_the_last_upload() -> bool:
    return not fault() and shutil.disk_usage(RESULTS).free > _ROOM_FOR_THE_LAST_UPLOAD


def create_mirror(rest_of_the_log: bytes) -> None:
    """Creates the mirror: a folder in memory that links to the results and has room for the last upload's notes."""
    if MIRROR.exists():
        return
    draft, log = MIRROR.with_suffix(".draft"), RESULTS / LOG
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir()
    try:
        if not log.exists():
            (draft / LOG).write_bytes(rest_of_the_log)
        elif rest_of_the_log and log.stat().st_size < _LARGEST_LOG_IN_MEMORY:
            (draft / LOG).write_bytes(log.read_bytes() + rest_of_the_log)
    except OSError:  # the memory is full too
        (draft / LOG).unlink(missing_ok=True)
    for path in (log, *(RESULTS / kind for kind in (*KINDS, DIAGNOSTICS)), *RESULTS.glob(".*.json")):
        with suppress(FileExistsError):
            (draft / path.name).symlink_to(path)
    draft.rename(MIRROR)  # only now, since it takes the results' place


def results_to_store() -> Path:
    """Returns the folder to upload from: the in-memory mirror if there is one, otherwise the results."""
    return MIRROR if MIRROR.exists() else RESULTS
