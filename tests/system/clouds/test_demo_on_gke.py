"""The demo's real training, as a whole run on the stand-in for GKE."""

import hashlib
import json

import pytest

from tests.support.clouds import GKE, world
from tests.support.project import WAIT_FOR_GATE

pytestmark = [pytest.mark.e2e, pytest.mark.slow, pytest.mark.targets]


def test_two_spot_nodes_on_gke_train_the_demo_although_every_token_expires(tmp_path):
    with world(tmp_path, ["gs"]) as clouds:
        project, google = clouds.project, clouds.google
        project.write_job(
            "nightly",
            workdir="../training/digits",
            run=f"echo at the gate; {WAIT_FOR_GATE}; torchrun train.py --epochs 10 --min-accuracy 0.9",
            num_nodes=2,
            accelerators="l4",
            labels={"team": "vision"},
            placements=[GKE | {"use_spot": True}],
            **clouds.storage("gs"),
        )

        run = project.start("run", "nightly")
        run.wait_to_print("at the gate")
        kubectl = project.kubectl_for("nightly")
        pods = kubectl("get", "pods", "-l", "mayfly/gang!=placeholders", "-o", "name").split()
        google.expire_tokens()
        for pod in pods:
            kubectl("exec", pod, "-c", "train", "--", "touch", "gate")
        output = run.finish(0)

        [cluster] = google.past_clusters
        assert (len(pods), cluster.scale_ups) == (2, ["train", "train"])
        assert "Nodes ready: 2 of 2" in output
        assert 401 in {status for _, _, status in cluster.requests}
        assert [(each.verb, each.kind) for each in google.operations] == [("create", "cluster"), ("delete", "cluster")]
        manifest = json.loads(clouds.stored("gs", "nightly", "manifest.json"))["files"]
        assert [entry["path"] for entry in manifest] == ["loss.png", "metrics.jsonl", "model.pt"]
        for entry in manifest:
            content = clouds.stored("gs", "nightly", f"artifacts/{entry['path']}")
            assert hashlib.sha256(content).hexdigest() == entry["sha256"]
        assert b"rank 1 of 2" in clouds.stored("gs", "nightly", "logs/attempt-1/rank-1.log")
        record = clouds.record("gs", "nightly")
        assert (record["outcome"], record["placement"]["instance_type"]) == ("success", "g2-standard-8")
        assert record["estimated_cost_usd"] > 0
        assert not [path for path in clouds.stores["gs"].paths() if ".mayfly" in path.replace(".mayfly-workdirs", "")]
        private_key = google.connection["extra"]["keyfile_dict"]["private_key"].splitlines()[3]
        assert project.files_holding(private_key, *google.tokens) == []
        assert not any(token in (tmp_path / "nightly.kubeconfig").read_text() for token in google.tokens)
        clouds.assert_nothing_is_left()
