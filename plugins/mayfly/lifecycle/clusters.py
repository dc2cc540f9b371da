"""Creating and destroying a run's cluster."""

import logging
import re
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Literal

from tenacity import Retrying, retry_if_exception, stop_after_attempt, wait_random

from mayfly.errors import (
    BadImageError,
    LeakError,
    MachineError,
    ProvisionError,
    StackError,
    StackLockedError,
    StoppedError,
)
from mayfly.gang import nodes
from mayfly.gang.api import API_ERRORS, KubernetesApi, said_by
from mayfly.gang.credentials import docker_config
from mayfly.gang.manifests import GangManifests
from mayfly.gang.symptoms import diagnose
from mayfly.job import Job
from mayfly.lease import Cluster, Lease, LeaseStore
from mayfly.lifecycle.programs import PROJECT, stack_of
from mayfly.records import now
from mayfly.stacks import Engine, StackSpec
from mayfly.targets.registry import target_of

log = logging.getLogger(__name__)

_SECONDS_FOR_THE_GANG_TO_COME = 3600
_FAILURES = (StackError, MachineError, ProvisionError, *API_ERRORS)


def provision(run: str, engine: Engine, *, with_nodes: bool = True) -> None:
    """Walks the placements until one gives its nodes. Each failed one is destroyed before the next is tried."""
    store = LeaseStore()
    failures: list[tuple[str, BaseException]] = []
    with store.exclusive(run) as lock, engine.sharing_lock(lock):
        lease = store.get(run)
        if lease.ready_cluster:
            return
        for cluster in lease.clusters:
            target = target_of(cluster.placement)
            if any(name == target.name and isinstance(error, BadImageError) for name, error in failures):
                continue  # another zone would only pay for a cluster to hear the same
            if failures:
                log.warning("%s: %s\nTrying the next placement.", *failures[-1])
                _remove_all(run, engine)
            try:
                _create(lease.at(cluster), cluster, engine)
                if with_nodes:
                    _wait_for_nodes(lease.at(cluster), cluster, partial(_raise_if_ending, run, engine))
                _set_state(run, cluster, "ready")
                return
            except _FAILURES as error:
                explained = error if isinstance(error, ProvisionError) else diagnose(target.symptoms, said_by(error))
                failures.append((target.name, explained or ProvisionError(said_by(error))))
    # The last one is for the destroy step.
    raise ProvisionError("no placement gave a cluster.\n" + "\n".join(f"{name}: {error}" for name, error in failures))


def destroy(run: str, engine: Engine) -> None:
    """Can be repeated. Ends only when the target says that every cluster of the run is gone."""
    store = LeaseStore()
    with store.edit(run) as lease:
        lease.ending = True
    # Airflow starts teardowns before it has stopped the task that they follow, so a create may still be under way.
    with store.exclusive(run) as lock, engine.sharing_lock(lock):
        _remove_all(run, engine)


def prepare(job: Job, cluster: Cluster) -> None:
    """The last look before a create. It fails while the lease can still say that nothing exists."""
    target = target_of(cluster.placement)
    target.check_machine()
    # Whoever may not ask this could never confirm the destroy either.
    if cluster.state == "planned" and target.exists(cluster):
        raise ProvisionError(f"{cluster.name} exists already, and this run did not make it. Start a new run.")
    cluster.found |= target.prepare(job, cluster)


def _create(lease: Lease, cluster: Cluster, engine: Engine) -> None:
    target = target_of(cluster.placement)
    for line in (*target.notes(lease.job, cluster.placement), *target.resources(lease.job, cluster.placement)):
        log.info("%s", line)
    prepare(lease.job, cluster)
    stack = stack_of(lease, cluster)
    _set_state(lease.run, cluster, "creating")

    def may_pass(error: BaseException) -> bool:
        pattern = target.passing_failure
        return isinstance(error, StackError) and bool(pattern and re.search(pattern, str(error)))

    Retrying(retry=retry_if_exception(may_pass), stop=stop_after_attempt(5), wait=wait_random(1, 5), reraise=True)(
        engine.up, stack
    )
    cluster.found |= target.remember(cluster)


def _wait_for_nodes(lease: Lease, cluster: Cluster, raise_if_ending: Callable[[], None]) -> None:
    """A pool at zero grows only for pending pods, and a stock-out shows only then."""
    target, job = target_of(cluster.placement), lease.job
    api = KubernetesApi(partial(target.kubeconfig, cluster))
    manifests = GangManifests(lease, target.pod_support(lease, cluster))
    api.create(manifests.groundwork(docker_config(job) if target.pulls_images else None))
    if not (patience := target.patience(job, cluster.placement)):
        return
    left = (lease.deadline - now()).total_seconds()
    seconds = min((job.provision_timeout or patience.usual_timeout).total_seconds(), left)
    api.create([manifests.placeholders(int(min(seconds + _SECONDS_FOR_THE_GANG_TO_COME, left + 60)))])
    watch = nodes.NodeWatch(api, manifests.support.namespace, job.num_nodes, time.time() + seconds, patience)
    while not watch.all_ready():
        raise_if_ending()
        time.sleep(nodes.POLL_SECONDS)


def _raise_if_ending(run: str, engine: Engine) -> None:
    lease = LeaseStore().get(run)
    if engine.is_stopped or lease.ending or lease.cancelled:
        raise StoppedError("the run was stopped while it waited for its nodes.")


def _remove_all(run: str, engine: Engine) -> None:
    for cluster in LeaseStore().get(run).clusters:
        if cluster.may_exist:
            _remove(run, cluster, engine)


def _remove(run: str, cluster: Cluster, engine: Engine) -> None:
    """The caller holds the run's lock, which every Pulumi process of the run shares."""
    target = target_of(cluster.placement)
    stack = StackSpec(cluster.name, PROJECT, env=target.provider_environment(cluster))
    failure = None
    try:
        _destroy_stack(stack, engine)
    except StackError as error:
        failure = error
        log.warning("%s", error)
    finally:
        # A killed create leaves no trace in the state, and a broken state must not keep a cluster alive.
        if still_there := target.exists(cluster):
            log.warning("%s is still there after Pulumi's destroy. Deleting it by name.", cluster.name)
            target.remove_by_name(cluster)
    if still_there and target.exists(cluster):
        raise LeakError(f"{cluster.name} is still there after its destroy. Clear the destroy task to try again.")
    _set_state(run, cluster, "gone")
    log.info("%s is gone.", cluster.name)
    if failure:
        with suppress(StackError):  # what is left then is a file, which bills nobody
            engine.destroy(stack, refresh=True, remove=True)


def _destroy_stack(stack: StackSpec, engine: Engine) -> None:
    try:
        engine.destroy(stack, remove=True)
    except StackLockedError:
        log.warning("The stack's lock was left by a Pulumi that has died. Breaking it.")
        engine.unlock(stack)
        engine.destroy(stack, remove=True)


def _set_state(run: str, cluster: Cluster, state: Literal["creating", "ready", "gone"]) -> None:
    with LeaseStore().edit(run) as lease:
        if state == "creating" and (lease.ending or lease.cancelled):
            raise StoppedError("the run is ending, so nothing was created. To run it again, clear the lease task.")
        stored = next(each for each in lease.clusters if each.name == cluster.name)
        stored.state, stored.since, stored.until = state, stored.since or now(), now() if state == "gone" else None
        stored.found = cluster.found
