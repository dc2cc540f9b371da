"""Real rclone, from a rank's folder to the verdict."""

import hashlib
import io
import os
import re
import shutil
import tarfile
from datetime import timedelta
from functools import partial
from types import SimpleNamespace

import pytest

from mayfly.agent.protocol import RankStatus
from mayfly.errors import NoAnswerError, NoRoomError, StorageError, UnreachableError
from mayfly.gang.kubernetes.status import PodRank
from mayfly.gang.status import GangStatus
from mayfly.lifecycle import phases
from mayfly.lifecycle.step import collect, fetch, rescue
from mayfly.state.leases import LeaseStore
from mayfly.toolchain import RCLONE
from mayfly.transfer.rclone import Rclone
from tests.support import spec_of
from tests.support.stored_run import ALL_GREEN, Run

pytestmark = pytest.mark.integration


@pytest.fixture
def run(tmp_path):
    return Run(tmp_path)


def test_moving_a_folder_that_was_never_made_does_nothing(run):
    run.storage.rclone.move(run.storage.layout.tree("artifacts"), run.storage.layout.earlier_artifacts(1))

    assert not (run.folder / "earlier-artifacts").exists()


def test_any_name_arrives_and_what_cannot_is_reported(run, caplog, monkeypatch):
    monkeypatch.setenv("RCLONE_DRY_RUN", "true")
    artifacts = run.ranks[1] / "artifacts"
    names = [
        "empty",
        "a b/é 模型.bin",
        "#hash",
        " lead",
        "trail ",
        "*[x]{y}?",
        "back\\slash",
        "new\nline",
        "-r",
        ".hidden",
        "x.partial",
    ]
    for name in names:
        (artifacts / name).parent.mkdir(exist_ok=True)
        (artifacts / name).write_text(name * (name != "empty"))
    (artifacts / "latest").symlink_to("a b")
    (artifacts / "dangling").symlink_to("nowhere")
    (artifacts / "loop").symlink_to(".")
    os.mkfifo(artifacts / "pipe")

    run.train()
    run.collect()

    manifest = {entry["path"]: entry["sha256"] for entry in run.read("manifest.json")["files"]}
    assert sorted(manifest) == sorted([*names, "latest/é 模型.bin", "model.pt"])
    for path, checksum in manifest.items():
        assert hashlib.sha256((run.folder / "artifacts" / path).read_bytes()).hexdigest() == checksum
    for skipped in ("dangling", "loop", "pipe"):
        assert f"artifacts/{skipped} was not stored" in caplog.text


@pytest.mark.parametrize(
    ("damage", "said"),
    [
        (lambda folder: (folder / "artifacts/model.pt").write_bytes(b"weightz"), "differs from what the rank wrote"),
        (lambda folder: (folder / "artifacts/model.pt").unlink(), "model.pt is missing"),
        (lambda folder: shutil.rmtree(folder / "artifacts"), "model.pt is missing"),
        (lambda folder: (folder / ".mayfly/attempt-1/rank-1.json").unlink(), "its receipt is not in"),
    ],
)
def test_damage_in_storage_turns_the_run_red(run, damage, said):
    run.train()
    damage(run.folder)

    with pytest.raises(StorageError, match=said):
        run.collect()
    assert run.decide().outcome == run.read("run.json")["outcome"] == "failed"
    assert not (run.folder / "manifest.json").exists()


def test_ranks_may_write_the_same_file_only_with_the_same_bytes(run, tmp_path):
    (run.ranks[1] / "artifacts/model.pt").write_bytes(b"weights")
    run.train()
    run.collect()
    assert run.decide().outcome == "success"

    other = Run(tmp_path, "two")
    (other.ranks[1] / "artifacts/model.pt").write_bytes(b"other weights")
    other.train()
    with pytest.raises(StorageError, match=r"Ranks 0 and 1 wrote different bytes to artifacts/model\.pt"):
        other.collect()
    other.decide()
    assert run.read("../latest.json")["run"] == run.lease.run


@pytest.mark.parametrize("task", phases.PHASES)
@pytest.mark.parametrize("doubt", ["state", "note"])
def test_green_needs_both_the_tasks_state_and_its_note(run, task, doubt):
    run.train()
    run.collect()
    if doubt == "note":
        phases.begin(run.lease.run, task)

    assert run.decide(ALL_GREEN | {task: "failed"} if doubt == "state" else ALL_GREEN).cause.startswith(f"{task}: ")
    assert not (run.folder.parent / "latest.json").exists()


def test_a_run_stays_open_and_red_until_its_cluster_is_gone(run):
    run.train()
    run.collect()
    for state, outcome, open_leases in (("ready", "failed", 1), ("gone", "success", 0)):
        with LeaseStore().edit(run.lease.run) as lease:
            lease.clusters[0].state = state

        assert (run.decide().outcome, run.read("run.json")["outcome"]) == (outcome, outcome)
        assert len(LeaseStore().open()) == open_leases


def test_green_needs_the_manifest_and_the_targets_word(run, home):
    run.train()
    run.collect()
    with LeaseStore().edit(run.lease.run) as lease:
        lease.clusters[0].state = "gone"
    (home / "clusters" / lease.clusters[0].name).mkdir(parents=True)
    (run.folder / "manifest.json").write_text('{"version": 1, "files": []}')

    cause = run.decide().cause

    assert "exists although it was destroyed" in cause
    assert "is not the one that `collect` wrote" in cause


def test_a_run_that_cannot_become_latest_is_red_in_its_record_too(run):
    run.train()
    run.collect()
    (run.folder.parent / "latest.json/in the way").mkdir(parents=True)

    assert run.decide().outcome == run.read("run.json")["outcome"] == "failed"


def test_a_failed_run_asks_a_dead_storage_once_and_then_only_for_its_record(run, monkeypatch):
    run.train()
    run.collect()
    with LeaseStore().edit(run.lease.run) as lease:
        lease.clusters[0].state = "gone"
    asked = []

    def silent(what):
        asked.append(what)
        raise NoAnswerError(what, 60)

    monkeypatch.setattr(Rclone, "on_a_folder", lambda _, what, *places: silent(what))
    monkeypatch.setattr(Rclone, "_timed", lambda _, what, work: silent(what))

    lease = run.decide(ALL_GREEN | {"train": "failed"})

    assert (lease.outcome, lease.closed) == ("failed", True)
    assert asked == [f"look at {run.folder}/run.json", f"copy to {run.folder}/run.json"]


def test_clearing_tasks_of_an_ended_run_changes_nothing(run, tmp_path):
    newer = Run(tmp_path, "two")
    for each in (run, newer):
        each.train()
        each.collect()
        each.decide()
    record, lease = run.read("run.json"), LeaseStore().get(run.lease.run)

    phases.end(run.lease.run, "train", RuntimeError("no cluster"))
    run.collect()
    run.decide(ALL_GREEN | {"train": "failed"})

    assert (run.read("run.json"), LeaseStore().get(run.lease.run)) == (record, lease)
    assert run.read("../latest.json")["run"] == newer.lease.run


class HoldingGang:
    """Pods that keep their files for `collect`. The stream from rank 0 breaks off while `breaks` lasts."""

    can_download_results = True
    spec = property(lambda self: spec_of(self.run.lease))

    def __init__(self, run, breaks):
        self.run, self.breaks, self.fetched, self.released = run, breaks, [], False
        self.sizes, self.requests = [1000, 1000], []

    def status(self):
        sidecar = {"initContainerStatuses": [{"name": "mayfly", "state": {"running": {}}}]}
        pods = [{"metadata": {"name": rank}, "status": sidecar} for rank in (0, 1)]
        return GangStatus([PodRank(rank, RankStatus(1, 0, held=True), pod=pods[rank]) for rank in (0, 1)])

    def size_of_results(self, rank):
        return self.sizes[rank.number]

    def download_results(self, rank, unpack):
        if rank.number == 0 and self.breaks:
            self.breaks -= 1
            raise ConnectionResetError("the laptop slept")
        with tarfile.open(fileobj=(archive := io.BytesIO()), mode="w") as tar:
            tar.add(self.run.ranks[rank.number], ".")
        unpack(io.BytesIO(archive.getvalue()))
        self.fetched.append(rank.number)
        return []

    def ask_to_save_again(self, request):
        self.requests.append(request)

    def observer(self):
        return self.status

    def request_stop(self, _):
        pass

    def release(self):
        self.released = True


def test_files_that_only_the_pods_have_outlast_an_outage_of_the_clusters_api(tmp_path, monkeypatch):
    run = Run(tmp_path)
    gang = HoldingGang(run, breaks=8)
    monkeypatch.setattr(rescue, "gang_of", lambda *_: gang)
    monkeypatch.setattr(fetch._fetch.retry, "sleep", lambda _: None)
    phases.end(run.lease.run, "train")

    with pytest.raises(UnreachableError, match="rank 0 could not be fetched: the laptop slept"):
        run.collect()
    assert (gang.fetched, gang.released) == ([1], False)
    run.collect()

    assert (gang.fetched, gang.released) == ([1, 0], True)
    assert [entry["path"] for entry in run.read("manifest.json")["files"]] == ["model.pt"]


def test_a_store_that_is_down_costs_one_probe_for_all_ranks_and_no_upload(tmp_path, monkeypatch, home):
    run, calls = Run(tmp_path), []
    monkeypatch.setattr(rescue, "gang_of", lambda *_: HoldingGang(run, breaks=0))
    monkeypatch.setattr(collect, "_SECONDS_OF_AN_OUTAGE", 0)
    phases.end(run.lease.run, "train")

    def refuse(call, *_):
        calls.append(call)
        raise StorageError("503")

    with monkeypatch.context() as outage:
        outage.setattr(rescue.RunStorage, "probe", partial(refuse, "probe"))
        outage.setattr(rescue, "save_rank", partial(refuse, "upload"))
        with pytest.raises(StorageError) as failure:
            run.collect()

    assert calls == ["probe"]
    assert re.findall("safe in (.*)", str(failure.value)) == [
        f"{home}/rescue/{run.lease.run}/rank-{rank}" for rank in (0, 1)
    ]
    run.collect()
    assert [entry["path"] for entry in run.read("manifest.json")["files"]] == ["model.pt"]


def test_files_that_do_not_fit_on_this_machine_stay_in_their_pod_until_they_do(tmp_path, monkeypatch, home, caplog):
    run, alerts = Run(tmp_path), []
    gang = HoldingGang(run, breaks=0)
    gang.sizes[0] = shutil.disk_usage(home).total
    monkeypatch.setattr(rescue, "gang_of", lambda *_: gang)
    monkeypatch.setattr(collect, "_BETWEEN_LOOKS_FOR_ROOM", timedelta())
    phases.end(run.lease.run, "train")

    def make_room(cause, _):
        alerts.append((cause, list(gang.fetched), gang.released, list(home.glob("rescue/*/rank-0*"))))
        gang.sizes[0] = 1000

    collect.collect_once_there_is_room(run.lease.run, lambda: None, make_room)

    [(cause, *meanwhile)] = alerts
    assert re.match(rf"Rank 0 holds its files, and they cannot be fetched to {home}.*: they need .* free", cause)
    assert (meanwhile, len(gang.requests)) == ([[1], False, []], 1)
    assert f"`mayfly exec {run.lease.run} -- " in caplog.text
    assert [entry["path"] for entry in run.read("manifest.json")["files"]] == ["model.pt"]


def test_a_pod_is_kept_for_its_files_no_longer_than_the_cap(tmp_path, monkeypatch, home):
    run = Run(tmp_path)
    gang = HoldingGang(run, breaks=0)
    gang.sizes[0] = shutil.disk_usage(home).total
    monkeypatch.setattr(rescue, "gang_of", lambda *_: gang)
    phases.end(run.lease.run, "train")
    clock = SimpleNamespace(now=lambda: run.lease.deadline)

    with pytest.raises(NoRoomError, match="They are lost, since the run's max_duration is used up"):
        collect.collect_once_there_is_room(run.lease.run, lambda: None, print, clock)


def test_a_folder_that_cannot_be_read_is_not_taken_for_an_empty_one(tmp_path):
    rclone = Rclone(RCLONE.path())
    (tmp_path / "loop").symlink_to("loop")
    assert (rclone.read(f"{tmp_path}/none/a.json"), rclone.read_all(f"{tmp_path}/none")) == (None, {})

    for read in (rclone.read, rclone.read_all):
        with pytest.raises(StorageError, match=r"could not read .*loop"):
            read(f"{tmp_path}/loop")
