"""`run --preempt-after`: kills a node of the local cluster without notice, as a cloud takes back a spot machine."""

import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from mayfly import settings
from mayfly.cli.terminal import say
from mayfly.errors import BadInputError, MayflyError
from mayfly.job import Job
from mayfly.lease import Lease
from mayfly.lifecycle.step.lookup import gang_of
from mayfly.state.leases import LeaseStore
from mayfly.targets.local.cluster import host
from mayfly.util.durations import duration_text, parse_duration

if TYPE_CHECKING:
    from mayfly.gang.base import Gang
    from mayfly.gang.status import Rank


class Preempter:
    """Kills rank 0's node after a delay. The n-th delay is for the n-th attempt, and counts from its script's start."""

    def __init__(self, texts: Sequence[str], job: Job) -> None:
        try:
            self._pending = dict(enumerate(map(parse_duration, texts), start=1))
        except ValueError as error:
            raise BadInputError(f"--preempt-after: {error}") from None
        if texts and (others := sorted({placement.target for placement in job.placements} - {"local"})):
            raise BadInputError(
                f"--preempt-after kills only local nodes, and {job.name} may run on {' or '.join(others)}. "
                "Add --target local."
            )
        self._next_poll: dict[tuple[str, int], float] = {}
        self._gangs: dict[tuple[str, int, str], Gang[Rank]] = {}

    @property
    def is_waiting(self) -> bool:
        return bool(self._pending)

    def look(self, lease: Lease | None) -> None:
        """Kills the node if the current attempt's delay has passed. Call it repeatedly."""
        if lease and lease.steps:  # whichever step or trial is the first to train for that long
            lease = next((LeaseStore().step_of(lease, key) for key in lease.running_keys), None)
        if not lease or lease.step.attempt not in self._pending or not (cluster := lease.ready_cluster):
            return
        attempt = lease.step.attempt
        if "train" not in lease.phases or lease.has_ended("train") or lease.cancelled:
            return
        if time.time() < self._next_poll.get(mark := (lease.key, attempt), 0):
            return
        leader = self._leader(lease, cluster.name)
        if not (leader and leader.node and leader.report and leader.report.started_at) or leader.report.ended:
            return
        self._next_poll[mark] = leader.report.started_at + self._pending[attempt].total_seconds()
        if time.time() < self._next_poll[mark]:
            return
        del self._pending[attempt]
        node, seconds = leader.node, time.time() - leader.report.started_at
        try:
            host.kill_node(settings.home() / "clusters" / cluster.name, node)
        except MayflyError as error:
            say(f"Attempt {attempt} was not preempted. {error}", "yellow")
        else:
            say(f"Preempted: killed {node}, the node of rank 0, {seconds:.0f} s into attempt {attempt}.", "yellow")

    def finish(self) -> None:
        """Warns of each preemption that never happened because training ended first."""
        for attempt, delay in self._pending.items():
            say(
                f"Training ended before the preemption that was due {duration_text(delay)} into attempt {attempt}. "
                "Give a shorter --preempt-after, or train for longer.",
                "yellow",
            )

    def _leader(self, lease: Lease, cluster: str) -> "Rank | None":
        """Returns the status of rank 0, or None while the attempt's gang cannot be seen."""
        try:
            if (key := (lease.key, lease.step.attempt, cluster)) not in self._gangs:
                gang = gang_of(lease.key)
                if gang.spec.attempt != lease.step.attempt:
                    return None
                self._gangs = {key: gang}
            return self._gangs[key].status().ranks[0]
        except MayflyError:
            return None
