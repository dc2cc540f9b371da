"""docker-compose.yaml as processes on PostgreSQL: ten runs at once, and the page over a long history."""

import os
import statistics
import tempfile
import time
from pathlib import Path

import httpx

from mayfly.state.leases import LeaseStore
from tests.support import wait_for
from tests.support.deployment import Deployment
from tests.support.history import add_nights
from tests.support.project import WAIT_FOR_GATE

AT_ONCE, WORKERS = 10, 4
JOBS, NIGHTS = 10, 1000
GOAL_SECONDS = 0.5

_PAST_DAG_RUNS = f"""
from airflow.utils.session import create_session
from sqlalchemy import text
with create_session() as session:
    session.execute(text('''
        INSERT INTO dag_run (dag_id, run_id, run_type, state, run_after, clear_number,
            log_template_id, created_at, updated_at)
        SELECT 'job-' || job, 'past-' || night, 'scheduled', 'success', now() - night * interval '1 day', 0,
            1, now(), now()
        FROM generate_series(0, {JOBS - 1}) job, generate_series(1, {NIGHTS}) night
    '''))
"""


def train_together(service: Deployment, count: int) -> float:
    """No script ends before all have begun, and have left their worker."""
    began, runs = time.perf_counter(), [f"{number}-of-{count}" for number in range(count)]
    for run in runs:
        service.api.trigger("crowd", run, {})
    wait_for(lambda: len(service.gates()) == count, "every run to train", 900, pause=1)
    for run in runs:
        wait_for(lambda run=run: service.task("crowd", run, "train")["state"] == "deferred", "the deferral")
    if len(service.namespaces()) != count:
        raise SystemExit(f"{count} runs have these namespaces: {service.namespaces()}")
    for gate in service.gates():
        gate.touch()
    wait_for(lambda: not LeaseStore().open(), "every run to end", 900, pause=1)
    if (states := {service.wait_for_run("crowd", run) for run in runs}) != {"success"} or service.namespaces():
        raise SystemExit(f"The runs ended as {states}, and left {service.namespaces()}.")
    return time.perf_counter() - began


def seconds_of(web: httpx.Client, path: str) -> float:
    return web.get(path).raise_for_status().elapsed.total_seconds()


def time_the_page(service: Deployment) -> float:
    """Returns the slowest answer."""
    for number in range(JOBS):
        add_nights(f"job-{number}", NIGHTS)
    service.exec("api-server", "python", "-c", _PAST_DAG_RUNS).check_returncode()
    with httpx.Client(base_url=service.url, trust_env=False, timeout=60) as web:
        token = web.post("/auth/token", json={"username": "admin", "password": service.secret("admin")}).json()
        web.headers["Authorization"] = f"Bearer {token['access_token']}"
        first = seconds_of(web, "/mayfly/")
        print(f"{'the first request':<44}{first * 1000:6.0f} ms")
        began, while_reading = time.perf_counter(), []
        while "Still reading" in (answer := web.get("/mayfly/")).text:
            while_reading.append(answer.elapsed.total_seconds())
            time.sleep(2)  # as the page does
        print(
            f"reading the history, once: {time.perf_counter() - began:.1f} s, "
            f"with answers in {max(while_reading, default=0) * 1000:.0f} ms at most"
        )
        if answer.text.count('class="spark"') != JOBS:
            raise SystemExit("The page does not show the history.")
        one, other = sorted(run for run in LeaseStore().closed_runs() if run.startswith("job-0-"))[:2]
        paths = {
            "baseline: Airflow's list of 50 runs": "/api/v2/dags/~/dagRuns?limit=50&order_by=-run_after",
            "all jobs": "/mayfly/",
            "a job": "/mayfly/jobs/job-0",
            "a run": f"/mayfly/runs/{one}",
            "a comparison": f"/mayfly/compare?run={one}&run={other}",
        }
        seconds_of(web, next(iter(paths.values())))
        times = {label: [seconds_of(web, path) for _ in range(30)] for label, path in paths.items()}
    baseline, *ours = times.values()
    for label, each in times.items():
        median = statistics.median(each)
        print(
            f"{label:<44}{median * 1000:6.0f} ms, at most {max(each) * 1000:4.0f} ms"
            f"  {median / statistics.median(baseline):.2f}x"
        )
    return max(first, *map(max, ours))


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        service = Deployment(Path(scratch), MAYFLY_WORKERS=str(WORKERS))
        os.environ |= {"MAYFLY_HOME": str(service.home), "MAYFLY_STATE": str(service.home)}
        try:
            service.up()
            service.serve_job("crowd", run=WAIT_FOR_GATE, max_active_runs=AT_ONCE)
            one, all_together = train_together(service, 1), train_together(service, AT_ONCE)
            print(
                f"baseline: one run {one:.0f} s; "
                f"{AT_ONCE} at once on {WORKERS} workers {all_together:.0f} s, {all_together / one:.1f}x"
            )
            slowest = time_the_page(service)
        finally:
            service.end_what_we_started()
    if slowest >= GOAL_SECONDS:
        raise SystemExit(f"The goal for the page is under {GOAL_SECONDS * 1000:.0f} ms.")


if __name__ == "__main__":
    main()
