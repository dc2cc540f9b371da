"""A cluster's API as plain JSON. The client's models take far longer to build than a request takes."""

import json
import ssl
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import Any

from kubernetes import client, config, stream
from tenacity import retry, retry_if_exception, stop_after_delay, wait_exponential
from urllib3.exceptions import HTTPError
from urllib3.util import create_urllib3_context

from mayfly import settings
from mayfly.errors import UnreachableError
from mayfly.gang.support import Manifest

ApiException = client.ApiException
API_ERRORS = (ApiException, HTTPError, OSError, UnreachableError)
_TIMEOUT = (5, 20)
_NEW_QUOTA = "status unknown for quota"


def may_pass(error: BaseException) -> bool:
    if isinstance(error, ApiException):
        # A ResourceQuota answers 409 to creates that come together, and 403 while it is new.
        return not error.status or error.status in {409, 429} or error.status >= 500 or _NEW_QUOTA in str(error.reason)
    return isinstance(error, API_ERRORS)


def said_by(error: BaseException) -> str:
    return f"{error.status} {error.reason}" if isinstance(error, ApiException) else str(error)


patiently = retry(
    retry=retry_if_exception(may_pass), stop=stop_after_delay(20), wait=wait_exponential(0.5, 4), reraise=True
)


class KubernetesApi:
    """Asks for a new kubeconfig whenever the cluster refuses the old one, so a token may expire at any time."""

    def __init__(self, kubeconfig: Callable[[], dict[str, Any]]) -> None:
        self._kubeconfig = kubeconfig

    def request(self, method: str, path: str, body: Manifest | None = None, **query: object) -> bytes:
        status, answer = self._send(method, path, body, query)
        if status == 401:
            del self._client
            status, answer = self._send(method, path, body, query)
        if status >= 300:
            try:
                raise ApiException(status, json.loads(answer)["message"])
            except (ValueError, KeyError, TypeError):
                raise ApiException(status, answer[:500].decode(errors="replace")) from None
        return answer

    def items(self, path: str, **query: object) -> list[Manifest]:
        return list(json.loads(self.request("GET", path, None, **query))["items"] or [])

    def unless_missing(self, method: str, path: str, body: Manifest | None = None) -> Manifest | None:
        try:
            return dict(json.loads(self.request(method, path, body)))
        except ApiException as error:
            if error.status != 404:
                raise
            return None

    def create(self, manifests: Iterable[Manifest]) -> None:
        """What exists already is left as it is, so a retried task finds its objects again."""
        for manifest in manifests:
            self._create(manifest)

    def open_exec(self, namespace: str, pod: str, container: str, command: list[str], *, stdin: bool = False) -> Any:
        self.request("GET", f"/api/v1/namespaces/{namespace}/pods/{pod}")  # renews the token, if need be
        return stream.stream(
            client.CoreV1Api(self._client).connect_get_namespaced_pod_exec,
            pod,
            namespace,
            container=container,
            command=command,
            stdin=stdin,
            stdout=True,
            stderr=True,
            binary=True,
            _preload_content=False,
        )

    @patiently
    def _create(self, manifest: Manifest) -> None:
        group = "api" if manifest["apiVersion"] == "v1" else "apis"
        namespace = manifest["metadata"].get("namespace")
        scope = f"/{group}/{manifest['apiVersion']}" + (f"/namespaces/{namespace}" if namespace else "")
        try:
            self.request("POST", f"{scope}/{manifest['kind'].lower()}s", manifest, fieldValidation="Strict")
        except ApiException as error:
            if error.status != 409 or "already exists" not in str(error.reason):
                raise

    def _send(self, method: str, path: str, body: Manifest | None, query: Mapping[str, object]) -> tuple[int, bytes]:
        request = self._client.param_serialize(
            method,
            path,
            query_params=list(query.items()),
            header_params={"Content-Type": "application/merge-patch+json" if method == "PATCH" else "application/json"},
            body=body,
            auth_settings=["BearerToken"],
        )
        reply = self._client.call_api(*request, _request_timeout=_TIMEOUT)
        return reply.status, reply.read()

    @cached_property
    def _client(self) -> Any:
        kubeconfig = self._kubeconfig()
        settings.keep_loopback_off_the_proxy()
        configuration = client.Configuration()
        try:
            config.load_kube_config_from_dict(kubeconfig, client_configuration=configuration)
        except config.ConfigException as error:
            raise UnreachableError(f"the kubeconfig cannot be used: {error}") from None
        configuration.retries = 0
        return tolerating_old_authorities(client.ApiClient(configuration))


def tolerating_old_authorities(api_client: Any) -> Any:
    """From Python 3.13 on, urllib3 demands extensions that many clusters' certificates lack. kubectl does not."""
    if api_client.configuration.verify_ssl and api_client.configuration.ssl_ca_cert:
        context = create_urllib3_context()
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        api_client.rest_client.pool_manager.connection_pool_kw["ssl_context"] = context
    return api_client
