"""What the board and the pods say about the gang, and the cause when it has failed."""

import re
import signal
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Literal

from mayfly.durations import duration_text
from mayfly.gang.pod.protocol import Pulse, Report, pulses_on, reports_on
from mayfly.gang.pods import SIDECAR_CONTAINER
from mayfly.job.pod_config import TRAIN_CONTAINER

Pod = Mapping[str, Any]
Blame = Literal["preemption", "error"]  # the failures that another attempt may get past

_INDEX = "batch.kubernetes.io/job-completion-index"
_WILL_NOT_START = {
    "CrashLoopBackOff",
    "CreateContainerConfigError",
    "ErrImageNeverPull",
    "ImagePullBackOff",
    "InvalidImageName",
}
_RANKS_EXPLAINED = 4
_OVER_ITS_SHARE = re.compile("exceed|low on resource")  # the kubelet's evictions, which the next attempt would repeat
_ENDED_WITH_ITS_NODE = {"Unknown", "ContainerStatusUnknown"}


@dataclass(frozen=True)
class Rank:
    number: int
    report: Report | None
    pod: Pod | None
    pulse: Pulse | None = None
    is_silent: bool = False  # and so is its node
    had_a_pod: bool = False

    @property
    def node(self) -> str | None:
        return self.pod.get("spec", {}).get("nodeName") if self.pod else None

    @property
    def succeeded(self) -> bool:
        """Files that it could not store are for `collect` to fetch."""
        return bool(self.report and self.report.done_saving and not self.report.script_failed)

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
    def is_up(self) -> bool:
        """Its sidecar may still be fetching data, which takes as long as it takes."""
        return bool(self.report or self.pulse)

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
            return f"rank {self.number} was lost: {trouble.removesuffix('.')}."
        return None

    @property
    def _containers(self) -> list[Mapping[str, Any]]:
        return containers_of(self.pod) if self.pod else []

    def _pod_trouble(self) -> str | None:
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


@dataclass(frozen=True)
class GangStatus:
    ranks: Sequence[Rank]
    has_a_board: bool = True

    @classmethod
    def of(cls, size: int, board: Mapping[str, str] | None, pods: Sequence[Pod]) -> "GangStatus":
        reports, pulses = reports_on(board or {}), pulses_on(board or {})
        by_rank = {int(pod["metadata"].get("annotations", {}).get(_INDEX, -1)) + 1: pod for pod in pods}
        ranks = [Rank(number, reports.get(number), by_rank.get(number), pulses.get(number)) for number in range(size)]
        return cls(ranks, board is not None)

    @property
    def started(self) -> bool:
        return all(rank.report for rank in self.ranks)

    @property
    def succeeded(self) -> bool:
        return all(rank.succeeded for rank in self.ranks)

    def cause(self) -> str | None:
        """Why the gang has failed, the earliest failure first: later ones are often its echo."""
        if limit := self._limit:
            return limit
        preempted = [rank for rank in self.ranks if rank.was_preempted]
        if not preempted and (stall := self._stall):
            return stall
        by_time = sorted(preempted or self.ranks, key=lambda rank: (rank.report and rank.report.ended_at) or 0)
        if failures := [failure for rank in by_time if (failure := rank.own_failure())]:
            more = len(failures) - _RANKS_EXPLAINED
            return "\nThen ".join(failures[:_RANKS_EXPLAINED]) + (
                f"\nAnd {more} more: see their logs." if more > 0 else ""
            )
        reports = {rank.number: rank.report for rank in by_time if rank.report}
        if stopped := [number for number, report in reports.items() if report.stopped]:
            return f"rank {stopped[0]} was stopped before its script had ended."
        return None

    def blame(self) -> Blame | None:
        """A lost rank makes the others crash, so it outweighs their errors. torchrun's exit code tells nothing."""
        if self._limit:
            return None
        if any(rank.was_preempted for rank in self.ranks):
            return "preemption"
        failed = (rank.report for rank in self.ranks if rank.own_failure())
        return "error" if self._stall or any(report and report.started_at for report in failed) else None

    @property
    def _limit(self) -> str | None:
        return next(
            (rank.report.limit for rank in self.ranks if rank.report and rank.report.stopped and rank.report.limit),
            None,
        )

    @property
    def _stall(self) -> str | None:
        reports = {rank.number: rank.report for rank in self.ranks if rank.report}
        if not (seconds := max((report.stalled_for or 0 for report in reports.values()), default=0)):
            return None
        span = duration_text(timedelta(seconds=seconds))
        headline = f"the job stalled: no rank printed anything or wrote a file for {span} (`stall_timeout`)."
        words = (
            _with_last_lines(
                f"Rank {number} {'was stopped' if report.stopped or not report.ended else 'had ended'}", report
            )
            for number, report in reports.items()
        )
        return "\n".join([headline, *words])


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
