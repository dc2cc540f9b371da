"""The API calls for one gang: reading its status, stopping and removing it, and moving files to and from its pods."""

import hashlib
import io
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO, Any

from websocket import WebSocketException

from mayfly import watchdog
from mayfly.agent.protocol import NO_API, RELEASE, RESULTS, SAVE_AGAIN, STACKS, STOP
from mayfly.agent.upload import DIAGNOSTICS, DIGEST
from mayfly.errors import StorageError, UnreachableError
from mayfly.gang.kubernetes import node_health
from mayfly.gang.kubernetes.api import ClusterApiError, KubernetesApi, retry_api, translated_errors
from mayfly.gang.kubernetes.options import STEP_LABEL, PodOptions
from mayfly.gang.kubernetes.pods import GANG_LABEL, SIDECAR_CONTAINER, gang_name
from mayfly.gang.kubernetes.status import Pod, PodRank, status_of
from mayfly.gang.spec import GangSpec
from mayfly.gang.status import GangStatus
from mayfly.job.pod_config import TRAIN_CONTAINER

_STDIN, _STDOUT, _STDERR, _RESULT = range(4)  # the first byte of an exec's frame
# Sent as source, since the pods of an earlier release lack such a module. Like `pack`, it counts a linked file once.
_MEASURE = """
try:
    from mayfly.agent.protocol import RESULTS
    from mayfly.transfer.trees import files_in
except ImportError:
    from mayfly.gang.pod.protocol import RESULTS
    from mayfly.storage.trees import files_in
found = ((RESULTS / path).stat() for path in files_in(RESULTS)[0])
print(sum({(each.st_dev, each.st_ino): each.st_size + 2048 for each in found}.values()))
"""


class GangClient:
    """A client for the pods and the status store of one gang."""

    def __init__(self, api: KubernetesApi, spec: GangSpec, pod_options: PodOptions) -> None:
        self._api = api
        self._name = gang_name(spec, pod_options)
        self._size = spec.job.num_nodes
        self._pod_options = pod_options
        self._here = f"/api/v1/namespaces/{pod_options.namespace}"

    def status(self) -> GangStatus[PodRank]:
        # Pods first: a rank reports before it ends, so an ended pod is never paired with an older report.
        pods = self._api.items(f"{self._here}/pods", labelSelector=f"{GANG_LABEL}={self._name}")
        status_store = self._api.unless_missing("GET", f"{self._here}/configmaps/{self._name}")
        return status_of(
            self._size, status_store and status_store.get("data", {}), pods, shares_nodes=self._pod_options.shares_nodes
        )

    def mount_failure(self, pod: str) -> str | None:
        """Returns the message of the pod's last FailedMount event. The pod's status does not show it."""
        return self._last_event(pod, "FailedMount")

    def why_no_workers(self) -> str | None:
        """Returns the cluster's last error when the workers' Job tried to create their pods."""
        return self._last_event(f"{self._name}-workers", "FailedCreate")

    def sidecars_complaint(self, pod: str) -> str | None:
        """Returns the last error that the pod's sidecar has logged about reaching the cluster's API."""
        log = self._api.request("GET", f"{self._here}/pods/{pod}/log", None, container=SIDECAR_CONTAINER, tailLines=20)
        lines = log.decode(errors="replace").split("\n")
        return next((line.removeprefix(NO_API) for line in reversed(lines) if line.startswith(NO_API)), None)

    def placeholders_log(self) -> str:
        """
        Returns a placeholder's log, which tells the image's user.

        Raises UnreachableError until one has printed all of it.
        """
        for pod in self.placeholders():
            if "deletionTimestamp" not in pod["metadata"]:
                path = f"{self._here}/pods/{pod['metadata']['name']}/log"
                log = self._api.request("GET", path, None, container=TRAIN_CONTAINER).decode(errors="replace")
                if log.endswith("end\n"):
                    return log
        raise UnreachableError("no placeholder has said who the image's user is")

    def placeholders(self) -> list[Any]:
        return self._api.items(f"{self._here}/pods", labelSelector=f"{GANG_LABEL}={self._pod_options.placeholders}")

    def placeholders_hold_a_node(self) -> bool:
        return any(pod["spec"].get("nodeName") for pod in self.placeholders())

    def step_holds_a_node(self) -> bool:
        """Returns whether a rank or a placeholder of this named step or trial is on a node."""
        pods = self._api.items(f"{self._here}/pods", labelSelector=f"{STEP_LABEL}={self._pod_options.step_id}")
        return any(pod["spec"].get("nodeName") for pod in pods)

    @retry_api
    def delete_prerequisites(self) -> None:
        """Deletes what the pods needed, which a thousand trials would otherwise pile up in the cluster."""
        rbac = f"/apis/rbac.authorization.k8s.io/v1/namespaces/{self._pod_options.namespace}"
        paths = [f"{self._here}/configmaps/{self._name}{suffix}" for suffix in ("", "-code", "-scripts")]
        paths += [f"{self._here}/secrets/{self._name}{suffix}" for suffix in ("", "-storage", "-inputs")]
        for path in (*paths, f"{rbac}/rolebindings/{self._name}", f"{rbac}/roles/{self._name}"):
            try:
                self._api.unless_missing("DELETE", path)
            except ClusterApiError as error:
                if error.status != 403:  # without the right, they go with the namespace
                    raise

    def _last_event(self, name: str, reason: str) -> str | None:
        events = self._api.items(f"{self._here}/events", fieldSelector=f"involvedObject.name={name},reason={reason}")
        return str(events[-1].get("message")) if events else None

    @retry_api
    def evict_placeholders(self) -> bool:
        """Deletes the placeholders, and returns whether there were any."""
        path = f"/apis/batch/v1/namespaces/{self._pod_options.namespace}/jobs/{self._pod_options.placeholders}"
        return self._api.unless_missing("DELETE", path, {"propagationPolicy": "Background"}) is not None

    def node_answers(self, pod: str) -> bool:
        """
        Returns whether the pod's node answers, by asking for its log, which only the kubelet can serve.

        Kubernetes itself reports a dead node as ready for most of a minute.
        """
        try:
            self._api.request("GET", f"{self._here}/pods/{pod}/log", None, container=SIDECAR_CONTAINER, tailLines=0)
        except UnreachableError as error:
            # A container that has not started is a 400. A 403 or a 429 says nothing against the node.
            return isinstance(error, ClusterApiError) and 400 <= error.status < 500
        return True

    @retry_api
    def remove(self, status: GangStatus[PodRank]) -> None:
        """Deletes the gang's pods. A silent pod gets no grace period, since no kubelet will ever confirm its end."""
        job = f"/apis/batch/v1/namespaces/{self._pod_options.namespace}/jobs/{self._name}-workers"
        self._api.unless_missing("DELETE", job, {"propagationPolicy": "Background"})
        for pod, is_silent in ((rank.pod, rank.is_silent) for rank in status.ranks if rank.pod):
            try:
                path = f"{self._here}/pods/{pod['metadata']['name']}"
                self._api.unless_missing("DELETE", path, {"gracePeriodSeconds": 0 if is_silent else 5})
            except ClusterApiError as error:
                if error.status != 403:  # the pods have been released, and end by themselves
                    raise

    def request_stop(self, grace_seconds: int) -> None:
        self._post(STOP, str(grace_seconds))

    def ask_for_stacks(self, request: str) -> None:
        self._post(STACKS, request)

    def fault_of_node(self, pod: Pod) -> str | None:
        """Returns what its Node says is wrong with a pod's GPUs. It is None without the permission to read that."""
        with suppress(UnreachableError):
            node = self._api.unless_missing("GET", f"/api/v1/nodes/{pod['spec']['nodeName']}")
            return node_health.fault_of(node or {}, pod)
        return None

    def telemetry_of(self, pod: str) -> bytes:
        read = f"import sys; sys.stdout.buffer.write(open('{RESULTS}/{DIAGNOSTICS}/{DIGEST}', 'rb').read())"
        with self._exec(pod, self._pod_options.python_command("-c", read)) as socket:
            return _ExecOutput(socket, pod).readall()

    def ask_to_save_again(self, request: str) -> None:
        self._post(SAVE_AGAIN, request)

    def release(self) -> None:
        """Lets the pods exit that stayed up for their files. Otherwise each would wait out its grace period."""
        self._post(RELEASE, "")

    def echoed_output(self, pod: str, seconds: int, limit: int) -> list[str]:
        window = {"container": SIDECAR_CONTAINER, "sinceSeconds": seconds, "tailLines": limit}
        text = self._api.request("GET", f"{self._here}/pods/{pod}/log", None, **window)
        return text.decode(errors="replace").split("\n")[:-1]

    @translated_errors()
    def send(self, pod: str, archive: Path) -> None:
        command = self._pod_options.exec_command("receive", str(archive.stat().st_size), archive.name)
        with archive.open("rb") as file, self._exec(pod, command, stdin=True) as socket:
            while chunk := file.read(1 << 20):
                socket.send_binary(bytes([_STDIN]) + chunk)
            _ExecOutput(socket, pod).readall()

    def size_of_results(self, pod: str) -> int:
        with self._exec(pod, self._pod_options.python_command("-c", _MEASURE)) as socket:
            return int(_ExecOutput(socket, pod).readall())

    def download_results(self, pod: str, unpack: Callable[[IO[bytes]], None]) -> list[str]:
        """Streams a rank's files to `unpack` as a tar. Returns the names of those that cannot be stored."""
        with self._exec(pod, self._pod_options.exec_command("pack")) as socket:
            stream = io.BufferedReader(output := _ExecOutput(socket, pod))
            unpack(stream)
            stream.read()
        summary = json.loads(output.said.splitlines()[-1])
        if summary["sha256"] != output.checksum.hexdigest():
            raise StorageError(f"what arrived from {pod} is not what it sent")
        return list(summary["skipped"])

    @retry_api
    def _post(self, key: str, value: str) -> None:
        self._api.unless_missing("PATCH", f"{self._here}/configmaps/{self._name}", {"data": {key: value}})

    @contextmanager
    def _exec(self, pod: str, command: list[str], *, stdin: bool = False) -> Iterator[Any]:
        open_it = partial(
            self._api.open_exec, self._pod_options.namespace, pod, SIDECAR_CONTAINER, command, stdin=stdin
        )
        session = watchdog.in_a_thread(f"reach {pod}", open_it)  # the client's handshake has no timeout
        session.sock.settimeout(3 * watchdog.SECONDS)
        try:
            with translated_errors():
                yield session.sock
        except WebSocketException as error:
            raise StorageError(f"the stream with {pod} broke off: {error}") from error
        finally:
            session.sock.shutdown()  # a polite close would wait for a dead node, or read all that is left


class _ExecOutput(io.RawIOBase):
    """
    The standard output of an exec, as a stream.

    It reads frame by frame, since the client's own reader keeps every byte in memory.
    """

    def __init__(self, socket: Any, pod: str) -> None:
        self.checksum = hashlib.sha256()
        self._kept, self._unread = {_STDERR: b"", _RESULT: b""}, memoryview(b"")
        self._chunks = self._receive(socket, pod)

    @property
    def said(self) -> str:
        """What the command has written to standard error."""
        return self._kept[_STDERR].decode(errors="replace")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        unread = self._unread or memoryview(next(self._chunks, b""))
        count = min(len(buffer), len(unread))
        buffer[:count], self._unread = unread[:count], unread[count:]
        return count

    def _receive(self, socket: Any, pod: str) -> Iterator[bytes]:
        while frame := socket.recv():
            if frame[0] == _STDOUT and (chunk := frame[1:]):
                self.checksum.update(chunk)
                yield chunk
            elif frame[0] in self._kept:
                self._kept[frame[0]] += frame[1:]
        if json.loads(self._kept[_RESULT] or "{}").get("status") != "Success":
            raise StorageError(f"the transfer failed in {pod}: {self.said[-500:] or 'the stream ended early'}")
