"""Base classes for the targets whose cluster somebody else has designed, so that Mayfly knows none of its nodes."""

import re
from collections.abc import Collection
from typing import TYPE_CHECKING, Annotated

from pydantic import AfterValidator

from mayfly.gang.error_patterns import ScaleUpPolicy
from mayfly.gang.images import Mirror, image_of, mirror_of
from mayfly.gang.kubernetes.options import PodOptions
from mayfly.gang.spec import GangSpec
from mayfly.job import Job, Placement
from mayfly.job.fields import ConnectionId, Text
from mayfly.job.model import PlacementOptions
from mayfly.job.pod_config import requests_memory
from mayfly.job.units import Price
from mayfly.storage.remotes import USUAL_CONNECTIONS
from mayfly.targets.base import PlacementError, PlacementPlan
from mayfly.targets.common.helpers import image_notes, images_of_pods
from mayfly.targets.common.kubernetes import ClusterAccess

if TYPE_CHECKING:
    from mayfly.targets.common.namespaces import Namespaces
    from mayfly.targets.common.shared_namespace import SharedNamespace

_LABEL_PART = r"[A-Za-z0-9]([\w.-]{0,61}[A-Za-z0-9])?"
_QUIET_HEARTBEAT_SECONDS = 5  # each heartbeat passes through a shared cluster's webhooks, audit log and etcd


def _check_namespace(name: str) -> str:
    if not re.fullmatch(r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?", name):
        raise ValueError(f"{name!r} cannot name a namespace. It has up to 63 lower-case letters, digits and '-'.")
    return name


class ForeignClusterOptions(PlacementOptions):
    """The placement keys that `kubernetes` and `pulumi` share. docs/guides/kubernetes.md describes them."""

    conn_id: ConnectionId | None = None
    namespace: Annotated[str, AfterValidator(_check_namespace)] | None = None
    usd_per_hour: Price | None = None
    workload_identity: bool = False
    image_mirror: Mirror | None = None
    service_account_annotations: dict[Text, Text] = {}


def options_of(placement: Placement) -> ForeignClusterOptions:
    shared = {key: value for key, value in placement.options.items() if key in ForeignClusterOptions.model_fields}
    return ForeignClusterOptions.model_validate(shared)


class ForeignClusterPlan(PlacementPlan):
    """The plan of a job whose pods run on any nodes that have room for them."""

    def admit(self) -> Placement:
        for name, value in self.job.labels.items():
            name_fits = re.fullmatch(rf"([a-z0-9]([a-z0-9.-]{{0,251}}[a-z0-9])?/)?{_LABEL_PART}", name, re.ASCII)
            if not name_fits or not re.fullmatch(f"({_LABEL_PART})?", value, re.ASCII):
                rule = "up to 63 letters, digits, '-', '_' and '.', with a letter or digit at each end"
                raise PlacementError(f"in Kubernetes a label's name and its value have {rule}.", "labels", name)
        for path, mount in self.job.file_mounts.items():
            if not self.job.bucket and not mount.bucket:
                problem = f"it reaches pods on `{self.placement.target}` through the storage, which is a folder here."
                raise PlacementError(f"{problem} Name a bucket as `storage`, or as the source.", "file_mounts", path)
        options, names_an_account = (
            options_of(self.placement),
            "serviceAccountName" in self.job.pod_config.get("spec", {}),
        )
        if options.namespace and options.service_account_annotations and names_an_account:
            problem = "Mayfly does not change the ServiceAccount that `pod_config` names in your namespace."
            raise PlacementError(f"{problem} Annotate it yourself.", "service_account_annotations")
        return self.placement

    def price_per_hour(self) -> float | None:
        return options_of(self.placement).usd_per_hour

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
        return options_of(self.placement).workload_identity

    def identity_stores(self) -> Collection[str]:
        return _identity_stores(self.placement)


class ForeignClusterAccess(ClusterAccess):
    """Runs the pods in the placement's `namespace`, or else in one that is named after the cluster's record."""

    def namespace(self) -> str:
        return str(self.cluster.placement.options.get("namespace") or self.cluster.name)

    def tenant(self) -> str | None:
        return self.cluster.name if self.cluster.placement.options.get("namespace") else None

    def objects_of_runs(self) -> "Namespaces | SharedNamespace":
        """Returns the client that finds and deletes what runs have created, by the name of their cluster's record."""
        from mayfly.targets.common.namespaces import Namespaces
        from mayfly.targets.common.shared_namespace import SharedNamespace

        return SharedNamespace(self.kubeconfig, self.namespace()) if self.tenant() else Namespaces(self.kubeconfig)

    def pod_options(self, spec: GangSpec) -> PodOptions:
        options = options_of(self.cluster.placement)
        return PodOptions(
            namespace=self.namespace(),
            tenant=self.tenant(),
            train_image=image_of(spec.job, self.cluster.placement),
            image_mirror=mirror_of(self.cluster.placement),
            one_pod_a_node=False,  # kind and Docker Desktop have a single node
            shares_nodes=True,
            quiet_heartbeat_seconds=_QUIET_HEARTBEAT_SECONDS,
            pod_labels=spec.labels,
            account_annotations=options.service_account_annotations,
            has_identity=options.workload_identity,
            identity_stores=_identity_stores(self.cluster.placement),
        )

    def scale_up_policy(self, job: Job) -> ScaleUpPolicy:
        advice = (
            "Free some nodes or raise `provision_timeout`. On a cluster without GPUs, set `accelerators: none` here."
        )
        return ScaleUpPolicy(advice_on_a_timeout=advice, outlasts_a_stock_out=True)


def _identity_stores(placement: Placement) -> Collection[str]:
    return list(USUAL_CONNECTIONS) if options_of(placement).workload_identity else ()
