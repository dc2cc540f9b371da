"""A run's gang, reached from its lease alone."""

from functools import partial
from pathlib import Path

from mayfly.errors import TrainingError
from mayfly.gang.api import KubernetesApi
from mayfly.gang.client import GangClient
from mayfly.gang.manifests import GangManifests
from mayfly.gang.pod.protocol import CHECKPOINT_ARCHIVE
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
        self._can_wait_for_nodes = target.patience(lease.job, cluster.placement) is not None
        self.kubeconfig = partial(target.kubeconfig, cluster)
        self.api = KubernetesApi(self.kubeconfig)
        self.manifests = GangManifests(lease, target.pod_support(lease, cluster))
        self.gang = GangClient(self.api, lease, self.manifests.support)

    @property
    def start_deadline(self) -> float:
        started = (self.lease.attempts.get(self.lease.attempt) or self.lease.phases["train"]).started
        return started.timestamp() + self.manifests.support.start_timeout_seconds

    @property
    def checkpoint_archive(self) -> Path:
        """Of an attempt whose pods cannot reach the storage."""
        return Path(layout_of(self.lease).transit, f"attempt-{self.lease.attempt}", CHECKPOINT_ARCHIVE.name)

    def watch(self) -> GangWatch:
        lease, archives = self.lease, []
        if self.manifests.pods.relays_files:
            archives = [Path(layout_of(lease).workdir)] if lease.workdir_sha256 else []
            archives += [self.checkpoint_archive] if self.checkpoint_archive.exists() else []
        return GangWatch(
            self.gang, self.start_deadline, lease.limits, self.kubeconfig, archives, self._can_wait_for_nodes
        )
