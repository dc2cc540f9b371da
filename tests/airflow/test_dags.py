import asyncio
import pkgutil
import re
import subprocess
import sys

import pytest
from airflow.providers.cncf.kubernetes.operators.pod import KubernetesPodOperator
from airflow.serialization.serialized_objects import DagSerialization

from mayfly.airflow.dags import job_dags, raise_for_bad_job_files
from mayfly.airflow.operators import PulumiDestroyOperator, PulumiUpOperator
from mayfly.airflow.timetable import PunctualCron
from mayfly.airflow.trigger import GangTrigger
from mayfly.errors import BadInputError
from mayfly.planning.discovery import JobIndex, dag_id_for
from mayfly.state.leases import LeaseStore
from tests.support import CHECKOUT, make_lease

pytestmark = pytest.mark.unit

TASKS = ["lease", "provision", "train", "collect", "destroy", "verdict"]


def test_a_job_file_becomes_a_dag(tmp_path):
    (tmp_path / "a.yaml").write_text(
        "name: nightly\nrun: x\nschedule: 0 2 * * *\ntimezone: Asia/Tokyo\nenvs: {LR: 3e-4}"
    )

    [dag] = job_dags(tmp_path).values()

    dag.validate()
    assert (dag.dag_id, dag.task_ids, dag.max_active_runs, dag.dagrun_timeout) == ("nightly", TASKS, 1, None)
    assert dag.params.dump().items() >= {"num_nodes": 1, "accelerators": None, "envs.LR": "3e-4"}.items()
    assert [asset.name for asset in dag.task_dict["verdict"].outlets] == ["mayfly://nightly"]
    assert isinstance(dag.task_dict["train"], KubernetesPodOperator)
    assert dag.task_dict["train"].deferrable
    stored = DagSerialization.from_dict(DagSerialization.to_dict(dag)).timetable.serialize()
    assert (stored["expression"], stored["timezone"]) == ("0 2 * * *", "Asia/Tokyo")


def test_the_clean_up_runs_whatever_becomes_of_the_tasks_before_it(tmp_path):
    (tmp_path / "job.yaml").write_text("run: x")

    [dag] = job_dags(tmp_path).values()

    for each in (dag, DagSerialization.from_dict(DagSerialization.to_dict(dag))):  # the scheduler has the second
        wiring = {
            task.task_id: (
                sorted(task.upstream_task_ids),
                "setup" if task.is_setup else "teardown" if task.is_teardown else "work",
                task.trigger_rule,
                task.on_failure_fail_dagrun,
                task.retries,
            )
            for task in each.tasks
        }
        assert wiring == {
            "lease": ([], "setup", "all_success", False, 0),
            "provision": (["lease"], "setup", "all_success", False, 0),
            "train": (["provision"], "work", "all_success", False, 3),
            "collect": (["provision", "train"], "teardown", "all_done_setup_success", False, 3),
            "destroy": (["collect", "lease", "provision"], "teardown", "all_done_setup_success", True, 8),
            "verdict": (["destroy", "lease"], "teardown", "all_done", True, 8),
        }


def test_the_trigger_of_a_run_that_any_release_has_deferred_can_be_loaded():
    path, arguments = GangTrigger("run").serialize()

    assert path == "mayfly.airflow.tasks.train.GangTrigger"
    assert pkgutil.resolve_name(path)(**arguments).run_name == "run"


def test_bad_files_are_reported_and_keep_their_tasks(tmp_path):
    (tmp_path / "good.yaml").write_text("run: x")
    (tmp_path / "a-copy.yaml").write_text("name: good\nrun: y")
    (tmp_path / "typo.yaml").write_text("name: renamed\nrun: x\nschedule: '@daily'\nenv: {}")
    (tmp_path / "binary.yml").write_bytes(bytes(range(256)))
    (tmp_path / "dangling.yaml").symlink_to("nowhere")

    dags = job_dags(tmp_path)

    assert {name: dag.task_ids for name, dag in dags.items()} == dict.fromkeys(
        ["binary", "dangling", "good", "renamed"], TASKS
    )
    assert dags["good"].task_dict["lease"].source.find() == tmp_path / "good.yaml"
    with pytest.raises(BadInputError) as report:
        raise_for_bad_job_files(tmp_path)
    for problem in ("a-copy.yaml: ", "typo.yaml:4: ", "binary.yml:2: ", "dangling.yaml: cannot be read"):
        assert problem in str(report.value)


@pytest.mark.parametrize("copy", ["run: experiment", "rnu: experiment"])
def test_a_copy_of_a_job_does_not_take_its_name(tmp_path, copy):
    (tmp_path / "train.yaml").write_text("name: nightly\nrun: x")
    job_dags(tmp_path)
    (tmp_path / "train-copy.yaml").write_text(f"name: nightly\n{copy}")

    assert job_dags(tmp_path)["nightly"].task_dict["lease"].source.find() == tmp_path / "train.yaml"
    with pytest.raises(BadInputError, match=r"train-copy\.yaml: .* has the name `nightly` already"):
        raise_for_bad_job_files(tmp_path)


def test_a_job_that_only_airflow_refuses_disturbs_no_other(tmp_path, monkeypatch):
    def refuse(_):
        raise ValueError("not this schedule")

    monkeypatch.setattr(PunctualCron, "validate", refuse)
    (tmp_path / "good.yaml").write_text("run: x")
    (tmp_path / "odd.yaml").write_text("run: x\nschedule: '@daily'")

    assert [dag.task_ids for dag in job_dags(tmp_path).values()] == [TASKS, TASKS]
    with pytest.raises(BadInputError, match=r"odd\.yaml: Airflow refuses this job: not this schedule"):
        raise_for_bad_job_files(tmp_path)


def test_a_live_run_keeps_its_dag_without_a_file(tmp_path, home):
    LeaseStore().add(make_lease(name="deleted"))
    (home / "leases/open/damaged.json").write_text("{")

    assert job_dags(tmp_path)["deleted"].task_ids == TASKS


@pytest.mark.parametrize(
    ("of_the_run", "of_the_loader", "stands_by"),
    [
        ("team-a/jobs", "team-a/jobs", True),
        ("team-a/jobs", "team-b/jobs", False),
        (f"bundles/a/versions/{'1' * 40}/jobs", "bundles/a/tracking_repo/jobs", True),
        (f"bundles/a/versions/{'1' * 40}/jobs", "bundles/b/tracking_repo/jobs", False),
        (f"dags/.worktrees/{'1' * 40}/jobs", f"dags/.worktrees/{'2' * 40}/jobs", True),
    ],
)
def test_a_loader_stands_by_only_for_its_own_runs(tmp_path, of_the_run, of_the_loader, stands_by):
    lease = make_lease(name="deleted")
    lease.origin.job_file = str(tmp_path / of_the_run / "deleted.yaml")
    LeaseStore().add(lease)
    (tmp_path / of_the_loader).mkdir(parents=True)

    assert ("deleted" in job_dags(tmp_path / of_the_loader)) == stands_by


def test_a_file_run_by_path_takes_no_other_jobs_place_and_is_not_scheduled(tmp_path):
    jobs, elsewhere = tmp_path / "jobs", tmp_path / "demo.yaml"
    jobs.mkdir()
    (jobs / "demo.yaml").write_text("run: ours")
    elsewhere.write_text("run: theirs\nschedule: '@daily'")

    dag_id = dag_id_for(elsewhere, "demo", jobs)

    assert (dag_id_for(elsewhere, "demo", jobs), dag_id_for(jobs / "demo.yaml", "demo", jobs)) == (dag_id, "demo")
    served = {name: (job.run, job.schedule) for name, job in JobIndex.of(jobs).jobs.items()}
    assert served == {"demo": ("ours", None), dag_id: ("theirs", None)}


def test_the_trigger_does_not_fire_before_the_worker_has_reported_the_deferral(monkeypatch):
    waits = []

    async def note(seconds):
        waits.append(seconds)

    monkeypatch.setenv("AIRFLOW__WORKERS__MIN_HEARTBEAT_INTERVAL", "3600")
    monkeypatch.setattr(asyncio, "sleep", note)

    async def events():
        return [event.payload async for event in GangTrigger("unknown").run()]

    [event] = asyncio.run(events())

    assert "There is no lease for unknown" in event["cause"]
    assert waits == [pytest.approx(3600, abs=60)]


def test_parsing_imports_neither_pulumi_nor_a_cloud_sdk_and_a_group_none_of_its_tasks_work():
    script = (
        "import runpy, sys\n"
        "assert 'digits.train' in runpy.run_path('dags/mayfly_pipeline.py')['dag'].task_ids\n"
        "work = ('targets', 'planning', 'agent', 'lifecycle.run.', 'lifecycle.step', 'lifecycle.cluster')\n"
        "print('work:', [name for name in sys.modules if name.startswith(tuple('mayfly.' + each for each in work))])\n"
        "import mayfly.airflow.operators\n"
        "assert 'job demo' in runpy.run_path('dags/mayfly_jobs.py')\n"
        "runpy.run_path('dags/mayfly_bad_job_files.py')\n"
        "from mayfly.targets.registry import target_named, target_names; [*map(target_named, target_names())]\n"
        "heavy = ('pulumi', 'azure', 'google.cloud', 'boto', 'rattler')\n"
        "print('heavy:', [name for name in sys.modules if name.startswith(heavy)])"
    )

    parse = subprocess.run([sys.executable, "-c", script], cwd=CHECKOUT, capture_output=True, text=True)

    assert "work: []" in parse.stdout, parse.stderr
    assert "heavy: []" in parse.stdout, parse.stderr


def test_the_operators_example_in_the_docs_is_a_valid_dag():
    [example] = re.findall(r"```python\n(.*?)```", (CHECKOUT / "docs/reference/operators.md").read_text(), re.S)
    names = {}
    exec(example, names)

    names["up"].dag.validate()
    assert names["destroy"].upstream_task_ids == {"use"}


@pytest.mark.parametrize(
    ("operator", "arguments"),
    [
        (PulumiUpOperator, {"project_name": "p"}),
        (PulumiUpOperator, {"work_dir": "w", "program": print}),
        (PulumiDestroyOperator, {}),
    ],
)
def test_an_operator_needs_exactly_one_kind_of_program(operator, arguments):
    with pytest.raises(ValueError, match="Give either"):
        operator(task_id="t", stack_name="s", **arguments)


def test_a_task_reads_only_its_own_file_and_finds_it_again_after_a_rename(tmp_path):
    for name in ("a", "b"):
        (tmp_path / f"{name}.yaml").write_text("run: x")
    JobIndex.of(tmp_path).remember()
    assert JobIndex.for_one("a", tmp_path).paths == {"a": tmp_path / "a.yaml"}

    (tmp_path / "a.yaml").write_text("name: other\nrun: x")
    (tmp_path / "b.yaml").write_text("name: a\nrun: y")
    assert JobIndex.for_one("a", tmp_path).jobs["a"].run == "y"
