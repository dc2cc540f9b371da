"""The model's cloud with its pods and its storage, in memory, and the target and the engine that reach it."""

import itertools
import json
from dataclasses import dataclass
from datetime import timedelta
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from urllib.parse import urlparse

from mayfly.agent.protocol import STOP, RankStatus
from mayfly.cluster import RUN_LABEL, Cluster
from mayfly.errors import (
    LaunchRejectedError,
    ProvisionError,
    StackError,
    StackLockedError,
    StockOutError,
    StoppedError,
    StorageError,
    UnreachableError,
)
from mayfly.gang.error_patterns import ErrorPattern, ScaleUpPolicy
from mayfly.gang.kubernetes.options import PLACEHOLDERS, PodOptions
from mayfly.gang.kubernetes.pods import GANG_LABEL, SIDECAR_CONTAINER
from mayfly.job import Placement
from mayfly.stacks import Engine
from mayfly.storage.manifest import Receipt
from mayfly.storage.run_storage import layout_of
from mayfly.targets.base import ListedCluster, Overhead, PlacementPlan, Program, Traits, this_host
from mayfly.targets.common.kubernetes import ClusterAccess, PodTarget
from mayfly.transfer.rclone import Stat
from tests.support.model_processes import current, effect

MINUTE, HOUR = 60, 3600
USD_PER_HOUR, SECONDS_TO_DESTROY = 10, 5 * MINUTE
# "desk" is like `local`: only the machine "here" can see it.
ACCOUNTS = ("east", "west", "desk")
CREATES = ("works", "is slow", "is refused", "fails half way", "lands late", "lands next day", "finds its name taken")
_SECONDS_TO_LAND = {"lands late": 20 * MINUTE, "lands next day": 20 * HOUR}
_VERSIONS = itertools.count()


@dataclass
class Gang:
    state: str  # pending, training, succeeded, failed, stopped or preempted
    receipt: str
    stops_at: float
    limit: str | None = None

    @property
    def is_alive(self):
        return self.state in {"pending", "training"}


@dataclass
class Resource:
    name: str
    account: str
    labels: dict
    run: str | None = None  # None: somebody else's
    since: float = 0
    landed_late: bool = False
    gang: Gang | None = None


class Cloud:
    def __init__(self, scheduler, witness):
        self.scheduler, self._witness = scheduler, witness
        self.clusters, self.landing, self.storage = {}, [], {}
        self.storage_is_full = self.storage_is_down = False
        self.creates = {}  # by a cluster's name, how its create goes
        self.sold_out = set()  # the accounts that give no nodes
        self.rejecting = set()  # and those that refuse every gang
        self.gangs, self.first_states = {}, {}  # by run: its latest gang, and the state in which each begins
        self.stacks, self.locks, self.broken_locks, self.engines = set(), set(), 0, 0
        self.down, self.stuck, self.lies, self.seconds_to_delete = set(), set(), 0, 0

    @property
    def ours(self):
        return [each for each in self.clusters.values() if each.run]

    def add(self, resource):
        self.clusters.setdefault(resource.name, resource)

    def catch_up(self):
        for each in [each for each in self.landing if each.since <= self.scheduler.now]:
            self.landing.remove(each)
            each.landed_late = True
            self.add(each)
        for gang in (each.gang for each in self.ours if each.gang):
            if gang.is_alive and gang.stops_at <= self.scheduler.now:
                gang.limit = "it reached its cap."
                self.end(gang, "stopped")

    def launch(self, resource, spec):
        if spec.cluster.provider_data["account"] in self.rejecting:
            raise LaunchRejectedError("A policy refuses the pods.")
        if not resource.gang:
            receipt = layout_of(spec).receipt(spec.attempt, 0)
            resource.gang = self.gangs[spec.run] = Gang(
                self.first_states[spec.run], receipt, spec.limits.stop.timestamp()
            )

    def end(self, gang, state, *, stored=True):
        gang.state = state
        if stored:
            self.storage[gang.receipt] = Receipt(artifacts=[], checkpoints=[], skipped=[]).to_json().encode()

    def call(self, account):
        effect()
        if account in self.down or (account == "desk" and current().machine != "here"):
            raise UnreachableError(f"{account} answers 503.")

    def delete(self, name, account):
        self.call(account)
        if name in self.clusters:
            self._witness(self.clusters[name], "deleted")
        while name in self.stuck:
            self.scheduler.sleep(HOUR, unless=lambda: name not in self.stuck)
        if self.seconds_to_delete:
            self.scheduler.sleep(self.seconds_to_delete)
        if self.lies:
            self.lies -= 1
        else:
            self.clusters.pop(name, None)

    def answer(self, kubeconfig, method, path, body, query):
        """As a cluster's Kubernetes API does."""
        resource = kubeconfig["resource"]
        self.call(resource.account)
        if self.clusters.get(resource.name) is not resource:
            raise ConnectionRefusedError(f"{resource.name} does not answer.")
        gang = resource.gang
        if method == "PATCH" and gang and gang.is_alive and STOP in body["data"]:
            self._witness(resource, "stopped")
            self.end(gang, "stopped")
        if method == "DELETE" and path.endswith("-workers"):
            resource.gang = None
        if path.endswith("/events") or query.get("labelSelector") == f"{GANG_LABEL}={PLACEHOLDERS}":
            items = _wait_for_a_node(path.rpartition("/")[2], resource.account in self.sold_out)
            return 200, json.dumps({"items": items}).encode()
        if path.endswith(("/limitranges", "/resourcequotas")):
            return 200, b'{"items": []}'
        if method != "GET" or path.endswith("/log"):
            return 200, b"{}"
        if path.endswith("/pods"):
            return 200, json.dumps({"items": [_pod(gang)] if gang else []}).encode()
        return (200, json.dumps({"data": _status_store(gang)}).encode()) if gang else (404, b"")


def _wait_for_a_node(kind, is_sold_out):
    if kind == "events":
        event = {"reason": "FailedScaleUp", "message": "sold out", "involvedObject": {"name": PLACEHOLDERS}}
        return [event | {"metadata": {"name": "event", "resourceVersion": next(_VERSIONS)}}] * is_sold_out
    running = {"containerStatuses": [{"name": "train", "state": {"running": {}}}]}
    waiting = {"conditions": [{"type": "PodScheduled", "status": "False", "message": "no node"}]}
    return [{"metadata": {"name": PLACEHOLDERS}, "status": waiting if is_sold_out else running}]


def _pod(gang):
    phase = {"pending": "Pending", "training": "Running", "succeeded": "Succeeded"}.get(gang.state, "Failed")
    running = [{"name": SIDECAR_CONTAINER, "state": {"running": {}}}] * (phase == "Running")
    metadata = {"name": "rank-0", "labels": {GANG_LABEL: "gang"}}
    return {"metadata": metadata, "spec": {}, "status": {"phase": phase, "containerStatuses": running}}


def _status_store(gang):
    if gang.is_alive:
        return RankStatus().to_entries(0) if gang.state == "training" else {}
    code, preempted = int(gang.state == "failed"), gang.state == "preempted"
    stopped = preempted or gang.state == "stopped"
    return RankStatus(1, code, stopped=stopped, preempted=preempted, limit=gang.limit, saved=True).to_entries(0)


class Storage:
    """In place of rclone."""

    is_a_folder, remote = False, None

    def __init__(self, cloud):
        self._cloud, self._files = cloud, cloud.storage

    def within(self, seconds):
        return self

    def delete_files(self, folder, paths):
        effect()
        for path in paths:
            self._files.pop(f"{folder}/{path}", None)

    def read_all(self, folder, *, pattern="*.json", are_changing=False):
        effect()
        named = {path.removeprefix(f"{folder}/"): content for path, content in self._files.items()}
        return {name: content for name, content in named.items() if "/" not in name and fnmatch(name, pattern)}

    def read_each(self, folder, **options):
        return [(name, [content]) for name, content in self.read_all(folder, **options).items()]

    def children(self, folder):
        return list(self.read_all(folder, pattern="*"))

    def inspect(self, folder, paths):
        return []  # no rank leaves any artifacts

    def read(self, path):
        effect()
        if self._cloud.storage_is_down:
            raise StorageError("The storage is down.")
        return self._files.get(path)

    def stat(self, path):
        return None if (content := self.read(path)) is None else Stat(len(content), "", 0)

    def write(self, path, content):
        effect()
        if self._cloud.storage_is_full:
            raise StorageError("The storage is full.")
        self._files[path] = content if isinstance(content, bytes) else b"".join(content)

    def files(self, folder, **options):
        return {}

    def transfer(self, verb, pairs):
        effect()

    def move(self, folder, destination):
        effect()

    def purge(self, folder):
        effect()
        for path in [path for path in self._files if path.startswith(f"{folder}/")]:
            del self._files[path]


class ModelPlan(PlacementPlan):
    def admit(self):
        return self.placement

    def resources(self):
        return []

    def notes(self):
        return []

    def price_per_hour(self):
        return USD_PER_HOUR

    def resolve_account(self):
        account = self.placement.options["account"]
        return {"account": account} | (this_host() if account == "desk" else {})


class ModelProgram(Program):
    def environment(self):
        return self.cluster.provider_data

    def inputs(self, spec):
        return {"labels": spec.labels, "run": spec.labels[RUN_LABEL]}

    def load(self, spec):
        return partial(self.inputs, spec)


@dataclass(frozen=True)
class ModelAccess(ClusterAccess):
    cloud: Cloud

    def kubeconfig(self):
        self.cloud.call(self.cluster.provider_data["account"])
        if self.cluster.name not in self.cloud.clusters:
            raise ProvisionError(f"{self.cluster.name} is gone.")
        return {"resource": self.cloud.clusters[self.cluster.name]}

    def namespace(self):
        return "default"

    def pod_options(self, spec):
        return PodOptions(namespace="default", train_image="none")

    def scale_up_policy(self, job):
        """Only where there is something to wait for, which keeps the other histories short."""
        if self.cluster.placement.options["account"] in self.cloud.sold_out:
            return ScaleUpPolicy([ErrorPattern(StockOutError, "sold out", "")])
        return None


class ModelTarget(PodTarget):
    name = "model"
    traits = Traits(
        overhead=Overhead(timedelta(minutes=5), timedelta(minutes=2), timedelta(seconds=SECONDS_TO_DESTROY)),
        account_keys=("account", "home", "where"),
        pulls_images=False,
    )

    def __init__(self, cloud):
        self._cloud = cloud

    def plan(self, job, placement):
        return ModelPlan(job, placement)

    def program(self, cluster):
        return ModelProgram(cluster)

    def access(self, cluster):
        return ModelAccess(cluster, self._cloud)

    def inventory(self, provider_data, installation):
        self._cloud.call(provider_data["account"])
        placement = Placement(target=self.name)
        return [
            ListedCluster(Cluster(name=each.name, placement=placement, provider_data=provider_data), each.labels)
            for each in self._cloud.clusters.values()
            if each.account == provider_data["account"]
        ]

    def exists(self, cluster):
        self._cloud.call(cluster.provider_data["account"])
        return cluster.name in self._cloud.clusters

    def delete(self, cluster):
        self._cloud.delete(cluster.name, cluster.provider_data["account"])

    def gang(self, spec):
        gang = super().gang(spec)
        gang.launch = lambda _: self._cloud.launch(gang.kubeconfig()["resource"], spec)  # its manifests take long
        return gang


class ModelEngine:
    """As with Pulumi, a killed operation leaves its lock, and only a finished create is in the stack."""

    def __init__(self, cloud, backend):
        cloud.engines += 1
        self._cloud, self._folder, self.is_stopped = cloud, Path(urlparse(backend.url).path), False

    def stop(self):
        self.is_stopped = True

    def raise_if_stopped(self):
        if self.is_stopped:
            raise StoppedError("it was told to stop.")

    def end_leftovers(self, stack, *, patiently=True):
        effect()

    def create(self, spec):
        self._operate(spec, self._create)

    destroy_despite_a_lock = Engine.destroy_despite_a_lock

    def destroy(self, spec):
        self._operate(spec, self._destroy)

    def unlock(self, spec):
        effect()
        self._cloud.locks.discard(spec.name)
        self._cloud.broken_locks += 1

    def _operate(self, spec, operation):
        effect()
        self.raise_if_stopped()
        if spec.name in self._cloud.locks:
            raise StackLockedError(f"{spec.name} is locked.")
        self._cloud.locks.add(spec.name)
        try:
            operation(spec)
        except UnreachableError as error:
            raise StackError(str(error)) from None
        finally:
            effect()
            self._cloud.locks.discard(spec.name)
        self.raise_if_stopped()

    def _create(self, spec):
        cloud, how = self._cloud, self._cloud.creates.get(spec.name, "works")
        file = self._folder / ".pulumi" / "stacks" / spec.project / f"{spec.name}.json"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch()
        cloud.call(spec.env["account"])
        if how == "is refused":
            raise StackError("There are no such machines.")
        lands_at = cloud.scheduler.now + _SECONDS_TO_LAND.get(how, 0)
        resource = Resource(spec.name, spec.env["account"], since=lands_at, **spec.program())
        if how in _SECONDS_TO_LAND:
            cloud.landing.append(resource)
            raise StackError("The request timed out.")
        cloud.add(resource)
        if how == "fails half way":
            raise StackError("The cloud failed a create that it had accepted.")
        if how == "is slow":
            cloud.scheduler.sleep(30 * MINUTE, unless=lambda: self.is_stopped)
        effect()
        cloud.stacks.add(spec.name)

    def _destroy(self, spec):
        if spec.name in self._cloud.stacks:
            self._cloud.delete(spec.name, spec.env["account"])
            self._cloud.stacks.discard(spec.name)
