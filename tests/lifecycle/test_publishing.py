"""Which run is a job's latest: `publish`, `promote`, and a latest.json that points at nothing."""

import shutil
from types import SimpleNamespace

import pytest

from mayfly.errors import BadInputError
from mayfly.lifecycle import publishing
from mayfly.names import RunKey
from mayfly.planning.validation import load_job
from mayfly.state.leases import LeaseStore
from mayfly.ui import jobs
from mayfly.ui.history import Past, RunSummary
from mayfly.ui.jobs import JobHistory
from tests.support.month import Month, root_of

pytestmark = pytest.mark.integration

GATE = {"metric": "accuracy", "min": 0.8}


@pytest.fixture
def month(tmp_path):
    return Month(tmp_path)


def test_an_experiment_becomes_the_latest_only_by_a_promotion_which_can_be_undone(month, mayfly):
    night, experiment = month.run(), month.run(overrides={"publish": "false"})
    assert (experiment.outcome, month.latest()) == ("success", night.run)

    assert "no DAG was told" in mayfly("promote", experiment.run)
    assert month.latest() == experiment.run
    mayfly("promote", night.run)
    assert month.latest() == night.run


def test_the_event_names_the_overrides_and_who_promoted(month):
    lease = month.run(overrides={"envs.LR": "9", "envs.HF_TOKEN": "hunter2"})

    own, promoted = publishing.result_of(lease), publishing.promote(lease, "admin")

    assert (own["overrides"], own["promoted_by"]) == ({"envs.LR": "9", "envs.HF_TOKEN": "***"}, None)
    assert (promoted["promoted_by"], promoted["ended"]) == ("admin", own["ended"])
    assert promoted["published"] > own["published"]


@pytest.mark.parametrize(
    ("gate", "is_waived"), [("", True), ("{metric: accuracy, min: 0.1}", True), (str(GATE), False)]
)
def test_an_override_that_drops_or_changes_a_gate_waives_it(month, gate, is_waived):
    month.start(gate=GATE)
    path = month.folder / "job.yaml"

    assert load_job(path, {"gate": gate}).waives_a_gate_of(load_job(path)) == is_waived


def test_only_a_green_run_with_all_its_files_is_promoted(month, mayfly):
    pruned, damaged, good = month.run(days_ago=40), month.run(), month.run()
    red, live = month.run(accuracy=0.1, gate=GATE), month.start()
    mayfly("prune", "--older-than", "30d")
    (root_of(damaged) / "artifacts/model.pt").unlink()

    for lease, why in ((pruned, "were pruned"), (damaged, "model.pt is missing"), (red, "failed"), (live, "not ended")):
        assert why in " ".join(mayfly("promote", lease.run, code=2 if lease in (red, live) else 1).split())
    assert month.latest() == good.run


@pytest.mark.parametrize("optional", [False, True])
def test_a_latest_that_points_at_nothing_is_an_error(month, optional):
    shutil.rmtree(root_of(month.run()))

    with pytest.raises(BadInputError, match="whose files are gone"):
        month.start(file_mounts={"/warm": {"source": "run://job/latest", "optional": optional}})


def test_the_history_marks_the_latest_through_a_rollback(month, mayfly):
    def outcomes():
        rows = mayfly("history", COLUMNS="200").splitlines()
        return [next(row for row in rows if run.run in row).partition("succeeded")[2].strip() for run in runs]

    runs = [month.run(), month.run(overrides={"publish": "false"})]
    assert outcomes() == [", latest", ", not published"]

    publishing.promote(runs[1], "admin")
    assert outcomes() == ["", ", latest, promoted"]

    publishing.promote(runs[0], "admin")
    runs.append(month.run())
    assert outcomes() == [", promoted", ", promoted", ", latest"]


def test_the_page_compares_a_run_with_the_one_that_it_replaced(month):
    def replaced(lease):
        lines = [RunSummary.of(each) for each in reversed(LeaseStore().all())]
        job = JobHistory("job", lines=lines, promotions=publishing.Promotion.all(), all_lines=lines)
        assert {job.model.run} == job.latest == {lease.run}
        return job.change(job.model, job.main_metric).since.run

    good, bad = month.run(accuracy=0.96), month.run(accuracy=0.4)
    assert replaced(bad) == good.run
    publishing.promote(good, "admin")
    assert replaced(good) == bad.run
    assert replaced(after := month.run(accuracy=0.98)) == good.run
    publishing.promote(bad, "admin")
    assert replaced(bad) == after.run


def give_the_page(monkeypatch, lines, dag_ids):
    monkeypatch.setattr(jobs.history, "past", lambda: Past(lines, True, 0, None))
    for name, answer in {"queued": [], "refusals": [], "schedules": dict.fromkeys(dag_ids)}.items():
        monkeypatch.setattr(jobs.dag_runs, name, lambda *_, answer=answer: answer)


def test_the_page_lists_a_repeat_from_another_dag_under_its_job(month, monkeypatch):
    first = month.run()
    repeat = month.run(like=first, dag_id="job-copy")
    lines = [RunSummary.of(each) for each in (first, repeat)]
    give_the_page(monkeypatch, lines, ["job", "job-copy"])

    def listed(*may_see):
        overview = jobs.Overview(SimpleNamespace(may_see=lambda dag_id: dag_id in may_see))
        return {job.dag_id: [line.run for line in job.lines] for job in overview.jobs}

    assert listed("job", "job-copy") == {"job": [repeat.run, first.run]}
    assert listed("job") == {"job": [first.run]}
    assert listed("job-copy") == {"job-copy": [repeat.run]}


def test_a_run_is_not_shown_as_the_latest_once_another_dag_has_published_its_job(month):
    own, other = (RunSummary.of(month.run(dag_id=dag_id)) for dag_id in ("job", "weekly"))

    assert JobHistory("job", lines=[own], all_lines=[own, other]).latest == {other.run}


def test_a_jobs_view_names_the_task_groups_that_have_run_it(month, monkeypatch):
    line = RunSummary.of(month.run())._replace(key=RunKey("weekly", "1", "finetune"))
    give_the_page(monkeypatch, [line], ["job"])

    def groups(*may_see):
        overview = jobs.Overview(SimpleNamespace(may_see=lambda dag_id: dag_id in may_see), "job")
        return [each.title for each in overview.groups_that_run_it]

    assert (groups("job", "weekly"), groups("job")) == ([line.key.title], [])
