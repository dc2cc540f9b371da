"""An image's digest and the pruning of steps, on the stand-in GKE with a bucket, and without Airflow."""

import itertools
import json

import pytest

from mayfly.gang.kubernetes.client import GangClient
from mayfly.storage.run_storage import RunStorage
from tests.support import clouds_with_kubernetes
from tests.support.bare_run import BareRun
from tests.support.bare_steps import THREE_STEPS, BareSteps
from tests.support.clouds import GKE

pytestmark = [pytest.mark.integration, pytest.mark.slow, pytest.mark.targets]
google, bucket = clouds_with_kubernetes.google, clouds_with_kubernetes.bucket

ON_GKE = {"image": "python:3.13-slim", "accelerators": "T4:1", "placements": [GKE]}


@pytest.fixture
def moving_tag(monkeypatch):
    """Each placeholder reports another digest, as if the tag moved between any two pulls."""
    pulls, digests, placeholders = itertools.count(), {}, GangClient.placeholders

    def with_digests(client):
        for pod in (pods := placeholders(client)):
            for container in pod["status"].get("containerStatuses", []):
                digest = digests.setdefault(pod["metadata"]["uid"], f"sha256:{next(pulls):064x}")
                container["imageID"] = f"docker.io/library/python@{digest}"
        return pods

    monkeypatch.setattr(GangClient, "placeholders", with_digests)
    return digests


def test_every_rank_and_attempt_gets_one_digest_although_the_tag_moves(google, bucket, moving_tag, tmp_path):
    keys = {"run": "[ $MAYFLY_ATTEMPT = 2 ]", "num_nodes": 2, "max_restarts_on_errors": 1}
    with BareRun(tmp_path, **keys, **ON_GKE, **bucket) as run:
        run.launch()
        run.restart()
        assert run.finish() is None

    [digest], [cluster] = run.lease.image_digests.values(), google.past_clusters
    ranks = [
        pod
        for pod in cluster.pods_seen
        if pod["metadata"].get("generateName", pod["metadata"].get("name")).startswith("gang-")
    ]
    assert [pod["spec"]["containers"][0]["image"] for pod in ranks] == [f"python:3.13-slim@{digest}"] * 4
    assert digest in moving_tag.values()


def files_of(run):
    storage = RunStorage(run.lease)
    return sorted(storage.rclone.files(storage.layout.root, at_any_depth=True))


def test_a_run_with_steps_is_pruned_in_a_bucket_and_the_run_that_resumed_it_stays_whole(
    google, bucket, tmp_path, mayfly
):
    prepare, train, evaluate = THREE_STEPS
    train = train | {"run": f"echo 1 > $MAYFLY_CHECKPOINT_DIR/last; {train['run']}", "matrix": {"LOSS": [0.5, 0.25]}}
    keys = {"steps": [prepare, train, evaluate | {"run": f"$CHECK || exit; {evaluate['run']}"}], **ON_GKE, **bucket}
    with BareSteps(tmp_path, envs={"CHECK": "false"}, **keys) as first:
        assert first.finish()["outcome"] == "failed"
    with BareSteps(tmp_path, envs={"CHECK": "true"}, resumes=first.name, **keys) as second:
        assert second.finish()["outcome"] == "success"
    whole, of_the_second = files_of(first), files_of(second)

    mayfly("prune", "--older-than", "1s", "--checkpoints-only")
    gone = set(whole) - set(files_of(first))
    assert {each.split("/checkpoint")[0] for each in gone} == {"steps/train/0", "steps/train/1"}
    assert [each for each in files_of(first) if "checkpoint" in each] == []

    mayfly("prune", "--older-than", "1s")
    assert (files_of(first), files_of(second)) == (["pruned.json", "run.json"], of_the_second)
    mayfly("download", second.name, "model", "--step", "train")
    assert (tmp_path / "model/model").read_text() == "data 0.25 1\n"
    assert json.loads(first.stored("run.json"))["outcome"] == "failed"
