"""The `retention` key: for how long a job's runs keep their files."""

from typing import Annotated, Any, Self

from pydantic import BeforeValidator, model_validator

from mayfly.job.fields import Strict
from mayfly.job.units import Age
from mayfly.util.durations import age_text


class Retention(Strict):
    """The time after its end at which a run loses all its `files`, and that at which it loses its `checkpoints`."""

    files: Age | None = None
    checkpoints: Age | None = None

    @model_validator(mode="after")
    def _check_one(self) -> Self:
        if not (self.files or self.checkpoints):
            raise ValueError("give a time, as in 90d or {files: 90d, checkpoints: 7d}.")
        return self

    def __str__(self) -> str:
        ages = {"checkpoints": self.checkpoints, "files": self.files}
        return "a run loses " + ", and ".join(f"its {what} after {age_text(age)}" for what, age in ages.items() if age)


def _parse(value: Any) -> Any:
    return value if isinstance(value, dict | Retention | None) else {"files": value}


JobRetention = Annotated[Retention | None, BeforeValidator(_parse, Retention | Age)]
