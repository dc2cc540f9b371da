"""A rank's sidecar: prepares the rank, starts its script together with the gang, and stores the results."""

import json
import os
import signal
import socket
import tarfile
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from mayfly.agent import disk, gpu_errors, signals
from mayfly.agent.checkpoint_service import CheckpointService
from mayfly.agent.inputs import INPUTS, fetch_inputs
from mayfly.agent.live_upload import LiveUpload
from mayfly.agent.output import Masker, Output, final_lines
from mayfly.agent.protocol import (
    CONTROL,
    GRACE_AFTER_A_FAILURE,
    LAST_STACKS,
    NODE_IPS,
    PIPES,
    PROBES,
    RCLONE,
    RELEASE,
    REMOTE,
    RESULTS,
    SAVE_AGAIN,
    SECRETS,
    STORAGE,
    RankHeartbeat,
    RankStatus,
    gpu_use_in,
    grace_if_stopping,
    heartbeats_in,
    statuses_in,
)
from mayfly.agent.sampler import Sampler
from mayfly.agent.stacks import StackService
from mayfly.agent.stall import Progress
from mayfly.agent.startup import STORAGE_RETRY_SECONDS, Startup
from mayfly.agent.status_store import ConfigMapStatusStore, HeartbeatThrottle, StatusStore
from mayfly.agent.upload import DIAGNOSTICS, KINDS, LOG, save_rank
from mayfly.checkpoints.detection.pins import DISK_WRITE_ERRNOS
from mayfly.checkpoints.restore import Restored
from mayfly.checkpoints.store import CheckpointStore
from mayfly.checkpoints.uploads import store_what_is_left
from mayfly.errors import MayflyError, Reason, StorageError, UnlistedCheckpointsError
from mayfly.transfer import uniform_access
from mayfly.transfer.layout import RunLayout
from mayfly.transfer.rclone import Rclone, Remote
from mayfly.transfer.retry import retry_storage

_SECONDS_FOR_A_NEW_IDENTITY = 60
_SECONDS_UNTIL_DISCONNECTED = 10
_EVENTS_KEPT = 12
_SECONDS_FOR_A_LAST_STOP = GRACE_AFTER_A_FAILURE + 10
_SECONDS_OF_A_CRASH_LOOP = 600


class Sidecar:
    """
    Runs one rank from start to finish, configured by environment variables.

    The kubelet restarts a sidecar that dies, so every step can be repeated: progress is kept in CONTROL.

    :param rank: The node's number in the gang, from 0.
    """

    # How long to retry through an outage. Short, since the nodes idle meanwhile and `collect` can fetch the files.
    seconds_for_the_last_upload = 120

    def __init__(self, rank: int) -> None:
        self.rank = rank
        self.size, self.attempt = int(os.environ["NNODES"]), int(os.environ["MAYFLY_ATTEMPT"])
        self.remote = Remote(**json.loads(REMOTE.read_bytes())) if REMOTE.exists() else None
        self.reaches_storage = bool(os.environ["MAYFLY_LOCATION"])
        self.layout = RunLayout(os.environ["MAYFLY_LOCATION"] if self.remote else str(STORAGE))
        self.rclone = Rclone(RCLONE, self.remote, probe=self.layout.probe)
        self.store = CheckpointStore(self.rclone, self.layout)
        self.stop_at, self.deadline = float(os.environ["MAYFLY_STOP_AT"]), float(os.environ["MAYFLY_DEADLINE"])
        self.destroy_at = float(os.environ["MAYFLY_DESTROY_AT"])
        self.keep_seconds = int(os.environ["MAYFLY_KEEP_SECONDS"])
        self.stall_seconds = float(os.environ["MAYFLY_STALL_SECONDS"])
        self.stop_grace = int(os.environ["MAYFLY_STOP_GRACE"])
        self.least_gpu_use = float(os.environ["MAYFLY_LEAST_GPU_USE"])
        self.report, self.idle = RankStatus(ip=os.environ["MAYFLY_NODE_IP"]), 0.0
        self._why_it_idles: Reason | None = None
        self.events: list[tuple[float, str, bool]] = []
        self.status_store, self.heartbeats = (
            self._open_the_status_store(),
            HeartbeatThrottle(float(os.environ["MAYFLY_QUIET_HEARTBEAT_SECONDS"])),
        )
        self.disk, self.is_in_a_crash_loop = disk.DiskWatch(self._emit_event), _count_recent_starts() > 2
        # Kubernetes sends this only once the main container has ended.
        self.terminated = False
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "terminated", True))
        os.umask(0)  # the script may run as any user
        for kind in (*KINDS, DIAGNOSTICS):
            with suppress(OSError):  # `_start` reports a failing disk
                (RESULTS / kind).mkdir(exist_ok=True)
        PIPES.mkdir(exist_ok=True)
        for pipe in ("output", "ask"):
            with suppress(FileExistsError):
                os.mkfifo(PIPES / pipe)
        PROBES.mkdir(exist_ok=True)
        (PROBES / "stacks").touch()  # to which the script's processes write theirs
        secrets = [path.read_bytes() for path in SECRETS.glob("[!.]*")]
        self._secrets = secrets
        self.output = Output(PIPES / "output", RESULTS / LOG, Masker(secrets))
        os.umask(0o022)
        gpus, window = int(os.environ["MAYFLY_GPUS"]), float(os.environ["MAYFLY_GPU_WINDOW"])
        self.sampler, self.has_gpus = Sampler(self.attempt, rank, gpus, window), bool(gpus)
        self.stacks = StackService(self.status_store, rank, self.size, self._mask)
        store = self.store if self.reaches_storage else None
        self.checkpoints = CheckpointService(
            store, self.status_store, self.rank, self.size, self.attempt, self.output.tracebacks, self._emit_event
        )

    def run(self) -> None:
        self.status_store.start(self._heartbeat)
        threading.Thread(target=self._enforce_deadline, daemon=True).start()
        if not (CONTROL / "release").exists():
            try:
                if (CONTROL / "go").exists() or self._start():
                    self._watch()
                else:
                    self._report_the_end()
            except Exception as error:  # a restart would only hit it again, and the results would not be stored
                self._give_up(error)
            self._save()
        self._stay_for_collect()
        signals.release()
        self._wait(lambda: self.terminated)

    def _stay_for_collect(self) -> None:
        """Waits until the pod may end, and repeats a failed last upload whenever Airflow asks."""
        request = self.status_store.entries.get(SAVE_AGAIN)
        while not (self._is_released() or self._may_go()):
            can_retry = self.report.save_error and not self.report.checkpoints_unlisted
            if can_retry and request != (request := self.status_store.entries.get(SAVE_AGAIN)):
                self._save_again()
            time.sleep(0.1)

    def _save_again(self) -> None:
        self.report.save_error = None
        self._post()
        try:
            self._upload(disk.results_to_store())
            self.report.saved = True
        except Exception as error:
            self.report.save_error = _for_the_user(error) or type(error).__name__
        self._post()
        self._await_the_proof()

    def _open_the_status_store(self) -> StatusStore:
        return ConfigMapStatusStore(os.environ["MAYFLY_BOARD"], self.size)

    def _heartbeat(self) -> dict[str, str]:
        heartbeat = self.checkpoints.heartbeat(time.time(), self.idle, self.events)
        heartbeat.gpu_use = self.sampler.recent_use
        return heartbeat.to_entries(self.rank, self.size) if self.heartbeats.lets_through(heartbeat) else {}

    def _emit_event(self, text: str, is_a_warning: bool = True) -> None:
        """Adds an event for the user to the heartbeat, with secrets masked. A repeated warning is dropped."""
        text = self._mask(_for_the_user(text)[:400])
        if not (is_a_warning and self.events and self.events[-1][1][:60] == text[:60]):
            self.events = [*self.events, (time.time(), text, is_a_warning)][-_EVENTS_KEPT:]

    def _mask(self, text: str) -> str:
        masker = Masker(self._secrets)
        return (masker.feed(text.encode(errors="replace")) + masker.flush()).decode(errors="replace")

    def _post(self) -> None:
        self.status_store.post(self.report.to_entries(self.rank, self.size))

    def _may_go(self) -> bool:
        """Returns whether the pod may end. Its files end with it, so with anything unsaved it stays for `collect`."""
        if not self.report.saved or time.time() > self.destroy_at:
            return self.report.saved
        statuses = statuses_in(self.status_store.entries).values()
        if any(report.script_failed for report in statuses):
            return time.time() > max(report.ended_at or 0 for report in statuses) + self.keep_seconds
        if self.keep_seconds:
            return all(report.saved for report in statuses)
        return self.rank > 0 or all(report.ended for report in statuses)  # rank 0 records the others' checkpoints

    def _enforce_deadline(self) -> None:
        """Ends the pod at the deadline or once a newer attempt replaces it, whatever else is stuck or dead."""
        while time.time() < self.deadline:
            time.sleep(1)
            if self.reaches_storage and time.monotonic() > self.status_store.answered_at + _SECONDS_UNTIL_DISCONNECTED:
                with suppress(StorageError, OSError):
                    self._end_if_superseded()
                time.sleep(4)
        signals.release()

    def _end_if_superseded(self) -> None:
        if self.store.is_superseded(self.attempt):
            signals.send("stop", "0")
            signals.release()
            os._exit(0)  # ends the container, and so any upload that could overwrite the newer attempt's files

    def _start(self) -> bool:
        """Fetches what the script needs and waits for the other ranks. Returns whether the script may start."""
        startup = Startup(self.store if self.reaches_storage else None, self._must_stop, self._emit_event)
        if fault := disk.fault():
            self.report.error = fault
            return False
        try:
            if self.reaches_storage:
                self._check_write_access()
            startup.fetch_workdir()
            fetch_inputs(self._must_stop)
            startup.fetch_checkpoint(self.rank)
        except (MayflyError, OSError, tarfile.TarError) as error:
            self.report.stopped = self._must_stop()
            self.report.error = None if self.report.stopped else _as_a_cause(error, "could not start")
            return False
        restored = Restored.read(RESULTS)
        self.report.restored = sorted(title[:200] for title in restored.titles[:20])
        self.report.restored_ids = restored.fingerprint
        self._post()
        if fault := self.sampler.check(self._must_stop):
            self.report.hardware_fault, self.report.error = fault, "did not start its script"
            return False
        self._wait(lambda: self._must_stop() or len(statuses_in(self.status_store.entries)) >= self.size)
        # From here on Airflow considers the gang started, so only this limit keeps its nodes from idling all night.
        deadline = time.monotonic() + int(os.environ["MAYFLY_START_SECONDS"]) / 2
        self._wait(lambda: self._must_stop() or _finds_rank_0() or time.monotonic() > deadline)
        if self._must_stop():
            self.report.stopped = True
        elif time.monotonic() > deadline and not _finds_rank_0():
            self.report.error = (
                f"could not start: the cluster's DNS does not know {os.environ['MASTER_ADDR']}, or cannot be reached. "
                "Check that no NetworkPolicy blocks the pods' access to it"
            )
        elif any(
            each.restored_ids != self.report.restored_ids for each in statuses_in(self.status_store.entries).values()
        ):
            self.report.error = "could not start: the ranks got different checkpoints, as one changed in storage"
            self.report.preempted = True  # not the script's fault, and the next attempt's ranks will agree
        return not self.report.stopped and not self.report.error

    def _check_write_access(self) -> None:
        """
        Checks that the storage accepts a write, before any training is at stake.

        The first requests of a new workload identity can be refused, so those are retried.
        """
        has_identity = self.remote and {"env_auth", "use_msi"} & self.remote.options.keys()
        # Once an attempt has got this far, a failure is more likely an outage than a mistake.
        seconds = STORAGE_RETRY_SECONDS if self.attempt > 1 else _SECONDS_FOR_A_NEW_IDENTITY if has_identity else 0
        try:
            retry_storage(lambda: self.rclone.write(self._log, b""), seconds, self._must_stop, tell=self._emit_event)
        except StorageError as error:
            self.reaches_storage = False  # trying again at the end would only keep the nodes waiting
            advice = "Grant the pods' identity access, or set" if has_identity else "Check"
            if uniform_access.is_lacking(error):
                raise StorageError(f"{error}\n{uniform_access.ADVICE}") from error
            raise StorageError(f"{error}\n{advice} `storage_conn_id`" if self.remote else error) from error

    @property
    def _log(self) -> str:
        return self.layout.log(self.attempt, self.rank)

    def _must_stop(self) -> bool:
        return self.terminated or (CONTROL / "exit").exists() or self._grace_if_stopping() is not None

    def _grace_if_stopping(self) -> int | None:
        # A rank whose clock is ahead reaches the limit first, and its end must not be mistaken for a failure.
        if first := next((each for each in statuses_in(self.status_store.entries).values() if each.limit), None):
            self.report.limit, self.report.limit_reason = first.limit, first.limit_reason
        elif time.time() < self.stop_at:
            return grace_if_stopping(self.status_store.entries)
        else:
            self.report.limit = os.environ["MAYFLY_LIMIT"]
        return self.stop_grace

    def _watch(self) -> None:
        """Starts the script, supervises it until it ends, and reports how it ended."""
        self.checkpoints.start()
        self.disk.start()
        self.sampler.start()
        self.stacks.start()
        live = LiveUpload(self.rclone if self.reaches_storage else None, RESULTS, self.layout, self.attempt, self.rank)
        if not (CONTROL / "go").exists():
            live.metrics.note_what_was_restored([INPUTS])
            NODE_IPS.write_text(
                "".join(f"{each.ip}\n" for _, each in sorted(statuses_in(self.status_store.entries).items()))
            )
            signals.send("go")
        self.report.started_at = (CONTROL / "go").stat().st_mtime
        if not (CONTROL / "exit").exists():
            self._post()
        progress = Progress([RESULTS / kind for kind in KINDS], lambda: self.output.last_at, self.stall_seconds)
        ended = threading.Event()
        uploader = threading.Thread(target=live.run_until, args=(ended,))
        uploader.start()
        try:
            while not (CONTROL / "exit").exists() and not self.terminated:
                if not (CONTROL / "stop").exists() and (grace := self._grace_now(progress)) is not None:
                    self.report.last_lines = final_lines(list(self.output.recent_lines))  # before SIGTERM's noise
                    signals.send("stop", str(grace))
                time.sleep(0.1)
        finally:
            ended.set()
        # Checked even if the script succeeded: it may not have noticed that a file was truncated.
        self.report.error = self.report.error or disk.fault(disk.LAST_PROBE)
        if not self._read_the_exit():
            self.report.error = self.report.error or "was killed with its container, most often for lack of memory"
        self._report_the_end()  # at once, so that the gang stops while this rank still uploads
        uploader.join()

    def _read_the_exit(self) -> bool:
        if not (CONTROL / "exit").exists():
            return False
        code, self.report.step, stopped = (CONTROL / "exit").read_text().split()
        self.report.exit_code, self.report.stopped = int(code), stopped == "yes"
        self.report.ended_at = (CONTROL / "exit").stat().st_mtime
        return True

    def _give_up(self, error: Exception) -> None:
        traceback.print_exception(error)
        self.report.error = self.report.error or _as_a_cause(
            error, f"had its sidecar crash with {type(error).__name__}"
        )
        if (CONTROL / "go").exists():
            self.report.started_at = (CONTROL / "go").stat().st_mtime
            deadline = time.monotonic() + _SECONDS_FOR_A_LAST_STOP
            with suppress(OSError, ValueError):
                signals.send("stop", str(GRACE_AFTER_A_FAILURE))
                self._wait(lambda: self._read_the_exit() or self.terminated or time.monotonic() > deadline)
        self._report_the_end()

    def _grace_now(self, progress: Progress) -> int | None:
        """Returns the grace period in seconds if the script must be stopped now, otherwise None."""
        if (grace := self._grace_if_stopping()) is not None:
            return grace
        if fault := self.disk.lasting_fault:
            self.report.error = fault
            return GRACE_AFTER_A_FAILURE
        if self.is_in_a_crash_loop:
            self.report.error = (
                "had its sidecar killed again and again, most often for lack of memory. "
                "In a pod, it is the init container `mayfly`, whose limit `pod_config` can raise"
            )
            return GRACE_AFTER_A_FAILURE
        if self.checkpoints.conflict:
            self.report.error = f"cannot store checkpoints. {self.checkpoints.conflict}".removesuffix(".")
            return GRACE_AFTER_A_FAILURE
        self.idle = progress.seconds_idle() if self.stall_seconds else 0
        self._why_it_idles = self._why_it_idles or self._idleness()
        if not self._why_it_idles or not self.stacks.have_the_last():
            return None
        if self._why_it_idles == Reason.STALLED:
            self.report.stalled_for = self.stall_seconds
            return GRACE_AFTER_A_FAILURE
        self.report.limit, self.report.limit_reason = os.environ["MAYFLY_GPU_LIMIT"], Reason.IDLE_GPUS
        self._post()  # so that the other ranks stop now, with the same time to save
        return self.stop_grace

    def _idleness(self) -> Reason | None:
        """Returns why the gang must be stopped for doing too little, if all ranks that still run show it."""
        own = RankHeartbeat(idle=self.idle, gpu_use=self.sampler.recent_use)
        is_stalled = self.idle > self.stall_seconds
        if not is_stalled and (own.gpu_use is None or own.gpu_use >= self.least_gpu_use):
            return None
        statuses, heartbeats = statuses_in(self.status_store.entries), heartbeats_in(self.status_store.entries)
        others = [heartbeats.get(rank) for rank, report in statuses.items() if rank != self.rank and not report.ended]
        if is_stalled and all(each and each.idle > self.stall_seconds for each in others):
            return Reason.STALLED
        use = gpu_use_in([own, *others])
        return Reason.IDLE_GPUS if use is not None and use < self.least_gpu_use else None

    def _report_the_end(self) -> None:
        """Posts how the script ended, all at once: Airflow takes the cause from the first status that says `ended`."""
        self.output.finish()
        self.report.ended_at = self.report.ended_at or time.time()
        self.report.preempted |= (CONTROL / "terminated").exists()
        if not (self.report.stopped and self.report.last_lines):
            self.report.last_lines = final_lines(list(self.output.recent_lines))
        self.sampler.finish(self.report.ended_at)
        if self.report.script_failed and self.report.started_at and not self.report.preempted:
            self._look_for_a_gpus_part()
        self._post()

    def _look_for_a_gpus_part(self) -> None:
        """Adds to the report of a script that failed or hung whether the hardware is at fault, or else any advice."""
        log = gpu_errors.end_of(RESULTS / LOG)
        has_hung = LAST_STACKS in self.status_store.view
        if self.has_gpus and (has_hung or not self.report.stopped or not self._was_asked_to_stop()):
            self.report.hardware_fault = gpu_errors.hardware_fault_in(log) or self.sampler.check(
                lambda: self.terminated
            )
        if not self.report.stopped:
            self.report.advice = gpu_errors.advice_on(log)

    def _was_asked_to_stop(self) -> bool:
        """Returns whether a person or a cap has stopped the gang, and not the failure of one of its ranks."""
        has_failed = any(x.script_failed and not x.stopped for x in statuses_in(self.status_store.entries).values())
        return bool(self.report.limit) or not has_failed

    def _save(self) -> None:
        """Does the last upload, and posts its outcome."""
        link_errors = self._await_linked_files()
        try:
            with self.checkpoints.finishing(self.report, bytes(self.output.unwritten)) as results:
                if self.reaches_storage:
                    seconds = min(self.seconds_for_the_last_upload, (self.destroy_at - time.time()) / 3)
                    retry_storage(partial(self._upload, results), seconds, self._is_released, self._store_is_up)
            self.report.saved, self.report.held = self.reaches_storage, not self.reaches_storage
        except Exception as error:  # whatever it is, `collect` can still fetch the files
            self.report.checkpoints_unlisted = isinstance(error, UnlistedCheckpointsError)
            self.report.save_error = _for_the_user(error) or type(error).__name__
        if link_errors:
            self.report.error = self.report.error or f"could not store its linked files: {link_errors[:1000]}"
        self._post()
        self._await_the_proof()

    def _await_the_proof(self) -> None:
        """Waits until the status store has this rank's latest status, which must outlive the pod."""
        while not self.status_store.is_current and not self._is_deleted_before_contact():
            time.sleep(0.05)

    def _is_deleted_before_contact(self) -> bool:
        """Returns whether the pod is being deleted before it ever reached the API, and so has nothing to report."""
        return (
            not self.status_store.has_answered and (CONTROL / "terminated").exists() and not (CONTROL / "go").exists()
        )

    def _upload(self, results: Path) -> None:
        try:
            self._end_if_superseded()
            checkpoints = partial(store_what_is_left, self.store, results, self.attempt, self.rank)
            save_rank(self.rclone, results, self.layout, self.attempt, self.rank, checkpoints)
        except StorageError as error:
            self._emit_event(f"The last upload failed: {error}")
            raise

    def _is_released(self) -> bool:
        return self.terminated or RELEASE in self.status_store.entries or self._is_deleted_before_contact()

    def _store_is_up(self) -> bool:
        with suppress(StorageError):
            self.rclone.write(self.layout.probe, b"probe")
            return True
        return False

    def _await_linked_files(self) -> str:
        """Waits for entrypoint.sh to replace links with copies after the script's end. Returns its error output."""
        linked = CONTROL / "linked"
        if (CONTROL / "exit").exists():
            self._wait(lambda: linked.exists() or self.terminated)
            return linked.read_text(errors="replace").strip() if linked.exists() else "the pod ended during the copy"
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


def _for_the_user(error: object) -> str:
    return str(error).replace(str(STORAGE), os.environ["MAYFLY_LOCATION"])[:1000]


def _as_a_cause(error: Exception, headline: str) -> str:
    if isinstance(error, OSError) and error.errno in DISK_WRITE_ERRNOS:
        return disk.fault_of(error)
    return f"{headline}: {_for_the_user(error)}"


def _count_recent_starts() -> int:
    """Records this start of the sidecar, and returns how often it has started recently, this time included."""
    with suppress(OSError):
        (CONTROL / f"started-{time.time_ns()}").touch()
    return sum(each.stat().st_mtime > time.time() - _SECONDS_OF_A_CRASH_LOOP for each in CONTROL.glob("started-*"))


if __name__ == "__main__":
    Sidecar(int(os.environ.get("JOB_COMPLETION_INDEX", "-1")) + 1).run()
