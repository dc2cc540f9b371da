"""A rank's sidecar: fetches the workdir, starts the script with the gang, and stores what it leaves."""

import hashlib
import json
import os
import signal
import socket
import tarfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from mayfly.errors import StorageError
from mayfly.gang.pod.board import Board
from mayfly.gang.pod.output import Masker, Output, last_words
from mayfly.gang.pod.protocol import (
    CONTROL,
    GRACE_WHEN_CANCELLED,
    RCLONE,
    RELEASE,
    REMOTE,
    RESULTS,
    SECRETS,
    STORAGE,
    WORKDIR,
    WORKDIR_ARCHIVE,
    Report,
    grace_if_stopping,
    reports_on,
)
from mayfly.storage.layout import RunLayout
from mayfly.storage.rclone import Rclone, Remote
from mayfly.storage.upload import KINDS, LOG, save_rank

_LOG_UPLOAD_SECONDS = 60
_SECONDS_FOR_A_NEW_IDENTITY = 60


class Sidecar:
    """The kubelet restarts a sidecar that dies, so every step can be repeated: progress is kept in CONTROL."""

    def __init__(self) -> None:
        self.rank = int(os.environ.get("JOB_COMPLETION_INDEX", "-1")) + 1
        self.attempt = int(os.environ["MAYFLY_ATTEMPT"])
        self.remote = Remote(**json.loads(REMOTE.read_bytes())) if REMOTE.exists() else None
        self.rclone = Rclone(RCLONE, self.remote)
        self.reaches_storage = bool(os.environ["MAYFLY_LOCATION"])
        self.layout = RunLayout(os.environ["MAYFLY_LOCATION"] if self.remote else str(STORAGE))
        self.stop_at, self.deadline = float(os.environ["MAYFLY_STOP_AT"]), float(os.environ["MAYFLY_DEADLINE"])
        self.keep_seconds = int(os.environ["MAYFLY_KEEP_SECONDS"])
        self.report = Report()
        self.board = Board(os.environ["MAYFLY_BOARD"], self.rank)
        # Kubernetes sends this only once the main container has ended.
        self.terminated = False
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "terminated", True))
        os.umask(0)  # the script may run as any user
        for kind in KINDS:
            (RESULTS / kind).mkdir(exist_ok=True)
        with suppress(FileExistsError):
            os.mkfifo(CONTROL / "output")
        secrets = [path.read_bytes() for path in SECRETS.glob("[!.]*")]
        self.output = Output(CONTROL / "output", RESULTS / LOG, Masker(secrets))
        os.umask(0o022)

    def run(self) -> None:
        threading.Thread(target=self._release_at_the_deadline, daemon=True).start()
        if not (CONTROL / "release").exists():
            if (CONTROL / "go").exists() or self._start():
                self._watch()
            else:
                self._report_the_end()
            self._save()
        self._wait(lambda: self.terminated or RELEASE in self.board.entries or self._may_go())
        (CONTROL / "release").touch()
        self._wait(lambda: self.terminated)

    def _may_go(self) -> bool:
        """A finished pod's files are gone. So with anything unsaved, the pod stays for `collect` to fetch it."""
        if not self.report.saved or not self.keep_seconds or time.time() > float(os.environ["MAYFLY_DESTROY_AT"]):
            return self.report.saved
        reports = reports_on(self.board.entries).values()
        if any(report.script_failed for report in reports):
            return time.time() > max(report.ended_at or 0 for report in reports) + self.keep_seconds
        return all(report.saved for report in reports)

    def _release_at_the_deadline(self) -> None:
        """Whatever is stuck, and whoever is dead, the pod then gives up its node."""
        while time.time() < self.deadline:
            time.sleep(1)
        (CONTROL / "release").touch()

    def _start(self) -> bool:
        try:
            if self.reaches_storage:
                self._prove_that_it_can_write()
            self._fetch_workdir()
        except (StorageError, OSError, tarfile.TarError) as error:
            self.report.error = f"could not start: {_for_the_user(error)}"
            return False
        self.board.post(self.report)
        self._wait(lambda: self._must_stop() or len(reports_on(self.board.entries)) >= int(os.environ["NNODES"]))
        # From here on Airflow takes the gang for started, so only this limit keeps its nodes from idling all night.
        deadline = time.monotonic() + int(os.environ["MAYFLY_START_SECONDS"]) / 2
        self._wait(lambda: self._must_stop() or _finds_rank_0() or time.monotonic() > deadline)
        if self._must_stop():
            self.report.stopped = True
            return False
        if time.monotonic() > deadline and not _finds_rank_0():
            self.report.error = f"could not start: the cluster's DNS does not know {os.environ['MASTER_ADDR']}"
            return False
        self.report.started_at = time.time()
        self.board.post(self.report)
        _signal("go")
        return True

    def _prove_that_it_can_write(self) -> None:
        """Before any training is at stake. The first requests of a new workload identity can be refused."""
        has_identity = self.remote and "env_auth" in self.remote.options
        deadline = time.monotonic() + (_SECONDS_FOR_A_NEW_IDENTITY if has_identity else 0)
        while True:
            try:
                return self.rclone.write(self.layout.log(self.attempt, self.rank), b"")
            except StorageError as error:
                if time.monotonic() >= deadline or self._must_stop():
                    self.reaches_storage = False  # trying again at the end would only keep the nodes waiting
                    advice = "Grant the pods' identity access, or set" if has_identity else "Check"
                    raise StorageError(f"{error}\n{advice} `storage_conn_id`" if self.remote else error) from error
                time.sleep(5)

    def _fetch_workdir(self) -> None:
        if not (expected := os.environ["MAYFLY_WORKDIR_SHA256"]):
            return
        archive = WORKDIR_ARCHIVE
        if self.reaches_storage:
            self.rclone.copy_file(self.layout.workdir, archive)
        else:
            self._wait(lambda: archive.exists() or self._must_stop())
            if not archive.exists():
                return
        with archive.open("rb") as file:
            if hashlib.file_digest(file, "sha256").hexdigest() != expected:
                raise StorageError("the workdir's archive changed in storage after the run froze it")
        with tarfile.open(archive) as tar:
            tar.extraction_filter = lambda member, _: member  # ours, by its checksum
            tar.extractall(WORKDIR)
        archive.unlink()

    def _must_stop(self) -> bool:
        return self.terminated or (CONTROL / "exit").exists() or self._grace_if_stopping() is not None

    def _grace_if_stopping(self) -> int | None:
        if time.time() < self.stop_at:
            return grace_if_stopping(self.board.entries)
        self.report.limit = os.environ["MAYFLY_LIMIT"]
        return GRACE_WHEN_CANCELLED

    def _watch(self) -> None:
        ended = threading.Event()
        uploader = threading.Thread(target=self._upload_log_until, args=(ended,))
        uploader.start()
        while not (CONTROL / "exit").exists() and not self.terminated:
            if not (CONTROL / "stop").exists() and (grace := self._grace_if_stopping()) is not None:
                _signal("stop", str(grace))
            time.sleep(0.1)
        ended.set()
        if (CONTROL / "exit").exists():
            code, self.report.step, stopped = (CONTROL / "exit").read_text().split()
            self.report.exit_code, self.report.stopped = int(code), stopped == "yes"
            self.report.ended_at = (CONTROL / "exit").stat().st_mtime
        else:
            self.report.error = "was killed with its container, most often for lack of memory"
        self._report_the_end()  # at once, so that the gang stops while this rank still uploads
        uploader.join()

    def _report_the_end(self) -> None:
        """In one post, since Airflow takes the cause from the first report that says `ended`."""
        self.output.finish()
        self.report.ended_at = self.report.ended_at or time.time()
        self.report.last_lines = last_words(list(self.output.recent_lines))
        self.board.post(self.report)

    def _upload_log_until(self, ended: threading.Event) -> None:
        """If the node is lost, its log up to the last minute is not."""
        uploaded = 0
        while self.reaches_storage and not ended.wait(_LOG_UPLOAD_SECONDS):
            if (size := (RESULTS / LOG).stat().st_size) > uploaded:
                with suppress(StorageError):
                    self.rclone.copy_file(RESULTS / LOG, self.layout.log(self.attempt, self.rank), still_growing=True)
                    uploaded = size

    def _save(self) -> None:
        try:
            trouble_with_links = self._await_linked_files()
            if self.reaches_storage:
                save_rank(self.rclone, RESULTS, self.layout, self.attempt, self.rank)
            if trouble_with_links:
                raise StorageError(trouble_with_links)
            self.report.saved, self.report.held = self.reaches_storage, not self.reaches_storage
        except (StorageError, OSError) as error:
            self.report.save_error = _for_the_user(error)
        self.board.post(self.report)
        while not self.board.is_current:  # the proof must outlive the pod
            time.sleep(0.05)

    def _await_linked_files(self) -> str:
        """Once the script has ended, the entrypoint copies in what it had only linked. Returns its complaints."""
        linked = CONTROL / "linked"
        if (CONTROL / "exit").exists():
            self._wait(lambda: linked.exists() or self.terminated)
            return linked.read_text(errors="replace").strip() if linked.exists() else "the pod ended while it copied"
        return ""

    @staticmethod
    def _wait(condition: Callable[[], bool]) -> None:
        while not condition():
            time.sleep(0.1)


def _finds_rank_0() -> bool:
    try:
        return bool(socket.getaddrinfo(os.environ["MASTER_ADDR"], None))
    except OSError:
        return False


def _for_the_user(error: Exception) -> str:
    return str(error).replace(str(STORAGE), os.environ["MAYFLY_LOCATION"])[:1000]


def _signal(name: str, content: str = "") -> None:
    (CONTROL / f"{name}.draft").write_text(content)
    (CONTROL / f"{name}.draft").replace(CONTROL / name)


if __name__ == "__main__":
    Sidecar().run()
