"""Puts the parts together, and takes them apart again."""

import math
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Literal

from kubernetes import client

from mayfly.util import files
from tests.standins.kubernetes import api, machines, queue, webhook
from tests.standins.kubernetes.admission import Admission
from tests.standins.kubernetes.autoscaler import Autoscaler
from tests.standins.kubernetes.certificate import write_certificate
from tests.standins.kubernetes.events import Events
from tests.standins.kubernetes.fleet import Fleet
from tests.standins.kubernetes.front import Front
from tests.standins.kubernetes.images import Images
from tests.standins.kubernetes.pool import Pool


class StandInKubernetes:
    """`requests`, `pods_seen`, `scale_ups` and `grown()` can still be read after `stop`."""

    def __init__(
        self,
        folder: Path,
        flavour: Literal["gke", "aks", "plain"],
        pools: list[Pool],
        accepts_token: Callable[[str], bool],
        machines: int = 3,
        is_faithful: bool = False,
    ) -> None:
        """One that `is_faithful` has real users, and leaves pods as real admission rules need them. That takes root."""
        self._is_faithful = is_faithful
        self.endpoint = ""  # "127.0.0.1:PORT" once started
        self.ca_pem = b""
        self.scale_up_failure: Literal["stockout", "quota"] | None = None
        self.failing_machines: dict[str, str] = {}  # the failure, by instance type
        self.stock: dict[str, int] = {}  # of the instance types of which there are few
        self.reaches_the_internet = True
        self.requests: list[tuple[str, str, int]] = []  # method, path without its query, status
        self.pods_seen: list[dict] = []
        self.scale_ups: list[str] = []
        self._folder = folder
        self._flavour = flavour
        self._accepts_token = accepts_token
        self._machines = machines
        self._fleet = Fleet(pools, needs_device_plugin=flavour == "aks")
        self._lock = threading.Lock()
        self._running = None

    def start(self) -> None:
        with self._lock, ExitStack() as stack:
            if not self._running:
                self._start_parts(stack)
                self._running = stack.pop_all()

    def stop(self) -> None:
        with self._lock:
            running, self._running = self._running, None
            if running:
                running.close()

    def add_pool(self, pool: Pool) -> None:
        self._fleet.add(pool)

    def remove_pool(self, name: str) -> None:
        self._fleet.remove(name)

    def scale_down(self, node: str) -> None:
        self._fleet.scale_down(node)

    def grown(self) -> dict[str, int]:
        return dict(self._fleet.sizes)

    def admin(self) -> client.ApiClient:
        return api.official_client(self._spec)

    def plain_api(self) -> api.Api:
        return api.Api(self._spec)

    def _failure_of(self, pool, wanted):
        machine = pool.labels.get("node.kubernetes.io/instance-type")
        is_sold_out = self._fleet.sizes[pool.name] + wanted > self.stock.get(machine, math.inf)
        return self.scale_up_failure or self.failing_machines.get(machine) or ("stockout" if is_sold_out else None)

    def _start_parts(self, stack):
        own = self._folder / "stand-in"
        own.mkdir(parents=True)
        stack.callback(self._remove, own)
        certificate = write_certificate(own)
        self._spec = stack.enter_context(machines.running(own, self._machines, certificate, self._is_faithful))
        admin = stack.enter_context(api.Api(self._spec))

        server = stack.enter_context(webhook.serving(certificate))
        images = Images(own / "images", server.address, self.reaches_the_internet)
        server.admission = Admission(admin, self._flavour, images, self.pods_seen, self._is_faithful)
        webhook.register(admin, server.address, certificate)

        stack.enter_context(self._fleet.in_charge_of(admin))
        if any(pool.is_queued for pool in self._fleet.pools.values()):
            queue.install(admin)
        events = None if self._flavour == "plain" else Events(admin, self._flavour)
        autoscaler = Autoscaler(admin, self._fleet, events, self._failure_of, self.scale_ups)
        stack.enter_context(autoscaler.running())

        self.endpoint = stack.enter_context(Front(self._spec, self._accepts_token, self.requests).serving())
        self.ca_pem = self._spec.path("pki", "ca.crt").read_bytes()

    def _remove(self, own):
        files.remove_tree(own)
        with suppress(OSError):  # the caller keeps things of its own there
            self._folder.rmdir()
