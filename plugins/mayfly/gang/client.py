"""One gang on one cluster: create it, look at it, stop it, and fetch files from it."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from kubernetes import client, config, stream
from tenacity import retry, retry_if_exception, stop_after_delay, wait_exponential
from urllib3.exceptions import HTTPError
from websocket import WebSocketException

from mayfly.errors import StorageError
from mayfly.gang.manifests import GANG_LABEL, SIDECAR_CONTAINER, Manifest, gang_name
from mayfly.gang.pod.protocol import STOP
from mayfly.gang.status import GangStatus
from mayfly.gang.support import PodSupport
from mayfly.lease import Lease

API_ERRORS = (client.ApiException, HTTPError, OSError)
_TIMEOUT = (5, 20)


def _may_pass(error: BaseException) -> bool:
    if isinstance(error, client.ApiException):
        return not error.status or error.status == 429 or error.status >= 500
    return isinstance(error, API_ERRORS)


_patiently = retry(
    retry=retry_if_exception(_may_pass), stop=stop_after_delay(20), wait=wait_exponential(0.5, 4), reraise=True
)


class GangClient:
    def __init__(self, kubeconfig: dict[str, Any], lease: Lease, support: PodSupport) -> None:
        configuration = client.Configuration()
        config.load_kube_config_from_dict(kubeconfig, client_configuration=configuration)
        configuration.retries = 0
        self._api = client.ApiClient(configuration)
        self._core = client.CoreV1Api(self._api)
        self._name = gang_name(lease)
        self._size = lease.job.num_nodes
        self._support = support
        self._namespace = support.namespace

    def create(self, manifests: Iterable[Manifest]) -> None:
        """What exists already is left as it is, so a retried task finds its gang again."""
        for manifest in manifests:
            self._create(manifest)

    def status(self) -> GangStatus:
        # Pods first: a rank reports before it ends, so an ended pod is never paired with an older report.
        selector = f"{GANG_LABEL}={self._name}"
        pods = json.loads(self._raw(self._core.list_namespaced_pod, label_selector=selector))["items"]
        board = self._unless_missing(self._core.read_namespaced_config_map, name=self._name)
        return GangStatus.of(self._size, json.loads(board or "{}").get("data", {}), pods)

    @_patiently
    def request_stop(self, grace_seconds: int) -> None:
        patch = {"body": {"data": {STOP: str(grace_seconds)}}, "_content_type": "application/merge-patch+json"}
        self._unless_missing(self._core.patch_namespaced_config_map, name=self._name, **patch)

    def echoed_output(self, pod: str, seconds: int, limit: int) -> list[str]:
        window = {"since_seconds": seconds, "tail_lines": limit}
        text = self._raw(self._core.read_namespaced_pod_log, name=pod, container=SIDECAR_CONTAINER, **window)
        return text.decode(errors="replace").split("\n")[:-1]

    def download_results(self, pod: str, archive: Path) -> None:
        """Streams a tar of all that the rank left, through the API server."""
        session = stream.stream(
            self._core.connect_get_namespaced_pod_exec,
            pod,
            self._namespace,
            container=SIDECAR_CONTAINER,
            command=self._support.sidecar_command("pack"),
            stdout=True,
            stderr=True,
            binary=True,
            _preload_content=False,
        )
        # Frame by frame, since the client's own reader keeps every byte in memory.
        channels = {2: b"", 3: b""}
        session.sock.settimeout(300)
        try:
            with archive.open("wb") as file:
                while frame := session.sock.recv():
                    if frame[0] == 1:
                        file.write(frame[1:])
                    elif frame[0] in channels:
                        channels[frame[0]] += frame[1:]
        except WebSocketException as error:
            raise StorageError(f"the stream from {pod} broke off: {error}") from error
        finally:
            session.close()
        if json.loads(channels[3] or "{}").get("status") != "Success":
            raise StorageError(f"{pod} could not pack its files: {channels[2][-500:].decode(errors='replace')}")

    @_patiently
    def _create(self, manifest: Manifest) -> None:
        group = "api" if manifest["apiVersion"] == "v1" else "apis"
        path = f"/{group}/{manifest['apiVersion']}/namespaces/{self._namespace}/{manifest['kind'].lower()}s"
        headers = {"Content-Type": "application/json"}
        request = self._api.param_serialize(
            "POST", path, header_params=headers, body=manifest, auth_settings=["BearerToken"]
        )
        reply = self._api.call_api(*request, _request_timeout=_TIMEOUT)
        said = reply.read()
        if reply.status >= 300 and reply.status != 409:
            raise client.ApiException(reply.status, f"{manifest['kind']}: {said[:500].decode(errors='replace')}")

    def _raw(self, call: Any, **arguments: Any) -> bytes:
        """Skips the client's models, which take far longer to build than the request takes."""
        return bytes(
            call(namespace=self._namespace, _preload_content=False, _request_timeout=_TIMEOUT, **arguments).data
        )

    def _unless_missing(self, call: Any, **arguments: Any) -> bytes | None:
        try:
            return self._raw(call, **arguments)
        except client.ApiException as error:
            if error.status != 404:
                raise
            return None
