"""The base plan for the targets that create a managed Kubernetes cluster, such as GKE and AKS."""

import math
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from itertools import count
from typing import ClassVar

from mayfly.cluster import Cluster
from mayfly.errors import BadInputError
from mayfly.gang.error_patterns import ScaleUpPolicy
from mayfly.gang.images import image_of, mirror_of
from mayfly.gang.kubernetes.options import PodOptions
from mayfly.job import Placement
from mayfly.job.units import megabytes, size_text
from mayfly.targets.base import Overhead, PlacementError
from mayfly.targets.common import networks
from mayfly.targets.common.cloud import CloudPlan
from mayfly.targets.common.helpers import images_of_pods
from mayfly.targets.common.pools import TRAIN_POOL, Pool

NAMESPACE = "mayfly"
USABLE_SHARE_OF_A_DISK = 0.85  # beyond it, the kubelet evicts pods
_PER_POOL_KEYS = {"accelerators", "instance_type"}
OVERHEAD = Overhead(start=timedelta(minutes=10), save=timedelta(minutes=3), destroy=timedelta(minutes=10))


class ManagedKubernetesPlan(CloudPlan):
    """
    The plan of a managed Kubernetes cluster.

    Its `pools` are the system pool, the training pool, and then the placement's own pools, in that order.

    :cvar gb_for_the_system: The part of a node's disk that the operating system takes, in GB.
    """

    gb_for_the_system: ClassVar[int] = 10

    def room_for_copies(self) -> tuple[int, str]:
        disk_gb = self.training_pool().disk_gb
        room = max(0, int((disk_gb * USABLE_SHARE_OF_A_DISK - self.gb_for_the_system) * 2**30))
        return room, f"about {size_text(room)} to spare of a `disk_size` of {disk_gb}GB"

    def notes(self) -> list[str]:
        notes, pools = super().notes(), self.pools()
        machine = pools[1].machine
        if self.job.num_nodes > 1 and (machine.network not in {"", "gvnic"} or machine.accelerator in {"H100", "H200"}):
            notes.append(
                f"Warning: these {machine.accelerator} nodes talk by plain TCP, since a faster network takes more than "
                "a pool setting. Training across them can be several times slower; prefer fewer, larger nodes."
            )
        if growing := [pool.name for pool in pools[1:] if pool.max_nodes > pool.paid_nodes]:
            notes.append(f"The price leaves out the nodes that pods of your own may add to: {', '.join(growing)}.")
        most = self._most_for_the_script()
        if (self.job.cpus or 0) > most["cpus"]:
            notes.append(f"Kubernetes keeps a part of the machine, so the script is guaranteed {most['cpus']:g} cores.")
        if self.job.memory and megabytes(self.job.memory) > most["memory"] * 1024:
            notes.append(f"Warning: Kubernetes keeps a part of the machine, so the script has {most['memory']:g}GB.")
        return notes

    def own_images(self) -> list[str]:
        return images_of_pods(self.job, self.placement)

    def can_share_a_cluster(self, other: Placement) -> bool:
        rests = [each.model_dump(exclude=_PER_POOL_KEYS) for each in (self.placement, other)]
        bills_when_idle = self.placement.options.get("min_nodes")
        return self.placement != other and rests[0] == rests[1] and not bills_when_idle

    def pools_of(self, cluster: Cluster) -> list[Pool]:
        """Returns the pools of a cluster at this placement, with a training pool for each choice or kind of step."""
        system, training, *own = self.pools(cluster.machines)
        trainers = self.pools_of_the_steps(cluster) or [
            replace(self, job=self.job.at(each.placement), placement=each.placement).training_pool(each.machines)
            for each in cluster.choices
        ]
        free = (name for number in count(2) if (name := f"{TRAIN_POOL}{number}") not in [pool.name for pool in own])
        further = [replace(pool, name=next(free)) for pool in trainers[1:]]
        return [system, *(trainers[:1] or [training]), *further, *own]

    def pool_in_use(self, cluster: Cluster) -> Pool:
        """Returns the training pool that belongs to the cluster's current placement, or to its step."""
        if cluster.steps:
            return self.pools_of(cluster)[1 + cluster.pool]
        placements = [each.placement for each in cluster.choices] or [cluster.placement]
        return self.pools_of(cluster)[1 + placements.index(cluster.placement)]

    def usual_scale_up_policy(self, cluster: Cluster, *, is_restricted: bool) -> ScaleUpPolicy:
        """
        Returns the default policy for waiting for nodes, which a target may adjust.

        :param is_restricted: Whether the API endpoint is private or limited to some addresses. If such an endpoint
            never answers, it is most likely out of Airflow's reach.
        """
        ours = self.pool_in_use(cluster).name
        seconds = networks.SECONDS_FOR_A_RESTRICTED_ENDPOINT if is_restricted else networks.SECONDS_FOR_AN_OPEN_ENDPOINT
        return ScaleUpPolicy(
            self.traits.error_patterns,
            autoscaler_namespace="kube-system",
            pool=ours,
            other_pools=[pool.name for pool in self.pools_of(cluster) if pool.name != ours],
            seconds_for_a_first_answer=seconds,
            advice_on_silence=networks.UNREACHABLE_ADVICE * is_restricted,
        )

    def usual_pod_options(self) -> PodOptions:
        """Returns the default pod options, which a target may adjust."""
        most = dict.fromkeys(["cpus", "memory"], math.inf)
        with suppress(BadInputError, PlacementError):  # the lease omits a machine's memory, and the catalog may change
            most = self._most_for_the_script()
        return PodOptions(
            namespace=NAMESPACE,
            train_image=image_of(self.job, self.placement),
            image_mirror=mirror_of(self.placement),
            most_cpus=most["cpus"],
            most_megabytes=most["memory"] * 1024,
            has_identity=self.has_identity(),
            identity_stores=self.identity_stores(),
        )

    def _most_for_the_script(self) -> dict[str, float]:
        amounts = self.catalog.most_for_a_script(self.training_pool().machine)
        return {key: amount or math.inf for key, amount in amounts.items()}
