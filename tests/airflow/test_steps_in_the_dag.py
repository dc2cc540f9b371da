"""The tasks that named steps get. tests/system/runs/test_steps.py runs them."""

from types import SimpleNamespace

import pytest
import yaml
from airflow.sdk import DAG, task_group
from airflow.serialization.serialized_objects import DagSerialization

import mayfly
from mayfly.airflow import dags
from mayfly.airflow.dags import job_dags
from mayfly.airflow.links import run_key_of
from mayfly.airflow.step_trigger import with_the_same_changes
from mayfly.airflow.task_group import MayflyTaskGroup
from mayfly.errors import BadInputError
from mayfly.lifecycle.run.start import new_lease
from mayfly.names import RunKey
from mayfly.planning.validation import load_job
from mayfly.state.leases import LeaseStore

pytestmark = pytest.mark.unit

STEPS = [{"name": "collect"}, {"name": "train", "matrix": {"LR": [1, 2]}, "max_parallel": 30}, {"name": "evaluate"}]


def write(folder, **keys):
    (path := folder / "job.yaml").write_text(yaml.safe_dump({"run": "true"} | keys))
    return path


def test_each_step_is_a_task_and_the_clean_up_waits_for_all_of_them(tmp_path):
    write(tmp_path, steps=STEPS)

    dag = DagSerialization.from_dict(DagSerialization.to_dict(job_dags(tmp_path)["job"]))

    assert {each.task_id: each.upstream_task_ids for each in dag.tasks} == {
        "lease": set(),
        "provision": {"lease"},
        "collect__step": {"provision"},
        "train__trials": {"lease"},
        "train": {"collect__step", "train__trials"},
        "train__results": {"train"},
        "evaluate": {"train__results"},
        "collect": {"evaluate", "provision"},
        "destroy": {"collect", "lease", "provision"},
        "verdict": {"destroy", "lease"},
    }
    assert [each.task_id for each in dag.tasks if each.is_teardown] == ["collect", "destroy", "verdict"]
    assert (dag.get_task("train").max_active_tis_per_dagrun, dag.get_task("train__results").trigger_rule) == (
        34,
        "all_done",
    )


@pytest.mark.parametrize("edited", [{}, {"steps": STEPS[:1]}, {"stepz": STEPS}], ids=["none", "fewer", "broken"])
def test_a_live_run_keeps_its_tasks_whatever_becomes_of_the_file(tmp_path, monkeypatch, edited):
    lease = new_lease(load_job(write(tmp_path, steps=STEPS)), "run", RunKey("job", "one"))
    LeaseStore().add(lease)
    before = job_dags(tmp_path)["job"].task_ids

    write(tmp_path, **edited)

    assert job_dags(tmp_path)["job"].task_ids == before
    monkeypatch.setattr(dags, "get_parsing_context", lambda: SimpleNamespace(dag_id="job", task_id="evaluate"))
    assert job_dags(tmp_path)["job"].task_ids == before
    with LeaseStore().edit("run") as stored:
        stored.conclude([], lease.created)
    assert "evaluate" not in job_dags(tmp_path)["job"].task_ids


def test_in_a_group_a_trial_belongs_to_the_groups_run():
    with DAG("weekly") as dag:
        MayflyTaskGroup("tune", job=mayfly.Job(run="true", steps=STEPS))

    trial = SimpleNamespace(dag_id="weekly", run_id="one", task_id="tune.train", map_index=1)
    assert run_key_of(dag.get_task("tune.train").operator_class, trial) == RunKey("weekly", "one", "tune")
    assert dag.get_task("tune.output").upstream_task_ids == {"tune.evaluate", "tune.verdict"}


def test_a_sweep_in_a_mapped_group_is_refused_by_the_first_task_and_not_by_the_import():
    with DAG("weekly") as dag:
        task_group(group_id="each")(lambda n: MayflyTaskGroup("tune", job=mayfly.Job(run="x", steps=STEPS))).expand(
            n=[1]
        )

    first = dag.get_task("each.tune.lease")
    context = {"ti": SimpleNamespace(dag_id="weekly", run_id="one", task_id=first.task_id, map_index=0)}
    with pytest.raises(BadInputError, match="`train` is a sweep, and Airflow cannot map tasks within a mapped"):
        first._check_the_tasks(load_job(first.source.find()), context)


def test_the_triggerers_placeholder_has_the_sites_changes_and_its_own():
    before = {"spec": {"image": "a", "seconds": 9, "affinity": {"apart": 1, "avoid": ["x"]}, "dropped": 1}}
    after = {
        "spec": {"image": "mirror/a", "seconds": 9, "affinity": {"apart": 1, "avoid": ["x"], "zone": 2}, "team": 3}
    }
    other = {"spec": {"image": "a", "seconds": 5, "affinity": {"apart": 1}, "dropped": 1}, "annotations": {"queue": 4}}

    assert with_the_same_changes(before, after, other) == {
        "spec": {"image": "mirror/a", "seconds": 5, "affinity": {"apart": 1, "zone": 2}, "team": 3},
        "annotations": {"queue": 4},
    }
