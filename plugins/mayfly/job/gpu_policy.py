"""The `min_gpu_utilization` key: how little its GPUs may do before a job is stopped."""

from datetime import timedelta
from typing import Annotated, Any

from pydantic import BeforeValidator, ConfigDict, Field

from mayfly.job.fields import Strict
from mayfly.job.units import Duration
from mayfly.util.durations import duration_text

# Without the key, this much raises an alert.
IDLE_PERCENT, USUAL_WINDOW = 2, timedelta(minutes=30)


def _parse_percent(value: Any) -> Any:
    try:
        percent = float(str(value).strip().removesuffix("%"))
    except ValueError:
        percent = 0
    if not 1 <= percent <= 100:
        raise ValueError(f"{value!r} is not a percentage from 1 to 100. Write it as in 10.")
    return percent


class MinGpuUtilization(Strict):
    """The least mean use of the job's GPUs, and the time over which that is measured."""

    model_config = ConfigDict(serialize_by_alias=True)

    percent: Annotated[float, BeforeValidator(_parse_percent, float | str)]
    window: Duration = Field(default=USUAL_WINDOW, alias="for")

    def __str__(self) -> str:
        return f"below {self.percent:g}% for {duration_text(self.window)}"
