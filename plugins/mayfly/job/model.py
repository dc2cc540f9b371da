"""The model of a job. Leases store it, so a field's meaning must never change."""

from datetime import date, datetime, timedelta
from typing import Annotated, Any
from urllib.parse import unquote
from zoneinfo import ZoneInfo

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo, model_validator

from mayfly import settings
from mayfly.job import values
from mayfly.job.accelerators import JobAccelerators, OwnAccelerators
from mayfly.job.alerts import Alerts
from mayfly.job.bucket import Bucket
from mayfly.job.fields import ConnectionId, Strict, Text
from mayfly.job.matrix import Best, Matrix, MaxParallel
from mayfly.job.pod_config import PodConfig, overlay
from mayfly.job.retention import JobRetention
from mayfly.job.schedule import AssetSchedule, check_timezone, parse_schedule
from mayfly.job.steps import MOST_STEPS, ONLY_STEP, SWEEP_KEYS, JobStep
from mayfly.job.units import Cores, Dollars, Duration, LeastSize, Size
from mayfly.job.values import FileMount, JobPath, Variable

USUAL_STOP_GRACE = timedelta(seconds=30)
MACHINE_KEYS = ("accelerators", "instance_type", "reservation")  # of a placement, for the job's usual accelerators
_NOT_DEFAULTS = {"name", "matrix", "max_parallel"}


def _check_run(script: str, info: ValidationInfo) -> str:
    may_be_empty = info.data.get("steps", True)  # which is absent if it is invalid
    return script if may_be_empty else values.check_script(script)


class PlacementOptions(Strict):
    """The keys that a placement of any target may have."""

    accelerators: OwnAccelerators | None = None
    pod_config: PodConfig = {}


class Placement(BaseModel):
    """A place to train: a target and its options. The target validates all keys other than `target`."""

    model_config = ConfigDict(extra="allow", frozen=True)

    target: str

    @property
    def options(self) -> dict[str, Any]:
        return dict(self.model_extra or {})

    @property
    def details(self) -> str:
        """A short text that tells this placement from others on the same target, such as its zone."""
        values = (self.options.get(key) for key in ("zone", "zones", "region", "context", "workspace", "instance_type"))
        words = [" ".join(each) if isinstance(each, list) else str(each) for each in values if each]
        return ", ".join(words + ["spot"] * bool(self.options.get("use_spot")))


class Job(Strict):
    """
    A training job, as one job file describes it.

    docs/reference/job-file.md has the details. Some checks, and the resolving of relative paths, apply only to a job
    that `JobFile` reads.

    :param name: The DAG's id, and the job's folder in storage.
    :param schedule: Five cron fields, a preset such as `@daily`, or Assets. Without it, the job is started by hand.
    :param timezone: The IANA time zone of `schedule`, and of a run's date.
    :param max_active_runs: How many runs of this job may be live at once. Others queue.
    :param image: The container image. The default depends on the accelerators, and the `local` target ignores it.
    :param workdir: A folder that is archived once per run and unpacked on every node.
    :param setup: Shell commands that run once per node, before `run`.
    :param steps: Steps that run in order on one cluster. The job's other keys are their defaults.
    :param run: Shell commands that run once per node.
    :param envs: Environment variables for `setup` and `run`. Each is a field of the trigger form.
    :param secrets: Names of variables whose values come from Airflow's Variables or the environment.
    :param file_mounts: Read-only data, by its path in the container.
    :param num_nodes: The number of nodes. Each runs one pod, which is called a rank.
    :param accelerators: The kind and count on each node, as in `A100:8`, or a list of alternatives.
    :param cpus: The cores that the script's container requests on each node.
    :param memory: The memory that the script's container requests on each node.
    :param placements: Where to train. They are tried in turn until one has the nodes.
    :param order: `listed` to try the placements in their order, or `cheapest` to try them by price.
    :param storage: The folder or the bucket's URL for the results.
    :param storage_conn_id: The Airflow connection that reaches the bucket.
    :param registry_auth: The Airflow connection with the login for the image's registry.
    :param disk_size: The size of a cloud node's disk.
    :param shm_size: The most that /dev/shm may hold.
    :param labels: Labels for every cloud resource of a run.
    :param pod_config: A Pod's `metadata` and `spec`, merged into the pod that Mayfly builds.
    :param max_duration: A cap on a run's whole time, including the clean-up.
    :param max_cost: A cap on a run's estimated cost, in US dollars.
    :param provision_timeout: How long a placement's nodes may take to come up.
    :param wait_for_capacity: How long to keep trying the placements while none has capacity, or True for as long as the
        caps allow.
    :param keep_checkpoints: How many saves of each numbered series stay in storage, or `all`.
    :param artifacts_from_checkpoints: Patterns for the files in the checkpoint folder that are artifacts too.
    :param max_restarts_on_errors: How often the gang restarts after the script fails. Preemptions do not count.
    :param stall_timeout: How long the script may print nothing and change no file before it is stopped.
    :param min_gpu_utilization: How little the GPUs may do, and for how long, before the script is stopped.
    :param stop_grace: How long the script has to save after SIGTERM, on a cancel or at a cap.
    :param gate: The bounds that the last metrics must meet for the run to succeed.
    :param matrix: The variables of a sweep's trials, in a job without `steps`.
    :param max_parallel: How many trials run at once.
    :param best: The metric by which the best trial is chosen.
    :param publish: Whether a run that succeeds becomes the job's latest, and emits its Asset's event.
    :param retention: For how long past runs keep their files.
    :param alerts: Who is told of a failure, in place of the team's channels.
    """

    name: values.Name
    schedule: Annotated[str | AssetSchedule | None, BeforeValidator(parse_schedule)] = None
    timezone: Annotated[str, AfterValidator(check_timezone)] = "UTC"
    max_active_runs: int = Field(default=1, ge=1, le=1000)
    image: values.Image | None = None
    workdir: JobPath | None = None
    setup: Text | None = None
    steps: list[JobStep] = Field(default=[], max_length=MOST_STEPS)
    run: Annotated[Text, AfterValidator(_check_run)]
    envs: dict[Variable, Text] = {}
    secrets: list[Variable] = []
    file_mounts: values.FileMounts = {}
    num_nodes: int = Field(default=1, ge=1, le=256)
    accelerators: JobAccelerators = None
    cpus: Cores | None = None
    memory: LeastSize | None = None
    placements: list[Placement] = Field(default=[Placement(target="local")], min_length=1)
    order: values.Order = "listed"
    storage: values.Storage = Field(default_factory=lambda: str(settings.home() / "storage"))
    storage_conn_id: ConnectionId | None = None
    registry_auth: ConnectionId | None = None
    disk_size: Size = "256GB"
    shm_size: Size | None = None
    labels: dict[values.Label, Text] = {}
    pod_config: PodConfig = {}
    max_duration: Duration = timedelta(hours=24)
    max_cost: Dollars | None = None
    provision_timeout: Duration | None = None
    wait_for_capacity: values.Waiting = None
    keep_checkpoints: values.CountOrAll = 3
    artifacts_from_checkpoints: values.Globs = []
    max_restarts_on_errors: int = Field(default=0, ge=0, le=1000)
    stall_timeout: values.DurationOrOff = None
    min_gpu_utilization: values.GpuPolicy = None
    stop_grace: Duration = USUAL_STOP_GRACE
    gate: values.Gates = []
    matrix: Matrix = None
    max_parallel: MaxParallel | None = None
    best: Best | None = None
    publish: bool = True
    retention: JobRetention = None
    alerts: Alerts | None = None

    @model_validator(mode="before")
    @classmethod
    def _leave_run_to_the_steps(cls, keys: Any) -> Any:
        return {"run": ""} | keys if isinstance(keys, dict) and keys.get("steps") else keys

    @property
    def has_steps(self) -> bool:
        """Whether a run consists of named steps. A sweep at the top level is one."""
        return bool(self.steps or self.matrix)

    @property
    def all_steps(self) -> list[JobStep]:
        """The named steps. A job without `steps` and `matrix` has none."""
        if self.steps or not self.matrix:
            return self.steps
        return [JobStep.model_construct(name=ONLY_STEP, **{key: getattr(self, key) for key in SWEEP_KEYS})]

    def step_named(self, name: str) -> JobStep:
        return next(each for each in self.all_steps if each.name == name)

    def of_step(self, step: JobStep, trial: int | None = None) -> "Job":
        """Returns a step, or one of its trials, as a job without steps."""
        own = {key: getattr(step, key) for key in step.model_fields_set - _NOT_DEFAULTS}
        merged = {
            "envs": self.envs | step.envs | step.variables(trial),
            "file_mounts": self.file_mounts | step.file_mounts,
            "pod_config": overlay(self.pod_config, step.pod_config),
            "placements": [self.placement_of(step, each) for each in self.placements],
        }
        return self.model_copy(update=own | merged | {"steps": [], "matrix": None, "max_parallel": None})

    @property
    def step_jobs(self) -> list["Job"]:
        """Each step as a job without steps, or else this job alone."""
        return [self.of_step(each) for each in self.all_steps] or [self]

    def has_its_own_machine(self, step: JobStep, placement: Placement) -> bool:
        """Returns whether a step names other accelerators than the top level, or none where the placement has some."""
        declines = not step.accelerators and placement.options.get("accelerators") not in (None, "none")
        return "accelerators" in step.model_fields_set and (declines or step.accelerators != self.accelerators)

    def placement_of(self, step: JobStep, placement: Placement) -> Placement:
        """Returns a placement without the keys that choose a machine, if the step names other accelerators."""
        if placement.options.get("accelerators") == "none" or not self.has_its_own_machine(step, placement):
            return placement
        dropped = {*MACHINE_KEYS, *["flex_start"] * (not step.accelerators)}
        return Placement(**placement.model_dump(exclude=dropped))

    @property
    def judged_metrics(self) -> list[str]:
        """The metrics on which `best` and the gate depend."""
        return [*([self.best.metric] if self.best else []), *(each.metric for each in self.gate)]

    def waives_a_gate_of(self, usual: "Job") -> bool:
        """Returns whether this job lacks a gate that another version of it has."""
        pairs = zip(self.step_jobs, usual.step_jobs, strict=False)
        return any(gate not in ours.gate for ours, theirs in pairs for gate in theirs.gate)

    @property
    def all_secrets(self) -> list[str]:
        return list(dict.fromkeys(name for each in self.step_jobs for name in each.secrets))

    def at(self, placement: Placement) -> "Job":
        """Returns the job as a placement runs it, with that placement's `accelerators` and `pod_config` applied."""
        shared = {key: value for key, value in placement.options.items() if key in PlacementOptions.model_fields}
        own = PlacementOptions.model_validate(shared)
        accelerators = None if own.accelerators == "none" else own.accelerators or self.accelerators
        pod_config = overlay(self.pod_config, own.pod_config)
        return self.model_copy(update={"accelerators": accelerators, "pod_config": pod_config})

    def on(self, day: date) -> "Job":
        """Returns the job as a run of that date reads its `file_mounts`."""

        def dated(keys: Job | JobStep) -> dict[str, Any]:
            return {"file_mounts": {path: each.on(day) for path, each in keys.file_mounts.items()}}

        steps = [each.model_copy(update=dated(each)) if each.file_mounts else each for each in self.steps]
        return self.model_copy(update=dated(self) | {"steps": steps})

    def date_at(self, moment: datetime) -> date:
        """Returns the date of a run that is due at this moment."""
        return moment.astimezone(ZoneInfo(self.timezone)).date()

    @property
    def cron(self) -> str | None:
        return self.schedule if isinstance(self.schedule, str) else None

    @property
    def followed_jobs(self) -> list[str]:
        """The names of the jobs whose successful runs start this one."""
        uris = self.schedule.assets if isinstance(self.schedule, AssetSchedule) else ()
        return [unquote(each.removeprefix("mayfly://")) for each in uris if each.startswith("mayfly://")]

    def conn_id_of(self, mount: FileMount) -> str | None:
        """
        Returns the connection for a mount's source, if the job names one.

        `storage_conn_id` also serves the sources on the same storage service.
        """
        is_a_neighbour = not mount.bucket or (self.bucket and self.bucket.service == mount.bucket.service)
        return mount.conn_id or (self.storage_conn_id if is_a_neighbour else None)

    @property
    def bucket(self) -> Bucket | None:
        """The bucket of `storage`, or None if that is a folder."""
        return Bucket.parse(self.storage) if "://" in self.storage else None

    @property
    def gpus_per_node(self) -> int:
        return self.accelerators.count if self.accelerators and not self.accelerators.are_tpus else 0

    @property
    def tpus_per_node(self) -> int:
        return self.accelerators.count if self.accelerators and self.accelerators.are_tpus else 0

    @property
    def stop_grace_seconds(self) -> int:
        return int(self.stop_grace.total_seconds())

    @property
    def size(self) -> str:
        """The job's size as a text for people, as in "2 x A100:8"."""
        if self.has_steps:
            widths = [(self.of_step(each), each.concurrency) for each in self.all_steps]
            job, gangs = max(widths, key=lambda each: (each[0].gpus_per_node, each[0].num_nodes * each[1]))
            return "up to " + job.model_copy(update={"num_nodes": job.num_nodes * gangs}).size
        return f"{self.num_nodes} x {str(self.accelerators or 'CPU').replace(', ', ' or ')}"
