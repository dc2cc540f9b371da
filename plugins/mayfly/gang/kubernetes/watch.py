"""Follows a gang of pods."""

import logging
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from mayfly.cluster import Limits
from mayfly.errors import Reason, StorageError, UnreachableError
from mayfly.gang.kubernetes.client import GangClient
from mayfly.gang.kubernetes.liveness import Liveness
from mayfly.gang.kubernetes.machine_checks import MachineChecks
from mayfly.gang.kubernetes.rejections import refusal_in
from mayfly.gang.kubernetes.status import PodRank
from mayfly.gang.log_relay import LogRelay
from mayfly.gang.status import GangStatus
from mayfly.gang.watch import AttemptResult, GangWatch
from mayfly.util.background import BackgroundCall

log = logging.getLogger(__name__)

_SECONDS_FOR_A_KUBELETS_REASON = 10
_SECONDS_FOR_A_FIRST_HEARTBEAT = 60  # from a running sidecar. Also the time for a pod to be created.
_LINES_A_POLL = 2000
_SECONDS_FOR_THE_LOG, _SECONDS_FOR_THE_LAST_LINES = 0.5, 10
_FIRST_LOOK_BACK_SECONDS = 600  # a trigger may start well after its gang


@dataclass
class PodWatch(GangWatch[PodRank]):
    """The watch of a gang of pods. It also sends them the archives that they cannot fetch."""

    gang: GangClient
    echo: LogRelay
    start_deadline: float
    limits: Limits
    stop_grace_seconds: int
    check_cluster: Callable[[], object]  # raises if the target knows that the cluster has ended
    archives_to_send: Sequence[Path] = ()  # to pods that cannot fetch them
    can_wait_for_nodes: bool = False  # False only for nodes on this machine
    machine_is_gone: Callable[[str], bool] | None = None  # given a node's name, if the target can tell
    quiet_heartbeat_seconds: float = 0
    clock: Callable[[], float] = time.time
    has_gpus: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._followed_at = self.clock() - _FIRST_LOOK_BACK_SECONDS
        self._last_line, self._trained_until, self._is_saving = 0, 0.0, False
        self._fetching: tuple[float, BackgroundCall[list[str]]] | None = None  # and when it was asked for
        self._sent_to: set[int] = set()
        self._stuck_since: dict[tuple[int, bool], float] = {}  # by rank, and whether it has a pod
        machines = MachineChecks(self.machine_is_gone, self.clock) if self.machine_is_gone else None
        are_local = not self.can_wait_for_nodes
        self._liveness = Liveness(
            self.gang.node_answers,
            self.clock,
            nodes_are_local=are_local,
            machines=machines,
            quiet_heartbeat_seconds=self.quiet_heartbeat_seconds,
        )

    @property
    def pause(self) -> float:
        """
        The seconds until the next poll, which are fewer just after a script has ended.

        Most last uploads are brief, and the nodes idle until somebody sees their end.
        """
        return super().pause / 6 if self.clock() < self._trained_until + 5 and self._is_saving else super().pause

    def _look(self) -> GangStatus[PodRank]:
        asked_at, status = self.clock(), self.gang.status()
        if self.failure_to_answer:  # no pod can be scheduled or report during an outage
            self.start_deadline += asked_at - self._answered_at
        self._liveness.note_a_lag(self.clock() - asked_at)
        status = self._liveness.judge(status)
        self._is_saving = any(rank.report and rank.report.ended for rank in status.ranks)
        self._trained_until = self._trained_until if self._is_saving else asked_at
        self._send_archives(status)
        return status

    def _note_an_outage(self) -> None:
        self._liveness.note_an_outage()
        self._stuck_since.clear()
        self.check_cluster()

    def _request_stop(self, grace_seconds: int) -> None:
        self.gang.request_stop(grace_seconds)

    def _with_node_faults(self, status: GangStatus[PodRank]) -> GangStatus[PodRank]:
        may_be_a_gpu = status.reason() in {Reason.SCRIPT_FAILED, Reason.STALLED} or status.limit_reason
        if not (self.has_gpus and may_be_a_gpu) or (status.limit and not status.limit_reason):
            return status
        if any(rank.report and rank.report.advice for rank in status.ranks):  # the job's own error is known
            return status
        ranks = [
            replace(x, node_fault=self.gang.fault_of_node(x.pod)) if x.pod and x.pod["spec"].get("nodeName") else x
            for x in status.ranks
        ]
        return replace(status, ranks=ranks)

    def _send_archives(self, status: GangStatus[PodRank]) -> None:
        for rank in status.ranks if self.archives_to_send else ():
            if rank.pod and rank.has_a_live_sidecar and not rank.report and rank.number not in self._sent_to:
                started = self.clock()
                try:
                    for archive in self.archives_to_send:
                        self.gang.send(rank.pod["metadata"]["name"], archive)
                except (StorageError, UnreachableError) as error:
                    log.warning("What rank %d needs to start did not reach it: %s", rank.number, error)
                else:
                    self._sent_to.add(rank.number)
                    self.start_deadline += self.clock() - started  # a slow upload must not count as a late pod

    def _seconds_to_place_the_blame(self, status: GangStatus[PodRank]) -> float:
        if preempted := [rank for rank in status.ranks if rank.was_preempted]:
            return _SECONDS_FOR_A_KUBELETS_REASON * all(rank.may_be_over_its_share for rank in preempted)
        return super()._seconds_to_place_the_blame(status)

    def _result_if_late(self, status: GangStatus[PodRank]) -> AttemptResult | None:
        if cause := self._why_one_will_never_start(status):
            return AttemptResult(cause, had_started=False)
        late = next((rank for rank in status.ranks if not rank.is_up), None)
        if not late or self.clock() <= self.start_deadline:
            return None
        unmounted = late.pod and late.node and self.gang.mount_failure(late.pod["metadata"]["name"])
        lacks_a_node = self.can_wait_for_nodes and any(not rank.node for rank in status.ranks)
        cause = f"rank {late.number} did not start in time: {unmounted or late.why_pending}"
        return AttemptResult(cause, "preemption" if lacks_a_node else None, had_started=False, rank=late.number)

    def _why_one_will_never_start(self, status: GangStatus[PodRank]) -> str | None:
        """Returns why a rank will never start, for the causes that no pod's status shows."""
        stuck = [rank for rank in status.ranks if not rank.is_up and (not rank.pod or rank.has_a_live_sidecar)]
        keys = [(rank.number, bool(rank.pod)) for rank in stuck]
        self._stuck_since = {key: self._stuck_since.get(key, self.clock()) for key in keys}
        for rank, since in zip(stuck, self._stuck_since.values(), strict=True):
            if self.clock() < since + _SECONDS_FOR_A_FIRST_HEARTBEAT:
                continue
            if not rank.pod:
                if refusal := refusal_in(self.gang.why_no_workers() or ""):
                    return f"rank {rank.number} got no pod: {refusal}"
                self._stuck_since[rank.number, False] = self.clock()
                continue
            with suppress(UnreachableError):  # its node may be dying, which Liveness decides
                if complaint := self.gang.sidecars_complaint(rank.pod["metadata"]["name"]):
                    return (
                        f"rank {rank.number} cannot report: the cluster's API at {complaint}\nIf a NetworkPolicy "
                        "denies the pods that, open the four flows that docs/guides/kubernetes.md lists."
                    )
            self._stuck_since[rank.number, True] = self.clock()
        return None

    def _follow(self, status: GangStatus[PodRank]) -> None:
        leader = status.ranks[0]
        if not (leader.pod and leader.report):
            return
        if leader.is_silent or self._liveness.is_in_doubt(leader):  # asking a dead node hangs
            return
        if self._fetching is None or leader.report.ended:
            seconds = int(self.clock() - self._followed_at) + 5
            fetch = partial(self.gang.echoed_output, leader.pod["metadata"]["name"], seconds, _LINES_A_POLL)
            self._fetching = self.clock(), BackgroundCall(fetch)
        # A node that has died just now never answers, and waiting for it would put off the restart.
        asked_at, answer = self._fetching
        if not answer.ends_within(_SECONDS_FOR_THE_LAST_LINES if leader.report.ended else _SECONDS_FOR_THE_LOG):
            return
        self._fetching = None
        echoed, self._followed_at = answer.result(), asked_at
        numbered = (line.partition(" ") for line in echoed)
        new = [
            (int(number), text) for number, _, text in numbered if number.isdecimal() and int(number) > self._last_line
        ]
        self._last_line = new[-1][0] if new else self._last_line
        lines = (text for _, text in new)
        self.echo.pass_on(lines, after_a_gap=len(new) == _LINES_A_POLL, are_the_last=leader.report.ended)
