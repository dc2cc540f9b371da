"""Telemetry, stacks and faulty nodes on the stand-in clouds and on an existing cluster."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from mayfly.lifecycle.step import restart_policy
from mayfly.lifecycle.step.telemetry import digests_of
from mayfly.toolchain import TRAINING_PYTHON
from tests.standins import gpu
from tests.standins.emulators import emulator
from tests.support import clouds, clouds_with_kubernetes, wait_for
from tests.support.bare_run import BareRun
from tests.support.clouds import AZUREML, GKE
from tests.support.shared_cluster import shared_cluster

pytestmark = [pytest.mark.integration, pytest.mark.slow, pytest.mark.targets]
google, azure = clouds_with_kubernetes.google, clouds_with_kubernetes.azure

HANGS = "python3 -c 'import time\ndef hang(): print(\"up\"); time.sleep(600)\nhang()'"


@pytest.fixture
def start(tmp_path):
    """The stand-in `nvidia-smi` comes with the workdir."""

    def start(envs, **keys):
        envs = envs | {"PATH": f".:{TRAINING_PYTHON.folder}/bin:/usr/local/bin:/usr/bin:/bin"}
        return BareRun(tmp_path, workdir=str(gpu.install(tmp_path / "code", 1)), accelerators="T4:1", envs=envs, **keys)

    return start


def test_on_gke_the_next_attempt_waits_for_another_node_than_the_faulty_one(start, google, tmp_path, monkeypatch):
    with emulator("s3", tmp_path / "s3") as store:
        monkeypatch.setenv("AIRFLOW_CONN_STORE", json.dumps(store.connection))
        keys = {"storage": store.url, "storage_conn_id": "store", "placements": [GKE], "image": "python:3.13-slim"}
        with start({"GPU_STATE_1_0": "worn", "GPU_STATE": "busy"}, run="sleep 5", **keys) as run:
            run.launch()
            restart_policy.record_failure(run.name, ending := run.ending())
            [cluster], [node] = google.past_clusters, ending.faulty_nodes
            with ThreadPoolExecutor() as pool, cluster.plain_api() as api:
                launch = pool.submit(run.launch)
                try:
                    wait_for(lambda: "node affinity" in json.dumps(api.items("/api/v1/pods")), "a wait")
                finally:
                    cluster.scale_down(node)  # which takes the real autoscaler minutes
                launch.result()

            assert run.gang.status().ranks[0].node != node
            assert (run.finish(), len(run.lease.clusters)) == (None, 1)
            assert digests_of(run.lease)[-1].last.gpu_use > 90


def test_on_azureml_a_fault_gets_a_new_compute_and_a_hang_says_where(start, azure, tmp_path, monkeypatch, mayfly):
    clouds.add_workspace(azure)
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "azure/azure-native-ca.pem"))
    with emulator("az", tmp_path / "az") as blobs, azure.blob_service(blobs) as connection:
        monkeypatch.setenv("AIRFLOW_CONN_WASB_DEFAULT", json.dumps(connection))
        keys = {"placements": [AZUREML], "storage": blobs.url, "stall_timeout": "30s"}
        with start({"GPU_STATE_1_0": "lost", "GPU_STATE": "spinning"}, run=HANGS, **keys) as run:
            run.launch()
            assert "a GPU has fallen off the bus" in run.restart().cause
            wait_for(lambda: "up" in run.log(), "the script", pause=1)

            assert "hang (<string>:2)" in mayfly("stacks", run.name)
            assert "hang (<string>:2)" in run.finish()
            assert [each.state for each in run.lease.clusters] == ["gone", "ready"]
            assert digests_of(run.lease)[-1].last.gpus[0].spins


def test_pods_without_root_that_cannot_reach_the_storage_are_seen_live_too(start, tmp_path, mayfly):
    with shared_cluster(tmp_path) as cluster:
        cluster.set_rules(standard="restricted")
        keys = {"placements": [cluster.placement], "image": "python:3.13-slim"}
        with start({"GPU_STATE": "starved"}, run=HANGS, **keys) as run:
            run.launch()
            run.wait_to_print("up")

            wait_for(lambda: "NVIDIA H200" in mayfly("top", run.name), "a sample", pause=1)
            assert "hang (<string>:2)" in mayfly("stacks", run.name)
            run.gang.request_stop(1)
            run.finish()

    assert digests_of(run.lease)[0].ended
