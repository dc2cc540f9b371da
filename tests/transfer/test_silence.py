"""A store or a folder that never answers fails every call, and one that is only slow fails none."""

import json
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from mayfly import watchdog
from mayfly.errors import NoAnswerError
from mayfly.job.bucket import Bucket
from mayfly.storage.remotes import remote_of
from mayfly.toolchain import RCLONE
from mayfly.transfer import retry
from mayfly.transfer.rclone import Rclone
from tests.standins.emulators import emulator
from tests.standins.emulators.network import network_to
from tests.support import CHECKOUT, needs_local_clusters, wait_for
from tests.support.disks import can_hang, disks
from tests.support.storage_calls import CALLS, UPLOADS, prepare

pytestmark = pytest.mark.integration

SCHEMES = ["s3", *(pytest.param(each, marks=pytest.mark.slow) for each in ("gs", "az"))]


@pytest.fixture(scope="module", params=SCHEMES)
def store(request, tmp_path_factory):
    with emulator(request.param, tmp_path_factory.mktemp("store")) as running:
        yield running


def client(store, network, monkeypatch):
    monkeypatch.setenv("AIRFLOW_CONN_STORE", json.dumps(network.connection))
    return Rclone(RCLONE.path(), remote_of(Bucket.parse(store.url), "store"), probe=f"{store.url}/probe")


def outcomes(calls, rclone, root, here):
    with ThreadPoolExecutor(len(calls)) as pool:
        begun = {name: pool.submit(CALLS[name], rclone.within(None), root, here) for name in calls}
        return {name: type(each.exception(120)) for name, each in begun.items()}


def test_every_call_to_a_bucket_that_never_answers_ends(store, tmp_path, monkeypatch):
    with network_to(store) as network:
        rclone = client(store, network, monkeypatch)
        prepare(rclone, f"{store.url}/silent", tmp_path)
        monkeypatch.setattr(watchdog, "SECONDS", 1)
        network.falls_silent_at = lambda _: True

        assert outcomes(CALLS, rclone, f"{store.url}/silent", tmp_path) == dict.fromkeys(CALLS, NoAnswerError)

        monkeypatch.setattr(watchdog, "SECONDS", 30)
        network.falls_silent_at = None
        assert rclone.read(f"{store.url}/silent/small") == b"small"


@pytest.mark.slow
def test_every_upload_to_a_bucket_that_answers_only_reads_ends(store, tmp_path, monkeypatch):
    with network_to(store) as network:
        rclone = client(store, network, monkeypatch)
        prepare(rclone, f"{store.url}/frozen", tmp_path)
        monkeypatch.setattr(watchdog, "SECONDS", 2)
        network.falls_silent_at = lambda chunk: chunk.startswith((b"PUT ", b"POST "))

        assert outcomes(UPLOADS, rclone, f"{store.url}/frozen", tmp_path) == dict.fromkeys(UPLOADS, NoAnswerError)


@pytest.mark.slow
@pytest.mark.skipif(not Path("/proc/self/io").exists(), reason="this system does not count a process's bytes")
def test_a_transfer_that_stalls_ends_although_the_bucket_answers_small_requests(store, tmp_path, monkeypatch):
    transfers = ["copy_files", "copy_large_files", "fetch_files", "download"]
    with network_to(store) as network:
        rclone = client(store, network, monkeypatch)
        prepare(rclone, f"{store.url}/stalled", tmp_path)
        monkeypatch.setattr(watchdog, "SECONDS", 2)
        network.falls_silent_at = lambda chunk: bytes(1000) in chunk

        assert outcomes(transfers, rclone, f"{store.url}/stalled", tmp_path) == dict.fromkeys(transfers, NoAnswerError)


@pytest.mark.slow
def test_a_transfer_may_take_many_times_the_limit(store, tmp_path, monkeypatch):
    content, root = os.urandom(3_000_000), f"{store.url}/slow"
    (tmp_path / "file").write_bytes(content)
    monkeypatch.setattr(watchdog, "SECONDS", 6)  # a socket's buffer can take all of it, and hide 15 s of progress
    with network_to(store, each_connection=200_000) as network, ThreadPoolExecutor() as pool:
        rclone = client(store, network, monkeypatch)
        for each in [
            pool.submit(rclone.copy_files, tmp_path, ["file"], root),
            pool.submit(rclone.write, f"{root}/other", content),
        ]:
            each.result()
        monkeypatch.setattr(watchdog, "SECONDS", 4)
        reading = pool.submit(rclone.read, f"{root}/file")
        rclone.fetch_files(root, ["other"], tmp_path)

        assert reading.result() == (tmp_path / "other").read_bytes() == content


@pytest.mark.skipif(not can_hang(), reason="needs /dev/fuse")
def test_every_call_to_a_folder_that_hangs_ends(tmp_path):
    needs_local_clusters()
    share, here = tmp_path / "share", tmp_path / "here"
    for folder in (share, here):
        folder.mkdir()
    prepare(Rclone(RCLONE.path()), str(share), here)
    with disks() as machine, machine.fault("hung", share):
        command = [*machine.enter, "env", f"--chdir={CHECKOUT}", sys.executable, "-m", "tests.support.storage_calls"]
        said = subprocess.run([*command, share, here], capture_output=True, text=True, timeout=120, check=True).stdout

    assert json.loads(said) == dict.fromkeys({*CALLS} - {"send"}, "NoAnswerError")


def test_writes_that_wake_up_late_do_not_replace_newer_ones(tmp_path, monkeypatch):
    rclone, thawed, real, names = Rclone(RCLONE.path()), threading.Event(), os.utime, ["first", "second"]
    for name in names:
        (tmp_path / name).write_text("old")
    with monkeypatch.context() as patch:
        patch.setattr(os, "utime", lambda *arguments, **options: thawed.wait() and real(*arguments, **options))
        with pytest.raises(NoAnswerError):
            rclone.within(0.3).copy_files(tmp_path, names, f"{tmp_path}/share")
    for name in names:
        rclone.write(f"{tmp_path}/share/{name}", b"new")

    thawed.set()
    wait_for(lambda: not list(tmp_path.glob("share/*.partial")), "the first writes to give up")

    assert [(tmp_path / "share" / name).read_text() for name in names] == ["new", "new"]


def test_the_time_for_an_outage_includes_the_silence_that_showed_it(monkeypatch):
    clock, told = [0], []
    monkeypatch.setattr(retry.time, "monotonic", lambda: clock[0])

    def hang():
        clock[0] += 30
        raise NoAnswerError("copy", 30)

    with pytest.raises(NoAnswerError):
        retry.retry_storage(hang, 120, store_is_up=hang, tell=told.append)

    assert clock == [120]
    assert told == ["The storage is failing. Retrying for up to 90 s more: could not copy: no answer in 30 s."]
