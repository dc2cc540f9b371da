"""
The work of the `destroy` task, which the commands and the reaper share. It ends only when the target says "not found".
"""

import logging
import threading
from contextlib import ExitStack, suppress
from datetime import timedelta
from functools import partial

from mayfly.cluster import Cluster
from mayfly.errors import BusyError, LeakError, MachineError, StackError, UnreachableError
from mayfly.lease import Lease
from mayfly.lifecycle import pending_writes
from mayfly.lifecycle.cluster import own_stack
from mayfly.records import now
from mayfly.stacks import Engine, StackSpec
from mayfly.state import locks
from mayfly.state.leases import LeaseStore
from mayfly.state.scan_scopes import Recheck
from mayfly.state.stacks import PROJECT, StackFile
from mayfly.targets.base import owner_host
from mayfly.targets.registry import target_of
from mayfly.util import background

log = logging.getLogger(__name__)

SECONDS_FOR_PULUMI_ALONE = 90
_RECHECK_PERIOD = timedelta(hours=3)  # Pulumi's providers give up on a create after 2 hours
# Each Pulumi takes hundreds of MB, and a sweep may end many runs at once. One that gets no turn deletes by name.
_pulumi_turns, _SECONDS_FOR_A_TURN = threading.Semaphore(4), 60


def destroy(run: str, engine: Engine) -> None:
    """Destroys every cluster that the run holds. It is safe to repeat, and to call from several processes at once."""
    with LeaseStore().edit(run) as lease:
        lease.begin_teardown()
    require_this_machine(lease)
    if lease.holds_a_cluster:
        with ExitStack() as stack:
            # A create that cannot be told to stop would keep its lock for as long as it waits for nodes.
            with suppress(BusyError):
                stack.enter_context(locks.lock(run, engine.raise_if_stopped, wait=not pending_writes.are_in_use()))
            pending_writes.raise_if_lease_changed(run)
            destroy_clusters(run, engine)


def owner_host_of(lease: Lease) -> str | None:
    """Returns the only machine that can destroy the run's cluster, or None if this one can."""
    held = (each for each in lease.clusters if each.may_exist)
    return next(filter(None, (owner_host(each.provider_data) for each in held)), None)


def require_this_machine(lease: Lease) -> None:
    """Raises UnreachableError if only another machine can destroy the run's cluster."""
    if where := owner_host_of(lease):
        raise UnreachableError(
            f"The cluster of {lease.run} is on {where}, and can be ended only there. If that machine is gone for good, "
            f"delete leases/open/{lease.run}.json from Mayfly's state."
        )


def destroy_clusters(run: str, engine: Engine) -> None:
    """Destroys the run's clusters, and records them as gone. The caller must hold the run's lock."""
    store = LeaseStore()
    for index, cluster in enumerate(store.get(run).clusters):
        if cluster.may_exist:
            is_settled = own_stack.is_confirmed_by_a_person(cluster) and not own_stack.can_ask_the_cloud(cluster)
            destroy_cluster(cluster, engine)
            if cluster.state == "creating" and not is_settled:
                Recheck(run=run, cluster=cluster, until=now() + _RECHECK_PERIOD).save()
            with store.edit(run) as lease:
                lease.clusters[index].mark_gone(now())


def destroy_cluster(cluster: Cluster, engine: Engine) -> None:
    """
    Destroys one cluster, and raises LeakError unless it is confirmed to be gone.

    The caller must hold the lock of the cluster or of its run.
    """
    stack = StackFile.of(cluster)
    engine.end_leftovers(cluster.name)
    if own_stack.can_ask_the_cloud(cluster):
        _delete_and_confirm(cluster, stack, engine)
    own_stack.destroy(cluster, engine)
    stack.discard()
    log.info("%s is gone.", cluster.name)


def _delete_and_confirm(cluster: Cluster, stack: StackFile, engine: Engine) -> None:
    target = target_of(cluster.placement)
    try:
        stack.fetch()
        if stack.exists and target.program(cluster).deletes:
            _let_pulumi_destroy(cluster, engine)
    except (StackError, MachineError, UnreachableError, OSError) as error:
        log.warning("%s", error)
    finally:
        engine.end_leftovers(cluster.name, patiently=False)  # the plugins of a CLI that was killed just now
        # A killed create leaves no trace in the state, and a broken state must not keep a cluster alive.
        if still_there := target.exists(cluster):
            if target.program(cluster).deletes:
                log.warning("Pulumi has not removed %s. Deleting it by name.", cluster.name)
            else:
                log.info("Deleting %s", cluster.name)
            target.delete(cluster)
    if still_there and target.exists(cluster):
        raise LeakError(f"{cluster.name} is still there after its destroy. `mayfly reap` tries again.")


def _let_pulumi_destroy(cluster: Cluster, engine: Engine) -> None:
    """
    Runs Pulumi's destroy, and also deletes through the target if that takes long.

    Pulumi's providers wait an hour for a cloud that does not answer, where our own calls fail and say so.
    """
    target = target_of(cluster.placement)
    if own_stack.is_used(cluster):
        stack = own_stack.spec_for_a_destroy(cluster)
    else:
        stack = StackSpec(cluster.name, PROJECT, env=target.program(cluster).environment())
    pulumi = background.BackgroundCall(partial(_destroy_stack, stack, engine))
    if not pulumi.ends_within(SECONDS_FOR_PULUMI_ALONE):
        log.info("The delete of %s is taking long. Asking its target directly too.", cluster.name)
        target.delete(cluster)
    if pulumi.ends_within(SECONDS_FOR_PULUMI_ALONE / 4):  # or else it is killed
        pulumi.result()


def _destroy_stack(stack: StackSpec, engine: Engine) -> None:
    if not _pulumi_turns.acquire(timeout=_SECONDS_FOR_A_TURN):
        return
    try:
        engine.destroy_despite_a_lock(stack)  # whoever else works on this stack is dead, or is to be stopped
    finally:
        _pulumi_turns.release()
