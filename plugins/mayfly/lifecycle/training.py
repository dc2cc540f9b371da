"""A run's gang, reached from its lease alone."""

from functools import partial

from mayfly.errors import TrainingError
from mayfly.gang.client import GangClient
from mayfly.gang.manifests import GangManifests
from mayfly.gang.watch import GangWatch
from mayfly.lease import LeaseStore
from mayfly.targets.registry import target_of


class Training:
    def __init__(self, run: str) -> None:
        self.lease = lease = LeaseStore().get(run)
        if not (cluster := lease.ready_cluster):
            raise TrainingError("this run has no cluster. To train again, clear the whole run or start a new one.")
        target = target_of(cluster.placement)
        self.kubeconfig = partial(target.kubeconfig, cluster)
        self.manifests = GangManifests(lease, target.pod_support(lease, cluster))
        self.gang = GangClient(self.kubeconfig(), lease, self.manifests.support)

    def watch(self) -> GangWatch:
        start_deadline = self.lease.phases["train"].started.timestamp() + self.manifests.support.start_timeout_seconds
        return GangWatch(self.gang, start_deadline, self.lease.deadline.timestamp(), self.kubeconfig)
