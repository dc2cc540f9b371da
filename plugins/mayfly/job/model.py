"""What a job is. The lease stores this model, so a field's meaning never changes."""

import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo

from mayfly import settings
from mayfly.job.schedule import check_cron, check_timezone

_VARIABLES_OF_THE_GANG = {"NODE_RANK", "PET_NODE_RANK", "NNODES", "MASTER_ADDR", "JOB_COMPLETION_INDEX"}


def is_valid_name(name: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]{0,99}", name)) and ".." not in name


def _check_name(name: str) -> str:
    if not is_valid_name(name):
        raise ValueError(f"{name!r} cannot name a DAG. Use up to 100 letters, digits, '-', '_' and single dots.")
    return name


def _check_variable(name: str) -> str:
    if "=" in name:  # what follows may be a secret, so it is not repeated
        raise ValueError("give the name alone, without `=`. A secret's value never stands in the file.")
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
        raise ValueError(f"{name!r} is no variable name. Use letters, digits and '_', as in HF_TOKEN.")
    if name.startswith("MAYFLY_") or name in _VARIABLES_OF_THE_GANG:
        raise ValueError(f"Mayfly sets {name} itself. Choose another name.")
    return name


def _check_text(text: str) -> str:
    if re.search("[\0\ud800-\udfff]", text):
        raise ValueError("it holds a NUL or a broken character, which no program can be given.")
    return text


def _check_script(script: str) -> str:
    if not script.strip():
        raise ValueError("it is empty. Give a command, such as `torchrun train.py`.")
    return script


def _from_job_folder(path: Path, info: ValidationInfo) -> Path:
    """Anchors a path at the job file. Without that context it comes from a lease, and is absolute already."""
    if not info.context:
        return path
    return Path(info.context["folder"], path.expanduser() if path.parts[:1] == ("~",) else path)


def _check_storage(storage: str, info: ValidationInfo) -> str:
    if "://" in storage:
        raise ValueError(f"{storage} is a URL, and this version stores to a folder only. Give a folder's path.")
    if storage.startswith("$"):
        raise ValueError("variables are not expanded here. Write the path out, or start it with ~/.")
    if not storage.strip():
        raise ValueError("it is empty. Give a folder's path, or leave the key out.")
    return str(_from_job_folder(Path(storage), info).resolve()) if info.context else storage


def _parse_accelerators(value: Any) -> Any:
    if isinstance(value, dict) and set(value) == {"name", "count"}:
        return value
    match = isinstance(value, str) and re.fullmatch(r"\s*([A-Za-z][A-Za-z0-9-]{0,40})\s*(?::\s*([1-9]\d?))?\s*", value)
    if not match or re.search(r"\dx\d+$", match[1], re.IGNORECASE):
        raise ValueError("write a name and the count on one node, as in A100:8. For CPU only, leave the key out.")
    return {"name": match[1].upper(), "count": int(match[2] or 1)}


Text = Annotated[str, AfterValidator(_check_text)]
Variable = Annotated[str, AfterValidator(_check_variable)]
JobPath = Annotated[Path, AfterValidator(_from_job_folder)]


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Accelerators(Strict):
    name: str
    count: int

    def __str__(self) -> str:
        return f"{self.name}:{self.count}"


class Placement(BaseModel):
    """Where to train. The keys besides `target` belong to that target, which checks them."""

    model_config = ConfigDict(extra="allow", frozen=True)

    target: str

    @property
    def options(self) -> dict[str, Any]:
        return dict(self.model_extra or {})


class Job(Strict):
    name: Annotated[str, AfterValidator(_check_name)]
    schedule: Annotated[str, AfterValidator(check_cron)] | None = None
    timezone: Annotated[str, AfterValidator(check_timezone)] = "UTC"
    max_active_runs: int = Field(default=1, ge=1, le=1000)
    image: str | None = None
    workdir: JobPath | None = None
    setup: Text | None = None
    run: Annotated[Text, AfterValidator(_check_script)]
    envs: dict[Variable, Text] = {}
    secrets: list[Variable] = []
    num_nodes: int = Field(default=1, ge=1, le=256)
    accelerators: Annotated[Accelerators, BeforeValidator(_parse_accelerators)] | None = None
    placements: list[Placement] = Field(default=[Placement(target="local")], min_length=1)
    storage: Annotated[str, AfterValidator(_check_storage)] = Field(
        default_factory=lambda: str(settings.home() / "storage")
    )

    @property
    def gpus_per_node(self) -> int:
        return self.accelerators.count if self.accelerators else 0

    @property
    def size(self) -> str:
        return f"{self.num_nodes} x {self.accelerators or 'CPU'}"
