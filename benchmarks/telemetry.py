"""What telemetry costs: a rank's CPU time, a start's delay, and the size and the drawing of a day of 64 GPUs."""

import os
import socket
import statistics
import tempfile
import time
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import psutil

from benchmarks.recovery import cpu_seconds, family
from mayfly import settings
from mayfly.lifecycle.step.telemetry import digests_of
from mayfly.lifecycle.usage import usage_of
from mayfly.records import now
from mayfly.storage.run_storage import RunStorage
from mayfly.ui.rendering import render
from mayfly.ui.steps import MOST_CURVES
from mayfly.ui.telemetry import Charts
from mayfly.usage import PARTS
from tests.standins import gpu
from tests.support.bare_run import BareRun
from tests.support.gpu_runs import on_gpus
from tests.support.history import past_run

SECONDS_MEASURED, SAMPLES_A_DAY = 120, 8640
SECONDS_OF_A_REAL_QUERY = 0.024  # of CPU time, on an H200


def of_a_rank(folder: Path, *, has_gpus: bool, state: str = "busy", seconds: int = 0) -> tuple[float, float, float]:
    """Returns the seconds from the sidecar's start to the script's, its share of a core, and the bytes a sample."""
    placement = on_gpus() | {"gpus": has_gpus}
    keys = {"accelerators": "H200:8", "placements": [placement], "envs": {"GPU_STATE": state}}
    with BareRun(folder, run=f"echo up; sleep {seconds + 20 if seconds else 3}", **keys) as run:
        run.launch()
        run.wait_to_print("up")
        share = 0.0
        if seconds:
            time.sleep(15)  # the first samples come sooner
            before = cpu_seconds(sidecar_and_entrypoint())
            time.sleep(seconds)
            share = (cpu_seconds(sidecar_and_entrypoint()) - before) / seconds
        assert run.finish() is None
    [digest] = digests_of(run.lease)
    size = len(run.stored("logs/attempt-1/rank-0-samples.csv")) / max(1, sum(digest.counts))
    return (digest.run_began or 0) - digest.up, share, size


def sidecar_and_entrypoint() -> list[psutil.Process]:
    [pid_file] = settings.home().glob("clusters/*/cluster.pid")
    found = []
    for process in family(pid_file):
        with suppress(psutil.NoSuchProcess):  # a brief one, such as the entrypoint's `sleep`
            if "".join(process.cmdline()).endswith(("agent.sidecar", "entrypoint.sh")):
                found.append(process)
    return found


def of_a_day(folder: Path) -> tuple[float, int]:
    """Returns the seconds to read and draw 8 ranks of 8 GPUs, and their digests' bytes."""
    lease = past_run("day", started := now() - timedelta(days=2), 27, num_nodes=8, storage=str(folder))
    lease.owner.host = socket.gethostname()
    storage, size, times = RunStorage(lease), 0, []
    for rank in range(8):
        digest = gpu.digest_of(["busy busy starved"] * 8, SAMPLES_A_DAY, rank=rank, up=started.timestamp() + 8000)
        storage.rclone.write(storage.layout.telemetry(1, rank), text := digest.to_json())
        size += len(text)
    for _ in range(7):
        began, digests = time.perf_counter(), digests_of(lease)
        values = {"usage": usage_of(lease, digests), "absence": None, "drawn": Charts(lease, digests, None)}
        render("usage", 200, lease=lease, labels=PARTS, most_ranks=MOST_CURVES, **values)
        times.append(time.perf_counter() - began)
    return statistics.median(times), size


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        os.environ |= {
            "MAYFLY_HOME": f"{scratch}/home",
            "PATH": f"{gpu.install(folder / 'bin', 8)}:{os.environ['PATH']}",
        }
        plain, sampled = (of_a_rank(folder, has_gpus=each, seconds=SECONDS_MEASURED) for each in (False, True))
        hanging = of_a_rank(folder, has_gpus=True, state="hanging")
        seconds, size = of_a_day(folder)
    real = SECONDS_OF_A_REAL_QUERY / 10
    print(f"Share of a core: without GPUs {plain[1]:.2%}   with 8 {sampled[1]:.2%}   and a real query adds {real:.2%}")
    print(f"Until the script: without GPUs {plain[0]:.2f} s   checked {sampled[0]:.2f} s   hanging {hanging[0]:.2f} s")
    print(
        f"A day of 64 GPUs: {(8 * SAMPLES_A_DAY * sampled[2] + size) / 1e6:.1f} MB   drawn in {seconds * 1000:.0f} ms"
    )
    stored, delay = 8 * SAMPLES_A_DAY * sampled[2] + size, max(sampled[0], hanging[0]) - plain[0]
    if sampled[1] + real - plain[1] >= 0.01 or delay >= 2 or stored >= 50e6 or seconds >= 0.5:
        raise SystemExit("The goals are under 1% of a core, 2 s more for a start, 50 MB and 500 ms.")


if __name__ == "__main__":
    main()
