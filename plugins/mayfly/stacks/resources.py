"""A resource as a stack's state or an engine event describes it, and the encryption of its values."""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

_SIGNATURE, _OF_A_SECRET = "4dabf18193072939515e22adb298388d", "1b47061264138c4ac30d75fd1eb44270"
_STACK = "pulumi:pulumi:Stack"


@dataclass(frozen=True)
class Resource:
    """One resource of a stack."""

    type: str
    urn: str
    inputs: Mapping[str, Any] = field(repr=False)

    @classmethod
    def in_state(cls, entry: Mapping[str, Any]) -> Self:
        return cls(entry["type"], entry["urn"], entry.get("inputs") or {})

    @property
    def is_a_provider(self) -> bool:
        return self.type.startswith("pulumi:")

    def __str__(self) -> str:
        """Returns its type and name, with its name in the cloud if that is another."""
        name, physical = self.urn.rpartition("::")[2], self.inputs.get("name")
        return f"{self.type} {name}" + (f" ({physical})" if isinstance(physical, str) and physical != name else "")


def mark_secret(resources: list[dict[str, Any]], output: str, texts: Collection[str]) -> bool:
    """
    Marks a stack's output as secret in its exported state, and every value that holds one of the texts.

    Returns whether anything has changed. Pulumi encrypts those values when it imports the state.
    """

    def marked(value: Any) -> Any:
        if isinstance(value, dict) and _SIGNATURE not in value:
            return {key: marked(item) for key, item in value.items()}
        if isinstance(value, list):
            return [marked(item) for item in value]
        return _secret(value) if isinstance(value, str) and any(text in value for text in texts) else value

    before = json.dumps(resources)
    for each in resources:
        if each["type"] == _STACK and _SIGNATURE not in json.dumps(each["outputs"][output]):
            each["outputs"][output] = _secret(each["outputs"][output])
        each |= {key: marked(each[key]) for key in ("inputs", "outputs") if key in each}
    return json.dumps(resources) != before


def _secret(value: Any) -> dict[str, str]:
    return {_SIGNATURE: _OF_A_SECRET, "plaintext": json.dumps(value)}
