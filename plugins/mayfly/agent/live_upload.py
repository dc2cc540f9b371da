"""Uploads a rank's log, metrics and telemetry while its script runs, so that most of it survives a lost node."""

import threading
import time
from contextlib import suppress
from pathlib import Path

from mayfly.agent.upload import DIAGNOSTICS, DIGEST, LOG
from mayfly.errors import StorageError
from mayfly.metrics.scanner import Scanner
from mayfly.transfer.layout import RunLayout
from mayfly.transfer.rclone import Rclone
from mayfly.transfer.stored_log import LogUpload

_SHORTEST_PAUSE, _LONGEST_PAUSE = 5, 60
_BYTES_A_SECOND = 100_000
_PAUSE_PER_OBJECT = 0.25  # per stored piece of the log, since readers list them all
_PAUSE_PER_CPU_SECOND = 20  # so that scanning many files takes little from the training


class LiveUpload:
    """
    The periodic upload of one rank's log, metric digest and telemetry.

    :param rclone: None if the pod cannot reach the storage. The metrics are then only read, ready for the last upload.
    :param results: The rank's results folder.
    """

    def __init__(self, rclone: Rclone | None, results: Path, layout: RunLayout, attempt: int, rank: int) -> None:
        self.metrics = Scanner(results, attempt, rank)
        self._rclone, self._log = rclone, rclone and LogUpload(rclone, results / LOG, layout, attempt, rank)
        self._stored_digest, self._digest = layout.metric_digest(attempt, rank), b""
        self._telemetry_file, self._stored_telemetry = results / DIAGNOSTICS / DIGEST, layout.telemetry(attempt, rank)
        self._telemetry = b""

    def run_until(self, ended: threading.Event) -> None:
        pause: float = _SHORTEST_PAUSE
        while not ended.wait(pause):
            pause = self.step(ended)
        if not self._rclone:  # the files lose their times when `collect` fetches them
            self.metrics.look()
        self.metrics.save_notes()

    def step(self, ended: threading.Event) -> float:
        """
        Uploads what is new, and returns the seconds to wait before the next step.

        Each upload sends the whole digest, so a large one is sent less often.
        """
        with suppress(StorageError, OSError):
            if self._log:
                self._log.store_what_is_new(ended.is_set)
        began = time.thread_time()
        self.metrics.look(must_stop=ended.is_set)
        with suppress(StorageError, OSError):
            if self._rclone and not ended.is_set():
                self._upload_the_digest(self._rclone)
        with suppress(StorageError, OSError):
            if (
                self._rclone
                and not ended.is_set()
                and (content := self._telemetry_file.read_bytes()) != self._telemetry
            ):
                self._rclone.write(self._stored_telemetry, content)
                self._telemetry = content
        for_the_work = (time.thread_time() - began) * _PAUSE_PER_CPU_SECOND
        for_the_bytes = len(self._digest) / _BYTES_A_SECOND
        for_the_objects = self._log.objects * _PAUSE_PER_OBJECT if self._log else 0
        return min(_SHORTEST_PAUSE + max(for_the_work, for_the_bytes, for_the_objects), _LONGEST_PAUSE)

    def _upload_the_digest(self, rclone: Rclone) -> None:
        digest = self.metrics.digest()
        if (digest.sources or self._digest) and (content := digest.to_json()) != self._digest:
            rclone.write(self._stored_digest, content)
            self._digest = content
