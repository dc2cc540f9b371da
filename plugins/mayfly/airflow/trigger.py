"""The trigger that watches a gang in Airflow's triggerer while the `train` task is deferred."""

import asyncio
import logging
import threading
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import asdict
from functools import partial
from typing import Any, TypeVar

from airflow.sdk import conf
from airflow.triggers.base import BaseTrigger, TriggerEvent

from mayfly import alerts
from mayfly.airflow import trial_tasks
from mayfly.airflow.connections import in_airflow
from mayfly.airflow.task_context import alert_on_refused_login
from mayfly.causes import Cause, describe
from mayfly.errors import StateError
from mayfly.gang.watch import AttemptResult, GangWatch
from mayfly.lease import Lease
from mayfly.lifecycle.request import RunRequestFile
from mayfly.lifecycle.step.lookup import current_gang
from mayfly.names import StepKey
from mayfly.state import heartbeats
from mayfly.state.leases import LeaseStore
from mayfly.util import files

log = logging.getLogger(__name__)

Result = TypeVar("Result")

SECONDS_FOR_A_FIRST_ANSWER = 60
_STORED_PATH = "mayfly.airflow.tasks.train.GangTrigger"  # a triggerer of any release can import this
_SECONDS_BETWEEN_TRIES = 10


def watch_to_the_end(
    run: str, stop: threading.Event, needs_a_worker: Callable[[], bool] = lambda: False
) -> dict[str, Any]:
    """
    Watches the gang until its attempt ends or `stop` is set, and returns the trigger's event.

    If the event's `unreachable` is set, this process never saw the gang, and a worker should try instead.

    :param needs_a_worker: Returns whether the task has something to do while its gang goes on.
    """
    page, result, unreachable = None, None, None
    watch: GangWatch[Any] | None = None
    try:
        files.ensure_a_temporary_folder()
        lease = _wait_for_lease(run, stop)
        gang = current_gang(lease)
        watch, page, began = gang.watch(), gang.page, time.monotonic()
        watch.on_idle_gpus = partial(alerts.notify_idle_gpus, run)
        with in_airflow(RunRequestFile.of(lease)), alert_on_refused_login(run), heartbeats.beating(run, at_once=False):
            while (result := watch.poll()) is None and not stop.wait(watch.pause):
                if not watch.has_answered and time.monotonic() > began + SECONDS_FOR_A_FIRST_ANSWER:
                    unreachable = watch.failure_to_answer
                    break
                if needs_a_worker():
                    return {"run": run, "waited": True, "page": page}
    except Exception as error:
        result = AttemptResult(describe(error))
        unreachable = None if watch and watch.has_answered else result.cause
    result = result or AttemptResult(unreachable or "the watch was stopped.")
    fields = asdict(result)
    codes = {key: fields.pop(key) for key in ("reason", "rank")}  # separate, as an older worker refuses unknown fields
    faulty_nodes = fields.pop("faulty_nodes")
    return {
        "run": run,
        "cause": result.cause,
        "ending": fields,
        "codes": codes,
        "faulty_nodes": faulty_nodes,
        "page": page,
        "unreachable": unreachable,
    }


def result_in(event: dict[str, Any]) -> AttemptResult | None:
    """Returns the result in an event from any release's trigger, or None if the trigger could not watch the gang."""
    if event.get("unreachable"):
        return None
    codes = event.get("codes") or Cause.from_uncoded(event["cause"] or "").model_dump(include={"reason", "rank"})
    ending = event.get("ending", {"cause": event["cause"]})
    return AttemptResult(**ending, **codes, faulty_nodes=event.get("faulty_nodes", []))


def _wait_for_lease(run: str, stop: threading.Event) -> Lease:
    """Returns the run's lease, retrying for a while if the state cannot be read."""
    deadline, has_warned = time.monotonic() + SECONDS_FOR_A_FIRST_ANSWER, False
    while True:
        try:
            return LeaseStore().get(run)
        except StateError as error:
            if not has_warned:
                has_warned = True
                log.warning("%s\nTraining continues, but is not being watched.", error)
            if time.monotonic() > deadline or stop.wait(_SECONDS_BETWEEN_TRIES):
                raise


_SCHEDULER_LAG_SECONDS = 3


class GangTrigger(BaseTrigger):
    """
    Fires when the gang's current attempt has ended.

    :param run_name: The run to watch, or the key of its step or trial. The trigger finds the cluster itself, because
        Airflow stores a trigger's arguments in clear text.
    """

    def __init__(self, run_name: str) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.run_name = run_name

    def serialize(self) -> tuple[str, dict[str, Any]]:
        return _STORED_PATH, {"run_name": self.run_name}

    async def run(self) -> AsyncIterator[TriggerEvent]:
        stop = threading.Event()
        yield TriggerEvent(
            await in_a_thread(partial(watch_to_the_end, self.run_name, stop, self._has_an_orphan), stop.set)
        )

    def _has_an_orphan(self) -> bool:
        """Returns whether another trial of this sweep has lost its task, as by a mark, and its gang may train on."""
        if (key := StepKey.parse(self.run_name)).trial is None:
            return False
        try:
            return trial_tasks.one_has_ended(
                self.task_instance, lambda: LeaseStore().get(key.run).steps[key.step].running
            )
        except Exception as error:  # an outage of Airflow or of the state must not end this trial
            log.debug("Could not look at the other trials: %s", describe(error))
            return False


async def in_a_thread(work: Callable[[], Result], stop: Callable[[], None]) -> Result:
    """Does a trigger's blocking work, and returns its result as soon as the task can be resumed."""
    # A worker may report the deferral as late as its next heartbeat. If the task has resumed by then, the
    # scheduler takes that report for the end of the resumed task, and fails it.
    not_before = time.monotonic() + conf.getint("workers", "min_heartbeat_interval") + _SCHEDULER_LAG_SECONDS
    # A thread of its own: the loop's pool is small, and every trigger and Airflow's logging share it.
    thread = ThreadPoolExecutor(1)
    try:
        result = await asyncio.wrap_future(thread.submit(copy_context().run, work))
    finally:
        stop()
        thread.shutdown(wait=False)
    await asyncio.sleep(max(0, not_before - time.monotonic()))
    return result
