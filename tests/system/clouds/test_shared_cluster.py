"""A cluster with a team's rules: real quotas, LimitRanges and Pod Security, and pods that run as real users."""

import json
import random

import pytest

from mayfly.errors import ProvisionError
from mayfly.targets.registry import target_of
from tests.standins.emulators import emulator
from tests.support import wait_for
from tests.support.bare_run import BareRun
from tests.support.project import Project
from tests.support.recovery import one_disk
from tests.support.shared_cluster import GPU, shared_cluster

pytestmark = [pytest.mark.e2e, pytest.mark.slow, pytest.mark.targets]

# Exactly a gang of two, so that neither placeholders nor an earlier attempt fit beside it.
QUOTA = {f"requests.{GPU}": 4, "pods": 2, "requests.cpu": 1, "requests.memory": "2Gi"}
QUOTA |= {"limits.cpu": 3, "limits.memory": "4Gi"}
LIMITS = [
    {
        "type": "Container",
        "min": {"cpu": "150m", "memory": "64Mi"},
        "max": {"cpu": 2, "memory": "2Gi"},
        "default": {"cpu": "200m", "memory": "100Mi"},
    }
]
ALL_THREE = {"standard": "restricted", "quota": QUOTA, "limits": LIMITS}
GANG = {"num_nodes": 2, "accelerators": "A100:2", "cpus": 0.3, "memory": "512MB", "image": "python:3.13-slim"}
# safetensors writes its files so that only their owner can read them.
PRIVATE_FILES = """
umask 077
echo "$(id -u):$(id -g) $HOME" > $MAYFLY_OUTPUT_DIR/user-$NODE_RANK
[ $NODE_RANK != 0 ] || echo weights > $MAYFLY_CHECKPOINT_DIR/step-1
"""


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with shared_cluster(tmp_path_factory.mktemp("team")) as cluster:
        yield cluster


@pytest.fixture
def cluster(running):
    running.set_rules()
    return running


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    with emulator("s3", tmp_path / "s3") as store:
        monkeypatch.setenv("AIRFLOW_CONN_BUCKET", json.dumps(store.connection))
        yield {"storage": store.url, "storage_conn_id": "bucket"}


@pytest.fixture
def with_data(tmp_path):
    for name in ("code/train.txt", "data/part/one.txt", "labels.txt"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{name}\n")
    sources = {"/data": str(tmp_path / "data"), "/labels.txt": str(tmp_path / "labels.txt")}
    return {"workdir": str(tmp_path / "code"), "file_mounts": sources}


def resources_of(pod):
    return pod["spec"]["containers"][0]["resources"]


def test_a_job_with_data_runs_and_restarts_under_all_three_rules(cluster, bucket, with_data, tmp_path):
    cluster.set_rules(**ALL_THREE)
    script = f"""
cat train.txt /data/part/one.txt /labels.txt; touch ~/mine here; python -c 'import getpass; getpass.getuser()'
[ $MAYFLY_ATTEMPT = 1 ] || exec cat $MAYFLY_CHECKPOINT_DIR/step-1
{PRIVATE_FILES}
echo saved; sleep 1000
"""
    with BareRun(tmp_path, run=script, placements=[cluster.placement], **GANG, **bucket, **with_data) as run:
        run.launch()
        run.watch_until(run.checkpoints, "the checkpoint")
        namespace = run.lease.ready_cluster.name
        cluster.api.delete(f"/api/v1/namespaces/{namespace}/pods/{run.gang.manifests.name}-0")

        assert run.restart().blame == "preemption"
        assert run.finish() is None

        assert run.log(1) == "code/train.txt\ndata/part/one.txt\nlabels.txt\nweights\n"
        assert run.stored("earlier-artifacts/attempt-1/user-1") == "1000:1000 /mayfly/home\n"
    wanted = {"cpu": "300m", "memory": "512Mi", GPU: "2"}
    for pod in cluster.kubernetes.pods_seen:
        assert resources_of(pod) == {"requests": wanted, "limits": wanted}


@pytest.mark.parametrize(
    ("keys", "user"),
    [
        ({"image": "acme/by-number:1"}, "1234:0 /"),
        ({"image": "acme/by-name:1"}, "1500:1501 /home/trainer"),
        ({"pod_config": {"spec": {"containers": [{"securityContext": {"runAsUser": 77}}]}}}, "77:0 /"),
    ],
)
def test_without_root_the_script_keeps_its_own_user_and_its_private_files_are_stored(cluster, tmp_path, keys, user):
    cluster.set_rules(standard="restricted")

    with BareRun(tmp_path, run=PRIVATE_FILES, placements=[cluster.placement], **keys) as run:
        assert run.finish() is None

        assert (run.stored("artifacts/user-0"), run.checkpoints()) == (f"{user}\n", ["step-1"])


def test_a_step_that_needs_root_works_without_rules_and_is_explained_under_them(cluster, tmp_path):
    keys = {"setup": "mkdir -p /opt/tool; chown 5:5 /opt/tool", "run": "id -u"}
    with BareRun(tmp_path, placements=[cluster.placement], **keys) as run:
        assert (run.finish(), run.log()) == (None, "0\n")
    [rank] = cluster.ranks()
    assert "securityContext" not in rank["spec"]["containers"][0]
    assert not any(each["resources"] for each in (*rank["spec"]["initContainers"], *rank["spec"]["containers"]))

    cluster.set_rules(standard="restricted")
    with BareRun(tmp_path, placements=[cluster.placement], **keys) as run:
        cause = run.finish()

    for words in ("`setup` exited with code 1", "Permission denied", "Pod Security Standard", "into the image"):
        assert words in cause


@pytest.mark.parametrize(
    "rules",
    [
        {"quota": {"requests.cpu": 1, "requests.memory": "1Gi", "limits.cpu": 1, "limits.memory": "2Gi"}},
        {
            "limits": [
                {
                    "type": "Container",
                    "maxLimitRequestRatio": {"cpu": 2},
                    "default": {"cpu": "400m"},
                    "defaultRequest": {"cpu": "200m"},
                }
            ]
        },
        {"limits": [{"type": "Pod", "max": {"cpu": 1, "memory": "1Gi"}}]},
        ALL_THREE,
    ],
    ids=["a quota alone", "a ratio", "a pod's maximum", "all three"],
)
def test_a_job_that_names_no_size_is_admitted(cluster, tmp_path, rules):
    cluster.set_rules(**rules)

    with BareRun(tmp_path, run="true", num_nodes=2, placements=[cluster.placement]) as run:
        assert run.finish() is None


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"accelerators": "A100:3"}, f"(?s)quota: .*ResourceQuota.*lower.*exceeded quota: team.*{GPU}"),
        ({"num_nodes": 3, "accelerators": "A100:1"}, "(?s)ResourceQuota.*exceeded quota: team.*pods=2"),
        ({"memory": "3GB"}, "(?s)LimitRange.*`memory`.*maximum memory usage per Container is 2Gi"),
        ({"pod_config": {"spec": {"hostIPC": True}}}, "(?s)Pod Security Standard.*`pod_config`.*hostIPC=true"),
    ],
)
def test_a_job_that_a_rule_refuses_is_told_the_rule_and_the_next_step(cluster, tmp_path, monkeypatch, keys, said):
    monkeypatch.setattr("mayfly.gang.kubernetes.nodes.SECONDS_FOR_PODS_TO_LEAVE", 0)
    cluster.set_rules(**ALL_THREE)

    with (
        BareRun(tmp_path, run="true", placements=[cluster.placement], **GANG | keys) as run,
        pytest.raises(ProvisionError, match=said),
    ):
        run.provision()


@pytest.mark.parametrize(
    ("pods", "said"), [(0, '-a1-0" is forbidden'), (1, "rank 1 got no pod")], ids=["rank 0", "rank 1"]
)
def test_a_quota_that_comes_after_the_nodes_is_named_too(cluster, tmp_path, monkeypatch, pods, said):
    monkeypatch.setattr("mayfly.gang.kubernetes.nodes.SECONDS_FOR_PODS_TO_LEAVE", 15 * pods)
    monkeypatch.setattr("mayfly.gang.kubernetes.watch._SECONDS_FOR_A_FIRST_HEARTBEAT", 1)

    with BareRun(tmp_path, run="true", num_nodes=2, placements=[cluster.placement]) as run:
        run.provision()
        cluster.impose(run.lease.ready_cluster.name, quota={"pods": pods})
        try:
            cause = run.finish()
        except ProvisionError as error:
            cause = str(error)

    for words in (said, "ResourceQuota", "exceeded quota: team"):
        assert words in cause


def test_a_sidecar_that_cannot_reach_the_api_says_so(cluster, tmp_path, monkeypatch):
    monkeypatch.setattr("mayfly.gang.kubernetes.watch._SECONDS_FOR_A_FIRST_HEARTBEAT", 1)
    closed = [{"name": "KUBERNETES_SERVICE_HOST", "value": "127.0.0.1"}]  # the pod's own loopback
    config = {"spec": {"initContainers": [{"name": "mayfly", "env": closed}]}}

    with BareRun(tmp_path, run="true", placements=[cluster.placement], pod_config=config) as run:
        cause = run.finish()

    for words in ("rank 0 cannot report", "127.0.0.1:443", "Connection refused", "NetworkPolicy"):
        assert words in cause


def test_files_that_pass_through_airflow_meet_a_full_disk_in_both_directions(cluster, tmp_path):
    keys = {"placements": [cluster.placement], "pod_config": one_disk("inbox", "results", "workdir", size="4Mi")}
    # The script outlives its checkpoint, until the sidecar stops it.
    script = f"{PRIVATE_FILES}\nhead -c 9000000 /dev/zero > filler || seq 3000; sleep 1000"
    with BareRun(tmp_path, run=script, **keys) as run:
        assert "disk, which is full" in run.finish()

        assert (run.stored("artifacts/user-0"), run.checkpoints()) == ("0:0 /root\n", ["step-1"])
        assert "\n3000\n" in run.log()

    (tmp_path / "code").mkdir()
    (tmp_path / "code/noise").write_bytes(random.Random(1).randbytes(9 << 20))
    with BareRun(tmp_path, run="true", workdir="code", **keys) as run:
        assert "disk, which is full" in run.finish()


def test_a_namespace_that_a_broken_api_keeps_terminating_counts_as_gone(cluster, tmp_path, caplog):
    services = "/apis/apiregistration.k8s.io/v1/apiservices"
    metrics = {"group": "metrics.example", "version": "v1", "groupPriorityMinimum": 1, "versionPriority": 1}
    metrics |= {"service": {"namespace": "default", "name": "missing"}}
    with BareRun(tmp_path, run="true", placements=[cluster.placement]) as run:
        run.provision()
        held = run.lease.ready_cluster
        cluster.api.create(services, {"metadata": {"name": "v1.metrics.example"}, "spec": metrics})
        wait_for(lambda: cluster.api.get("/apis/metrics.example/v1").status_code == 503, "the API to be down")
    try:
        assert cluster.api.find(f"/api/v1/namespaces/{held.name}")["status"]["phase"] == "Terminating"
        assert cluster.api.items(f"/api/v1/namespaces/{held.name}/pods") == []
        assert not run.lease.holds_a_cluster
        assert "keeps it Terminating" in caplog.text
        assert "metrics.example/v1" in caplog.text
        assert target_of(held.placement).inventory(held.provider_data, run.lease.owner.installation) == []
    finally:
        cluster.api.discard(f"{services}/v1.metrics.example")


def test_a_whole_run_under_all_three_rules(cluster, bucket, with_data, tmp_path):
    cluster.set_rules(**ALL_THREE)
    (tmp_path / "user").mkdir()
    project = Project(tmp_path / "user")
    script = f"cat train.txt /data/part/one.txt /labels.txt\n{PRIVATE_FILES}"
    project.write_job("ruled", run=script, placements=[cluster.placement], **GANG, **bucket, **with_data)
    try:
        output = project.start("run", "ruled").finish(0)
        project.assert_nothing_is_left()
    finally:
        project.end_what_we_started()

    assert "| data/part/one.txt" in output
    # By name, since a pod that the quota refuses is seen again when it is retried.
    users = {
        (pod["metadata"].get("generateName") or pod["metadata"]["name"], pod["spec"]["securityContext"]["runAsUser"])
        for pod in cluster.ranks()
    }
    assert [user for _, user in users] == [1000, 1000]
    assert "Starting attempt 2" not in output
