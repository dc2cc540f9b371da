"""The base of everything that Mayfly stores as JSON, each record in the lowest format version that holds it."""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Annotated, Any, ClassVar, Self

import pydantic_core
from pydantic import BaseModel, ConfigDict, JsonValue, PlainSerializer

from mayfly.errors import RecordError

# JSON has no NaN and no infinity, so those are stored as text.
MetricValue = Annotated[float, PlainSerializer(lambda value: value if math.isfinite(value) else json.dumps(value))]

Json = dict[str, Any]

# For a model with a field that was renamed. Its alias is the key under which it was released.
STORED_UNDER_ALIASES = ConfigDict(validate_by_name=True, serialize_by_alias=True)


def now() -> datetime:
    return datetime.now(UTC)


@dataclass(frozen=True, kw_only=True)
class Addition:
    """Something in a record that the oldest supported release does not know."""

    path: str  # with dots, and * for each item of a list or a dict
    version: int  # of a record that uses it. Do not raise it if that release can safely ignore the addition.
    decides_outcome: bool = False  # for a job key: a Mayfly that ignores it may end the run, but not as a success

    def is_used(self, value: JsonValue) -> bool:
        raise NotImplementedError

    def hide(self, parent: Json, key: str) -> None:
        """Changes the stored value to what that release would have written."""
        raise NotImplementedError

    def places(self, data: Json) -> Iterator[tuple[Json, str]]:
        """Yields each object in `data` that has this addition, with its key there."""
        return _places(data, self.path.split("."))


@dataclass(frozen=True, kw_only=True)
class NewField(Addition):
    """A field that is stored only when it differs from its default."""

    default: JsonValue

    def is_used(self, value: JsonValue) -> bool:
        return value != self.default

    def hide(self, parent: Json, key: str) -> None:
        del parent[key]


@dataclass(frozen=True, kw_only=True)
class NewValue(Addition):
    """A new value of an old field."""

    value: JsonValue
    substitute: JsonValue  # the nearest value that an older Mayfly accepts

    def is_used(self, value: JsonValue) -> bool:
        return value == self.value

    def hide(self, parent: Json, key: str) -> None:
        parent[key] = self.substitute


@dataclass(frozen=True, kw_only=True)
class NewMapping(Addition):
    """A mapping as the value of an old field that took none. An older Mayfly sees null."""

    def is_used(self, value: JsonValue) -> bool:
        return isinstance(value, dict)

    def hide(self, parent: Json, key: str) -> None:
        parent[key] = None


def _places(data: Any, path: Sequence[str]) -> Iterator[tuple[Json, str]]:
    key, *rest = path
    if key == "*":
        for item in data.values() if isinstance(data, dict) else data or ():
            yield from _places(item, rest)
    elif isinstance(data, dict) and key in data:
        yield from _places(data[key], rest) if rest else [(data, key)]


class Record(BaseModel):
    """
    A versioned JSON record.

    An older Mayfly leaves a record of a newer version alone. So the default of `version` stays as it was released, and
    whatever a subclass gains is listed in `additions`, which raise the version only where they are used.
    """

    additions: ClassVar[Sequence[Addition]] = ()

    version: int = 1

    @classmethod
    def newest_version(cls) -> int:
        return max([int(cls.model_fields["version"].default), *(each.version for each in cls.additions)])

    @classmethod
    def parse(cls, text: str | bytes, origin: object) -> Self:
        """Parses a stored record, which `origin` names in errors. Raises RecordError if it is damaged or too new."""
        try:
            data = json.loads(text)
            del text  # frees memory: a receipt's text can be long
            if data["version"] > cls.newest_version():
                raise RecordError(f"{origin} is in format {data['version']}, from a newer Mayfly. Upgrade to read it.")
            cls._after_reading(data)
            return cls.model_validate(data)
        except (ValueError, KeyError, TypeError) as error:
            reason = " ".join(str(error).split())[:200]
            raise RecordError(f"{origin} is damaged, and was left alone ({reason}). Fix it.") from error

    def to_json(self) -> str:
        data = json.loads(self.model_dump_json()) | {"version": type(self).model_fields["version"].default}
        for addition in self.additions:
            for parent, key in addition.places(data):
                if addition.is_used(parent[key]):
                    data["version"] = max(data["version"], addition.version)
                elif isinstance(addition, NewField):
                    addition.hide(parent, key)
        self._before_writing(data)
        return pydantic_core.to_json(data, indent=2).decode() + "\n"

    @classmethod
    def _before_writing(cls, data: Json) -> None:
        """Converts the fields to the stored form, in place. A subclass overrides it if the two differ."""

    @classmethod
    def _after_reading(cls, data: Json) -> None:
        """Converts the stored form to the fields, in place. It is the reverse of `_before_writing`."""
