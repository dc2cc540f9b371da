"""The inputs of the Pulumi program for Azure ML, and the lookups before it runs."""

from collections.abc import Mapping
from typing import Any

from mayfly.cluster import DEADLINE_LABEL, INSTALLATION_LABEL, RUN_LABEL, Cluster
from mayfly.job import Job
from mayfly.targets.azureml import account, network
from mayfly.targets.azureml.options import compute_name, of_the_pool, pool_name
from mayfly.targets.azureml.plan import AzureMlPlan, has_secrets, options_of, workspace_of
from mayfly.targets.base import ClusterSpec
from mayfly.targets.common import azure_network
from mayfly.targets.common.own_program import ReplaceableProgram
from mayfly.targets.common.pools import Pool
from mayfly.toolchain import NODE_BUNDLE

# Azure's documentation is inconsistent on whether a compute keeps tags, so these are in its description too.
DESCRIBED_LABELS = (INSTALLATION_LABEL, RUN_LABEL, DEADLINE_LABEL)
WITH_SECRETS = "with-secrets"
COMPUTES_FOUND = "computes"  # in the provider data of a cluster that has no lease
_BYTES_FOR_THE_IMAGE = 20 * 2**30


class AzureMlProgram(ReplaceableProgram):
    """Supplies the inputs of include/pulumi_programs/azureml.py."""

    deletes = False

    def objection(self, job: Job) -> str | None:
        options, workspace = options_of(self.cluster.placement), workspace_of(self.cluster.provider_data)
        flags = f"--resource-group {options.resource_group} --workspace {options.workspace}"
        command = f"`mayfly bootstrap azureml {flags}`"
        if not (found := workspace.api.get(workspace.id)):
            return f"there is no workspace {workspace.id}. Check `resource_group` and `workspace`, or run {command}."
        if options.region not in (None, region := found["location"]):
            return f"the workspace {options.workspace} is in {region}, not in {options.region}. Drop `region`."
        if not (identity := workspace.api.get(wanted := self.cluster.provider_data["identity"])):
            return f"the nodes' identity {wanted} does not exist. Run {command}, or name `identity`."
        if job.bucket and account.lacks_every_role(workspace.api, identity["properties"]["principalId"], job.bucket):
            return (
                f"the workspace cannot mount {job.bucket}: the nodes' identity {identity['name']} has no role there, "
                "which it needs even with keys. Give it Storage Blob Data Contributor, or use bootstrap's storage."
            )
        if objection := network.why_not_usable(workspace.api, options, found, job.num_nodes):
            return objection
        sizes = workspace.regional(region, "vmSizes")
        return next(
            filter(None, (account.why_size_unavailable(sizes, each, region) for each in self._pools(job))), None
        )

    def _pools(self, job: Job) -> list[Pool]:
        plan = AzureMlPlan(job, self.cluster.placement)
        return plan.pools_of_the_steps(self.cluster) or [plan.training_pool(self.cluster.machines)]

    def prepare(self, job: Job) -> dict[str, str]:
        NODE_BUNDLE.paths()
        workspace = workspace_of(self.cluster.provider_data)
        region = workspace.existing(workspace.id)["location"]
        additions = {
            "region": region,
            "client_id": workspace.existing(self.cluster.provider_data["identity"])["properties"]["clientId"],
        }
        sizes = workspace.regional(region, "vmSizes")
        for index, pool in enumerate(self._pools(job)):
            size = account.size_on_offer(sizes, pool) or {}
            additions[of_the_pool("memory_gb", index)] = str(size.get("memoryGB") or 2)
            additions[of_the_pool("disk_bytes", index)] = str(account.disk_bytes(size))
        if has_secrets(job):
            from mayfly.targets.azureml.vault import Vault

            additions |= workspace.find_the_vault()
            Vault(workspace.api, additions["vault_url"], self.cluster.name).names()  # fails early, while nothing bills
        return additions

    def room_for_copies(self) -> int | None:
        disk = int(self.cluster.provider_data[of_the_pool("disk_bytes", self.cluster.pool)])
        return max(0, disk - _BYTES_FOR_THE_IMAGE) if disk else None

    def environment(self) -> dict[str, str]:
        return workspace_of(self.cluster.provider_data).api.provider_environment()

    def is_found_by_name(self, resource_type: str, inputs: Mapping[str, Any]) -> bool:
        computes = [compute_name(each) for each in pool_names(self.cluster)]
        return resource_type.endswith(":Compute") and inputs.get("computeName") in computes

    def inputs(self, spec: ClusterSpec) -> dict[str, Any]:
        options, (pool, *others) = options_of(self.cluster.placement), self._pools(spec.job)
        more = [
            {"name": compute_name(name), "vm_size": each.machine.instance_type, "max_nodes": each.max_nodes}
            for name, each in zip(pool_names(self.cluster)[1:], others, strict=True)
        ]
        words = [self.cluster.name, *(spec.labels[label] for label in DESCRIBED_LABELS)]
        return {
            "name": compute_name(self.cluster.name),
            "resource_group": options.resource_group,
            "workspace": options.workspace,
            "region": self.cluster.provider_data["region"],
            "description": " ".join(words + [WITH_SECRETS] * ("vault" in self.cluster.provider_data)),
            "tags": spec.labels,
            "identity": self.cluster.provider_data["identity"],
            "vm_size": pool.machine.instance_type,
            "spot": pool.spot,
            "min_nodes": pool.min_nodes,
            "max_nodes": pool.max_nodes,
            "idle_seconds": int(options.idle_scale_down.total_seconds()),
            "subnet": options.subnet
            and azure_network.subnet_id(options.subnet, self.cluster.provider_data["subscription"]),
            "private_nodes": options.private_nodes,
        } | ({"more_computes": more} if more else {})


def pool_names(cluster: Cluster) -> list[str]:
    """Returns the `pool_name` of each of a cluster's computes."""
    count = len(cluster.training_pools) or int(cluster.provider_data.get(COMPUTES_FOUND, 1))
    return [pool_name(cluster.name, pool) for pool in range(count)]
