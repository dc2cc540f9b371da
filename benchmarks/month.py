"""The budget's check and a comparison, with no past runs and with 10,000, in a folder and in a bucket."""

import json
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks.s3 import remote_for, s3_server
from mayfly.costs.budget import add_within_the_budgets
from mayfly.costs.ledger import Ledger
from mayfly.lifecycle.comparison import compare
from mayfly.state.leases import LeaseStore
from mayfly.toolchain import RCLONE
from mayfly.transfer.rclone import Rclone
from tests.support import make_lease
from tests.support.history import add_nights

JOBS, NIGHTS, TURNS = 10, 1000, 7
GOAL_SECONDS = 0.5


def median_of(work: Callable[[int], object]) -> float:
    times = []
    for turn in range(TURNS):
        began = time.perf_counter()
        work(turn)
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def measure(runs: list[str], label: str) -> tuple[float, float]:
    """Returns the seconds for storing a lease under a budget, and for reading and comparing two runs."""
    leases = [make_lease(f"{label}-{turn}") for turn in range(TURNS)]
    check = median_of(lambda turn: add_within_the_budgets(leases[turn]))
    return check, median_of(lambda _: compare([LeaseStore().get(run) for run in runs]))


def fill(folder: Path, jobs: int, nights: int) -> list[str]:
    """Makes a state with a budget, and returns two of its runs."""
    os.environ["MAYFLY_STATE"] = str(folder)
    folder.mkdir()
    for number in range(jobs):
        add_nights(f"job-{number}", nights)
    with Ledger.edit() as ledger:
        ledger.put(1e9, "", LeaseStore().all())
        ledger.save()
    return sorted(LeaseStore().closed_runs())[:2]


def main() -> None:
    results: dict[str, list[tuple[float, float]]] = {"a folder": [], "a bucket": []}
    with tempfile.TemporaryDirectory() as scratch, s3_server() as bucket:
        os.environ |= {"MAYFLY_HOME": scratch, "AIRFLOW_CONN_MAYFLY_STATE": json.dumps(bucket.connection)}
        rclone = Rclone(RCLONE.path(), remote_for(bucket.connection))
        for name, size in {"few": (1, 2), "many": (JOBS, NIGHTS)}.items():
            runs = fill(folder := Path(scratch, name), *size)
            files = [str(each.relative_to(folder)) for each in folder.rglob("*.json")]
            rclone.copy_files(folder, files, f"{bucket.url}/{name}")
            results["a folder"].append(measure(runs, name))
            os.environ["MAYFLY_STATE"] = f"{bucket.url}/{name}"
            results["a bucket"].append(measure(runs, name))
    for place, (few, many) in results.items():
        for what, baseline, seconds in zip(("the budget's check", "a comparison"), few, many, strict=True):
            print(
                f"{what} in {place}: {seconds * 1000:.0f} ms with {JOBS * NIGHTS:,} past runs, "
                f"{baseline * 1000:.0f} ms with 2, {seconds / baseline:.1f}x"
            )
    if max(max(many) for _, many in results.values()) >= GOAL_SECONDS:
        raise SystemExit(f"The goal for each is under {GOAL_SECONDS * 1000:.0f} ms.")


if __name__ == "__main__":
    main()
