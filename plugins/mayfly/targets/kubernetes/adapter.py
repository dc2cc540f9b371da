"""The `kubernetes` target's options, plan, program, access and checks."""

import json
import os
from collections.abc import Callable, Iterator, Mapping
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mayfly import connections
from mayfly.cluster import INSTALLATION_LABEL, Cluster
from mayfly.connections import Connection
from mayfly.errors import BadInputError, NoPermissionError, ProvisionError, UnreachableError
from mayfly.gang.error_patterns import ErrorPattern
from mayfly.job import Job, Placement
from mayfly.job.values import JobPath
from mayfly.targets.base import (
    Admin,
    CheckResult,
    ClusterSpec,
    ListedCluster,
    Overhead,
    Program,
    Traits,
)
from mayfly.targets.common.foreign_cluster import ForeignClusterAccess, ForeignClusterOptions, ForeignClusterPlan
from mayfly.targets.common.helpers import connection_of, kubeconfig_for
from mayfly.targets.common.kubeconfigs import Kubeconfigs, usual_files
from mayfly.targets.common.kubernetes import PodTarget
from mayfly.targets.common.pools import OLDEST_KUBERNETES

if TYPE_CHECKING:
    from mayfly.targets.common.namespaces import Namespaces

KUBECONFIG_VARIABLE = "MAYFLY_KUBECONFIG"  # passes it to the Pulumi plugin, and keeps it out of the state
_ERROR_PATTERNS = (
    ErrorPattern(NoPermissionError, r"\b401 ", "The cluster refuses the credentials. Log in again, or renew them."),
    ErrorPattern(NoPermissionError, r"\b403 ", "`mayfly doctor JOB` lists the rights that the cluster's user lacks."),
    ErrorPattern(
        ProvisionError, r'namespaces "\S+" not found', "The placement's `namespace` does not exist. Check it."
    ),
    ErrorPattern(
        ProvisionError, r"Connection refused|timed out|resolve", "The cluster does not answer. Is it running?"
    ),
)
TRAITS = Traits(
    overhead=Overhead(start=timedelta(seconds=30), save=timedelta(seconds=60), destroy=timedelta(seconds=30)),
    account_keys=("conn_id", "files", "context", "server", "namespace"),
    usual_conn_id="kubernetes_default",
    credential_variables=("KUBECONFIG",),
    knows_its_cloud=False,
    error_patterns=_ERROR_PATTERNS,
    needs_a_stated_price=True,
)


class KubernetesOptions(ForeignClusterOptions):
    """The keys of a `kubernetes` placement. docs/guides/kubernetes.md describes them."""

    context: str | None = None
    kubeconfig: JobPath | None = None


class KubernetesPlan(ForeignClusterPlan):
    """The plan of a job at a `kubernetes` placement."""

    def price_per_hour(self) -> float:
        """Returns zero unless the placement has a price, since a run does not rent an existing cluster."""
        return super().price_per_hour() or 0.0

    def resources(self) -> list[str]:
        options = _options(self.placement)
        by_file = options.context or options.kubeconfig
        where = by_file or f"the cluster of the connection {options.conn_id or TRAITS.usual_conn_id}"
        if options.namespace:
            return [f"Pods and their settings: in the namespace {options.namespace} on {where}"]
        return [f"mayfly:kubernetes:Namespace: on {where}"]

    def resolve_account(self) -> dict[str, str]:
        options = _options(self.placement)
        by_file = options.context or options.kubeconfig
        connection = connections.get(options.conn_id) if options.conn_id else None
        if not connection and not by_file:
            connection = connections.find("kubernetes_default")
        files = [options.kubeconfig] if options.kubeconfig else usual_files()
        known = Kubeconfigs(connection or Connection("none"), files)
        context = options.context or (connection and connection.setting("cluster_context"))
        # Never just the current one of ~/.kube/config: tonight that may be production.
        if options.kubeconfig or (
            connection and any(map(connection.setting, ("kube_config", "kube_config_path", "in_cluster")))
        ):
            context = context or known.current
        if not context:
            raise BadInputError(
                f"The `kubernetes` placement names no cluster. Give it a `context` ({known.contexts}), or a `conn_id`."
            )
        return {
            "conn_id": connection.conn_id if connection else "",
            "files": os.pathsep.join(map(str, files)),
            "context": str(context),
            "server": known.server_and_user(str(context))[0]["server"],
        } | ({"namespace": options.namespace} if options.namespace else {})


class KubernetesProgram(Program):
    """Supplies the inputs of include/pulumi_programs/kubernetes.py."""

    def prepare(self, job: Job) -> dict[str, str]:
        if (version := _namespaces(self.cluster).version()) < OLDEST_KUBERNETES:
            has, needs = (".".join(map(str, each)) for each in (version, OLDEST_KUBERNETES))
            raise ProvisionError(
                f"the cluster runs Kubernetes {has}. Upgrade it to {needs} or later, for native sidecars."
            )
        return {}

    def environment(self) -> dict[str, str]:
        return {KUBECONFIG_VARIABLE: json.dumps(KubernetesAccess(self.cluster).kubeconfig(), default=str)}

    def inputs(self, spec: ClusterSpec) -> dict[str, Any]:
        return {"name": self.cluster.name, "labels": spec.labels}


class SharedNamespaceProgram(KubernetesProgram):
    """The program of a run in the user's own namespace. It creates nothing, since the gang creates every object."""

    deletes = False

    def prepare(self, job: Job) -> dict[str, str]:
        from mayfly.targets.common.shared_namespace import RIGHTS_TO_CLEAN_UP

        namespace = self.cluster.provider_data["namespace"]
        if missing := _namespaces(self.cluster).missing_rights(namespace, RIGHTS_TO_CLEAN_UP):
            raise NoPermissionError(
                f"the run could not remove its objects from the namespace {namespace}, since the cluster's user may "
                f"not {', '.join(missing)}. docs/guides/kubernetes.md has a Role with those rights."
            )
        return super().prepare(job)

    def load(self, spec: ClusterSpec) -> Callable[[], None]:
        return lambda: None


class KubernetesAccess(ForeignClusterAccess):
    """Builds a kubeconfig from the user's context, as long as that still names the server on which the run began."""

    def kubeconfig(self) -> dict[str, Any]:
        provider_data = self.cluster.provider_data
        try:
            known = Kubeconfigs(
                connection_of(provider_data), [Path(path) for path in provider_data["files"].split(os.pathsep)]
            )
            server, user = known.server_and_user(provider_data["context"])
        except BadInputError as error:  # as while kubectl rewrites the file
            raise UnreachableError(str(error)) from None
        if server["server"] != provider_data["server"]:
            raise UnreachableError(
                f"The context {provider_data['context']} now leads to {server['server']}, "
                f"not to {provider_data['server']}. Point it back until the run has ended."
            )
        return kubeconfig_for(self.cluster, server, user)


class KubernetesAdmin(Admin):
    """Checks the user's permissions on the cluster."""

    def examine(self, job: Job, cluster: Cluster) -> Iterator[CheckResult]:
        from mayfly.targets.common import namespaces, shared_namespace

        access = KubernetesAccess(cluster)
        needed, role = (shared_namespace.RIGHTS, "Role") if access.tenant() else (namespaces.RIGHTS, "ClusterRole")
        missing = _namespaces(cluster).missing_rights(access.namespace(), needed)
        yield True, f"{cluster.provider_data['server']} accepts the credentials"
        if missing:
            yield (
                False,
                f"they lack these rights, for which docs/guides/kubernetes.md has a {role}: {', '.join(missing)}",
            )
        else:
            yield True, "they have the rights that a run needs"
        for right, loss in _namespaces(cluster).missing_optional_rights(access.namespace()).items():
            yield None, f"they may not {right}, so {loss}"


class KubernetesTarget(PodTarget):
    """Runs each job on the user's cluster, in a new namespace or one of theirs. Nothing outside it is changed."""

    name = "kubernetes"
    options = KubernetesOptions
    traits = TRAITS
    admin = KubernetesAdmin()

    def plan(self, job: Job, placement: Placement) -> KubernetesPlan:
        return KubernetesPlan(job, placement)

    def program(self, cluster: Cluster) -> KubernetesProgram:
        return (SharedNamespaceProgram if KubernetesAccess(cluster).tenant() else KubernetesProgram)(cluster)

    def access(self, cluster: Cluster) -> KubernetesAccess:
        return KubernetesAccess(cluster)

    def exists(self, cluster: Cluster) -> bool:
        return KubernetesAccess(cluster).objects_of_runs().exists(cluster.name)

    def delete(self, cluster: Cluster) -> None:
        KubernetesAccess(cluster).objects_of_runs().delete(cluster.name)

    def inventory(self, provider_data: Mapping[str, str], installation: str) -> list[ListedCluster]:
        shared = {"namespace": provider_data["namespace"]} if "namespace" in provider_data else {}

        def cluster(name: str) -> Cluster:
            placement = Placement(target=self.name, **shared)
            return Cluster(name=name, placement=placement, provider_data=dict(provider_data))

        labels = KubernetesAccess(cluster("all")).objects_of_runs().labelled(f"{INSTALLATION_LABEL}={installation}")
        return [ListedCluster(cluster(name), labels[name]) for name in labels]


def _namespaces(cluster: Cluster) -> "Namespaces":
    from mayfly.targets.common.namespaces import Namespaces

    return Namespaces(KubernetesAccess(cluster).kubeconfig)


def _options(placement: Placement) -> KubernetesOptions:
    return KubernetesOptions.model_validate(placement.options)


TARGET = KubernetesTarget()
