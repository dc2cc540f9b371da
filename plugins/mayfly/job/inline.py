"""A job that is written in Python, and Python's values as the text that a job file would have."""

import json
import math
import sys
from collections.abc import Mapping, Sequence
from datetime import date, timedelta
from os import PathLike
from pathlib import Path
from typing import Any

import yaml

from mayfly.errors import BadInputError
from mayfly.util.durations import duration_text


class InlineJob:
    """
    A job that is built in Python, for a `MayflyTaskGroup`. It is public as `mayfly.Job`.

    Building one never raises, since a DAG that fails to import cannot clean up its live runs. The group's first task
    validates it as it would a file. Relative paths start at the folder of the Python file that builds it.

    :param keys: The keys of a job file, with plain values. A `Path` or a `timedelta` works where its text would.
    """

    def __init__(self, **keys: Any) -> None:
        caller = sys._getframe(1)
        self._keys, self._line = keys, caller.f_lineno
        self._path = Path(caller.f_code.co_filename).absolute()

    def __repr__(self) -> str:
        return f"mayfly.Job(name={self._keys.get('name')!r})"


class JobText:
    """
    A job in Python as YAML, with the place where it was built.

    :param name: The job's name, unless it has one.
    """

    def __init__(self, job: InlineJob, name: str) -> None:
        self._keys = {"name": name} | {key: value for key, value in job._keys.items() if value is not None}
        self.name, self.path, self.line = str(self._keys["name"]), job._path, job._line

    def to_yaml(self) -> str:
        try:
            plain = {key: _plain(key, value) for key, value in self._keys.items()}
            if isinstance(envs := plain.get("envs"), dict):  # in a file, `null` is the text that was typed
                plain["envs"] = {name: "" if value is None else value for name, value in envs.items()}
        except BadInputError as error:
            advice = "To use the result of another task, put it in the group's `overrides`."
            raise BadInputError(f"{self.path}:{self.line}: {error} {advice}") from None
        return yaml.safe_dump(plain, default_style='"', allow_unicode=True, sort_keys=False, width=math.inf)


def as_text(key: str, value: Any) -> str:
    """Returns the value of an override as `--set` would be given it."""
    plain = _plain(key, value)
    return "" if plain is None else plain if isinstance(plain, str) else json.dumps(plain, ensure_ascii=False)


def _plain(key: str, value: Any) -> Any:
    match value:
        case None | bool():
            return value
        case str() | int() | float():  # without their subclasses, such as an enum's, which YAML cannot write
            return json.loads(json.dumps(value))
        case PathLike():
            return str(value)
        case timedelta():
            return duration_text(value) or "0s"
        case date():
            return value.isoformat()
        case Mapping():
            return {str(name): _plain(f"{key}.{name}", item) for name, item in value.items()}
        case Sequence() if not isinstance(value, bytes):
            return [_plain(key, item) for item in value]
    raise BadInputError(f"{key}: a job takes text, numbers, lists and mappings, not a {type(value).__name__}.")
