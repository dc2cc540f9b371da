"""Choices on one cluster, queued nodes, mirrors and lost nodes, with a real Kubernetes and without Airflow."""

import json
from contextlib import nullcontext

import pytest

from mayfly.errors import ProvisionError
from mayfly.gang.kubernetes import nodes, queued_nodes, scale_ups
from mayfly.reaper.sweep import sweep
from mayfly.state import heartbeats
from tests.standins.emulators import emulator
from tests.standins.kubernetes import queue
from tests.standins.kubernetes.images import MIRROR
from tests.support import clouds_with_kubernetes
from tests.support.bare_run import BareRun
from tests.support.cloud_report import report
from tests.support.clouds import AKS, GKE

pytestmark = [pytest.mark.integration, pytest.mark.slow, pytest.mark.targets]
google, azure = clouds_with_kubernetes.google, clouds_with_kubernetes.azure

WAITS_IN_ITS_FIRST_ATTEMPT = 'echo "attempt $MAYFLY_ATTEMPT"; [ $MAYFLY_ATTEMPT != 1 ] || sleep 600'
IMAGE = "python:3.13-slim"


@pytest.fixture
def start(tmp_path, monkeypatch):
    with emulator("s3", tmp_path / "s3") as store:
        monkeypatch.setenv("AIRFLOW_CONN_STORE", json.dumps(store.connection))
        yield lambda **keys: BareRun(
            tmp_path, **{"run": "true", "storage": store.url, "storage_conn_id": "store"} | keys
        )


def lose_the_node_of(run, cluster, rank):
    with cluster.plain_api() as api:
        api.discard(f"/api/v1/nodes/{run.gang.status().ranks[rank].node}")


def test_the_choices_of_a_placement_are_tried_on_one_cluster_also_after_a_loss(google, start, monkeypatch):
    monkeypatch.setattr(scale_ups, "_SECONDS_FOR_A_REASON", 3)
    google.failing_machines |= {"a3-highgpu-8g": "unheard-of", "a2-ultragpu-8g": "quota"}
    keys = {"accelerators": ["H100:8", "A100-80GB:8", "L4:8", "T4:4"], "max_cost": 500, "image": IMAGE}
    regional = {"target": "gke", "region": "us-central1"}
    with start(run=WAITS_IN_ITS_FIRST_ATTEMPT + "; echo $GPUS_PER_NODE", placements=[regional], **keys) as run:
        run.launch()
        run.wait_to_print("attempt 1")
        [cluster] = google.past_clusters
        with heartbeats.beating(run.name):
            assert {each.action for each in sweep(lambda _: nullcontext())} == {"spared"}
        google.failing_machines["g2-standard-96"] = "no-capacity"
        lose_the_node_of(run, cluster, 0)
        run.restart()

        assert run.finish() is None
        assert run.log().split()[-1] == "4"

    assert cluster.scale_ups == ["train3", "train4"]
    assert [(each.verb, each.kind) for each in google.operations] == [("create", "cluster"), ("delete", "cluster")]
    records = run.lease.clusters
    assert [(each.failure or "").split(":")[1:2] for each in records] == [
        [" no capacity"],
        [" quota"],
        [" stock-out"],
        [],
    ]
    assert [each.until for each in records[:3]] == [each.since for each in records[1:]]
    assert records[0].limits.deadline < records[3].limits.deadline
    assert "SOLAR_FLARE; source errors: projects/<name> is too warm" in report(run.lease)


def test_a_choice_that_the_zone_does_not_sell_or_half_a_gang_costs_a_create_and_no_other_choice(google, start):
    google.machines_not_sold.add("a2-highgpu-1g")
    google.stock["g2-standard-8"] = 1
    with start(accelerators=["L4", "A100", "T4"], num_nodes=2, image=IMAGE, placements=[GKE]) as run:
        run.provision()

        assert run.lease.ready_cluster.placement.options["instance_type"] == "n1-standard-8"

    assert [each.scale_ups for each in google.past_clusters] == [["train"], ["train", "train"]]
    assert google.inventory() == []


def test_flex_start_gives_a_gang_all_its_nodes_or_none_also_after_a_loss(google, start, monkeypatch):
    monkeypatch.setattr(queued_nodes, "_SECONDS_FOR_OLD_NODES", 5)
    google.stock["g2-standard-8"] = 1
    waited = []

    def restock(watch, news):
        if "Waiting in the queue: ResourcePoolExhausted" in news:
            waited.append(list(google.past_clusters[0].scale_ups))
            google.stock.clear()

    monkeypatch.setattr(nodes.NodeWatch, "tell", restock)
    keys = {"accelerators": "L4", "num_nodes": 2, "image": IMAGE, "max_duration": "2h"}
    with start(run=WAITS_IN_ITS_FIRST_ATTEMPT, placements=[GKE | {"flex_start": True}], **keys) as run:
        run.launch()
        run.wait_to_print("attempt 1")
        [cluster] = google.past_clusters
        lose_the_node_of(run, cluster, 1)
        run.restart()

        assert run.finish() is None
        with cluster.plain_api() as api:
            [request] = api.items(queue.REQUESTS)

    assert (waited[0], cluster.scale_ups) == ([], ["train"] * 4)
    assert 6000 < int(request["spec"]["parameters"]["maxRunDurationSeconds"]) <= 7200
    assert cluster.pods_seen[-1]["metadata"]["annotations"][queue.CONSUMES] == request["metadata"]["name"]


def test_private_arm_nodes_without_a_nat_train_only_from_a_mirror(google, start):
    placement = GKE | {"private_nodes": True, "instance_type": "c4a-standard-8"}
    with start(placements=[placement]) as run, pytest.raises(ProvisionError, match=r"bad image.*`image_mirror`"):
        run.provision()

    with start(placements=[placement | {"image_mirror": MIRROR}]) as run:
        assert run.finish() is None


def test_aks_replaces_a_dead_node_of_a_private_cluster_with_all_images_from_the_mirror(azure, start):
    azure.add_subnet("net", "spoke")
    azure.failing_machines["Standard_NV36ads_A10_v5"] = "timeout"
    placement = AKS | {"subnet": "net/spoke/nodes", "private_cluster": True, "image_mirror": MIRROR}
    keys = {"accelerators": ["A10", "T4"], "num_nodes": 2, "provision_timeout": "3m"}
    with start(run=WAITS_IN_ITS_FIRST_ATTEMPT, placements=[placement], **keys) as run:
        run.launch()
        run.wait_to_print("attempt 1")
        [cluster] = azure.past_clusters
        lose_the_node_of(run, cluster, 1)
        run.restart()

        assert run.finish() is None

    assert "never joined the cluster" in run.lease.clusters[0].failure
    assert cluster.scale_ups == ["train2"] * 3
    containers = [
        each
        for pod in cluster.pods_seen
        for key in ("containers", "initContainers")
        for each in pod["spec"].get(key, [])
    ]
    assert len({each["image"] for each in containers}) == 5
    assert all(each["image"].startswith(MIRROR) for each in containers)
