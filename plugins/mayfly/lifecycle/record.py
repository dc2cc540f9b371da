"""run.json and latest.json: what a run says about itself. Both formats are public."""

from datetime import datetime
from operator import not_
from typing import Any, Literal

from pydantic import BaseModel, Field

from mayfly.errors import Reason
from mayfly.job import Placement
from mayfly.job.written import keys_of
from mayfly.lease import Lease
from mayfly.lifecycle.phases import PHASES
from mayfly.lifecycle.step_summary import StepSummary, summaries_of
from mayfly.provenance import GitState, masked
from mayfly.records import MetricValue, NewField, Record
from mayfly.step import GateCheck
from mayfly.storage.run_storage import layout_of
from mayfly.usage import Usage

_OF_ITS_ORIGIN = (
    *("cancelled", "published", "job_file", "envs", "overrides", "gate_waived", "like", "started_by", "git"),
    *("image_digests", "inputs", "mayfly_version"),
)


class InputVersion(BaseModel):
    """Which data one of the `file_mounts` had. `location` is None for an optional source that was missing."""

    location: str | None
    run: str | None
    size: int | None
    version: str | None


class PhaseTime(BaseModel):
    started: datetime
    seconds: float | None  # None while it runs, or if it was killed


class Restart(BaseModel):
    """An attempt that failed and was followed by another."""

    attempt: int  # the one that ended
    ended: datetime
    reason: Literal["preemption", "error"]
    cause: str


class RunRecord(Record):
    """The content of run.json: a run's outcome, times, cost and metrics."""

    additions = (
        NewField(path="reason", default=None, version=1),
        NewField(path="steps", default=[], version=1),
        NewField(path="usage", default=None, version=1),
        *(NewField(path=key, default=None, version=1) for key in _OF_ITS_ORIGIN),
    )

    job: str
    run: str
    outcome: Literal["success", "failed", "running"]
    cause: str | None
    placement: Placement | None
    attempts: int
    started: datetime
    ended: datetime | None
    phases: dict[str, PhaseTime]
    estimated_cost_usd: float | None  # None if the catalog had no price
    location: str
    workdir_sha256: str | None
    dag_id: str
    dag_run_id: str
    restarts: list[Restart] = []
    resumed_from: str | None = None
    metrics: dict[str, MetricValue] = {}
    gate: list[GateCheck] = []
    reason: str | None = None  # the code of the main cause
    steps: list[StepSummary] = Field(default=[], exclude_if=not_)
    usage: Usage | None = None
    # An older Mayfly wrote none of these.
    cancelled: bool | None = None
    published: bool | None = None
    job_file: dict[str, Any] | None = None
    envs: dict[str, str] | None = None
    overrides: dict[str, str] | None = None
    gate_waived: bool | None = None
    like: str | None = None
    started_by: str | None = None
    git: GitState | None = None
    image_digests: dict[str, str] | None = None
    inputs: dict[str, InputVersion] | None = None
    mayfly_version: str | None = None

    @classmethod
    def of(cls, lease: Lease, *, with_steps: bool = True) -> "RunRecord":
        """Returns a run's record. `with_steps` reads the records of its named steps from the state."""
        phases = {name: lease.phases[name] for name in PHASES if name in lease.phases}
        return cls(
            job=lease.job.name,
            run=lease.run,
            outcome=lease.outcome or "running",
            cause=lease.cause,
            reason=lease.reason,
            placement=lease.latest_cluster.placement if lease.latest_cluster else None,
            attempts=lease.step.attempt if "train" in phases and not lease.steps else 0,
            started=lease.created,
            ended=lease.ended,
            phases={name: PhaseTime(started=phase.started, seconds=phase.seconds) for name, phase in phases.items()},
            estimated_cost_usd=None if lease.cost is None else round(lease.cost, 2),
            location=layout_of(lease).root,
            workdir_sha256=lease.workdir_sha256,
            dag_id=lease.owner.dag_id,
            dag_run_id=lease.owner.dag_run_id,
            restarts=[
                Restart(attempt=number, ended=each.ended, reason=each.ended_by, cause=each.cause or "")
                for number, each in lease.step.attempts.items()
                if each.ended and each.ended_by
            ],
            resumed_from=lease.origin.resumes,
            metrics=lease.step.metrics,
            gate=lease.step.gate,
            steps=summaries_of(lease) if with_steps else [],
            usage=lease.step.usage,
            cancelled=lease.reason == Reason.CANCELLED,
            published=lease.outcome == "success" and lease.job.publish,
            job_file=masked(keys_of(lease.job)),
            envs=masked(lease.job.envs),
            overrides=masked(lease.origin.all_overrides),
            **lease.origin.model_dump(include={"gate_waived", "like", "started_by", "git"}),
            image_digests=lease.image_digests,
            inputs={
                path: InputVersion(
                    location=x.location or None, run=x.run, size=x.size, version=x.manifest_sha256 or x.version
                )
                for path, x in lease.all_inputs.items()
            },
            mayfly_version=lease.origin.version,
        )


class Latest(Record):
    """The content of latest.json, which names the job's latest successful run."""

    additions = (NewField(path="steps", default={}, version=1),)

    run: str
    ended: datetime
    metrics: dict[str, MetricValue] = {}
    steps: dict[str, dict[str, MetricValue]] = {}  # the metrics of each named step
