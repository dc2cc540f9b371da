"""Reads YAML with every scalar as text, so that `3e-4`, `010` and `no` stay as typed. Each value keeps its line."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import yaml

from mayfly.job.diagnostics.yaml import explain, in_a_script, in_a_variable
from mayfly.job.tabs import TabLoader

Location = tuple[str | int, ...]
Fault = tuple[int, str]  # a line, and what is wrong there

MAX_BYTES = 256 * 1024
MAX_VALUES = 10_000
MAX_DEPTH = 20
_MAX_CHARACTERS = 4 * MAX_BYTES  # with every alias written out
_TOO_MUCH = f"more than {MAX_VALUES:,} values, {MAX_DEPTH} levels or {_MAX_CHARACTERS // 2**20} MB. Check the aliases."
_KEEP_THEIR_NULLS = {"envs", "env", "labels", "secrets"}
_NO_BREAK_SPACE_AT_A_KEY = re.compile(r"^(?=[ \xa0-]*[\w/.]+:)[ -]*(?:\xa0|[\w/.]+:\xa0).*", re.MULTILINE)


class Null(str):
    """An unquoted `null`, `~` or nothing. It unsets a key; as a variable's value it is the text that was typed."""


class Typed(str):
    """An unquoted value that YAML reads as an integer or a boolean. It stays text, unless Kubernetes needs the type."""

    @property
    def meaning(self) -> Any:
        return yaml.safe_load(str(self))


class DocumentError(Exception):
    """A fault that stops the file from being read any further."""

    def __init__(self, line: int, problem: str) -> None:
        super().__init__(problem)
        self.line = line


class _Loader(TabLoader):
    """A loader that enforces the size limits while it reads, so that no file can keep it busy."""

    _depth = _values = 0

    def __init__(self, text: str, faults: list[Fault]) -> None:
        super().__init__(text)
        self._faults = faults

    def roots(self) -> Iterator[yaml.Node]:
        while self.check_node():
            if (root := self.get_node()) and root.value != "":
                yield root

    def get_event(self) -> Any:
        event = super().get_event()  # type: ignore[no-untyped-call]
        self._depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        self._values += isinstance(event, yaml.NodeEvent)
        if self._depth > MAX_DEPTH or self._values > 2 * MAX_VALUES:  # here the keys count too
            raise DocumentError(_line(event), _TOO_MUCH)
        # YAML would drop the `!` of `run: ! grep nan log` without a word.
        if (tag := getattr(event, "tag", None)) and tag.startswith("!"):
            self._faults.append((_line(event), f"YAML reads {tag} as a tag. Put the value in quotes."))
        return event


@dataclass
class Document:
    """A parsed YAML file: its value, the line of each value in it, and the faults found while reading."""

    text: str = ""
    value: Any = None
    lines: dict[Location, int] = field(default_factory=dict)
    faults: list[Fault] = field(default_factory=list)  # those that did not stop the reading
    _characters: int = 0
    _merged: int = 0

    @classmethod
    def parse(cls, source: bytes | str) -> "Document":
        if len(source) > MAX_BYTES:
            raise DocumentError(1, f"the file is larger than {MAX_BYTES // 1024} KB. Move scripts into `workdir`.")
        document = cls(_decode(source) if isinstance(source, bytes) else source)
        if (root := document._compose()) is not None:
            document.value = document._convert(root, (), _line(root))
        return document

    def line_of(self, location: Location) -> int:
        """Returns the line of the value at a location, or else of its nearest parent."""
        if location[:2] not in self.lines and location[1:2] == (0,):  # one value in place of a list
            location = (location[0], *location[2:])
        while location and location not in self.lines:
            location = location[:-1]
        return self.lines.get(location, 1)

    def _compose(self) -> yaml.Node | None:
        self.text = _NO_BREAK_SPACE_AT_A_KEY.sub(self._with_plain_spaces, self.text)
        try:
            roots = list(_Loader(self.text, self.faults).roots())
        except yaml.MarkedYAMLError as error:
            raise DocumentError(*explain(error)) from error
        except yaml.reader.ReaderError as error:
            problem = f"it holds the control character U+{error.character:04X}, which YAML forbids. Delete that."
            raise DocumentError(self._line_at(error.position), problem) from error
        except (ValueError, OverflowError) as error:  # PyYAML's own, on an escape such as \UFFFFFFFF
            raise DocumentError(1, f"an escape in double quotes names no character ({error}). Fix it.") from error
        if roots[1:]:
            self.faults.append((_line(roots[1]), "a second document starts here. Give each job a file of its own."))
        return roots[0] if roots else None

    def _with_plain_spaces(self, line: re.Match[str]) -> str:
        problem = "a no-break space, as from a web page, is used where YAML needs a plain one. Type the line again."
        self.faults.append((self._line_at(line.start()), problem))
        return line[0].replace("\xa0", " ")

    def _convert(self, node: yaml.Node, location: Location, line: int) -> Any:
        """Returns a node as lists, mappings and text, and records its line."""
        self.lines[location] = line
        own = location[2:] if location[:1] == ("steps",) else location
        is_a_variable = (own[:1], len(own)) in {(("envs",), 2), (("matrix",), 3)}
        if is_a_variable and isinstance(node, yaml.CollectionNode) and node.flow_style:  # [1, 2] or {{ ds }}
            typed = self.text[node.start_mark.index : node.end_mark.index]
            node = yaml.ScalarNode("str", re.sub(r"^&\S+\s+", "", typed).replace("\r\n", "\n"))
        self._characters += len(str(location[-1:])) + (len(node.value) if isinstance(node, yaml.ScalarNode) else 0)
        if len(self.lines) > MAX_VALUES or len(location) > MAX_DEPTH or self._characters > _MAX_CHARACTERS:
            raise DocumentError(line, _TOO_MUCH)
        if isinstance(node, yaml.SequenceNode):
            return [self._convert(item, (*location, index), _line(item)) for index, item in enumerate(node.value)]
        if isinstance(node, yaml.MappingNode):
            # SkyPilot's {A100:1, L4:1} has no colon and space, and is handled separately.
            entries = self._entries(node, depth=0, is_a_set=location[-1:] == ("accelerators",)).items()
            return {name: self._convert(value, (*location, name), _line(key)) for name, (key, value) in entries}
        check = in_a_script if own in {("run",), ("setup",)} else is_a_variable and in_a_variable
        if check and isinstance(node, yaml.ScalarNode) and node.start_mark and (problem := check(node, self.text)):
            self.faults.append((line, f"{location[-1]}: {problem}"))
        return {"null": Null, "int": Typed, "bool": Typed}.get(node.tag.rpartition(":")[2], str)(node.value)

    def _entries(
        self, mapping: yaml.Node, depth: int, is_a_set: bool = False
    ) -> dict[str, tuple[yaml.Node, yaml.Node]]:
        """Returns a mapping's key and value nodes by name, with `<<` merges applied."""
        if not isinstance(mapping, yaml.MappingNode) or depth > 4:
            raise DocumentError(_line(mapping), "`<<` takes mappings, such as *defaults, merged at most four deep.")
        self._merged += (1 + len(mapping.value)) * bool(depth)
        if self._merged > MAX_VALUES:
            raise DocumentError(_line(mapping), _TOO_MUCH)
        merged: dict[str, tuple[yaml.Node, yaml.Node]] = {}
        own: dict[str, tuple[yaml.Node, yaml.Node]] = {}
        for key, value in mapping.value:
            if not isinstance(key, yaml.ScalarNode):
                self.faults.append((_line(key), "a value that starts with { or [ needs quotes around it."))
            elif key.tag.endswith(":merge"):
                for part in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    merged = self._entries(part, depth + 1) | merged
            elif key.value in own:
                first = _line(own[key.value][0])
                self.faults.append((_line(key), f"`{key.value}` is already set on line {first}. Keep one."))
            elif mapping.flow_style and not is_a_set and not self._has_a_colon(key, value):
                # YAML would read {TAGS: a,b} as TAGS=a and an empty b.
                problem = (
                    "an entry of this { } lacks its `: `. A comma ends a value here, so put one with commas in quotes."
                )
                self.faults.append((_line(key), problem))
            else:
                own[key.value] = (key, value)
        return merged | own

    def _has_a_colon(self, key: yaml.Node, value: yaml.Node) -> bool:
        return value.value != "" or self.text[key.end_mark.index : key.end_mark.index + 80].lstrip().startswith(":")

    def _line_at(self, index: int) -> int:
        return self.text.count("\n", 0, index) + 1


def without_nulls(value: Any) -> Any:
    """Returns a parsed value without the keys that have no value, which count as unset."""
    if isinstance(value, list):
        return [without_nulls(item) for item in value]
    if isinstance(value, dict):
        kept = {key: item for key, item in value.items() if not isinstance(item, Null)}
        if isinstance(kinds := kept.get("accelerators"), dict) and not without_nulls(kinds):  # SkyPilot's {A100, L4}
            kept["accelerators"] = list(kinds)
        if isinstance(mounts := kept.get("file_mounts"), dict):  # a path without a source is a mistake to report
            kept["file_mounts"] = {path: "" if isinstance(each, Null) else each for path, each in mounts.items()}
        return {
            key: item
            if key == "matrix" or (key in _KEEP_THEIR_NULLS and isinstance(item, dict))
            else without_nulls(item)
            for key, item in kept.items()
        }
    return value


def _decode(content: bytes) -> str:
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise DocumentError(line, "this is not text in UTF-8 or UTF-16. Save the file as UTF-8.") from error


def _line(part: Any) -> int:
    return int(part.start_mark.line) + 1
