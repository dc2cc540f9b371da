"""The first process on an Azure ML node. It runs the entrypoint and the sidecar, as the kubelet does in a pod."""

import ctypes
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from mayfly.agent import disk, inputs, protocol, signals
from mayfly.agent.default_signals import restore_default_signals
from mayfly.agent.protocol import CONTROL, RESULTS, ROOT, SCRATCH, STOP, RankStatus
from mayfly.agent.status_store import StatusFolder
from mayfly.errors import MayflyError, StorageError
from mayfly.targets.azureml.node.config import CODE, CONFIG, KEPT_FILES, REQUEUED, Access, NodeConfig
from mayfly.targets.azureml.node.sidecar import NodeSidecar
from mayfly.targets.azureml.node.spare_copy import SAVED, SpareCopy
from mayfly.transfer.rclone import Rclone, Remote
from mayfly.transfer.retry import retry_storage

_AZURE_ML_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE")  # Azure ML's values would mislead a launcher
_PR_SET_CHILD_SUBREAPER = 36
_SECONDS_FOR_THE_STATUS_STORE = 120
_SIDECAR_STARTS = 5


class Node:
    """
    Prepares one node's folders, and supervises its entrypoint and its sidecar.

    :param folder: The downloaded folder with the config and the code.
    :param mounts: Where Azure ML has mounted the `file_mounts`, in the order of `NodeConfig.mounted`.
    :param memory: An empty folder in shared memory, for the control files and scratch space.
    """

    def __init__(self, folder: Path, mounts: list[str], memory: Path) -> None:
        self.folder, self.mounts = folder, mounts
        self.image_env = {name: value for name, value in os.environ.items() if name not in _AZURE_ML_RANK_VARIABLES}
        if not os.environ.get("SSL_CERT_FILE"):  # a slim image may have no CA certificates
            os.environ["SSL_CERT_FILE"] = str(ROOT / "runtime/ssl/cacert.pem")
        self._memory = memory
        for each in (CONTROL, SCRATCH):
            (memory / each.name).mkdir()
        os.environ["TMPDIR"] = tempfile.tempdir = str(memory / SCRATCH.name)
        self.config = NodeConfig(**json.loads((folder / CONFIG).read_bytes()))
        # A job of one node may get none of these.
        self.rank = int(os.environ.get("NODE_RANK", "0"))
        self.master = os.environ.get("MASTER_ADDR", "127.0.0.1")
        self.ip = _own_ip(self.master)
        self._spare = SpareCopy(RESULTS, CONTROL, Path(KEPT_FILES, f"rank-{self.rank}"))

    def run(self) -> int:
        access = self.config.fetch_access()
        self._status_store = StatusFolder(Rclone(protocol.RCLONE, Remote(**access.remote)), self.config.status_store)
        self._check_first_start(self._status_store)
        try:
            self._lay_out(access)
        except OSError as error:
            self._fail(disk.fault_of(error))
        code = self._supervise(self._start_the_entrypoint(access))
        self._spare.keep_up(is_ending=True)
        if self._spare.is_laid:
            raise MayflyError(f"could not store its files. They are among the job's outputs, in {self._spare.folder}.")
        return code

    def _check_first_start(self, status_store: StatusFolder) -> None:
        """
        Raises MayflyError if this rank has run in this job before, or if its gang has been stopped.

        After a preemption Azure ML may run the command again, which would resume from an old checkpoint.
        """
        entries = retry_storage(status_store.read, _SECONDS_FOR_THE_STATUS_STORE)
        if f"pulse-{self.rank}" in entries:
            status_store.write(REQUEUED, {REQUEUED: "", STOP: str(protocol.GRACE_AFTER_A_FAILURE)})
            raise MayflyError("has run in this job before. Mayfly goes on from its checkpoint in a new job.")
        if STOP in entries:
            raise MayflyError("came after its gang had been stopped.")

    def _fail(self, cause: str) -> NoReturn:
        """Reports a failure in place of the sidecar, and raises. A node that ends without a status looks preempted."""
        has_run = (CONTROL / "go").exists()
        report = RankStatus(time.time(), error=cause, started_at=(CONTROL / "go").stat().st_mtime if has_run else None)
        report.saved, report.save_error = not has_run, "it has no sidecar" if has_run else None
        with suppress(StorageError, OSError):
            author = f"rank-{self.rank}"
            self._status_store.write(author, self._status_store.written_by(author) | report.to_entries(self.rank))
        raise MayflyError(f"{cause}.")

    def _lay_out(self, access: Access) -> None:
        """Creates the folders, scripts, secrets and links that a pod would get from its volumes."""
        for folder in (CONTROL, SCRATCH):
            folder.symlink_to(self._memory / folder.name)
        for folder in (protocol.INBOX, RESULTS, protocol.WORKDIR, protocol.SCRIPTS, inputs.INPUTS):
            folder.mkdir()
        for folder in (protocol.SECRETS, protocol.REMOTE.parent, inputs.COPY_SPECS.parent):
            folder.mkdir(mode=0o700)
        with zipfile.ZipFile(self.folder / CODE) as code:
            for_the_script = [name for name in code.namelist() if name.endswith(".sh") or "/agent/site/" in name]
            code.extractall(protocol.CODE, for_the_script)
        texts = {protocol.SCRIPTS / step: text for step, text in self.config.scripts.items()}
        texts |= {protocol.SECRETS / name: value for name, value in access.secrets.items()}
        texts |= {protocol.REMOTE: json.dumps(access.remote), inputs.COPY_SPECS: json.dumps(access.copies)}
        for file, text in texts.items():
            file.write_bytes(text.encode(errors="surrogateescape"))
        places = dict(zip(self.config.mounted, map(Path, self.mounts), strict=True))
        for copy in access.copies:
            inputs.create_mount_point(inputs.INPUTS / copy["name"], is_file=copy["is_file"])
            places[copy["path"]] = inputs.INPUTS / copy["name"] / inputs.DATA
        for number, path in enumerate(self.config.empty):
            places[path] = inputs.INPUTS / f"empty-{number}"
            places[path].mkdir()
        for path, data in places.items():
            _link(Path(path), data)

    def _start_the_entrypoint(self, access: Access) -> subprocess.Popen[bytes]:
        port = self.config.variables.get("MASTER_PORT") or os.environ.get("MASTER_PORT", "29500")
        env = self.image_env | protocol.location_variables(RESULTS, self.master, port) | {"MAYFLY_RANK": str(self.rank)}
        env["MAYFLY_IN_A_CONTAINER"] = "1"
        prctl = ctypes.CDLL(None).prctl

        def as_in_a_new_container() -> None:
            prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # so that it finds all that a script starts
            restore_default_signals()

        return subprocess.Popen(
            [protocol.SHELL, "sh", protocol.CODE / "mayfly/agent/entrypoint.sh"],
            env=env | self.config.variables | access.secrets,
            cwd=protocol.WORKDIR,
            stdin=subprocess.DEVNULL,
            start_new_session=True,
            preexec_fn=as_in_a_new_container,
        )

    def _supervise(self, entrypoint: subprocess.Popen[bytes]) -> int:
        signal.signal(signal.SIGTERM, lambda *_: entrypoint.terminate())
        own = {"MAYFLY_BOARD": self.config.status_store, "MASTER_ADDR": self.master, "MAYFLY_NODE_IP": self.ip}
        command = [sys.executable, "-I", "-S", "-B", "-X", "utf8", str(self.folder / CODE), "sidecar", str(self.rank)]
        for _ in range(_SIDECAR_STARTS):
            sidecar = subprocess.Popen(
                command,
                env=os.environ | self.config.sidecar_variables | own,
                stdout=subprocess.PIPE,
                start_new_session=True,
            )
            echo = threading.Thread(target=_echo, args=(sidecar,), daemon=True)
            echo.start()
            while entrypoint.poll() is None and sidecar.poll() is None:
                self._spare.keep_up(is_ending=(CONTROL / "terminated").exists())
                time.sleep(0.1)
            sidecar.terminate()
            sidecar.wait()
            with suppress(ProcessLookupError):
                os.killpg(sidecar.pid, signal.SIGKILL)  # an upload that it left
            echo.join(5)
            if entrypoint.poll() is not None:
                break
        else:
            signals.release()
            entrypoint.terminate()
            entrypoint.wait()
            self._spare.keep_up(is_ending=True)
            if not (CONTROL / SAVED).exists():
                self._fail(
                    f"had its sidecar crash {_SIDECAR_STARTS} times (code {sidecar.returncode}). See the job's log"
                )
        return entrypoint.wait() and 1


def _own_ip(master: str) -> str:
    """
    Returns this node's address on the route to rank 0, or else its host name.

    Connecting a datagram socket sends nothing.
    """
    with suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((master, 1))
        return str(probe.getsockname()[0])
    return socket.gethostname()


def _link(path: Path, data: Path) -> None:
    """Links `path` to the data. Like a mount, this hides whatever the image has at that path."""
    try:
        if os.path.lexists(path):
            shutil.move(path, path.with_name(f".{path.name}.of-the-image-{time.time_ns()}"))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.symlink_to(data.absolute())
    except OSError as error:
        raise MayflyError(f"could not put the data at {path} ({error.strerror}). Choose another path.") from None


def _echo(sidecar: subprocess.Popen[bytes]) -> None:
    """
    Copies the script's masked output to the job's log in Azure ML studio, without the numbers that the sidecar adds.
    """
    for line in sidecar.stdout or ():
        with suppress(OSError):  # that log may lie on the full disk, and the script must not hang for it
            os.write(1, line.partition(b" ")[2])


def main() -> None:
    if sys.argv[1] == "sidecar":
        NodeSidecar(int(sys.argv[2])).run()
        return
    # Hidden, so that a script's `rm /dev/shm/*` spares it.
    with tempfile.TemporaryDirectory(prefix=".mayfly-", dir="/dev/shm") as memory:
        node = Node(Path(sys.argv[1]), sys.argv[2:], Path(memory))
        try:
            sys.exit(node.run())
        except MayflyError as error:
            sys.exit(f"Mayfly: rank {node.rank}: {error}")
