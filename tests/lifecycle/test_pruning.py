"""`mayfly prune`, and the `retention` that the reaper applies."""

import json

import pytest

from mayfly.errors import BadInputError, MayflyError, StorageError
from mayfly.lifecycle import pruning
from mayfly.lifecycle.pruned import require_files
from mayfly.reaper import retention
from mayfly.state.leases import LeaseStore
from mayfly.state.retention import RetentionRule
from mayfly.transfer.rclone import Rclone
from mayfly.util.clock import SYSTEM_CLOCK
from tests.support.month import Month, root_of

pytestmark = pytest.mark.integration

WHAT_STAYS = ["pruned.json", "run.json"]


@pytest.fixture
def month(tmp_path):
    return Month(tmp_path)


def files_of(lease):
    return sorted(str(x.relative_to(root_of(lease))) for x in root_of(lease).rglob("*") if x.is_file())


def test_only_old_runs_that_nobody_needs_lose_their_files(month, mayfly):
    old, read, repeated, latest = (month.run(days_ago=40) for _ in range(4))
    young, of_another = month.run(days_ago=20, publish=False), month.run("other", days_ago=40, publish=False)
    live = [month.start("reader", file_mounts={"/model": f"run://job/{read.run}"}), month.start(like=repeated)]
    kept = {each.run: (each, files_of(each)) for each in (read, repeated, latest, young, of_another, *live)}
    history, costs = mayfly("history", "job", "--json"), mayfly("cost-report", "--json")

    assert "Would delete" in mayfly("prune", "job", "--older-than", "30d", "--dry-run")
    assert "artifacts/model.pt" in files_of(old)
    output = mayfly("prune", "job", "--older-than", "30d")

    assert files_of(old) == WHAT_STAYS
    assert [files_of(each) for each, _ in kept.values()] == [files for _, files in kept.values()]
    assert (output.count("is kept"), len(month.archives())) == (3, 1)
    assert (mayfly("history", "job", "--json"), mayfly("cost-report", "--json")) == (history, costs)
    assert "were pruned on" in mayfly("download", old.run, "out", code=1)


def test_checkpoints_can_go_first_and_the_rest_later(month, mayfly):
    old = month.run(days_ago=40, publish=False)
    before = files_of(old)

    mayfly("prune", "--older-than", "30d", "--checkpoints-only")
    assert set(before) ^ set(files_of(old)) == {"checkpoints/last.pt", "pruned.json"}
    with pytest.raises(MayflyError, match=r"checkpoints of .* were pruned"):
        require_files(old, of_checkpoints=True)

    mayfly("prune", "--older-than", "30d")
    assert (files_of(old), month.archives()) == (WHAT_STAYS, [])


def test_an_interrupted_prune_is_finished_by_the_next_and_nobody_reads_the_remains(month, mayfly, monkeypatch):
    def fail(*_):
        raise StorageError("the network is down")

    old = month.run(days_ago=40, publish=False)
    monkeypatch.setattr(Rclone, "purge", fail)
    with pytest.raises(StorageError):
        pruning.prune(old, only_checkpoints=False)

    with pytest.raises(BadInputError):
        month.start(file_mounts={"/model": f"run://job/{old.run}"})
    mayfly("prune", "--older-than", "30d")
    assert files_of(old) == WHAT_STAYS
    assert "of 0 runs" in mayfly("prune", "--older-than", "30d")


def test_nothing_is_pruned_while_a_live_run_cannot_be_read(month, mayfly, home):
    old = month.run(days_ago=40, publish=False)
    (home / "leases/open/damaged.json").write_text("{")

    assert "Nothing is pruned" in mayfly("prune", "--older-than", "30d", code=1)
    assert "artifacts/model.pt" in files_of(old)


def test_the_reaper_applies_the_retention_of_the_jobs_newest_run(month, mayfly):
    old, middle = month.run(days_ago=40), month.run(days_ago=10)
    latest = month.run(days_ago=50, retention={"files": "30d", "checkpoints": "7d"})

    mayfly("reap", "--dry-run")
    assert "artifacts/model.pt" in files_of(old)
    assert "2 old runs" in mayfly("reap")

    assert files_of(old) == WHAT_STAYS
    assert ["checkpoints/last.pt" in files_of(each) for each in (middle, latest)] == [False, True]
    assert json.loads((root_of(middle) / "pruned.json").read_text())["only_checkpoints"]


def test_a_retention_that_was_taken_out_of_the_job_is_not_applied(month, mayfly):
    old = month.run(days_ago=40, retention="30d")
    month.run()

    mayfly("reap")

    assert "artifacts/model.pt" in files_of(old)


def test_the_retention_of_another_dag_with_the_same_job_is_its_own(month, mayfly):
    ours, theirs = month.run(days_ago=10, retention="730d"), month.run(days_ago=10, dag_id="copy", publish=False)
    month.run(dag_id="copy", retention="1d")

    mayfly("reap")

    assert ["artifacts/model.pt" in files_of(each) for each in (ours, theirs)] == [True, False]


def test_a_later_pass_looks_only_at_what_has_come_of_age_or_was_spared(month, monkeypatch):
    old, spared = month.run(days_ago=40), month.run(days_ago=40, retention="30d")
    retention.apply(RetentionRule.all(print)[0], spared, SYSTEM_CLOCK, dry_run=False)
    newest, seen, prune = month.run(retention="30d"), [], pruning.prune
    monkeypatch.setattr(pruning, "prune", lambda lease, **how: seen.append(lease.run) or prune(lease, **how))

    retention.apply(RetentionRule.all(print)[0], newest, SYSTEM_CLOCK, dry_run=False)

    assert (seen, files_of(old), files_of(spared)) == ([spared.run], WHAT_STAYS, WHAT_STAYS)


def test_the_code_of_another_installation_stays(month, mayfly, home):
    ours, theirs = month.run(days_ago=40), month.run()
    (home / f"leases/closed/{theirs.run}.json").unlink()

    mayfly("prune", "--older-than", "30d")

    assert (files_of(ours), len(month.archives())) == (WHAT_STAYS, 1)
    with pytest.raises(BadInputError, match="were pruned"):
        month.start(file_mounts={"/warm": {"source": f"run://job/{ours.run}", "optional": True}})


@pytest.mark.parametrize("age", ["6m", "6M", "6 months", "6mo", "6.0m", "6m15d"])
def test_an_age_that_may_mean_months_is_refused(month, mayfly, age):
    assert "Write 180d for months, or 6min for minutes" in mayfly("prune", "--older-than", age, code=2, COLUMNS="200")
    with pytest.raises(BadInputError, match="180d for months"):
        month.start(retention=age)


@pytest.mark.slow
@pytest.mark.parametrize("age", ["90d", "6min", "1h30min", "36h", "1min5s"])
def test_a_retention_is_stored_and_planned_as_it_was_written(month, mayfly, age):
    month.start(retention=age, publish=False)

    plan = mayfly("plan", "job.yaml", COLUMNS="200")

    assert f"a run loses its files after {age}\n" in plan
    assert "do not become the latest" in plan


def test_a_repeat_whose_input_was_pruned_is_refused_before_it_is_a_run(month, mayfly):
    cold = month.run(days_ago=40)
    warm = month.run(file_mounts={"/warm": "run://job/latest"})
    mayfly("prune", "--older-than", "30d")

    with pytest.raises(BadInputError, match=f"/warm comes from {cold.run}, whose files were pruned"):
        month.start(like=warm)
    assert len(LeaseStore().all()) == 2
