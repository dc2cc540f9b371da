"""Reads a job file and applies a run's overrides. One error lists all of its faults, each with the file and line."""

import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from mayfly.errors import BadInputError
from mayfly.job import foreign
from mayfly.job.diagnostics.suggestions import nearest, unknown
from mayfly.job.document import MAX_BYTES, Document, DocumentError, Location, without_nulls
from mayfly.job.inline import JobText
from mayfly.job.model import Job
from mayfly.job.overrides import apply_override
from mayfly.job.step_checks import step_problems
from mayfly.job.validation import EXAMPLES, Model, Validation


def job_files_in(folder: Path) -> list[Path]:
    found = (path for path in folder.glob("*") if path.suffix.lower() in {".yaml", ".yml"})
    return sorted(path for path in found if not path.name.startswith(".") and not path.is_dir())


class JobFile:
    """
    A job file that is being validated.

    It collects faults, so that they can all be reported together.

    :param source: The YAML file, or a job that was built in Python.
    :param overrides: Maps a key, such as `num_nodes` or `steps.train.envs.LR`, to the text that replaces its value.
    """

    def __init__(self, source: Path | JobText, overrides: Mapping[str, str] | None = None) -> None:
        self.path = path = source if isinstance(source, Path) else source.path
        self._only_line = None if isinstance(source, Path) else source.line
        self._overridden: dict[Location, str] = {}
        self._written_at: dict[Location, Location] = {}  # where the file has a value that was given another key
        self._faulty: set[Location] = set()
        try:
            self._document = Document.parse(_read(source) if isinstance(source, Path) else source.to_yaml())
        except DocumentError as error:
            raise BadInputError(f"{self._place(error.line)}: {error}") from error
        self._faults = [(line, f"{self._place(line)}: {problem}") for line, problem in self._document.faults]
        self._misread_lines = {line for line, _ in self._document.faults}
        if not isinstance(self._document.value, dict):
            self.report((), f"a job is a mapping of keys, with at least `{EXAMPLES['run']}`.")
            self.refuse_if_faulty()
        name_from_file = re.sub(r"[^\w.-]+|\.\.+", "-", path.stem).strip("-.")[:100]
        # As in Compose, a key that starts with x- only holds anchors.
        keys = {key: value for key, value in self._document.value.items() if not key.startswith("x-")}
        self._values = {"name": name_from_file} | without_nulls(keys)
        for key, text in (overrides or {}).items():
            self._override(key, text)
        self._translate()

    @property
    def name(self) -> str:
        """The job's name, which is known even if the rest of the file is invalid."""
        return str(self._values["name"])

    def job(self) -> Job:
        """Returns the job, or raises BadInputError with all of the file's faults."""
        job = self.valid_part()
        self.refuse_if_faulty()
        return job

    def valid_part(self) -> Job:
        """Returns the job without its invalid values, so that later checks can find more faults."""
        job = self.check(Job, self._values)
        assert job is not None
        for name in sorted(set(job.secrets) & set(job.envs)):
            self.report(("envs", name), f"{name} is in `secrets` too. Keep it in one place.")
        for location, problem in step_problems(job, self.has_refused):
            self.report(location, problem)
        return job

    def check(self, model: type[Model], values: Mapping[str, Any], at: Location = ()) -> Model | None:
        """Validates the values at a location against a model, records their faults, and returns the valid part."""
        validation = Validation(model, values, at, self._report_a_value, self._written_at.__setitem__)
        return validation.what_is_valid(self.path.absolute().parent)

    def report(self, location: Location, problem: str) -> None:
        """Records a fault, with the line or the override that its location comes from."""
        for prefix, key in self._overridden.items():
            if location[: len(prefix)] == prefix:
                self._faults.append((0, f"{self.path}: the value given for {key}: {problem.removeprefix(f'{key}: ')}"))
                return
        written = self._as_written(location)
        if (line := self._document.line_of(written)) not in self._misread_lines:
            self._faults.append((line, f"{self._place(line)}: {problem}"))

    def has(self, key: str) -> bool:
        return key in self._values or (key,) in self._written_at

    def has_refused(self, location: Location) -> bool:
        """Returns whether a value at or below this location was invalid, and so is missing from the valid part."""
        return any(each[: len(location)] == location for each in self._faulty)

    def refuse_if_faulty(self) -> None:
        if self._faults:
            in_order = sorted(self._faults, key=lambda fault: fault[0])
            raise BadInputError("\n".join(dict.fromkeys(text for _, text in in_order)))

    def typed(self, location: Location) -> str:
        """Returns the last key of a location as the file spells it."""
        return str(self._written_at.get(location, location)[-1])

    def _place(self, line: int) -> str:
        return f"{self.path}:{self._only_line or line}"

    def _report_a_value(self, location: Location, problem: str) -> None:
        self._faulty.add(location)
        if location[:1] == ("file_mounts",) and location[1:]:  # an invalid path was replaced by a placeholder
            problem = problem.replace(str(location[1]), str(self._as_written(location[:2])[1]), 1)
        self.report(location, problem)

    def _as_written(self, location: Location) -> Location:
        for end in range(len(location), 0, -1):
            if location[:end] in self._written_at:
                location = (*self._written_at[location[:end]], *location[end:])
        return location

    def _translate(self) -> None:
        """Reports SkyPilot's and dstack's keys as faults, and puts Mayfly's in their place so that they are checked."""
        for at, advice in foreign.take_foreign_keys(self._values):
            key, text = ".".join(map(str, at)), advice.text
            for ours, value in advice.instead.items():
                if ours in self._values:
                    text += f" The file has `{ours}` already: merge the two."
                else:
                    self._values[ours], self._written_at[ours,] = value, at
            if at[1:]:
                self.report(at, f"{key}: {text}")
            else:
                problem = f"{key}: Mayfly uses another format for it." if key in Job.model_fields else unknown(key)
                self.report(at, f"{problem} {text}")
            if not advice.instead and at[-1] in {"gpu", "gpus", "accelerators"}:
                self._faulty.add(("accelerators",))
        if isinstance(mounts := self._values.get("file_mounts"), dict):
            typed, faults = foreign.take_foreign_mounts(mounts)
            for location, problem in faults:
                self.report(location, problem)
            self._written_at |= {("file_mounts", path): ("file_mounts", text) for path, text in typed.items()}

    def _override(self, key: str, text: str) -> None:
        faults: list[tuple[Location, str]] = []
        self._overridden[apply_override(self._values, key, text, lambda *fault: faults.append(fault))] = key
        for location, problem in faults:
            self.report(location, problem)


def _read(path: Path) -> bytes:
    if path.suffix in {".py", ".sh", ".ipynb"}:
        raise BadInputError(f"{path} is a script, not a job file. Write a YAML file whose `run` starts it.")
    try:
        with path.open("rb") as file:
            return file.read(MAX_BYTES + 1)
    except OSError as error:
        raise BadInputError(f"{path}: cannot be read ({error.strerror}). Check the path.") from error


def job_file_named(name: str, folder: Path) -> Path:
    """Returns the file of the job with this name, or else the file of that name. Raises BadInputError."""
    by_name: dict[str, Path] = {}
    paths = sorted(job_files_in(folder), key=lambda path: path.stem != name)
    for path in paths:
        with suppress(BadInputError):
            by_name.setdefault(JobFile(path).name, path)
        if name in by_name:
            return by_name[name]
    if paths and paths[0].stem == name:
        return paths[0]
    hint = f"Did you mean `{meant}`?" if (meant := nearest(name, by_name)) else f"Jobs: {', '.join(by_name) or 'none'}."
    raise BadInputError(f"There is no job `{name}` in {folder}. {hint}")
