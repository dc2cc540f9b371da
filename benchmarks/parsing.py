"""Turning job files into DAGs, beyond importing Airflow, beside building as many plain DAGs."""

import os
import statistics
import tempfile
import time
from collections.abc import Callable, Sized
from functools import partial
from pathlib import Path

from mayfly import settings

EXAMPLES = ("demo", "nightly-gke", "nightly-aks", "nightly-azureml")


def seconds_of(build: Callable[[], Sized], count: int) -> float:
    times = []
    for _ in range(3):
        start = time.perf_counter()
        if len(build()) != count:
            raise SystemExit("Some DAGs are missing.")
        times.append(time.perf_counter() - start)
    return statistics.median(times)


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

    hundred = 0.0
    for count in (100, 1000):
        write_jobs(folder := root / f"jobs-{count}", count)
        raise_for_bad_job_files(folder)
        ours = seconds_of(partial(job_dags, folder), count)
        plain = seconds_of(partial(plain_dags, count, plain_settings(root)), count)
        hundred = hundred or ours
        print(f"{count:>5} DAGs: plain {plain:5.2f} s   Mayfly {ours:5.2f} s   {ours / plain:.2f}x")
        print(f"      against 100 files: {ours / hundred:.1f}x")
        os.environ["_AIRFLOW_PARSING_CONTEXT_DAG_ID"] = "job-1"
        print(f"      in a task, which needs one of them: {seconds_of(partial(job_dags, folder), 1):.3f} s")
        del os.environ["_AIRFLOW_PARSING_CONTEXT_DAG_ID"]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
