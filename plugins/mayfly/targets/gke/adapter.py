"""The `gke` target: one cluster with all its pools, made by one create and ended by one delete."""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mayfly.catalog import Machine
from mayfly.errors import BadInputError, NoPermissionError, ProvisionError, QuotaError, StockOutError, UnreachableError
from mayfly.gang.support import SHELL_IMAGE, Manifest, PodSupport, image_of
from mayfly.gang.symptoms import Patience, Symptom
from mayfly.job import Job, Placement
from mayfly.lease import Cluster, Lease
from mayfly.targets.base import Finding, LastingStack, Sighting
from mayfly.targets.cloud import NAMESPACE, CloudTarget
from mayfly.targets.gke import account, bootstrap, fuse
from mayfly.targets.gke.options import GkeOptions, check, tpu_topology
from mayfly.targets.pools import TRAIN_POOL, Offer, Pool
from mayfly.targets.remote import connection_of, kubeconfig_for, wait_until_gone

if TYPE_CHECKING:
    from mayfly.targets.gke.api import GoogleApi


_POOL_LABEL = "cloud.google.com/gke-nodepool"
_ZONES_OF_A_REGION = 3  # that a regional cluster takes unless told
_LONGEST_EXCLUSION = timedelta(days=30)
_SYMPTOMS = (
    Symptom(
        QuotaError,
        r"insufficient \w+ quota|GCE[ _]quota[ _]exceeded|QUOTA_EXCEEDED|Quota '\w+' exceeded",
        f"Ask for more under {account.QUOTA_PAGE}, or use fewer nodes or a smaller `disk_size`. `mayfly doctor JOB` "
        "shows what is free.",
    ),
    Symptom(
        StockOutError,
        r"GCE_STOCKOUT|out of resources|does not have enough resources|RESOURCE_POOL_EXHAUSTED",
        "The zone has none of these machines now. Add a placement in another zone, or wait with `flex_start: true`.",
    ),
    Symptom(
        NoPermissionError,
        r"SERVICE_DISABLED|has not been used in project|API is not enabled",
        "An API is off in this project. Run `mayfly bootstrap gke`.",
    ),
    Symptom(
        NoPermissionError,
        r"invalid_grant|invalid_client|\b401\b|could not find default credentials|Reauthentication",
        "Google refuses the credentials. Renew the connection's key, or log in again.",
    ),
    Symptom(
        NoPermissionError,
        r"\b403\b|PERMISSION_DENIED|does not have access to service account",
        "Check `project`, and grant Airflow's identity what `mayfly bootstrap gke --permissions` lists.",
    ),
    Symptom(
        ProvisionError,
        r"(accelerator|machine) type .* (does not exist|not available|not found)|no zone .* support",
        "That place does not sell this machine. `gcloud compute accelerator-types list` shows the zones that do.",
    ),
)


class GkeTarget(CloudTarget):
    name = "gke"
    options = GkeOptions
    offer = Offer("gke", "e2-standard-4", r"[a-z0-9]+-[a-z0-9-]+", range(20, 65537), attaches_gpus_to="n1-")
    extra_modules = ("pulumi_gcp", "google.auth", "google.cloud.container_v1")
    usual_conn_id = "google_cloud_default"
    account_keys = ("conn_id", "project")
    own_store = "gs"
    symptoms = _SYMPTOMS
    bootstrap_options = bootstrap.Options
    permissions = account.ADVICE
    cluster_fee = 0.10
    price_region = "us-central1"
    credential_variables = ("GOOGLE_APPLICATION_CREDENTIALS",)

    def pools(self, job: Job, placement: Placement, frozen: Sequence[Machine] = ()) -> list[Pool]:
        options = _options(placement)
        return self.offer.pools(
            job, options, frozen, system_nodes=1 if options.zone or options.zones else _ZONES_OF_A_REGION
        )

    def login_file(self) -> Path:
        folder = os.environ.get("CLOUDSDK_CONFIG") or Path.home() / ".config" / "gcloud"
        return Path(folder, "application_default_credentials.json")

    def admit(self, job: Job, placement: Placement) -> Placement:
        check(job, _options(placement), self.pools(job, placement))
        return super().admit(job, placement)

    def resources(self, job: Job, placement: Placement) -> list[str]:
        options = _options(placement)
        project = options.project or "the connection's project"
        where = f"{'zonal' if options.zone else 'regional'}, in {options.location} of {project}"
        pools = [f"  {pool}" for pool in self.pools(job, placement)]
        if options.flex_start or options.reservation:
            pools[1] = pools[1].replace("on demand", "flex-start" if options.flex_start else "reserved")
        return [f"gcp:container/cluster:Cluster: {where}", *pools]

    def notes(self, job: Job, placement: Placement) -> list[str]:
        options, notes = _options(placement), super().notes(job, placement)
        if options.spans_zones and job.num_nodes > 1:
            notes.append("The nodes may land in different zones, where their traffic is slower and is billed.")
        if options.spans_zones and not options.zones and job.accelerators:
            notes.append(f"GKE picks three zones, which must all sell {job.accelerators.name}. `zones` picks others.")
        if options.flex_start:
            notes.append("Flex-start waits for its nodes, up to `provision_timeout`, and usually costs less than this.")
        return notes

    def locate(self, job: Job, placement: Placement) -> dict[str, str]:
        found = {"conn_id": self.connection_id(placement)}
        api = _api(found)  # refuses credentials that are missing or damaged
        if not (project := _options(placement).project or api.default_project):
            raise BadInputError("The `gke` placement has no `project`, and its credentials name none. Add the key.")
        return found | {"project": project}

    def provider_environment(self, cluster: Cluster) -> dict[str, str]:
        return _api(cluster.found).provider_environment() | {"GOOGLE_PROJECT": cluster.found["project"]}

    def program_inputs(self, lease: Lease, cluster: Cluster) -> dict[str, Any]:
        options = _options(cluster.placement)
        system, *pools = self.pools(lease.job, cluster.placement, cluster.machines)
        quiet_until = min(lease.deadline + timedelta(hours=1), lease.created + _LONGEST_EXCLUSION)
        return {
            "name": cluster.name,
            "project": cluster.found["project"],
            "location": options.location,
            "zones": options.zones,
            "labels": lease.labels,
            "kubernetes_version": options.kubernetes_version,
            "network": options.network,
            "subnetwork": options.subnetwork,
            "node_service_account": options.node_service_account,
            "gpu_driver": options.gpu_driver.upper(),
            "no_upgrades": [f"{moment:%Y-%m-%dT%H:%M:%SZ}" for moment in (lease.created, quiet_until)],
            "mounts_buckets": bool(self.mounted(lease.job, lease.inputs)),
            "system_pool": {
                "name": system.name,
                "machine_type": system.machine.instance_type,
                "disk_gb": system.disk_gb,
            },
            "pools": [_pool_inputs(pool, lease.job, options) for pool in pools],
        }

    def patience(self, job: Job, placement: Placement) -> Patience:
        options = _options(placement)
        if options.flex_start:
            return Patience(_SYMPTOMS, usual_timeout=job.max_duration, outlasts_a_stock_out=True)
        return Patience(_SYMPTOMS, outlasts_a_stock_out=options.spans_zones)

    def inventory(self, found: Mapping[str, str], installation: str) -> list[Sighting]:
        sightings = []
        for each in _api(found).clusters(found["project"]):
            placement = Placement(target=self.name, zone=each.location)  # a region takes the same place in a path
            cluster = Cluster(name=each.name, placement=placement, found=dict(found))
            sightings.append(Sighting(cluster, dict(each.resource_labels)))
        return sightings

    def exists(self, cluster: Cluster) -> bool:
        return _api(cluster.found).cluster(_path(cluster)) is not None

    def remove_by_name(self, cluster: Cluster) -> None:
        api = _api(cluster.found)
        wait_until_gone(_path(cluster), lambda: api.delete_or_see_gone(_path(cluster)))

    def remember(self, cluster: Cluster) -> dict[str, str]:
        if not (described := _api(cluster.found).cluster(_path(cluster))) or not described.endpoint:
            raise ProvisionError(f"The cluster {cluster.name} is {'still being built' if described else 'gone'}.")
        return {"endpoint": described.endpoint, "authority": described.master_auth.cluster_ca_certificate}

    def kubeconfig(self, cluster: Cluster) -> dict[str, Any]:
        try:
            known = self.remember(cluster)
        except UnreachableError:  # the cluster itself may well answer, and a token is all that it takes
            if "endpoint" not in (known := cluster.found):
                raise
        server = {"server": f"https://{known['endpoint']}", "certificate-authority-data": known["authority"]}
        return kubeconfig_for(cluster, server, {"token": _api(cluster.found).token()["token"]})

    def exec_credential(self, cluster: Cluster) -> Callable[[], dict[str, str]]:
        return lambda: _api(cluster.found).token()

    def machine_check(self, cluster: Cluster) -> Callable[[Manifest], bool]:
        def is_gone(node: Manifest) -> bool:
            named = re.fullmatch(r"gce://([\w.:-]+)/([\w-]+)/([\w-]+)", node["spec"].get("providerID", ""))
            return bool(named and _api(cluster.found).machine_has_stopped(*named.groups()))

        return is_gone

    def pod_support(self, lease: Lease, cluster: Cluster) -> PodSupport:
        job, options = lease.job, _options(cluster.placement)
        _, *pools = self.pools(job, cluster.placement, cluster.machines)
        selector = {_POOL_LABEL: TRAIN_POOL}
        if pools[0].has_tpus:
            selector["cloud.google.com/gke-tpu-accelerator"] = pools[0].machine.device
            selector["cloud.google.com/gke-tpu-topology"] = str(tpu_topology(pools[0], job.num_nodes))
        if options.flex_start:
            selector["cloud.google.com/gke-flex-start"] = "true"
        below_their_minimum = [pool for pool in pools if pool.min_nodes > (job.num_nodes if pool is pools[0] else 0)]
        buckets = {path: each.bucket for path, each in self.mounted(job, lease.inputs).items() if each.bucket}
        return PodSupport(
            namespace=NAMESPACE,
            train_image=image_of(job),
            node_selector=selector,
            tolerated_taints=["cloud.google.com/gke-spot"] * options.use_spot
            + ["cloud.google.com/gke-queued"] * options.flex_start,
            has_identity=self.has_identity(job, cluster.placement),
            identity_stores=self.identity_stores(cluster.placement),
            mounted={path: fuse.volume(bucket) for path, bucket in buckets.items()},
            rank_annotations=fuse.ANNOTATIONS if buckets else {},
            cluster_objects=[
                {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": NAMESPACE}},
                *map(_keepers, below_their_minimum),
            ],
        )

    def examine(self, job: Job, cluster: Cluster) -> Iterator[Finding]:
        options, pools = _options(cluster.placement), self.pools(job, cluster.placement, cluster.machines)
        on_demand = not options.flex_start and not options.reservation  # those are counted against other quotas
        return account.examine(
            _api(cluster.found), cluster.found["project"], options.its_region, pools, on_demand=on_demand
        )

    def bootstrap(self, options: bootstrap.Options) -> LastingStack:
        found = {"conn_id": self.connection_id(Placement(target=self.name, conn_id=options.conn_id))}
        return bootstrap.stack(options, _api(found))


def _options(placement: Placement) -> GkeOptions:
    return GkeOptions.model_validate(placement.options)


def _api(found: Mapping[str, str]) -> "GoogleApi":
    from mayfly.targets.gke.api import GoogleApi

    return GoogleApi(connection_of(found))


def _path(cluster: Cluster) -> str:
    """From the lease's plain values: no check that a later release adds may keep a cluster from its destroy."""
    location = cluster.placement.options.get("zone") or cluster.placement.options["region"]
    return f"projects/{cluster.found['project']}/locations/{location}/clusters/{cluster.name}"


def _pool_inputs(pool: Pool, job: Job, options: GkeOptions) -> dict[str, Any]:
    trains, machine = pool.name == TRAIN_POOL, pool.machine
    spans_nodes = trains and job.num_nodes > 1
    return {
        "name": pool.name,
        "machine_type": machine.instance_type.lower(),
        "gpu_type": machine.device if pool.gpus else None,
        "gpus": pool.gpus,
        "tpu_topology": tpu_topology(pool, job.num_nodes) if pool.has_tpus and spans_nodes else None,
        "spot": pool.spot,
        "flex_start": trains and options.flex_start,
        "reservation": options.reservation if trains else None,
        "min_nodes": pool.min_nodes,
        "max_nodes": pool.max_nodes,
        "disk_gb": pool.disk_gb,
        "gvnic": bool(machine.network),
        "fast_socket": spans_nodes and machine.network == "gvnic",
    }


def _keepers(pool: Pool) -> Manifest:
    """Every pool starts empty, and GKE grows one only for pending pods. So idle pods raise it to its minimum."""
    labels = {"mayfly/keeps": pool.name}
    apart = {"labelSelector": {"matchLabels": labels}, "topologyKey": "kubernetes.io/hostname"}
    pod = {
        "nodeSelector": {_POOL_LABEL: pool.name},
        "tolerations": [{"operator": "Exists", "effect": "NoSchedule"}],
        "affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [apart]}},
        "terminationGracePeriodSeconds": 1,
        "containers": [{"name": "idle", "image": SHELL_IMAGE, "command": ["/bin/busybox", "sleep", str(2**31 - 1)]}],
    }
    template = {"metadata": {"labels": labels}, "spec": pod}
    return {
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": {"name": f"keep-{pool.name}", "namespace": NAMESPACE},
        "spec": {"replicas": pool.min_nodes, "selector": {"matchLabels": labels}, "template": template},
    }


TARGET = GkeTarget()
