"""Which machine serves which pool. A spare machine has no Node object, so nothing sees it or is scheduled on it."""

import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass

from tests.standins.kubernetes.admission import IS_DEVICE_PLUGIN
from tests.standins.kubernetes.fit import Room
from tests.standins.kubernetes.pool import Pool

_SECONDS_UNTIL_ACCELERATORS_SHOW = 1
_GPU = "nvidia.com/gpu"


@dataclass
class _Member:
    pool: Pool
    joined_at: float
    advertised: bool = False


class Fleet:
    """A pool's size can exceed its machines: a node that it has from the start gets one only if it can be spared."""

    def __init__(self, pools, needs_device_plugin):
        self.lock = threading.RLock()
        self.pools = {pool.name: pool for pool in pools}
        self.sizes = {pool.name: pool.nodes for pool in pools}
        self._needs_device_plugin = needs_device_plugin
        self._api = None
        self._machines = {}  # each as its kubelet registered it
        self._members = {}

    @contextmanager
    def in_charge_of(self, api):
        with self.lock:
            self._api, self._members = api, {}
            self._machines = {node["metadata"]["name"]: node for node in api.items("/api/v1/nodes")}
            for name in self._machines:
                api.discard(f"/api/v1/nodes/{name}")  # a kubelet registers only once
            for pool in sorted(self.pools.values(), key=lambda pool: not pool.resources):
                self._fill(pool)
        try:
            yield
        finally:
            with self.lock:
                self._api, self._machines, self._members = None, {}, {}

    def add(self, pool):
        with self.lock:
            self.pools[pool.name] = pool
            self.sizes.setdefault(pool.name, pool.nodes)
            self._fill(pool)

    def remove(self, name):
        with self.lock:
            for machine in self._machines_of(name):
                self._release(machine)
            self.pools.pop(name, None)
            self.sizes.pop(name, None)

    def scale_down(self, machine):
        """Its name is never used again, as in a cloud."""
        with self.lock:
            self.sizes[self._members[machine].pool.name] -= 1
            self._release(machine)
            del self._machines[machine]

    def lacks_a_machine(self, pool):
        return len(self._machines_of(pool.name)) < self.sizes[pool.name]

    def rooms(self, pods):
        """The nodes by name. As for the real autoscaler, accelerators count before they show."""
        nodes = {node["metadata"]["name"]: node for node in self._api.items("/api/v1/nodes")}
        for machine in self._members.keys() - nodes.keys():  # somebody deleted it, as a preemption does
            pool = self.pools[self._members[machine].pool.name]
            self.sizes[pool.name] -= 1
            pool.max_nodes -= pool.keeps_its_dead
            self._release(machine)
        return {
            name: Room(
                nodes[name]["metadata"]["labels"],
                [taint for taint in nodes[name]["spec"].get("taints", []) if not taint["key"].endswith("/not-ready")],
                member.pool.resources,
                [pod for pod in pods if pod["spec"].get("nodeName") == name],
            )
            for name, member in self._members.items()
        }

    def give_a_machine(self, pool, rooms):
        """A spare one, or else an idle one of another pool. Returns its room, or None."""
        machine = next(iter(self._spare() or self._idle(pool, rooms)), None)
        if not machine:
            return None
        if machine in self._members:
            other = self._members[machine].pool
            self.sizes[other.name] -= self.sizes[other.name] > other.nodes  # it is scaled down
            self._release(machine)
        self._join(machine, pool)
        rooms[machine] = Room.new_in(pool)
        return rooms[machine]

    def advertise_accelerators(self, pods):
        served = {
            pod["spec"]["nodeName"]
            for pod in pods
            if IS_DEVICE_PLUGIN in pod["metadata"].get("annotations", {}) and pod["status"]["phase"] == "Running"
        }
        for machine, member in self._members.items():
            amounts = {name: str(amount) for name, amount in member.pool.resources.items()}
            early = time.monotonic() < member.joined_at + _SECONDS_UNTIL_ACCELERATORS_SHOW
            unserved = self._needs_device_plugin and _GPU in amounts and machine not in served
            if amounts and not (member.advertised or early or unserved):
                status = {"capacity": amounts, "allocatable": amounts}
                self._api.merge(f"/api/v1/nodes/{machine}/status", {"status": status})
                member.advertised = True

    def _machines_of(self, pool_name):
        return [machine for machine, member in self._members.items() if member.pool.name == pool_name]

    def _spare(self):
        return [machine for machine in self._machines if machine not in self._members]

    def _idle(self, wanted_by, rooms):
        return [
            machine
            for machine, member in self._members.items()
            if member.pool.name != wanted_by.name and all(map(_belongs_to_a_daemon_set, rooms[machine].pods))
        ]

    def _fill(self, pool):
        while self.lacks_a_machine(pool) and (spare := self._spare()):
            self._join(spare[0], pool)

    def _join(self, machine, pool):
        registered = self._machines[machine]
        labels = registered["metadata"]["labels"] | pool.labels
        metadata = {"name": machine, "labels": labels, "annotations": registered["metadata"].get("annotations")}
        node = {"metadata": metadata, "spec": {"taints": pool.taints}, "status": registered["status"]}
        self._api.create("/api/v1/nodes", node)
        self._members[machine] = _Member(pool, time.monotonic())

    def _release(self, machine):
        self._api.discard(f"/api/v1/nodes/{machine}")
        for pod in self._api.items(f"/api/v1/pods?fieldSelector=spec.nodeName={machine}"):
            self._api.discard("/api/v1/namespaces/{namespace}/pods/{name}".format(**pod["metadata"]))
        del self._members[machine]


def _belongs_to_a_daemon_set(pod):
    return any(owner["kind"] == "DaemonSet" for owner in pod["metadata"].get("ownerReferences", []))
