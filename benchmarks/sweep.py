"""`mayfly reap` over a long history and many healthy runs, beside baselines from the same run."""

import os
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from benchmarks.arena import count_pulumis
from mayfly import settings
from mayfly.job import Job
from mayfly.lease import WORK_PHASES, Lease, Phase
from mayfly.lifecycle.phases import PHASES
from mayfly.lifecycle.run.start import new_lease
from mayfly.names import RunKey
from mayfly.planning import limits
from mayfly.records import now
from mayfly.stacks import StackSpec
from mayfly.state import heartbeats
from mayfly.state.leases import LeaseStore
from mayfly.state.scan_scopes import ScanScope
from mayfly.state.stacks import PROJECT, new_engine
from mayfly.targets.local.cluster.spec import LocalCluster

MAYFLY = Path(sys.executable).with_name("mayfly")
CLOSED, LIVE = 1000, 50
GOAL_SECONDS, GOAL_MEGABYTES = 5, 300

# A process starts with its parent's peak RSS, so a small one has to stand in between.
_MEASURE = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], check=True)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


@dataclass(frozen=True)
class Figures:
    seconds: float
    megabytes: float
    pulumis: int


def add_run(name: str, *, closed: bool = False) -> Lease:
    job = Job(name="bench", run="torchrun train.py", num_nodes=2)
    Path(job.storage).mkdir(parents=True, exist_ok=True)
    lease = new_lease(job, name, RunKey(job.name, name))
    [cluster] = lease.clusters
    cluster.state, cluster.since, cluster.limits = "ready", now(), limits.limits_of(lease, cluster)
    lease.phases = {phase: Phase(started=now(), ended=now()) for phase in (PHASES if closed else WORK_PHASES)}
    if closed:
        cluster.state, cluster.until = "gone", now()
        lease.ending, lease.ended, lease.outcome, lease.closed = True, now(), "success", True
    else:
        lease.phases["train"].ended = None
        heartbeats.beat(name)
        ScanScope(target="local", provider_data=cluster.provider_data, last_used=now()).save()
        add_to_the_inventory(lease)
    LeaseStore().add(lease)
    return lease


def add_to_the_inventory(lease: Lease) -> None:
    """A local cluster's folder with its labels, and none of its processes."""
    name = lease.clusters[0].name
    folder = settings.home() / "clusters" / name
    folder.mkdir(parents=True)
    LocalCluster(str(folder), lease.job.num_nodes, 0, [], [], {}, lease.labels(lease.deadline)).save()


def abandon_a_run() -> None:
    lease = add_run("abandoned")
    with LeaseStore().edit(lease.run) as stored:
        stored.outcome = "failed"
        del stored.phases["train"]
    new_engine().up(StackSpec(lease.clusters[0].name, PROJECT, lambda: None))


def reap(starts: Path, *, spared: int, ended: int = 0, repeats: int = 7) -> Figures:
    """The median time, the highest peak, and the Pulumis of all repeats together."""
    starts.write_text("")
    times, peaks = [], []
    for _ in range(repeats):
        command = [sys.executable, "-S", "-c", _MEASURE, str(MAYFLY), "reap"]
        said = subprocess.run(command, stdout=subprocess.PIPE, text=True).stdout
        if f"Ended: {ended}. Spared: {spared}. Problems: 0." not in said:
            raise SystemExit(f"The sweep did not decide as expected:\n{said}")
        seconds, peak = said.split()[-2:]
        times.append(float(seconds))
        peaks.append(int(peak) * (1 if sys.platform == "darwin" else 1024) / 1e6)
    return Figures(statistics.median(times), max(peaks), starts.read_text().count("\n"))


def show(label: str, figures: Figures, baselines: dict[str, Figures]) -> None:
    ratios = "".join(
        f"  {figures.seconds / other.seconds:.2f}x and {figures.megabytes / other.megabytes:.2f}x of {name}"
        for name, other in baselines.items()
    )
    print(f"{label:<32} {figures.seconds:5.2f} s  {figures.megabytes:4.0f} MB  {figures.pulumis} Pulumis{ratios}")


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        os.environ |= {"MAYFLY_HOME": f"{scratch}/home", "MAYFLY_STATE": f"{scratch}/home", "MAYFLY_SILENCE": "1h"}
        starts = count_pulumis(Path(scratch))
        os.environ["PATH"] = f"{scratch}{os.pathsep}{os.environ['PATH']}"
        show("an empty state", empty := reap(starts, spared=0), {})
        for number in range(LIVE):
            add_run(f"live-{number}")
        show(f"{LIVE} live", live := reap(starts, spared=LIVE), {"empty": empty})
        for number in range(CLOSED):
            add_run(f"closed-{number}", closed=True)
        full = reap(starts, spared=LIVE)
        show(f"{LIVE} live and {CLOSED:,} closed", full, {"empty": empty, f"{LIVE} live": live})
        abandon_a_run()
        show("and 1 abandoned, with a stack", control := reap(starts, spared=LIVE, ended=1, repeats=1), {})
    if not control.pulumis:
        raise SystemExit("The wrapper missed the Pulumi of a destroy, so its other counts prove nothing.")
    if full.pulumis or full.seconds >= GOAL_SECONDS or full.megabytes >= GOAL_MEGABYTES:
        raise SystemExit(f"The goal is under {GOAL_SECONDS} s and {GOAL_MEGABYTES} MB, with no Pulumi.")


if __name__ == "__main__":
    main()
