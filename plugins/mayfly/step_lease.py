"""The record of a named step or of one trial, and the run's lease as that step sees it."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any, Literal

from pydantic import BaseModel

from mayfly.causes import Cause
from mayfly.cluster import Cluster
from mayfly.job.matrix import variables_text
from mayfly.job.steps import JobStep
from mayfly.lease import Lease, Phase
from mayfly.mount_source import MountSource
from mayfly.names import StepKey
from mayfly.records import Record
from mayfly.step import Step
from mayfly.step_state import StepState

Refusal = Literal["capacity", "quota", "image", "launch", "other"]


class NodeRequest(BaseModel):
    """
    One request for a gang's nodes. It is stored, since a worker makes it and the triggerer may wait for the answer.

    :param cluster: The name of the cluster that is asked.
    :param is_new: Whether this step has had no nodes on that cluster yet.
    :param not_before: When to ask, if there is to be a pause first.
    :param is_behind_others: Whether other trials had nodes when it was made, so that some will become free.
    :param is_met: Whether the nodes have come.
    :param refusal: Why they have not, by kind.
    :param message: The same in words.
    """

    cluster: str
    is_new: bool = False
    not_before: datetime | None = None
    is_behind_others: bool = False
    is_met: bool = False
    refusal: Refusal | None = None
    message: str = ""

    @property
    def is_open(self) -> bool:
        return not (self.is_met or self.refusal)


class StepRecord(Record):
    """
    The stored state of one named step or one trial. Each has its own, so that trials do not queue for one lock.

    :param step: Its attempts and results.
    :param phases: Its `train` and `collect`.
    :param inputs: The sources of its `file_mounts`, once it has begun.
    :param request: Its latest request for nodes.
    :param cluster: The name of the cluster on which it last got nodes.
    :param closed_attempt: The last attempt whose gang has been saved and removed.
    :param cost: Its nodes' cost, with its share of the rest of the cluster.
    :param resumes: The run whose checkpoint it starts from.
    :param kept_from: The run that did its work, if this one has only copied the results.
    :param is_finalized: Whether its checkpoints are plain files, and what only a live step needs is deleted.
    """

    step: Step = Step()
    phases: dict[str, Phase] = {}
    inputs: dict[str, MountSource] | None = None
    request: NodeRequest | None = None
    cluster: str | None = None
    closed_attempt: int = 0
    cost: float = 0.0
    resumes: str | None = None
    kept_from: str | None = None
    ended: datetime | None = None
    causes: list[Cause] = []
    is_finalized: bool = False


class StepLease(Lease):
    """
    A run's lease as one named step or trial sees it: as that of a job without steps.

    The clusters and whatever stops the run are the run's, and cannot be changed here. The job, the attempts, the phases
    and the outcome are the step's own. Only `record` is stored.

    :param whole: The run's lease.
    :param address: Which step and trial this is.
    :param record: What is stored of it.
    """

    whole: Lease
    address: StepKey
    record: StepRecord

    @classmethod
    def of(cls, whole: Lease, key: StepKey, record: StepRecord) -> "StepLease":
        step, state = whole.job.step_named(key.step), whole.steps[key.step]
        causes = record.causes if record.ended else whole.causes  # a run can end without concluding its steps
        has_ended = bool(record.ended or whole.outcome)
        own: dict[str, Any] = {
            "job": whole.job.of_step(step, key.trial),
            "clusters": [each.for_step(key.step) for each in whole.clusters],
            "origin": whole.origin.model_copy(update={"resumes": record.resumes}),
            "step": record.step,
            "steps": {},
            "phases": record.phases,
            "workdir_sha256": state.workdir_sha256,
            "inputs": state.inputs if record.inputs is None else record.inputs,
            "keep": None if step.matrix else whole.keep,  # a trial's pods would hold up the next trial
            "ending": whole.ending or "collect" in record.phases,
            "ended": record.ended or whole.ended,
            "outcome": ("success" if record.ended and not causes else "failed") if has_ended else None,
            "cause": "\n".join(each.text for each in causes) or None,
            "coded_causes": causes,
            "closed": bool(record.ended) or whole.closed,
        }
        return cls.model_construct(**dict(whole) | own, whole=whole, address=key, record=record)

    @property
    def step_key(self) -> StepKey:
        return self.address

    @property
    def definition(self) -> JobStep:
        return self.whole.job.step_named(self.address.step)

    @property
    def state(self) -> StepState:
        return self.whole.steps[self.address.step]

    @property
    def number(self) -> int:
        """The trial's number, which is 0 for a step that is not a sweep."""
        return self.address.trial or 0

    @property
    def variables(self) -> dict[str, str]:
        return self.definition.variables(self.address.trial)

    @property
    def label(self) -> str:
        """The step's name, or the trial's number and variables."""
        return self.address.step if self.address.trial is None else f"trial {self.number} ({self._variables_text})"

    @property
    def _variables_text(self) -> str:
        text = " ".join(variables_text(self.variables).split())
        return text if len(text) <= 100 else f"{text[:97]}..."

    @property
    def started(self) -> datetime | None:
        return self.phases["train"].started if "train" in self.phases else None

    @property
    def cost(self) -> float | None:
        if self.whole.cost is None:
            return None
        return self.record.cost + sum(each.cost_of_a_holder(self.address.step, self.number) for each in self.clusters)

    def cost_between(self, start: datetime, end: datetime) -> float:
        return sum(each.hours(start, end) * each.price_for_a_gang(self.address.step) for each in self.clusters)

    @property
    def usable_cluster(self) -> Cluster | None:
        """The ready cluster, unless it has been given up."""
        return cluster if (cluster := self.ready_cluster) and not cluster.failure else None

    @property
    def is_displaced(self) -> bool:
        """Whether another trial has given up the cluster on which this one's attempt was begun."""
        cluster = self.usable_cluster
        return self.step.has_an_open_attempt and self.record.cluster != (cluster and cluster.name)

    # Transitions. Call them inside `LeaseStore.edit_step`.

    def record_start(self, inputs: dict[str, MountSource], resumes: str | None) -> None:
        self.record.inputs, self.record.resumes = inputs, resumes

    def take_over_results(self, earlier: "StepLease", at: datetime) -> None:
        """Records that this step's files are copies of those of an earlier run's, which had succeeded."""
        self.record.step, self.record.kept_from = earlier.step, earlier.record.kept_from or earlier.run
        self.record.step.record_usage(None)  # it was the earlier run's money
        self.record.phases |= {name: Phase(started=at, ended=at) for name in ("train", "collect")}

    def record_request(self, request: NodeRequest | None) -> None:
        self.record.request = request
        if request and request.is_met:
            self.record.cluster = request.cluster

    def close_attempt(self) -> None:
        """Records that the ended attempt's gang is gone. The next asks for nodes anew, unless this one was rejected."""
        self.record.closed_attempt = self.step.attempt
        if self.record.request and not self.record.request.refusal:
            self.record.request = None

    def add_cost(self, usd: float) -> None:
        self.record.cost += usd

    def mark_finalized(self) -> None:
        self.record.is_finalized = True

    def conclude(self, causes: Sequence[Cause], at: datetime) -> None:
        """Sets the step's outcome, which is final."""
        if not self.record.ended:
            self.record.ended, self.record.causes, self.record.request = at, list(causes), None
