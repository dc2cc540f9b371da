"""What GKE is asked for, through the real engine."""

from datetime import datetime

import pytest

from tests.support import stacks_in
from tests.support.clouds import GKE, Run, created


def pools_of(google):
    return {pool["name"]: pool for pool in created(google, "Cluster")[-1]["nodePools"]}


def test_one_create_makes_every_pool_empty_and_one_delete_ends_them(google, tmp_path, home):
    own = {
        "use_spot": True,
        "kubernetes_version": "1.34",
        "network": "ml",
        "subnetwork": "ml-central",
        "node_service_account": "nodes@acme-ml.iam.gserviceaccount.com",
        "max_nodes": 5,
        "pools": [
            {"name": "eval", "accelerators": "t4", "min_nodes": 1, "max_nodes": 2, "disk_size": "50GB"},
            {"name": "data", "instance_type": "n2-standard-16"},
            {"name": "chips", "accelerators": "TPU:4"},
        ],
    }
    keys = {"num_nodes": 2, "accelerators": "a100:8", "labels": {"team": "vision"}, "max_duration": "6h"}
    run = Run(tmp_path, storage="gs://models", placements=[GKE | own], **keys)

    name = run.provision().name

    assert google.inventory()[0] == f"projects/acme-ml/locations/us-central1-a/clusters/{name}"
    [cluster], pools = created(google, "Cluster"), pools_of(google)
    assert (cluster["deletionProtection"], cluster["minMasterVersion"]) == (False, "1.34")
    assert (cluster["network"], cluster["subnetwork"]) == ("ml", "ml-central")
    assert cluster["workloadIdentityConfig"] == {"workloadPool": "acme-ml.svc.id.goog"}
    assert "WORKLOADS" in cluster["loggingConfig"]["enableComponents"]
    assert cluster["monitoringConfig"]["enableComponents"] == ["SYSTEM_COMPONENTS"]
    [exclusion] = cluster["maintenancePolicy"]["maintenanceExclusions"]
    assert exclusion["exclusionOptions"]["scope"] == "NO_UPGRADES"
    assert datetime.fromisoformat(exclusion["endTime"]) > run.lease.deadline
    assert {name: pool["initialNodeCount"] for name, pool in pools.items()} == {
        "system": 1,
        **dict.fromkeys(["train", "eval", "data", "chips"], 0),
    }
    for labels in (cluster["resourceLabels"], *(pool["nodeConfig"]["resourceLabels"] for pool in pools.values())):
        assert (labels["team"], labels["mayfly-run"]) == ("vision", run.name)
    assert {pool["nodeConfig"]["serviceAccount"] for pool in pools.values()} == {own["node_service_account"]}
    train = pools["train"]["nodeConfig"]
    assert (train["machineType"], train["spot"], train["diskSizeGb"]) == ("a2-highgpu-8g", True, 256)
    assert train["guestAccelerators"] == [
        {"type": "nvidia-tesla-a100", "count": 8, "gpuDriverInstallationConfig": {"gpuDriverVersion": "LATEST"}}
    ]
    assert (train["gvnic"], train["fastSocket"]) == ({"enabled": True}, {"enabled": True})
    sizes = {name: pool["autoscaling"] for name, pool in pools.items() if name in ("train", "eval")}
    assert [(each["totalMinNodeCount"], each["totalMaxNodeCount"]) for each in sizes.values()] == [(0, 5), (1, 2)]
    assert (pools["eval"]["nodeConfig"]["spot"], pools["eval"]["nodeConfig"]["diskSizeGb"]) == (False, 50)
    assert "guestAccelerators" not in pools["chips"]["nodeConfig"]
    state = "".join(path.read_text() for path in (home / "pulumi/state").rglob("*.json"))
    assert not any(secret in state for secret in ("PRIVATE KEY", *google.tokens))

    run.destroy()

    assert [(each.verb, each.kind) for each in google.operations] == [("create", "cluster"), ("delete", "cluster")]
    assert (google.inventory(), stacks_in(home / "pulumi/state"), run.states) == ([], [], ["gone"])


@pytest.mark.parametrize(
    ("job", "placement", "expected"),
    [
        (
            {"accelerators": "H100:8"},
            GKE | {"reservation": "ours"},
            {"nodeConfig.reservationAffinity.values": ["ours"], "nodeConfig.machineType": "a3-highgpu-8g"},
        ),
        (
            {"accelerators": "H200:8"},
            GKE | {"flex_start": True},
            {"nodeConfig.flexStart": True, "management.autoRepair": False},
        ),
        (
            {"accelerators": "tpu-v5e:4", "num_nodes": 4},
            GKE,
            {"placementPolicy.tpuTopology": "4x4", "autoscaling.maxNodeCount": 4},
        ),
        (
            {},
            {"target": "gke", "region": "europe-west4", "zones": ["europe-west4-a", "europe-west4-b"]},
            {"nodeLocations": ["europe-west4-a", "europe-west4-b"], "nodeConfig.machineType": "e2-standard-8"},
        ),
        (
            {"accelerators": "T4"},
            GKE | {"instance_type": "n1-highmem-16"},
            {"nodeConfig.machineType": "n1-highmem-16"},
        ),
    ],
    ids=["reservation", "flex-start", "TPU slice", "regional", "own machine"],
)
def test_gke_takes_each_kind_of_training_pool(google, tmp_path, job, placement, expected):
    Run(tmp_path, storage="gs://models", placements=[placement], **job).provision()

    for path, value in expected.items():
        found = pools_of(google)["train"]
        for key in path.split("."):
            found = found[key]
        assert found == value
