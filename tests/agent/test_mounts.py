"""`file_mounts`, from the job file to the files on a node: real rclone, against folders and each store's emulator."""

import base64
import hashlib
import json
import os
import random
import shutil
from pathlib import Path

import pytest
import yaml

from mayfly import names
from mayfly.agent import inputs as pod
from mayfly.errors import BadInputError, StorageError
from mayfly.gang.credentials import remote_for_storage
from mayfly.gang.kubernetes.manifests import GangManifests
from mayfly.gang.kubernetes.options import PodOptions
from mayfly.lease import Origin
from mayfly.lifecycle.run.start import new_lease, open_run
from mayfly.planning.validation import load_job
from mayfly.records import now
from mayfly.state.leases import LeaseStore
from mayfly.toolchain import RCLONE
from tests.standins.emulators import SCHEMES, emulator
from tests.standins.emulators.front import front_of
from tests.support import needs_local_clusters, spec_of

pytestmark = pytest.mark.integration

FILES = {
    "model.pt": random.Random(0).randbytes(300_000),
    "empty": b"",
    "a b/café #1 50%?*.txt": b"text",
    "a b/a\ttab ": b"odd",
}
GKE = {"target": "gke", "zone": "us-central1-a"}
AKS = {"target": "aks", "region": "eastus"}


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stores")
    with emulator("gs", folder) as gs, emulator("az", folder) as az, emulator("s3", folder) as s3:
        for each in (gs, az, s3):
            upload(each, "data/v3", FILES)
            each.write("data/v3-other/neighbour", b"no")
        yield {"gs": gs, "az": az, "s3": s3}


@pytest.fixture
def connected(stores, monkeypatch):
    for scheme, store in stores.items():
        monkeypatch.setenv(f"AIRFLOW_CONN_{scheme.upper()}", json.dumps(store.connection))
    return stores


def write_job(folder, **keys):
    (folder / "job.yaml").write_text(yaml.safe_dump({"run": "true"} | keys))
    return folder / "job.yaml"


def write_files(folder, files):
    for path, content in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(content)


def upload(store, prefix, files):
    for path, content in files.items():
        # Azure takes no control characters, so rclone keeps their pictures there.
        store.write(f"{prefix}/{path}".replace("\t", "␉" if store.url.startswith("az") else "\t"), content)


def files_in(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def green_run(run, files):
    """What it leaves in storage."""
    listed = [{"path": p, "size": len(c), "sha256": hashlib.sha256(c).hexdigest()} for p, c in files.items()]
    return {
        **{f"base/{run}/artifacts/{path}": content for path, content in files.items()},
        f"base/{run}/manifest.json": json.dumps({"version": 1, "files": listed}).encode(),
        "base/latest.json": json.dumps({"version": 1, "run": run, "ended": "2026-01-01T00:00:00Z"}).encode(),
    }


def opened(folder, origin=None, **keys):
    run = names.run_name("job", os.urandom(4).hex(), now())
    open_run(new_lease(load_job(write_job(folder, **keys)), run, names.RunKey("job", "manual"), origin=origin))
    return LeaseStore().get(run)


class Node:
    """Plays the kubelet: hands the sidecar its Secret, and holds on to each copy before it is fetched."""

    def __init__(self, lease, folder):
        self.folder, support = folder, PodOptions("default", "image")
        objects = GangManifests(spec_of(lease), support).prerequisites(
            {}, remote_for_storage(spec_of(lease), support.storage_access)
        )
        [orders] = (each["data"]["inputs.json"] for each in objects if "inputs.json" in each.get("data", {}))
        self.orders = base64.b64decode(orders)
        self.copies = [pod.Copy(**each) for each in json.loads(self.orders)]
        folder.mkdir()
        for copy in self.copies:
            pod.create_mount_point(folder / copy.name, is_file=copy.is_file)
        self._held = {copy.path: os.open(folder / copy.name / pod.DATA, os.O_RDONLY) for copy in self.copies}

    def fetch(self):
        pod.fetch_all(self.copies, self.folder, RCLONE.path(), lambda: False)
        return self

    def __getitem__(self, path):
        return Path(f"/proc/self/fd/{self._held[path]}")


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_prefix_and_a_single_object_arrive_whole_and_readable_by_anyone(connected, tmp_path, scheme):
    url = connected[scheme].url
    mounts = {
        "/data": {"source": f"{url}/data/v3/", "conn_id": scheme},
        "/one/model.pt": {"source": f"{url}/data/v3/model.pt", "conn_id": scheme},
        "/none": {"source": f"{url}/data/v4", "conn_id": scheme, "optional": True},
    }
    lease = opened(tmp_path, file_mounts=mounts)
    umask = os.umask(0o077)
    try:
        node = Node(lease, tmp_path / "node").fetch()
    finally:
        os.umask(umask)

    assert [each.size for each in lease.inputs.values()] == [300_007, 0, 300_000]
    assert files_in(node["/data"]) == FILES
    assert node["/one/model.pt"].read_bytes() == FILES["model.pt"]
    assert {path.stat().st_mode & 0o777 for path in (node["/data"], *node["/data"].rglob("*"))} == {0o644, 0o755}
    with pytest.raises(BadInputError, match=r"file_mounts: /none: there is nothing at .*`optional: true`"):
        opened(tmp_path, file_mounts={"/none": {"source": f"{url}/data/v", "conn_id": scheme}})


@pytest.mark.slow
def test_a_copy_outlasts_an_outage_and_is_not_repeated_by_a_restarted_sidecar(connected, tmp_path, monkeypatch):
    refusals, requests = [], []

    def intercept(method, url):
        requests.append(url)
        return refusals.pop() if refusals and "model.pt" in url and method == "GET" else None

    with front_of(connected["s3"], intercept) as connection:
        monkeypatch.setenv("AIRFLOW_CONN_AWS_DEFAULT", json.dumps(connection))
        for path, count in (("s3://models/data/v3", 4), ("s3://models/data/v3/model.pt", 1)):
            node = Node(opened(tmp_path, file_mounts={"/data": path}), tmp_path / f"node{count}")
            refusals += [403] * count
            node.fetch()
            assert refusals == []
            assert (node["/data"] / "model.pt" if count > 1 else node["/data"]).read_bytes() == FILES["model.pt"]

        requests.clear()
        node.fetch()
        assert requests == []


def test_a_stop_does_not_wait_for_a_copy(connected, tmp_path, monkeypatch):
    asked = []
    with front_of(connected["s3"], lambda _, url: "model.pt" in url and (asked.append(url) or 403)) as connection:
        monkeypatch.setenv("AIRFLOW_CONN_AWS_DEFAULT", json.dumps(connection))
        node = Node(opened(tmp_path, file_mounts={"/data": "s3://models/data/v3"}), tmp_path / "node")
        (tmp_path / "orders").write_bytes(node.orders)
        for name, value in {"COPY_SPECS": tmp_path / "orders", "INPUTS": node.folder, "RCLONE": RCLONE.path()}.items():
            monkeypatch.setattr(pod, name, value)

        pod.fetch_inputs(lambda: bool(asked))

    assert asked
    assert list(node.folder.glob("*/whole")) == []


def test_what_a_bucket_cannot_deliver_fails_the_copy(connected, tmp_path, monkeypatch):
    monkeypatch.setattr(pod, "_OUTAGE_SECONDS", 0)
    store = connected["s3"]
    store.write("gone/file", b"1")
    store.write("slashes/fine", b"1")
    store.write("slashes/a//b", b"2")
    leases = [
        opened(tmp_path, file_mounts={"/d": {"source": f"s3://models/{each}", "conn_id": "s3"}})
        for each in ("gone", "slashes")
    ]
    store.delete("gone/file")

    with pytest.raises(StorageError, match="/d: there is no longer anything at s3://models/gone"):
        Node(leases[0], tmp_path / "one").fetch()
    with pytest.raises(StorageError, match="has 2 files with 2 bytes, and 1 with 1 arrived"):
        Node(leases[1], tmp_path / "two").fetch()


@pytest.mark.parametrize("scheme", [None, "gs"])
def test_a_folder_is_frozen_with_its_links_followed_and_the_rest_reported(connected, tmp_path, scheme, caplog):
    source = tmp_path / "data"
    write_files(tmp_path, {"outside/weights": b"linked", "data/tool.sh": b"true"})
    write_files(source, FILES)
    (source / "tool.sh").chmod(0o700)
    (source / "deep/void").mkdir(parents=True)
    for name, target in {"far": "../outside", "near": "empty", "broken": "nowhere", "loop": "."}.items():
        (source / name).symlink_to(target)
    storage = {"storage": connected[scheme].url, "storage_conn_id": scheme} if scheme else {}
    mounts = {"/data": "data", "/tool": {"source": "data/tool.sh", "mode": "copy"}}

    lease = opened(tmp_path, file_mounts=mounts, **storage)
    shutil.rmtree(source)
    node = Node(lease, tmp_path / "node").fetch()

    assert files_in(node["/data"]) == FILES | {"far/weights": b"linked", "near": b"", "tool.sh": b"true"}
    assert (node["/data"] / "deep/void").is_dir()
    assert (node["/tool"].read_bytes(), node["/tool"].stat().st_mode & 0o777) == (b"true", 0o755)
    assert "a folder around them: broken, loop." in caplog.text


@pytest.mark.parametrize("scheme", [None, *SCHEMES])
def test_latest_is_fixed_once_and_held_against_its_manifest(connected, tmp_path, scheme):
    def store(files):
        upload(connected[scheme], "runs", files) if scheme else write_files(tmp_path / "runs", files)

    keys = {"storage": f"{connected[scheme].url}/runs", "storage_conn_id": scheme} if scheme else {"storage": "runs"}
    first = opened(tmp_path, file_mounts={"/init": {"source": "run://base/latest", "optional": True}}, **keys)
    assert "has no successful run" in first.inputs["/init"].missing
    store(green_run("one", FILES) | {"base/one/artifacts/of-a-failed-attempt": b"x"})
    keys["file_mounts"] = {
        "/all": "run://base/latest",
        "/ab": "run://base/one/a b",
        "/pt": "run://base/latest/model.pt",
    }

    lease = opened(tmp_path, **keys)
    store(green_run("two", {"model.pt": b"newer"}))
    node = Node(lease, tmp_path / "node").fetch()

    assert files_in(node["/all"]) == FILES
    assert files_in(node["/ab"]) == {"café #1 50%?*.txt": b"text", "a\ttab ": b"odd"}
    assert node["/pt"].read_bytes() == FILES["model.pt"]
    assert opened(tmp_path, Origin(resumes=lease.run), **keys).inputs["/all"].run == "one"
    store({"base/one/artifacts/a b/café #1 50%?*.txt": b"texT"})
    with pytest.raises(StorageError, match=r"/ab: a b/café .* is not what its manifest describes"):
        Node(lease, tmp_path / "another node").fetch()


def test_a_store_that_fails_is_not_taken_for_a_missing_run(connected, tmp_path, monkeypatch):
    with front_of(connected["s3"], lambda _, url: "latest.json" in url and 403) as connection:
        monkeypatch.setenv("AIRFLOW_CONN_AWS_DEFAULT", json.dumps(connection))
        mounts = {"/init": {"source": "run://base/latest", "optional": True}}

        with pytest.raises(StorageError, match="file_mounts: /init: could not read"):
            opened(tmp_path, storage="s3://models", file_mounts=mounts)


@pytest.mark.parametrize(
    ("mounts", "keys", "said"),
    [
        ({"data": "s3://models"}, {}, "not an absolute path"),
        ({"/mayfly/workdir/data": "s3://models"}, {}, "Mayfly needs /mayfly"),
        ({"/": "s3://models"}, {}, "Mayfly needs"),
        ({"/var": "s3://models"}, {}, "the system needs /var/run"),
        ({"/data/../etc": "s3://models"}, {}, "cannot hold `..`"),
        ({"/data/": "s3://models", "/data/more": "s3://models"}, {}, "/data and /data/more overlap"),
        ({"/data": None}, {}, "it is empty"),
        ({"/data": {"sorce": "s3://models"}}, {}, "Did you mean `source`"),
        ({"/data": {"source": "s3://models", "mode": "link"}}, {}, "'mount' or 'copy'"),
        ({"/data": "ftp://host/data"}, {}, "run://JOB/latest, step://.*or a path"),
        ({"/data": "run://base"}, {}, "write run://JOB/latest"),
        ({"/data": {"source": "run://base/latest", "conn_id": "s3"}}, {}, "only a bucket takes a `conn_id`"),
        ({"/data": "dta"}, {}, r"job.yaml:2: file_mounts: /data: there is no .*dta"),
        ({"/data": "run://other/latest"}, {}, "the job other has no successful run"),
        ({"/data": "run://base/one/model"}, {}, "the run one left no model"),
        ({"/data": "run://base/one"}, {}, "no longer holds all that its manifest lists"),
        ({"/data": "s3://models"}, {}, "no connection aws_default.* the source's `conn_id`"),
        ({"/data": {"source": "bytes", "mode": "copy"}}, {}, "is not UTF-8"),
        ({"/data": "runs"}, {"placements": [{"target": "kubernetes"}]}, "Name a bucket as `storage`"),
        (
            {"/data": "runs"},
            {"pod_config": {"spec": {"containers": [{"volumeMounts": [{"name": "own", "mountPath": "/data"}]}]}}},
            "`pod_config` mounts something at /data",
        ),
    ],
)
def test_bad_mounts_are_refused_before_anything_is_recorded(tmp_path, mounts, keys, said):
    write_files(tmp_path / "runs", green_run("one", FILES))
    (tmp_path / "runs/base/one/artifacts/empty").unlink()
    write_files(tmp_path / "bytes", {os.fsdecode(b"\xff"): b"1"})

    with pytest.raises(BadInputError, match=said):
        opened(tmp_path, file_mounts=mounts, storage="runs", **keys)

    assert LeaseStore().all() == []


def test_the_lease_and_a_preview_measure_a_bucket_whatever_its_size_hint_says(connected, mayfly, tmp_path):
    connected["s3"].write("large/file", bytes(2**20 + 1))
    mounts = {"/data": {"source": "s3://models/large", "conn_id": "s3", "mode": "mount", "size": "1MB"}}

    with pytest.raises(BadInputError, match=r"do not fit a node on local.* 1MB.*`local` mounts only folders"):
        opened(tmp_path, file_mounts=mounts, disk_size="1MB")
    needs_local_clusters()
    [shown] = json.loads(mayfly("plan", "job.yaml", "--preview", "--json", "--set", "disk_size=2MB"))["placements"]
    assert shown["file_mounts"]["/data"]["bytes"] == 2**20 + 1


def test_plan_shows_each_placements_way_and_prices_egress_offline(mayfly, tmp_path):
    write_files(tmp_path / "words", FILES)
    mounts = {
        "/data": {"source": "gs://acme-data/v3", "mode": "MOUNT", "size": "100GB"},
        "/extra": "s3://acme-extra",
        "/words": "words",
    }
    job = write_job(tmp_path, file_mounts=mounts, num_nodes=2, storage="gs://acme-models", placements=[GKE, AKS])

    on_gke, on_aks = json.loads(mayfly("plan", job, "--json"))["placements"]
    said = " ".join(mayfly("plan", job).split())

    assert [each["mode"] for each in on_gke["file_mounts"].values()] == ["mount", "copy", "copy"]
    assert [(each["usd_per_gb"], each["usd"], bool(each["only_if"])) for each in on_gke["egress"]] == [
        (0.02, 4.0, True),
        (0.09, None, False),
        (0.02, 0.0, True),
    ]
    assert (on_aks["egress"][0]["gb"], on_aks["egress"][0]["usd"]) == (200, 24.0)
    assert "It is not mounted, because `aks` mounts only az://" in said
    assert "checkpoints and artifacts, to gs://acme-models: $0.087 a GB" in said
    refusal = " ".join(mayfly("plan", job, "--set", "disk_size=120GB", code=2).split())
    assert "do not fit a node on aks, which has about 62.0 GB to spare of a `disk_size` of 120GB" in refusal
    assert "/x is mounted" in mayfly("plan", job, "--target", "local", "--set", "file_mounts={/x: words}")
