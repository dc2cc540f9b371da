"""Freezes a placement's own Pulumi program, so that editing or deleting it never affects a live run."""

import ast
import base64
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from mayfly.cluster import Cluster
from mayfly.errors import BadInputError
from mayfly.job.units import size_text
from mayfly.state.programs import PROGRAM_KEY, PROJECT_KEY, FrozenProgram
from mayfly.storage.workdir import Contents
from mayfly.targets.common.own_program import ReplaceableProgram
from mayfly.targets.registry import target_of

_MOST_BYTES = 10 * 2**20
_INSTALLED = ("venv", ".venv", "node_modules")
_PROJECT_OF_A_FILE = "program"  # not `mayfly`, which is the namespace of the config that Mayfly adds
_CHECK_FOLDER = ".mayfly-check"


def freeze(cluster: Cluster) -> dict[str, str]:
    """Stores the cluster's own program in the state, if it has one. Returns the provider data that names it."""
    options = cluster.placement.options
    if not options.get("program"):
        return {}
    if not isinstance(replaced := target_of(cluster.placement).program(cluster), ReplaceableProgram):
        return {}  # another package's target, whose `program` means something else
    try:
        return _freeze(Path(options["program"]), options.get("check") and Path(options["check"]), replaced)
    except OSError as error:
        raise BadInputError(f"program: {error.filename} cannot be read ({error.strerror}).") from None


def as_in(earlier: Iterable[Cluster], cluster: Cluster) -> dict[str, str]:
    """Returns the provider data that names the same program as an earlier run has frozen it, if it has."""
    program = cluster.placement.options.get("program")
    same = (
        x.provider_data
        for x in earlier
        if x.placement.options.get("program") == program and PROGRAM_KEY in x.provider_data
    )
    return next(({key: each[key] for key in (PROGRAM_KEY, PROJECT_KEY)} for each in same), {})


def _freeze(source: Path, check: Path | None, replaced: ReplaceableProgram) -> dict[str, str]:
    # Not at the top: these import Pulumi, and parsing a DAG must not.
    from mayfly.stacks.project import settings_of
    from mayfly.stacks.python_program import FUNCTION, has_an_unused_function
    from mayfly.state.stacks import PROJECT

    contents: dict[str, bytes] = {}
    if source.is_dir():
        paths, project = _files_of_a_project(source), settings_of(source).get("name")
        if not isinstance(project, str) or "/" in project or project.startswith("."):
            raise BadInputError(f"program: the Pulumi.yaml in {source} has no valid `name`. Give it one.")
    else:
        paths, project = _with_its_imports(source), PROJECT if replaced.can_ask_the_cloud else _PROJECT_OF_A_FILE
        contents["Pulumi.yaml"] = f"name: {project}\nruntime: python\n".encode()
        if replaced.can_ask_the_cloud and not has_an_unused_function(_syntax_of(source)):
            raise BadInputError(
                f"program: {source} must define a function `{FUNCTION}`, and leave it to Mayfly to call. Start from "
                f"`mayfly init --program {replaced.cluster.placement.target}`."
            )
    if check:
        paths |= {f"{_CHECK_FOLDER}/{name}": path for name, path in _with_its_imports(check).items()}
    _check_size(source, paths)
    contents |= {name: path.read_bytes() for name, path in paths.items()}
    frozen = FrozenProgram(
        contents={name: base64.b64encode(contents[name]).decode() for name in sorted(contents)},
        executables=sorted(name for name, path in paths.items() if os.access(path, os.X_OK)),
        main=None if source.is_dir() else source.name,
        check=f"{_CHECK_FOLDER}/{check.name}" if check else None,
    )
    return {PROGRAM_KEY: frozen.save(), PROJECT_KEY: project}


def _files_of_a_project(folder: Path) -> dict[str, Path]:
    """Returns a project's files by their name in it, without those that git ignores and the installed packages."""
    found = (each.path for each in Contents.of(folder, [folder / name for name in _INSTALLED]).entries)
    own = (path for path in found if path.is_file() and "__pycache__" not in path.relative_to(folder).parts)
    return {path.relative_to(folder).as_posix(): path for path in own}


def _with_its_imports(main: Path) -> dict[str, Path]:
    """Returns a script and the modules and packages beside it that it imports, directly or not, by their name there."""
    folder, found, unread = main.parent, {main}, [main]
    while unread:
        path = unread.pop()
        for name in _imported_names(_syntax_of(path)) if path.suffix == ".py" else ():
            is_a_package = any((folder / name).glob("*.py"))
            members = _files_of_a_project(folder / name).values() if is_a_package else ()
            new = {each for each in (folder / f"{name}.py", *members) if each.is_file()} - found
            found |= new
            unread += new
    return {path.relative_to(folder).as_posix(): path for path in found}


def _imported_names(module: ast.Module) -> Iterator[str]:
    node: Any
    for node in ast.walk(module):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module.partition(".")[0]


def _syntax_of(path: Path) -> ast.Module:
    try:
        return ast.parse(path.read_bytes())
    except SyntaxError as error:
        raise BadInputError(f"program: {path}:{error.lineno}: {error.msg}. Fix it.") from None


def _check_size(source: Path, paths: dict[str, Path]) -> None:
    sizes = {name: path.stat().st_size for name, path in paths.items()}
    if (total := sum(sizes.values())) > _MOST_BYTES:
        raise BadInputError(
            f"program: {source} has {size_text(total)}, and at most {size_text(_MOST_BYTES)} can be kept with a run. "
            f"List what it does not need in a .gitignore. Its largest file is {max(sizes, key=sizes.__getitem__)}."
        )
