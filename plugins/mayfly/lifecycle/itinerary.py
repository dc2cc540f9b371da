"""Which placement a run tries next. Only a lack of capacity can pass: a quota or a missing right would come again."""

from datetime import timedelta

from mayfly import names
from mayfly.errors import BadImageError, ProvisionError, StockOutError
from mayfly.lease import Cluster, Lease, Search
from mayfly.lifecycle.caps import extra_grace
from mayfly.records import now
from mayfly.state.leases import LeaseStore, despite_a_blip
from mayfly.targets.registry import target_of
from mayfly.text import NO_CLUSTER

_FIRST_PAUSE, _LONGEST_PAUSE = timedelta(seconds=10), timedelta(minutes=10)


class Itinerary:
    def __init__(self, lease: Lease) -> None:
        self.run, self.last_failure = lease.run, ""
        ended = sum(each.ended is not None for each in lease.attempts.values())
        goes_on = lease.search if lease.search and lease.search.after_attempts == ended else None
        self._search = goes_on or Search(after_attempts=ended, began=now(), pause=_FIRST_PAUSE)

    @despite_a_blip
    def next_cluster(self) -> Cluster | None:
        """A placement's second try gets a new name: the reaper deletes whatever turns up under one that is gone."""
        with LeaseStore().edit(self.run) as lease:
            lease.search = self._search
            if untried := next((each for each in lease.clusters if each.state != "gone" and not each.failure), None):
                return untried
            again = (each for each in _worth_another_try(lease) if each.placement not in self._search.tried)
            if not (earlier := next(again, None)):
                return None
            name = names.cluster_name(lease.owner.installation, lease.job.name, lease.run, len(lease.clusters))
            fixed = earlier.model_dump(include={"placement", "usd_per_hour", "machines", "found"})
            lease.clusters.append(Cluster(name=name, **fixed))
            return lease.clusters[-1]

    @despite_a_blip
    def give_up(self, cluster: Cluster, error: ProvisionError, *, start_over: bool = False) -> None:
        target = cluster.placement.target
        self.last_failure = f"{target}: {error}"
        self._search.tried += [] if start_over else [cluster.placement]
        with LeaseStore().edit(self.run) as lease:
            lease.search = self._search
            for each in lease.clusters:
                if each.name == cluster.name:
                    each.failure, each.may_pass = self.last_failure, start_over or isinstance(error, StockOutError)
                elif isinstance(error, BadImageError) and each.placement.target == target:
                    # Another zone would only pay for a cluster to hear the same.
                    each.failure, each.may_pass = each.failure or self.last_failure, False

    def has_another_than(self, cluster: Cluster) -> bool:
        lease = LeaseStore().get(self.run)
        untried = [each for each in lease.clusters if each.state == "planned" and not each.failure]
        return any(each.placement != cluster.placement for each in (*untried, *_worth_another_try(lease)))

    def pause_before_another_round(self) -> timedelta | None:
        lease = LeaseStore().get(self.run)
        waiting, again = lease.job.wait_for_capacity, _worth_another_try(lease)
        if not waiting or not again:
            return None
        least = min(target_of(each.placement).overhead.total for each in again) + extra_grace(lease.job)
        last_start = lease.deadline - least
        until = last_start if waiting is True else min(last_start, self._search.began + waiting)
        pause = min(self._search.pause, until - now() - timedelta(seconds=5))
        return pause if pause >= timedelta(seconds=1) else None

    def begin_another_round(self) -> None:
        self._search.tried, self._search.pause = [], min(2 * self._search.pause, _LONGEST_PAUSE)
        self.last_failure = ""

    def defeat(self) -> ProvisionError:
        lease = LeaseStore().get(self.run)
        # A cap that ended the waiting must not hide what was waited for.
        said = {(each.placement.model_dump_json(), each.may_pass): each.failure for each in lease.clusters}
        lines = [NO_CLUSTER, *dict.fromkeys(filter(None, said.values()))]
        if _worth_another_try(lease):
            waited = "The time to wait for capacity is over."
            lines.append(
                waited if lease.job.wait_for_capacity else "With `wait_for_capacity: true` a run keeps trying."
            )
        return ProvisionError("\n".join(lines))


def _worth_another_try(lease: Lease) -> list[Cluster]:
    latest = {each.placement.model_dump_json(): each for each in lease.clusters}
    return [each for each in latest.values() if each.may_pass and len(lease.clusters) < names.MOST_CLUSTERS_OF_A_RUN]
