"""Derives a rank's status from its pod."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

from mayfly.agent.protocol import heartbeats_in, stacks_in, statuses_in
from mayfly.gang.kubernetes.pod_security import IN_PLACE_OF_ROOT
from mayfly.gang.kubernetes.pods import SIDECAR_CONTAINER
from mayfly.gang.status import GangStatus, Rank
from mayfly.job.pod_config import TRAIN_CONTAINER

Pod = Mapping[str, Any]

_INDEX = "batch.kubernetes.io/job-completion-index"
_WILL_NOT_START = {
    "CrashLoopBackOff",
    "CreateContainerConfigError",
    "ErrImageNeverPull",
    "ImagePullBackOff",
    "InvalidImageName",
}
# From two of the kubelet's eviction messages. It evicts the pods most above their request, whoever filled the node.
_OVER_ITS_LIMIT, _NODE_PRESSURE = "exceed", "low on resource"
_RESTARTS_OF_A_CRASH_LOOP = 2  # at its third start the sidecar stops the script, and stores what it can
_LASTING = timedelta(minutes=10)  # after which the kubelet forgets a container's crashes too
_ENDED_WITH_ITS_NODE = {"Unknown", "ContainerStatusUnknown"}


@dataclass(frozen=True)
class PodRank(Rank):
    """The status of a rank that runs as a pod."""

    pod: Pod | None = None
    had_a_pod: bool = False
    shares_its_node: bool = False

    @property
    def node(self) -> str | None:
        return self.pod.get("spec", {}).get("nodeName") if self.pod else None

    @property
    def was_preempted(self) -> bool:
        report, said = self.report, self.pod["status"].get("message", "") if self.pod else ""
        if not self.succeeded and _NODE_PRESSURE in said:
            # On a node of its own the next attempt would repeat it. For disk, the pod that uses most goes first.
            return self.shares_its_node and not re.search(f"{_NODE_PRESSURE}: (ephemeral-storage|inodes)", said)
        if self.succeeded or _OVER_ITS_LIMIT in said:
            return False
        if report and (report.preempted or report.done_saving):
            return report.preempted
        end_reasons = {each["state"].get("terminated", {}).get("reason") for each in self._containers}
        return self._was_taken_away or bool(end_reasons & _ENDED_WITH_ITS_NODE)

    def own_failure(self) -> str | None:
        failure, report = super().own_failure(), self.report
        user = self.pod["metadata"].get("annotations", {}).get(IN_PLACE_OF_ROOT) if self.pod else None
        if self.hardware_fault or not (
            failure and user and report and report.exit_code and not report.stopped and not report.error
        ):
            return failure
        return (
            f"{failure}\nThe namespace's Pod Security Standard, or a policy like it, allows no root, so this ran as "
            f"user {user}. If it needs root, as apt-get does, build that into the image."
        )

    @property
    def may_be_over_its_share(self) -> bool:
        """
        Whether the kubelet may be evicting the pod for its own use of resources.

        The kubelet has stopped it, and says why only once its containers are gone.
        """
        is_leaving = self.report and self.report.preempted and not self.report.held
        return bool(is_leaving and not self._was_taken_away and self.has_a_live_sidecar)

    @property
    def _was_taken_away(self) -> bool:
        if not self.pod:
            return bool(self.report or self.heartbeat or self.had_a_pod)
        return self.is_silent or "deletionTimestamp" in self.pod["metadata"] or bool(self.pod["status"].get("reason"))

    @property
    def has_a_live_sidecar(self) -> bool:
        runs = any(each["name"] == SIDECAR_CONTAINER and "running" in each["state"] for each in self._containers)
        return runs and not self.is_silent

    @property
    def why_pending(self) -> str:
        if not self.pod:
            return "its pod was never created"
        conditions = [each for each in self.pod["status"].get("conditions", []) if each["status"] == "False"]
        reasons = [each["state"]["waiting"].get("message") for each in self._containers if "waiting" in each["state"]]
        reasons += [each.get("message") for each in conditions]
        return next(filter(None, reasons), "its sidecar has not reported")

    @property
    def _has_ended(self) -> bool:
        """Whether the script's container has ended, after which the kubelet stops the sidecar."""
        return any(each["name"] == TRAIN_CONTAINER and "terminated" in each["state"] for each in self._containers)

    @property
    def _containers(self) -> list[Mapping[str, Any]]:
        return containers_of(self.pod) if self.pod else []

    def _why_lost(self) -> str | None:
        saved = self.report and self.report.saved
        if not self.pod:
            return "its pod is gone" if self._was_taken_away else None
        if self.is_silent:
            return f"its node {self.node} has stopped answering"
        if self._was_taken_away or (self.report and self.report.preempted):
            said = self.pod["status"].get("message") or "its pod was deleted or evicted"
            advice = " Set `memory` to what it needs, so that other pods go first" if self.shares_its_node else ""
            return f"{said.strip()}{advice * (f'{_NODE_PRESSURE}: memory' in said)}"
        for container in self._containers:
            waiting, ended = container["state"].get("waiting", {}), container["state"].get("terminated")
            is_the_sidecar = container["name"] == SIDECAR_CONTAINER
            if is_the_sidecar and not saved and not self._has_ended and (crash := _last_of_many_crashes(container)):
                said = crash.get("message", "").strip().rpartition("\n")[2]
                return f"its sidecar keeps crashing ({crash.get('reason')}, code {crash['exitCode']}) {said}".strip()
            if waiting.get("reason") in _WILL_NOT_START - ({"CrashLoopBackOff"} if is_the_sidecar else set()):
                said = container.get("lastState", {}).get("terminated", {}).get("message") or waiting.get("message")
                return f"its container `{container['name']}` cannot start ({waiting['reason']}): {said}"
            if ended and not saved and not is_the_sidecar and _ends_the_rank(container):
                said = ended.get("message", "")
                return f"its container ended ({ended.get('reason')}, code {ended['exitCode']}) {said}".strip()
        return None


def status_of(
    size: int, status_store: Mapping[str, str] | None, pods: Sequence[Pod], *, shares_nodes: bool = False
) -> GangStatus[PodRank]:
    reports, heartbeats = statuses_in(status_store or {}), heartbeats_in(status_store or {})
    by_rank = {int(pod["metadata"].get("annotations", {}).get(_INDEX, -1)) + 1: pod for pod in pods}
    stacks = stacks_in(status_store or {})
    ranks = [
        PodRank(
            each,
            reports.get(each),
            heartbeats.get(each),
            stacks=stacks.get(each),
            pod=by_rank.get(each),
            shares_its_node=shares_nodes,
        )
        for each in range(size)
    ]
    return GangStatus(ranks, status_store is not None)


def digest_in(pods: Sequence[Pod], image: str) -> str | None:
    """
    Returns the digest under which one of these pods has pulled the script's image.

    An image that was loaded onto the nodes, as into kind, has an id that no registry knows. That gives None.
    """
    name = image.rpartition("/")[2].partition(":")[0]
    ids = (each.get("imageID", "") for pod in pods for each in containers_of(pod) if each["name"] == TRAIN_CONTAINER)
    found = (re.fullmatch(rf"(?:.*/)?{re.escape(name)}@(sha256:[0-9a-f]{{64}})", each) for each in ids)
    return next((each[1] for each in found if each), None)


def containers_of(pod: Pod) -> list[Mapping[str, Any]]:
    return [*pod["status"].get("initContainerStatuses", []), *pod["status"].get("containerStatuses", [])]


def _last_of_many_crashes(container: Mapping[str, Any]) -> Mapping[str, Any] | None:
    """
    Returns the last crash of a container that is in a crash loop, or None.

    Between two of a sidecar's starts, some kubelets call it terminated and others waiting.
    """
    state, restarts = container["state"], container.get("restartCount", 0)
    crash = state.get("terminated") or container.get("lastState", {}).get("terminated")
    if "running" in state or not crash:
        return None
    if state.get("waiting", {}).get("reason") == "CreateContainerError":  # as on a full disk
        return dict(crash) | {"message": state["waiting"].get("message", "")}
    times = [datetime.fromisoformat(crash[key]) for key in ("startedAt", "finishedAt") if crash.get(key)]
    has_lasted = len(times) == 2 and times[0].year > 1970 and times[1] - times[0] > _LASTING
    return crash if restarts >= _RESTARTS_OF_A_CRASH_LOOP and not has_lasted else None


def _ends_the_rank(ended: Mapping[str, Any]) -> bool:
    """
    Returns whether this container's end is the rank's. Init containers, and those of `pod_config`, may exit with 0.
    """
    return bool(ended["name"] == TRAIN_CONTAINER or ended["state"]["terminated"]["exitCode"])
