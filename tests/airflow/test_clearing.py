"""What is kept when some tasks of the steps `prepare`, `train` (a sweep of three) and `check` were cleared."""

from types import SimpleNamespace

import pytest

from mayfly.airflow.clearing import StepTask, check_the_clean_up, check_the_trials, kept_steps
from mayfly.errors import BadInputError
from mayfly.job import Job

pytestmark = pytest.mark.unit

STATES = {"+": "success", "x": "failed", "u": "upstream_failed", "-": None, "r": "restarting"}
STATES |= {"d": "deferred", "s": "skipped"}
PREPARE = ("prepare", {None: True}, True)


def tasks(text):
    prepare, trials, ranking, check = text.split()
    return [
        StepTask("prepare", "prepare", {None: STATES[prepare]}),
        StepTask("train", "train", {trial: STATES[each] for trial, each in enumerate(trials)}, is_mapped=True),
        StepTask("train", "train__results", {None: STATES[ranking]}),
        StepTask("check", "check", {None: STATES[check]}),
    ]


ENDED, LIVE = SimpleNamespace(closed=True), SimpleNamespace(closed=False)


@pytest.mark.parametrize(
    ("earlier", "states", "kept"),
    [
        (LIVE, "r --- - -", []),
        (ENDED, "+ --- - -", [PREPARE]),
        (LIVE, "+ r-- - -", [PREPARE]),
        (ENDED, "+ +-x - -", [PREPARE, ("train", {0: True, 2: False}, False)]),
        (ENDED, "+ +x+ - -", [PREPARE, ("train", {0: True, 1: False, 2: True}, False)]),
        (ENDED, "+ +x+ + -", [PREPARE, ("train", {0: True, 1: False, 2: True}, True)]),
    ],
)
def test_what_has_ended_before_the_first_cleared_task_is_kept(earlier, states, kept):
    assert kept_steps(earlier, tasks(states)) == kept


@pytest.mark.parametrize(
    ("earlier", "states"),
    [(ENDED, "+ +++ + +"), (ENDED, "x uuu u u"), (LIVE, "+ d-d - -"), (LIVE, "- +++ + +")],
)
def test_no_new_run_begins_for_another_index_of_a_mapped_group_or_a_part_of_a_live_run(earlier, states):
    assert kept_steps(earlier, tasks(states)) is None


@pytest.mark.parametrize(
    ("states", "stale"),
    [
        ("- uuu u u", "train"),
        ("+ +-+ + -", "train__results"),
        ("+ +++ - +", "check"),
        ("x --- - -", "prepare"),
        ("+ xxx x -", "train__results"),
        ("+ +u+ + -", "train"),
        ("+ +-s - -", "train"),
    ],
)
def test_a_clearing_after_which_the_run_could_not_succeed_is_refused(states, stale):
    with pytest.raises(BadInputError, match=f"`{stale}` has to run again"):
        kept_steps(ENDED, tasks(states))


def context_with(states, xcoms=None):
    """The context of the task `lease`, beside tasks that have these states and results."""

    def get_task_states(dag_id, run_ids, task_ids, map_index):
        return {"one": {each: states[each] for each in task_ids}}

    ti = SimpleNamespace(dag_id="job", run_id="one", task_id="lease", map_index=-1, get_task_states=get_task_states)
    ti.xcom_pull = lambda task_ids: xcoms[task_ids]
    return {"ti": ti}


@pytest.mark.parametrize("state", ["success", "failed", "skipped", "upstream_failed"])
def test_no_cluster_is_made_that_no_task_would_destroy(state):
    check_the_clean_up(context_with({"destroy": None}))

    with pytest.raises(BadInputError, match="`destroy` has ended already"):
        check_the_clean_up(context_with({"destroy": state}))


def test_a_list_of_trials_that_was_not_cleared_must_be_todays():
    job, task = Job(name="job", run="true", steps=[{"name": "tune", "matrix": {"N": ["1", "2"]}}]), "tune__trials"
    check_the_trials(job, context_with({task: "success"}, {task: ["0: N=1", "1: N=2"]}))
    check_the_trials(job, context_with({task: None}))

    with pytest.raises(BadInputError, match="`tune__trials` has not listed today's trials"):
        check_the_trials(job, context_with({task: "success"}, {task: ["0: N=1", "1: N=3"]}))
