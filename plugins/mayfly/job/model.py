"""The model of a job. Leases store it, so a field's meaning must never change."""

import os
import re
from datetime import date, datetime, timedelta
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from zoneinfo import ZoneInfo

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo, model_validator

from mayfly import settings
from mayfly.job.accelerators import JobAccelerators, OwnAccelerators
from mayfly.job.alerts import Alerts
from mayfly.job.bucket import FORMS, Bucket
from mayfly.job.fields import ConnectionId, Strict, Text
from mayfly.job.gate import Gate
from mayfly.job.mounts import DATE, SOURCES, RunSource, check_mount_path
from mayfly.job.pod_config import PodConfig, overlay
from mayfly.job.schedule import AssetSchedule, check_timezone, parse_schedule
from mayfly.job.units import Cores, Dollars, Duration, LeastSize, Size
from mayfly.util.durations import parse_duration

USUAL_STOP_GRACE = timedelta(seconds=30)
_OFF = ("false", "no", "off", "none")
_VARIABLES_OF_THE_GANG = {"NODE_RANK", "PET_NODE_RANK", "NNODES", "MASTER_ADDR", "JOB_COMPLETION_INDEX"}


def is_valid_name(name: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]{0,99}", name)) and ".." not in name


def _check_name(name: str) -> str:
    if not is_valid_name(name):
        raise ValueError(f"{name!r} cannot name a DAG. Use up to 100 letters, digits, '-', '_' and single dots.")
    return name


def _check_variable(name: str) -> str:
    if "=" in name:  # what follows may be a secret, so it is not repeated
        raise ValueError("give the name alone, without `=`. A secret's value never goes in the file.")
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
        raise ValueError(f"{name!r} is not a valid variable name. Use letters, digits and '_', as in HF_TOKEN.")
    if name.startswith("MAYFLY_") or name in _VARIABLES_OF_THE_GANG:
        raise ValueError(f"Mayfly sets {name} itself. Choose another name.")
    return name


def _check_script(script: str) -> str:
    if not script.strip():
        raise ValueError("it is empty. Give a command, such as `torchrun train.py`.")
    return script


def _check_image(image: str, info: ValidationInfo) -> str:
    if info.context and (prefix := re.match(r"\w+://|docker:(?=.*[/:])(?!\d+/)(?!.*@)", image)):
        raise ValueError(f"give the image's name alone, without `{prefix[0]}`.")
    return image


def _from_job_folder(path: Path, info: ValidationInfo) -> Path:
    """Resolves a path against the job file's folder. Without that context it is from a lease, and already absolute."""
    if not info.context:
        return path
    return Path(info.context["folder"], path.expanduser() if path.parts[:1] == ("~",) else path)


def _count_or_all(value: object) -> int | str:
    if value == "all":
        return "all"
    if (
        isinstance(value, bool)
        or not re.fullmatch(r"\d{1,4}", str(value), re.ASCII)
        or not 1 <= int(str(value)) <= 1000
    ):
        raise ValueError(f"{value!r} is not a number from 1 to 1000. Give one, or `all` to keep every checkpoint.")
    return int(str(value))


def _check_glob(glob: str) -> str:
    if not glob.strip() or glob.startswith(("/", "$MAYFLY", "${MAYFLY", "~")) or ".." in glob.split("/"):
        raise ValueError(
            f"{glob!r} must be a path within the checkpoint folder, without that folder's own, as in `final/*.pt`."
        )
    if glob.startswith("!"):
        raise ValueError(
            f"{glob!r} cannot leave files out. List only what you want, or write `./{glob}` for that name."
        )
    if re.search(r",\s*\*|\*.*, ", re.sub(r"\{.*?\}", "", glob)):
        raise ValueError(f'{glob!r} would be one pattern. Write several as a list, as in `["*.json", "*.pt"]`.')
    if glob.lower() in {"true", "false"}:
        raise ValueError('it takes patterns, as in `["*.safetensors", "final"]`. `["**"]` is the whole folder.')
    return glob


_Count = Annotated[int, Field(ge=1, le=1000)]
_Glob = Annotated[Text, AfterValidator(_check_glob)]


def _check_storage(storage: str, info: ValidationInfo) -> str:
    if "://" in storage:
        return str(Bucket.parse(storage))
    if info.context and re.match(r"(gs|az|s3):", storage, re.IGNORECASE):
        raise ValueError(f"a URL has two slashes, as in {FORMS}. For a folder of that name, start with ./")
    if storage.startswith("$"):
        raise ValueError("variables are not expanded here. Write the path out, or start it with ~/.")
    if not storage.strip():
        raise ValueError("it is empty. Give a folder's path or a bucket's URL, or leave the key out.")
    return str(_from_job_folder(Path(storage), info).resolve()) if info.context else storage


def _check_source(source: str, info: ValidationInfo) -> str:
    if source.strip().lower().startswith("run://"):
        return str(RunSource.parse(source))
    if "://" in source:
        return str(Bucket.parse(source, SOURCES, "conn_id"))
    if not info.context:
        return source
    if re.match(r"(gs|az|s3|run):", source, re.IGNORECASE):
        raise ValueError("a URL has two slashes. For a folder of that name, start with ./")
    if source.removeprefix(DATE).startswith("$"):
        raise ValueError(f"only {DATE} is expanded here. Write the path out, or start it with ~/.")
    if not source.strip():
        raise ValueError(f"it is empty. Give {SOURCES}.")
    return os.path.realpath(_from_job_folder(Path(source), info))


def _normalize_mount_paths(mounts: Any, info: ValidationInfo) -> Any:
    if not info.context or not isinstance(mounts, dict):
        return mounts
    return {check_mount_path(path): mount for path, mount in mounts.items()}


def _unless_off(value: Any) -> Any:
    return None if str(value).strip().lower() in _OFF else value


def _parse_waiting(value: Any) -> Any:
    answers = dict.fromkeys(["true", "yes", "on"], True) | dict.fromkeys(_OFF)
    if (word := str(value).strip().lower()) in answers:
        return answers[word]
    try:
        return parse_duration(value)
    except ValueError:
        raise ValueError("write true, false, or how long to keep trying, as in 2h.") from None


def _check_order(value: Any) -> Any:
    if (word := str(value).strip().lower()) not in {"listed", "cheapest"}:
        raise ValueError(f"write `cheapest`, or `listed` for the order of this file, not {value!r}.")
    return word


def _one_or_more(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def _check_label(name: str) -> str:
    if name.lower().startswith(("mayfly-", "mayfly/")):
        raise ValueError(f"labels that start with `{name[:7]}` are Mayfly's own. Choose another name.")
    return name


Variable = Annotated[str, AfterValidator(_check_variable)]
JobPath = Annotated[Path, AfterValidator(_from_job_folder)]


class FileMount(Strict):
    """One entry of `file_mounts`: where its data comes from, and whether it is mounted or copied."""

    source: Annotated[Text, AfterValidator(_check_source)]
    mode: Literal["mount", "copy"]
    optional: bool = False
    size: Size | None = None  # for `plan`, which cannot measure a bucket
    conn_id: ConnectionId | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_the_short_form(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            value = {"source": value}
        usual = "copy" if "://" in str(value.get("source")) else "mount"
        return value | {"mode": str(value.get("mode", usual)).lower()}

    @model_validator(mode="after")
    def _check_connection(self) -> Self:
        if self.conn_id and not self.bucket:
            raise ValueError("only a bucket takes a `conn_id`. A run:// is read by `storage_conn_id`.")
        return self

    def on(self, day: date) -> "FileMount":
        """Returns the mount with the date in its source filled in."""
        source = self.source.replace(DATE, day.isoformat())
        is_a_path = self.is_dated and self.folder
        return self.model_copy(update={"source": os.path.realpath(source) if is_a_path else source})

    @property
    def is_dated(self) -> bool:
        return DATE in self.source

    @property
    def run(self) -> RunSource | None:
        """The source if it is another run's artifacts, or else None."""
        return RunSource.parse(self.source) if self.source.startswith("run://") else None

    @property
    def folder(self) -> Path | None:
        """The source if it is a local folder or file, or else None."""
        return None if "://" in self.source else Path(self.source)

    @property
    def bucket(self) -> Bucket | None:
        """The source if it is in an object store, or else None."""
        return None if self.run or self.folder else Bucket.parse(self.source)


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
    :param stop_grace: How long the script has to save after SIGTERM, on a cancel or at a cap.
    :param gate: The bounds that the last metrics must meet for the run to succeed.
    :param alerts: Who is told of a failure, in place of the team's channels.
    """

    name: Annotated[str, AfterValidator(_check_name)]
    schedule: Annotated[str | AssetSchedule | None, BeforeValidator(parse_schedule)] = None
    timezone: Annotated[str, AfterValidator(check_timezone)] = "UTC"
    max_active_runs: int = Field(default=1, ge=1, le=1000)
    image: Annotated[str, AfterValidator(_check_image)] | None = None
    workdir: JobPath | None = None
    setup: Text | None = None
    run: Annotated[Text, AfterValidator(_check_script)]
    envs: dict[Variable, Text] = {}
    secrets: list[Variable] = []
    file_mounts: Annotated[
        dict[str, FileMount], BeforeValidator(_normalize_mount_paths, dict[str, FileMount | str])
    ] = {}
    num_nodes: int = Field(default=1, ge=1, le=256)
    accelerators: JobAccelerators = None
    cpus: Cores | None = None
    memory: LeastSize | None = None
    placements: list[Placement] = Field(default=[Placement(target="local")], min_length=1)
    order: Annotated[Literal["listed", "cheapest"], BeforeValidator(_check_order)] = "listed"
    storage: Annotated[str, AfterValidator(_check_storage)] = Field(
        default_factory=lambda: str(settings.home() / "storage")
    )
    storage_conn_id: ConnectionId | None = None
    registry_auth: ConnectionId | None = None
    disk_size: Size = "256GB"
    shm_size: Size | None = None
    labels: dict[Annotated[Text, AfterValidator(_check_label)], Text] = {}
    pod_config: PodConfig = {}
    max_duration: Duration = timedelta(hours=24)
    max_cost: Dollars | None = None
    provision_timeout: Duration | None = None
    wait_for_capacity: Annotated[Duration | Literal[True] | None, BeforeValidator(_parse_waiting, str)] = None
    keep_checkpoints: Annotated[int | Literal["all"], BeforeValidator(_count_or_all, _Count | Literal["all"])] = 3
    artifacts_from_checkpoints: Annotated[list[_Glob], BeforeValidator(_one_or_more, _Glob | list[_Glob])] = []
    max_restarts_on_errors: int = Field(default=0, ge=0, le=1000)
    stall_timeout: Annotated[Duration | None, BeforeValidator(_unless_off, str)] = None
    stop_grace: Duration = USUAL_STOP_GRACE
    gate: Annotated[list[Gate], BeforeValidator(_one_or_more, Gate | list[Gate])] = []
    alerts: Alerts | None = None

    def at(self, placement: Placement) -> "Job":
        """Returns the job as a placement runs it, with that placement's `accelerators` and `pod_config` applied."""
        shared = {key: value for key, value in placement.options.items() if key in PlacementOptions.model_fields}
        own = PlacementOptions.model_validate(shared)
        accelerators = None if own.accelerators == "none" else own.accelerators or self.accelerators
        pod_config = overlay(self.pod_config, own.pod_config)
        return self.model_copy(update={"accelerators": accelerators, "pod_config": pod_config})

    def on(self, day: date) -> "Job":
        """Returns the job as a run of that date reads its `file_mounts`."""
        return self.model_copy(update={"file_mounts": {path: each.on(day) for path, each in self.file_mounts.items()}})

    def date_at(self, moment: datetime) -> date:
        """Returns the date of a run that is due at this moment."""
        return moment.astimezone(ZoneInfo(self.timezone)).date()

    @property
    def cron(self) -> str | None:
        return self.schedule if isinstance(self.schedule, str) else None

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
        return f"{self.num_nodes} x {str(self.accelerators or 'CPU').replace(', ', ' or ')}"
