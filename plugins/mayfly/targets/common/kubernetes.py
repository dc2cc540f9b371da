"""Base classes for the targets whose cluster runs Kubernetes."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from mayfly import names
from mayfly.cluster import Cluster
from mayfly.errors import ProvisionError, UnreachableError
from mayfly.gang.error_patterns import ScaleUpPolicy
from mayfly.gang.kubernetes.options import PLACEHOLDERS, TENANT_LABEL, KubernetesObject, PodOptions
from mayfly.gang.kubernetes.pods import GANG_LABEL
from mayfly.gang.spec import GangSpec
from mayfly.job import Job
from mayfly.targets.base import Target

if TYPE_CHECKING:
    from mayfly.gang.kubernetes.gang import PodGang


@dataclass(frozen=True)
class ClusterAccess(ABC):
    """
    The credentials for one Kubernetes cluster, and the settings that a gang's pods need there.

    :param cluster: The cluster's record.
    """

    cluster: Cluster

    @abstractmethod
    def kubeconfig(self) -> dict[str, Any]:
        """Builds a new kubeconfig, which is never stored. Raises ProvisionError if the cluster has ended."""

    def exec_credential(self) -> Callable[[], dict[str, str]] | None:
        """
        Returns a function that makes the `status` of a new ExecCredential.

        Only a target whose kubeconfig token expires before the cluster does needs one. Others return None.
        """
        return None

    @abstractmethod
    def namespace(self) -> str:
        """Returns the namespace in which the gang runs."""

    def tenant(self) -> str | None:
        """Returns the cluster's name if others use the namespace too, and else None. See `PodOptions.tenant`."""
        return None

    @abstractmethod
    def pod_options(self, spec: GangSpec) -> PodOptions:
        """Returns the settings that the gang's pods need in order to run on this cluster."""

    def scale_up_policy(self, job: Job) -> ScaleUpPolicy | None:
        """Returns how to wait for the nodes after `pulumi up`, or None if they are ready by then."""
        return None

    def machine_check(self) -> Callable[[KubernetesObject], bool] | None:
        """
        Returns a function that says whether a Node's machine has certainly stopped, or None if there is no way to tell.

        A machine that is still stopping does not count, since its rank may still be saving.
        """
        return None

    def discard_node(self, node: str) -> None:
        """Has a faulty node replaced, on a cluster where nothing else would. It may be gone already."""
        return

    def is_alive(self) -> bool:
        """Returns whether the cluster may be running: False only if it is known to have ended or not to be built."""
        try:
            with suppress(UnreachableError):
                self.kubeconfig()
        except ProvisionError:
            return False
        return True


class PodTarget(Target):
    """A target whose ranks are pods. The Kubernetes client is imported late, since `plan` must not wait for it."""

    @abstractmethod
    def access(self, cluster: Cluster) -> ClusterAccess:
        """Returns the credentials and pod settings for a cluster."""

    def gang(self, spec: GangSpec) -> "PodGang":
        from mayfly.gang.kubernetes.gang import PodGang

        access = self.access(spec.cluster)
        options, policy = access.pod_options(spec), access.scale_up_policy(spec.job)
        if spec.step:
            options = replace(options, step_id=names.digest(spec.cluster.name, spec.step_key, length=12))
        return PodGang(
            spec,
            access.kubeconfig,
            options,
            policy,
            self.traits.pulls_images,
            access.machine_check(),
            access.discard_node,
        )

    def has_live_ranks(self, cluster: Cluster) -> bool:
        from mayfly.gang.kubernetes.api import KubernetesApi

        access = self.access(cluster)
        selector = f"{GANG_LABEL},{TENANT_LABEL}={tenant}" if (tenant := access.tenant()) else GANG_LABEL
        try:
            pods = KubernetesApi(access.kubeconfig).items(
                f"/api/v1/namespaces/{access.namespace()}/pods", labelSelector=selector
            )
        except ProvisionError:
            return False
        ranks = (pod for pod in pods if not pod["metadata"]["labels"][GANG_LABEL].startswith(PLACEHOLDERS))
        return any(pod["status"].get("phase") not in {"Succeeded", "Failed"} for pod in ranks)
