"""What every rank is sent, on any target: the agent's code, the job's scripts, and the list of data to copy."""

from collections.abc import Container, Mapping
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any

import mayfly
from mayfly.agent.inputs import Copy
from mayfly.gang.credentials import StorageAccess, remote_for_source, remote_for_storage
from mayfly.gang.spec import GangSpec
from mayfly.job import Job
from mayfly.mount_source import MountSource

PACKAGE = Path(mayfly.__file__).parent
SHIPPED = (
    "agent",
    "metrics",
    "telemetry",
    "checkpoints",
    "transfer",
    "watchdog",
    "errors",
)  # these need only the stdlib
# Airflow runs these in live pods, which another release may have started. So they keep their released module paths.
EXEC_PACKAGE, _EXEC_COMMANDS = "mayfly.gang.pod", ("pack", "receive", "tail")


@cache
def agent_files() -> dict[str, str]:
    """Returns the text of each file that a node gets, by its path in the `mayfly` package."""
    patterns = [each for name in SHIPPED for each in (f"{name}.py", f"{name}/**/[a-z]*.py", f"{name}/*.sh")]
    paths = sorted(path for pattern in patterns for path in PACKAGE.glob(pattern))
    commands = {
        f"gang/pod/{name}.py": f"import runpy\n\nrunpy.run_module('mayfly.agent.{name}', run_name='__main__')\n"
        for name in _EXEC_COMMANDS
    }
    return {path.relative_to(PACKAGE).as_posix(): path.read_text() for path in paths} | commands


def scripts_of(job: Job) -> dict[str, str]:
    return {name: text for name, text in {"setup": job.setup, "run": job.run}.items() if text}


def copies_of(inputs: Mapping[str, MountSource], mounted: Container[str]) -> dict[str, MountSource]:
    """Returns the `file_mounts` that the sidecar copies, because they are not mounted."""
    return {path: each for path, each in inputs.items() if path not in mounted and not each.missing}


def input_name(spec: GangSpec, path: str) -> str:
    return f"input-{list(spec.inputs).index(path)}"


def copy_specs(spec: GangSpec, mounted: Container[str], storage_access: StorageAccess) -> list[dict[str, Any]]:
    """Returns, as JSON, what the sidecar needs to make each copy. The result may hold keys."""
    specs = []
    for path, each in copies_of(spec.inputs, mounted).items():
        remote = (
            remote_for_storage(spec, storage_access) if each.root else remote_for_source(spec, storage_access, path)
        )
        stored = f"{each.root}/artifacts/{each.part}".removesuffix("/")
        copy = Copy(
            path=path,
            name=input_name(spec, path),
            source=stored if each.root else each.location,
            is_file=each.is_file,
            size=each.size or 0,
            remote=asdict(remote) if remote else None,
            root=each.root,
            part=each.part,
            manifest_sha256=each.manifest_sha256,
        )
        specs.append(asdict(copy))
    return specs
