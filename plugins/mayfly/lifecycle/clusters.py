"""Creating and destroying a run's cluster."""

import logging
import runpy
from functools import partial
from typing import Literal

from mayfly import settings
from mayfly.errors import LeakError, MachineError, ProvisionError, StackError, StackLockedError, StoppedError
from mayfly.lease import Cluster, Lease, LeaseStore
from mayfly.records import now
from mayfly.stacks import Engine, StackSpec
from mayfly.targets.registry import target_of

log = logging.getLogger(__name__)

PROJECT = "mayfly"


def provision(run: str, engine: Engine) -> None:
    """Walks the placements until one gives a cluster. Each failed one is destroyed before the next is tried."""
    store = LeaseStore()
    failures = []
    with store.exclusive(run) as lock, engine.sharing_lock(lock):
        lease = store.get(run)
        if lease.ready_cluster:
            return
        for cluster in lease.clusters:
            try:
                _create(lease, cluster, engine)
                return
            except (StackError, MachineError, ProvisionError) as error:
                failures.append(f"{cluster.placement.target}: {error}")
                if cluster is not lease.clusters[-1]:  # the last one is for the destroy step
                    log.warning("%s\nTrying the next placement.", failures[-1])
                    _remove(run, cluster, engine)
    raise ProvisionError("no placement gave a cluster.\n" + "\n".join(failures))


def destroy(run: str, engine: Engine) -> None:
    """Can be repeated. Ends only when the target says that every cluster of the run is gone."""
    store = LeaseStore()
    with store.edit(run) as lease:
        lease.ending = True
    # Airflow starts teardowns before it has stopped the task that they follow, so a create may still be under way.
    with store.exclusive(run) as lock, engine.sharing_lock(lock):
        for cluster in store.get(run).clusters:
            if cluster.may_exist:
                _remove(run, cluster, engine)


def _create(lease: Lease, cluster: Cluster, engine: Engine) -> None:
    target = target_of(cluster.placement)
    target.check_machine()
    for note in target.notes(lease.job, cluster.placement):
        log.info("%s", note)
    source = settings.bundled() / "include" / "pulumi_programs" / f"{cluster.placement.target}.py"
    program = partial(runpy.run_path(str(source))["program"], **target.program_inputs(lease, cluster))
    _set_state(lease.run, cluster, "creating")
    engine.up(StackSpec(cluster.name, PROJECT, program))
    _set_state(lease.run, cluster, "ready")


def _remove(run: str, cluster: Cluster, engine: Engine) -> None:
    """The caller holds the run's lock, which every Pulumi process of the run shares."""
    target = target_of(cluster.placement)
    stack = StackSpec(cluster.name, PROJECT)
    try:
        try:
            engine.destroy(stack, remove=True)
        except StackLockedError:
            log.warning("The stack's lock was left by a Pulumi that has died. Breaking it.")
            engine.unlock(stack)
            engine.destroy(stack, remove=True)
    finally:
        # A killed create leaves no trace in the state, and a broken state must not keep a cluster alive.
        if target.exists(cluster):
            log.warning("%s is still there after Pulumi's destroy. Deleting it by name.", cluster.name)
            target.remove_by_name(cluster)
    if target.exists(cluster):
        raise LeakError(f"{cluster.name} is still there after its destroy. Clear the destroy task to try again.")
    _set_state(run, cluster, "gone")
    log.info("%s is gone.", cluster.name)


def _set_state(run: str, cluster: Cluster, state: Literal["creating", "ready", "gone"]) -> None:
    with LeaseStore().edit(run) as lease:
        if state == "creating" and (lease.ending or lease.cancelled):
            raise StoppedError("the run is ending, so nothing was created. To run it again, clear the lease task.")
        stored = next(each for each in lease.clusters if each.name == cluster.name)
        stored.state, stored.since, stored.until = state, stored.since or now(), now() if state == "gone" else None
