"""What the targets share whose Pulumi program can be the user's own."""

import os
from abc import abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar

from pydantic import AfterValidator, ValidationInfo

from mayfly.job.values import JobPath
from mayfly.targets.base import ClusterSpec, Program


def _check_program(path: Path, info: ValidationInfo) -> Path:
    if not info.context:  # it is from a lease, whose program is frozen
        return path
    _check_that_it_exists(path)
    if path.is_dir() and not any((path / name).is_file() for name in ("Pulumi.yaml", "Pulumi.yml")):
        raise ValueError(f"{path} has no Pulumi.yaml. Name a Pulumi project's folder, or a Python file.")
    if not path.is_dir() and path.suffix != ".py":
        raise ValueError(f"{path} is not a Python file. Name one, or a Pulumi project's folder.")
    return path.resolve()


def _check_python_file(path: Path, info: ValidationInfo) -> Path:
    if info.context and path.is_dir():
        raise ValueError(
            f"{path} is a folder. Name a Python file, as from `mayfly init --program`. A Pulumi project takes "
            "`target: pulumi`."
        )
    return _check_program(path, info)


def _check_script(path: Path, info: ValidationInfo) -> Path:
    if not info.context:
        return path
    _check_that_it_exists(path)
    if not path.is_file() or (path.suffix != ".py" and not os.access(path, os.X_OK)):
        raise ValueError(f"{path} cannot be run. Name a Python file, or an executable one.")
    return path.resolve()


def _check_that_it_exists(path: Path) -> None:
    if not path.exists():
        raise ValueError(f"there is no {os.path.normpath(path)}. The path is relative to the job file.")


ProgramFile = Annotated[JobPath, AfterValidator(_check_python_file)]
ProgramFileOrProject = Annotated[JobPath, AfterValidator(_check_program)]
CheckScript = Annotated[JobPath, AfterValidator(_check_script)]


class ReplaceableProgram(Program):
    """
    A program in whose place a placement's `program` may run. lifecycle/cluster/own_stack.py runs that one.

    :cvar can_ask_the_cloud: Whether `Target.exists` asks the cloud. If not, Pulumi's state is all that Mayfly knows.
    """

    can_ask_the_cloud: ClassVar[bool] = True

    @property
    def kubeconfig_output(self) -> str | None:
        """The stack's output with the kubeconfig, or None if the target builds that itself."""
        return None

    def config(self, spec: ClusterSpec) -> dict[str, Any]:
        """Returns the stack's Pulumi config."""
        return {}

    def before_the_destroy(self) -> None:
        """Begins to delete what the run has added to the cluster. It never raises."""

    def after_the_destroy(self) -> None:
        """Deletes what the run has added to a cluster that outlives the stack. Raises LeakError if that fails."""

    @abstractmethod
    def is_found_by_name(self, resource_type: str, inputs: Mapping[str, Any]) -> bool:
        """Returns whether `Target.exists` and `Target.delete` cover a resource, even if Pulumi has no record of it."""
