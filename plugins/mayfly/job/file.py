"""A job file with its overrides, checked against a model. Every refusal names the file and the line."""

import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from mayfly.errors import BadInputError
from mayfly.job.document import MAX_BYTES, Document, DocumentError, Location, Null
from mayfly.job.hints import mistaken_key, nearest, stands_for, unknown_key
from mayfly.job.model import Job

Model = TypeVar("Model", bound=BaseModel)

_KEYS_OF_THE_DAG = {"name", "schedule", "timezone", "max_active_runs"}
_STRUCTURED_KEYS = {"envs", "secrets", "placements", "labels", "pod_config", "file_mounts", "gate", "alerts"}
_EXAMPLES = {
    "source": "source: gs://bucket/path",
    "schedule": 'schedule: "0 2 * * *"',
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
    "labels": "labels: {team: vision}",
    "artifacts_from_checkpoints": 'artifacts_from_checkpoints: ["*.safetensors", "final"]',
    "pools": "pools: [{name: eval, accelerators: T4, max_nodes: 2}]",
    "zones": "zones: [one, another]",
    "service_account_annotations": "service_account_annotations: {name: value}",
}


def job_files_in(folder: Path) -> list[Path]:
    found = (path for path in folder.glob("*") if path.suffix.lower() in {".yaml", ".yml"})
    return sorted(path for path in found if not path.name.startswith(".") and not path.is_dir())


class JobFile:
    """`overrides` maps a top-level key, or `envs.NAME`, to the text that replaces its value."""

    def __init__(self, path: Path, overrides: Mapping[str, str] | None = None) -> None:
        self.path = path
        self._overridden: dict[Location, str] = {}
        try:
            with path.open("rb") as file:
                self._document = Document.parse(file.read(MAX_BYTES + 1))
        except OSError as error:
            raise BadInputError(f"{path}: cannot be read ({error.strerror}). Check the path.") from error
        except DocumentError as error:
            raise BadInputError(f"{path}:{error.line}: {error}") from error
        if not isinstance(self._document.value, dict):
            raise self.refusal((), f"a job is a mapping of keys, with at least `{_EXAMPLES['run']}`.")
        name_from_file = re.sub(r"[^\w.-]+|\.\.+", "-", path.stem).strip("-.")[:100]
        # As in Compose, a key that starts with x- only holds anchors.
        keys = {key: value for key, value in self._document.value.items() if not key.startswith("x-")}
        self._values = {"name": name_from_file} | _without_nulls(keys)
        for key, text in (overrides or {}).items():
            self._override(key, text)

    @property
    def name(self) -> str:
        """Known also when the rest of the file is wrong."""
        return str(self._values["name"])

    def job(self) -> Job:
        job = self.check(Job, self._values)
        if both := sorted(set(job.secrets) & set(job.envs)):
            raise self.refusal(("envs", both[0]), f"{both[0]} is in `secrets` too. Keep it in one place.")
        return job

    def check(self, model: type[Model], values: Mapping[str, Any], at: Location = ()) -> Model:
        try:
            return model.model_validate(values, context={"folder": self.path.absolute().parent})
        except ValidationError as error:
            # A misspelt `run` is also a missing one. The misspelling is the news.
            problems = sorted(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
            lines = [self._explain(model, problem, at) for problem in problems]
            raise BadInputError("\n".join(dict.fromkeys(lines))) from None

    def refusal(self, location: Location, problem: str) -> BadInputError:
        for prefix, key in self._overridden.items():
            if location[: len(prefix)] == prefix:
                return BadInputError(f"{self.path}: the value given for {key}: {problem.removeprefix(f'{key}: ')}")
        return BadInputError(f"{self.path}:{self._document.line_of(location)}: {problem}")

    def _explain(self, model: type[BaseModel], problem: ErrorDetails, at: Location) -> str:
        location = (*at, *(part for part in problem["loc"] if part != "[key]"))
        key = ".".join(part.partition("=")[0] for part in location if isinstance(part, str))
        example = next(filter(None, (_EXAMPLES.get(str(part)) for part in reversed(location))), None)
        match problem["type"]:
            case "extra_forbidden":
                text = unknown_key(str(location[-1]), _keys_around(model, problem["loc"]))
            case "missing" if typo := stands_for(str(location[-1]), problem["input"]):
                location, text = (*location[:-1], typo), mistaken_key(typo, str(location[-1]))
            case "missing":
                text = f"`{location[-1]}` is missing. Add it, as in `{example}`."
            case "value_error":
                text = f"{key}: {problem['ctx']['error']}"
            case "string_type" if key in {"schedule", "registry_auth"} or location[0] == "artifacts_from_checkpoints":
                text = f"{key}: write it as in `{example}`."
            case "string_type" | "path_type":
                text = f"{key}: expected text, not a list or mapping. Put it in quotes, or several lines after `|`."
            case "dict_type" | "list_type" | "model_type" | "too_short":
                text = f"{key}: write it as in `{example}`."
            case "int_parsing" | "int_type" | "int_parsing_size":
                text = f"{key}: {problem['input']!r} is no whole number. Write one in digits, as in 2."
            case "bool_parsing" | "bool_type":
                text = f"{key}: write true or false, not {problem['input']!r}."
            case "greater_than_equal":
                text = f"{key}: {problem['input']} is too small. The least is {problem['ctx']['ge']}."
            case "less_than_equal":
                text = f"{key}: {problem['input']} is too large. The most is {problem['ctx']['le']}."
            case _:
                text = f"{key}: {problem['msg'].partition(', unable')[0].lower()}, not {problem['input']!r}."
        return str(self.refusal(location, text))

    def _override(self, key: str, text: str) -> None:
        section, _, variable = key.partition(".")
        location = (section, variable) if section == "envs" and variable else (key,)
        self._overridden[location] = key
        if len(location) == 2:
            self._override_variable(variable, text)
        elif key not in Job.model_fields:
            variables = [f"envs.{name}" for name in self._values.get("envs", {})]
            raise self.refusal(location, unknown_key(key, [*Job.model_fields, *variables]))
        elif key in _KEYS_OF_THE_DAG:
            raise self.refusal(location, f"`{key}` belongs to the job, not to one run. Change it in the file.")
        elif not text:
            self._values.pop(key, None)
        elif key in _STRUCTURED_KEYS:
            try:
                self._values |= _without_nulls({key: Document.parse(text).value})
            except DocumentError as error:
                raise self.refusal(location, str(error)) from error
        else:
            self._values[key] = text

    def _override_variable(self, name: str, text: str) -> None:
        envs = self._values.get("envs", {})
        if not isinstance(envs, dict):
            return  # the model refuses that
        if name not in envs and (meant := nearest(name, envs, cutoff=0.8)):
            problem = f"the job has no {name}. Did you mean `envs.{meant}`? If not, add {name} to the file's `envs`."
            raise self.refusal(("envs", name), problem)
        self._values["envs"] = envs | {name: text}


def _keys_around(model: type[BaseModel], location: Location) -> Collection[str]:
    """The keys that the mapping takes in which the location ends."""
    for key in (part for part in location[:-1] if part in model.model_fields):
        inner = (each for each in get_args(model.model_fields[str(key)].annotation) if hasattr(each, "model_fields"))
        model = next(inner, model)
    return model.model_fields


def _without_nulls(value: Any) -> Any:
    if isinstance(value, list):
        return [_without_nulls(item) for item in value]
    if isinstance(value, dict):
        kept = {key: item for key, item in value.items() if not isinstance(item, Null)}
        if isinstance(mounts := kept.get("file_mounts"), dict):  # a path without a source is a mistake to report
            kept["file_mounts"] = {path: "" if isinstance(each, Null) else each for path, each in mounts.items()}
        return {key: item if key in {"envs", "labels"} else _without_nulls(item) for key, item in kept.items()}
    return value
