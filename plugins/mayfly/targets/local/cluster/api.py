"""The few calls that starting a cluster needs, without the seconds that importing a Kubernetes client takes."""

import http.client
import json
import ssl
from typing import Any

from mayfly.targets.local.cluster.spec import ClusterSpec


class AdminApi:
    def __init__(self, spec: ClusterSpec, port: int) -> None:
        self._port = port
        self._tls = ssl.create_default_context(cafile=spec.path("pki", "ca.crt"))
        self._tls.load_cert_chain(spec.path("pki", "admin.crt"), spec.path("pki", "admin.key"))

    def call(self, path: str, patch: dict[str, Any] | None = None) -> bytes | None:
        """The answer, or None for any failure: callers poll a cluster that is still starting."""
        connection = http.client.HTTPSConnection("127.0.0.1", self._port, timeout=3, context=self._tls)
        try:
            if patch:
                connection.request("PATCH", path, json.dumps(patch), {"Content-Type": "application/merge-patch+json"})
            else:
                connection.request("GET", path)
            reply = connection.getresponse()
            return reply.read() if reply.status == 200 else None
        except (OSError, http.client.HTTPException):
            return None
        finally:
            connection.close()
