"""
Tells a dead node within seconds, where Kubernetes takes minutes. It takes two witnesses: the rank's pulse has stopped,
and its kubelet does not answer. Either alone can be a busy machine or a hiccup of the control plane.
"""

import threading
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

from mayfly.gang.pod.protocol import pulse_seconds
from mayfly.gang.status import GangStatus, Rank

_PULSES_UNTIL_A_DOUBT = 2.5
_SECONDS_TO_ANSWER = 4
_SECONDS_BEFORE_A_FIRST_PULSE = 90  # a new node's kubelet may not be reachable yet
# The pods' way to the API, and the API's way to the nodes, may be down while ours works.
_SECONDS_IF_ALL_ARE_SILENT = 30
_SECONDS_AFTER_AN_OUTAGE = 60


@dataclass
class _Signs:
    pulse: float | None
    heard_at: float
    asked_at: float | None = None  # of the question that is still unanswered
    answered_at: float = float("-inf")
    is_being_asked: bool = False


def _in_a_thread(work: Callable[[], None]) -> None:
    threading.Thread(target=work, daemon=True).start()


@dataclass
class Liveness:
    node_answers: Callable[[str], bool]  # given a pod's name. For a dead node it may take long.
    clock: Callable[[], float]
    known_dead: Collection[str] = ()
    in_the_background: Callable[[Callable[[], None]], None] = _in_a_thread

    def __post_init__(self) -> None:
        self._signs: dict[int, _Signs] = {}
        self._had_a_pod: set[int] = set()
        self._not_before = float("-inf")
        self._size = 1

    def note_an_outage(self) -> None:
        self._not_before = self.clock() + _SECONDS_AFTER_AN_OUTAGE

    def judge(self, status: GangStatus) -> GangStatus:
        self._size = len(status.ranks)
        self._had_a_pod |= {rank.number for rank in status.ranks if rank.pod}
        expected = [rank for rank in status.ranks if _should_be_heard(rank)]
        silent = {rank.number for rank in expected if self._is_silent(rank)}
        if silent and len(expected) > 1 and all(map(self.is_in_doubt, expected)):
            longest = max(self._seconds_unheard(rank) for rank in expected)
            silent = silent if longest > _SECONDS_IF_ALL_ARE_SILENT * pulse_seconds(self._size) ** 0.5 else set()
        silent |= {rank.number for rank in expected if rank.node in self.known_dead and not self._beats(rank)}
        ranks = [
            replace(rank, is_silent=rank.number in silent, had_a_pod=rank.number in self._had_a_pod)
            for rank in status.ranks
        ]
        return replace(status, ranks=ranks)

    def is_in_doubt(self, rank: Rank) -> bool:
        """Its pulse is overdue, and its node has not spoken for it just now."""
        signs = self._signs.get(rank.number)
        if not signs or not rank.pulse or not _should_be_heard(rank):
            return False
        is_vouched_for = signs.asked_at is None and self.clock() < signs.answered_at + _SECONDS_TO_ANSWER
        return self._seconds_unheard(rank) > _PULSES_UNTIL_A_DOUBT * pulse_seconds(self._size) and not is_vouched_for

    def _beats(self, rank: Rank) -> bool:
        return self._signs[rank.number].answered_at > float("-inf")

    def _seconds_unheard(self, rank: Rank) -> float:
        return self.clock() - self._signs[rank.number].heard_at

    def _is_silent(self, rank: Rank) -> bool:
        now, pulse = self.clock(), rank.pulse.at if rank.pulse else None
        signs = self._signs.get(rank.number)
        if not signs or signs.pulse != pulse:
            signs = self._signs[rank.number] = _Signs(pulse, now, answered_at=now if signs else float("-inf"))
        patience = _PULSES_UNTIL_A_DOUBT * pulse_seconds(self._size) if rank.pulse else _SECONDS_BEFORE_A_FIRST_PULSE
        if now < signs.heard_at + patience:
            return False
        if not signs.is_being_asked and now >= signs.answered_at + patience:
            assert rank.pod is not None
            self._ask(rank.pod["metadata"]["name"], signs)
        return signs.asked_at is not None and now >= max(signs.asked_at + _SECONDS_TO_ANSWER, self._not_before)

    def _ask(self, pod: str, signs: _Signs) -> None:
        def ask() -> None:
            try:
                if self.node_answers(pod):
                    signs.asked_at, signs.answered_at = None, self.clock()
            finally:
                signs.is_being_asked = False

        signs.is_being_asked, signs.asked_at = True, self.clock() if signs.asked_at is None else signs.asked_at
        self.in_the_background(ask)


def _should_be_heard(rank: Rank) -> bool:
    """A sidecar from before pulses reports, and has none."""
    if not (rank.pod and rank.node) or rank.pod["status"].get("phase") in {"Succeeded", "Failed"}:
        return False
    return not rank.report or (rank.pulse is not None and not rank.report.saved)
