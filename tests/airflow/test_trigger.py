"""The trigger beside other teams' triggers, and with less access than the workers have."""

import asyncio
import errno
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from airflow.sdk.exceptions import TaskDeferred

from mayfly import connections
from mayfly.airflow import trigger
from mayfly.airflow.operators import train
from mayfly.connections import Connection
from mayfly.errors import Reason, StateError
from mayfly.gang.kubernetes.api import ClusterApiError
from mayfly.gang.watch import AttemptResult, GangWatch
from mayfly.lifecycle.runtime import Runtime
from mayfly.state.leases import LeaseStore
from tests.support import make_lease, wait_for

pytestmark = pytest.mark.unit

FORBIDDEN = ClusterApiError(403, "pods is forbidden")


class Watch(GangWatch):
    """Each look takes the next answer: an error, or whether the gang has succeeded."""

    pause = 0

    def __init__(self, answers):
        self.answers, self.clock = iter(answers), lambda: 0
        self.__post_init__()

    def _look(self):
        if isinstance(answer := next(self.answers), Exception):
            raise answer
        return SimpleNamespace(succeeded=answer)

    def _nothing(self, *_):
        return None

    _narrate = _result_if_failed = _note_an_outage = _request_stop = _result_if_late = _follow = _nothing


def gang_with(answers):
    return SimpleNamespace(page=None, spec=SimpleNamespace(step_key="run"), watch=lambda *_: Watch(answers))


def event_after(monkeypatch, answers):
    monkeypatch.setattr(trigger, "SECONDS_FOR_A_FIRST_ANSWER", -1)
    monkeypatch.setattr(trigger, "current_gang", lambda _: gang_with(answers))
    LeaseStore().add(lease := make_lease())
    return trigger.watch_to_the_end(lease.run, threading.Event())


def test_a_trigger_that_never_reaches_the_cluster_hands_the_watch_back(monkeypatch):
    assert event_after(monkeypatch, [FORBIDDEN])["unreachable"] == "403 pods is forbidden"


def test_so_does_one_that_cannot_read_the_state_and_a_worker_that_cannot_either_defers_again(monkeypatch, tmp_path):
    monkeypatch.setattr(trigger, "SECONDS_FOR_A_FIRST_ANSWER", -1)
    monkeypatch.setenv("MAYFLY_STATE", str(tmp_path / "not mounted"))

    event = trigger.watch_to_the_end("run", threading.Event())

    assert "Mount it" in event["unreachable"]
    with pytest.raises(TaskDeferred):
        train.TrainOperator(task_id="train").trigger_reentry(
            {"ti": SimpleNamespace(dag_id="a", run_id="b", task_id="train", map_index=-1)}, event
        )


def resume_with(event, run, monkeypatch):
    """Defers a task for the run, and resumes it as Airflow does. Returns the run and result that it goes on with."""
    task, calls = train.TrainOperator(task_id="train"), []
    monkeypatch.setattr(task, "_reconcile", lambda run, _, result, __: calls.append((run, result)))
    with pytest.raises(TaskDeferred) as deferral:
        task._defer(run, trigger.GangTrigger(run))
    task.resume_execution(deferral.value.method_name, deferral.value.kwargs | {"event": event}, {})
    [call] = calls
    return call


@pytest.mark.parametrize(
    ("run", "event"),
    [
        ("run-r2", {"run": "run", "cause": None}),
        ("run-r2", {"run": "run", "cause": "rank 0 failed."}),
        ("run~tune~1", {"run": "run~tune~0", "cause": None}),
        ("run", {"run": "another", "cause": "403", "unreachable": "403"}),
        ("run", {"status": "success"}),
        ("run", "2026-01-02"),
        ("run", None),
    ],
)
def test_a_task_takes_no_result_from_another_triggers_event(monkeypatch, run, event):
    assert resume_with(event, run, monkeypatch) == (run, None)


def test_it_takes_the_result_of_its_own(monkeypatch):
    assert resume_with({"run": "run", "cause": None}, "run", monkeypatch) == ("run", AttemptResult(None))


def test_while_the_state_is_down_it_waits_for_its_own_run_and_not_for_the_events(monkeypatch, tmp_path):
    monkeypatch.setenv("MAYFLY_STATE", str(tmp_path / "not mounted"))
    context = {"ti": SimpleNamespace(dag_id="a", run_id="b", task_id="train", map_index=-1)}

    with pytest.raises(TaskDeferred) as deferral:
        train.TrainOperator(task_id="train").trigger_reentry(context, {"run": "another", "cause": None}, "run")

    assert (deferral.value.trigger.run_name, deferral.value.kwargs) == ("run", {"run": "run"})


def test_a_trigger_that_has_reached_it_sits_out_an_outage(monkeypatch):
    event = event_after(monkeypatch, [False, FORBIDDEN, FORBIDDEN, True])

    assert (event["cause"], event["unreachable"]) == (None, None)


def test_the_event_keeps_its_codes_where_a_worker_of_an_older_release_does_not_look(monkeypatch):
    result = AttemptResult("rank 1 failed.", "error", reason=Reason.SCRIPT_FAILED, rank=1)
    monkeypatch.setattr(Watch, "poll", lambda _: result)

    event = json.loads(json.dumps(event_after(monkeypatch, [])))

    assert set(event["ending"]) == {"cause", "blame", "silent_nodes", "had_started", "turned_away", "may_pass"}
    assert trigger.result_in(event).failure == result.failure


@pytest.mark.parametrize(
    ("cause", "reason", "rank"),
    [
        ("rank 3 failed.", "other", 3),
        ("the run was stopped in time to stay within its max_cost ($4).", "max_cost", None),
    ],
)
def test_an_event_of_a_released_triggerer_gets_its_codes_from_the_wording(cause, reason, rank):
    result = trigger.result_in({"run": "run", "cause": cause})

    assert (result.cause, result.reason, result.rank) == (cause, reason, rank)


def test_a_lack_of_open_files_on_this_machine_does_not_end_a_healthy_run(monkeypatch):
    event = event_after(monkeypatch, [False, OSError(errno.EMFILE, "Too many open files"), True])

    assert (event["cause"], event["unreachable"]) == (None, None)


def test_a_watch_takes_up_a_connection_that_was_renewed():
    passwords = iter(["old", "new"])

    def answers():
        while True:
            yield connections.get("cluster").password == "new" or ClusterApiError(401, "expired")

    with connections.using_source(lambda name: Connection(name, password=next(passwords))):
        watch = Watch(answers())
        assert (watch.poll(), watch.poll().cause) == (None, None)


def test_a_worker_that_reaches_the_cluster_keeps_the_watch_and_says_why(caplog):
    ending = train.TrainOperator(task_id="train")._follow("403", gang_with([False, False, True]), Runtime())

    assert ending.cause is None
    assert "The triggerer cannot watch the gang, so this task keeps its worker: 403" in caplog.text


def test_after_an_outage_for_both_the_worker_defers_again():
    gang = gang_with([FORBIDDEN, FORBIDDEN, False])

    assert train.TrainOperator(task_id="train")._follow("403", gang, Runtime()) is None


def test_triggers_that_wait_for_the_state_leave_the_loops_threads_free_and_end_with_a_cancel(monkeypatch):
    waiting = set()

    def without_a_state(*_):
        waiting.add(threading.current_thread())
        raise StateError("It is down.")

    monkeypatch.setattr(LeaseStore, "get", without_a_state)

    async def beside_three_triggers():
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
        triggers = [asyncio.create_task(anext(trigger.GangTrigger(f"run-{each}").run())) for each in range(3)]
        await asyncio.sleep(0)
        await asyncio.wait_for(asyncio.to_thread(wait_for, lambda: len(waiting) == 3, "the triggers"), 60)
        for each in triggers:
            each.cancel()

    asyncio.run(beside_three_triggers())

    wait_for(lambda: not any(each.is_alive() for each in waiting), "their threads to end", 60)
