"""What run.json says about each named step and trial. The format is public."""

from collections.abc import Sequence
from datetime import datetime
from typing import Literal, Self

from pydantic import BaseModel

from mayfly.job.matrix import Best
from mayfly.lease import Lease
from mayfly.lifecycle.pipeline import ranking
from mayfly.metrics.curves import STEP_NAMES
from mayfly.provenance import masked
from mayfly.records import MetricValue, now
from mayfly.state.leases import LeaseStore
from mayfly.step import GateCheck
from mayfly.step_lease import StepLease
from mayfly.storage.run_storage import layout_of
from mayfly.usage import Usage

_METRICS_IN_A_TABLE = 3
Outcome = Literal["success", "failed", "running", "pending", "skipped"]


class _Work(BaseModel):
    """What a step and a trial have in common."""

    outcome: Outcome
    cause: str | None
    reason: str | None
    variables: dict[str, str]
    metrics: dict[str, MetricValue]
    gate: list[GateCheck]
    attempts: int
    started: datetime | None
    ended: datetime | None
    seconds: float | None
    estimated_cost_usd: float | None
    location: str
    kept_from: str | None  # the resumed run that did the work
    usage: Usage | None = None

    @classmethod
    def _of(cls, lease: StepLease, **more: object) -> Self:
        began, is_over = (
            lease.started,
            bool(lease.whole.outcome or lease.state.outcome or lease.whole.has_ended("train")),
        )
        own = {
            "outcome": (lease.outcome or "running") if began else "skipped" if is_over else "pending",
            "cause": lease.cause if began else None,
            "reason": lease.reason if began else None,
            "metrics": lease.step.metrics,
            "gate": lease.step.gate,
            "attempts": len(lease.step.attempts),
            **_times(began, lease.ended),
            "estimated_cost_usd": _rounded([lease.cost]),
            "location": layout_of(lease).root,
            "kept_from": lease.record.kept_from,
            "usage": lease.step.usage,
        }
        return cls.model_validate(own | more)


class TrialSummary(_Work):
    """One trial. Its `variables` are those of the matrix, and `rank` is 1 for the best."""

    trial: int
    rank: int | None


class StepSummary(_Work):
    """One named step. Its `variables` are its `envs`. A sweep has the metrics and the gate of its best trial."""

    name: str
    best: Best | None = None
    best_trial: int | None = None
    trials: list[TrialSummary] = []

    @property
    def variable_names(self) -> list[str]:
        return list({name: None for each in self.trials for name in each.variables})

    @property
    def main_metrics(self) -> list[str]:
        """The few metrics that a table has room for, beginning with those that the step is judged by."""
        parts: Sequence[_Work] = self.trials or [self]
        judged = [*([self.best.metric] if self.best else []), *(check.metric for each in parts for check in each.gate)]
        others = (name for each in parts for name in each.metrics if name not in STEP_NAMES)
        return list(dict.fromkeys([*judged, *others]))[:_METRICS_IN_A_TABLE]

    @property
    def ranked(self) -> list[TrialSummary]:
        """The trials with the best first, and the failed ones last."""
        return sorted(self.trials, key=lambda each: (each.rank or len(self.trials) + 1, each.outcome == "failed"))


def summaries_of(whole: Lease) -> list[StepSummary]:
    return [_summary_of(whole, name, LeaseStore().trials_of(whole, name)) for name in whole.steps]


def _summary_of(whole: Lease, name: str, trials: Sequence[StepLease]) -> StepSummary:
    step, state = whole.job.step_named(name), whole.steps[name]
    named = {"name": name, "variables": masked(whole.job.of_step(step).envs)}
    if not step.matrix:
        return StepSummary._of(trials[0], **named)
    scored = (each for each in ranking.ranked(trials) if ranking.score_of(each) is not None)
    ranks = {each.number: rank for rank, each in enumerate(scored, 1)}
    causes = state.causes if state.outcome else whole.causes
    own: dict[str, object] = {
        "best": step.best,
        "best_trial": state.best,
        "trials": [
            TrialSummary._of(x, trial=x.number, variables=x.variables, rank=ranks.get(x.number)) for x in trials
        ],
        "attempts": sum(len(each.step.attempts) for each in trials),
        "estimated_cost_usd": _rounded([each.cost for each in trials]),
        "location": layout_of(trials[0]).root.rpartition("/")[0],
        "kept_from": None,
        "usage": None,
    }
    if state.best is None:
        own |= {"metrics": {}, "gate": []}
    if state.started:
        own |= _times(state.started, state.ended or whole.ended)
        own["outcome"] = state.outcome or ("failed" if whole.outcome else "running")
        own |= {"cause": "\n".join(x.text for x in causes) or None, "reason": causes[0].reason if causes else None}
    return StepSummary._of(trials[state.best or 0], **named, **own)


def _times(started: datetime | None, ended: datetime | None) -> dict[str, object]:
    seconds = round(((ended or now()) - started).total_seconds(), 1) if started else None
    return {"started": started, "ended": started and ended, "seconds": seconds}


def _rounded(costs: Sequence[float | None]) -> float | None:
    return None if None in costs else round(sum(filter(None, costs)), 4)
