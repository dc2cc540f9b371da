"""`MayflyTaskGroup` in users' own DAGs, and jobs that follow Assets, on a real Airflow."""

import json
import shutil
import subprocess
import sys
import textwrap
from datetime import datetime, timedelta
from pathlib import Path

import pytest

from tests.support import CHECKOUT, wait_for
from tests.support.project import WAIT_FOR_GATE

pytestmark = [pytest.mark.e2e, pytest.mark.slow]

HEADER = """
from datetime import timedelta
from airflow.sdk import DAG, Asset, TaskGroup, task, task_group
from airflow.sdk.exceptions import AirflowSkipException
from mayfly import Job
from mayfly.airflow.task_group import MayflyTaskGroup

@task
def echo(value=None):
    return value

@task
def skip():
    raise AirflowSkipException

@task
def fail():
    raise ValueError("no data")

"""
SAVE = 'echo "$DATA" > $MAYFLY_OUTPUT_DIR/model'


@pytest.fixture
def host(project):
    """Adds a DAG file to the project, and returns its DAG run `one`."""
    added = []

    def add(dag_id, body, arguments="", conf=None):
        text = f"{HEADER}with DAG({dag_id!r}, is_paused_upon_creation=False, {arguments}):\n"
        (draft := project.root / "draft.py").write_text(text + textwrap.indent(textwrap.dedent(body), "    "))
        added.append(draft.replace(project.folder / f"dags/{dag_id}.py"))
        project.wait_for_dag(dag_id)
        project.api.trigger(dag_id, "one", conf or {})
        return DagRun(project, dag_id)

    yield add
    for path in added:
        path.unlink()


class DagRun:
    def __init__(self, project, dag_id):
        self.project, self.dag_id, self.path = project, dag_id, ("dags", dag_id, "dagRuns", "one")

    def ending(self):
        def final_state():
            return (state := self.project.api.get(*self.path)["state"]) in ("success", "failed") and state

        return wait_for(final_state, f"the end of {self.dag_id}", 400, 0.5)

    @property
    def states(self):
        found = self.project.api.get(*self.path, "taskInstances", limit=100)["task_instances"]
        return {each["task_id"] + f"[{each['map_index']}]" * (each["map_index"] >= 0): each["state"] for each in found}

    def xcom(self, task_id, key="return_value", map_index=-1):
        entry = self.project.api.get(
            *self.path, "taskInstances", task_id, "xcomEntries", key, map_index=map_index, stringify=False
        )
        return entry["value"]

    def page(self, query=""):
        return self.project.api._http.get(f"/mayfly/jobs/{self.dag_id}/runs/one{query}").raise_for_status().text

    def mark(self, state):
        self.project.api.call("PATCH", *self.path, body={"state": state})


def model_of(result):
    return Path(result["uri"], "model").read_text()


def test_a_group_trains_on_what_came_before_and_hands_its_model_on(project, host):
    project.write_job(
        "hosted", envs={"DATA": "none"}, run=f"{SAVE}; echo '{{{{ ds }}}}' $NNODES >> $MAYFLY_OUTPUT_DIR/model"
    )
    body = """
    overrides = {"envs.DATA": echo("{% raw %}{{ rows }}{% endraw %}"), "num_nodes": "{{ params.nodes }}"}
    train = MayflyTaskGroup(group_id="finetune", job="hosted", overrides=overrides)
    echo.override(task_id="deploy")(train.output)
    echo.override(task_id="uri")(train.output["uri"])
    """
    theirs = (
        'default_args={"execution_timeout": timedelta(seconds=20), "image": "etl"}, dagrun_timeout=timedelta(hours=1)'
    )

    run = host("weekly", body, f'params={{"nodes": 1, "other": 0}}, {theirs}', {"nodes": 2, "other": 5})

    assert run.ending() == "success", run.states
    result = run.xcom("deploy")
    assert (model_of(result), run.xcom("uri")) == ("{{ rows }}\n{{ ds }} 2\n", result["uri"])
    [event] = project.api.get("assets", "events", source_dag_id="weekly")["asset_events"]
    assert (event["name"], event["extra"]) == ("mayfly://hosted", result)
    lease = json.loads((project.home / f"leases/closed/{result['run']}.json").read_text())
    assert datetime.fromisoformat(lease["deadline"]) - datetime.fromisoformat(lease["created"]) < timedelta(hours=1)
    assert [each["run"] for each in project.json("history", "hosted")] == [result["run"]]
    assert result["run"] in run.page()
    assert "weekly / finetune" in project.api._http.get("/mayfly/").text

    cleared = {"dry_run": False, "only_failed": False, "dag_run_id": "one", "task_ids": ["deploy"]}
    project.api.call("POST", "dags", "weekly", "clearTaskInstances", body=cleared)

    assert run.ending() == "success"
    assert len(project.json("history", "hosted")) == 1
    project.assert_nothing_is_left()


def test_each_mapped_group_has_its_own_run_and_one_that_is_cancelled_disturbs_no_other(project, host):
    body = f"""
    @task_group
    def trial(data):
        job = Job(name="trial", run={f"{WAIT_FOR_GATE}; {SAVE}"!r}, envs={{"DATA": ""}}, stop_grace="1s")
        with TaskGroup("inner"):
            train = MayflyTaskGroup("train", job=job, overrides={{"envs.DATA": data}})
        echo.override(task_id="deploy")(train.output)
    trial.expand(data=echo(["a", "b"])) >> echo.override(task_id="tidy", trigger_rule="all_done")()
    """
    run = host("trials", body)
    wait_for(lambda: len(project.gates()) == 2, "both scripts", 300)
    first, second = (run.xcom("trial.inner.train.lease", map_index=index) for index in (0, 1))

    assert project.api.cancel(first).startswith("Cancelling")
    wait_for(lambda: run.states["trial.inner.train.verdict[0]"] == "failed", "the first verdict", pause=0.5)
    project.open_gate(0)

    assert run.ending() == "failed", "although its last task has succeeded"
    assert [run.states[each] for each in ("trial.deploy[0]", "trial.deploy[1]", "tidy")] == [
        "upstream_failed",
        "success",
        "success",
    ]
    assert model_of(run.xcom("trial.deploy", map_index=1)) == "b\n"
    assert {each["run"]: each.get("reason") for each in project.json("history", "trial")} == {
        first: "cancelled",
        second: None,
    }
    assert second in run.page("?group=trial.inner.train&map_index=1")
    wait_for(lambda: all(f"/runs/{each}" in run.page() for each in (first, second)), "the list of both")
    project.assert_nothing_is_left()

    # Airflow clears `lease` and `provision` of the other index too, but not its `destroy`.
    body = {"dry_run": False, "only_failed": False, "include_downstream": True, "dag_run_id": "one"}
    body |= {"task_ids": [["trial.inner.train.train", 0]]}
    project.api.call("POST", "dags", "trials", "clearTaskInstances", body=body)
    wait_for(project.gates, "the script", 300)
    project.open_gate(0)

    assert run.ending() == "success"
    assert {each["run"] for each in project.json("history", "trial")} == {first, f"{first}-r2", second}
    project.assert_nothing_is_left()


def test_a_group_that_never_starts_creates_nothing_and_fails_nothing(project, host):
    body = """
    job = Job(name="never-started", run="true")
    branch = task.branch(lambda: "other", task_id="branch")()
    branch >> [MayflyTaskGroup("skipped", job=job), echo.override(task_id="other")()]
    task.short_circuit(lambda: False, task_id="stop")() >> MayflyTaskGroup("stopped", job=job) >> echo()
    skip() >> echo() >> MayflyTaskGroup("no_data", job=job)
    echo.override(task_id="each").expand(value=echo([])) >> MayflyTaskGroup("no_items", job=job)
    fail() >> MayflyTaskGroup("unfed", job=job) >> echo.override(task_id="fallback", trigger_rule="one_failed")()
    """
    run = host("branches", body)

    assert run.ending() == "success", run.states
    assert [name for name, state in run.states.items() if state == "failed"] == ["fail"]
    assert (run.states["unfed.output"], project.json("history", "never-started")) == ("upstream_failed", [])


def test_a_bad_job_or_override_fails_only_its_groups_first_task(project, host):
    body = """
    MayflyTaskGroup("job", job=Job(run="true", num_node=2)) >> echo()
    MayflyTaskGroup("override", job="demo", overrides={"envs.EPOCH": 1})
    MayflyTaskGroup("hurried", job="demo")
    MayflyTaskGroup("template", job="demo", overrides={"envs.LR": "{{ rate }}"})
    MayflyTaskGroup("secret", job="demo", overrides={"envs.LR": "{{ var.value.hf_token }}"})
    """
    project.api.call("POST", "variables", body={"key": "hf_token", "value": "hf_0123456789"})
    run = host("mistakes", body, "dagrun_timeout=timedelta(seconds=135)")

    assert run.ending() == "failed"
    assert "Did you mean `num_nodes`" in run.xcom("job.lease", "mayfly_refusal")
    assert "Did you mean `envs.EPOCHS`" in run.page("?group=override")
    assert "envs.LR is a secret" in run.xcom("secret.lease", "mayfly_refusal")
    assert "a template could not be rendered" in run.page("?group=template")
    assert "Raise dagrun_timeout" in run.xcom("hurried.lease", "mayfly_refusal")
    assert (run.states["echo"], run.states["job.verdict"]) == ("upstream_failed", "failed")
    project.assert_nothing_is_left()


@pytest.mark.parametrize("state", ["failed", "success"])
def test_marking_the_dag_run_while_it_trains_leaves_no_cluster_and_no_success(project, host, state):
    run = host(
        f"marked-{state}", f'MayflyTaskGroup("train", job=Job(run={WAIT_FOR_GATE!r}, stop_grace="1s")) >> echo()'
    )
    wait_for(project.gates, "the script")

    run.mark(state)

    wait_for(lambda: run.states["train.verdict"] == "failed", "the verdict", pause=0.5)
    assert run.ending() == "failed"
    project.assert_nothing_is_left()


@pytest.mark.parametrize(("state", "arguments"), [("running", ""), ("scheduled", 'pool="closed"')])
def test_a_dag_run_that_is_marked_failed_before_its_group_does_not_succeed(project, host, state, arguments):
    project.api.call("POST", "pools", body={"name": "closed", "slots": 0})
    body = f"""
    waiting = task(lambda: __import__("time").sleep(1000), task_id="waiting", {arguments})()
    waiting >> echo() >> MayflyTaskGroup("train", job="demo") >> echo()
    """
    run = host(f"early-{state}", body)
    wait_for(lambda: run.states["waiting"] == state, "the first task")

    run.mark("failed")

    assert run.ending() == "failed"


def test_a_job_follows_an_asset_and_reads_the_run_that_triggered_it(project, host):
    base = {"run": "echo $MAYFLY_RUN_ID > $MAYFLY_OUTPUT_DIR/model", "schedule": {"assets": ["s3://lake/raw"]}}
    project.write_job("base", **base)
    script = "cat /base/model > $MAYFLY_OUTPUT_DIR/model; echo $DAY >> $MAYFLY_OUTPUT_DIR/model"
    keys = {"envs": {"DAY": "${MAYFLY_DATE}"}, "file_mounts": {"/base": "run://base/latest"}}
    project.write_job("follower", run=script, schedule={"assets": ["mayfly://base"]}, **keys)
    for job in ("base", "follower"):
        project.wait_for_dag(job)
        project.api.set_paused(job, False)

    def runs_of(job):
        return project.api.get("dags", job, "dagRuns")["dag_runs"]

    host("etl", 'echo.override(outlets=[Asset(name="raw", uri="s3://lake/raw")])()')
    [started] = wait_for(lambda: runs_of("follower"), "the follower", 300, 0.5)
    assert project.wait_for_run("follower", started["dag_run_id"]) == "success"
    trigger = project.run_folder("base")
    shutil.copytree(trigger, newer := trigger.with_name("newer"))
    latest = json.loads((newer.parent / "latest.json").read_text())
    (newer.parent / "latest.json").write_text(json.dumps(latest | {"run": "newer"}))
    project.api.call("POST", "dags", "follower", "dagRuns", started["dag_run_id"], "clear", body={"dry_run": False})
    assert project.wait_for_run("follower", started["dag_run_id"]) == "success"

    rerun = project.run_folder("follower")
    assert (
        json.loads((project.home / f"leases/closed/{rerun.name}.json").read_text())["inputs"]["/base"]["run"]
        == trigger.name
    )
    assert (rerun / "artifacts/model").read_text() == f"{trigger.name}\n{started['run_after'][:10]}\n"
    project.assert_nothing_is_left()


def test_the_example_trains_under_dag_test(idle_project):
    project = idle_project
    example = shutil.copy(CHECKOUT / "dags/mayfly_pipeline.py", project.folder / "dags")
    env = project.env | {"AIRFLOW_HOME": str(project.root / "airflow"), "AIRFLOW__CORE__LOAD_EXAMPLES": "false"}
    env["AIRFLOW__CORE__DAGS_FOLDER"] = str(project.folder / "dags")
    subprocess.run([sys.executable, "-m", "airflow", "db", "migrate"], env=env, check=True, capture_output=True)

    tested = subprocess.run([sys.executable, example], env=env, capture_output=True, text=True, timeout=400)

    [run] = project.json("history", "demo")
    assert f"Deploying {run['location']}/artifacts, with {{" in tested.stdout, (
        tested.stdout[-5000:] + tested.stderr[-5000:]
    )
    assert (tested.returncode, run["outcome"]) == (0, "success")
    project.assert_nothing_is_left()


def test_a_group_sweeps_over_values_from_another_task_and_hands_on_the_best_trial(host):
    body = """
    script = "cd $MAYFLY_OUTPUT_DIR; echo $LOSS > model; [ $LOSS != 1 ]; "
    script += r'echo {\\"loss\\":$LOSS} > metrics.jsonl'
    job = Job(run=script, matrix={"LOSS": [0]}, max_parallel=2, best={"min": "loss"})
    tune = MayflyTaskGroup("tune", job=job, overrides={"matrix.LOSS": echo([3, 1, 2])})
    echo.override(task_id="deploy")(tune.output)
    """

    run = host("tuning", body)

    assert run.ending() == "success", run.states
    assert (model_of(run.xcom("deploy")), run.states["tune.train[1]"]) == ("2\n", "failed")
