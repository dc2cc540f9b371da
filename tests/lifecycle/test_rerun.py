"""Which results a run takes from the earlier one when only some of its tasks were cleared."""

from contextlib import closing

import pytest

from mayfly.errors import BadInputError
from mayfly.lifecycle.pipeline.rerun import KeptStep, sources_of
from mayfly.state.leases import LeaseStore
from tests.support.model_steps import STEPS, SteppedWorld

pytestmark = pytest.mark.unit

SWEEP = STEPS[1] | {"matrix": {"N": ["0", "1"]}, "max_parallel": 2}


@pytest.fixture
def world():
    with closing(SteppedWorld()) as world:
        yield world


def kept(*has_succeeded):
    return [KeptStep("train", dict(enumerate(has_succeeded)), is_whole=False)]


def test_a_failed_trial_is_kept_only_where_the_sweep_can_succeed_without_it(world):
    lease = world.to_the_end(world.add_steps([SWEEP]), lambda key: "succeeded" if key.trial else "failed")
    without_best = world.add_steps([{key: x for key, x in SWEEP.items() if key != "best"}]).job
    with_more = world.add_steps([SWEEP | {"matrix": {"N": ["0", "1", "2"]}}]).job

    assert [each.outcome for each in sources_of(kept(False, True), lease.job, [lease])] == ["failed", "success"]
    for job, tasks, said in [
        (without_best, kept(False), "cannot succeed unless trial 0"),
        (lease.job, kept(True), "Trial 0 of `train` has another state in Airflow"),
        (with_more, kept(False), "their trials have changed"),
    ]:
        with pytest.raises(BadInputError, match=said):
            sources_of(tasks, job, [lease])


def test_a_trial_that_was_cut_short_is_not_kept_since_it_might_have_been_the_best(world):
    run = world.add_steps([SWEEP])
    world.until(run, lambda: world.gang("train", 0) and world.gang("train", 1))
    world.wait_for(world.stop(run, "there", saving=True))
    lease = LeaseStore().get(run.name)

    with pytest.raises(BadInputError, match="Trial 0 of `train` has not run to its end"):
        sources_of(kept(False), lease.job, [lease])
