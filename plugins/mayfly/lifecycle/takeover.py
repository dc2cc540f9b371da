"""Ending a run in place of its DAG, which may be dead, paused or still at work. The steps are the DAG's own."""

import logging
from collections.abc import Callable
from contextlib import suppress

from tenacity import Retrying, retry_if_exception_type, stop_after_attempt, wait_exponential

from mayfly.errors import MayflyError, StoppedError
from mayfly.gang.api import API_ERRORS
from mayfly.gang.watch import Ending
from mayfly.lease import Lease
from mayfly.lifecycle import phases, removal, verdict
from mayfly.lifecycle.collecting import collect
from mayfly.lifecycle.handoff import Handoff
from mayfly.lifecycle.training import Training
from mayfly.records import now
from mayfly.stacks import Engine
from mayfly.state.leases import LeaseStore

log = logging.getLogger(__name__)


def begin(run: str, why: str, *, saving: bool = True, unless: Callable[[Lease], bool] = lambda _: False) -> bool:
    """From here on the run creates nothing. `unless` is asked under the lease's lock, and can call it off."""
    store = LeaseStore()
    ending = _how_training_ended(store.get(run)) if saving else None
    with store.edit(run) as lease:
        if lease.closed or unless(lease):
            return False
        if ending and not (train := lease.phases["train"]).ended:
            train.ended, train.error = now(), ending.cause
        lease.taken_over, lease.ending, lease.keep = lease.taken_over or why, True, None
        if not any(lease.phases[name].error for name in phases.BEFORE_THE_CLEAN_UP if name in lease.phases):
            lease.cancelled = lease.cancelled or why
    return True


def finish(run: str, engine: Engine, *, saving: bool = True) -> Lease:
    """Returns the closed lease. A run whose ranks had all succeeded, and whose files check out, is green."""
    lease = LeaseStore().get(run)
    was_tried = "collect" in lease.phases and lease.phases["collect"].ended
    if saving and "train" in lease.phases and not lease.completed("collect") and (lease.ready_cluster or not was_tried):
        _save_what_can_be_saved(run, engine)
    with phases.recorded(run, "destroy"):
        removal.destroy(run, engine)
    return verdict.decide(run, None, may_retry=now() < lease.deadline)


def forget_secrets(lease: Lease) -> None:
    """Those that `mayfly run` left for the run, unless it was cleared and a later round needs them."""
    if not any(each.owner == lease.owner for each in LeaseStore().open(lambda _: None)):
        Handoff(lease.owner.dag_id, lease.owner.dag_run_id).forget_secrets()


def _how_training_ended(lease: Lease) -> Ending | None:
    """If it has, and nobody has noted that."""
    if lease.ready_cluster and "train" in lease.phases and not lease.phases["train"].ended:
        with suppress(MayflyError, *API_ERRORS):
            status = Training(lease.run).gang.status()
            if status.succeeded or (status.cause() and not lease.ending):
                return Ending(None if status.succeeded else status.cause())
    return None


def _save_what_can_be_saved(run: str, engine: Engine) -> None:
    patiently = Retrying(
        retry=retry_if_exception_type(API_ERRORS), stop=stop_after_attempt(3), wait=wait_exponential(2), reraise=True
    )
    try:
        with phases.recorded(run, "collect"):
            patiently(collect, run, engine.raise_if_stopped)
    except StoppedError:
        raise
    except Exception as error:  # nothing may keep the cluster from its destroy
        log.warning("Not all the work of %s was saved: %s", run, phases.describe(error))
