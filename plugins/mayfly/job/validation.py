"""Validates values against a model, and continues past each fault so that none hides another."""

import copy
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, Generic, TypeVar, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from mayfly.job.diagnostics.suggestions import meant_by, unknown_key
from mayfly.job.document import Location

Model = TypeVar("Model", bound=BaseModel)

NO_TARGET = ""  # the target of an invalid placement, which keeps its index in the list
_PLACEHOLDER_VALUES = {"name": "job", "run": "true"}
EXAMPLES = {
    "source": "source: gs://bucket/path",
    "registry_auth": "registry_auth: ID_OF_AN_AIRFLOW_CONNECTION",
    "metric": "metric: accuracy",
    "envs": "envs: {LR: 3e-4}",
    "secrets": "secrets: [HF_TOKEN]",
    "placements": "placements: [{target: local}]",
    "file_mounts": "file_mounts: {/data: {source: gs://bucket/path}}",
    "run": "run: torchrun train.py",
    "target": "target: local",
    "gate": "gate: {metric: accuracy, min: 0.95}",
    "alerts": "alerts: {email: [ml@example.com], slack: slack_default}",
    "steps": "steps: [{name: prepare, run: python prepare.py}, {name: train, run: torchrun train.py}]",
    "name": "name: train",
    "matrix": "matrix: {LR: [1e-4, 3e-4]}",
    "min_gpu_utilization": "min_gpu_utilization: {percent: 10, for: 30m}",
    "retention": "retention: {files: 90d, checkpoints: 7d}",
    "best": "best: {min: eval_loss}",
    "labels": "labels: {team: vision}",
    "artifacts_from_checkpoints": 'artifacts_from_checkpoints: ["*.safetensors", "final"]',
    "pools": "pools: [{name: eval, accelerators: T4, max_nodes: 2}]",
    "program": "program: ../pulumi_programs/my-cluster",
    "config": "config: {aws:region: us-east-1}",
    "zones": "zones: [one, another]",
    "service_account_annotations": "service_account_annotations: {name: value}",
}


class Validation(Generic[Model]):
    """
    Validates a mapping repeatedly, reporting and removing its faults until the rest is valid.

    :param at: The mapping's location in the file.
    :param report: Called with the location and the text of each fault.
    :param renamed: Called with the right and the typed location of each misspelt key, which is checked under its right
        name from then on.
    """

    def __init__(
        self,
        model: type[Model],
        values: Mapping[str, Any],
        at: Location,
        report: Callable[[Location, str], None],
        renamed: Callable[[Location, Location], None],
    ) -> None:
        self._model, self._values, self._at = model, copy.deepcopy(dict(values)), at
        self._report, self._renamed = report, renamed

    def what_is_valid(self, folder: Path) -> Model | None:
        """Returns the model without its invalid values, or None if the values are invalid as a whole."""
        dropped: set[Location] = set()
        while True:
            try:
                return self._model.model_validate(self._values, context={"folder": folder})
            except ValidationError as error:
                problems = error.errors()
            # A misspelt `run` is also a missing one. Report only the misspelling.
            if unknown := dict(self._unknown_keys(problems)):
                for location, valid in unknown.items():
                    self._remove_unknown_key(location, valid)
                continue
            before = copy.deepcopy(self._values)
            for problem in problems:
                location = (*self._at, *(part for part in problem["loc"] if part != "[key]"))
                if problem["type"] != "missing" or location not in dropped:  # then it has been reported as invalid
                    self._report(location, _explain(problem, location))
                dropped.add(location)
                self._drop(problem["loc"])
            if self._values == before:
                return None

    def _unknown_keys(self, problems: list[ErrorDetails]) -> Iterator[tuple[Location, Collection[str]]]:
        for problem in problems:
            location = problem["loc"]
            if problem["type"] == "extra_forbidden":
                yield location, _keys_around(self._model, location)
            elif problem["type"] == "missing" and location[-1] == "target":  # a placement takes any key
                typos = [key for key in problem["input"] if meant_by(key, ["target"])]
                yield from (((*location[:-1], key), ["target"]) for key in typos[:1])

    def _remove_unknown_key(self, location: Location, valid: Collection[str]) -> None:
        """Reports an unknown key and removes it. If it is a typo, its value moves to the key that was meant."""
        parent, key = self._values, str(location[-1])
        for part in location[:-1]:
            if isinstance(parent, list) or part in parent:  # one value may stand in place of a list
                parent = parent[part]
        is_the_runs = location[0] == "steps" and len(location) == 3 and key in self._model.model_fields
        problem = f"`{key}` is for the whole run. Move it to the top level." if is_the_runs else unknown_key(key, valid)
        self._report((*self._at, *location), problem)
        value = parent.pop(key)
        if not is_the_runs and (meant := meant_by(key, valid)) and meant not in parent:
            parent[meant] = value
            self._renamed((*self._at, *location[:-1], meant), (*self._at, *location))

    def _drop(self, location: Location) -> None:
        """Removes or replaces an invalid value, changing as little as leaves the rest valid."""
        key, value = (str(location[0]), self._values.get(str(location[0]))) if location else ("", None)
        if key == "placements" and location[1:] and isinstance(value, list):
            value[int(location[1])] = {"target": NO_TARGET}
        elif key == "steps" and location[1:] and isinstance(value, list):
            value[int(location[1])] = _step_without(value[int(location[1])], location)
        elif key == "steps":
            self._values = {"run": _PLACEHOLDER_VALUES["run"]} | {k: v for k, v in self._values.items() if k != key}
        elif key in {"envs", "labels", "file_mounts"} and location[1:] and isinstance(value, dict):
            value.pop(location[1], None)
        elif key in _PLACEHOLDER_VALUES:
            self._values[key] = _PLACEHOLDER_VALUES[key]
        else:
            self._values.pop(key, None)


def _step_without(step: Any, location: Location) -> dict[str, Any]:
    """Returns a step without its invalid value. It keeps its index in the list, and so needs a name."""
    name = {"name": f"step-{int(location[1]) + 1}"}
    if not isinstance(step, dict) or not location[2:]:
        return name | {"run": _PLACEHOLDER_VALUES["run"]}
    if location[2] in {"envs", "file_mounts"} and location[3:] and isinstance(entries := step.get(location[2]), dict):
        return step | {location[2]: {key: value for key, value in entries.items() if key != location[3]}}
    return name | {key: value for key, value in step.items() if key != location[2]}


def _explain(problem: ErrorDetails, location: Location) -> str:
    key = ".".join(part.partition("=")[0] for part in location if isinstance(part, str))
    example = next(filter(None, (EXAMPLES.get(str(part)) for part in reversed(location))), None)
    match problem["type"]:
        case "missing":
            return f"`{location[-1]}` is missing. Add it" + (f", as in `{example}`." if example else ".")
        case "value_error":
            return f"{key}: {problem['ctx']['error']}"
        case "string_type" if key == "registry_auth" or "artifacts_from_checkpoints" in location:
            return f"{key}: write it as in `{example}`."
        case "string_type" | "path_type":
            return f"{key}: expected text, not a list or mapping. Put it in quotes, or several lines after `|`."
        case "dict_type" | "list_type" | "model_type" | "too_short":
            return f"{key}: write it as in `{example}`."
        case "too_long":
            return (
                f"{key}: it has {problem['ctx']['actual_length']} entries. The most is {problem['ctx']['max_length']}."
            )
        case "int_parsing" | "int_type" | "int_parsing_size":
            return f"{key}: {problem['input']!r} is not a whole number. Write one in digits, as in 2."
        case "bool_parsing" | "bool_type":
            return f"{key}: write true or false, not {problem['input']!r}."
        case "greater_than_equal":
            return f"{key}: {problem['input']} is too small. The least is {problem['ctx']['ge']}."
        case "less_than_equal":
            return f"{key}: {problem['input']} is too large. The most is {problem['ctx']['le']}."
        case _:
            return f"{key}: {problem['msg'].partition(', unable')[0].lower()}, not {problem['input']!r}."


def _keys_around(model: type[BaseModel], location: Location) -> Collection[str]:
    """Returns the valid keys of the mapping that holds the location's last key."""
    for key in (part for part in location[:-1] if part in model.model_fields):
        inner = (each for each in get_args(model.model_fields[str(key)].annotation) if hasattr(each, "model_fields"))
        model = next(inner, model)
    return [field.alias or name for name, field in model.model_fields.items()]
