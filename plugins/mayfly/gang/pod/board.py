"""A sidecar's line to the board. It has a thread of its own, so an outage of the API never holds up saving."""

import http.client
import json
import os
import ssl
import threading
import time
from collections.abc import Callable, Mapping

from mayfly.gang.pod.protocol import API_ACCESS


class Board:
    def __init__(self, name: str) -> None:
        self.entries: dict[str, str] = {}
        self.answered_at = time.monotonic()
        self._path = f"/api/v1/namespaces/{(API_ACCESS / 'namespace').read_text()}/configmaps/{name}"
        self._posted: dict[str, str] = {}
        self._pulse_due = 0.0
        self._news = threading.Event()
        tls = ssl.create_default_context(cafile=API_ACCESS / "ca.crt")
        tls.verify_flags &= ~ssl.VERIFY_X509_STRICT  # many clusters' authorities fail Python 3.13's stricter checks
        host, port = os.environ["KUBERNETES_SERVICE_HOST"], int(os.environ["KUBERNETES_SERVICE_PORT"])
        self._connection = http.client.HTTPSConnection(host, port, timeout=10, context=tls)

    def start(self, pulse: Callable[[], Mapping[str, str]], seconds: float) -> None:
        threading.Thread(target=self._exchange_forever, args=(pulse, seconds), daemon=True).start()

    def post(self, entries: Mapping[str, str]) -> None:
        self._posted = self._posted | dict(entries)
        self._news.set()

    def hurry(self) -> None:
        """Sends the next pulse now."""
        self._pulse_due = 0
        self._news.set()

    @property
    def view(self) -> dict[str, str]:
        """With our own posts, which may not have arrived. So a gang of one needs no API to store its checkpoints."""
        return self.entries | self._posted

    @property
    def is_current(self) -> bool:
        return self._posted.items() <= self.entries.items()

    def _exchange_forever(self, pulse: Callable[[], Mapping[str, str]], seconds: float) -> None:
        while True:
            self._news.clear()
            news = dict(self._posted.items() - self.entries.items())
            if time.monotonic() >= self._pulse_due:
                self._pulse_due = time.monotonic() + seconds
                news |= pulse()
            try:
                self._exchange(news)
            except (OSError, http.client.HTTPException, ValueError):
                self._connection.close()
            self._news.wait(1)

    def _exchange(self, news: Mapping[str, str]) -> None:
        token = (API_ACCESS / "token").read_text()  # the kubelet renews it
        headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/merge-patch+json"}
        self._connection.request(
            "PATCH" if news else "GET", self._path, json.dumps({"data": news}) if news else None, headers
        )
        reply = self._connection.getresponse()
        body = reply.read()
        if reply.status == 200:
            self.entries, self.answered_at = json.loads(body).get("data", {}), time.monotonic()
