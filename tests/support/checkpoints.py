"""A gang without a cluster: real folders, inotify, writers and rclone, with a clock that the test moves."""

import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager
from functools import cache

from mayfly.gang.pod.checkpointer import Coordinator, Uploader
from mayfly.gang.pod.protocol import Pulse
from mayfly.gang.pod.tracker import Tracker
from mayfly.gang.pod.writers import Sight
from mayfly.storage import trees
from mayfly.storage.checkpoints import choosing, settling
from mayfly.storage.checkpoints.pins import PINS, Pin
from mayfly.storage.checkpoints.restoring import restore, restored_and_damaged
from mayfly.storage.checkpoints.shelf import Shelf
from mayfly.storage.layout import RunLayout
from mayfly.storage.rclone import Rclone
from mayfly.toolchain.catalog import BUSYBOX, RCLONE

busybox, rclone = cache(BUSYBOX.path), cache(RCLONE.path)

_WRITER = """
import sys
with open(sys.argv[1], "w") as file:
    print("half", end="", file=file, flush=True)
    print("writing", flush=True)
    file.truncate(file.seek(0) + file.write(input()))
print("closed", flush=True)
input()
"""


def contents(folder):
    return {path: (folder / path).read_text() for path in trees.files_in(folder)[0]}


def shelf_in(folder):
    return Shelf(Rclone(rclone()), RunLayout(str(folder / "storage")))


class Clock:
    def __init__(self):
        self.now = time.time()

    def __call__(self):
        self.now += 1e-6
        return self.now


class Board:
    def __init__(self):
        self.entries = self.view = {}

    def post(self, entries):
        self.entries.update(entries)

    def hurry(self):
        pass


class Processes:
    """Answers as entrypoint.sh does, for a script that consists of this process and those that `Rank` starts."""

    def __init__(self, folder):
        self.folder, self.pids, self.stop, self.looks = folder, {os.getpid()}, Sight(), 0
        self.after_the_next_look = lambda: None

    def look(self):
        paths = [f"/proc/{pid}/{each}" for pid in self.pids for each in ("exe", "fd")]
        listing = subprocess.run([busybox(), "ls", "-ln", *paths], capture_output=True).stdout.decode(errors="replace")
        self.looks += 1
        act, self.after_the_next_look = self.after_the_next_look, lambda: None
        act()
        return Sight.parse(listing, self.folder)

    def at_the_stop(self):
        return self.stop


class Rank:
    def __init__(self, gang, number):
        self.gang, self.number = gang, number
        self.results = gang.folder / f"attempt-{gang.attempt}-rank-{number}"
        self.folder = self.results / "checkpoints"
        self.folder.mkdir(parents=True)
        self.processes, self.tracebacks, self.ended_at = Processes(self.folder), [], None
        if gang.resumes:
            restore(gang.shelf, gang.resumes, self.results, gang.told.append)
        self.start_sidecar()

    def start_sidecar(self):
        gang = self.gang
        script = (self.processes, self.results / "saves.json", self.tracebacks, lambda: self.ended_at)
        self.tracker = Tracker(self.results, self.number, gang.keep, *script, gang.clock)
        self.tracker.start(restored_and_damaged(self.results)[0])
        self.uploader = Uploader(gang.shelf, self.tracker, gang.board, gang.attempt, gang.tell)

    def write(self, files):
        for path, text in files.items():
            (self.folder / path).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / path).write_text(text)

    def rename(self, old, new):
        (self.folder / old).rename(self.folder / new)

    def link(self, path, target):
        (self.folder / path).unlink(missing_ok=True)
        (self.folder / path).symlink_to(target)

    @contextmanager
    def writing(self, path):
        """A process that has the file open and is killed when the block ends. `close(text)` lets it finish first."""
        (self.folder / path).parent.mkdir(exist_ok=True)
        command = [sys.executable, "-IS", "-c", _WRITER, self.folder / path]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as writer:

            def close(text):
                print(text, file=writer.stdin, flush=True)
                assert writer.stdout.readline() == "closed\n"

            self.processes.pids.add(writer.pid)
            try:
                assert writer.stdout.readline() == "writing\n"
                yield close
            finally:
                writer.kill()
        self.processes.pids.remove(writer.pid)

    def look(self):
        self.tracker.look()
        self.tracker.await_copies()

    def pulse(self):
        return Pulse(0, 0, [], json.loads(self.tracker.offer().to_json()), *self.uploader.answer)

    def finish(self, ending):
        self.ended_at = self.gang.clock()
        return self.tracker.finish(ending)

    @property
    def pins(self):
        return [path for path in self.results.glob(f"{PINS}/*") if path.is_dir()]


class Gang:
    def __init__(self, folder, size=1, keep=3, *, attempt=1, resumes=(), shelf=None):
        self.folder, self.size, self.keep, self.attempt, self.resumes = folder, size, keep, attempt, resumes
        self.shelf, self.clock, self.board, self.told = shelf or shelf_in(folder), Clock(), Board(), []
        self.ranks = [Rank(self, number) for number in range(size)]
        self.first = self.ranks[0]
        damaged = restored_and_damaged(self.first.results)[1]
        self.coordinator = Coordinator(
            self.shelf, self.board, size, attempt, keep, self.first.pulse, self.tell, damaged, self.clock
        )

    def tell(self, text, _is_a_warning):
        self.told.append(text)

    def wait(self, seconds=2):
        for share in (0.5, 0.5, 0):
            for rank in self.ranks:
                rank.look()
            self.clock.now += seconds * share

    def whole(self, ending=None, stored=()):
        """The files that would be uploaded now, or after the script has ended in that way."""
        offers = {rank.number: rank.finish(ending) if ending else rank.tracker.offer() for rank in self.ranks}
        files = {}
        for candidate in choosing.choose(offers, stored, self.attempt):
            for number, version in candidate.parts.items():
                files |= contents(Pin(self.ranks[number].results, version.id).folder)
                files |= {version.name: f"-> {version.points_to}"} if version.is_link else {}
        return files

    def upload(self, seconds=2):
        """Lets that time pass, and then goes through one round."""
        self.wait(seconds)
        self._coordinate()
        for rank in self.ranks:
            rank.uploader.step()
        self._coordinate()

    def _coordinate(self):
        for rank in self.ranks:
            self.board.post(rank.pulse().to_board(rank.number))
        self.coordinator.step()

    def stored(self):
        return [each.name for each in sorted(self.shelf.checkpoints(), key=lambda each: each.order)]

    def end(self, ending, lost=()):
        for rank in (each for each in self.ranks if each.number not in lost):
            (rank.results / settling.LAST_OFFER).write_bytes(rank.finish(ending).to_json())
            settling.store_last_versions(self.shelf, rank.results, self.attempt, rank.number)

    def restart(self):
        """Without `end` before it, every node was lost."""
        self.shelf.fence_off(self.attempt + 1)
        ids = [each.id for each in settling.settle(self.shelf, self.attempt, self.size, self.keep, self.told.append)]
        return Gang(self.folder, self.size, self.keep, attempt=self.attempt + 1, resumes=ids, shelf=self.shelf)

    def publish(self):
        settling.publish(self.shelf, self.attempt, self.size, self.keep, self.told.append)
        return contents(self.folder / "storage/checkpoints")
