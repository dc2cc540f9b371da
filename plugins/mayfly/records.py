"""The base of everything that Mayfly stores as JSON: it carries a format version."""

import json
import math
from datetime import UTC, datetime
from typing import Annotated, Self

from pydantic import BaseModel, PlainSerializer

from mayfly.errors import RecordError

# JSON has no NaN and no infinity, so those are stored as text.
Reading = Annotated[float, PlainSerializer(lambda value: value if math.isfinite(value) else json.dumps(value))]


def now() -> datetime:
    return datetime.now(UTC)


class Record(BaseModel):
    """A subclass whose format changes raises the default of `version`, and migrates older data in a validator."""

    version: int = 1

    @classmethod
    def parse(cls, text: str | bytes, origin: object) -> Self:
        try:
            data = json.loads(text)
            if data["version"] > cls.model_fields["version"].default:
                raise RecordError(f"{origin} is in format {data['version']}, from a newer Mayfly. Upgrade to read it.")
            return cls.model_validate(data)
        except (ValueError, KeyError, TypeError) as error:
            reason = " ".join(str(error).split())[:200]
            raise RecordError(f"{origin} is damaged, and was left alone ({reason}). Mend it.") from error

    def to_json(self) -> str:
        current = self.model_copy(update={"version": type(self).model_fields["version"].default})
        return current.model_dump_json(indent=2) + "\n"
