"""Samples a rank's GPUs and its node, in a thread of its own, and keeps the results in the diagnostics folder."""

import csv
import shutil
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from mayfly.agent.gpus import GpuReader
from mayfly.agent.probes import Probe
from mayfly.agent.protocol import CONTROL, RESULTS
from mayfly.agent.upload import DIAGNOSTICS, DIGEST
from mayfly.errors import RecordError
from mayfly.telemetry.digest import Digest
from mayfly.telemetry.samples import Sample

_USUAL_PAUSE = 10.0
_SECONDS_FOR_AN_ANSWER = 8
_SECONDS_FOR_A_CHECK = 1.5  # a slower `nvidia-smi` does not hold up the script
_SAMPLES_IN_A_WINDOW = 10  # at least
_COLUMNS = ("time", "cpu", "memory", "disk", "gpu", "utilization", "memory_traffic", "memory_mib", "watts")


class RecentUse:
    """The GPUs' mean use over the last `seconds`."""

    def __init__(self, seconds: float, pause: float) -> None:
        self._seconds, self._pause = seconds, pause
        self._uses: deque[tuple[float, float]] = deque()
        self._began: float | None = None

    def after(self, at: float, use: float | None) -> float | None:
        """Adds a sample and returns the mean. It is None unless that much time has passed, with most samples taken."""
        self._began = at if self._began is None else self._began
        if use is not None:
            self._uses.append((at, use))
        while self._uses and self._uses[0][0] < at - self._seconds:
            self._uses.popleft()
        if use is None or at < self._began + self._seconds or len(self._uses) < self._seconds / self._pause / 2:
            return None
        return round(sum(use for _, use in self._uses) / len(self._uses), 1)


class Sampler:
    """
    Takes a rank's samples.

    :param gpus: How many GPUs the node should have. With 0 it never runs `nvidia-smi`.
    :param window: The seconds over which `recent_use` is measured.
    """

    def __init__(self, attempt: int, rank: int, gpus: int, window: float) -> None:
        self.recent_use: float | None = None
        self._folder, self._probe = RESULTS / DIAGNOSTICS, Probe("gpus")
        self._longest_pause = min(_USUAL_PAUSE, max(1, window / _SAMPLES_IN_A_WINDOW))
        self._window, self._gpus = RecentUse(window, self._longest_pause), GpuReader(self._ask, gpus)
        self._digest = Digest(attempt, rank, up=time.time(), expected_gpus=gpus)
        with suppress(OSError, RecordError):  # the sidecar may have been restarted
            self._digest = Digest.parse((self._folder / DIGEST).read_bytes(), DIGEST)
        self._cpu_times, self._deadline, self._has_ended = _cpu_times(), 0.0, threading.Event()
        self._fault: str | None = None
        self._must_stop: Callable[[], bool] = self._has_ended.is_set
        self._thread = threading.Thread(target=self._sample_until_the_end, daemon=True)

    def check(self, must_stop: Callable[[], bool]) -> str | None:
        """Returns what is wrong with the GPUs now, or else was at the last sample. Call it while no thread samples."""
        while self._gpus.is_useful and not (CONTROL / "step").exists() and not must_stop():
            time.sleep(0.1)  # the image is still being pulled
        self._must_stop = must_stop
        self._allow(_SECONDS_FOR_AN_ANSWER if self._has_ended.is_set() else _SECONDS_FOR_A_CHECK)
        reading = self._gpus.read(self._allow)
        return reading.fault or (None if reading.gpus else self._fault)

    def start(self) -> None:
        self._must_stop = self._has_ended.is_set
        self._thread.start()

    def finish(self, at: float) -> None:
        """Stops sampling, and records when the script has ended."""
        self._has_ended.set()
        if self._thread.is_alive():
            self._thread.join(1)
        self._probe.forget()
        self._digest.ended = self._digest.ended or at
        self._note_the_phase()
        self._save()

    def _allow(self, seconds: float = _SECONDS_FOR_AN_ANSWER) -> None:
        self._deadline = time.monotonic() + seconds

    def _ask(self, fields: str) -> str | None:
        return self._probe.ask(fields, self._deadline - time.monotonic(), self._must_stop)

    def _sample_until_the_end(self) -> None:
        pause, due = 1.0, time.monotonic() + 1
        self._save()
        while not self._has_ended.wait(min(1, max(0, due - time.monotonic()))):
            if self._note_the_phase():  # a short script gets its samples too
                pause, due = 1.0, min(due, time.monotonic() + 1)
            if time.monotonic() < due:
                continue
            pause = min(2 * pause, self._longest_pause)
            due = time.monotonic() + pause
            try:
                self._sample()
            except Exception:  # it must never harm the run
                traceback.print_exc()

    def _note_the_phase(self) -> bool:
        """Returns whether `run` has just begun."""
        with suppress(OSError):
            if not self._digest.run_began:
                self._digest.run_began = (CONTROL / "began-run").stat().st_mtime
                return True
        return False

    def _sample(self) -> None:
        self._allow()
        reading = self._gpus.read(self._allow)
        if self._has_ended.is_set() or (CONTROL / "stop").exists():
            return
        self._fault = reading.fault or (None if reading.gpus else self._fault)
        sample = Sample(round(time.time(), 2), self._cpu(), _memory(), _disk(), reading.gpus)
        self._digest.add(sample)
        if self._digest.run_began:
            self.recent_use = self._window.after(time.monotonic(), sample.gpu_use)
        self._save()
        with suppress(OSError), (self._folder / "samples.csv").open("a", newline="") as file:
            node = [round(sample.at), sample.cpu, sample.memory, sample.disk]
            gpus = [[x.index, x.utilization, x.memory_traffic, x.memory_mib, x.watts] for x in sample.gpus]
            rows = [[*node, *each] for each in gpus or [[None] * 5]]
            csv.writer(file, lineterminator="\n").writerows(rows if file.tell() else [_COLUMNS, *rows])

    def _save(self) -> None:
        with suppress(OSError):
            (draft := self._folder / f".{DIGEST}").write_bytes(self._digest.to_json())
            draft.replace(self._folder / DIGEST)

    def _cpu(self) -> float | None:
        before, self._cpu_times = self._cpu_times, _cpu_times()
        busy, total = (now - then for now, then in zip(self._cpu_times, before, strict=True))
        return _percent(busy, total)


def _cpu_times() -> tuple[int, int]:
    """Returns the node's busy and total ticks so far."""
    with suppress(OSError, ValueError, IndexError), Path("/proc/stat").open() as file:
        ticks = list(map(int, file.readline().split()[1:9]))
        return sum(ticks) - ticks[3] - ticks[4], sum(ticks)
    return 0, 0


def _memory() -> float | None:
    with suppress(OSError, ValueError, LookupError):
        sizes = {line.split()[0]: int(line.split()[1]) for line in Path("/proc/meminfo").read_text().splitlines()}
        return _percent(sizes["MemTotal:"] - sizes["MemAvailable:"], sizes["MemTotal:"])
    return None


def _disk() -> float | None:
    with suppress(OSError):
        _, used, free = shutil.disk_usage(RESULTS)
        return _percent(used, used + free)
    return None


def _percent(part: float, whole: float) -> float | None:
    return round(100 * part / whole, 1) if whole > 0 else None
