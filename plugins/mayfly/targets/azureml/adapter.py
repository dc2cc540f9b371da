"""The entry point of the `azureml` target, which also finds and deletes its computes."""

from collections.abc import Mapping
from contextlib import ExitStack, suppress
from functools import partial
from typing import TYPE_CHECKING

from mayfly.cluster import Cluster
from mayfly.errors import UnreachableError
from mayfly.gang.credentials import StorageAccess
from mayfly.gang.spec import GangSpec
from mayfly.job import Job, Placement
from mayfly.job.steps import MOST_STEPS
from mayfly.targets.azureml.admin import AzureMlAdmin
from mayfly.targets.azureml.options import AzureMlOptions, compute_name, pool_name
from mayfly.targets.azureml.plan import TRAITS, AzureMlPlan, workspace_of
from mayfly.targets.azureml.program import COMPUTES_FOUND, DESCRIBED_LABELS, WITH_SECRETS, AzureMlProgram, pool_names
from mayfly.targets.base import ListedCluster, Target
from mayfly.targets.common.helpers import wait_until_gone

if TYPE_CHECKING:
    from mayfly.targets.azureml.gang import JobGang
    from mayfly.targets.azureml.vault import Vault
    from mayfly.targets.azureml.workspace import Workspace


class AzureMlTarget(Target):
    """Runs jobs on Azure ML. A cluster is a compute in a long-lived workspace, with its jobs and its secrets."""

    name = "azureml"
    options = AzureMlOptions
    traits = TRAITS
    admin = AzureMlAdmin()

    def plan(self, job: Job, placement: Placement) -> AzureMlPlan:
        return AzureMlPlan(job, placement)

    def program(self, cluster: Cluster) -> AzureMlProgram:
        return AzureMlProgram(cluster)

    def exists(self, cluster: Cluster) -> bool:
        workspace = workspace_of(cluster.provider_data)
        if any(workspace.api.get(workspace.compute_id(name)) for name in pool_names(cluster)):
            return True
        if any(job.needs_a_cancel for job in workspace.unfinished_jobs(cluster.name)):
            return True
        return bool((vault := _vault(cluster, workspace)) and vault.names())

    def delete(self, cluster: Cluster) -> None:
        # The compute is deleted whatever else fails. It goes last, because it is what the reaper's inventory finds.
        workspace = workspace_of(cluster.provider_data)
        with ExitStack() as afterwards:
            afterwards.callback(wait_until_gone, cluster.name, partial(_delete_the_computes, cluster, workspace))
            afterwards.callback(_clear_the_vault, cluster, workspace)
            workspace.end_jobs(cluster.name)

    def inventory(self, provider_data: Mapping[str, str], installation: str) -> list[ListedCluster]:
        workspace, listed = workspace_of(provider_data), dict[str, ListedCluster]()
        for compute in workspace.computes():
            name, *values = str(compute["properties"].get("description") or "none").split() or ["none"]
            possible = [compute_name(pool_name(name, pool)) for pool in range(MOST_STEPS)]
            if compute["name"].lower() not in possible or values[:1] != [installation]:
                continue
            if name not in listed:
                cluster = Cluster(name=name, placement=Placement(target=self.name), provider_data=dict(provider_data))
                with suppress(UnreachableError):  # a failed lookup must not hide the compute
                    cluster.provider_data |= workspace.find_the_vault() if WITH_SECRETS in values else {}
                listed[name] = ListedCluster(cluster, dict(zip(DESCRIBED_LABELS, values, strict=False)))
            if (count := possible.index(compute["name"].lower()) + 1) > len(pool_names(listed[name].cluster)):
                listed[name].cluster.add_provider_data({COMPUTES_FOUND: str(count)})
        return list(listed.values())

    def has_live_ranks(self, cluster: Cluster) -> bool:
        return bool(workspace_of(cluster.provider_data).unfinished_jobs(cluster.name))

    def gang(self, spec: GangSpec) -> "JobGang":
        from mayfly.targets.azureml.gang import JobGang
        from mayfly.targets.azureml.submission import Submission

        plan = self.plan(spec.job, spec.cluster.placement)
        access = StorageAccess(plan.has_identity(), plan.identity_stores())
        return JobGang(spec, Submission(spec, plan.mounted(spec.inputs), access), partial(_vault, spec.cluster))


def _vault(cluster: Cluster, workspace: "Workspace") -> "Vault | None":
    """Returns the cluster's key vault, or None if it uses none or the vault is gone."""
    from mayfly.targets.azureml.vault import Vault

    # ARM is asked first, since the URL of a deleted vault never answers.
    if "vault" in cluster.provider_data and workspace.api.get(cluster.provider_data["vault"]):
        return Vault(workspace.api, cluster.provider_data["vault_url"], cluster.name)
    return None


def _delete_the_computes(cluster: Cluster, workspace: "Workspace") -> bool:
    """Asks Azure to delete each of the cluster's computes, and returns whether all are gone."""
    are_gone = [workspace.delete_or_see_gone(name) for name in pool_names(cluster)]
    return all(are_gone)


def _clear_the_vault(cluster: Cluster, workspace: "Workspace") -> None:
    if vault := _vault(cluster, workspace):
        vault.clear()


TARGET = AzureMlTarget()
