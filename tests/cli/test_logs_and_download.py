"""The real commands and real rclone, on runs whose leases and files are laid out here."""

import hashlib
import json
import os
import pty
import signal
import subprocess
import threading
import tty
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from mayfly.cli.live import run_named
from mayfly.errors import BadInputError, PodsUnreachableError
from mayfly.gang.kubernetes import logs as live_log
from mayfly.gang.kubernetes.options import PodOptions
from mayfly.lease import Phase
from mayfly.lifecycle.record import Latest
from mayfly.records import now
from mayfly.state.leases import LeaseStore
from mayfly.step import Attempt
from mayfly.storage.run_storage import layout_of
from tests.standins.emulators import SCHEMES, emulator
from tests.standins.emulators.front import front_of
from tests.support import make_lease, wait_for
from tests.support.project import MAYFLY

pytestmark = pytest.mark.integration

NAMES = ["model.pt", "a b/café #1 50%?.txt", "line\nbreak\x1b[2J", " -x ", "#;*[a]{b}\\", "x.partial", "n" * 255]
ARTIFACTS = {name: f"bytes of {name}".encode() for name in NAMES} | {"empty": b""}


class Run:
    def __init__(self, tmp_path, dag_run_id="manual", outcome="success", store=None, attempt=1, trained=True):
        keys = {"storage": store.url, "storage_conn_id": "store"} if store else {"storage": str(tmp_path / "storage")}
        lease = make_lease(dag_run_id, num_nodes=2, **keys)
        lease.outcome, lease.closed, lease.step.attempt = outcome, bool(outcome), attempt
        lease.cause = "train: rank 0 failed" if outcome == "failed" else None
        lease.phases = {"train": Phase(started=now())} if trained else {}
        LeaseStore().add(lease)
        self.name, self.layout, self._store = lease.run, layout_of(lease), store

    def edit(self):
        return LeaseStore().edit(self.name)

    def put(self, path, content):
        if self._store:
            self._store.write(path.removeprefix(f"{self._store.url}/"), content)
        else:
            Path(path).parent.mkdir(parents=True, exist_ok=True)
            Path(path).write_bytes(content)

    def put_artifacts(self, artifacts):
        for path, content in artifacts.items():
            self.put(f"{self.layout.tree('artifacts')}/{path}", content)
        self.put_manifest(artifacts)

    def put_manifest(self, artifacts):
        entries = [
            {"path": path, "size": len(content), "sha256": hashlib.sha256(content).hexdigest()}
            for path, content in artifacts.items()
        ]
        text = json.dumps({"version": 1, "files": entries}).encode()
        self.put(self.layout.manifest, text)
        with self.edit() as lease:
            lease.step.manifest_sha256 = hashlib.sha256(text).hexdigest()

    def make_latest(self):
        self.put(self.layout.latest, Latest(run=self.name, ended=now()).to_json().encode())


@contextmanager
def started(*arguments, **options):
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    with subprocess.Popen([MAYFLY, *arguments], **streams) as process:
        watchdog = threading.Timer(90, process.kill)  # only keeps a broken test from hanging
        watchdog.start()
        try:
            yield process
        finally:
            watchdog.cancel()
            process.kill()


def logs(*arguments):
    answer = subprocess.run([MAYFLY, "logs", *arguments], capture_output=True)
    assert answer.returncode == 0, answer.stderr
    return answer.stdout, answer.stderr.decode()


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def gcs(tmp_path, monkeypatch):
    with emulator("gs", tmp_path / "emulator") as store:
        monkeypatch.setenv("AIRFLOW_CONN_STORE", json.dumps(store.connection))
        yield store


def test_a_job_means_its_live_run_and_else_its_newest(tmp_path):
    first, second = Run(tmp_path, "a", outcome=None), Run(tmp_path, "b")
    assert run_named("job").run == first.name

    with first.edit() as lease:
        lease.outcome, lease.created = "failed", now() - timedelta(days=1)
    assert (run_named("job").run, run_named(first.name).run) == (second.name, first.name)

    live = [Run(tmp_path, name, outcome=None).name for name in "cd"]
    with pytest.raises(BadInputError, match=f"several live runs. Name one of: {', '.join(live)}"):
        run_named("job")
    with pytest.raises(BadInputError, match="Did you mean `job`"):
        run_named("jobs")


def test_logs_gives_the_very_bytes_of_every_attempt_in_order(tmp_path):
    run = Run(tmp_path, attempt=11)
    with run.edit() as lease:
        lease.step.attempts[2] = Attempt(started=now(), cause="rank 1 was lost.\nAt length")
    for attempt, text in {1: b"\x1b[1m\xff\0one\r\n", 2: b"torn li", 10: b"ten\n", 11: b"no end"}.items():
        run.put(run.layout.log(attempt, 0), text)
    run.put(run.layout.log(2, 1), b"other rank\n")

    output, notes = logs("job")

    assert output == b"\x1b[1m\xff\0one\r\ntorn li\nten\nno end"
    assert "rank 0, attempt 2 <==\nAttempt 2 ended: rank 1 was lost.\nAttempt 3 ended. Rank 0 left no log" in notes
    assert logs(run.name, "--attempt", "2", "-f")[0] == b"torn li"
    assert logs(run.name, "--attempt", "2", "--rank", "1")[0] == b"other rank\n"


def test_logs_says_why_there_is_none(mayfly, tmp_path):
    ended, waiting = Run(tmp_path, "a"), Run(tmp_path, "b", outcome=None, trained=False)

    assert "has the ranks 0 to 1" in mayfly("logs", ended.name, "--rank", "2", code=2)
    assert "only attempt 1" in mayfly("logs", ended.name, "--attempt", "2", "-f", code=2)
    assert "cannot be read" in mayfly("logs", ended.name, code=1)
    (folder := tmp_path / "storage/job" / ended.name).mkdir(parents=True, exist_ok=True)
    (folder / "run.json").touch()
    assert "never stored, or has been deleted" in mayfly("logs", ended.name, code=1)
    assert "With -f, this command waits" in mayfly("logs", waiting.name, code=1)


def test_a_log_cannot_drive_the_terminal(tmp_path):
    run = Run(tmp_path)
    run.put(run.layout.log(1, 0), "\x1b[2J\x1b]0;title\x07[red]é\x9b\t1%\r2%".encode() + b"\x9b")
    ours, theirs = pty.openpty()
    tty.setraw(theirs)

    with started("logs", "job", stdout=theirs) as command:
        assert command.wait() == 0
    os.close(theirs)

    with open(ours, "rb", buffering=0) as terminal:  # noqa: PTH123
        assert terminal.read(1000).decode() == "]0;title[red]é\t1%\r2%\ufffd\n"


def test_a_huge_log_takes_little_memory_and_its_reader_may_leave(tmp_path):
    run = Run(tmp_path)
    run.put(run.layout.log(1, 0), b"")
    os.truncate(run.layout.log(1, 0), 4 << 30)

    with started("logs", "job") as command:
        for _ in range(200):
            assert len(command.stdout.read(1 << 20)) == 1 << 20
        assert psutil.Process(command.pid).memory_info().rss < 170 << 20
        command.stdout.close()

        assert command.wait() == 0
        assert command.stderr.read().decode() == f"==> {run.name}, rank 0, attempt 1 <==\n"


@pytest.mark.parametrize("leave", ["ctrl-c", "closed pipe"])
def test_a_follower_that_waits_leaves_quietly(tmp_path, leave):
    Run(tmp_path, outcome=None, trained=False)

    with started("logs", "job", "-f") as command:
        assert b"to start training" in command.stderr.readline()
        command.send_signal(signal.SIGINT) if leave == "ctrl-c" else command.stdout.close()

        assert (command.wait(), command.stderr.read()) == (130 if leave == "ctrl-c" else 0, b"")


def test_following_waits_outlives_outages_and_a_restart_and_ends_with_the_run(tmp_path, gcs, monkeypatch):
    run, outage, refused = Run(tmp_path, outcome=None, store=gcs, trained=False), threading.Event(), []

    def intercept(_, url):
        return outage.is_set() and not refused.append(url) and 403

    with front_of(gcs, intercept) as connection:
        monkeypatch.setenv("AIRFLOW_CONN_STORE", json.dumps(connection))
        with started("logs", "job", "-f") as command:
            assert b"to start training" in command.stderr.readline()
            run.put(run.layout.log(1, 0), b"one\ntw")
            with run.edit() as lease:
                lease.phases["train"], lease.clusters[0].state = Phase(started=now()), "ready"  # but does not answer
            assert command.stdout.read(6) == b"one\ntw"

            outage.set()
            run.put(run.layout.log(1, 0), b"one\ntwo\n")
            run.put(run.layout.log(2, 0), b"three\n")
            with run.edit() as lease:
                lease.step.attempt, lease.outcome = 2, "failed"
            wait_for(lambda: len(refused) > 1, "a second try")
            outage.clear()

            assert (command.stdout.read(), command.wait()) == (b"o\nthree\n", 0)
            assert command.stderr.read().endswith(b"has ended (failed).\n")


def test_without_its_cluster_a_live_run_gives_the_stored_log_and_says_so(tmp_path):
    run = Run(tmp_path, outcome=None)
    run.put(run.layout.log(1, 0), b"so far\n")
    with run.edit() as lease:
        lease.clusters[0].state = "ready"

    output, notes = logs("job")

    assert output == b"so far\n"
    assert "The pod of rank 0 cannot be read" in notes
    assert "may lack the newest lines" in notes


def test_an_exec_that_never_opens_is_given_up(monkeypatch):
    monkeypatch.setattr(live_log, "_SECONDS_OF_SILENCE", 0.1)
    never = threading.Event()
    api = SimpleNamespace(open_exec=lambda *_: never.wait())

    with pytest.raises(PodsUnreachableError, match="pod-0 does not answer"):
        next(live_log.read_log(api, PodOptions("default", "image"), "pod-0", 0, 0))
    never.set()


def test_rescued_files_are_named_and_their_log_is_shown(mayfly, tmp_path, home):
    run = Run(tmp_path, outcome="failed")
    with run.edit() as lease:
        lease.phases["collect"] = Phase(started=now(), ended=now(), error="storage failed")
    run.put(run.layout.log(1, 0), b"one\n")
    run.put(f"{home}/rescue/{run.name}/rank-0/output.log", b"one\ntwo\n")

    assert logs("job")[0] == b"one\ntwo\n"
    said = mayfly("download", run.name, code=1)
    for text in ("did not succeed", "rank 0 failed", "has no manifest", f"rescued to {home}/rescue/{run.name}"):
        assert text in said
    assert not (tmp_path / run.name).exists()


def test_download_brings_any_name_from_a_jobs_last_green_run(mayfly, tmp_path):
    green, red = Run(tmp_path, "a"), Run(tmp_path, "b", outcome="failed")
    green.put_artifacts(ARTIFACTS)
    red.put_artifacts({"model.pt": b"half"})
    assert "no successful run" in mayfly("download", "job", code=1)
    green.make_latest()

    assert f"8 files (0.0 MB) of {green.name}, verified" in mayfly("download", "job")
    assert contents(tmp_path / green.name) == ARTIFACTS
    assert "did not succeed, so its artifacts may be unfinished" in mayfly("download", red.name, "red: one")
    assert [path.name for path in (tmp_path / "red: one").iterdir()] == ["model.pt"]


def test_download_names_every_fault_spares_the_users_files_and_can_be_repeated(mayfly, tmp_path):
    run, folder = Run(tmp_path), tmp_path / "out"
    artifacts = dict.fromkeys(["good", "flipped", "short", "gone", "mine", "file/below"], b"weights")
    run.put_artifacts(artifacts)
    stored = Path(run.layout.tree("artifacts"))
    (stored / "flipped").write_bytes(b"weighta")
    (stored / "short").write_bytes(b"we")
    (stored / "gone").unlink()
    own = {"mine": b"my work", "file": b"mine too"}
    for name, content in own.items():
        run.put(f"{folder}/{name}", content)

    said = mayfly("download", run.name, "out", code=1)

    for fault in ("flipped was altered", "short was altered", "gone is missing", "mine is taken", "below is taken"):
        assert fault in said
    assert contents(folder) == own | {"good": b"weights"}

    run.put_artifacts(artifacts)
    for name in own:
        (folder / name).unlink()
    assert "Fetching 5 files" in mayfly("download", run.name, "out")
    assert contents(folder) == artifacts


def test_no_manifest_leads_out_of_the_folder_and_a_changed_one_is_refused(mayfly, tmp_path):
    run, outside = Run(tmp_path), tmp_path / "outside"
    outside.mkdir()
    (tmp_path / "out").mkdir()
    (tmp_path / "out/link").symlink_to(outside)
    run.put_artifacts({"link/a": b"x", "../outside/b": b"x"})
    run.put_manifest({"link/a": b"x", "../outside/b": b"x", f"{outside}/c": b"x", "": b"", "nul\0": b""})

    assert mayfly("download", run.name, "out", code=1).count("was refused") == 5
    assert list(outside.iterdir()) == []

    run.put(run.layout.manifest, b'{"version": 1, "files": []}')
    assert "is not the one that the run wrote" in mayfly("download", run.name, code=1)


def test_download_of_a_live_run_says_so(mayfly, tmp_path):
    run = Run(tmp_path, outcome=None)

    assert "is still live, and has no manifest yet" in mayfly("download", run.name, code=1)


def test_a_killed_download_leaves_nothing_torn_and_the_next_finishes_it(mayfly, tmp_path, gcs, monkeypatch):
    run, go_on, asked = Run(tmp_path, store=gcs), threading.Event(), []
    run.put_artifacts({"quick": b"1", "stuck": b"2"})

    def intercept(_, url):
        asked.append(url)
        if "stuck" in url and "alt=media" in url:
            go_on.wait(60)

    with front_of(gcs, intercept) as connection:
        monkeypatch.setenv("AIRFLOW_CONN_STORE", json.dumps(connection))
        with started("download", run.name, "out", cwd=tmp_path, start_new_session=True) as command:
            wait_for(lambda: list(tmp_path.glob("out/.*/quick")), "the first file")
            assert "Another command is downloading" in mayfly("download", run.name, "out", code=1)
            os.killpg(command.pid, signal.SIGKILL)
        assert list(tmp_path.glob("out/[!.]*")) == []
        go_on.set()
        asked.clear()
        mayfly("download", run.name, "out")

    assert contents(tmp_path / "out") == {"quick": b"1", "stuck": b"2"}
    assert [url for url in asked if "quick" in url] == []


@pytest.mark.slow
def test_a_store_that_refuses_is_not_taken_for_one_that_lacks_the_files(mayfly, tmp_path, gcs, monkeypatch):
    run = Run(tmp_path, store=gcs)
    run.put_artifacts({"model.pt": b"1"})
    run.put(run.layout.log(1, 0), b"one\n")

    with front_of(gcs, lambda _, url: ("artifacts" in url or "logs" in url) and 403) as connection:
        monkeypatch.setenv("AIRFLOW_CONN_STORE", json.dumps(connection))

        assert "model.pt could not be fetched.\nStorage failed: " in mayfly("download", run.name, code=1)
        assert "could not look at" in mayfly("logs", run.name, code=1)


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.slow
def test_both_commands_work_on_each_store(mayfly, tmp_path, monkeypatch, scheme):
    text = b"".join(b"%0999d\n" % number for number in range(17_000))  # more than one piece
    with emulator(scheme, tmp_path / "emulator") as store:
        monkeypatch.setenv("AIRFLOW_CONN_STORE", json.dumps(store.connection))
        run = Run(tmp_path, store=store, attempt=3)
        run.put(run.layout.log(2, 0), text)
        run.put(run.layout.log(3, 0), b"")
        run.put_artifacts({"a b/café": b"text", "empty": b"", "flipped": b"b"})
        run.put_manifest({"a b/café": b"text", "empty": b"", "flipped": b"a", "gone": b""})

        assert logs("job")[0] == text
        said = mayfly("download", run.name, "out", code=1)

    assert "flipped was altered" in said
    assert "gone is missing" in said
    assert contents(tmp_path / "out") == {"a b/café": b"text", "empty": b""}
