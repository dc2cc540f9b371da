"""A gang of pods on one cluster."""

import json
import logging
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import IO, TypeVar

from tenacity import Retrying, retry_if_exception, stop_after_delay, wait_fixed

from mayfly.agent.protocol import CHECKPOINT_ARCHIVE
from mayfly.errors import LaunchRejectedError, ProvisionError, UnreachableError, is_transient
from mayfly.gang.base import Gang, LiveLog
from mayfly.gang.credentials import docker_config, remote_for_storage
from mayfly.gang.error_patterns import ScaleUpPolicy
from mayfly.gang.kubernetes import nodes
from mayfly.gang.kubernetes.admission import Admission
from mayfly.gang.kubernetes.api import ClusterApiError, KubernetesApi, retry_api
from mayfly.gang.kubernetes.client import GangClient
from mayfly.gang.kubernetes.liveness import Liveness
from mayfly.gang.kubernetes.logs import read_log
from mayfly.gang.kubernetes.manifests import GangManifests
from mayfly.gang.kubernetes.node_recovery import NodeRecovery
from mayfly.gang.kubernetes.options import Kubeconfig, KubernetesObject, PodOptions
from mayfly.gang.kubernetes.placeholders import Placeholders
from mayfly.gang.kubernetes.pod_security import SUBSTITUTE_USER, user_in
from mayfly.gang.kubernetes.queued_nodes import NodeRequests, QueuedNodes
from mayfly.gang.kubernetes.rejections import lacks_room, refusal_by
from mayfly.gang.kubernetes.status import PodRank, digest_in
from mayfly.gang.kubernetes.watch import PodWatch
from mayfly.gang.log_relay import LogRelay
from mayfly.gang.status import GangStatus
from mayfly.job.pod_config import TRAIN_CONTAINER
from mayfly.storage.run_storage import layout_of
from mayfly.transfer.parallel import parallel_map
from mayfly.util.clock import Clock

log = logging.getLogger(__name__)

Result = TypeVar("Result")

_SECONDS_FOR_THE_GANG_TO_COME = 3600
_SECONDS_BETWEEN_TRIES = 0.5


@dataclass
class PodGang(Gang[PodRank]):
    """
    A gang whose ranks are pods: a plain pod for rank 0, and an Indexed Job for the others.

    :param kubeconfig: Returns a fresh kubeconfig for the cluster.
    :param pod_options: What the target adds to the pods.
    :param scale_up_policy: How to wait for the autoscaler, or None if the nodes are there already.
    :param pulls_images: Whether the nodes pull the job's image, and so need its `registry_auth`.
    :param machine_check: Takes a Node, and returns whether its machine is gone.
    :param discard_node: Takes a node's name, and has it replaced. An autoscaler does that once the node is empty.
    """

    kubeconfig: Kubeconfig
    pod_options: PodOptions
    scale_up_policy: ScaleUpPolicy | None
    pulls_images: bool
    machine_check: Callable[[KubernetesObject], bool] | None = None
    discard_node: Callable[[str], None] = lambda _: None
    can_download_results = can_avoid_nodes = True

    def __post_init__(self) -> None:
        self.api = KubernetesApi(self.kubeconfig)
        self.manifests = GangManifests(self.spec, self.pod_options)
        self._client = GangClient(self.api, self.spec, self.pod_options)
        self._recovery = NodeRecovery(self.api, self.spec)
        self._requests = NodeRequests(self.api, self.pod_options) if self.pod_options.provisioning_class else None
        self._awaited: set[str] = set()

    def await_nodes(
        self, raise_if_stopped: Callable[[], None], *, is_new: bool, outlast_a_stock_out: bool
    ) -> list[str]:
        began = self.spec.clock.timestamp()
        if is_new:
            self._create_shared_objects(raise_if_stopped)
            if not self.spec.step:  # another trial may have lost them on this very cluster
                self._recovery.nodes += self.spec.excluded_nodes  # they were another cluster's
        for node in self.spec.cluster.faulty_nodes:
            self.discard_node(node)
        are_ready: Callable[[], bool]
        if self.scale_up_policy:
            scale_up_policy = (
                replace(self.scale_up_policy, outlasts_a_stock_out=True)
                if outlast_a_stock_out
                else self.scale_up_policy
            )
            deadline = began + self._seconds_for_nodes(scale_up_policy)
            can_pause = not is_new or bool(scale_up_policy.seconds_for_a_first_answer)
            look = self._look_for_nodes(scale_up_policy, deadline, requeues=outlast_a_stock_out)
            are_ready, pause = (
                partial(_through_an_outage, look, self.spec.clock, deadline if can_pause else 0),
                nodes.POLL_SECONDS,
            )
        else:
            are_ready, pause = self._excludes_only_what_is_gone, _SECONDS_BETWEEN_TRIES
        while not are_ready():
            raise_if_stopped()
            self.spec.clock.sleep(pause)
            self._recovery.look()
        return self._recovery.nodes

    def _create_shared_objects(self, raise_if_stopped: Callable[[], None]) -> None:
        """
        Creates the objects that all attempts share, waiting for the API if need be.

        A cloud may resize a new control plane, which is then down for minutes.
        """
        objects = self.manifests.shared_objects(docker_config(self.spec.job) if self.pulls_images else None)
        scale_up_policy = self.scale_up_policy or ScaleUpPolicy()
        deadline = self.spec.clock.timestamp() + min(
            scale_up_policy.seconds_for_a_first_answer, self._seconds_for_nodes(scale_up_policy)
        )
        while True:
            try:
                return self.api.create(objects)
            except UnreachableError as error:
                if not is_transient(error) or not scale_up_policy.seconds_for_a_first_answer:
                    raise
                said = f"{scale_up_policy.advice_on_silence}\n{error}".lstrip()
                if self.spec.clock.timestamp() > deadline:
                    raise ProvisionError(f"the new cluster's API does not answer. {said}") from None
                log.warning("The new cluster's API does not answer yet. %s", said)
            raise_if_stopped()
            self.spec.clock.sleep(nodes.POLL_SECONDS)

    def _seconds_for_nodes(self, scale_up_policy: ScaleUpPolicy) -> float:
        usual = self.spec.job.provision_timeout or scale_up_policy.usual_timeout
        return min(usual, self.spec.limits.stop - self.spec.clock.now()).total_seconds()

    def _look_for_nodes(self, scale_up_policy: ScaleUpPolicy, deadline: float, *, requeues: bool) -> Callable[[], bool]:
        """
        Returns a function that asks for the nodes and tells whether they are ready.

        A pool at zero grows only for pending pods or a request, and a stock-out shows only then.
        """
        size, left = self.spec.job.num_nodes, (self.spec.limits.stop - self.spec.clock.now()).total_seconds()
        watch = nodes.NodeWatch(
            self.api,
            self.pod_options.namespace,
            size,
            deadline,
            scale_up_policy,
            self.spec.clock.timestamp,
            self.unclassified,
            self.pod_options.placeholders,
        )
        if self.spec.has_had_attempts or self.spec.follows_a_failure or self.spec.step:
            watch.pass_over_old_events()
        lifetime = int(min(deadline - self.spec.clock.timestamp() + _SECONDS_FOR_THE_GANG_TO_COME, left + 60))

        def placeholders_with(pod_options: PodOptions) -> Placeholders:
            return Placeholders(partial(self._admission, pod_options), self._client, watch, lifetime)

        if self._requests:
            return QueuedNodes(self._requests, self.manifests, placeholders_with, requeues).are_ready
        return placeholders_with(self.pod_options).are_ready

    def _admission(self, pod_options: PodOptions) -> Admission:
        return Admission(self.api, self._recovery.current_spec, pod_options)

    def withdraw(self) -> bool:
        if self._client.placeholders_hold_a_node():
            return False
        self.stop_awaiting()
        return True

    def _excludes_only_what_is_gone(self) -> bool:
        """
        Returns whether the machine of every excluded node is gone.

        Without an autoscaler only a machine that is gone is replaced, so one that hangs must come back.
        """
        if not (check := self.machine_check):
            return True
        with suppress(UnreachableError):
            excluded = self._recovery.current_spec.excluded_nodes
            hanging = [node for node in excluded if not self._machine_is_gone(check, node)]
            for node in sorted(set(hanging) - self._awaited):
                log.info("Waiting for the node %s, whose machine still runs, to answer again.", node)
            self._awaited |= set(hanging)
            return not hanging
        return False

    def launch(self, secrets: Mapping[str, str]) -> None:
        requests = self._requests
        admission = self._admission(requests.for_its_nodes(requests.current()) if requests else self.pod_options)
        try:
            self._create(
                self.manifests.prerequisites(secrets, remote_for_storage(self.spec, self.pod_options.storage_access))
            )
            admitted = admission.fit(GangManifests.leader, SUBSTITUTE_USER)
            if admitted.guesses_the_user and self.scale_up_policy:  # the rules changed after the placeholders ran
                with suppress(UnreachableError):
                    admission.note(user_in(self._client.placeholders_log(), None))
                admitted = admission.fit(GangManifests.leader, SUBSTITUTE_USER)
            _log_limits(leader := admitted.manifests.leader())
            self._create(admitted.manifests.owned_by_leader(self._find_or_create(leader)))
        except ClusterApiError as error:
            if refusal := refusal_by(error):
                raise LaunchRejectedError(str(refusal)) from None
            raise
        self._client.evict_placeholders()  # only now, so that the gang is first in line for their nodes

    def _create(self, objects: Iterable[KubernetesObject]) -> None:
        for each in objects:
            self._once_the_quota_has_room(partial(self.api.create, [each]))

    def _find_or_create(self, pod: KubernetesObject) -> str:
        """
        Creates the pod if it is missing, and returns its uid.

        It looks first, since a full quota refuses even a pod that exists.
        """
        path = "/api/v1/namespaces/{namespace}/pods/{name}".format(**pod["metadata"])
        if not retry_api(self.api.unless_missing)("GET", path):
            self._create([pod])
        return str(json.loads(retry_api(self.api.request)("GET", path))["metadata"]["uid"])

    def _once_the_quota_has_room(self, create: Callable[[], Result]) -> Result:
        """
        Calls `create`, and retries while the namespace's quota is full.

        A quota counts the placeholders, and the pods of the last attempt while they terminate.
        """

        def make_room(_: object) -> None:
            self._client.evict_placeholders()

        has_predecessors = self.scale_up_policy or self.spec.attempt > 1
        return Retrying(
            retry=retry_if_exception(lambda error: lacks_room(refusal_by(error))),
            before_sleep=make_room,
            wait=wait_fixed(_SECONDS_BETWEEN_TRIES),
            stop=stop_after_delay(nodes.SECONDS_FOR_PODS_TO_LEAVE if has_predecessors else 0),
            sleep=self.spec.clock.sleep,
            reraise=True,
        )(create)

    def watch(self) -> PodWatch:
        spec, archives = self.spec, []
        if checkpoint := self.checkpoint_archive:
            archives = [Path(layout_of(spec).workdir)] if spec.workdir_sha256 else []
            archives += [checkpoint] if checkpoint.exists() else []
        grace, can_wait = spec.job.stop_grace_seconds, self.scale_up_policy is not None
        echo, deadline = (
            LogRelay(spec.step_key.arguments, spec.attempt, self.spec.clock.monotonic),
            self._start_deadline,
        )
        gone = partial(self._machine_is_gone, self.machine_check) if self.machine_check else None
        quiet = self.pod_options.quiet_heartbeat_seconds
        return PodWatch(
            self._client,
            echo,
            deadline,
            spec.limits,
            grace,
            self.kubeconfig,
            archives,
            can_wait,
            gone,
            quiet,
            spec.clock.timestamp,
            has_gpus=bool(spec.job.gpus_per_node),
        )

    def _machine_is_gone(self, check: Callable[[KubernetesObject], bool], node: str) -> bool:
        """
        Returns whether the target says that the node's machine is gone.

        It is False once the Node is deleted: nothing names the machine then, and Kubernetes deletes its pods.
        """
        return bool((found := self.api.unless_missing("GET", f"/api/v1/nodes/{node}")) and check(found))

    def status(self) -> GangStatus[PodRank]:
        return self._client.status()

    def observer(self) -> Callable[[], GangStatus[PodRank]]:
        dead, quiet = self.spec.silent_nodes, self.pod_options.quiet_heartbeat_seconds
        liveness = Liveness(self._client.node_answers, self.spec.clock.timestamp, dead, quiet_heartbeat_seconds=quiet)
        return lambda: liveness.judge(self.status())

    def is_starting(self, status: GangStatus[PodRank]) -> bool:
        is_in_time = any(rank.pod for rank in status.ranks) and self.spec.clock.timestamp() < self._start_deadline
        return is_in_time or all(rank.is_up and rank.has_a_live_sidecar for rank in status.ranks)

    def request_stop(self, grace_seconds: int) -> None:
        self._client.request_stop(grace_seconds)

    def ask_for_stacks(self, request: str) -> None:
        self._client.ask_for_stacks(request)

    def unstored_telemetry(self) -> list[bytes]:
        ranks = self.status().ranks if self.manifests.pods.relays_files else ()
        pods = [rank.pod["metadata"]["name"] for rank in ranks if rank.pod and rank.is_training]
        return list(parallel_map(self._client.telemetry_of, pods))

    def size_of_results(self, rank: PodRank) -> int:
        assert rank.pod is not None
        return self._client.size_of_results(rank.pod["metadata"]["name"])

    def ask_to_save_again(self, request: str) -> None:
        self._client.ask_to_save_again(request)

    def download_results(self, rank: PodRank, unpack: Callable[[IO[bytes]], None]) -> list[str]:
        assert rank.pod is not None
        return self._client.download_results(rank.pod["metadata"]["name"], unpack)

    def release(self) -> None:
        self._client.release()

    def remove(self, status: GangStatus[PodRank]) -> None:
        self._client.remove(status)
        if self.spec.step:
            self._client.delete_prerequisites()

    def image_digest(self) -> str | None:
        if not self.scale_up_policy:  # so there are no placeholders, and no image is pulled
            return None
        with suppress(UnreachableError):
            return super().image_digest() or digest_in(self._client.placeholders(), self.pod_options.train_image)
        return None

    def holds_nodes(self) -> bool:
        return self._client.step_holds_a_node()

    def clear(self) -> None:
        super().clear()
        self.stop_awaiting()

    @property
    def can_be_half_placed(self) -> bool:
        return bool(self.scale_up_policy) and self.spec.job.num_nodes > 1 and not self._requests

    def stop_awaiting(self) -> None:
        self._client.evict_placeholders()
        if self._requests:
            self._requests.withdraw()

    def live_log(self, rank: int) -> LiveLog | None:
        found = self.status().ranks[rank]
        if not (found.pod and found.report and found.has_a_live_sidecar):
            return None
        read = partial(read_log, self.api, self.pod_options, found.pod["metadata"]["name"])
        return LiveLog(found.report.done_saving, read)

    @property
    def checkpoint_archive(self) -> Path | None:
        place = Path(layout_of(self.spec).attempts_transit(self.spec.attempt), CHECKPOINT_ARCHIVE.name)
        return place if self.manifests.pods.relays_files else None

    @property
    def _start_deadline(self) -> float:
        return (self.spec.started or self.spec.clock.now()).timestamp() + self.pod_options.start_timeout_seconds


def _through_an_outage(are_ready: Callable[[], bool], clock: Clock, deadline: float) -> bool:
    try:
        return are_ready()
    except UnreachableError as error:
        if not is_transient(error) or clock.timestamp() > deadline:
            raise
        return False


def _log_limits(pod: KubernetesObject) -> None:
    scripts = (each for each in pod["spec"]["containers"] if each["name"] == TRAIN_CONTAINER)
    limits = next(scripts).get("resources", {}).get("limits", {})
    if held_to := " and ".join(f"{limits[name]} of {name}" for name in ("cpu", "memory") if name in limits):
        log.info("The script is limited to %s. Under a namespace's rules, `cpus` and `memory` raise that.", held_to)
