"""The checked types of a job's values, which its steps share."""

import os
import re
from datetime import date
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo, model_validator

from mayfly.job.bucket import FORMS, Bucket
from mayfly.job.fields import ConnectionId, Strict, Text
from mayfly.job.gate import Gate
from mayfly.job.gpu_policy import MinGpuUtilization
from mayfly.job.mounts import DATE, SOURCES, RunSource, StepSource, check_mount_path
from mayfly.job.units import Duration, Size
from mayfly.util.durations import parse_duration

_OFF = ("false", "no", "off", "none")
_VARIABLES_OF_THE_GANG = {"NODE_RANK", "PET_NODE_RANK", "NNODES", "MASTER_ADDR", "JOB_COMPLETION_INDEX"}


def is_valid_name(name: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]{0,99}", name)) and ".." not in name


def _check_name(name: str) -> str:
    if not is_valid_name(name):
        raise ValueError(f"{name!r} cannot name a DAG. Use up to 100 letters, digits, '-', '_' and single dots.")
    return name


def check_variable(name: str) -> str:
    if "=" in name:  # what follows may be a secret, so it is not repeated
        raise ValueError("give the name alone, without `=`. A secret's value never goes in the file.")
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
        raise ValueError(f"{name!r} is not a valid variable name. Use letters, digits and '_', as in HF_TOKEN.")
    if name.startswith("MAYFLY_") or name in _VARIABLES_OF_THE_GANG:
        raise ValueError(f"Mayfly sets {name} itself. Choose another name.")
    return name


def check_script(script: str) -> str:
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
    if source.strip().lower().startswith("step://"):
        return str(StepSource.parse(source))
    if "://" in source:
        return str(Bucket.parse(source, SOURCES, "conn_id"))
    if not info.context:
        return source
    if re.match(r"(gs|az|s3|run|step):", source, re.IGNORECASE):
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


def _parse_gpu_policy(value: Any) -> Any:
    if not isinstance(value := _unless_off(value), dict | MinGpuUtilization | None):
        raise ValueError("give the percentage and the time, as in {percent: 10, for: 30m}.")
    return value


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


Variable = Annotated[str, AfterValidator(check_variable)]
JobPath = Annotated[Path, AfterValidator(_from_job_folder)]
Name = Annotated[str, AfterValidator(_check_name)]
Script = Annotated[Text, AfterValidator(check_script)]
Image = Annotated[str, AfterValidator(_check_image)]
Storage = Annotated[str, AfterValidator(_check_storage)]
Label = Annotated[Text, AfterValidator(_check_label)]
Order = Annotated[Literal["listed", "cheapest"], BeforeValidator(_check_order)]
Waiting = Annotated[Duration | Literal[True] | None, BeforeValidator(_parse_waiting, str)]
DurationOrOff = Annotated[Duration | None, BeforeValidator(_unless_off, str)]
GpuPolicy = Annotated[MinGpuUtilization | None, BeforeValidator(_parse_gpu_policy, MinGpuUtilization | Literal["off"])]
CountOrAll = Annotated[int | Literal["all"], BeforeValidator(_count_or_all, _Count | Literal["all"])]
Globs = Annotated[list[_Glob], BeforeValidator(_one_or_more, _Glob | list[_Glob])]
Gates = Annotated[list[Gate], BeforeValidator(_one_or_more, Gate | list[Gate])]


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
            raise ValueError("only a bucket takes a `conn_id`. A run:// or a step:// is read by `storage_conn_id`.")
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
    def step(self) -> StepSource | None:
        """The source if it is an earlier step's artifacts, or else None."""
        return StepSource.parse(self.source) if self.source.startswith("step://") else None

    @property
    def folder(self) -> Path | None:
        """The source if it is a local folder or file, or else None."""
        return None if "://" in self.source else Path(self.source)

    @property
    def bucket(self) -> Bucket | None:
        """The source if it is in an object store, or else None."""
        return None if self.run or self.step or self.folder else Bucket.parse(self.source)


FileMounts = Annotated[dict[str, FileMount], BeforeValidator(_normalize_mount_paths, dict[str, FileMount | str])]
