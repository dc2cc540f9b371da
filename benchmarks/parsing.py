"""Turning job files into DAGs, beyond importing Airflow, beside building as many plain DAGs."""

import gc
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Sized
from functools import partial
from pathlib import Path

from mayfly import settings

EXAMPLES = ("demo", "nightly-gke", "nightly-aks", "nightly-azureml")
COUNTS = (100, 1000)
ROUNDS = 5


def seconds_of(build: Callable[[], Sized], count: int) -> float:
    gc.collect()  # a real parse is a new process, without the DAGs of the last
    start = time.perf_counter()
    if len(build()) != count:
        raise SystemExit("Some DAGs are missing.")
    return time.perf_counter() - start


def write_jobs(folder: Path, count: int) -> None:
    include = settings.bundled() / "include"
    texts = [(include / f"jobs/{name}.yaml").read_text().replace("../", f"{include}/") for name in EXAMPLES]
    folder.mkdir()
    for number in range(count):
        (folder / f"job-{number}.yaml").write_text(texts[number % len(texts)])


def main(root: Path) -> None:
    os.environ |= {"AIRFLOW_HOME": str(root / "airflow"), "MAYFLY_HOME": str(root / "home")}
    from benchmarks.arena import plain_settings
    from benchmarks.plain_dag import plain_dag
    from mayfly.airflow.dags import job_dags, raise_for_bad_job_files

    def plain_dags(count: int, settings: dict[str, object]) -> list[object]:
        return [plain_dag(f"plain-{number}", settings) for number in range(count)]

    folders = {count: root / f"jobs-{count}" for count in COUNTS}
    for count, folder in folders.items():
        write_jobs(folder, count)
        raise_for_bad_job_files(folder)
    gc.collect()
    gc.freeze()  # as Airflow's DAG processor does before it forks a parse

    rounds: dict[int, list[tuple[float, float, float]]] = {count: [] for count in COUNTS}
    for count in COUNTS * ROUNDS:  # in turn, since the machine's speed drifts
        plain = seconds_of(partial(plain_dags, count, plain_settings(root)), count)
        ours = seconds_of(partial(job_dags, folders[count]), count)
        os.environ["_AIRFLOW_PARSING_CONTEXT_DAG_ID"] = "job-1"
        rounds[count].append((plain, ours, seconds_of(partial(job_dags, folders[count]), 1)))
        del os.environ["_AIRFLOW_PARSING_CONTEXT_DAG_ID"]

    hundred = 0.0
    for count in COUNTS:
        plain, ours, one = map(statistics.median, zip(*rounds[count], strict=True))
        hundred = hundred or ours
        print(f"{count:>5} DAGs: plain {plain:5.2f} s   Mayfly {ours:5.2f} s   {ours / plain:.2f}x")
        print(f"      against 100 files: {ours / hundred:.1f}x")
        print(f"      in a task, which needs one of them: {one:.3f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
