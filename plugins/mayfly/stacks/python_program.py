"""Runs a user's Python file as a Pulumi program, in this process."""

import ast
import inspect
import runpy
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, chdir, contextmanager
from pathlib import Path
from typing import Any

FUNCTION = "program"


class PythonProgram:
    """
    Runs a file as Pulumi's language host would: as a script, in its own folder.

    The process stays in that folder until `close`, since the file's callbacks run after it has returned.

    :param arguments: If given, and the file defines a function `program` that it does not use itself, that function is
        called with those of the arguments that it takes.
    """

    def __init__(self, main: Path, arguments: Mapping[str, Any] | None = None) -> None:
        self._main, self._arguments, self._entered = main, arguments, ExitStack()

    def __call__(self) -> None:
        self._entered.enter_context(_inside(self._main.parent))
        try:
            defined = runpy.run_path(str(self._main), run_name="__main__")
            if self._arguments is not None and has_an_unused_function(ast.parse(self._main.read_bytes())):
                defined[FUNCTION](**_taken_by(defined[FUNCTION], self._arguments))
        except SystemExit as error:  # which would end the thread, and leave the engine waiting
            if error.code:
                raise RuntimeError(f"{self._main.name} exited with: {error.code}") from None

    def close(self) -> None:
        self._entered.close()


@contextmanager
def _inside(folder: Path) -> Iterator[None]:
    loaded = set(sys.modules)
    sys.path.insert(0, str(folder))
    try:
        with chdir(folder):
            yield
    finally:
        sys.path.remove(str(folder))
        for name in set(sys.modules) - loaded:  # the next program may have other modules of the same names
            if Path(vars(sys.modules[name]).get("__file__") or "/").is_relative_to(folder):
                del sys.modules[name]


def has_an_unused_function(module: ast.Module) -> bool:
    """Returns whether the module defines `program`, and leaves it to others to call."""
    is_defined = any(isinstance(each, ast.FunctionDef) and each.name == FUNCTION for each in module.body)
    return is_defined and not any(isinstance(each, ast.Name) and each.id == FUNCTION for each in ast.walk(module))


def _taken_by(function: Callable[..., object], arguments: Mapping[str, Any]) -> Mapping[str, Any]:
    """Returns the arguments that the function takes, so that a copy of a program survives a release with more."""
    parameters = inspect.signature(function).parameters
    takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    return {name: value for name, value in arguments.items() if takes_all or name in parameters}
