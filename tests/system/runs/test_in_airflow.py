import json
import signal
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import UTC, datetime, timedelta

import httpx
import pytest

from tests.support import processes_of, wait_for
from tests.support.project import WAIT_FOR_GATE

pytestmark = pytest.mark.e2e


def runs_of(project, dag_id):
    return project.api.get("dags", dag_id, "dagRuns")["dag_runs"]


def import_errors(project):
    return " ".join(each["stack_trace"] for each in project.api.get("importErrors")["import_errors"])


@pytest.mark.slow
def test_a_live_run_survives_a_second_run_and_its_file_being_broken_and_then_deleted(project):
    path = project.write_job("fragile", run=f"echo training; {WAIT_FOR_GATE}")
    command = project.start("run", "fragile")
    command.wait_to_print("| training")

    second = project.start("run", "fragile")
    second.wait_to_print("waits for its turn")
    second.press_ctrl_c()
    assert "cancelled before anything was created" in second.finish(1)

    path.write_text("run: true\nnum_node: 2\n")
    wait_for(lambda: "fragile.yaml:2: unknown key `num_node`" in import_errors(project), "the import error")
    assert not project.api.get("dags", "demo")["is_stale"]
    path.unlink()
    wait_for(lambda: "fragile" not in import_errors(project), "the import error to go")
    project.open_gate(0)

    command.finish(0)
    project.assert_nothing_is_left()


@pytest.mark.slow
def test_params_reach_the_script_and_clearing_the_run_starts_a_new_round(project):
    project.write_job("tuned", envs={"LR": "1"}, run='echo "$LR on $NNODES" > $MAYFLY_OUTPUT_DIR/rank-$NODE_RANK')
    project.wait_for_dag("tuned")
    project.api.trigger("tuned", "one", {"envs.LR": "{{ 1 + 1 }}", "num_nodes": 2, "accelerators": None})
    project.api.trigger("tuned", "typo", {"envs.LRR": "5"})

    assert project.wait_for_run("tuned", "one") == "success"
    assert project.wait_for_run("tuned", "typo") == "failed"
    first = project.run_folder("tuned")
    assert (first / "artifacts/rank-1").read_text() == "{{ 1 + 1 }} on 2\n"
    assert "Did you mean `envs.LR`?" in project.task_log("tuned", "typo", "lease")
    runs = {run["dag_run_id"]: run for run in runs_of(project, "tuned")}
    assert runs["typo"]["start_date"] >= runs["one"]["end_date"], "one run at a time"

    project.api.call("POST", "dags", "tuned", "dagRuns", "one", "clear", body={"dry_run": False})

    assert project.wait_for_run("tuned", "one") == "success"
    assert [run["run"] for run in project.json("history", "tuned")] == [f"{first.name}-r2", first.name]
    assert json.loads((first.parent / "latest.json").read_text())["run"] == f"{first.name}-r2"
    project.assert_nothing_is_left()


@pytest.mark.slow
def test_starting_a_nightly_job_by_hand_starts_one_run(project):
    # Airflow's own cron would catch up on this tick. The missing secret keeps the run short.
    tick = datetime.now(UTC) - timedelta(minutes=3)
    project.write_job(
        "nightly", schedule=f"{tick.minute} {tick.hour} * * *", secrets=["UNSET_A", "UNSET_B"], run="true"
    )

    output = project.start("run", "nightly").finish(2)

    assert "are not set: UNSET_A, UNSET_B." in output
    assert [run["run_type"] for run in runs_of(project, "nightly")] == ["manual"]
    assert project.api.get("dags", "nightly")["is_paused"]
    assert project.json("history", "nightly") == []


@pytest.mark.slow
def test_an_unpaused_job_runs_on_its_schedule(project):
    path = project.write_job("often", schedule="* * * * *", secrets=["UNSET_TOKEN"], run="true")
    assert project.wait_for_dag("often")["is_paused"]
    project.api.set_paused("often", False)

    run = wait_for(lambda: runs_of(project, "often"), "a scheduled run")[0]

    assert run["run_type"] == "scheduled"
    assert project.wait_for_run("often", run["dag_run_id"]) == "failed"
    project.api.set_paused("often", True)
    path.unlink()


@pytest.mark.slow
def test_a_closed_terminal_leaves_neither_a_cluster_nor_an_airflow(idle_project):
    project = idle_project
    project.write_job("orphan", schedule="@yearly", run=f"echo training; {WAIT_FOR_GATE}")
    command = project.start("run", "orphan")
    command.wait_to_print("| training")
    command.process.kill()  # as a hang-up does, but also where the tests run under nohup
    command.finish(-signal.SIGKILL)
    project.open_gate(0)

    wait_for(lambda: not processes_of(project.home), "the run and then Airflow to end")

    assert project.record("orphan")["outcome"] == "success"
    assert project.query("SELECT is_paused FROM dag WHERE dag_id = 'orphan'") == [(1,)]
    project.assert_nothing_is_left()


@pytest.mark.slow
def test_a_secret_that_is_too_large_for_linux_is_refused_before_anything_is_created(project):
    project.write_job("bulky", secrets=["BULKY"], run="true")
    project.wait_for_dag("bulky")
    project.api.call("POST", "variables", body={"key": "BULKY", "value": "x" * 140_000})
    project.api.trigger("bulky", "one", {})

    assert project.wait_for_run("bulky", "one") == "failed"
    assert "The secret BULKY: it has 140,000 bytes" in project.task_log("bulky", "one", "lease")
    project.assert_nothing_is_left()


SITE_POLICY = """
from kubernetes.client import V1EnvVar

def pod_mutation_hook(pod):
    pod.spec.containers[0].env.append(V1EnvVar(name="SITE", value=pod.metadata.labels["dag_id"]))
"""


@pytest.mark.slow
def test_a_sites_pod_mutation_hook_reaches_every_rank(idle_project):
    (idle_project.root / "airflow_local_settings.py").write_text(SITE_POLICY)
    idle_project.write_job("hooked", num_nodes=3, run='echo "site: $SITE"')

    idle_project.start("run", "hooked", PYTHONPATH=str(idle_project.root)).finish(0)

    assert ["site: hooked" in idle_project.log("hooked", rank) for rank in range(3)] == [True] * 3


def test_the_api_answers_while_a_change_waits_for_the_database(project):
    project.api.get("dags")  # which logs in
    with ThreadPoolExecutor() as pool, closing(sqlite3.connect(project.home / "airflow/airflow.db", 30)) as database:
        database.execute("BEGIN IMMEDIATE")
        change = pool.submit(project.api.call, "POST", "variables", body={"key": "waited", "value": "yes"})
        for _ in range(30):
            httpx.get(f"{project.api.url}/api/v2/version", timeout=15, trust_env=False).raise_for_status()
        assert not change.done()
        database.rollback()

    assert change.result()["value"] == "yes"
    [entry] = project.api.get("eventLogs", event="post_variable", order_by="-event_log_id", limit=1)["event_logs"]
    assert "waited" in entry["extra"]
