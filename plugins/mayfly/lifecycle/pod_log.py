"""The log in the pod that a rank has in the lease's current attempt."""

from collections.abc import Iterator
from functools import partial

from mayfly.errors import MayflyError, PodsUnreachableError
from mayfly.gang.api import API_ERRORS, KubernetesApi, said_by
from mayfly.gang.client import GangClient
from mayfly.gang.live_log import read_log
from mayfly.lease import Cluster, Lease
from mayfly.targets.registry import target_of


class PodLog:
    """Make a new one after a failure."""

    def __init__(self, lease: Lease, cluster: Cluster, rank: int) -> None:
        self.cluster = cluster
        self.answered = False  # the last read found a pod
        self.is_whole = False  # and that will write no more
        self._lease, self._rank = lease.at(cluster), rank
        self._target = target_of(cluster.placement)
        self._api = KubernetesApi(partial(self._target.kubeconfig, cluster))

    def read(self, offset: int, seconds: float) -> Iterator[bytes]:
        """Yields nothing if the pod has not started or has ended."""
        self.answered = False
        try:
            support = self._target.pod_support(self._lease, self.cluster)
            rank = GangClient(self._api, self._lease, support).status().ranks[self._rank]
            if not (rank.pod and rank.report and rank.has_a_live_sidecar):
                return
            is_done = rank.report.done_saving
            yield from read_log(self._api, support, rank.pod["metadata"]["name"], offset, 0 if is_done else seconds)
        except (*API_ERRORS, MayflyError) as error:
            reason = said_by(error).rstrip(".")
            raise PodsUnreachableError(f"The pod of rank {self._rank} cannot be read: {reason}.") from error
        self.answered, self.is_whole = True, is_done
