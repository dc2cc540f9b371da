"""The lease: a run's record, written before anything is created. Every later task works from it alone."""

import datetime as dt
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from typing import Literal, cast

from pydantic import BaseModel, Field

from mayfly import names
from mayfly.causes import Cause, causes_in_uncoded
from mayfly.cluster import DEADLINE_LABEL, INSTALLATION_LABEL, RUN_LABEL, Cluster, Limits
from mayfly.errors import Reason, StoppedError
from mayfly.job import Job, Placement, newer_keys
from mayfly.job.units import Duration
from mayfly.mount_source import MountSource
from mayfly.names import RunKey, StepKey
from mayfly.provenance import GitState
from mayfly.records import STORED_UNDER_ALIASES, Json, NewField, NewMapping, NewValue, Record, now
from mayfly.step import Step
from mayfly.step_state import StepState

WORK_PHASES = ("lease", "provision", "train")
# Prefixes a manifest's checksum. A Mayfly that cannot join pieces then sees a mismatch, and does not report success.
_IN_PIECES = "in pieces: "
_KEPT_FROM_OLDER_WRITERS = ("owner.group", "owner.map_index", "origin.date")
_OF_NAMED_STEPS = ("steps", "lost_nodes", "clusters.*.steps", "clusters.*.node_use")
NOTHING_MORE_IS_CREATED = "the run is ending, so nothing more is created. To run it again, clear the lease task."


class Owner(BaseModel):
    """Who started a run, where, and under which Airflow run."""

    user: str
    host: str
    dag_id: str
    dag_run_id: str
    installation: str = ""
    airflow_url: str | None = None  # for the links in alerts
    group: str = ""
    map_index: int = -1

    @property
    def key(self) -> RunKey:
        return RunKey(self.dag_id, self.dag_run_id, self.group, self.map_index)


class Phase(BaseModel):
    """The record of one task's work: when it began, and how it ended."""

    started: datetime
    ended: datetime | None = None
    error: str | None = None
    reason: str | None = None  # the error's code
    rank: int | None = None  # the one that failed first

    @property
    def cause(self) -> Cause | None:
        if not self.error:
            return None
        return (
            Cause(reason=self.reason, text=self.error, rank=self.rank)
            if self.reason
            else Cause.from_uncoded(self.error)
        )

    @property
    def seconds(self) -> float | None:
        return round((self.ended - self.started).total_seconds(), 1) if self.ended else None


class FailoverState(BaseModel):
    """
    How far the failover has got through the placements.

    It is stored because a failover can span tasks, on a target where only the launch asks for nodes.
    """

    after_attempts: int  # how many attempts had ended. The end of another starts a new failover.
    began: datetime
    pause: Duration  # before the next round, which is one pass over the placements
    tried: list[Placement] = []  # in this round


class Origin(BaseModel):
    """How the run was asked for, so that `run --resume` and `run --like` can ask again."""

    job_file: str | None = None
    overrides: dict[str, str] = {}
    target: str | None = None
    resumes: str | None = None  # the run whose checkpoint it starts from
    date: dt.date | None = None  # if it is not the day on which the run was created
    like: str | None = None  # the run that it repeats
    started_by: str | None = None  # a user, or what kind of run it is in Airflow
    version: str | None = None  # of the Mayfly that started it
    git: GitState | None = None
    gate_waived: bool = False  # an override has dropped or changed one of the job's gates
    warnings: list[str] = []
    inherited: dict[str, str] = {}  # the overrides that come with the run that it repeats

    @property
    def all_overrides(self) -> dict[str, str]:
        return self.inherited | self.overrides


class Lease(Record):
    """The record of one run: its owner, caps, clusters, step and outcome. Change it only through its methods."""

    model_config = STORED_UNDER_ALIASES
    # An older reaper leaves the cluster of a newer lease alone, so raise a version here only as a last resort.
    additions = (
        NewField(path="step.awaits_a_join", default=False, version=6),
        NewField(path="phases.*.reason", default=None, version=6),
        NewField(path="phases.*.rank", default=None, version=6),
        NewField(path="cancel_reason", default=None, version=6),
        NewField(path="takeover_reason", default=None, version=6),
        NewField(path="coded_causes", default=[], version=6),
        NewField(path="clusters.*.choices", default=[], version=6),
        NewField(path="clusters.*.unclassified", default=[], version=6),
        # An older reaper would look for a namespace of the run's own, find none, and call the run's pods gone.
        NewField(path="clusters.*.placement.namespace", default=None, version=7),
        NewField(path="owner.group", default="", version=6),
        NewField(path="owner.map_index", default=-1, version=6),
        NewField(path="origin.date", default=None, version=6),
        NewMapping(path="job.schedule", version=6),
        NewField(path="job.stop_grace", default="30s", version=6),
        NewField(path="job.artifacts_from_checkpoints", default=[], version=6, decides_outcome=True),
        NewField(path="job.min_gpu_utilization", default=None, version=6),
        NewField(path="step.usage", default=None, version=6),
        NewField(path="step.attempts.*.faulty_nodes", default=[], version=6),
        NewField(path="step.attempts.*.resumes_work_until", default=None, version=6),
        NewField(path="clusters.*.faulty_nodes", default=[], version=6),
        *(NewField(path=f"origin.{key}", default=None, version=6) for key in ("like", "started_by", "version", "git")),
        NewField(path="origin.gate_waived", default=False, version=6),
        NewField(path="origin.inherited", default={}, version=6),
        NewField(path="origin.warnings", default=[], version=6),
        NewField(path="inputs.*.version", default=None, version=6),
        NewField(path="image_digests", default={}, version=6),
        NewField(path="budget", default=None, version=6),
        # An older reaper would make the run its job's latest.
        NewField(path="job.publish", default=True, version=6, decides_outcome=True),
        NewField(path="job.retention", default=None, version=6),
        NewField(path="job.cpus", default=None, version=6),
        NewField(path="job.memory", default=None, version=6),
        NewField(path="job.accelerators.alternatives", default=[], version=6),
        NewField(path="job.order", default="listed", version=6),
        NewValue(path="job.keep_checkpoints", value="all", substitute=1000, version=6),
        # An older reaper would save no step's work.
        *(NewField(path=f"job.{key}", default=None, version=8) for key in ("matrix", "max_parallel", "best")),
        NewField(path="job.steps", default=[], version=8),
        *(NewField(path=path, default={}, version=8) for path in _OF_NAMED_STEPS),
    )

    version: int = 6  # each earlier one only lacked fields that have defaults
    run: str
    job: Job
    owner: Owner
    created: datetime
    deadline: datetime
    clusters: list[Cluster]
    storage_conn_id: str | None = None  # the job's own, or the usual one if that existed at the start
    origin: Origin = Origin()
    step: Step = Step()  # stored as keys of the lease itself. With named steps it has only the run's results.
    steps: dict[str, StepState] = {}
    lost_nodes: dict[str, datetime] = {}  # what any named step has lost, with the time until which all avoid it
    failover: FailoverState | None = Field(default=None, alias="search")
    phases: dict[str, Phase] = {}
    workdir_sha256: str | None = None
    inputs: dict[str, MountSource] = {}  # by the keys of `file_mounts`
    image_digests: dict[str, str] = {}  # by the image's name, without any mirror
    budget: float | None = None  # the USD that the monthly budgets leave it, if it could cost more than that
    cancelled: str | None = None  # why, when somebody asked the run to stop
    cancel_reason: str | None = None
    keep: Duration | None = None  # how long its cluster stays after a failure
    taken_over: str | None = None  # why the reaper or a command ended it, in place of its DAG
    takeover_reason: str | None = None
    taken_over_at: datetime | None = None
    ending: bool = False  # once set, nothing more may be created
    ended: datetime | None = None
    outcome: Literal["success", "failed"] | None = None
    cause: str | None = None  # the texts of all its causes
    coded_causes: list[Cause] = []  # an older Mayfly drops these, so read `causes`
    closed: bool = False  # by a verdict with no cluster left. Clearing a task never rewrites a closed run.

    @classmethod
    def _before_writing(cls, data: Json) -> None:
        data |= data.pop("step")
        newer_keys.set_aside(data, (each for each in cls.additions if each.version == 6))
        newer_keys.set_aside_fields(data, _KEPT_FROM_OLDER_WRITERS)
        for cluster in data["clusters"]:
            newer_keys.set_aside_placement_keys(cluster)
        if data.pop("awaits_a_join", False):
            data["manifest_sha256"] = _IN_PIECES + data["manifest_sha256"]

    @classmethod
    def _after_reading(cls, data: Json) -> None:
        newer_keys.put_back_fields(data, _KEPT_FROM_OLDER_WRITERS)
        newer_keys.put_back(data, cast(type[Job], cls.model_fields["job"].annotation))
        for cluster in data["clusters"]:
            newer_keys.put_back_placement_keys(cluster)
        if str(data.get("manifest_sha256")).startswith(_IN_PIECES):
            data |= {"manifest_sha256": data["manifest_sha256"].removeprefix(_IN_PIECES), "awaits_a_join": True}
        if step := {key: data.pop(key) for key in Step.model_fields if key in data}:
            data["step"] = step

    @property
    def step_key(self) -> StepKey:
        return StepKey(self.run)

    @property
    def key(self) -> str:
        """The name under which `LeaseStore` and the locks know this lease."""
        return str(self.step_key)

    @property
    def current_step(self) -> str | None:
        """The first named step that has not succeeded, or else the last. None in a job without steps."""
        unfinished = (name for name, state in self.steps.items() if state.outcome != "success")
        return next(unfinished, next(reversed(self.steps), None))

    @property
    def latest_step(self) -> str:
        """The last named step that has started, or else the first. The job must have steps."""
        return next((name for name, state in reversed(self.steps.items()) if state.started), next(iter(self.steps)))

    @property
    def progress(self) -> str:
        """A few words on the named step that runs now. It is empty if none does."""
        if not (name := self.current_step) or not (state := self.steps[name]).started or state.outcome:
            return ""
        count = self.job.step_named(name).trial_count
        return f"step {name}" + f", {state.trials_done} of {count} trials done" * bool(count)

    @property
    def running_keys(self) -> list[StepKey]:
        """The keys of the named step or the trials that have their turn."""
        if (name := self.current_step) is None:
            return []
        is_a_sweep = bool(self.job.step_named(name).matrix)
        return [StepKey(self.run, name, trial if is_a_sweep else None) for trial in self.steps[name].running]

    def has_ended(self, phase: str) -> bool:
        return phase in self.phases and self.phases[phase].ended is not None

    def completed(self, phase: str) -> bool:
        """Returns whether the phase has ended without an error."""
        return self.has_ended(phase) and self.phases[phase].error is None

    @property
    def is_stopping(self) -> bool:
        """Whether the run was cancelled or its clean-up has begun. Nothing may be created or launched then."""
        return self.ending or self.cancelled is not None

    @property
    def cancellation(self) -> Cause | None:
        return _coded(self.cancelled, self.cancel_reason)

    @property
    def takeover(self) -> Cause | None:
        return _coded(self.taken_over, self.takeover_reason)

    @property
    def causes(self) -> list[Cause]:
        """Why the run has failed, the main cause first."""
        if self.coded_causes or not self.cause:
            return self.coded_causes
        is_only_cancelled = self.cause == self.cancelled
        return [self.cancellation] if is_only_cancelled and self.cancellation else causes_in_uncoded(self.cause)

    @property
    def reason(self) -> str | None:
        """The code of the main cause."""
        return next((each.reason for each in self.causes), None)

    @property
    def failed_rank(self) -> int:
        """The rank whose log to read first."""
        return next((each.rank or 0 for each in self.causes), 0)

    @property
    def date(self) -> dt.date:
        """The value of MAYFLY_DATE."""
        return self.origin.date or self.job.date_at(self.created)

    @property
    def owner_host(self) -> str:
        return self.owner.host

    @property
    def limits(self) -> Limits:
        """The deadlines of the cluster that the run holds, or the run's own deadline if it holds none."""
        own = next((each.limits for each in reversed(self.clusters) if each.may_exist and each.limits), None)
        return own or Limits(cap="max_duration", stop=self.deadline, destroy=self.deadline, deadline=self.deadline)

    @property
    def cost(self) -> float | None:
        costs = [cluster.cost() for cluster in self.clusters]
        return None if None in costs else sum(filter(None, costs))

    @property
    def cost_by_month(self) -> dict[str, float]:
        """The cost in each calendar month (UTC) in which the run has had a cluster."""
        by_month: dict[str, float] = {}
        for cluster in self.clusters:
            for start, end in cluster.months():
                by_month[f"{start:%Y-%m}"] = by_month.get(f"{start:%Y-%m}", 0) + (cluster.cost(start, end) or 0)
        return by_month

    @property
    def cost_cap(self) -> float | None:
        """The lower of `max_cost` and its share of the budgets."""
        return self.job.max_cost if self.budget is None else self.budget

    @property
    def all_inputs(self) -> dict[str, MountSource]:
        """The sources from outside the run, by their path, after the step's name if it has steps."""
        found = dict(self.inputs)
        for step in self.job.all_steps:
            mounts = self.job.file_mounts | step.file_mounts
            own = self.steps[step.name].inputs.items()
            found |= {f"{step.name}:{path}": each for path, each in own if not mounts[path].step}
        return found

    def cost_between(self, start: datetime, end: datetime) -> float:
        """Returns the part of `cost` that falls between two moments."""
        return sum(each.cost(start, end) or 0 for each in self.clusters)

    @property
    def kept_until(self) -> datetime | None:
        """The time until which a failed run's cluster is kept for debugging, or None if it is not kept."""
        phases = (self.phases.get(name) for name in ("provision", "train"))
        failed_at = next((phase.ended for phase in phases if phase and phase.error), None)
        if not (self.keep and failed_at and self.holds_a_cluster) or self.cancelled:
            return None
        until = min(failed_at + self.keep, self.limits.destroy)
        return until if until > now() else None

    def labels(self, deadline: datetime) -> dict[str, str]:
        """Returns the labels for all that the run creates. Mayfly's own are valid on every cloud and in Kubernetes."""
        return self.job.labels | {
            INSTALLATION_LABEL: self.owner.installation,
            "mayfly-job": names.slug(self.job.name, 63),
            RUN_LABEL: self.run,
            DEADLINE_LABEL: str(int(deadline.timestamp())),
        }

    @property
    def ready_cluster(self) -> Cluster | None:
        return next((cluster for cluster in self.clusters if cluster.state == "ready"), None)

    @property
    def latest_cluster(self) -> Cluster | None:
        begun = [cluster for cluster in reversed(self.clusters) if cluster.state != "planned"]
        return max(begun, key=lambda cluster: cluster.since or self.created, default=None)

    @property
    def is_a_leak(self) -> bool:
        """
        Whether the run holds a cluster that should be gone. One that waits for its files to be saved does not count.
        """
        destroy = self.phases.get("destroy")
        return self.holds_a_cluster and bool(self.outcome or (destroy and destroy.error))

    @property
    def holds_a_cluster(self) -> bool:
        return any(cluster.may_exist for cluster in self.clusters)

    @property
    def has_only_failed_clusters(self) -> bool:
        """Whether a cluster was given up, and no other is ready in its place."""
        ready = self.ready_cluster
        return bool(ready.failure) if ready else any(each.failure for each in self.clusters)

    def cluster(self, name: str) -> Cluster:
        return next(each for each in self.clusters if each.name == name)

    # Transitions. Call them inside `LeaseStore.edit`.

    def begin_phase(self, name: str, at: datetime) -> None:
        """Records the start of a phase. One that was cut short keeps its first start."""
        if not self._is_settled(name):
            earlier = self.phases.get(name)
            self.phases[name] = Phase(started=earlier.started if earlier and not earlier.ended else at)
            self.ending |= name not in WORK_PHASES

    def end_phase(self, name: str, at: datetime, cause: Cause | None = None) -> None:
        """Records the end of a phase, which has failed if there is a cause."""
        if not self._is_settled(name):
            phase = self.phases.setdefault(name, Phase(started=at))
            phase.ended = at
            phase.error, phase.reason, phase.rank = (cause.text, cause.reason, cause.rank) if cause else (None,) * 3

    def _is_settled(self, name: str) -> bool:
        """Returns whether a phase's record is final. A DAG that wakes up during a takeover must not undo it."""
        has_ended = name in WORK_PHASES and self.has_ended(name)
        return self.closed or (self.taken_over is not None and (has_ended or self.completed(name)))

    def record_workdir(self, sha256: str) -> None:
        self.workdir_sha256 = sha256

    def cap_at(self, usd: float) -> None:
        self.budget = usd

    def pin_image(self, image: str, digest: str) -> None:
        """Fixes an image's digest for the rest of the run, unless it has one."""
        self.image_digests.setdefault(image, digest)

    def record_inputs(self, inputs: dict[str, MountSource]) -> None:
        self.inputs = inputs

    def record_failover(self, state: FailoverState | None) -> None:
        self.failover = state

    def join_the_queue(self, key: StepKey, at: datetime) -> None:
        """Records that the task of a named step or a trial has started, and gives it its turn if one is free."""
        if "train" not in self.phases:
            self.begin_phase("train", at)
        if not (state := self.steps[key.step]).outcome:
            state.join_the_queue(key.trial or 0, self.job.step_named(key.step).concurrency, at)

    def end_turn(self, key: StepKey) -> None:
        self.steps[key.step].end_turn(key.trial or 0, self.job.step_named(key.step).concurrency)

    def release_nodes(self, key: StepKey, at: datetime) -> float:
        """Records that a named step or a trial needs its nodes no longer, and returns what they have cost."""
        return sum(each.release_nodes(key.step, key.trial or 0, at) for each in self.clusters)

    def avoid_nodes(self, nodes: Mapping[str, datetime], at: datetime) -> None:
        self.lost_nodes = {node: until for node, until in {**self.lost_nodes, **nodes}.items() if until > at}

    def avoid_faulty_nodes(self, nodes: Iterable[str]) -> None:
        if cluster := self.ready_cluster:
            cluster.faulty_nodes = sorted({*cluster.faulty_nodes, *nodes})

    def readmit(self, nodes: Iterable[str]) -> None:
        """Stops excluding nodes that have come back."""
        back = set(nodes)
        self.step.readmit(back)
        self.lost_nodes = {node: until for node, until in self.lost_nodes.items() if node not in back}

    def conclude_step(self, name: str, causes: Sequence[Cause], at: datetime, best: int | None = None) -> None:
        """Sets a named step's outcome, once. The phase `train` ends with a step that fails, or with the last."""
        if self.steps[name].outcome:
            return
        self.steps[name].conclude(causes, at, best)
        if causes:
            text = "\n".join(each.text for each in causes)
            self.end_phase("train", at, causes[0].model_copy(update={"text": text}).in_phase(name))
        elif all(each.outcome == "success" for each in self.steps.values()):
            self.end_phase("train", at)

    def plan_retry(self, earlier: Cluster, *, is_next: bool = False) -> Cluster:
        """Adds a record for another try at a cluster's placement, at the end or else right after that cluster."""
        # A new name, since the reaper deletes whatever turns up under one that is gone.
        name = names.cluster_name(self.owner.installation, self.job.name, self.run, len(self.clusters))
        kept = earlier.model_dump(include={"placement", "usd_per_hour", "machines", "provider_data"})
        cluster = Cluster(name=name, steps=earlier.steps, **kept)
        self.clusters.insert(self.clusters.index(earlier) + 1 if is_next else len(self.clusters), cluster)
        return cluster

    def mark_cluster(self, cluster: Cluster, state: Literal["creating", "ready"], at: datetime) -> None:
        """Stores a cluster's new state with its limits and provider data. Raises StoppedError if it is too late."""
        stored = self.cluster(cluster.name)
        if stored.state == "gone" or (state == "creating" and self.is_stopping):
            raise StoppedError(NOTHING_MORE_IS_CREATED)
        stored.state, stored.since = state, stored.since or at
        stored.provider_data, stored.limits = cluster.provider_data, cluster.limits

    def request_cancel(self, why: str) -> bool:
        """Asks the run's own DAG to stop. Returns False if only the clean-up was left, which then just goes ahead."""
        was_kept, self.keep = self.kept_until, None
        if was_kept or self.completed("train") or self.ending:
            return False
        self._cancel(Cause(reason=Reason.CANCELLED, text=why))
        return True

    def take_over(self, cause: Cause, at: datetime) -> None:
        """Records that the reaper or a command ends the run in place of its DAG."""
        if self.taken_over is None:
            self.taken_over, self.takeover_reason = cause.text, cause.reason
        self.taken_over_at, self.ending, self.keep = self.taken_over_at or at, True, None
        if not any(self.phases[name].error for name in WORK_PHASES if name in self.phases):
            self._cancel(cause)

    def _cancel(self, cause: Cause) -> None:
        if self.cancelled is None:
            self.cancelled, self.cancel_reason = cause.text, cause.reason

    def begin_teardown(self) -> None:
        """Stops a live create, and forbids any other create or launch."""
        self.ending = True

    def conclude(self, causes: Sequence[Cause], at: datetime) -> None:
        """Sets the outcome, which is success without a cause. The lease closes unless a cluster may be left."""
        self.outcome = "failed" if causes else "success"
        self.cause, self.coded_causes = "\n".join(each.text for each in causes) or None, list(causes)
        self.ended, self.ending, self.closed = at, True, not self.holds_a_cluster


def _coded(text: str | None, reason: str | None) -> Cause | None:
    """Returns why somebody stopped the run."""
    if text is None:
        return None
    return Cause(reason=reason, text=text) if reason else Cause.from_uncoded(text, Reason.CANCELLED)
