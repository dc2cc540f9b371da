"""A sidecar's line to the board. It has a thread of its own, so an outage of the API never holds up saving."""

import http.client
import json
import os
import ssl
import threading

from mayfly.gang.pod.protocol import API_ACCESS, Report


class Board:
    def __init__(self, name: str, rank: int) -> None:
        self.entries: dict[str, str] = {}
        self._rank = rank
        self._path = f"/api/v1/namespaces/{(API_ACCESS / 'namespace').read_text()}/configmaps/{name}"
        self._posted: dict[str, str] = {}
        self._news = threading.Event()
        tls = ssl.create_default_context(cafile=API_ACCESS / "ca.crt")
        tls.verify_flags &= ~ssl.VERIFY_X509_STRICT  # many clusters' authorities fail Python 3.13's stricter checks
        host, port = os.environ["KUBERNETES_SERVICE_HOST"], int(os.environ["KUBERNETES_SERVICE_PORT"])
        self._connection = http.client.HTTPSConnection(host, port, timeout=10, context=tls)
        threading.Thread(target=self._exchange_forever, daemon=True).start()

    def post(self, report: Report) -> None:
        self._posted = report.to_board(self._rank)
        self._news.set()

    @property
    def is_current(self) -> bool:
        return self._posted.items() <= self.entries.items()

    def _exchange_forever(self) -> None:
        while True:
            self._news.clear()
            try:
                self._exchange()
            except (OSError, http.client.HTTPException, ValueError):
                self._connection.close()
            self._news.wait(1)

    def _exchange(self) -> None:
        token = (API_ACCESS / "token").read_text()  # the kubelet renews it
        headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/merge-patch+json"}
        if self.is_current:
            self._connection.request("GET", self._path, headers=headers)
        else:
            self._connection.request("PATCH", self._path, json.dumps({"data": self._posted}), headers)
        reply = self._connection.getresponse()
        body = reply.read()
        if reply.status == 200:
            self.entries = json.loads(body).get("data", {})
