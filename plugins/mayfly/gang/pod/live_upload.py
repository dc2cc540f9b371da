"""Uploads a rank's log and metrics while its script runs. If the node is lost, most of them is not."""

import threading
from contextlib import suppress
from dataclasses import dataclass

from mayfly.errors import StorageError
from mayfly.gang.pod.protocol import RESULTS
from mayfly.storage.layout import METRICS, RunLayout
from mayfly.storage.rclone import Rclone
from mayfly.storage.upload import LOG


@dataclass
class LiveUpload:
    rclone: Rclone
    layout: RunLayout
    attempt: int
    rank: int

    def run_until(self, ended: threading.Event) -> None:
        """Each upload is the whole file, so long ones go less often."""
        places = {RESULTS / LOG: self.layout.log(self.attempt, self.rank)}
        if self.rank == 0:
            places[RESULTS / "artifacts" / METRICS] = self.layout.metrics_so_far(self.attempt)
        uploaded = dict.fromkeys(places, 0)
        while not ended.wait(min(5 + sum(uploaded.values()) / 100_000, 60)):
            for file, place in places.items():
                with suppress(StorageError, OSError):
                    if file.is_file() and (size := file.stat().st_size) != uploaded[file]:
                        self.rclone.copy_file(file, place, still_growing=True)
                        uploaded[file] = size
