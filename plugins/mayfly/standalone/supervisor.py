"""
The process that runs the standalone Airflow's four services, detached from the terminal.

It stops them once no command needs them and no run is live. So a closed terminal leaves neither a cluster nor an
Airflow behind.
"""

import ctypes
import fcntl
import logging
import os
import signal
import sqlite3
import sys
import time
import traceback
from contextlib import closing, suppress
from importlib import import_module, metadata
from typing import NoReturn, TextIO

import psutil

from mayfly.standalone import audit_log, instance, pauses, preload
from mayfly.util import files, processes

SERVICES = {
    "api-server": ["api-server"],
    "scheduler": ["scheduler", "--skip-serve-logs"],  # the log servers would listen on every interface
    "dag-processor": ["dag-processor"],
    "triggerer": ["triggerer", "--skip-serve-logs"],
}
_RESTARTS = 5
_SECONDS_FOR_THE_DISK = 600
_PR_SET_PDEATHSIG = 1


def main() -> None:
    preload.collect_garbage_less_often()
    preload.load("airflow.__main__")
    _migrate()
    _fail_stale_jobs()
    preload.load(*preload.FOR_ALL)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Told to stop."))
    running = {_fork("api-server", SERVICES["api-server"]): "api-server"}  # first, since it starts slowest
    preload.load(*preload.FOR_TASKS)
    running |= {_fork(name, arguments): name for name, arguments in SERVICES.items() if name not in running.values()}
    with instance.clients_lock().open("a") as clients:
        try:
            _supervise(running, clients)
        finally:
            _stop_services()
            pauses.restore()
            instance.pid_file().unlink(missing_ok=True)


def _migrate() -> None:
    version = metadata.version("apache-airflow")
    stamp = instance.folder() / instance.MIGRATION_STAMP
    if instance.database().exists() and stamp.exists() and stamp.read_text() == version:
        return
    migration = _fork("migration", ["db", "migrate"])
    preload.load(*preload.FOR_ALL)
    audit_log.move_off_the_event_loop()
    preload.load(*preload.FOR_THE_API)
    if os.waitpid(migration, 0)[1] != 0:
        sys.exit(f"Its database could not be set up:\n{files.last_lines(instance.service_log('migration'))}")
    with closing(sqlite3.connect(instance.database())) as database:
        database.execute("PRAGMA journal_mode=WAL")  # readers then never wait for the writer
    stamp.write_text(version)


def _fail_stale_jobs() -> None:
    """
    Marks the previous services as failed in Airflow's database.

    If they were killed, the new scheduler would otherwise wait five minutes before it adopted their tasks.
    """
    with closing(sqlite3.connect(instance.database(), isolation_level=None, timeout=30)) as database:
        database.execute("UPDATE job SET state = 'failed' WHERE state = 'running'")


def _supervise(running: dict[int, str], clients: TextIO) -> None:
    """Restarts the services that exit, until Airflow is idle."""
    restarts, had_room_at = 0, time.monotonic()
    while not _is_idle(clients):
        time.sleep(0.2)
        pauses.restore()
        if files.has_room(instance.folder()):
            had_room_at = time.monotonic()
        elif time.monotonic() < had_room_at + _SECONDS_FOR_THE_DISK:
            continue  # no service can start on a full or read-only disk, and trying would use up the restarts
        pid, _ = os.waitpid(-1, os.WNOHANG)
        if name := running.pop(pid, None):
            log_tail = files.last_lines(instance.service_log(name))
            if (restarts := restarts + 1) > _RESTARTS:
                sys.exit(f"Its {name} keeps ending:\n{log_tail}")
            with suppress(OSError):
                print(f"The {name} ended, and is restarted. It said:\n{log_tail}", flush=True)
            running[_fork(name, SERVICES[name])] = name


def _is_idle(clients: TextIO) -> bool:
    """
    Returns whether no command needs Airflow and no run is live.

    If so, it keeps the clients' lock, so that a new command waits until this Airflow has gone and starts another.
    """
    try:
        fcntl.flock(clients, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    with suppress(sqlite3.OperationalError):
        if not instance.live_runs():
            return True
    fcntl.flock(clients, fcntl.LOCK_UN)
    return False


def _fork(name: str, arguments: list[str]) -> int:
    return os.fork() or _run_service(name, arguments)


def _run_service(name: str, arguments: list[str]) -> NoReturn:
    """Runs an `airflow` command in this forked process, and exits."""
    code = 1
    try:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if psutil.LINUX:
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)
        with instance.service_log(name).open("wb") as log:
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
        if name == "api-server":
            audit_log.move_off_the_event_loop()
        sys.argv = ["airflow", *arguments]
        import_module("airflow.__main__").main()
        code = 0
    except BaseException:
        traceback.print_exc()
    finally:
        logging.shutdown()
        os._exit(code)


def _stop_services() -> None:
    us = psutil.Process()
    descendants = us.children(recursive=True)
    for service in us.children():
        with suppress(psutil.NoSuchProcess):
            service.terminate()
    deadline = time.monotonic() + 10
    while any(map(processes.is_alive, descendants)) and time.monotonic() < deadline:
        time.sleep(0.05)
    for process in {*descendants, *filter(_is_in_our_session, psutil.process_iter())} - {us}:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def _is_in_our_session(process: psutil.Process) -> bool:
    """
    Returns whether a process is in the supervisor's session.

    That finds the workers of a crashed scheduler, which are no longer the supervisor's descendants.
    """
    with suppress(OSError):
        return os.getsid(process.pid) == os.getpid()
    return False


if __name__ == "__main__":
    main()
