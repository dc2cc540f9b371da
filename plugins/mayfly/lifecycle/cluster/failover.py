"""
Decides which placement a run tries next.

A round is one pass over the placements. Only those that lacked capacity are tried in another round, since a quota or a
missing permission would fail again.
"""

import json
from datetime import timedelta
from itertools import takewhile

from mayfly import names
from mayfly.cluster import Cluster
from mayfly.errors import BadImageError, ProvisionError, Reason, StockOutError
from mayfly.lease import FailoverState, Lease
from mayfly.planning.limits import extra_grace, limits_of
from mayfly.state.leases import LeaseStore, retry_state
from mayfly.targets.registry import plan_of, target_of
from mayfly.util.clock import SYSTEM_CLOCK, Clock

_FIRST_PAUSE, _LONGEST_PAUSE = timedelta(seconds=10), timedelta(minutes=10)


class Failover:
    """Decides which of a run's placements is tried next, and records each failure in the lease."""

    def __init__(self, lease: Lease, clock: Clock = SYSTEM_CLOCK) -> None:
        self.run, self._clock = lease.run, clock
        self.last_failure = (lease.latest_cluster and lease.latest_cluster.failure) or ""
        ended = sum(each.ended is not None for each in lease.step.attempts.values())
        goes_on = lease.failover if lease.failover and lease.failover.after_attempts == ended else None
        self._state = goes_on or FailoverState(after_attempts=ended, began=clock.now(), pause=_FIRST_PAUSE)

    @retry_state
    def next_cluster(self) -> Cluster | None:
        """Returns the record of the next cluster to try, or None at the end of a round."""
        with LeaseStore().edit(self.run) as lease:
            lease.record_failover(self._state)
            if not (upcoming := self._upcoming(lease)):
                return None
            cluster = _fresh(lease, upcoming[0])
            if cluster.steps:  # its pools are for them
                return cluster
            can_share = plan_of(lease.job, cluster.placement).can_share_a_cluster
            has_failed_together = any(len(each.choices) == 1 and can_share(each.placement) for each in lease.clusters)
            if cluster.state == "planned" and not cluster.choices and not has_failed_together:
                sharers = list(takewhile(lambda each: can_share(each.placement), upcoming[1:]))
                cluster.offer_choices([cluster, *sharers] if sharers else [])
            return cluster

    def _upcoming(self, lease: Lease) -> list[Cluster]:
        """Returns the clusters that this round has yet to try."""
        untried = [each for each in lease.clusters if each.state != "gone" and not each.failure]
        return untried + [each for each in _worth_another_try(lease) if each.placement not in self._state.tried]

    def has_a_pool_for_the_next(self, cluster: Cluster) -> bool:
        """Returns whether this cluster has a node pool for the placement that is next in line."""
        others = (each for each in self._upcoming(LeaseStore().get(self.run)) if each.name != cluster.name)
        following = next(others, None)
        return bool(following and following.placement in [each.placement for each in cluster.choices])

    @retry_state
    def hand_over(self, cluster: Cluster, error: ProvisionError) -> Cluster:
        """Gives a cluster whose nodes did not come to the next choice, and returns that one's record."""
        with LeaseStore().edit(self.run) as lease:
            old = lease.cluster(cluster.name)
            if old.placement != cluster.placement:  # a write that only seemed to fail
                return old
            if lease.ending or not old.may_exist:
                raise error
            new = _fresh(lease, next(each for each in self._upcoming(lease) if each is not old))
            old.hand_over_to(new, cluster.provider_data, self._clock.now())
            old.mark_failed(f"{old.placement.target}: {error}", is_retryable=isinstance(error, StockOutError))
            try:
                new.fix_limits(limits_of(lease, new, self._clock))
            except ProvisionError:  # a cap must not hide what was waited for
                raise error from None
            self._state.tried.append(old.placement)
            lease.record_failover(self._state)
        return new

    @retry_state
    def try_alone(self, cluster: Cluster, error: ProvisionError) -> None:
        """Plans a cluster without other choices, after a create that may have failed only for their pools."""
        self.last_failure = f"{cluster.placement.target}: {error}"
        with LeaseStore().edit(self.run) as lease:
            if not (old := lease.cluster(cluster.name)).failure:
                old.mark_failed(self.last_failure, is_retryable=False)
                lease.plan_retry(old, is_next=True).offer_choices([old])

    @retry_state
    def give_up(self, cluster: Cluster, error: ProvisionError, *, start_over: bool = False) -> None:
        """Records a cluster's failure. With `start_over`, its placement keeps its turn in this round."""
        target = cluster.placement.target
        self.last_failure = f"{target}: {error}"
        self._state.tried += [] if start_over else [cluster.placement]
        with LeaseStore().edit(self.run) as lease:
            lease.record_failover(self._state)
            for each in lease.clusters:
                if each.name == cluster.name:
                    each.mark_failed(self.last_failure, is_retryable=start_over or isinstance(error, StockOutError))
                elif isinstance(error, BadImageError) and each.placement.target == target:
                    # Another zone would only pay for a cluster to hear the same.
                    each.mark_failed(each.failure or self.last_failure, is_retryable=False)

    def has_another_than(self, cluster: Cluster) -> bool:
        lease = LeaseStore().get(self.run)
        untried = [each for each in lease.clusters if each.state == "planned" and not each.failure]
        return any(each.placement != cluster.placement for each in (*untried, *_worth_another_try(lease)))

    def pause_before_another_round(self) -> timedelta | None:
        """Returns how long to wait for capacity, or None if there is to be no other round."""
        lease = LeaseStore().get(self.run)
        waiting, again = lease.job.wait_for_capacity, _worth_another_try(lease)
        if not waiting or not again:
            return None
        least = min(target_of(each.placement).traits.overhead.total for each in again) + extra_grace(lease.job)
        last_start = lease.deadline - least
        until = last_start if waiting is True else min(last_start, self._state.began + waiting)
        pause = min(self._state.pause, until - self._clock.now() - timedelta(seconds=5))
        return pause if pause >= timedelta(seconds=1) else None

    def begin_another_round(self) -> None:
        self._state.tried, self._state.pause = [], min(2 * self._state.pause, _LONGEST_PAUSE)
        self.last_failure = ""

    def exhausted_error(self) -> ProvisionError:
        """Returns the error of a run that no placement gave a cluster, with the failure of each."""
        lease = LeaseStore().get(self.run)
        # A cap that ended the waiting must not hide what was waited for.
        failures = {(_key(each), each.is_retryable): each.failure for each in lease.clusters}
        lines = list(dict.fromkeys(filter(None, failures.values())))
        if _worth_another_try(lease):
            waited = "The time to wait for capacity is over."
            lines.append(
                waited if lease.job.wait_for_capacity else "With `wait_for_capacity: true` a run keeps trying."
            )
        return ProvisionError("no placement gave a cluster. " + "\n".join(lines), reason=Reason.NO_CLUSTER)


def _fresh(lease: Lease, cluster: Cluster) -> Cluster:
    """Returns the record for a placement's next try, which is a new one after a failure."""
    return lease.plan_retry(cluster) if cluster.failure else cluster


def _key(cluster: Cluster) -> str:
    return json.dumps(cluster.placement.model_dump(mode="json"), sort_keys=True)


def _worth_another_try(lease: Lease) -> list[Cluster]:
    latest = {_key(each): each for each in lease.clusters}
    return [
        each for each in latest.values() if each.is_retryable and len(lease.clusters) < names.MOST_CLUSTERS_OF_A_RUN
    ]
