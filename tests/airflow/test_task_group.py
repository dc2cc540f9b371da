"""How the task group is wired into a user's DAG. tests/system/runs/test_in_a_users_dag.py runs it."""

import re
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.sdk import DAG, TaskGroup, task, task_group
from airflow.serialization.serialized_objects import DagSerialization
from hypothesis import given
from hypothesis import strategies as st

import mayfly
from mayfly.airflow.dags import job_dags
from mayfly.airflow.job_source import GroupArgument
from mayfly.airflow.params import request_of
from mayfly.airflow.task_context import record_state_failure
from mayfly.airflow.task_group import MayflyTaskGroup
from mayfly.errors import BadInputError
from mayfly.lease import Lease
from mayfly.lifecycle.run.start import new_lease
from mayfly.names import RunKey
from mayfly.planning.validation import load_job
from mayfly.state.leases import LeaseStore
from tests.support import CHECKOUT, make_lease

pytestmark = pytest.mark.unit

JOB = mayfly.Job(name="tiny", run="true")
DUE = datetime(2026, 1, 2, 3, 4, 5, tzinfo=UTC)


@task
def deploy(model):
    pass


def loaded(job, overrides=None, dag_file=Path("/project/dags/weekly.py")):
    return load_job(GroupArgument(job, dag_file, "usual").find(), request_of(overrides or {}).overrides)


def direct():
    return MayflyTaskGroup("train", job=JOB)


def nested():
    with TaskGroup("outer") as outer:
        direct()
    return outer


def mapped():
    @task_group
    def outer(rate):
        MayflyTaskGroup("train", job=JOB, overrides={"envs.LR": rate})

    return outer.expand(rate=[1, 2])


@pytest.mark.parametrize(("build", "prefix"), [(direct, "train"), (nested, "outer.train"), (mapped, "outer.train")])
def test_what_follows_the_group_waits_for_the_verdict_and_clearing_it_makes_no_cluster(build, prefix):
    with DAG("weekly", fail_fast=True) as dag:
        EmptyOperator(task_id="before") >> build() >> EmptyOperator(task_id="after")

    dag.validate()
    stored = DagSerialization.from_dict(DagSerialization.to_dict(dag))
    assert stored.get_task("before").downstream_task_ids == {f"{prefix}.lease"}
    assert stored.get_task("after").upstream_task_ids == {f"{prefix}.output"}
    assert f"{prefix}.verdict" in stored.get_task(f"{prefix}.output").upstream_task_ids
    assert list(dag.get_task("after").get_upstreams_only_setups()) == []


def test_the_group_waits_for_a_setup_around_it():
    with DAG("weekly") as dag, EmptyOperator(task_id="unmount").as_teardown(setups=EmptyOperator(task_id="mount")):
        direct()

    assert dag.get_task("train.lease").upstream_task_ids == {"mount"}
    assert "train.output" in dag.get_task("unmount").upstream_task_ids


def test_the_hosts_default_args_cannot_hold_up_the_clean_up_or_change_the_pods():
    theirs = {"execution_timeout": timedelta(seconds=1), "retries": 50, "retry_delay": timedelta(days=1), "pool": "one"}
    theirs |= {"depends_on_past": True, "trigger_rule": "none_failed", "queue": "ml", "on_failure_callback": print}
    theirs |= {
        "image": "etl",
        "namespace": "etl",
        "do_xcom_push": True,
        "kubernetes_conn_id": "etl",
        "pre_execute": print,
    }
    with (
        DAG("weekly", default_args=theirs, params={"day": 1}) as dag,
        TaskGroup("outer", default_args={"owner": "ada"}),
    ):
        direct()
        other = EmptyOperator(task_id="other")

    tasks = {each.task_id.rpartition(".")[2]: each for each in dag.tasks}
    for name in ("collect", "destroy", "verdict"):
        each = tasks[name]
        assert (each.execution_timeout, each.depends_on_past, each.pool) == (None, False, "default_pool")
        assert (each.retry_delay, each.queue, each.owner) == (timedelta(seconds=5), "ml", "ada")
        assert each.on_failure_callback == [record_state_failure, print]
    assert (tasks["lease"].retries, tasks["lease"].trigger_rule, tasks["lease"].depends_on_past) == (
        0,
        "none_failed",
        True,
    )
    assert (tasks["train"].image, tasks["train"].namespace, tasks["train"].do_xcom_push) == (None, None, False)
    assert (tasks["train"].pool, tasks["train"].trigger_rule) == ("one", "all_success")
    assert (other.retries, other.owner, dag.params["day"]) == (50, "ada", 1)


@pytest.mark.parametrize("job", ["missing", "no/such.yaml", 7, mayfly.Job(num_nodes="many"), mayfly.Job(run=object())])
def test_a_bad_job_never_fails_the_import(job):
    with DAG("weekly") as dag:
        deploy(MayflyTaskGroup("train", job=job, overrides=["not a mapping"]).output)

    dag.validate()
    with pytest.raises(BadInputError):
        load_job(dag.get_task("train.lease").source.find())


def test_a_job_in_python_is_validated_as_a_file_is_and_its_faults_name_its_line():
    job = mayfly.Job(run="x", image="docker://a/b", storage="gs:/oops", file_mounts={"relative": "."}, num_node=2)

    with pytest.raises(BadInputError) as refusal:
        loaded(job)

    faults = str(refusal.value).splitlines()
    [place] = {re.match(r"(.*?):(\d+): ", each).groups() for each in faults}
    assert "docker://a/b" in Path(place[0]).read_text().splitlines()[int(place[1]) - 1]
    for words in ("without `docker://`", "two slashes", "not an absolute path", "Did you mean `num_nodes`"):
        assert any(words in each for each in faults), words


def test_a_job_in_python_takes_pythons_values():
    envs = {"LR": 3e-4, "ON": True, "ZIP": "010", "TEXT": "null", "UNSET": None, "FACE": "\N{GRINNING FACE} {{ ds }}"}
    script = "set -e\n\n  echo '{{ x }}' # not a comment: yes\n"

    job = loaded(
        mayfly.Job(run=script, envs=envs, workdir=Path(), max_duration=timedelta(hours=2), secrets=("A",), image=None)
    )

    assert job.envs == envs | {"LR": "0.0003", "ON": "true", "UNSET": ""}
    assert (job.name, job.run, job.workdir) == ("usual", script, Path(__file__).parent)
    assert (job.max_duration, job.secrets) == (timedelta(hours=2), ["A"])


def test_overrides_take_the_values_that_tasks_return():
    overrides = {"num_nodes": 3, "envs.SHARDS": ["a", "\N{GRINNING FACE}"], "accelerators": ["T4", "L4:2"]}
    overrides |= {"gate": {"metric": "loss", "max": 0.5}, "artifacts_from_checkpoints": ["*.pt", "best"]}

    job = loaded(JOB, overrides)

    assert (job.size, job.envs) == ("3 x T4:1 or L4:2", {"SHARDS": '["a", "\N{GRINNING FACE}"]'})
    assert (job.gate[0].metric, job.artifacts_from_checkpoints) == ("loss", ["*.pt", "best"])


@pytest.mark.parametrize("job", ["nightly", "a", "a.yaml", "include/jobs/a.yaml", Path("../../include/jobs/a.yaml")])
def test_a_job_is_found_by_its_name_or_a_path(tmp_path, job):
    for folder in ("include/jobs", "dags/team"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "include/jobs/a.yaml").write_text("name: nightly\nrun: x")
    with DAG("weekly") as dag:
        dag.fileloc = str(tmp_path / "dags/team/weekly.py")
        MayflyTaskGroup("train", job=job)

    assert dag.get_task("train.lease").source.find() == tmp_path / "include/jobs/a.yaml"
    assert [each.name for each in dag.get_task("train.verdict").outlets] == ["mayfly://nightly"]
    with pytest.raises(BadInputError, match="Did you mean `nightly`"):
        loaded("nigthly", dag_file=Path(dag.fileloc))


@given(st.text(min_size=1), st.text(min_size=1), st.integers(0, 99_999))
def test_each_group_and_index_has_a_valid_name_of_its_own(dag_id, group, index):
    keys = [
        RunKey(dag_id, "one"),
        *(RunKey(dag_id, "one", each, at) for each in (group, f"a.{group}") for at in (-1, index)),
    ]

    runs = [key.run_name(DUE) for key in keys]

    assert len(set(runs)) == len(keys)
    assert all(re.fullmatch(r"[a-z0-9][a-z0-9-]{0,61}[0-9]", f"{run}-r999") for run in runs)


def test_the_names_of_a_groups_runs_never_change():
    assert RunKey("weekly", "one", "outer.finetune", 3).run_name(DUE) == "weekly-finetune-3-20260102-030405-5df119"


def test_the_jobs_loader_never_takes_over_a_users_dag(tmp_path):
    key = RunKey("weekly", "one", "train", 2)
    LeaseStore().add(lease := new_lease(make_lease().job, key.run_name(DUE), key))

    assert job_dags(tmp_path) == {}
    assert Lease.parse(lease.to_json(), "the store").owner.key == key


def test_the_manuals_examples_are_valid_dags():
    for example in re.findall(r"```python\n(.*?)```", (CHECKOUT / "docs/guides/own-dag.md").read_text(), re.S):
        exec(example, names := {})

        names["dag"].validate()
        assert any(each.endswith(".verdict") for each in names["dag"].task_ids)
