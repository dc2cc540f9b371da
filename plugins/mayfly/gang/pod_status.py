"""What its pod says about a rank."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mayfly.gang.pod.protocol import pulses_on, reports_on
from mayfly.gang.pods import SIDECAR_CONTAINER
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
_OVER_ITS_SHARE = re.compile("exceed|low on resource")  # the kubelet's evictions, which the next attempt would repeat
_ENDED_WITH_ITS_NODE = {"Unknown", "ContainerStatusUnknown"}


@dataclass(frozen=True)
class PodRank(Rank):
    pod: Pod | None = None
    had_a_pod: bool = False

    @property
    def node(self) -> str | None:
        return self.pod.get("spec", {}).get("nodeName") if self.pod else None

    @property
    def was_preempted(self) -> bool:
        report, status = self.report, self.pod["status"] if self.pod else {}
        if self.succeeded or _OVER_ITS_SHARE.search(status.get("message", "")):
            return False
        if report and (report.preempted or report.done_saving):
            return report.preempted
        endings = {each["state"].get("terminated", {}).get("reason") for each in self._containers}
        return self._was_taken_away or bool(endings & _ENDED_WITH_ITS_NODE)

    @property
    def may_be_over_its_share(self) -> bool:
        """Its kubelet has ended it, and says why only once its containers are gone."""
        is_leaving = self.report and self.report.preempted and not self.report.held
        return bool(is_leaving and not self._was_taken_away and self.has_a_live_sidecar)

    @property
    def _was_taken_away(self) -> bool:
        if not self.pod:
            return bool(self.report or self.pulse or self.had_a_pod)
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
    def _containers(self) -> list[Mapping[str, Any]]:
        return containers_of(self.pod) if self.pod else []

    def _why_lost(self) -> str | None:
        saved = self.report and self.report.saved
        if not self.pod:
            return "its pod is gone" if self._was_taken_away else None
        if self.is_silent:
            return f"its node {self.node} has stopped answering"
        if self._was_taken_away or (self.report and self.report.preempted):
            return self.pod["status"].get("message") or "its pod was deleted or evicted"
        for container in self._containers:
            waiting, ended = container["state"].get("waiting", {}), container["state"].get("terminated")
            if waiting.get("reason") in _WILL_NOT_START:
                said = container.get("lastState", {}).get("terminated", {}).get("message") or waiting.get("message")
                return f"its container `{container['name']}` cannot start ({waiting['reason']}): {said}"
            if ended and not saved and container["name"] != SIDECAR_CONTAINER and _ends_the_rank(container):
                said = ended.get("message", "")
                return f"its container ended ({ended.get('reason')}, code {ended['exitCode']}) {said}".strip()
        return None


def status_of(size: int, board: Mapping[str, str] | None, pods: Sequence[Pod]) -> GangStatus[PodRank]:
    reports, pulses = reports_on(board or {}), pulses_on(board or {})
    by_rank = {int(pod["metadata"].get("annotations", {}).get(_INDEX, -1)) + 1: pod for pod in pods}
    ranks = [PodRank(each, reports.get(each), pulses.get(each), pod=by_rank.get(each)) for each in range(size)]
    return GangStatus(ranks, board is not None)


def containers_of(pod: Pod) -> list[Mapping[str, Any]]:
    return [*pod["status"].get("initContainerStatuses", []), *pod["status"].get("containerStatuses", [])]


def _ends_the_rank(ended: Mapping[str, Any]) -> bool:
    """Init containers, and those of a `pod_config`, may end well."""
    return bool(ended["name"] == TRAIN_CONTAINER or ended["state"]["terminated"]["exitCode"])
