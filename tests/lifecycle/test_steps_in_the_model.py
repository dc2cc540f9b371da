"""Named steps and sweeps with the real lifecycle, in a cloud and a time that the test controls."""

import itertools
import os
from contextlib import closing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mayfly.lifecycle.cluster import provision
from mayfly.lifecycle.record import RunRecord
from mayfly.state.leases import LeaseStore
from tests.support.model_cloud import HOUR, MINUTE, USD_PER_HOUR
from tests.support.model_steps import STEPS, USD_PER_NODE_HOUR, SteppedWorld

pytestmark = pytest.mark.unit

WHOLE = [("prepare", None), *(("train", trial) for trial in range(4)), ("evaluate", None)]
WITHOUT_BEST = [{"name": "train", "matrix": {"N": ["0", "1", "2"]}, "max_parallel": 2}, {"name": "evaluate"}]
BASE = USD_PER_HOUR - USD_PER_NODE_HOUR


@pytest.fixture
def world():
    with closing(SteppedWorld()) as world:
        yield world
        world.check()


def sweep(trials, **keys):
    return STEPS[1] | {"matrix": {"N": list(map(str, range(trials)))}, "max_parallel": trials} | keys


def into_the_sweep(world, run):
    world.until(run, lambda: world.gang("prepare"))
    world.cloud.end(world.gang("prepare"), "succeeded")
    world.until(run, lambda: world.gang("train", 0) and world.gang("train", 1))


def outcomes(lease):
    steps = RunRecord.of(lease).steps
    return {each.name: [trial.outcome for trial in each.trials] or each.outcome for each in steps}


def test_steps_run_in_order_on_one_cluster_and_the_best_trial_stands_for_the_sweep(world):
    lease = world.to_the_end(world.add_steps())

    assert world.launched() == [(*each, "east") for each in WHOLE]
    assert (lease.outcome, [each.state for each in lease.clusters]) == ("success", ["gone"])
    sweep = RunRecord.of(lease).steps[1]
    assert (sweep.best_trial, sweep.metrics, [each.rank for each in sweep.trials]) == (1, {"loss": 0.2}, [3, 1, 4, 2])


@pytest.mark.parametrize("order", [(0, 2, 1), (2, 1, 0)])
def test_the_lowest_trials_get_the_first_turns_whichever_task_is_quickest(world, order):
    run = world.add_steps([sweep(3, max_parallel=2)])
    run.groups[0] = [run.groups[0][each] for each in order]

    world.until(run, lambda: len(world.cloud.live()) == 2)

    assert sorted(key.trial for key, _ in world.cloud.live()) == [0, 1]


def test_a_failed_step_skips_the_rest_and_the_cluster_goes(world):
    lease = world.to_the_end(world.add_steps(), lambda key: "failed")

    assert lease.cause.startswith("prepare: rank 0 failed")
    assert outcomes(lease) == {"prepare": "failed", "train": ["skipped"] * 4, "evaluate": "skipped"}
    assert (len(world.launched()), world.cloud.ours, lease.reason) == (1, [], "script_failed")


@pytest.mark.slow
def test_a_failed_trial_is_reported_and_the_best_of_the_others_wins(world):
    lease = world.to_the_end(world.add_steps(), lambda key: "failed" if key.trial == 1 else "succeeded")

    assert (lease.outcome, lease.steps["train"].best) == ("success", 3)
    assert outcomes(lease)["train"] == ["success", "failed", "success", "success"]


@pytest.mark.slow
def test_without_best_one_failed_trial_fails_the_sweep_after_all_have_run(world):
    lease = world.to_the_end(world.add_steps(WITHOUT_BEST), lambda key: "failed" if key.trial == 0 else "succeeded")

    assert outcomes(lease) == {"train": ["failed", "success", "success"], "evaluate": "skipped"}
    assert lease.cause.startswith("train: trial 0 (N=0): rank 0 failed")
    assert lease.cause.endswith("1 of 3 trials have failed: trial 0.")


@pytest.mark.slow
def test_a_best_metric_that_no_trial_reports_fails_the_run(world):
    lease = world.to_the_end(world.add_steps([STEPS[1] | {"best": {"min": "los"}}, STEPS[2]]))

    assert lease.cause == "train: best: no trial that has succeeded reports a finite los. Did you mean `loss`?"
    assert (lease.outcome, outcomes(lease)["evaluate"]) == ("failed", "skipped")


def test_a_trial_that_misses_the_gate_cannot_be_the_best(world):
    lease = world.to_the_end(world.add_steps([STEPS[1] | {"gate": {"metric": "loss", "min": 0.3}}]))

    assert (lease.outcome, lease.steps["train"].best, lease.step.metrics) == ("success", 3, {"loss": 0.4})


@pytest.mark.slow
def test_a_preempted_trial_waits_for_anothers_node_and_disturbs_nobody(world):
    run = world.add_steps(accounts=("east", "west"))
    into_the_sweep(world, run)
    other, world.cloud.capacity["east"] = world.gang("train", 1), 1

    world.cloud.end(world.gang("train", 0), "preempted")
    for _ in range(20):
        world.go_on(run, 10 * MINUTE)

    assert world.cloud.live() == [(run.groups[1][1], other)]
    assert world.to_the_end(run).outcome == "success"
    assert sorted(world.launched()[1:-1]) == [("train", trial, "east") for trial in (0, 0, 1, 2, 3)]


def test_a_failover_keeps_the_finished_steps_and_trials(world):
    run = world.add_steps(accounts=("east", "west"))
    into_the_sweep(world, run)
    world.cloud.capacity["east"] = 0

    world.cloud.end(world.gang("train", 0), "succeeded")
    world.cloud.end(world.gang("train", 1), "preempted")
    lease = world.to_the_end(run, seconds=MINUTE)

    assert (lease.outcome, [each.state for each in lease.clusters]) == ("success", ["gone", "gone"])
    moved = sorted(each[:2] for each in world.launched() if each[2] == "west")
    assert moved == [("evaluate", None), ("train", 1), ("train", 2), ("train", 3)]


@pytest.mark.slow
def test_a_sweep_for_which_no_placement_has_nodes_fails_without_a_cluster_for_each_trial(world):
    world.cloud.capacity["east"] = 0

    lease = world.to_the_end(world.add_steps(STEPS[1:]), seconds=MINUTE)

    assert (lease.reason, len(lease.clusters), world.launched(), world.cloud.ours) == ("no_cluster", 1, [], [])


@pytest.mark.slow
def test_a_trial_whose_task_is_gone_is_ended_by_one_that_waits(world):
    run = world.add_steps()
    into_the_sweep(world, run)
    orphan = world.gang("train", 0)

    run.kill(run.groups[1][0], retried=False)
    world.until(run, lambda: world.gang("train", 2))

    assert orphan.state == "stopped"
    lease = world.to_the_end(run)
    assert (lease.outcome, RunRecord.of(lease).steps[1].trials[0].reason) == ("success", "task_killed")


def test_a_trial_whose_task_is_gone_is_ended_by_one_that_trains(world):
    run = world.add_steps([sweep(2)])
    world.until(run, lambda: world.gang("train", 0) and world.gang("train", 1))
    orphan = world.gang("train", 1)

    run.kill(run.groups[0][1], retried=False)
    world.until(run, lambda: orphan.state == "stopped")

    assert outcomes(world.to_the_end(run)) == {"train": ["success", "failed"]}
    assert len(world.launched()) == 2


def test_a_trial_whose_task_is_gone_gives_its_node_to_one_that_waits_for_it(world):
    world.cloud.capacity["east"] = 1
    run = world.add_steps([sweep(2)])
    world.until(run, world.cloud.live)
    world.go_on(run, MINUTE)
    [(key, orphan)] = world.cloud.live()

    run.kill(key, retried=False)
    world.until(run, lambda: world.gang("train", 1 - key.trial))

    assert (orphan.state, world.to_the_end(run).outcome) == ("stopped", "success")


def test_trials_that_each_get_a_part_of_their_nodes_give_the_cluster_up(world):
    world.cloud.capacity["east"], world.cloud.half_places = 1, True
    run = world.add_steps([sweep(2, num_nodes=2)])
    run.seconds_to_resume = 10

    world.until(run, lambda: not run.task, 20)

    assert (LeaseStore().get(run.name).reason, world.launched(), world.cloud.ours) == ("no_cluster", [], [])


def test_a_cancel_during_a_failover_is_no_success_although_a_trial_has_succeeded(world, monkeypatch):
    def cancel_first(run, *arguments):
        LeaseStore().request_cancel(run, "cancelled with Ctrl-C")
        mark(run, *arguments)

    run, mark = world.add_steps([sweep(3, max_parallel=1)], accounts=("east", "west")), provision.mark_cluster
    world.until(run, lambda: world.gang("train", 0))
    monkeypatch.setattr(provision, "mark_cluster", cancel_first)
    world.cloud.capacity["east"] = 0

    lease = world.to_the_end(run, seconds=2 * MINUTE)

    assert (lease.outcome, lease.reason, outcomes(lease)["train"][0]) == ("failed", "cancelled", "success")


def test_trials_that_wait_for_anothers_node_cost_nothing(world):
    world.cloud.capacity["east"] = 1
    run = world.add_steps([sweep(3)])
    world.until(run, world.cloud.live)
    for _ in range(10):
        world.go_on(run, 2 * MINUTE)

    assert LeaseStore().get(run.name).ready_cluster.price_now == USD_PER_HOUR


@pytest.mark.slow
def test_a_trial_gets_the_money_that_the_others_have_left(world):
    run = world.add_steps([sweep(4)], max_cost=200)
    world.until(run, lambda: len(world.cloud.live()) == 4)
    for trial in range(3):
        world.cloud.end(world.gang("train", trial), "failed")

    world.until(run, lambda: not run.task, 5 * MINUTE)

    assert world.launched().count(("train", 3, "east")) == 2
    assert 185 < LeaseStore().get(run.name).cost <= 200


def test_nodes_count_only_while_a_step_has_them(world):
    run = world.add_steps()
    world.until(run, lambda: world.gang("prepare"))
    world.go_on(run, 2 * HOUR)
    into_the_sweep(world, run)
    assert LeaseStore().get(run.name).ready_cluster.price_now == BASE + 2 * USD_PER_NODE_HOUR
    world.go_on(run, HOUR)

    record = RunRecord.of(world.to_the_end(run, seconds=1))

    assert record.estimated_cost_usd == pytest.approx(3 * BASE + 4 * USD_PER_NODE_HOUR, abs=0.2)
    costs = [each.estimated_cost_usd for each in (record.steps[0], *record.steps[1].trials)]
    assert costs == pytest.approx([2 * USD_PER_HOUR, *[USD_PER_NODE_HOUR + BASE / 2] * 2, 0, 0], abs=0.1)


def test_max_cost_holds_for_the_whole_run_and_gives_a_cheap_step_longer(world):
    run = world.add_steps(max_cost=100)
    world.until(run, lambda: world.gang("prepare"))
    world.go_on(run, 7 * HOUR)  # the sweep's price would allow 5.6
    into_the_sweep(world, run)

    world.until(run, lambda: not run.task, MINUTE)

    lease = LeaseStore().get(run.name)
    assert (lease.outcome, lease.reason) == ("failed", "max_cost")
    assert 90 < lease.cost <= 100


def test_the_reaper_spares_a_sweep_that_trains_and_ends_it_once_it_idles(world):
    run = world.add_steps()
    into_the_sweep(world, run)
    world.kill_all()
    world.pass_time(HOUR)
    world.cloud.end(world.gang("train", 0), "succeeded")
    assert [each.action for each in world.sweep().findings] == ["spared"]

    world.cloud.end(world.gang("train", 1), "succeeded")
    world.sweep()

    lease = LeaseStore().get(run.name)
    assert (lease.outcome, lease.closed, world.cloud.ours) == ("failed", True, [])
    assert outcomes(lease)["train"] == ["success", "success", "skipped", "skipped"]


def test_a_cancel_in_the_last_sweep_is_no_success_although_a_trial_has_succeeded(world):
    run = world.add_steps(STEPS[:2])
    into_the_sweep(world, run)
    world.cloud.end(world.gang("train", 1), "succeeded")
    world.until(run, lambda: world.gang("train", 2))

    world.wait_for(world.stop(run, "there", saving=True))

    lease = LeaseStore().get(run.name)
    assert (lease.outcome, lease.reason, world.cloud.ours) == ("failed", "cancelled", [])
    assert outcomes(lease)["train"] == ["failed", "success", "failed", "skipped"]


@pytest.mark.slow
@pytest.mark.faults
@pytest.mark.parametrize("task", [(0, 0), (1, 1), (2, 0)], ids=["a step", "a trial", "a sweep's end"])
@pytest.mark.parametrize("retried", [True, False], ids=["retried", "for good"])
def test_a_task_can_be_killed_at_every_point(task, retried):
    for effects in itertools.count(0, 3):
        with closing(SteppedWorld()) as world:
            run = world.add_steps()
            victim, left = run.groups[task[0]][task[1]], effects
            while victim not in run.inner and left >= 0:
                run.start_what_is_due()
                for process in world.scheduler.alive:
                    is_the_victim = process is run.workers.get(victim)
                    world.scheduler.advance(process, 1 if is_the_victim else 1000)
                    left -= is_the_victim
                for _, gang in world.cloud.live():
                    world.cloud.end(gang, "succeeded")
                world.scheduler.move_the_clock(0.01)
            if victim in run.inner:
                break
            run.kill(victim, retried=retried)

            lease = world.to_the_end(run)

            world.check()
            assert lease.closed, effects
            assert lease.outcome == ("success" if retried or task == (1, 1) else "failed"), (effects, lease.cause)
            assert len(set(world.launched())) == len(world.launched()), effects
    assert effects > 6


MOVES = st.one_of(
    st.tuples(st.just("go on"), st.sampled_from([2, 30, 15 * MINUTE])),
    st.tuples(st.just("a few effects"), st.integers(0, 5), st.integers(1, 60)),
    st.tuples(st.just("end"), st.integers(0, 1), st.sampled_from(["succeeded", "succeeded", "failed", "preempted"])),
    st.tuples(st.just("kill"), st.integers(0, 3), st.booleans()),
    st.tuples(st.just("capacity"), st.sampled_from(["east", "west"]), st.integers(0, 2)),
    st.tuples(st.sampled_from(["sweep", "kill airflow", "cancel", "next gang", "next gang"])),
)


def make_a_move(world, run, kind, *details):
    live, processes = world.cloud.live(), world.scheduler.alive
    if kind == "go on":
        world.go_on(run, *details)
    elif kind == "next gang":
        for _, gang in live[:1]:
            world.cloud.end(gang, "succeeded")
        for _ in range(4):
            world.go_on(run)
    elif kind == "a few effects":
        run.start_what_is_due()
        for process in processes and [processes[details[0] % len(processes)]]:
            world.scheduler.advance(process, details[1])
    elif kind == "end" and live:
        world.cloud.end(live[details[0] % len(live)][1], details[1])
    elif kind == "kill" and (due := run.due()):
        run.kill(due[details[0] % len(due)], retried=details[1])
    elif kind == "capacity":
        world.cloud.capacity[details[0]] = details[1]
    elif kind == "kill airflow":
        for task in list(run.workers):
            run.kill(task, retried=True)
        world.pass_time(20 * MINUTE)
    elif kind == "sweep":
        world.sweep()
    elif kind == "cancel" and LeaseStore().find(run.name):
        world.stop(run, "there", saving=True)
    world.check()


@pytest.mark.slow
@pytest.mark.faults
@settings(max_examples=int(os.environ.get("MAYFLY_MODEL_EXAMPLES", "40")))
@given(st.sampled_from([STEPS, STEPS[1:], WITHOUT_BEST]), st.lists(MOVES, min_size=5, max_size=30), st.booleans())
def test_no_history_leaks_lies_repeats_work_or_gets_stuck(steps, moves, airflow_comes_back):
    with closing(SteppedWorld()) as world:
        run = world.add_steps(steps, accounts=("east", "west"))
        world.until(run, world.cloud.live)
        for move in moves:
            make_a_move(world, run, *move)
        if airflow_comes_back:
            assert world.to_the_end(run, seconds=2 * MINUTE).closed
        world.check_that_nothing_leaks()
