"""A rank's uploads beside a bare `rclone copy` of the same files to the same store."""

import os
import shutil
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks.s3 import remote_for, s3_server
from mayfly.agent.upload import LOG, save_rank
from mayfly.checkpoints.contribution import Contribution
from mayfly.checkpoints.detection.open_files import Moment, OpenFiles
from mayfly.checkpoints.detection.tracker import Script, Tracker
from mayfly.checkpoints.restore import Restored
from mayfly.checkpoints.selection import Retention
from mayfly.checkpoints.store import CheckpointStore
from mayfly.toolchain import RCLONE
from mayfly.transfer.layout import RunLayout
from mayfly.transfer.rclone import Rclone

SHAPES = {"1 GB in one file": (1, 10**9), "10,000 files of 4 kB": (10_000, 4096)}
REPEATS = 3
BUCKET = "s3://models"


class NoWriters:
    def ask(self) -> None:
        pass

    def answer(self) -> OpenFiles:
        return OpenFiles()

    def at(self, moment: Moment) -> OpenFiles:
        return OpenFiles()


def fill(folder: Path, count: int, size: int) -> None:
    for number in range(count):
        path = folder / f"{number // 1000}" / f"{number}.bin"
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            for start in range(0, size, 10**7):
                file.write(os.urandom(min(10**7, size - start)))


def cache(folder: Path) -> None:
    """Reads the files into the page cache, where a script leaves them. Each `rclone copy` evicts them."""
    for path in folder.rglob("*.bin"):
        path.read_bytes()


def bare(source: Path, options: dict[str, str], root: str) -> None:
    env = {f"RCLONE_CONFIG_STORE_{name.upper()}": value for name, value in options.items()}
    subprocess.run([RCLONE.path(), "--config=", "copy", source, root.replace("s3://", "store:")], env=env, check=True)


def as_artifacts(rclone: Rclone, results: Path, root: str) -> None:
    save_rank(rclone, results, RunLayout(root), 1, 0)


def as_a_checkpoint(rclone: Rclone, results: Path) -> Callable[[str], None]:
    """Returns a sidecar's upload of the folder. Finding the files is not timed: it does that as they are written."""
    tracker = Tracker(results, 0, Script(NoWriters()), most_cuts=1)
    tracker.start(())
    tracker.finish("well")
    contribution = Contribution(tracker, 1, 1, Retention(3), Restored())
    return lambda root: contribution.last_upload().store(CheckpointStore(rclone, RunLayout(root)), results, 1, 0)


def compare(label: str, rclone: Rclone, options: dict[str, str], results: Path, root: str) -> None:
    times: dict[str, list[float]] = {}
    for _ in range(REPEATS):
        ways: dict[str, Callable[[str], None]] = {
            "bare": partial(bare, results / "artifacts", options),
            "artifacts": partial(as_artifacts, rclone, results),
            "checkpoint": as_a_checkpoint(rclone, results),
        }
        for name, way in ways.items():
            cache(results / "artifacts")
            os.sync()
            start = time.perf_counter()
            way(root)
            times.setdefault(name, []).append(time.perf_counter() - start)
            rclone.purge(root)
    floor, *others = (statistics.median(each) for each in times.values())
    speeds = "".join(
        f"  {name} {took:5.1f} s {floor / took:.2f}x" for name, took in zip([*ways][1:], others, strict=True)
    )
    print(f"{label:<42} bare {floor:5.1f} s{speeds}", flush=True)


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch, s3_server() as server:
        remote = remote_for(server.connection)
        results, options = Path(scratch, "results"), dict(remote.options)
        for shape, (count, size) in SHAPES.items():
            fill(results / "artifacts", count, size)
            shutil.copytree(results / "artifacts", results / "checkpoints/step-1", copy_function=os.link)
            (results / LOG).write_text("trained\n")
            compare(f"{shape}, to a folder", Rclone(RCLONE.path()), {}, results, f"{scratch}/storage")
            compare(f"{shape}, to S3", Rclone(RCLONE.path(), remote), options, results, f"{BUCKET}/run")
            shutil.rmtree(results)


if __name__ == "__main__":
    main()
