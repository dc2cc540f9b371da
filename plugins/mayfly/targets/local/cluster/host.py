"""Starts and removes a cluster, and kills its nodes, from outside its namespaces."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from mayfly.errors import LeakError, MachineError, ProvisionError
from mayfly.targets.local.cluster import spec as net
from mayfly.targets.local.cluster.api import AdminApi
from mayfly.targets.local.cluster.init import give_the_go_ahead, has_entered_its_namespaces
from mayfly.targets.local.cluster.spec import START_TIMEOUT_SECONDS, LocalCluster
from mayfly.util import files, processes

_STOP_TIMEOUT_SECONDS = 60


def start(spec: LocalCluster, claims: Sequence[int] = ()) -> Path:
    """
    Starts a cluster, and returns its kubeconfig's path once pods can be scheduled. A failure leaves nothing.

    :param claims: Descriptors that the cluster keeps open for as long as it runs.
    """
    folder = spec.path()
    try:
        folder.mkdir(mode=0o700, parents=True)
    except FileExistsError as error:
        raise ProvisionError(f"{folder} exists already. Destroy that cluster first, or name another folder.") from error
    try:
        _Start(spec, claims).run()
    except BaseException:
        remove(folder)
        raise
    return folder / "kubeconfig"


def is_running(folder: Path) -> bool:
    return processes.recorded(folder / "cluster.pid") is not None


def remove(folder: Path) -> None:
    """Kills a cluster, and returns when all its processes have ended and its folder is gone."""
    leaders = [process for name in ("cluster.pid", "uplink.pid") if (process := processes.recorded(folder / name))]
    members = list(leaders)
    for leader in leaders:
        with suppress(psutil.NoSuchProcess):
            members += leader.children(recursive=True)
            leader.kill()  # the kernel then kills all that is in the cluster's PID namespace
    _wait_until_dead(members, folder)
    try:
        files.remove_tree(folder)
    except OSError as error:
        raise LeakError(
            f"Every process of the local cluster has ended, but {folder} cannot be deleted: {error.strerror}."
        ) from error


def has_lost_node(folder: Path, name: str) -> bool:
    """Returns whether a node of a running cluster has died. It is False if the cluster's processes are not visible."""
    return not _first_process_of(folder, name) and is_running(folder)


def kill_node(folder: Path, name: str) -> None:
    """Kills a node without notice, as a cloud can, and returns when it is dead. The cluster then replaces it."""
    missing = ProvisionError(f"The local cluster {folder.name} has no running node {name}.")
    try:
        if not (first := _first_process_of(folder, name)):
            raise missing
        members = [first, *first.children(recursive=True)]
        _unplug(first, LocalCluster.load(str(folder)))
        first.kill()  # the kernel then kills all that is in the node's PID namespace
    except (psutil.NoSuchProcess, FileNotFoundError):
        raise missing from None
    _wait_until_dead(members, folder)


def _first_process_of(folder: Path, name: str) -> psutil.Process | None:
    """
    Returns a node's first process, or None.

    The search descends from the cluster's recorded process, so it never finds another cluster's process or a pod's.
    """
    cluster = processes.recorded(folder / "cluster.pid")
    for control_plane in cluster.children() if cluster else []:
        for unshare in control_plane.children():
            with suppress(psutil.NoSuchProcess, ValueError):
                program, *_, module, _, index = unshare.cmdline()
                if (program, module) == ("unshare", net.NODE_MODULE) and net.node_name(int(index)) == name:
                    [first] = unshare.children()
                    return first
    return None


def _unplug(node: psutil.Process, spec: LocalCluster) -> None:
    """Cuts a node's network. Otherwise the kernel would close its connections, which would tell the peers at once."""
    inside = ["nsenter", f"--target={node.pid}", "--user", "--net", "--preserve-credentials"]
    command = [*inside, spec.programs["busybox"], "ip", "link", "set", "eth0", "down"]
    if not shutil.which("nsenter"):
        raise MachineError("The `nsenter` program is missing. Install util-linux.")
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if done.returncode and processes.is_alive(node):
        raise MachineError(f"The node's network could not be cut: {done.stderr.strip()}")


def _wait_until_dead(members: list[psutil.Process], folder: Path) -> None:
    deadline = time.monotonic() + _STOP_TIMEOUT_SECONDS
    while alive := [process.pid for process in members if processes.is_alive(process)]:
        if time.monotonic() > deadline:
            raise LeakError(f"The processes {alive} of {folder.name} outlived SIGKILL. Look for a hung disk.")
        time.sleep(0.02)


class _Start:
    """The steps of starting one cluster, which share one deadline."""

    def __init__(self, spec: LocalCluster, claims: Sequence[int]) -> None:
        self._spec, self._claims = spec, claims
        self._deadline = time.monotonic() + START_TIMEOUT_SECONDS
        self._children: dict[str, subprocess.Popen[bytes]] = {}

    def run(self) -> None:
        # Imported here because `mayfly ls` and DAG parsing need this module, but never these.
        from mayfly.targets.local.cluster.credentials import write_credentials, write_kubeconfig
        from mayfly.targets.local.cluster.image import write_image

        spec = self._spec
        spec.save()
        spec.path("logs").mkdir()
        write_credentials(spec)
        write_image(Path(spec.programs["busybox"]), spec.path("image.tar"))
        cluster = self._launch()
        port = self._forward_the_api()
        give_the_go_ahead(cluster)
        write_kubeconfig(spec, spec.path("kubeconfig"), f"https://127.0.0.1:{port}")
        api = AdminApi(spec, port)
        self._wait_for("its nodes", lambda: len(api.ready_nodes()) == spec.nodes)
        self._wait_for(
            "its controllers", lambda: bool(api.call("/api/v1/namespaces/default/configmaps/kube-root-ca.crt"))
        )
        names = [net.node_name(index) for index in range(spec.nodes)]
        self._wait_for("its accelerators", lambda: all(map(api.advertise_gpus, names)))
        spec.path(net.STARTED).touch()

    def _launch(self) -> subprocess.Popen[bytes]:
        spec = self._spec
        # The cluster holds the writing end, so its uplink ends with it, however it dies.
        watched, held = os.pipe()
        try:
            module = "mayfly.targets.local.cluster.control_plane"
            cluster = self._detach(
                "cluster", [*net.UNSHARE, sys.executable, "-P", "-m", module, spec.folder], held, *self._claims
            )
            self._wait_for("its namespaces", lambda: has_entered_its_namespaces(cluster))
            options = ["--mtu=65520", f"--cidr={net.NETWORK}", "--api-socket=uplink.sock", f"--exit-fd={watched}"]
            self._detach("uplink", [spec.programs["slirp4netns"], *options, str(cluster.pid), "tap0"], watched)
        finally:
            os.close(watched)
            os.close(held)
        return cluster

    def _detach(self, name: str, command: list[str], *descriptors: int) -> subprocess.Popen[bytes]:
        # A clean environment: ours holds Pulumi's passphrase, and perhaps proxies and the user's secrets.
        env = {"PATH": f"{os.environ.get('PATH', os.defpath)}:/usr/sbin:/sbin", "LANG": "C.UTF-8"}
        env |= {name: os.environ[name] for name in ("HOME", "PYTHONPATH") if name in os.environ}
        with self._spec.path("logs", f"{name}.log").open("wb") as log:
            child = self._children[name] = subprocess.Popen(
                command,
                cwd=self._spec.folder,
                env=env,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,
                pass_fds=descriptors,
            )
        processes.record(self._spec.path(f"{name}.pid"), child.pid)
        return child

    def _forward_the_api(self) -> int:
        port = 0

        def try_a_free_port() -> bool:
            nonlocal port
            port = processes.free_port()
            rule = {
                "proto": "tcp",
                "host_addr": "127.0.0.1",
                "host_port": port,
                "guest_addr": net.UPLINK,
                "guest_port": 443,
            }
            return b"return" in self._tell_the_uplink({"execute": "add_hostfwd", "arguments": rule})

        self._wait_for("its network", try_a_free_port)
        return port

    def _tell_the_uplink(self, request: dict[str, object]) -> bytes:
        folder = os.open(self._spec.folder, os.O_PATH)  # a socket's path may have only 108 bytes
        try:
            with socket.socket(socket.AF_UNIX) as uplink:
                uplink.connect(f"/proc/self/fd/{folder}/uplink.sock")
                uplink.sendall(json.dumps(request).encode())
                uplink.shutdown(socket.SHUT_WR)
                return uplink.recv(4096)
        except OSError:
            return b""
        finally:
            os.close(folder)

    def _wait_for(self, what: str, condition: Callable[[], bool]) -> None:
        while not condition():
            for name, child in self._children.items():
                if child.poll() is not None:
                    said = files.last_lines(self._spec.path("logs", f"{name}.log"))
                    raise ProvisionError(f"The local cluster failed while waiting for {what}: {said}")
            if time.monotonic() > self._deadline:
                said = files.last_lines(self._spec.path("node0", "kubelet.log"), 5)
                raise ProvisionError(
                    f"The local cluster waited {START_TIMEOUT_SECONDS} s for {what}. Is the machine overloaded?\n{said}"
                )
            time.sleep(0.1)
