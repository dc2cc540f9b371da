"""The inputs of the Pulumi program for GKE, and the lookups before and after it runs."""

from collections.abc import Mapping
from contextlib import suppress
from datetime import timedelta
from typing import Any

from mayfly.errors import ProvisionError, UnreachableError
from mayfly.job import Job
from mayfly.targets.base import ClusterSpec
from mayfly.targets.common.own_program import ReplaceableProgram
from mayfly.targets.common.pools import Pool
from mayfly.targets.gke import network, node_pools
from mayfly.targets.gke.plan import GkePlan, api_of, is_queued, options_of, path_of
from mayfly.transfer import uniform_access

_LONGEST_EXCLUSION = timedelta(days=30)


class GkeProgram(ReplaceableProgram):
    """Supplies the inputs of include/pulumi_programs/gke.py."""

    def objection(self, job: Job) -> str | None:
        api, options = api_of(self.cluster.provider_data), options_of(self.cluster.placement)
        for name in GkePlan(job, self.cluster.placement).buckets_for_the_identity():
            with suppress(UnreachableError):  # this read permission is optional
                if api.bucket_has_acls(name):
                    return f"gs://{name} would refuse the pods. {uniform_access.ADVICE}."
        return network.why_not_usable(api, self.cluster.provider_data["project"], options, job.num_nodes + 1)

    def prepare(self, job: Job) -> dict[str, str]:
        # Only for a new cluster: one that an earlier release began to create has no pool that queues.
        placements = [self.cluster.placement, *(each.placement for each in self.cluster.steps.values())]
        is_flexible = any(options_of(each).flex_start for each in placements)
        return {"queues": "true"} if self.cluster.state == "planned" and is_flexible else {}

    def environment(self) -> dict[str, str]:
        return api_of(self.cluster.provider_data).provider_environment() | {
            "GOOGLE_PROJECT": self.cluster.provider_data["project"]
        }

    def is_found_by_name(self, resource_type: str, inputs: Mapping[str, Any]) -> bool:
        is_the_cluster = (resource_type, inputs.get("name")) == ("gcp:container/cluster:Cluster", self.cluster.name)
        is_a_pool = resource_type == "gcp:container/nodePool:NodePool"
        return is_the_cluster or (is_a_pool and str(inputs.get("cluster")).endswith(self.cluster.name))

    def inputs(self, spec: ClusterSpec) -> dict[str, Any]:
        options = options_of(self.cluster.placement)
        job, (system, *pools) = spec.job, GkePlan(spec.job, self.cluster.placement).pools_of(self.cluster)
        quiet_until = min(spec.deadline + timedelta(hours=1), spec.created + _LONGEST_EXCLUSION)
        return {
            "name": self.cluster.name,
            "project": self.cluster.provider_data["project"],
            "location": options.location,
            "zones": options.zones,
            "labels": spec.labels,
            "kubernetes_version": options.kubernetes_version,
            "network": {
                **dict(zip(("name", "subnetwork"), options.network_paths, strict=True)),
                **options.model_dump(
                    include={"pods_range", "services_range", "private_endpoint", "authorized_networks"}
                ),
                "private_nodes": options.has_private_nodes,
            },
            "node_service_account": options.node_service_account,
            "gpu_driver": options.gpu_driver.upper(),
            "no_upgrades": [f"{moment:%Y-%m-%dT%H:%M:%SZ}" for moment in (spec.created, quiet_until)],
            "mounts_buckets": bool(GkePlan(spec.job, self.cluster.placement).mounted(spec.inputs)),
            "system_pool": {
                "name": system.name,
                "machine_type": system.machine.instance_type,
                "disk_gb": system.disk_gb,
            },
            "pools": [self._pool_inputs(pool, index, job) for index, pool in enumerate(pools)],
        } | ({"frees_idle_nodes": True} if self.cluster.steps else {})

    def _pool_inputs(self, pool: Pool, index: int, job: Job) -> dict[str, Any]:
        cluster = self.cluster
        for steps in cluster.training_pools[index : index + 1]:
            job = GkePlan(job, cluster.placement).sized_for(cluster, steps, one_gang=True).job
            cluster = cluster.for_step(steps[0])
        return node_pools.inputs(pool, job, options_of(cluster.placement), is_queued=is_queued(pool, job, cluster))

    def describe(self) -> dict[str, str]:
        if (
            not (described := api_of(self.cluster.provider_data).cluster(path_of(self.cluster)))
            or not described.endpoint
        ):
            raise ProvisionError(f"The cluster {self.cluster.name} is {'still being built' if described else 'gone'}.")
        return {"endpoint": described.endpoint, "authority": described.master_auth.cluster_ca_certificate}
