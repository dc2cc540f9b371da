"""What the board and the pods say about the gang, and the cause when it has failed."""

import signal
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mayfly.gang.pod.protocol import Report, reports_on
from mayfly.gang.pods import SIDECAR_CONTAINER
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
_RANKS_EXPLAINED = 4


@dataclass(frozen=True)
class Rank:
    number: int
    report: Report | None
    pod: Pod | None

    @property
    def succeeded(self) -> bool:
        return bool(self.report and (self.report.saved or self.report.held) and not self.report.script_failed)

    @property
    def has_a_live_sidecar(self) -> bool:
        return any(each["name"] == SIDECAR_CONTAINER and "running" in each["state"] for each in self._containers)

    @property
    def is_training(self) -> bool:
        return bool(self.report and not self.report.ended and self.has_a_live_sidecar)

    @property
    def is_saving_or_yet_to(self) -> bool:
        return bool(self.report and not self.report.done_saving and self.has_a_live_sidecar)

    @property
    def why_pending(self) -> str:
        if not self.pod:
            return "its pod was never created"
        conditions = [each for each in self.pod["status"].get("conditions", []) if each["status"] == "False"]
        reasons = [each["state"]["waiting"].get("message") for each in self._containers if "waiting" in each["state"]]
        reasons += [each.get("message") for each in conditions]
        return next(filter(None, reasons), "its sidecar has not reported")

    def own_failure(self) -> str | None:
        """None also for a rank that was stopped only because another had failed."""
        report = self.report
        if report and report.error:
            return _with_last_lines(f"rank {self.number} {report.error}", report)
        if report and report.script_failed and not report.stopped:
            return _with_last_lines(f"rank {self.number} failed: `{report.step}` {_exit(report.exit_code)}", report)
        if not self.succeeded and (trouble := self._pod_trouble()):
            return f"rank {self.number} was lost: {trouble}."
        return None

    @property
    def _containers(self) -> list[Mapping[str, Any]]:
        return containers_of(self.pod) if self.pod else []

    def _pod_trouble(self) -> str | None:
        saved = self.report and self.report.saved
        if not self.pod:
            return "its pod is gone" if self.report else None
        status = self.pod["status"]
        if "deletionTimestamp" in self.pod["metadata"] or status.get("reason"):
            return status.get("message") or "its pod was deleted or evicted"
        for container in self._containers:
            waiting, ended = container["state"].get("waiting", {}), container["state"].get("terminated")
            if waiting.get("reason") in _WILL_NOT_START:
                said = container.get("lastState", {}).get("terminated", {}).get("message") or waiting.get("message")
                return f"its container `{container['name']}` cannot start ({waiting['reason']}): {said}"
            if ended and not saved and container["name"] != SIDECAR_CONTAINER and _ends_the_rank(container):
                said = ended.get("message", "")
                return f"its container ended ({ended.get('reason')}, code {ended['exitCode']}) {said}".strip()
        return None


@dataclass(frozen=True)
class GangStatus:
    ranks: Sequence[Rank]
    has_a_board: bool = True

    @classmethod
    def of(cls, size: int, board: Mapping[str, str] | None, pods: Sequence[Pod]) -> "GangStatus":
        reports = reports_on(board or {})
        by_rank = {int(pod["metadata"].get("annotations", {}).get(_INDEX, -1)) + 1: pod for pod in pods}
        return cls(
            [Rank(number, reports.get(number), by_rank.get(number)) for number in range(size)], board is not None
        )

    @property
    def started(self) -> bool:
        return all(rank.report for rank in self.ranks)

    @property
    def succeeded(self) -> bool:
        return all(rank.succeeded for rank in self.ranks)

    def cause(self) -> str | None:
        """Why the gang has failed, the earliest failure first: later ones are often its echo."""
        for rank in self.ranks:
            if rank.report and rank.report.stopped and rank.report.limit:
                return rank.report.limit
        by_time = sorted(self.ranks, key=lambda rank: (rank.report and rank.report.ended_at) or 0)
        if failures := [failure for rank in by_time if (failure := rank.own_failure())]:
            more = len(failures) - _RANKS_EXPLAINED
            return "\nThen ".join(failures[:_RANKS_EXPLAINED]) + (
                f"\nAnd {more} more: see their logs." if more > 0 else ""
            )
        reports = {rank.number: rank.report for rank in by_time if rank.report}
        if stopped := [number for number, report in reports.items() if report.stopped]:
            return f"rank {stopped[0]} was stopped before its script had ended."
        # A failed upload stops nobody: the other ranks' work may still be worth something.
        if self.started and all(report.done_saving for report in reports.values()):
            for number, report in sorted(reports.items()):
                if report.save_error:
                    return f"the final upload of rank {number} failed: {report.save_error}"
        return None


def containers_of(pod: Pod) -> list[Mapping[str, Any]]:
    return [*pod["status"].get("initContainerStatuses", []), *pod["status"].get("containerStatuses", [])]


def _ends_the_rank(ended: Mapping[str, Any]) -> bool:
    """Init containers, and those of a `pod_config`, may end well."""
    return bool(ended["name"] == TRAIN_CONTAINER or ended["state"]["terminated"]["exitCode"])


def _exit(code: int | None) -> str:
    if code is not None and code - 128 in set(signal.Signals):
        return f"exited with code {code} ({signal.Signals(code - 128).name})"
    return f"exited with code {code}"


def _with_last_lines(headline: str, report: Report) -> str:
    if not report.last_lines:
        return f"{headline}."
    return "\n".join([f"{headline}. Its last lines:", *(f"  | {line}" for line in report.last_lines)])
