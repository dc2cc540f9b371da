"""How long a ready cluster is not training, and how many Pulumi processes a run takes."""

import statistics
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from typing import NamedTuple

from benchmarks.arena import MAYFLY, PLAIN, SIDES, Arena, FarBucket, arena
from benchmarks.s3 import s3_server
from mayfly.targets.local.cluster import host
from tests.standins.emulators.network import network_to
from tests.support import wait_for

SECONDS_TO_THE_BUCKET = 0.05  # and back
SCRIPT = """
import os, random, time
from reporter import report
report("begins")
time.sleep(10 + 2 * random.random())  # so that its end keeps step with nobody's polling
with open(f"{os.environ['MAYFLY_OUTPUT_DIR']}/part-{os.environ['PET_NODE_RANK']}.bin", "wb") as file:
    file.write(os.urandom(10**6))
report("ends")
"""


class Figures(NamedTuple):
    before: float
    after: float
    pulumis: int
    tasks: str

    @property
    def idle(self) -> float:
        return self.before + self.after


def measure(bench: Arena, side: str) -> Figures:
    bench.pulumi_starts.write_text("")
    run_id = bench.start(side)
    cluster = bench.ready_cluster(side)
    ready = (cluster / "started").stat().st_mtime
    wait_for(lambda: not host.is_running(cluster), "the destroy", pause=0.1)
    gone = time.time()
    if (state := bench.project.wait_for_run(side, run_id)) != "success":
        raise SystemExit(f"{side} ended as {state}.")
    began, ended = (max(at for at, what in bench.reports[side] if what == word) for word in ("begins", "ends"))

    def second(moment: str) -> str:
        return f"{datetime.fromisoformat(moment).timestamp() - ready:.1f}"

    tasks = bench.project.api.get("dags", side, "dagRuns", run_id, "taskInstances", order_by="start_date")
    spans = [
        f"{each['task_id']} {second(each['start_date'])} to {second(each['end_date'])}"
        for each in tasks["task_instances"]
    ]
    spans += [f"the script {began - ready:.1f} to {ended - ready:.1f}", f"the cluster is gone {gone - ready:.1f}"]
    return Figures(began - ready, gone - ended, len(bench.pulumi_starts.read_text().splitlines()), ", ".join(spans))


@contextmanager
def far_bucket() -> Iterator[FarBucket]:
    with s3_server() as store, network_to(store, round_trip=SECONDS_TO_THE_BUCKET) as network:
        yield FarBucket(store.url, network.connection)


def compare(rounds: int, bucket: FarBucket | None) -> None:
    print(f"With storage and state in a {'bucket 50 ms away' if bucket else 'folder'}", flush=True)
    runs: dict[str, list[Figures]] = {side: [] for side in SIDES}
    with arena(bucket=bucket) as bench:
        bench.serve("python", SCRIPT)
        for side in SIDES * rounds:
            runs[side].append(figures := measure(bench, side))
            print(f"{side:<7}{figures.idle:5.1f} s idle. Seconds since it was ready: {figures.tasks}", flush=True)
    for label in ("idle", "before", "after", "pulumis"):
        plain, ours = (statistics.median(getattr(each, label) for each in runs[side]) for side in (PLAIN, MAYFLY))
        print(f"{label:<8} plain DAG {plain:5.1f}   Mayfly {ours:5.1f}   {ours / plain:.2f}x")


def main() -> None:
    """Takes the number of rounds, and then "folder" or "bucket" for only that."""
    rounds, places = int(sys.argv[1]) if sys.argv[1:] else 3, sys.argv[2:] or ["folder", "bucket"]
    if "folder" in places:
        compare(rounds, None)
    if "bucket" in places:
        with far_bucket() as bucket:
            compare(rounds, bucket)


if __name__ == "__main__":
    main()
