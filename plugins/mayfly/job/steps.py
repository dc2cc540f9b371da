"""One entry of a job's `steps`."""

import re
from collections.abc import Iterable
from typing import Annotated, Any, NamedTuple

from pydantic import AfterValidator, Field, SerializerFunctionWrapHandler, model_serializer

from mayfly.job import matrix, values
from mayfly.job.accelerators import JobAccelerators
from mayfly.job.fields import Strict, Text
from mayfly.job.matrix import Best, Matrix, MaxParallel
from mayfly.job.pod_config import PodConfig
from mayfly.job.units import Cores, Duration, LeastSize, Size

MOST_STEPS = 50
SWEEP_KEYS = ("matrix", "max_parallel", "best")
ONLY_STEP = "train"  # the name of the step of a job that has no `steps`


def _check_name(name: str) -> str:
    if not re.fullmatch(r"\w[\w-]{0,39}", name) or "__" in name:
        raise ValueError(f"{name!r} cannot name a task and a folder. Use up to 40 letters, digits, '-' and single '_'.")
    return name


def _check_one_kind(accelerators: Any) -> Any:
    if accelerators and accelerators.alternatives:
        raise ValueError("a step takes one kind. Write the choice at the top level, and leave the key out here.")
    return accelerators


class JobStep(Strict):
    """
    A step of a job. `Job` describes the keys, and supplies those that the step leaves out.

    So a default here means nothing: `model_fields_set` tells which keys the step has.
    """

    name: Annotated[str, AfterValidator(_check_name)]
    image: values.Image | None = None
    workdir: values.JobPath | None = None
    setup: Text | None = None
    run: values.Script | None = None
    envs: dict[values.Variable, Text] = {}
    secrets: list[values.Variable] = []
    file_mounts: values.FileMounts = {}
    num_nodes: int | None = Field(default=None, ge=1, le=256)
    accelerators: Annotated[JobAccelerators, AfterValidator(_check_one_kind)] = None
    cpus: Cores | None = None
    memory: LeastSize | None = None
    disk_size: Size | None = None
    shm_size: Size | None = None
    pod_config: PodConfig = {}
    provision_timeout: Duration | None = None
    keep_checkpoints: values.CountOrAll | None = None
    artifacts_from_checkpoints: values.Globs = []
    max_restarts_on_errors: int | None = Field(default=None, ge=0, le=1000)
    stall_timeout: values.DurationOrOff = None
    min_gpu_utilization: values.GpuPolicy = None
    stop_grace: Duration | None = None
    gate: values.Gates = []
    matrix: Matrix = None
    max_parallel: MaxParallel | None = None
    best: Best | None = None

    @model_serializer(mode="wrap")
    def _only_its_own_keys(self, usual: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {key: value for key, value in usual(self).items() if key in self.model_fields_set}

    @property
    def trial_count(self) -> int:
        """The number of trials, which is 0 unless the step is a sweep."""
        return matrix.count_of(self.matrix) if self.matrix else 0

    @property
    def concurrency(self) -> int:
        """How many of the step's gangs run at once, at most."""
        return min(self.max_parallel or 1, self.trial_count or 1)

    def variables(self, trial: int | None) -> dict[str, str]:
        return matrix.variables_of(self.matrix, trial) if self.matrix and trial is not None else {}


class StepOutline(NamedTuple):
    """As much of a step as decides its tasks in Airflow."""

    name: str
    most_live_tasks: int  # 0 unless it is a sweep

    @property
    def is_a_sweep(self) -> bool:
        return bool(self.most_live_tasks)


def outline_of(steps: Iterable[JobStep]) -> list[StepOutline]:
    """Returns the steps' outlines. An invalid job may repeat a name, and a DAG may not."""
    by_name = {each.name: matrix.most_live_tasks(each.max_parallel) if each.matrix else 0 for each in steps}
    return [StepOutline(*each) for each in by_name.items()]


def have_the_same_tasks(ours: list[StepOutline], theirs: list[StepOutline]) -> bool:
    return [(x.name, x.is_a_sweep) for x in ours] == [(x.name, x.is_a_sweep) for x in theirs]
