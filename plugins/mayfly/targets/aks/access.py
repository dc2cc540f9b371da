"""The kubeconfig of an AKS cluster, and the settings that pods need there."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from mayfly.errors import ProvisionError
from mayfly.gang.error_patterns import ScaleUpPolicy
from mayfly.gang.kubernetes.options import KubernetesObject, PodOptions
from mayfly.gang.spec import GangSpec
from mayfly.job import Job
from mayfly.targets.aks import blob_driver
from mayfly.targets.aks.error_patterns import SUBNET_JOIN_DENIED
from mayfly.targets.aks.plan import AksPlan, api_of, options_of
from mayfly.targets.common.device_plugin import device_plugin
from mayfly.targets.common.kubernetes import ClusterAccess
from mayfly.targets.common.managed_kubernetes import NAMESPACE

_SPOT_TAINT = "kubernetes.azure.com/scalesetpriority"
_SECONDS_FOR_A_NEW_ROLE = 600
_MACHINE = r"azure://(/subscriptions/[\w./()-]+/virtualMachineScaleSets/[\w-]+/virtualMachines/\d+)"
_STOPPED = {"PowerState/stopped", "PowerState/deallocated"}


class AksAccess(ClusterAccess):
    """Fetches an AKS cluster's kubeconfig, and sets up pods for its pools, workload identity and blob mounts."""

    def kubeconfig(self) -> dict[str, Any]:
        # AKS's own private zone resolves only in the nodes' network. The public name has the private address too.
        is_unresolved = (
            bool(self.cluster.placement.options.get("private_cluster"))
            and "private_dns_zone" not in self.cluster.provider_data
        )
        if kubeconfig := api_of(self.cluster.provider_data).kubeconfig(
            self.cluster.name, self.cluster.name, by_public_name=is_unresolved
        ):
            return kubeconfig
        raise ProvisionError(f"The cluster {self.cluster.name} is gone, or not built yet.")

    def namespace(self) -> str:
        return NAMESPACE

    def pod_options(self, spec: GangSpec) -> PodOptions:
        plan = AksPlan(spec.job, self.cluster.placement)
        client_id = self.cluster.provider_data.get("client_id")
        has_gpus = any(pool.gpus for pool in plan.pools_of(self.cluster))
        buckets = {path: each.bucket for path, each in plan.mounted(spec.inputs).items() if each.bucket}
        return replace(
            usual := plan.usual_pod_options(),
            node_selector={"kubernetes.azure.com/agentpool": plan.pool_in_use(self.cluster).name},
            tolerated_taints=[_SPOT_TAINT] if options_of(self.cluster.placement).use_spot else [],
            pod_labels={"azure.workload.identity/use": "true"} if client_id else {},
            account_annotations={"azure.workload.identity/client-id": client_id} if client_id else {},
            mounted={path: blob_driver.volume(spec.step + path) for path in buckets},
            cluster_objects=[
                {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": NAMESPACE}},
                *[device_plugin(usual.image_mirror)] * has_gpus,
                *(
                    each
                    for path, bucket in buckets.items()
                    for each in blob_driver.objects(spec.step + path, bucket, str(client_id))
                ),
            ],
        )

    def scale_up_policy(self, job: Job) -> ScaleUpPolicy:
        options = options_of(self.cluster.placement)
        usual = AksPlan(job, self.cluster.placement).usual_scale_up_policy(
            self.cluster, is_restricted=options.private_cluster or bool(options.authorized_networks)
        )
        return replace(
            usual,
            error_patterns=(SUBNET_JOIN_DENIED, *usual.error_patterns),
            seconds_for_a_new_grant=_SECONDS_FOR_A_NEW_ROLE if options.registry else 0,
            passing_refusal="" if options.cluster_identity else SUBNET_JOIN_DENIED.pattern,
            seconds_for_a_passing_refusal=_SECONDS_FOR_A_NEW_ROLE,
        )

    def machine_check(self) -> Callable[[KubernetesObject], bool]:
        def is_gone(node: KubernetesObject) -> bool:
            if not (named := re.fullmatch(_MACHINE, node["spec"].get("providerID", ""))):
                return False
            view = api_of(self.cluster.provider_data).get(f"{named[1]}/instanceView")
            return view is None or any(each.get("code") in _STOPPED for each in view.get("statuses", ()))

        return is_gone
