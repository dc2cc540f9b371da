"""The stand-in clouds, met by the real SDK clients and the real Pulumi engine: their rules have to bite."""

import json
import os
import threading

import pulumi
import pulumi_gcp as gcp
import pytest
from google.api_core import exceptions
from google.auth.transport.requests import AuthorizedSession
from google.cloud import container_v1
from google.oauth2 import service_account

from mayfly import settings
from mayfly.errors import StackError
from mayfly.stacks import Backend, Engine, StackSpec
from tests.standins.google import Google
from tests.support import wait_for

GKE_CLUSTER = "projects/acme-ml/locations/us-central1-a/clusters/run"


def engine_for(cloud, credentials):
    (cloud.folder / "state").mkdir(exist_ok=True)
    env = {**cloud.env, **credentials, "PATH": f"{cloud.bin}:{os.environ['PATH']}"}
    return Engine(Backend((cloud.folder / "state").as_uri(), "passphrase", env=env))


def stack(program=None):
    return StackSpec("test", "clouds", program)


def long_operations(cloud):
    return [(operation.verb, operation.kind) for operation in cloud.operations]


def served(cloud):
    settings.keep_loopback_off_the_proxy()
    with cloud:
        yield cloud
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("stand-in")]


@pytest.fixture
def google(tmp_path):
    yield from served(Google(tmp_path))


def google_engine(google):
    return engine_for(google, {"GOOGLE_CREDENTIALS": json.dumps(google.connection["extra"]["keyfile_dict"])})


def google_credentials(google):
    return service_account.Credentials.from_service_account_info(
        google.connection["extra"]["keyfile_dict"], scopes=["https://www.googleapis.com/auth/cloud-platform"]
    )


def gke_client(google):
    return container_v1.ClusterManagerClient(
        credentials=google_credentials(google), transport="rest", client_options={"api_endpoint": google.url}
    )


def gke_cluster(name="run", gpu_pool=(), gpu_nodes=(), **changes):
    nodes = {"machine_type": "g2-standard-8", "guest_accelerators": [{"type": "nvidia-l4", "count": 1}]}
    gpus = {"name": "gpu", "autoscaling": {"total_max_node_count": 2}, "node_config": nodes | dict(gpu_nodes)}
    arguments = {
        "project": "acme-ml",
        "location": "us-central1-a",
        "deletion_protection": False,
        "workload_identity_config": {"workload_pool": "acme-ml.svc.id.goog"},
        "node_pools": [{"name": "system", "initial_node_count": 1}, gpus | dict(gpu_pool)],
    }
    return gcp.container.Cluster(name, name=name, **arguments | changes)


def test_a_gke_cluster_from_preview_to_a_delete_behind_pulumis_back(google):
    engine, client = google_engine(google), gke_client(google)
    spec = stack(lambda: pulumi.export("endpoint", gke_cluster(deletion_protection=None).endpoint))

    assert engine.preview(spec) == {"create": 2}
    assert google.inventory() == []
    assert engine.up(spec)["endpoint"] == client.get_cluster(name=GKE_CLUSTER).endpoint
    assert engine.preview(spec, refresh=True)["same"] == 2
    with pytest.raises(StackError, match="deletion_protection is set to true"):
        engine.destroy(spec)
    google.fail("missing-zones", times=1)
    assert client.list_clusters(parent="projects/acme-ml/locations/-").missing_zones == ["us-central1-a"]
    google.fail("busy", times=1)
    with pytest.raises(exceptions.BadRequest, match="incompatible operation"):
        client.delete_cluster(name=GKE_CLUSTER)

    operation = f"projects/acme-ml/locations/us-central1-a/operations/{client.delete_cluster(name=GKE_CLUSTER).name}"
    assert client.get_cluster(name=GKE_CLUSTER).status.name == "STOPPING"
    wait_for(lambda: client.get_operation(name=operation).status.name == "DONE", "the delete")
    with pytest.raises(exceptions.NotFound):
        client.get_cluster(name=GKE_CLUSTER)
    assert long_operations(google) == [("create", "cluster"), ("delete", "cluster")]


def test_a_failed_gke_create_stays_and_destroy_removes_it(google):
    engine, spec = google_engine(google), stack(lambda: gke_cluster() and None)
    with pytest.raises(StackError, match="could not find default credentials"):
        engine_for(google, {}).up(spec)
    with pytest.raises(StackError, match=r"googleapi: Error 400: Accelerator type .* is not compatible"):
        engine.up(stack(lambda: gke_cluster(gpu_nodes={"machine_type": "a2-highgpu-1g"}) and None))
    with pytest.raises(StackError, match=r"nodeConfig\.spto: invalid or unknown key"):
        engine.up(stack(lambda: gke_cluster(gpu_nodes={"spto": True}) and None))

    google.fail("stockout-on-create")
    with pytest.raises(StackError, match="GCE_STOCKOUT"):
        engine.up(spec)
    assert gke_client(google).get_cluster(name=GKE_CLUSTER).status.name == "ERROR"
    engine.destroy(spec)
    assert google.inventory() == []


def test_a_grant_to_the_workload_pool_needs_a_first_cluster(google):
    def program(label="one"):
        number = gcp.organizations.get_project_output(project_id="acme-ml").number
        pool = number.apply("projects/{}/locations/global/workloadIdentityPools/acme-ml.svc.id.goog".format)
        bucket = gcp.storage.Bucket(
            "models", project="acme-ml", location="US", uniform_bucket_level_access=True, labels={"edition": label}
        )
        member = pulumi.Output.concat("principal://iam.googleapis.com/", pool, "/subject/ns/mayfly/sa/train")
        gcp.storage.BucketIAMMember("pods", bucket=bucket.name, role="roles/storage.objectUser", member=member)
        nodes = gcp.serviceaccount.Account("nodes", project="acme-ml", account_id="mayfly-nodes")
        gcp.projects.IAMMember("logs", project="acme-ml", role="roles/logging.logWriter", member=nodes.member)
        gcp.serviceaccount.IAMMember(
            "use", service_account_id=nodes.name, role="roles/iam.serviceAccountUser", member="user:a@example.com"
        )
        gcp.projects.Service("gke", project="acme-ml", service="container.googleapis.com")

    with pytest.raises(StackError, match="Identity Pool does not exist"):
        google_engine(google).up(stack(program))
    google.has_workload_pool = True
    google_engine(google).up(stack(lambda: program("two")))
    assert len(google.inventory()) == 6
    assert [each["labels"] for each in google.resources.values() if "labels" in each] == [{"edition": "two"}]


def test_googles_tokens_expire_and_its_faults_reach_the_client(google):
    session, client = AuthorizedSession(google_credentials(google)), gke_client(google)
    google.quotas["NVIDIA_L4_GPUS"] = (8, 7)
    google.denied_permissions.add("container.clusters.create")

    region = session.get(f"{google.url}/compute/v1/projects/acme-ml/regions/us-central1").json()
    assert {"metric": "NVIDIA_L4_GPUS", "limit": 8, "usage": 7} in region["quotas"]
    first = session.credentials.token
    google.expire_tokens()
    asked = {"permissions": ["container.clusters.create", "container.clusters.get"]}
    held = session.post(f"{google.url}/v1/projects/acme-ml:testIamPermissions", json=asked).json()
    assert held == {"permissions": ["container.clusters.get"]}
    assert google.tokens == [first, session.credentials.token]

    for fault, status in (("throttle", 429), ("outage", 503), ("forbidden", 403), ("api-disabled", 403)):
        google.fail(fault, times=1)
        with pytest.raises(exceptions.GoogleAPICallError) as raised:
            client.get_cluster(name=GKE_CLUSTER, retry=None)
        assert raised.value.code == status
    assert "SERVICE_DISABLED" in str(raised.value.details)
    with pytest.raises(exceptions.Forbidden):
        client.get_cluster(name=GKE_CLUSTER.replace("acme-ml", "other"))
