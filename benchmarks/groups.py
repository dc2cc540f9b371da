"""Parsing a DAG with ten task groups in a new process, beside one with as many KubernetesPodOperators."""

import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.parsing import write_jobs

GROUPS, TASKS_IN_A_GROUP, ROUNDS = 10, 8, 7
_TIMED = """
import gc, time
import airflow.dag_processing.processor  # of which each parse is a fork
import airflow.providers.cncf.kubernetes.operators.pod, airflow.providers.standard.operators.empty
from airflow.sdk import DAG
gc.freeze()  # as that processor does
start = time.perf_counter()
{imports}
with DAG("weekly") as dag:
    for number in range({count}):
        {statement}
dag.validate()
print(time.perf_counter() - start)
"""
PLAIN = _TIMED.format(
    imports="from airflow.providers.cncf.kubernetes.operators.pod import KubernetesPodOperator",
    count=GROUPS * TASKS_IN_A_GROUP,
    statement='KubernetesPodOperator(task_id=f"task-{number}")',
)
OURS = _TIMED.format(
    imports="from mayfly.airflow.task_group import MayflyTaskGroup",
    count=GROUPS,
    statement='MayflyTaskGroup(f"group-{number}", job=f"job-{number}")',
)


def seconds_of(text: str, root: Path) -> float:
    (path := root / "dags" / "weekly.py").write_text(text)
    env = os.environ | {"AIRFLOW_HOME": str(root / "airflow"), "MAYFLY_HOME": str(root / "home")}
    return float(subprocess.check_output([sys.executable, path], env=env, text=True).split()[-1])


def main(root: Path) -> None:
    for name in ("dags", "include"):
        (root / name).mkdir()
    write_jobs(root / "include" / "jobs", GROUPS)
    rounds = [(seconds_of(PLAIN, root), seconds_of(OURS, root)) for _ in range(ROUNDS)]
    plain, ours = map(statistics.median, zip(*rounds, strict=True))
    print(f"{GROUPS} groups, beyond importing Airflow: plain {plain:.2f} s   Mayfly {ours:.2f} s   {ours / plain:.1f}x")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
