"""Creates one cluster with Pulumi, after its record is in the lease."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import copy_context
from datetime import datetime
from functools import partial
from typing import Literal

from tenacity import Retrying, retry_if_exception, stop_after_attempt, wait_exponential_jitter

from mayfly.cluster import Cluster
from mayfly.errors import ProvisionError, StackError, StateError, StoppedError
from mayfly.job import Job
from mayfly.job.units import size_text
from mayfly.lease import Lease
from mayfly.lifecycle import pending_writes
from mayfly.lifecycle.cluster import own_stack
from mayfly.lifecycle.run import inputs
from mayfly.lifecycle.runtime import Runtime
from mayfly.planning.limits import last_deadline, limits_of
from mayfly.planning.steps import job_of_the_cluster, jobs_of_the_pools, of_all_steps
from mayfly.stacks import StackSpec
from mayfly.stacks.orphans import SECONDS_FOR_A_STEP
from mayfly.state import store
from mayfly.state.leases import LeaseStore, retry_state
from mayfly.state.scan_scopes import ScanScope
from mayfly.state.stacks import PROJECT, StackFile
from mayfly.targets.base import ClusterSpec
from mayfly.targets.registry import target_of
from mayfly.util import background
from mayfly.util.clock import Clock
from mayfly.util.durations import duration_text

log = logging.getLogger(__name__)

_SECONDS_OF_A_QUIET_CREATE = 120
_TRIES_IN_TEN_MINUTES = 25


def create_cluster(lease: Lease, cluster: Cluster, runtime: Runtime) -> None:
    """Creates the cluster, or finishes a create that was cut short. Its nodes come later."""
    target, engine, clock = target_of(cluster.placement), runtime.engine, runtime.clock
    program = target.program(cluster)
    plans = [target.plan(job, its.placement) for job, its in jobs_of_the_pools(lease.job, cluster)]
    notes, resources = (line for x in plans for line in x.notes()), (line for x in plans for line in x.resources())
    for line in dict.fromkeys([*notes, *resources]):
        log.info("%s", line)
    prepare(lease, cluster)
    cluster.fix_limits(limits := cluster.limits or limits_of(lease, cluster, clock))
    # The deadline in its labels, and the time that it is exempt from upgrades, must cover all its choices and steps.
    deadline = lease.deadline if cluster.steps else limits.deadline
    stack = stack_of(lease, cluster, last_deadline(lease, cluster, clock) if cluster.choices[1:] else deadline)
    if cluster.may_exist:  # the task was cleared, or its worker died
        engine.end_leftovers(cluster.name)
        StackFile.of(cluster).fetch()
    account = {key: cluster.provider_data[key] for key in target.traits.account_keys if key in cluster.provider_data}
    ScanScope(target=target.name, provider_data=account, last_used=clock.now()).save()
    pending_writes.apply_pending(lease.run)
    mark_cluster(lease.run, cluster, "creating", clock)

    def another_up_may_work(error: BaseException) -> bool:
        pattern = program.transient_failure
        return isinstance(error, StackError) and bool(pattern and re.search(pattern, str(error)))

    def report_progress() -> None:
        log.info("Pulumi has been creating %s for %s.", cluster.name, duration_text(clock.now() - began))
        target.exists(cluster)  # reports a cloud that does not answer, which Pulumi does not

    def up() -> None:
        if own_stack.is_used(cluster):
            own_stack.create(cluster, lease.labels(deadline), stack, engine)
        else:
            engine.create(stack)

    began, retry = clock.now(), retry_if_exception(another_up_may_work)
    with background.repeating(partial(copy_context().run, report_progress), _SECONDS_OF_A_QUIET_CREATE):
        stop, wait = stop_after_attempt(_TRIES_IN_TEN_MINUTES), wait_exponential_jitter(max=30)
        Retrying(retry=retry, stop=stop, wait=wait, sleep=clock.sleep, reraise=True)(up)
    cluster.add_provider_data(program.describe())


def prepare(lease: Lease, cluster: Cluster) -> None:
    """Makes the last checks and look-ups before a create, while the lease can still say that nothing exists."""
    target, job = target_of(cluster.placement), job_of_the_cluster(lease.job, cluster)
    program = target.program(cluster)
    target.admin.check_machine()
    # This also tests the permission: an identity that may not ask this could never confirm the destroy.
    if cluster.state == "planned" and target.exists(cluster):
        raise ProvisionError(f"{cluster.name} exists already, and this run did not make it. Start a new run.")
    if objection := program.objection(job):
        raise ProvisionError(objection)
    cluster.add_provider_data(program.prepare(job))
    for name, state in lease.steps.items():
        _check_room(lease.job.of_step(lease.job.step_named(name)), cluster.for_step(name), state.inputs)
    if not lease.steps:
        _check_room(job, cluster, lease.inputs)


def _check_room(job: Job, cluster: Cluster, found: inputs.Inputs) -> None:
    copied = sum(each.size or 0 for each in inputs.copied_at(job, cluster.placement, found).values())
    if (room := target_of(cluster.placement).program(cluster).room_for_copies()) is not None and copied > room:
        raise ProvisionError(
            f"the copies of `file_mounts` ({size_text(copied)}) do not fit this machine's disk, which has "
            f"{size_text(room)} to spare. Use `mode: mount`, or an `instance_type` with a larger disk."
        )


def stack_of(lease: Lease, cluster: Cluster, deadline: datetime) -> StackSpec:
    """Returns the cluster's Pulumi stack, with its program bound to this run."""
    program = target_of(cluster.placement).program(cluster)
    spec = cluster_spec(lease, cluster, deadline)
    if own_stack.is_used(cluster):
        return own_stack.spec_for_a_create(cluster, spec)
    return StackSpec(cluster.name, PROJECT, program.load(spec), env=program.environment())


def cluster_spec(lease: Lease, cluster: Cluster, deadline: datetime) -> ClusterSpec:
    found = lease.inputs | of_all_steps({name: state.inputs for name, state in lease.steps.items()})
    return ClusterSpec(job_of_the_cluster(lease.job, cluster), lease.labels(deadline), found, lease.created, deadline)


@retry_state
def mark_cluster(run: str, cluster: Cluster, state: Literal["creating", "ready"], clock: Clock) -> None:
    with LeaseStore().edit(run) as lease:
        lease.mark_cluster(cluster, state, clock.now())


@contextmanager
def stopping_with_the_run(run: str, cluster: Cluster, runtime: Runtime) -> Iterator[None]:
    """Stops the engine when the run is ended from elsewhere or reaches a cap, and keeps the stack's state saved."""
    engine, clock, stack, stopped_at = runtime.engine, runtime.clock, StackFile.of(cluster), 0.0
    why: StoppedError | None = None

    def look() -> None:
        nonlocal why, stopped_at
        if why:
            if clock.monotonic() > stopped_at + SECONDS_FOR_A_STEP:
                engine.end_leftovers(cluster.name, patiently=False)
            return
        if cluster.limits and clock.now() >= cluster.limits.stop:
            why = StoppedError(cluster.limits.reached, reason=cluster.limits.reason)
        elif LeaseStore().get(run).is_stopping:
            why = StoppedError("the run was stopped before it had its nodes.")
        if why:
            stopped_at = clock.monotonic()
            engine.stop()
        stack.upload()

    try:
        with background.repeating(look, 2 * store.current().poll_seconds):
            yield
    except StoppedError:
        if why:
            raise why from None
        raise
    finally:
        with suppress(StateError):  # a destroy can do without it
            stack.upload()
