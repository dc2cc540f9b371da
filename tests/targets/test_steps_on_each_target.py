"""Named steps and sweeps on the stand-in clouds and on an existing cluster, with real pods and without Airflow."""

import json

import pytest

from mayfly.lifecycle.step.checkpoints import checkpoints_of
from mayfly.lifecycle.step.lookup import current_gang
from mayfly.targets.registry import target_of
from tests.standins.emulators import emulator
from tests.support import clouds, clouds_with_kubernetes
from tests.support.bare_steps import THREE_STEPS, BareSteps
from tests.support.clouds import AKS, AZUREML, GKE, created
from tests.support.shared_cluster import shared_cluster

pytestmark = [pytest.mark.integration, pytest.mark.slow, pytest.mark.targets]
google, azure = clouds_with_kubernetes.google, clouds_with_kubernetes.azure
bucket = clouds_with_kubernetes.bucket

IMAGE = {"image": "python:3.13-slim"}


def on_three_machines(last):
    return [*THREE_STEPS[:2], THREE_STEPS[2] | {"accelerators": last}]


def test_on_gke_one_create_and_one_delete_serve_three_kinds_of_machine(google, bucket, tmp_path):
    keys = {"steps": on_three_machines("L4:1"), "accelerators": "A100:8", "max_cost": 900, "placements": [GKE]}
    with BareSteps(tmp_path, **keys, **IMAGE, **bucket) as run:
        record = run.finish()

    assert (record["outcome"], run.stored("artifacts/report")) == ("success", "data 0.25 8 1\n")
    assert [(each.verb, each.kind) for each in google.operations] == [("create", "cluster"), ("delete", "cluster")]
    [cluster], [asked] = google.past_clusters, created(google, "Cluster")
    assert list(dict.fromkeys(cluster.scale_ups)) == ["train", "train2", "train3"]
    sizes = [
        (x["autoscaling"]["totalMinNodeCount"], x["autoscaling"]["totalMaxNodeCount"]) for x in asked["nodePools"][1:]
    ]
    assert (sizes, asked["clusterAutoscaling"]["autoscalingProfile"]) == (
        [(0, 1), (0, 2), (0, 1)],
        "OPTIMIZE_UTILIZATION",
    )
    assert google.inventory() == []


def test_on_aks_each_step_has_its_own_pool(azure, bucket, tmp_path):
    with BareSteps(
        tmp_path, steps=on_three_machines("T4:4"), accelerators="T4:1", placements=[AKS], **IMAGE, **bucket
    ) as run:
        record = run.finish()

    assert (record["outcome"], run.stored("artifacts/report")) == ("success", "data 0.25 1 4\n")
    [cluster] = azure.past_clusters
    assert (list(dict.fromkeys(cluster.scale_ups)), azure.inventory()) == (["train", "train2", "train3"], [])


def test_on_azureml_each_kind_of_machine_is_a_compute_and_all_are_deleted(azure, tmp_path, monkeypatch):
    lasting = clouds.add_workspace(azure)
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "azure/azure-native-ca.pem"))
    with emulator("az", tmp_path / "az") as blobs, azure.blob_service(blobs) as connection:
        monkeypatch.setenv("AIRFLOW_CONN_WASB_DEFAULT", json.dumps(connection))
        steps = [THREE_STEPS[0], THREE_STEPS[1] | {"secrets": ["TOKEN"]}, THREE_STEPS[2]]
        with BareSteps(tmp_path, steps=steps, accelerators="T4:1", placements=[AZUREML], storage=blobs.url) as run:
            run.wait_for_the_steps()
            cluster = run.lease.ready_cluster
            [found] = target_of(cluster.placement).inventory(cluster.provider_data, run.lease.owner.installation)
            record = run.finish()

        assert (record["outcome"], run.stored("artifacts/report")) == ("success", "data 0.25 1 1\n")
    assert (found.cluster.name, found.cluster.provider_data["computes"]) == (cluster.name, "2")
    assert (len(set(azure.ml.submissions)), azure.inventory(), azure.secrets.live) == (5, lasting, {})


def test_two_gangs_for_which_the_cluster_has_room_one_at_a_time_do_not_block_each_other(tmp_path):
    """Each needs 6 of the node's 8 GPUs, in three pods. Asking together, each could get a part."""
    with shared_cluster(tmp_path) as cluster:
        sweep = {"matrix": {"N": [1, 2, 3]}, "max_parallel": 3, "num_nodes": 3, "accelerators": "T4:2"}
        script = "echo $N > $MAYFLY_OUTPUT_DIR/rank-$NODE_RANK"
        with BareSteps(tmp_path, run=script, placements=[cluster.placement], **sweep, **IMAGE) as run:
            record = run.finish()

    assert [(each["outcome"], each["attempts"]) for each in record["steps"][0]["trials"]] == [("success", 1)] * 3
    assert [run.stored(f"steps/train/{each}/artifacts/rank-2") for each in range(3)] == ["1\n", "2\n", "3\n"]


def test_a_failover_to_another_cloud_resumes_the_unfinished_step_from_its_checkpoint(google, azure, bucket, tmp_path):
    train = (
        "[ $MAYFLY_ATTEMPT != 1 ] || { cp /data/rows $MAYFLY_CHECKPOINT_DIR/last; sleep 600; }\n"
        "cat $MAYFLY_CHECKPOINT_DIR/last /data/rows > $MAYFLY_OUTPUT_DIR/model"
    )
    steps = [THREE_STEPS[0], {"name": "train", "run": train, "file_mounts": {"/data": "step://prepare"}}]
    with BareSteps(tmp_path, steps=steps, accelerators="T4:1", placements=[GKE, AKS], **IMAGE, **bucket) as run:
        run.wait_for(lambda: checkpoints_of(run.step("train")).snapshots(), "a checkpoint")
        google.failing_machines[run.lease.ready_cluster.placement.options["instance_type"]] = "quota"
        with google.past_clusters[0].plain_api() as api:
            api.discard(f"/api/v1/nodes/{current_gang(run.step('train')).status().ranks[0].node}")
        record = run.finish()

    assert (record["outcome"], record["placement"]["target"]) == ("success", "aks")
    assert ([each["attempts"] for each in record["steps"]], run.stored("artifacts/model")) == ([1, 2], "data\ndata\n")
    assert google.inventory() + azure.inventory() == []
