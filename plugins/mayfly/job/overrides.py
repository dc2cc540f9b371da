"""Applies a run's overrides, such as those of `--set`, to the values of a job file."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from mayfly.job.diagnostics.suggestions import nearest, unknown_key
from mayfly.job.document import Document, DocumentError, Location, without_nulls
from mayfly.job.matrix import most_live_tasks
from mayfly.job.model import Job
from mayfly.job.steps import SWEEP_KEYS, JobStep

_KEYS_OF_THE_DAG = {"name", "schedule", "timezone", "max_active_runs", "steps", "retention"}
_STRUCTURED_KEYS = {"envs", "secrets", "placements", "labels", "pod_config", "file_mounts", "gate", "alerts"}
_STRUCTURED_KEYS |= {"matrix", "best", "min_gpu_utilization"}
_MAY_BE_STRUCTURED = {"accelerators", "artifacts_from_checkpoints"}

Values = dict[str, Any]


class _Refusal(Exception):
    """Why an override cannot be applied."""


def apply_override(values: Values, key: str, text: str, report: Callable[[Location, str], None]) -> Location:
    """Changes `values` in place, reports any fault, and returns the location of the value that was replaced."""
    steps = values["steps"] if isinstance(values.get("steps"), list) else []
    steps = [each if isinstance(each, dict) else {} for each in steps]
    section, location = _Section(values, Job.model_fields, {}, steps or [values]), ()
    at: Location = location
    try:
        if key.startswith("steps."):
            name, _, key = key.removeprefix("steps.").partition(".")
            names = [str(each.get("name")) for each in steps]
            if name not in names or not key:
                at, key = ("steps", len(steps)), ""
                known = f"Its steps are: {', '.join(names)}." if names else "It has no steps."
                raise _Refusal(f"write steps.NAME.KEY, with the name of one of the job's steps. {known}")
            step = steps[names.index(name)]
            section, at = _Section(step, JobStep.model_fields, values, [step]), ("steps", names.index(name))
        section.set(key, text)
    except _Refusal as refusal:
        report(_location(at, key), str(refusal))
    return _location(at, key)


def _location(at: Location, key: str) -> Location:
    head, _, name = key.partition(".")
    return (*at, head, name) if head in {"envs", "matrix"} and name else (*at, key)


@dataclass(frozen=True)
class _Section:
    """
    The top level of a job file, or one of its steps.

    :param keys: The keys that it may have.
    :param defaults: The values that it inherits.
    :param users: The sections whose scripts get its `envs`.
    """

    values: Values
    keys: Collection[str]
    defaults: Values
    users: list[Values]

    def set(self, key: str, text: str) -> None:
        head, _, name = key.partition(".")
        if head in SWEEP_KEYS:
            self._check_sweep(head, text)
        if head == "envs" and name:
            self._set_variable(name, text)
        elif head == "matrix" and name:
            self._set_values_of(name, text)
        elif key not in self.keys:
            variables = [f"envs.{name}" for name in _mapping(self.values, "envs")]
            raise _Refusal(unknown_key(key, [*self.keys, *variables]))
        elif key in _KEYS_OF_THE_DAG:
            advice = "Change it in the file" + ", or one key of a step with steps.NAME.KEY" * (key == "steps")
            raise _Refusal(f"`{key}` belongs to the job, not to one run. {advice}.")
        elif not text:
            self.values.pop(key, None)
        elif key in _STRUCTURED_KEYS or (key in _MAY_BE_STRUCTURED and text.startswith(('["', '{"'))):
            self.values.update(without_nulls({key: _parsed(text)}))
        else:
            self.values[key] = text

    def _check_sweep(self, key: str, text: str) -> None:
        if "matrix" not in self.values or (key == "best" and key not in self.values):
            where = "For a step's, write steps.NAME before it." if "steps" in self.values else "Add it to the file."
            raise _Refusal(f"a run can change `{key}` only where the file has a sweep with it. {where}")
        if not text.strip() and key != "max_parallel":
            raise _Refusal(f"`{key}` cannot be empty. Give it a value, or take it out of the file.")
        usual = str(self.values.get("max_parallel"))
        most = most_live_tasks(int(usual) if usual.isdecimal() and len(usual) < 5 else None)
        if key == "max_parallel" and text.strip().isdecimal() and float(text) > most:
            raise _Refusal(f"one run can raise it to {most}. For more, raise it in the file.")

    def _set_variable(self, name: str, text: str) -> None:
        if not isinstance(own := self.values.get("envs", {}), dict):
            return  # the model refuses that
        known = _mapping(self.defaults, "envs") | own
        self.values["envs"] = own | {name: text}
        if text == known.get(name):  # the trigger form sends every field
            return
        if all(name in _mapping(each, "matrix") for each in self.users):
            raise _Refusal(f"`matrix` sets {name}, so this would change nothing. Set `matrix.{name}`.")
        if all(each is not self.values and name in _mapping(each, "envs") for each in self.users):
            raise _Refusal(f"each step sets its own {name}, so this would change nothing. Set steps.NAME.envs.{name}.")
        owners = [each for each in self.users if each is not self.values and name in _variables_in(each)]
        if name not in known and owners:
            kind = "envs" if name in _mapping(owners[0], "envs") else "matrix"
            raise _Refusal(f"{name} belongs to a step. Set `steps.{owners[0].get('name')}.{kind}.{name}`.")
        if name not in known and (meant := nearest(name, known, cutoff=0.8)):
            raise _Refusal(
                f"the job has no {name}. Did you mean `envs.{meant}`? If not, add {name} to the file's `envs`."
            )

    def _set_values_of(self, name: str, text: str) -> None:
        if not isinstance(matrix := self.values["matrix"], dict):
            raise _Refusal("this matrix is a list of trials. Set `matrix` as a whole.")
        if name not in matrix:
            raise _Refusal(f"the matrix has no {name}. It has: {', '.join(matrix)}.")
        listed = text if text.lstrip().startswith("[") else f"[{text}]"
        self.values["matrix"] = matrix | {name: _parsed(listed)}


def _variables_in(section: Values) -> set[str]:
    return {*_mapping(section, "envs"), *_mapping(section, "matrix")}


def _mapping(section: Values, key: str) -> Values:
    return value if isinstance(value := section.get(key), dict) else {}


def _parsed(text: str) -> Any:
    try:
        document = Document.parse(text)
    except DocumentError as error:
        raise _Refusal(str(error)) from None
    if document.faults:
        raise _Refusal(" ".join(problem for _, problem in document.faults))
    return document.value
