"""The work of the `provision` task: tries a run's placements until one gives a cluster with its nodes."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from mayfly.cluster import Cluster
from mayfly.errors import (
    MachineError,
    NoPermissionError,
    ProvisionError,
    QuotaError,
    StackError,
    StateError,
    StockOutError,
    StoppedError,
    UnreachableError,
)
from mayfly.gang.base import Gang
from mayfly.gang.error_patterns import diagnose
from mayfly.lease import NOTHING_MORE_IS_CREATED
from mayfly.lifecycle.cluster.create import create_cluster, mark_cluster, stopping_with_the_run
from mayfly.lifecycle.cluster.destroy import destroy_clusters
from mayfly.lifecycle.cluster.failover import Failover
from mayfly.lifecycle.runtime import Runtime
from mayfly.lifecycle.step.lookup import gang_spec, pin_image
from mayfly.state import locks, store
from mayfly.state.leases import LeaseStore, retry_state
from mayfly.targets.registry import target_of
from mayfly.util.durations import duration_text

log = logging.getLogger(__name__)

_FAILURES = (StackError, MachineError, ProvisionError, UnreachableError, OSError)


def provision(run: str, runtime: Runtime, *, with_nodes: bool = True) -> None:
    """
    Gives the run a cluster, unless it has one. Raises ProvisionError if every placement fails.

    Named steps ask for their own nodes.
    """
    with locks.lock(run, runtime.engine.raise_if_stopped):
        lease = LeaseStore().get(run)
        if not lease.ready_cluster:
            _Provisioner(run, runtime, Failover(lease, runtime.clock), with_nodes and not lease.steps).fail_over()


def ensure_nodes(run: str, runtime: Runtime) -> None:
    """Gets the nodes for another launch: on the run's cluster if that still gives them, and else by a failover."""
    with locks.lock(run, runtime.engine.raise_if_stopped):
        lease = LeaseStore().get(run)
        provisioner = _Provisioner(run, runtime, failover := Failover(lease, runtime.clock))
        if (cluster := lease.ready_cluster) and not cluster.failure:
            # A preemption comes with a stock-out, so that alone must not end a run with nowhere else to go.
            is_the_only_one = not failover.has_another_than(cluster)
            if provisioner.gets_nodes(cluster, outlast_a_stock_out=is_the_only_one):
                return
        provisioner.fail_over()


def replace_failed_cluster(run: str, runtime: Runtime) -> None:
    """Gives a run with named steps another cluster, unless it has a good one. The caller must hold the run's lock."""
    lease = LeaseStore().get(run)
    if not (cluster := lease.ready_cluster) or cluster.failure:
        _Provisioner(run, runtime, Failover(lease, runtime.clock), with_nodes=False).fail_over()


def destroy_failed_cluster(run: str, runtime: Runtime) -> None:
    """Destroys the run's ready cluster if that has been given up."""
    with locks.lock(run, runtime.engine.raise_if_stopped):
        if (cluster := LeaseStore().get(run).ready_cluster) and cluster.failure:
            destroy_clusters(run, runtime.engine)


@dataclass(frozen=True)
class _Provisioner:
    """Carries out what the failover decides, for the holder of the run's lock."""

    run: str
    runtime: Runtime
    failover: Failover
    with_nodes: bool = True

    def fail_over(self) -> None:
        """Tries placement after placement. Each is destroyed before the next, and the last is left to `destroy`."""
        while True:
            self._raise_if_stopping()
            if cluster := self.failover.next_cluster():
                if self._tries(cluster):
                    return
            elif pause := self.failover.pause_before_another_round():
                text = "%s\nNo placement has capacity. Trying again in %s."
                log.warning(text, self.failover.last_failure, duration_text(pause))
                destroy_clusters(self.run, self.runtime.engine)
                resume_at = self.runtime.clock.now() + pause
                while self.runtime.clock.now() < resume_at:
                    self.runtime.clock.sleep(2 * store.current().poll_seconds)
                    with suppress(StateError):
                        self._raise_if_stopping()
                self.failover.begin_another_round()
            else:
                raise self.failover.exhausted_error()

    def _tries(self, cluster: Cluster) -> bool:
        """Creates one cluster, and returns whether it has become ready."""
        if self.failover.last_failure:
            log.warning("%s\nTrying the next placement.", self.failover.last_failure)
        if any(each.may_exist and each.name != cluster.name for each in LeaseStore().get(self.run).clusters):
            destroy_clusters(self.run, self.runtime.engine)
        if not self._creates(cluster):
            return False
        if not self.with_nodes:
            mark_cluster(self.run, cluster, "ready", self.runtime.clock)
        return not self.with_nodes or self.gets_nodes(cluster)

    def _creates(self, cluster: Cluster) -> bool:
        with self._recording_a_failure(cluster), stopping_with_the_run(self.run, cluster, self.runtime):
            create_cluster(LeaseStore().get(self.run), cluster, self.runtime)
            return True
        return False

    def gets_nodes(self, cluster: Cluster, *, outlast_a_stock_out: bool = False) -> bool:
        """Waits for the gang's nodes in the cluster's own pool, and then in those of its later choices."""
        run, is_new, successor = self.run, cluster.state != "ready", None
        with self._recording_a_failure(cluster), stopping_with_the_run(run, cluster, self.runtime):
            lease = retry_state(LeaseStore().get)(run)
            gang = target_of(cluster.placement).gang(gang_spec(lease, cluster, self.runtime))
            try:
                with ExitStack() as afterwards:
                    afterwards.callback(self._record_unclassified, cluster, gang.unclassified)
                    back = gang.await_nodes(
                        self.runtime.engine.raise_if_stopped, is_new=is_new, outlast_a_stock_out=outlast_a_stock_out
                    )
            except (StockOutError, QuotaError) as error:
                if not self._can_hand_over(cluster, gang):
                    raise
                successor = self.failover.hand_over(cluster, error)
                size = lease.job.at(successor.placement).size
                log.warning("%s: %s\nTrying %s on the same cluster.", cluster.placement.target, error, size)
            else:
                retry_state(pin_image)(lease, gang)
                if back:
                    self._readmit(back)
                if is_new:
                    mark_cluster(run, cluster, "ready", self.runtime.clock)
                return True
        return successor is not None and self.gets_nodes(successor)

    def _can_hand_over(self, cluster: Cluster, gang: Gang[Any]) -> bool:
        try:
            return self.failover.has_a_pool_for_the_next(cluster) and gang.withdraw()
        except UnreachableError:
            return False

    @contextmanager
    def _recording_a_failure(self, cluster: Cluster) -> Iterator[None]:
        """Catches a failure of the placement and records it, so that the next placement can be tried."""
        try:
            yield
        except StateError:  # this is not the placement's fault
            raise
        except _FAILURES as error:
            patterns = target_of(cluster.placement).traits.error_patterns
            explained = error if isinstance(error, ProvisionError) else diagnose(patterns, str(error))
            # What a killed create has left, a lock or half a cluster, says nothing against the placement either.
            is_left_over = not explained and cluster.state == "creating"
            failure = explained or ProvisionError(str(error))
            self._record_unclassified(cluster, [] if explained else [str(error)])
            is_of_any_pool = isinstance(error, StackError) and not isinstance(
                failure, StockOutError | NoPermissionError
            )
            if cluster.choices[1:] and is_of_any_pool:
                self.failover.try_alone(cluster, failure)
            else:
                self.failover.give_up(cluster, failure, start_over=is_left_over)

    def _raise_if_stopping(self) -> None:
        self.runtime.engine.raise_if_stopped()
        if LeaseStore().get(self.run).is_stopping:
            raise StoppedError(NOTHING_MORE_IS_CREATED)

    def _record_unclassified(self, cluster: Cluster, messages: list[str]) -> None:
        if messages:
            with suppress(StateError), LeaseStore().edit(self.run) as lease:
                lease.cluster(cluster.name).add_unclassified(messages)

    @retry_state
    def _readmit(self, nodes: list[str]) -> None:
        with LeaseStore().edit(self.run) as lease:
            lease.readmit(nodes)
