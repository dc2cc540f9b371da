"""A step: one gang's work on the run's cluster, with its attempts and results."""

from collections.abc import Iterable
from datetime import datetime, timedelta
from typing import Literal

from pydantic import BaseModel

from mayfly.records import MetricValue
from mayfly.usage import Usage

FailureKind = Literal["preemption", "error"]  # the kinds of failure after which the gang may be restarted

_UNTIL_A_DEAD_NODE_IS_TAINTED = timedelta(seconds=90)


class Attempt(BaseModel):
    """One launch of the gang. It gets an end only when another attempt is to follow it."""

    started: datetime
    resume_from: list[str] | None = None  # the checkpoints' ids, fixed once so that every rank takes the same
    launched: bool = False
    ended: datetime | None = None
    ended_by: FailureKind | None = None
    cause: str | None = None
    had_started: bool = True  # whether every rank had come up
    silent_nodes: list[str] = []
    faulty_nodes: list[str] = []
    resumes_work_until: datetime | None = None  # when the newest of its checkpoints was written


class GateCheck(BaseModel):
    """The result of one of the job's gates."""

    metric: str
    passed: bool
    finding: str


class Step(BaseModel):
    """The attempts of one gang, and what the last of them produced. Change it only through its methods."""

    attempt: int = 1  # the number of the current one
    attempts: dict[int, Attempt] = {}
    manifest_sha256: str | None = None
    awaits_a_join: bool = False  # some artifacts are still in pieces
    metrics: dict[str, MetricValue] = {}  # the last value of each
    gate: list[GateCheck] = []
    usage: Usage | None = None

    @property
    def current(self) -> Attempt | None:
        """The current attempt, or None before the first has begun."""
        return self.attempts.get(self.attempt)

    @property
    def has_an_open_attempt(self) -> bool:
        return bool(self.current and not self.current.ended)

    @property
    def is_restart_due(self) -> bool:
        """Whether the current attempt has ended, and the next has not begun."""
        return bool(self.current and self.current.ended)

    @property
    def is_restarting(self) -> bool:
        """Whether the step is between the end of one attempt and the launch of the next."""
        return self.is_restart_due or bool(self.current and self.attempt > 1 and not self.current.launched)

    @property
    def excluded_nodes(self) -> dict[str, datetime]:
        """The dead nodes that Kubernetes may still consider ready, each with the time until which to avoid it."""
        ends = ((each.silent_nodes, each.ended) for each in self.attempts.values())
        return {node: ended + _UNTIL_A_DEAD_NODE_IS_TAINTED for nodes, ended in ends if ended for node in nodes}

    def begin_attempt(self, at: datetime, *, resumes_a_run: bool) -> Attempt:
        """Returns the open attempt, which is a new one if the last has ended."""
        self.attempt += self.is_restart_due
        attempt = self.attempts.setdefault(self.attempt, Attempt(started=at))
        if self.attempt == 1 and not resumes_a_run:
            attempt.resume_from = []
        return attempt

    def choose_checkpoints(self, ids: list[str], written: datetime | None = None) -> None:
        """Fixes the checkpoints that the open attempt resumes from, of which the newest was `written` then."""
        self.attempts[self.attempt].resume_from, self.attempts[self.attempt].resumes_work_until = ids, written

    def mark_launched(self, at: datetime) -> None:
        self.attempts[self.attempt].launched, self.attempts[self.attempt].started = True, at

    def forget_launch(self) -> None:
        """Lets the open attempt be launched again, after a cluster has rejected it."""
        self.attempts[self.attempt].launched = False

    def end_attempt(
        self, at: datetime, blame: FailureKind | None, cause: str | None, *, silent_nodes: list[str], had_started: bool
    ) -> None:
        """Records that the current attempt has failed, and that another is due."""
        attempt = self.attempts.setdefault(self.attempt, Attempt(started=at, launched=True))
        attempt.ended, attempt.ended_by, attempt.cause = at, blame, cause
        attempt.silent_nodes, attempt.had_started = silent_nodes, had_started

    def record_faulty_nodes(self, nodes: Iterable[str]) -> None:
        self.attempts[self.attempt].faulty_nodes = list(nodes)

    def readmit(self, nodes: Iterable[str]) -> None:
        """Stops excluding nodes that have come back."""
        back = set(nodes)
        for attempt in self.attempts.values():
            attempt.silent_nodes = [each for each in attempt.silent_nodes if each not in back]

    def record_manifest(self, sha256: str, *, awaits_a_join: bool) -> None:
        self.manifest_sha256, self.awaits_a_join = sha256, awaits_a_join

    def mark_joined(self) -> None:
        self.awaits_a_join = False

    def record_metrics(self, metrics: dict[str, MetricValue]) -> None:
        self.metrics = metrics

    def record_gate(self, checks: list[GateCheck]) -> None:
        self.gate = checks

    def record_usage(self, usage: Usage | None) -> None:
        self.usage = usage

    def take_results_of(self, judged: "Step") -> None:
        """Copies what the verdict has found out on its own copy of this step."""
        self.metrics, self.gate, self.awaits_a_join = judged.metrics, judged.gate, judged.awaits_a_join
        self.manifest_sha256, self.usage = judged.manifest_sha256, judged.usage
