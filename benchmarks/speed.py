"""The demo and the quick commands, each beside a baseline from the same run."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from mayfly.toolchain import TRAINING_PYTHON

CHECKOUT = Path(__file__).resolve().parents[1]
MAYFLY = Path(sys.executable).with_name("mayfly")


def seconds_of(command: Sequence[str | Path], repeats: int = 7) -> float:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        subprocess.run(command, cwd=CHECKOUT, stdout=subprocess.DEVNULL, check=True)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def seconds_and_peak_of(command: Sequence[str | Path]) -> tuple[float, float]:
    """Memory is in GB: the PSS of all processes born since the start, as Airflow and the cluster detach themselves."""
    older, peak, start = set(psutil.pids()), 0, time.perf_counter()
    with subprocess.Popen(command, cwd=CHECKOUT, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            total = 0
            for pid in set(psutil.pids()) - older:
                with suppress(psutil.Error):
                    total += psutil.Process(pid).memory_full_info().pss
            peak = max(peak, total)
            with suppress(subprocess.TimeoutExpired):
                process.wait(2)
    if process.returncode:
        raise SystemExit(f"{command} failed")
    return time.perf_counter() - start, peak / 1e9


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        os.environ |= {"MAYFLY_HOME": f"{scratch}/home", "MAYFLY_OUTPUT_DIR": scratch}
        torchrun = TRAINING_PYTHON.path().with_name("torchrun")
        on_loopback = ["--master-addr=127.0.0.1", "--nproc-per-node=2"]
        bare, bare_peak = seconds_and_peak_of([torchrun, *on_loopback, "include/training/digits/train.py"])
        print(f"bare torchrun, two processes  {bare:6.1f} s  {bare_peak:.2f} GB")
        for label in ("make demo, new home", "make demo, again"):
            seconds, peak = seconds_and_peak_of(["make", "--silent", "demo"])
            print(f"{label:<29} {seconds:6.1f} s  {peak:.2f} GB  {seconds / bare:.1f}x and {peak / bare_peak:.1f}x")
        floor = seconds_of([sys.executable, "-c", "import pydantic.main, rich.console, typer"])
        print(f"importing the CLI's libraries {floor:6.2f} s")
        for arguments in (["--help"], ["ls"], ["plan", "demo"], ["plan", "nightly-gke"]):
            seconds = seconds_of([MAYFLY, *arguments])
            print(f"mayfly {' '.join(arguments):<22} {seconds:6.2f} s  {seconds / floor:.1f}x")


if __name__ == "__main__":
    main()
