"""Which run is a job's latest: `publish`, `promote`, and a latest.json that points at nothing."""

import shutil

import pytest

from mayfly.errors import BadInputError
from mayfly.lifecycle import publishing
from mayfly.planning.validation import load_job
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
