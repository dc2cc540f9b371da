"""The `aks` target: a resource group with a cluster, and two small things outside it that are swept by name."""

import re
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mayfly.catalog import Machine
from mayfly.errors import BadInputError, ProvisionError, QuotaError, StockOutError
from mayfly.gang.pods import GPU, account_of
from mayfly.gang.support import Manifest, PodSupport, image_of
from mayfly.gang.symptoms import Patience, Symptom
from mayfly.job import Job, Placement
from mayfly.lease import INSTALLATION_LABEL, Cluster, Lease
from mayfly.targets import azure_terms
from mayfly.targets.aks import account, blob_driver, bootstrap
from mayfly.targets.aks.device_plugin import DEVICE_PLUGIN
from mayfly.targets.aks.options import (
    ACR_PULL,
    BOOTSTRAP_GROUP,
    BOOTSTRAP_IDENTITY,
    REGISTRIES,
    AksOptions,
    check,
)
from mayfly.targets.azure_terms import IDENTITIES, arm_id, role_id
from mayfly.targets.base import Finding, LastingStack, ObjectionError, Sighting
from mayfly.targets.cloud import NAMESPACE, CloudTarget
from mayfly.targets.pools import TRAIN_POOL, Offer, Pool
from mayfly.targets.remote import connection_of, wait_until_gone

if TYPE_CHECKING:
    from mayfly.targets.aks.api import AksApi

_NODES = "-nodes"
_SPOT_TAINT = "kubernetes.azure.com/scalesetpriority"
_SECONDS_FOR_A_NEW_ROLE = 600
_MACHINE = r"azure://(/subscriptions/[\w./()-]+/virtualMachineScaleSets/[\w-]+/virtualMachines/\d+)"
_STOPPED = {"PowerState/stopped", "PowerState/deallocated"}
_SYMPTOMS = (
    Symptom(
        QuotaError,
        r"InsufficientVCPUQuota|QuotaExceeded|ExceedsQuotaLimit|exceeding approved",
        f"Ask for more under {account.QUOTA_PAGE}, or train on less. `mayfly doctor JOB` shows what is free.",
    ),
    Symptom(
        StockOutError,
        r"AllocationFailed|Overconstrained\w*AllocationRequest|SkuNotAvailable|CapacityHeavyUsage|OutOfResource\.",
        "The region has none of these machines now. Add a placement in another region, or drop `zones`.",
    ),
    *azure_terms.access_symptoms("aks", "AKS", "Microsoft.ContainerService"),
    Symptom(
        ProvisionError,
        r"VMSizeNotSupported|is not allowed in your subscription|LocationNotAvailable|NoRegisteredProviderFound",
        "The region does not sell you a machine. `az vm list-skus --location REGION` shows those that it does, for "
        "`instance_type` and `system_instance_type`.",
    ),
)


class AksTarget(CloudTarget):
    name = "aks"
    options = AksOptions
    offer = Offer("aks", "Standard_D4s_v5", azure_terms.SIZE_PATTERN, range(30, 2049))
    extra_modules = ("pulumi_azure_native", "azure.identity", "azure.mgmt.containerservice", "azure.mgmt.resource")
    usual_conn_id = azure_terms.USUAL_CONN_ID
    account_keys = ("conn_id", "subscription")
    own_store = "az"
    symptoms = _SYMPTOMS
    passing_failure = "ConcurrentFederatedIdentityCredentialsWrites"  # by two runs with one identity
    bootstrap_options = bootstrap.Options
    permissions = account.ADVICE
    price_region = "eastus"
    credential_variables = azure_terms.CREDENTIAL_VARIABLES

    def pools(self, job: Job, placement: Placement, frozen: Sequence[Machine] = ()) -> list[Pool]:
        return self.offer.pools(job, _options(placement), frozen)

    def login_file(self) -> Path:
        return azure_terms.login_file()

    def admit(self, job: Job, placement: Placement) -> Placement:
        check(job.labels, _options(placement))
        if any(pool.has_tpus for pool in self.pools(job, placement)):
            raise ObjectionError("aks has no TPU. Use gke.", "accelerators")
        return super().admit(job, placement)

    def resources(self, job: Job, placement: Placement) -> list[str]:
        options, pools = _options(placement), self.pools(job, placement)
        added = [pool for pool in pools[1:] if pool.spot or pool.min_nodes]
        lines = [
            f"azure-native:resources:ResourceGroup: in {options.region}",
            "azure-native:containerservice:ManagedCluster",
            *(f"  {pool}" for pool in pools if pool not in added),
            *(f"azure-native:containerservice:AgentPool: {pool}" for pool in added),
        ]
        if identity := self._identity(job, placement):
            lines.append(f"azure-native:managedidentity:FederatedIdentityCredential: on {identity}")
        if options.registry:
            lines.append(f"azure-native:authorization:RoleAssignment: AcrPull on {options.registry}")
        return lines

    def has_identity(self, job: Job, placement: Placement) -> bool:
        has_one = not job.storage_conn_id or bool(_options(placement).identity)
        return has_one and super().has_identity(job, placement)

    def locate(self, job: Job, placement: Placement) -> dict[str, str]:
        options = _options(placement)
        found = {"conn_id": self.connection_id(placement), "subscription": options.subscription or ""}
        subscription = found["subscription"] = _api(found).subscription
        if identity := self._identity(job, placement):
            found["identity"] = arm_id(identity, IDENTITIES, subscription)
            if found["identity"].split("/")[2].lower() != subscription.lower():
                raise BadInputError(
                    f"The `identity` of an `aks` placement must be in its subscription, {subscription}."
                )
        if options.registry:
            found["registry"] = arm_id(options.registry, REGISTRIES, subscription)
        return found

    def prepare(self, job: Job, cluster: Cluster) -> dict[str, str]:
        if "identity" not in cluster.found:
            return {}
        if not (identity := _api(cluster.found).get(cluster.found["identity"])):
            raise ProvisionError(
                f"the pods' identity {cluster.found['identity']} does not exist. Run `mayfly bootstrap aks`, name "
                "another as `identity`, or give the pods keys with `storage_conn_id`."
            )
        return {"client_id": identity["properties"]["clientId"]}

    def provider_environment(self, cluster: Cluster) -> dict[str, str]:
        return _api(cluster.found).provider_environment()

    def program_inputs(self, lease: Lease, cluster: Cluster) -> dict[str, Any]:
        options, found = _options(cluster.placement), cluster.found
        system, *pools = map(_pool_inputs, self.pools(lease.job, cluster.placement, cluster.machines))
        federation = grant = None
        if "identity" in found:
            parts, subject = found["identity"].split("/"), f"system:serviceaccount:{NAMESPACE}:{account_of(lease.job)}"
            federation = {"resource_group": parts[4], "identity": parts[-1], "subject": subject}
        if "registry" in found:
            role = role_id(found["registry"].split("/")[2], ACR_PULL)
            grant = {"name": _grant_name(cluster), "scope": found["registry"], "role": role}
        return {
            "name": cluster.name,
            "node_resource_group": _node_group(cluster),
            "region": options.region,
            "zones": list(options.zones),
            "tags": lease.labels,
            "kubernetes_version": options.kubernetes_version,
            "ssh_public_key": options.ssh_public_key,
            "mounts_buckets": bool(self.mounted(lease.job, lease.inputs)),
            "system_pool": system,
            "pools": pools,
            "federation": federation,
            "registry_grant": grant,
        }

    def patience(self, job: Job, placement: Placement) -> Patience:
        for_the_role = _SECONDS_FOR_A_NEW_ROLE if _options(placement).registry else 0
        return Patience(_SYMPTOMS, autoscaler_namespace="kube-system", seconds_for_a_new_grant=for_the_role)

    def inventory(self, found: Mapping[str, str], installation: str) -> list[Sighting]:
        # The nodes' group gets its cluster's tags, and may be all that is left of it.
        groups = _api(found).groups_tagged(INSTALLATION_LABEL, installation)
        tags = {group["name"].lower().removesuffix(_NODES): group.get("tags") or {} for group in groups}
        placement = Placement(target=self.name)
        return [Sighting(Cluster(name=name, placement=placement, found=dict(found)), tags[name]) for name in tags]

    def exists(self, cluster: Cluster) -> bool:
        api = _api(cluster.found)
        return any(api.get(resource) is not None for resource in _ids(api, cluster))

    def remove_by_name(self, cluster: Cluster) -> None:
        api = _api(cluster.found)
        for resource in _ids(api, cluster):
            wait_until_gone(resource, partial(api.delete_or_see_gone, resource))

    def kubeconfig(self, cluster: Cluster) -> dict[str, Any]:
        if kubeconfig := _api(cluster.found).kubeconfig(cluster.name, cluster.name):
            return kubeconfig
        raise ProvisionError(f"The cluster {cluster.name} is gone, or not built yet.")

    def machine_check(self, cluster: Cluster) -> Callable[[Manifest], bool]:
        def is_gone(node: Manifest) -> bool:
            if not (named := re.fullmatch(_MACHINE, node["spec"].get("providerID", ""))):
                return False
            view = _api(cluster.found).get(f"{named[1]}/instanceView")
            return view is None or any(each.get("code") in _STOPPED for each in view.get("statuses", ()))

        return is_gone

    def pod_support(self, lease: Lease, cluster: Cluster) -> PodSupport:
        client_id = cluster.found.get("client_id")
        has_gpus = any(pool.gpus for pool in self.pools(lease.job, cluster.placement, cluster.machines))
        buckets = {path: each.bucket for path, each in self.mounted(lease.job, lease.inputs).items() if each.bucket}
        return PodSupport(
            namespace=NAMESPACE,
            train_image=image_of(lease.job),
            node_selector={"kubernetes.azure.com/agentpool": TRAIN_POOL},
            tolerated_taints=[_SPOT_TAINT] if _options(cluster.placement).use_spot else [],
            pod_labels={"azure.workload.identity/use": "true"} if client_id else {},
            account_annotations={"azure.workload.identity/client-id": client_id} if client_id else {},
            has_identity=self.has_identity(lease.job, cluster.placement),
            identity_stores=self.identity_stores(cluster.placement),
            mounted={path: blob_driver.volume(path) for path in buckets},
            cluster_objects=[
                {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": NAMESPACE}},
                *[DEVICE_PLUGIN] * has_gpus,
                *(each for path in buckets for each in blob_driver.objects(path, buckets[path], str(client_id))),
            ],
        )

    def examine(self, job: Job, cluster: Cluster) -> Iterator[Finding]:
        region = str(_options(cluster.placement).region)
        return account.examine(_api(cluster.found), region, self.pools(job, cluster.placement, cluster.machines))

    def bootstrap(self, options: bootstrap.Options) -> LastingStack:
        conn_id = self.connection_id(Placement(target=self.name, conn_id=options.conn_id))
        return bootstrap.stack(options, _api({"conn_id": conn_id, "subscription": options.subscription or ""}))

    def _identity(self, job: Job, placement: Placement) -> str | None:
        is_needed = self.has_identity(job, placement) or any(
            store.scheme == self.own_store and (mount.mode == "mount" or not job.conn_id_of(mount))
            for mount in job.file_mounts.values()
            if (store := job.bucket if mount.run else mount.bucket)
        )
        return _options(placement).identity or (f"{BOOTSTRAP_GROUP}/{BOOTSTRAP_IDENTITY}" if is_needed else None)


def _options(placement: Placement) -> AksOptions:
    return AksOptions.model_validate(placement.options)


def _api(found: Mapping[str, str]) -> "AksApi":
    from mayfly.targets.aks.api import AksApi

    return AksApi(connection_of(found), found["subscription"])


def _node_group(cluster: Cluster) -> str:
    """Named, since the default can be longer than a node's label may be."""
    return cluster.name + _NODES


def _grant_name(cluster: Cluster) -> str:
    return str(uuid.uuid5(uuid.NAMESPACE_URL, cluster.name))


def _ids(api: "AksApi", cluster: Cluster) -> list[str]:
    """All that a run can leave, what bills first. The nodes' group goes with the first, unless that went wrong."""
    ids = [api.group_id(cluster.name), api.group_id(_node_group(cluster))]
    if identity := cluster.found.get("identity"):
        ids.append(f"{identity}/federatedIdentityCredentials/{cluster.name}")
    if registry := cluster.found.get("registry"):
        ids.append(f"{registry}/providers/Microsoft.Authorization/roleAssignments/{_grant_name(cluster)}")
    return ids


def _pool_inputs(pool: Pool) -> dict[str, Any]:
    return {
        "name": pool.name,
        "vm_size": pool.machine.instance_type,
        "spot": pool.spot,
        "min_nodes": pool.min_nodes,
        "max_nodes": pool.max_nodes,
        "disk_gb": pool.disk_gb,
        "taints": [f"{GPU}=present:NoSchedule"] if pool.gpus else [],
    }


TARGET = AksTarget()
