"""The keys of a sweep: `matrix`, which lists its trials, and `best`, which ranks them."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from mayfly.job.fields import Strict, Text
from mayfly.job.values import Variable, check_variable

MOST_TRIALS = 1000
_FORM = "write each variable's values, as in {LR: [1e-4, 3e-4]}, or a list of trials, as in [{LR: 1e-4}, {LR: 3e-4}]."

Grid = dict[Variable, list[Text]]
Trials = list[dict[Variable, Text]]


def _check(matrix: Any) -> Any:
    if matrix is None:
        return None
    if isinstance(matrix, dict) and matrix:
        matrix = {name: values if isinstance(values, list) else [values] for name, values in matrix.items()}
        columns = list(matrix.items())
    elif isinstance(matrix, list) and matrix and all(isinstance(trial, dict) for trial in matrix):
        columns = [(name, [value]) for trial in matrix for name, value in trial.items()]
    else:
        raise ValueError(_FORM)
    for name, values in columns:
        check_variable(name)
        if not values:
            raise ValueError(f"{name} has no value, so there would be no trial. Give it one or more.")
        if not all(isinstance(value, str) for value in values):
            raise ValueError(f"the values of {name} must be text or numbers. Put others in quotes.")
    if (count := count_of(matrix)) > MOST_TRIALS:
        raise ValueError(f"it makes {count:,} trials, and the most is {MOST_TRIALS:,}. Use fewer values.")
    return matrix


Matrix = Annotated[Grid | Trials | None, BeforeValidator(_check, dict[str, list[str] | str] | list[dict[str, str]])]
MaxParallel = Annotated[int, Field(ge=1, le=256)]


def count_of(matrix: Grid | Trials) -> int:
    """Returns the number of a matrix's trials."""
    return len(matrix) if isinstance(matrix, list) else math.prod(map(len, matrix.values()))


def variables_of(matrix: Grid | Trials, trial: int) -> dict[str, str]:
    """Returns the variables of the trial with this number. In a grid, the last variable changes fastest."""
    if isinstance(matrix, list):
        return matrix[trial]
    chosen = {}
    for name, values in reversed(matrix.items()):
        trial, index = divmod(trial, len(values))
        chosen[name] = values[index]
    return dict(reversed(chosen.items()))


def names_in(matrix: Grid | Trials | None) -> list[str]:
    """Returns the names of all variables that any trial sets."""
    return list({name: None for trial in matrix for name in trial} if isinstance(matrix, list) else matrix or ())


def longest_values(matrix: Grid | Trials | None) -> dict[str, str]:
    """Returns the longest value of each variable."""
    if not isinstance(matrix, list):
        return {name: max(values, key=len) for name, values in (matrix or {}).items()}
    return {name: max((trial.get(name, "") for trial in matrix), key=len) for name in names_in(matrix)}


def variables_text(variables: Mapping[str, str]) -> str:
    return " ".join(f"{name}={value}" for name, value in variables.items())


def most_live_tasks(max_parallel: int | None) -> int:
    """
    Returns how many of a sweep's tasks Airflow keeps started, given the file's `max_parallel`.

    Airflow fixes this when it parses the DAG. It exceeds `max_parallel` so that one run can raise that.
    """
    return max(16, (max_parallel or 1) + 4)


class Best(Strict):
    """The metric by which a sweep's trials are ranked, under `min` or `max`."""

    min: Annotated[Text, Field(min_length=1)] | None = None
    max: Annotated[Text, Field(min_length=1)] | None = None

    @model_validator(mode="after")
    def _check_one_side(self) -> Self:
        if (self.min is None) == (self.max is None):
            raise ValueError("name one metric, as in {min: eval_loss} or {max: accuracy}.")
        return self

    @property
    def metric(self) -> str:
        return self.min or self.max or ""

    def score(self, metrics: Mapping[str, float]) -> float | None:
        """Returns a number that is lower for a better trial, or None if the metric is missing or not finite."""
        value = metrics.get(self.metric, math.nan)
        return (value if self.min else -value) if math.isfinite(value) else None

    def __str__(self) -> str:
        return f"the {'lowest' if self.min else 'highest'} {self.metric}"
