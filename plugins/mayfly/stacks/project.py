"""Copies a Pulumi project's settings to a scratch folder, so that config and secrets never go to the user's folder."""

import json
import shlex
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from mayfly.errors import BadInputError
from mayfly.stacks.python_program import PythonProgram
from mayfly.stacks.spec import StackSpec


class ScratchProject:
    """The `Pulumi.yaml` and the stack's config file for one operation, in a temporary folder."""

    def __init__(self, spec: StackSpec, folder: Path) -> None:
        self.folder = folder
        self._source = spec.work_dir
        self._settings = self._read_settings(spec)
        self.config_file = folder / f"Pulumi.{spec.name.rpartition('/')[2]}.yaml"
        own_paths = {"main", "stackConfigDir", "plugins", "packages"}
        portable = {key: value for key, value in self._settings.items() if key not in own_paths}
        (folder / "Pulumi.yaml").write_text(yaml.safe_dump(portable))
        self.config_file.write_text(self._stack_settings(spec))

    def fallback_plugins(self) -> Path:
        """
        Writes the script that starts a `pulumi.dynamic` provider, and returns its folder.

        A CLI that was built from source lacks that script.
        """
        script = self.folder / "bin" / "pulumi-resource-pulumi-python"
        script.parent.mkdir()
        script.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -u -m pulumi.dynamic "$@"\n')
        script.chmod(0o755)
        return script.parent

    @property
    def runtime(self) -> str:
        runtime = self._settings.get("runtime")
        return str(runtime.get("name") if isinstance(runtime, dict) else runtime)

    def has_a_language_host(self, search_path: str) -> bool:
        return bool(shutil.which(f"pulumi-language-{self.runtime}", path=search_path))

    def program_without_a_language_host(self, search_path: str) -> Callable[[], None] | None:
        """
        Returns a function that runs a Python project in this process, or None if that is not needed.

        It is needed with a CLI that was built from source, which has no language hosts.
        """
        if not self._source or self.runtime != "python" or self.has_a_language_host(search_path):
            return None
        main = (self._source / self._settings.get("main", ".")).resolve()
        return PythonProgram(main / "__main__.py" if main.is_dir() else main)

    def _read_settings(self, spec: StackSpec) -> dict[str, Any]:
        return settings_of(self._source) if self._source else {"name": spec.project, "runtime": "python"}

    def _stack_settings(self, spec: StackSpec) -> str:
        """
        Returns the stack's config file, with the spec's config merged in.

        It works on YAML nodes, because PyYAML and Pulumi parse `NO`, `22:30` and `3e-4` differently.
        """
        stored = self._source and self._source / self._settings.get("stackConfigDir", ".") / self.config_file.name
        sections = _nodes_in(stored) if stored and stored.is_file() else {}
        given = yaml.compose(json.dumps(dict(spec.config), ensure_ascii=False, default=str))
        entries = [*_entries(sections.get("config")).items(), *_entries(given).items()]
        project = self._settings.get("name")
        sections["config"] = _mapping({key if ":" in key else f"{project}:{key}": value for key, value in entries})
        return str(yaml.serialize(_mapping(sections)))


def settings_of(project: Path) -> dict[str, Any]:
    """Returns the content of a project's Pulumi.yaml."""
    for path in (project / "Pulumi.yaml", project / "Pulumi.yml"):
        if path.is_file():
            return _read_mapping(path)
    raise BadInputError(f"{project} has no Pulumi.yaml. Give a Pulumi project's folder as `work_dir`.")


def _entries(node: yaml.Node | None) -> dict[str, yaml.Node]:
    return {key.value: value for key, value in node.value} if isinstance(node, yaml.MappingNode) else {}


def _mapping(entries: dict[str, yaml.Node]) -> yaml.Node:
    pairs = [(yaml.ScalarNode("tag:yaml.org,2002:str", key), value) for key, value in entries.items()]
    return yaml.MappingNode("tag:yaml.org,2002:map", pairs)


def _nodes_in(path: Path) -> dict[str, yaml.Node]:
    _read_mapping(path)  # raises if the file is damaged
    return _entries(yaml.compose(path.read_bytes(), Loader=yaml.SafeLoader))


def _read_mapping(path: Path) -> dict[str, Any]:
    try:
        return {key: value for key, value in (yaml.safe_load(path.read_bytes()) or {}).items() if value is not None}
    except (yaml.YAMLError, AttributeError) as error:
        raise BadInputError(f"{path} is not a YAML mapping: {error}") from error
