"""What is kept when some tasks of the steps `prepare`, `train` (a sweep of three) and `check` were cleared."""

import pytest

from mayfly.airflow.clearing import StepTask, kept_steps
from mayfly.errors import BadInputError

pytestmark = pytest.mark.unit

STATES = {"+": "success", "x": "failed", "u": "upstream_failed", "-": None, "r": "restarting"}
PREPARE = ("prepare", [None], True)


def tasks(text):
    prepare, trials, ranking, check = text.split()
    return [
        StepTask("prepare", "prepare", {None: STATES[prepare]}),
        StepTask("train", "train", {trial: STATES[each] for trial, each in enumerate(trials)}, is_mapped=True),
        StepTask("train", "train__results", {None: STATES[ranking]}),
        StepTask("check", "check", {None: STATES[check]}),
    ]


@pytest.mark.parametrize(
    ("states", "kept"),
    [
        ("r --- - -", []),
        ("+ --- - -", [PREPARE]),
        ("+ +-x - -", [PREPARE, ("train", [0], False)]),
        ("+ +x+ - -", [PREPARE, ("train", [0, 2], False)]),
        ("+ +x+ + -", [PREPARE, ("train", [0, 2], True)]),
    ],
)
def test_what_has_succeeded_before_the_first_cleared_task_is_kept(states, kept):
    assert kept_steps(tasks(states)) == kept


@pytest.mark.parametrize(
    ("states", "said"),
    [
        ("+ +++ + +", "No step was cleared"),
        ("- uuu u u", "`train` has to run again"),
        ("+ +-+ + -", "`train__results` has to run again"),
        ("+ +++ - +", "`check` has to run again"),
        ("x --- - -", "`prepare` has to run again"),
        ("+ xxx x -", "`train__results` has to run again"),
    ],
)
def test_a_clearing_after_which_the_run_could_not_succeed_is_refused(states, said):
    with pytest.raises(BadInputError, match=said):
        kept_steps(tasks(states))


def test_a_job_without_steps_keeps_nothing():
    assert kept_steps([]) == []
