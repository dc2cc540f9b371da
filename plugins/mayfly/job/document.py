"""YAML read as text: `3e-4`, `010` and `no` stay what was typed, and every value keeps its line."""

from dataclasses import dataclass, field
from typing import Any

import yaml

Location = tuple[str | int, ...]

MAX_BYTES = 256 * 1024
MAX_VALUES = 10_000
MAX_DEPTH = 20


class Null(str):
    """An unquoted `null`, `~` or nothing. It unsets a key; as a variable's value it is the text that was typed."""


class Typed(str):
    """Unquoted, and a whole number or a boolean to YAML. It is text too, except where Kubernetes wants the other."""

    @property
    def meaning(self) -> Any:
        return yaml.safe_load(str(self))


class DocumentError(Exception):
    def __init__(self, line: int, problem: str) -> None:
        super().__init__(problem)
        self.line = line


class _Loader(yaml.SafeLoader):
    def get_event(self) -> Any:
        event = super().get_event()  # type: ignore[no-untyped-call]
        # YAML would drop the `!` of `run: ! grep nan log` without a word.
        if (tag := getattr(event, "tag", None)) and tag.startswith("!"):
            raise DocumentError(event.start_mark.line + 1, f"YAML reads {tag} as a tag. Put the value in quotes.")
        return event


@dataclass
class Document:
    value: Any = None
    lines: dict[Location, int] = field(default_factory=dict)

    @classmethod
    def parse(cls, source: bytes | str) -> "Document":
        if len(source) > MAX_BYTES:
            raise DocumentError(1, f"the file is larger than {MAX_BYTES // 1024} KB. Move scripts into `workdir`.")
        document = cls()
        try:
            root = yaml.compose(source, Loader=_Loader)
        except yaml.MarkedYAMLError as error:
            raise _explain(error) from error
        except (yaml.YAMLError, RecursionError) as error:
            raise DocumentError(1, f"this is not YAML text in UTF-8 or UTF-16: {str(error).splitlines()[0]}") from error
        if root is not None:
            document.value = document._convert(root, (), _line(root))
        return document

    def line_of(self, location: Location) -> int:
        """The line of the value, or of the closest thing around it."""
        if location[:2] not in self.lines and location[1:2] == (0,):  # one value in place of a list
            location = (location[0], *location[2:])
        while location and location not in self.lines:
            location = location[:-1]
        return self.lines.get(location, 1)

    def _convert(self, node: yaml.Node, location: Location, line: int) -> Any:
        self.lines[location] = line
        if len(self.lines) > MAX_VALUES or len(location) > MAX_DEPTH:
            raise DocumentError(line, f"more than {MAX_VALUES} values or {MAX_DEPTH} levels. Check the aliases.")
        if isinstance(node, yaml.SequenceNode):
            return [self._convert(item, (*location, index), _line(item)) for index, item in enumerate(node.value)]
        if isinstance(node, yaml.MappingNode):
            entries = _entries(node, depth=0).items()
            return {name: self._convert(value, (*location, name), _line(key)) for name, (key, value) in entries}
        return {"null": Null, "int": Typed, "bool": Typed}.get(node.tag.rpartition(":")[2], str)(node.value)


def _entries(mapping: yaml.Node, depth: int) -> dict[str, tuple[yaml.Node, yaml.Node]]:
    if not isinstance(mapping, yaml.MappingNode) or depth > 4:
        raise DocumentError(_line(mapping), "`<<` takes mappings, such as *defaults, merged at most four deep.")
    merged: dict[str, tuple[yaml.Node, yaml.Node]] = {}
    own: dict[str, tuple[yaml.Node, yaml.Node]] = {}
    for key, value in mapping.value:
        if not isinstance(key, yaml.ScalarNode):
            raise DocumentError(_line(key), "a value that starts with { or [ needs quotes around it.")
        if key.tag.endswith(":merge"):
            for part in dict.fromkeys(value.value if isinstance(value, yaml.SequenceNode) else [value]):
                merged = _entries(part, depth + 1) | merged
        elif key.value in own:
            raise DocumentError(
                _line(key), f"`{key.value}` is already set on line {_line(own[key.value][0])}. Keep one."
            )
        else:
            own[key.value] = (key, value)
    return merged | own


def _line(node: yaml.Node) -> int:
    return int(node.start_mark.line) + 1


def _explain(error: yaml.MarkedYAMLError) -> DocumentError:
    problem = error.problem or "not valid YAML"
    mark = error.problem_mark
    if "'\\t'" in problem:
        problem = "YAML allows no tab here. Use spaces."
    elif "mapping values are not allowed" in problem:
        problem = (
            "a colon and a space stand inside a value. Check the indentation, or put the value in quotes or after `|`."
        )
    elif "alias" in f"{problem} {error.context}":
        problem = f"YAML reads a leading * as an alias ({problem}). If it is text, put the value in quotes."
    elif "another document" in problem:
        problem = "a second document starts here. Give each job a file of its own."
    elif error.context and error.context_mark:
        problem = f"not valid YAML: {problem} ({error.context} that starts on line {error.context_mark.line + 1})."
    else:
        problem = f"not valid YAML: {problem}."
    return DocumentError(mark.line + 1 if mark else 1, problem)
