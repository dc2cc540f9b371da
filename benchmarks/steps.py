"""The time between two steps beside a separate run, and what a trial costs Airflow in sweeps of 10 and of 100."""

import itertools
import os
import statistics
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.arena import api_of
from benchmarks.gangs import calls_so_far
from benchmarks.recovery import cluster_of, cpu_seconds, family
from mayfly.errors import MayflyError
from tests.support import wait_for
from tests.support.project import Project

# A file's time is finer than BusyBox's `date`.
SCRIPT = "touch $MAYFLY_OUTPUT_DIR/began; sleep $LENGTH; touch $MAYFLY_OUTPUT_DIR/ended"
ROUNDS = 5
# Longer than the shortest deferral, as any real script is. With whole seconds, every script would end at the same
# point between two polls.
LENGTHS = [f"{10 + number / ROUNDS}" for number in range(ROUNDS + 1)]
SIZES = [int(each) for each in os.environ.get("TRIALS", "10 100").split()]


def moment(folder: Path, name: str) -> float:
    return (folder / "artifacts" / name).stat().st_mtime


def between_steps(project: Project) -> float:
    declared = [{"name": f"step{number}", "envs": {"LENGTH": each}} for number, each in enumerate(LENGTHS)]
    project.write_job("steps", run=SCRIPT, steps=declared)
    project.start("run", "steps").finish(0, 900)
    steps = [project.run_folder("steps") / f"steps/step{number}" for number in range(ROUNDS + 1)]
    return statistics.median(
        moment(after, "began") - moment(before, "ended") for before, after in itertools.pairwise(steps)
    )


def a_separate_run(project: Project) -> float:
    """From one script's end to the next one's start, with each in a run of its own that is queued behind the last."""
    project.write_job("alone", run=SCRIPT, envs={"LENGTH": LENGTHS[0]})
    project.wait_for_dag("alone")
    for number, length in enumerate(LENGTHS):
        project.api.trigger("alone", f"run-{number}", {"envs.LENGTH": length})
    for number in range(ROUNDS + 1):
        assert project.wait_for_run("alone", f"run-{number}") == "success"
    runs = [Path(each["location"]) for each in reversed(project.json("history", "alone"))]
    return statistics.median(
        moment(after, "began") - moment(before, "ended") for before, after in itertools.pairwise(runs)
    )


def airflow_of(project: Project) -> list[psutil.Process]:
    of_the_cluster = cluster_of(project)
    return [each for each in family(project.home / "airflow/supervisor.pid") if each not in of_the_cluster]


def of_a_sweep(project: Project, count: int) -> dict[str, float]:
    """Measures from the first trial's task to the last one's end."""
    job = f"sweep-{count}"
    project.write_job(job, run="true", matrix={"N": list(range(count))}, max_parallel=4)
    project.wait_for_dag(job)
    project.api.trigger(job, "one", {})
    wait_for(lambda: (project.task(job, "one", "provision") or {}).get("state") == "success", "the cluster", 300)
    api = api_of(next(project.home.glob("clusters/*")))
    began, cpu = time.perf_counter(), cpu_seconds(airflow_of(project))
    first = calls = calls_so_far(api)
    memory = 0.0
    while project.task(job, "one", "train__results")["state"] != "success":
        with suppress(psutil.Error, MayflyError):
            memory = max(memory, sum(each.memory_full_info().pss for each in airflow_of(project)) / 1e6)
            calls = calls_so_far(api)
        time.sleep(2)
    figures = {
        "seconds a trial": (time.perf_counter() - began) / count,
        "Airflow's CPU seconds a trial": (cpu_seconds(airflow_of(project)) - cpu) / count,
        "Kubernetes API calls a trial": (calls - first) / count,
        "Airflow's peak MB a trial": memory / count,
        "Airflow's peak MB": memory,
    }
    assert project.wait_for_run(job, "one") == "success"
    return figures


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        project = Project(Path(scratch))
        try:
            project.serve()
            alone, stepped = a_separate_run(project), between_steps(project)
            print(
                f"From script to script: separate runs {alone:.1f} s   steps {stepped:.1f} s   {stepped / alone:.2f}x"
            )
            few, many = (of_a_sweep(project, count) for count in SIZES)
        finally:
            project.end_what_we_started()
    for label, value in few.items():
        print(f"{label:<30} {SIZES[0]}: {value:7.2f}   {SIZES[1]}: {many[label]:7.2f}   {many[label] / value:.2f}x")


if __name__ == "__main__":
    main()
