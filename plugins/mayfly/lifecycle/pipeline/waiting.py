"""Waits for a named step's turn or nodes in place of its task, so that no worker is held."""

import threading
from collections.abc import Callable, Collection
from datetime import datetime

from mayfly.lease import Lease
from mayfly.lifecycle.pipeline import nodes
from mayfly.lifecycle.runtime import Runtime
from mayfly.names import StepKey
from mayfly.state import heartbeats, store
from mayfly.state.leases import LeaseStore

_last_read: dict[str, tuple[datetime, Lease]] = {}
_reading = threading.Lock()


def wait(key: StepKey, runtime: Runtime, needs_a_look: Callable[[Collection[int]], bool]) -> None:
    """
    Returns when `advance` has something to do.

    :param needs_a_look: Takes the trials that have their turn, and returns whether one of their tasks is in trouble.
    """
    whole, trial = LeaseStore().get(key.run), key.trial or 0
    if trial not in whole.steps[key.step].queued:
        # Only here: trials that queue behind a paused DAG must not keep the reaper from its idle cluster.
        with heartbeats.beating(key.run, at_once=False):
            nodes.wait_for_nodes(key, runtime, lambda lease: needs_a_look(lease.steps[key.step].running))
    while trial in (state := whole.steps[key.step]).queued and not (whole.is_stopping or needs_a_look(state.running)):
        runtime.raise_if_stopped()
        runtime.clock.sleep(store.current().poll_seconds)
        whole = _shared_lease(key.run, runtime)


def _shared_lease(run: str, runtime: Runtime) -> Lease:
    """Returns a lease that was read a moment ago, so that all the waiting trials cost no more calls than one."""
    with _reading:
        at, pause = runtime.clock.now(), store.current().poll_seconds
        for stale in [name for name, (read_at, _) in _last_read.items() if (at - read_at).total_seconds() >= pause]:
            del _last_read[stale]
        if run not in _last_read:
            _last_read[run] = at, LeaseStore().get(run)
        return _last_read[run][1]
