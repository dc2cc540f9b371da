"""`run --keep`: a failed run's cluster stays for a while, still under its lease and its caps."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress

from mayfly.errors import MayflyError, StateError
from mayfly.lifecycle import pending_writes
from mayfly.lifecycle.pipeline import results
from mayfly.lifecycle.step.lookup import gang_of
from mayfly.state import heartbeats, store
from mayfly.state.leases import LeaseStore
from mayfly.targets.common.kubernetes import PodTarget
from mayfly.targets.registry import target_of

log = logging.getLogger(__name__)


def wait_for_keep_expiry(run: str, raise_if_stopped: Callable[[], None]) -> None:
    """Waits for as long as the run's cluster is kept for debugging."""
    leases = LeaseStore()
    lease = leases.get(run)
    if not (until := lease.kept_until) or not (cluster := lease.latest_cluster):
        return
    if not (isinstance(target := target_of(cluster.placement), PodTarget) and target.access(cluster).is_alive()):
        log.info("The cluster cannot be inspected, so it is not kept.")
        return
    log.warning(
        "The run has failed. Its cluster is kept until %s%s.\n"
        "Look inside with `mayfly %s %s`. End it with `mayfly down %s`.",
        f"{until.astimezone():%H:%M:%S %Z}",
        f", which is all that its {lease.limits.cap} allows" if until == lease.limits.destroy else "",
        "exec" if lease.ready_cluster else "kubeconfig",
        run,
        run,
    )
    with heartbeats.beating(run):
        while lease.kept_until:
            raise_if_stopped()
            time.sleep(2 * store.current().poll_seconds)
            with suppress(StateError):
                pending_writes.try_to_record(lease)
                lease = leases.get(run)
    with suppress(MayflyError):  # it only speeds up the destroy
        gang_of(results.most_telling(lease).key if lease.steps else run).release()
