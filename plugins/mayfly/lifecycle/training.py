"""A run's gang, reached from its lease alone."""

from functools import partial
from pathlib import Path

from mayfly.errors import TrainingError
from mayfly.gang.api import KubernetesApi
from mayfly.gang.client import GangClient
from mayfly.gang.manifests import GangManifests
from mayfly.gang.watch import GangWatch
from mayfly.state.leases import LeaseStore
from mayfly.storage.run_files import layout_of
from mayfly.targets.registry import target_of


class Training:
    def __init__(self, run: str) -> None:
        lease = LeaseStore().get(run)
        if not (cluster := lease.ready_cluster):
            raise TrainingError("this run has no cluster. To train again, clear the whole run or start a new one.")
        target = target_of(cluster.placement)
        self.lease = lease = lease.at(cluster)
        self.kubeconfig = partial(target.kubeconfig, cluster)
        self.api = KubernetesApi(self.kubeconfig)
        self.manifests = GangManifests(lease, target.pod_support(lease, cluster))
        self.gang = GangClient(self.api, lease, self.manifests.support)

    @property
    def start_deadline(self) -> float:
        return self.lease.phases["train"].started.timestamp() + self.manifests.support.start_timeout_seconds

    def watch(self) -> GangWatch:
        lease = self.lease
        workdir = Path(layout_of(lease).workdir) if lease.workdir_sha256 and self.manifests.pods.relays_files else None
        return GangWatch(self.gang, self.start_deadline, lease.limits, self.kubeconfig, workdir)
