"""The `kubernetes` target's options, plan, program, access and checks."""

import json
import os
import re
from collections.abc import Collection, Iterator, Mapping
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mayfly import connections
from mayfly.cluster import INSTALLATION_LABEL, Cluster
from mayfly.connections import Connection
from mayfly.errors import BadInputError, NoPermissionError, ProvisionError, UnreachableError
from mayfly.gang.error_patterns import ErrorPattern, ScaleUpPolicy
from mayfly.gang.images import Mirror, image_of, mirror_of
from mayfly.gang.kubernetes.options import PodOptions
from mayfly.gang.spec import GangSpec
from mayfly.job import Job, Placement
from mayfly.job.fields import ConnectionId, Text
from mayfly.job.model import JobPath, PlacementOptions
from mayfly.job.pod_config import requests_memory
from mayfly.storage.remotes import USUAL_CONNECTIONS
from mayfly.targets.base import (
    Admin,
    CheckResult,
    ClusterSpec,
    ListedCluster,
    Overhead,
    PlacementError,
    PlacementPlan,
    Program,
    Traits,
)
from mayfly.targets.common.helpers import connection_of, image_notes, images_of_pods, kubeconfig_for
from mayfly.targets.common.kubeconfigs import Kubeconfigs, usual_files
from mayfly.targets.common.kubernetes import ClusterAccess, PodTarget
from mayfly.targets.common.pools import OLDEST_KUBERNETES

if TYPE_CHECKING:
    from mayfly.targets.common.namespaces import Namespaces

KUBECONFIG_VARIABLE = "MAYFLY_KUBECONFIG"  # passes it to the Pulumi plugin, and keeps it out of the state
_LABEL_PART = r"[A-Za-z0-9]([\w.-]{0,61}[A-Za-z0-9])?"
_QUIET_HEARTBEAT_SECONDS = 5  # each heartbeat passes through a shared cluster's webhooks, audit log and etcd
_ERROR_PATTERNS = (
    ErrorPattern(NoPermissionError, r"\b401 ", "The cluster refuses the credentials. Log in again, or renew them."),
    ErrorPattern(NoPermissionError, r"\b403 ", "`mayfly doctor JOB` lists the rights that the cluster's user lacks."),
    ErrorPattern(
        ProvisionError, r"Connection refused|timed out|resolve", "The cluster does not answer. Is it running?"
    ),
)
TRAITS = Traits(
    overhead=Overhead(start=timedelta(seconds=30), save=timedelta(seconds=60), destroy=timedelta(seconds=30)),
    account_keys=("conn_id", "files", "context", "server"),
    usual_conn_id="kubernetes_default",
    credential_variables=("KUBECONFIG",),
    knows_its_cloud=False,
    error_patterns=_ERROR_PATTERNS,
)


class KubernetesOptions(PlacementOptions):
    """The keys of a `kubernetes` placement. docs/guides/kubernetes.md describes them."""

    context: str | None = None
    kubeconfig: JobPath | None = None
    conn_id: ConnectionId | None = None
    workload_identity: bool = False
    image_mirror: Mirror | None = None
    service_account_annotations: dict[Text, Text] = {}


class KubernetesPlan(PlacementPlan):
    """The plan of a job at a `kubernetes` placement."""

    def admit(self) -> Placement:
        for name, value in self.job.labels.items():
            name_fits = re.fullmatch(rf"([a-z0-9]([a-z0-9.-]{{0,251}}[a-z0-9])?/)?{_LABEL_PART}", name, re.ASCII)
            if not name_fits or not re.fullmatch(f"({_LABEL_PART})?", value, re.ASCII):
                rule = "up to 63 letters, digits, '-', '_' and '.', with a letter or digit at each end"
                raise PlacementError(f"in Kubernetes a label's name and its value have {rule}.", "labels", name)
        for path, mount in self.job.file_mounts.items():
            if not self.job.bucket and not mount.bucket:
                problem = "it reaches pods on `kubernetes` through the storage, which is a folder here."
                raise PlacementError(f"{problem} Name a bucket as `storage`, or as the source.", "file_mounts", path)
        return self.placement

    def price_per_hour(self) -> float:
        """Returns zero, since a run does not pay for an existing cluster."""
        return 0.0

    def resources(self) -> list[str]:
        options = _options(self.placement)
        by_file = options.context or options.kubeconfig
        where = by_file or f"the cluster of the connection {options.conn_id or TRAITS.usual_conn_id}"
        return [f"mayfly:kubernetes:Namespace: on {where}"]

    def notes(self) -> list[str]:
        notes = image_notes(self.job, self.placement)
        if self.job.accelerators:
            kind = "TPUs" if self.job.tpus_per_node else "GPUs"
            notes.append(
                f"Any node with {self.job.accelerators.count} free {kind} will do. `pod_config` can select a kind."
            )
        if not (self.job.memory or requests_memory(self.job.pod_config)):
            notes.append("The job names no `memory`, so a node that runs short of it evicts these pods before others.")
        if self.job.disk_size != Job.model_fields["disk_size"].default:
            notes.append("`disk_size` only limits copies of `file_mounts`: the nodes have the disks that they have.")
        if not self.job.bucket:
            notes.append(
                "The storage is a folder, so the workdir and the results pass through Airflow. Checkpoints leave the "
                "pods only when an attempt ends, and a node that dies loses its checkpoints. A bucket prevents that."
            )
        return notes

    def own_images(self) -> list[str]:
        return images_of_pods(self.job, self.placement)

    def has_identity(self) -> bool:
        return _options(self.placement).workload_identity

    def identity_stores(self) -> Collection[str]:
        return list(USUAL_CONNECTIONS) if _options(self.placement).workload_identity else ()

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
        }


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


class KubernetesAccess(ClusterAccess):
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

    def namespace(self) -> str:
        return self.cluster.name

    def pod_options(self, spec: GangSpec) -> PodOptions:
        options = _options(self.cluster.placement)
        return PodOptions(
            namespace=self.namespace(),
            train_image=image_of(spec.job, self.cluster.placement),
            image_mirror=mirror_of(self.cluster.placement),
            one_pod_a_node=False,  # kind and Docker Desktop have a single node
            shares_nodes=True,
            quiet_heartbeat_seconds=_QUIET_HEARTBEAT_SECONDS,
            pod_labels=spec.labels,
            account_annotations=options.service_account_annotations,
            has_identity=options.workload_identity,
            identity_stores=KubernetesPlan(spec.job, self.cluster.placement).identity_stores(),
        )

    def scale_up_policy(self, job: Job) -> ScaleUpPolicy:
        advice = (
            "Free some nodes or raise `provision_timeout`. On a cluster without GPUs, set `accelerators: none` here."
        )
        return ScaleUpPolicy(advice_on_a_timeout=advice, outlasts_a_stock_out=True)


class KubernetesAdmin(Admin):
    """Checks the user's permissions on the cluster."""

    def examine(self, job: Job, cluster: Cluster) -> Iterator[CheckResult]:
        missing = _namespaces(cluster).missing_rights(cluster.name)
        yield True, f"{cluster.provider_data['server']} accepts the credentials"
        if missing:
            yield (
                False,
                f"they lack these rights, for which docs/guides/kubernetes.md has a ClusterRole: {', '.join(missing)}",
            )
        else:
            yield True, "they have the rights that a run needs"
        for right, loss in _namespaces(cluster).missing_optional_rights(cluster.name).items():
            yield None, f"they may not {right}, so {loss}"


class KubernetesTarget(PodTarget):
    """Runs each job in a new namespace on the user's cluster. Nothing outside that namespace is changed."""

    name = "kubernetes"
    options = KubernetesOptions
    traits = TRAITS
    admin = KubernetesAdmin()

    def plan(self, job: Job, placement: Placement) -> KubernetesPlan:
        return KubernetesPlan(job, placement)

    def program(self, cluster: Cluster) -> KubernetesProgram:
        return KubernetesProgram(cluster)

    def access(self, cluster: Cluster) -> KubernetesAccess:
        return KubernetesAccess(cluster)

    def exists(self, cluster: Cluster) -> bool:
        return _namespaces(cluster).exists(cluster.name)

    def delete(self, cluster: Cluster) -> None:
        _namespaces(cluster).delete(cluster.name)

    def inventory(self, provider_data: Mapping[str, str], installation: str) -> list[ListedCluster]:
        def cluster(name: str) -> Cluster:
            return Cluster(name=name, placement=Placement(target=self.name), provider_data=dict(provider_data))

        labels = _namespaces(cluster("all")).labelled(f"{INSTALLATION_LABEL}={installation}")
        return [ListedCluster(cluster(name), labels[name]) for name in labels]


def _namespaces(cluster: Cluster) -> "Namespaces":
    from mayfly.targets.common.namespaces import Namespaces

    return Namespaces(KubernetesAccess(cluster).kubeconfig)


def _options(placement: Placement) -> KubernetesOptions:
    return KubernetesOptions.model_validate(placement.options)


TARGET = KubernetesTarget()
