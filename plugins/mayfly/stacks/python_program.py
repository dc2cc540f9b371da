"""Runs a user's Python file as a Pulumi program, in this process."""

import ast
import inspect
import runpy
import sys
from collections.abc import Callable, Mapping
from contextlib import chdir
from pathlib import Path
from typing import Any

FUNCTION = "program"


def python_program(main: Path, arguments: Mapping[str, Any] | None = None) -> Callable[[], None]:
    """
    Returns a function that runs the file as Pulumi's language host would: as a script, in its own folder.

    :param arguments: If given, and the file defines a function `program` that it does not use itself, that function is
        called with those of the arguments that it takes.
    """

    def program() -> None:
        folder, loaded = main.parent, set(sys.modules)
        sys.path.insert(0, str(folder))
        try:
            with chdir(folder):
                defined = runpy.run_path(str(main), run_name="__main__")
                if arguments is not None and has_an_unused_function(ast.parse(main.read_bytes())):
                    defined[FUNCTION](**_taken_by(defined[FUNCTION], arguments))
        except SystemExit as error:  # which would end the thread, and leave the engine waiting
            if error.code:
                raise RuntimeError(f"{main.name} exited with: {error.code}") from None
        finally:
            sys.path.remove(str(folder))
            for name in set(sys.modules) - loaded:  # the next program may have other modules of the same names
                if Path(vars(sys.modules[name]).get("__file__") or "/").is_relative_to(folder):
                    del sys.modules[name]

    return program


def has_an_unused_function(module: ast.Module) -> bool:
    """Returns whether the module defines `program`, and leaves it to others to call."""
    is_defined = any(isinstance(each, ast.FunctionDef) and each.name == FUNCTION for each in module.body)
    return is_defined and not any(isinstance(each, ast.Name) and each.id == FUNCTION for each in ast.walk(module))


def _taken_by(function: Callable[..., object], arguments: Mapping[str, Any]) -> Mapping[str, Any]:
    """Returns the arguments that the function takes, so that a copy of a program survives a release with more."""
    parameters = inspect.signature(function).parameters
    takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    return {name: value for name, value in arguments.items() if takes_all or name in parameters}
