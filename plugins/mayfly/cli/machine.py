"""`setup` and `doctor`."""

import compileall
import importlib.util
import logging
import os
import shutil
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path

import mayfly
from mayfly import settings
from mayfly.cli.project import JOBS, current_project
from mayfly.cli.terminal import say
from mayfly.errors import MachineError
from mayfly.job import Placement
from mayfly.lifecycle.job_index import JobIndex
from mayfly.targets.registry import target_names, target_of
from mayfly.toolchain import PULUMI, RCLONE, Tool

log = logging.getLogger(__name__)

_ENOUGH_DISK = 2 * 10**9


def set_up(placements: Iterable[Placement]) -> None:
    """Checks first, so that a machine that cannot run the job hears so before minutes of downloads."""
    _install(_usable(placements))


def _usable(placements: Iterable[Placement]) -> list[Placement]:
    usable, problems = [], []
    for placement in placements:
        try:
            target_of(placement).check_machine()
            usable.append(placement)
        except MachineError as error:
            problems.append(str(error))
    if not usable:
        raise MachineError("\n".join(dict.fromkeys(problems)))
    for problem in dict.fromkeys(problems):
        log.warning("%s", problem)
    return usable


def set_up_everything() -> None:
    try:
        usable = _usable(_every_target())
    except MachineError as error:
        log.warning("%s\nGoing on with Pulumi and rclone alone, which the Pulumi operators can use.", error)
        usable = []
    _install(usable)
    say(f"The programs are in place. The cache is {settings.cache()}.")


def _install(placements: Iterable[Placement]) -> None:
    for tool in _tools(placements):
        tool.install()
    _compile_bytecode()


def examine() -> bool:
    healthy = True
    for is_fine, finding in _findings():
        say(f"{'ok  ' if is_fine else 'FAIL'}  {finding}", "" if is_fine else "red")
        healthy &= is_fine
    return healthy


def _findings() -> Iterator[tuple[bool, str]]:
    for placement in _every_target():
        try:
            target_of(placement).check_machine()
            yield True, f"this machine can run the `{placement.target}` target"
        except MachineError as error:
            yield False, str(error)
    for variable, folder in (("MAYFLY_HOME", settings.home()), ("MAYFLY_CACHE", settings.cache())):
        existing = next(path for path in (folder, *folder.parents) if path.exists())
        free = shutil.disk_usage(existing).free
        if not existing.is_dir() or not os.access(existing, os.W_OK):
            yield False, f"{variable}: {existing} is no folder that you may write to. Set {variable} to one."
        else:
            advice = "" if free > _ENOUGH_DISK else ". Free some space, or move it"
            yield not advice, f"{variable}: {folder}, {free / 1e9:.0f} GB free{advice}"
    for tool in _tools(_every_target()):
        found = tool.find()
        yield bool(found), f"{tool.name}: {found[tool.programs[0]] if found else 'missing. Run `mayfly setup`.'}"
    if project := current_project():
        index = JobIndex.of(project / JOBS)
        yield from ((False, problem) for problem in index.problems)
        yield from ((True, f"job {name}: {index.paths[name]}") for name in index.jobs)


def _every_target() -> list[Placement]:
    return [Placement(target=name) for name in target_names()]


def _tools(placements: Iterable[Placement]) -> list[Tool]:
    needed = (tool for placement in placements for tool in target_of(placement).tools(placement))
    return list(dict.fromkeys([RCLONE, *needed, PULUMI]))


def _compile_bytecode() -> None:
    """Some installers skip this, and with PYTHONDONTWRITEBYTECODE set every start would compile Airflow anew."""
    packages = Path(sysconfig.get_path("purelib"))
    for folder, sample in (
        (packages, packages / "airflow/__init__.py"),
        (Path(mayfly.__file__).parent, Path(__file__)),
    ):
        compiled = Path(importlib.util.cache_from_source(str(sample)))
        if sample.exists() and not compiled.exists() and os.access(folder, os.W_OK):
            log.info("Compiling the bytecode of %s", folder)
            compileall.compile_dir(folder, quiet=2, workers=0)
