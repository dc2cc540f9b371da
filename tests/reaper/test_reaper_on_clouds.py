"""The reaper on both clouds, mostly with its state in a bucket. Another machine is another MAYFLY_HOME."""

import base64
import json
import logging
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import partial

import psutil
import pytest
from kubernetes import client

from mayfly import names
from mayfly.cluster import DEADLINE_LABEL, INSTALLATION_LABEL, RUN_LABEL
from mayfly.errors import ProvisionError
from mayfly.reaper.sweep import sweep
from mayfly.records import now
from mayfly.stacks.orphans import MARK
from mayfly.state import identity, store
from mayfly.state.heartbeats import Heartbeat
from mayfly.state.leases import LeaseStore
from mayfly.state.scan_scopes import Recheck, ScanScope
from mayfly.targets.common.azure_api import AzureApi
from mayfly.targets.gke import api as google_api
from mayfly.targets.registry import target_of
from mayfly.util import files, processes
from mayfly.util.clock import SYSTEM_CLOCK
from tests.standins.emulators import emulator
from tests.standins.google import gke
from tests.standins.kubernetes import Pool, StandInKubernetes
from tests.support import ClockAfter, labels_of, needs_local_clusters, stacks_in, wait_for
from tests.support.clouds import AKS, GKE, Run
from tests.support.project import MAYFLY

pytestmark = [pytest.mark.integration, pytest.mark.slow, pytest.mark.targets]

KEYS = {"storage": "gs://models/results", "storage_conn_id": "store"}
PROVISION = """
import sys
from mayfly.lifecycle.cluster.provision import provision
from mayfly.lifecycle.runtime import Runtime
provision(sys.argv[1], Runtime(), with_nodes=False)
"""


@pytest.fixture(autouse=True)
def bucket(tmp_path, monkeypatch):
    with emulator("gs", tmp_path / "bucket") as running:
        for conn_id in ("STORE", "MAYFLY_STATE"):
            monkeypatch.setenv(f"AIRFLOW_CONN_{conn_id}", json.dumps(running.connection))
        monkeypatch.setenv("MAYFLY_STATE", f"{running.url}/state")
        monkeypatch.setenv("MAYFLY_SILENCE", "1m")
        yield running


@pytest.fixture
def share(bucket, tmp_path, monkeypatch):
    """A folder in place of the bucket, each use of which starts a process."""
    (tmp_path / "share").mkdir()
    monkeypatch.setenv("MAYFLY_STATE", str(tmp_path / "share"))


@pytest.fixture(params=["google", "azure"])
def cloud(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def start(cloud, tmp_path):
    return partial(Run, tmp_path, placements=[GKE if cloud.flavour == "gke" else AKS], accelerators="T4", **KEYS)


@pytest.fixture
def lose_this_machine(home, tmp_path, monkeypatch):
    def move():
        files.remove_tree(home)
        monkeypatch.setenv("MAYFLY_HOME", str(tmp_path / "other machine"))

    return move


def reap(*arguments, code=0):
    answer = subprocess.run([MAYFLY, "reap", *arguments], capture_output=True, text=True, timeout=180)
    assert answer.returncode == code, answer.stdout + answer.stderr
    return " ".join(answer.stdout.split())


def swept(clock=SYSTEM_CLOCK):
    findings = sweep(clock=clock)
    print(*findings, sep="\n")
    return {each.subject: each.action for each in findings}


@contextmanager
def sweeping(cloud):
    """Yields the findings as they come. The cloud is healed, and the sweep awaited, after the block."""
    findings = []
    with ThreadPoolExecutor() as pool:
        under_way = pool.submit(sweep, tell=findings.append)
        try:
            yield findings
        finally:
            cloud.heal()
        under_way.result(180)


def last_heard_of(run, *, hours_left=0):
    beat = Heartbeat(at=now(), until=now() + timedelta(hours=hours_left))
    store.current().write(f"leases/beats/{run.name}.json", beat.to_json())


def lose_the_lease(run):
    store.current().delete(f"leases/open/{run.name}.json")


def stacks_of(bucket):
    return [path for path in bucket.paths() if "/stacks/" in path]


def plant(cloud, name, labels, location=GKE["zone"]):
    """A cluster that Pulumi knows nothing of, and that has no control plane yet."""
    if cloud.flavour == "aks":
        return cloud.add_group(name, labels)
    with cloud.lock:
        cluster = cloud.kinds[gke.Cluster.token].add({"name": name, "location": location, "resourceLabels": labels})
        cluster.status = "RUNNING"
        return cluster.id


def have_used_the_account_of(run):
    cluster = run.lease.clusters[0]
    target = target_of(cluster.placement)
    ScanScope(
        target=target.name,
        provider_data={key: cluster.provider_data[key] for key in target.traits.account_keys},
        last_used=now(),
    ).save()


def overdue(run, installation):
    """The name and the labels of a cluster of that installation, long past its deadline."""
    labels = {INSTALLATION_LABEL: installation, RUN_LABEL: run, DEADLINE_LABEL: "1"}
    return names.cluster_name(installation, "job", run, 0), labels


def pulumis_on(cluster):
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if process.environ().get(MARK, "").endswith(f"/{cluster}") and processes.is_alive(process):
                found.append(process)
    return found


def test_another_machine_destroys_an_abandoned_run_with_the_stack_from_the_bucket(
    cloud, start, bucket, lose_this_machine, tmp_path
):
    run = start()
    cluster = run.provision()
    assert stacks_of(bucket) == [f"state/pulumi/state/.pulumi/stacks/mayfly/{cluster.name}.json"]
    lose_this_machine()
    last_heard_of(run, hours_left=1)
    assert swept() == {run.name: "spared"}
    last_heard_of(run)
    assert "Would end: 1." in reap("--dry-run")
    assert run.states == ["ready"]

    assert "Ended: 1. Spared: 0. Problems: 0." in reap()

    assert (cloud.inventory(), run.lease.closed, run.lease.outcome) == ([], True, "failed")
    assert ("POST", "/pulumi/delete") in cloud.requests
    assert "DELETE" not in dict(cloud.requests), "it was deleted by name"
    left = {path.split("/")[1] for path in bucket.paths() if path.startswith("state/")}
    assert (stacks_of(bucket), left) == ([], {"accounts", "installation", "leases", "pulumi"})
    assert list((tmp_path / "other machine").rglob(f"{cluster.name}*")) == []
    assert json.loads(bucket.read(f"results/{run.lease.job.name}/{run.name}/run.json"))["outcome"] == "failed"


def test_a_cluster_without_a_lease_is_reported_until_its_deadline_and_then_destroyed(
    cloud, start, bucket, lose_this_machine, monkeypatch
):
    run = start()
    cluster, created = run.provision(), cloud.inventory()
    lose_the_lease(run)
    lose_this_machine()

    [finding] = sweep()
    assert (finding.action, finding.subject, cloud.inventory()) == ("problem", cluster.name, created)
    assert "its pods cannot be asked" in finding.reason

    assert swept(ClockAfter(cluster.limits.deadline)) == {cluster.name: "ended"}
    assert (cloud.inventory(), stacks_of(bucket)) == ([], [])


@pytest.mark.usefixtures("share")
def test_only_this_installations_strays_are_removed_on_every_page_and_in_every_place(cloud, start):
    run, ours = start(), identity.installation()
    have_used_the_account_of(run)
    lose_the_lease(run)
    others = [
        plant(cloud, *overdue("theirs", "0123456789ab")),
        plant(cloud, overdue("unlabelled", ours)[0], {}),
        plant(cloud, "a-copy", overdue("copied", ours)[1]),
        plant(cloud, overdue("another", ours)[0], overdue("copied", ours)[1]),
    ]
    lost = dict(overdue(f"lost-{number}", ours) for number in range(3))  # Azure's pages hold two
    for (name, labels), location in zip(lost.items(), ["us-central1-a", "us-central1-b", "us-central1"], strict=True):
        plant(cloud, name, labels, location)

    assert swept() == dict.fromkeys(lost, "ended")

    assert cloud.inventory() == sorted(others)


def test_a_nodes_group_that_alone_is_left_is_removed(azure, tmp_path):
    run = Run(tmp_path, placements=[AKS], **KEYS)
    have_used_the_account_of(run)
    name, labels = run.lease.clusters[0].name, labels_of(run.lease)
    lose_the_lease(run)
    azure.add_group(f"{name}-nodes", labels)

    assert swept() == {name: "ended"}

    assert azure.inventory() == []


@pytest.mark.usefixtures("share")
def test_a_create_that_lands_after_the_destroy_is_removed(cloud, start, monkeypatch):
    run = start()
    cloud.fail("permission", times=1)
    with pytest.raises(ProvisionError):
        run.provision()
    last_heard_of(run)
    assert swept() == {run.name: "ended"}
    [note], name = Recheck.all(pytest.fail), run.lease.clusters[0].name

    plant(cloud, name, {})  # which no inventory shows
    late = ClockAfter(note.until)
    assert (swept(late), cloud.inventory()) == ({name: "ended"}, [])
    assert (swept(late), Recheck.all(pytest.fail)) == ({}, [])

    plant(cloud, name, labels_of(run.lease))  # later than the last look
    assert (swept(late), cloud.inventory()) == ({name: "ended"}, [])


@pytest.mark.parametrize(("fault", "status"), [("forbidden", "403"), ("throttle", "429"), ("outage", "503")])
@pytest.mark.usefixtures("share")
def test_a_cloud_that_does_not_answer_is_a_problem_and_nothing_counts_as_gone(cloud, start, monkeypatch, fault, status):
    monkeypatch.setattr(google_api, "_PATIENTLY", google_api._PATIENTLY.with_timeout(0.1))
    monkeypatch.setitem(AzureApi.patiently, "retry_total", 0)
    run = start()
    have_used_the_account_of(run)
    with LeaseStore().edit(run.name) as lease:
        lease.clusters[0].state = "ready"
    late = lease.clusters[0].model_copy(update={"name": "mayfly-late"})
    Recheck(run="earlier", cluster=late, until=now()).save()
    stray, labels = overdue("lost", identity.installation())
    for name, its_labels in {lease.clusters[0].name: labels_of(lease), late.name: {}, stray: labels}.items():
        plant(cloud, name, its_labels)
    last_heard_of(run)
    cloud.fail(fault)

    findings = sweep()

    subjects = {run.name, late.name, f"the inventory of {cloud.flavour}"}
    assert {each.subject: (each.action, status in each.reason) for each in findings} == dict.fromkeys(
        subjects, ("problem", True)
    )
    assert (run.states, run.lease.closed) == (["ready"], False)

    cloud.heal()
    assert (swept(), cloud.inventory()) == (dict.fromkeys([run.name, late.name, stray], "ended"), [])


def test_a_list_that_lacks_zones_is_a_problem(google, tmp_path):
    run = Run(tmp_path, placements=[GKE], **KEYS)
    have_used_the_account_of(run)
    lose_the_lease(run)
    google.fail("missing-zones")

    said = reap(code=1)

    assert "the inventory of gke" in said
    assert "lacks us-central1-a" in said


def test_a_stuck_delete_holds_up_no_other(cloud, start, bucket):
    runs = [start("one"), start("two")]
    for run in runs:
        run.provision()
        last_heard_of(run)
    cloud.fail("stuck-delete", times=1)

    with sweeping(cloud) as findings:
        wait_for(lambda: findings, "the first run's end")
        assert [each.action for each in findings] == ["ended"]
        assert sorted(run.states for run in runs) == [["gone"], ["ready"]]

    assert [each.action for each in findings] == ["ended", "ended"]
    assert (cloud.inventory(), stacks_of(bucket)) == ([], [])


@pytest.mark.parametrize(
    ("killed", "state", "said"),
    [
        ("task", "bucket", "Letting it finish its step"),
        ("task and Pulumi", "bucket", "Breaking it"),
        ("machine", "folder", "Breaking it"),
        ("machine", "bucket", ""),
    ],
)
def test_a_create_that_was_killed_is_recovered(
    cloud, start, bucket, home, lose_this_machine, tmp_path, request, caplog, killed, state, said
):
    caplog.set_level(logging.INFO, "mayfly")
    if state == "folder":
        request.getfixturevalue("share")
    run = start()
    name = run.lease.clusters[0].name
    cloud.fail("stuck-create")
    with subprocess.Popen(
        [sys.executable, "-c", PROVISION, run.name], env=os.environ | {"MAYFLY_SILENCE": "5s"}
    ) as task:
        try:
            wait_for(lambda: task.poll() is not None or "cluster" in [op.kind for op in cloud.operations], "the create")
            assert task.poll() is None
            wait_for(lambda: (killed, state) != ("machine", "bucket") or stacks_of(bucket), "the stack's upload")
        finally:
            task.kill()
    for process in pulumis_on(name):
        with suppress(psutil.NoSuchProcess, ProcessLookupError):
            if killed == "machine" or (killed != "task" and os.getsid(process.pid) == process.pid):
                process.kill()
    if killed == "machine":
        wait_for(lambda: not pulumis_on(name), "the machine's end")
        lose_this_machine()
    last_heard_of(run)

    def is_at_the_create():
        if killed == "task":
            return said in caplog.text
        return "DELETE" in dict(cloud.requests[:]) or ("POST", "/pulumi/delete") in cloud.requests

    with sweeping(cloud) as findings:
        wait_for(lambda: findings or is_at_the_create(), "the reaper to meet the create")

    assert said in caplog.text
    assert [(each.subject, each.action) for each in findings] == [(run.name, "ended")], findings
    assert (cloud.inventory(), run.states, run.lease.outcome, pulumis_on(name)) == ([], ["gone"], "failed", [])
    assert (stacks_of(bucket), stacks_in(tmp_path / "share/pulumi/state"), list(home.rglob(f"{name}*"))) == ([], [], [])
    assert [note.cluster.name for note in Recheck.all(pytest.fail)] == [name]


@pytest.fixture
def existing(tmp_path):
    needs_local_clusters()
    cluster = StandInKubernetes(tmp_path / "kind", "plain", [Pool("all", 1, {}, [], {}, nodes=1)], "token".__eq__, 1)
    cluster.start()
    server = {"server": f"https://{cluster.endpoint}"}
    server["certificate-authority-data"] = base64.b64encode(cluster.ca_pem).decode()
    kubeconfig = {
        "current-context": "kind",
        "clusters": [{"name": "kind", "cluster": server}],
        "users": [{"name": "me", "user": {"token": "token"}}],
        "contexts": [{"name": "kind", "context": {"cluster": "kind", "user": "me"}}],
    }
    (tmp_path / "kubeconfig").write_text(json.dumps(kubeconfig))
    yield client.CoreV1Api(cluster.admin())
    cluster.stop()


def test_a_namespace_without_a_lease_is_removed_and_no_other(existing, bucket, lose_this_machine, tmp_path):
    def namespaces():
        return {each.metadata.name for each in existing.list_namespace().items}

    run = Run(tmp_path, placements=[{"target": "kubernetes", "kubeconfig": str(tmp_path / "kubeconfig")}], **KEYS)
    for name, labels in [overdue("theirs", "0123456789ab"), ("a-copy", labels_of(run.lease))]:
        existing.create_namespace({"metadata": {"name": name, "labels": labels}})
    others = namespaces()
    name = run.provision().name
    without_a_stack, labels = overdue("lost", identity.installation())
    existing.create_namespace({"metadata": {"name": without_a_stack, "labels": labels}})
    lose_the_lease(run)
    lose_this_machine()

    assert swept() == {name: "ended", without_a_stack: "ended"}

    assert (namespaces(), stacks_of(bucket)) == (others, [])
