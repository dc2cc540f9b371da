"""`make bench-recovery`: whole runs on `local`, for the cost of uploads, and memory."""

import os
import re
import shutil
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from mayfly.util import processes
from tests.support import wait_for
from tests.support.project import WAIT_FOR_GATE, Project

# Saves in turn where Mayfly uploads and where it does not, and counts the steps of the seconds that follow.
STEPS = """
import os, statistics, time, torch
os.sched_setaffinity(0, [int(os.environ["CORE"])])
torch.set_num_threads(1)
model, batch, state = torch.nn.Linear(1024, 1024), torch.randn(64, 1024), torch.randn(125_000_000)
rates = {os.environ["MAYFLY_CHECKPOINT_DIR"]: [], ".": []}
for turn in range(8):
    for folder, seen in rates.items():
        torch.save(state, f"{folder}/step-{turn}.pt")
        os.sync()
        time.sleep(1)
        start, steps = time.perf_counter(), 0
        while time.perf_counter() < start + 3:
            model(batch).square().mean().backward()
            steps += 1
        seen.append(steps / (time.perf_counter() - start))
        time.sleep(1)
        os.remove(f"{folder}/step-{turn}.pt")
print("steps a second:", *map(statistics.median, rates.values()))
"""
WRITES = """
import os, sys
count, size = map(int, sys.argv[1:])
block, folder = os.urandom(min(size, 10**7)), os.environ["MAYFLY_CHECKPOINT_DIR"]
for number in range(count):
    os.makedirs(f"{folder}/tmp/{number // 1000}", exist_ok=True)
    with open(f"{folder}/tmp/{number // 1000}/{number}.bin", "wb") as file:
        file.writelines(block for _ in range(size // len(block)))
os.rename(f"{folder}/tmp", f"{folder}/step-1")
"""
SIZES = {
    "nothing": (1, 1),
    "1 GB": (1, 10**9),
    "10 GB": (1, 10**10),
    "10,000 files": (10**4, 4096),
    "100,000 files": (10**5, 4096),
}


def family(pid_file: Path) -> list[psutil.Process]:
    with suppress(psutil.Error):
        return [parent, *parent.children(recursive=True)] if (parent := processes.recorded(pid_file)) else []
    return []


def cpu_seconds(running: list[psutil.Process]) -> float:
    """Returns the processes' CPU time, with that of the children that they have waited for."""
    total = 0.0
    for each in running:
        with suppress(psutil.Error):
            total += sum(each.cpu_times()[:4])
    return total


def cluster_of(project: Project) -> list[psutil.Process]:
    return [each for pid_file in project.home.glob("clusters/*/cluster.pid") for each in family(pid_file)]


def slowdown(project: Project) -> None:
    cores = os.sched_getaffinity(0)
    project.write_job("steps", workdir="../../code", run=f"{WAIT_FOR_GATE}; CORE={min(cores)} python steps.py")
    command = project.start("run", "steps")
    wait_for(project.gates, "the script")
    # A real node runs neither Airflow nor a control plane, and here an upload would push them onto the script's core.
    airflow = family(project.home / "airflow/supervisor.pid")
    others = [*cluster_of(project), *airflow, psutil.Process(command.process.pid)]
    confine(others, cores - {min(cores)})
    project.open_gate(0)
    output = command.finish(0)
    confine(airflow, cores)
    during, without = map(float, re.findall(r"steps a second: (\S+) (\S+)", output)[0])
    uploads = output.count("Stored the checkpoint")
    print(
        f"steps a second: {without:.0f}, and {during:.0f} during {uploads} uploads of 500 MB  {during / without:.3f}x"
    )


def confine(some: list[psutil.Process], cores: set[int]) -> None:
    for process in some:
        with suppress(psutil.Error, ProcessLookupError):
            for thread in process.threads():
                os.sched_setaffinity(thread.id, cores)


def is_the_sidecar(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return not {"mayfly.agent.sidecar", "mayfly.gang.pod.sidecar"}.isdisjoint(process.cmdline())  # or a release's
    return False


@contextmanager
def peaks(project: Project) -> Iterator[dict[str, int]]:
    """The resident memory of the sidecar with its rclone, and the proportional of Airflow, whose forks share pages."""
    highest, ended = {"sidecar": 0, "Airflow": 0}, threading.Event()

    def sample() -> None:
        while not ended.wait(0.3):
            with suppress(psutil.Error):
                sidecars = list(filter(is_the_sidecar, cluster := cluster_of(project)))
                sidecars += [child for each in sidecars for child in each.children(recursive=True)]
                highest["sidecar"] = max(highest["sidecar"], sum(each.memory_info().rss for each in sidecars))
                airflow = [each for each in family(project.home / "airflow/supervisor.pid") if each not in cluster]
                used = sum(each.memory_full_info().pss for each in airflow if "pulumi" not in each.name())
                highest["Airflow"] = max(highest["Airflow"], used)

    thread = threading.Thread(target=sample)
    thread.start()
    try:
        yield highest
    finally:
        ended.set()
        thread.join()


def memory(project: Project) -> None:
    floor = 0
    for label, (count, size) in SIZES.items():
        # The same files go once as a checkpoint, while the script runs, and once as artifacts.
        script = f"python writes.py {count} {size}\n{WAIT_FOR_GATE}\ncp -al $MAYFLY_CHECKPOINT_DIR/. $MAYFLY_OUTPUT_DIR"
        project.write_job("big", workdir="../../code", run=script)
        with peaks(project) as highest:
            command = project.start("run", "big")
            wait_for(lambda: "Stored the checkpoint" in command.output, "the upload", 900)  # noqa: B023
            project.open_gate(0)
            command.finish(0, 1800)
        floor = floor or highest["Airflow"]
        sidecar, airflow = (each / 1e6 for each in highest.values())
        growth = highest["Airflow"] / floor
        print(f"saving {label:<14} sidecar {sidecar:4.0f} MB  Airflow {airflow:5.0f} MB {growth:.2f}x", flush=True)
        shutil.rmtree(project.home / "storage/big")


def main() -> None:
    """Takes the names of the parts to run, or runs all."""
    with tempfile.TemporaryDirectory() as scratch:
        project = Project(Path(scratch))
        try:
            code = shutil.copytree(project.folder / "include/training/digits", project.folder / "code")
            for name, text in {"steps.py": STEPS, "writes.py": WRITES}.items():
                (code / name).write_text(text)
            project.serve()
            for part in (slowdown, memory):
                if part.__name__ in (sys.argv[1:] or [part.__name__]):
                    part(project)
        finally:
            project.end_what_we_started()


if __name__ == "__main__":
    main()
