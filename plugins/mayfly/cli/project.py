"""
Finds the current project and its job files, and creates a project for `mayfly init`.

A project is a folder with include/jobs/. The commands use the one that contains the current folder.
"""

import shutil
from collections.abc import Sequence
from pathlib import Path

from mayfly import settings
from mayfly.cli.terminal import say
from mayfly.errors import BadInputError
from mayfly.job import job_files_in, nearest
from mayfly.lifecycle.request import RunRequest
from mayfly.planning.discovery import JobIndex

JOBS = Path("include", "jobs")
LOADER = Path("dags", "mayfly_jobs.py")
REAPER = Path("dags", "mayfly_reaper.py")
_STARTER_FILES = (
    LOADER,
    REAPER,
    "dags/mayfly_bad_job_files.py",
    "dags/mayfly_promote.py",
    JOBS / "demo.yaml",
    "include/job.schema.json",
    "include/training/digits/train.py",
)
_REPLACEABLE_PROGRAMS = ("gke", "aks", "azureml")


def current_project() -> Path | None:
    return next((folder for folder in (Path.cwd(), *Path.cwd().parents) if (folder / JOBS).is_dir()), None)


def find_job_file(job: str) -> Path:
    """Returns the job file for a path, or for a job's name or file name in the current project."""
    path = Path(job).expanduser().absolute()
    looks_like_a_path = "/" in job or path.suffix.lower() in {".yaml", ".yml"}
    if looks_like_a_path and path.is_file():
        return path.parent.resolve() / path.name
    if project := current_project():
        by_file = {name: file for file in job_files_in(project / JOBS) for name in (file.name, file.stem)}
        by_name = JobIndex.of(project / JOBS).paths
        if found := by_name.get(job) or by_file.get(job):
            return found
    if path.is_file():
        return path.parent.resolve() / path.name
    if looks_like_a_path:
        raise BadInputError(f"There is no file {path}. Check the path.")
    if project is None:
        raise BadInputError(f"There is no {JOBS}/ here or above. Run `mayfly init`, or give the path of a job file.")
    hint = f"Did you mean `{meant}`?" if (meant := nearest(job, by_name)) else f"Jobs: {', '.join(by_name) or 'none'}."
    raise BadInputError(f"There is no job `{job}` in {project / JOBS}. {hint}")


def request_from(assignments: Sequence[str], target: str | None) -> RunRequest:
    """Returns the request for the `--set` and `--target` options."""
    for assignment in assignments:
        if "=" not in assignment:
            raise BadInputError(f"--set {assignment}: write KEY=VALUE, as in num_nodes=4 or envs.LR=1e-4.")
    return RunRequest(overrides=dict(assignment.split("=", 1) for assignment in assignments), target=target)


def create_project(folder: Path) -> None:
    _copy_from_the_package(_STARTER_FILES, folder)
    say(f"\nNext{'' if folder == Path() else f', in {folder}'}: mayfly run demo")


def copy_program(folder: Path, target: str) -> None:
    """Copies a target's Pulumi program into a project, which by default is the current one."""
    if target not in _REPLACEABLE_PROGRAMS:
        raise BadInputError(
            f"--program: `{target}` has no program to copy. Name one of: {', '.join(_REPLACEABLE_PROGRAMS)}. "
            "For any other cloud, use `target: pulumi` with a program of your own."
        )
    project = current_project() if folder == Path() else None
    _copy_from_the_package([Path("include", "pulumi_programs", f"{target}.py")], project or folder)
    say(f"\nTo use it, add this to a `{target}` placement in {JOBS}/:\n  program: ../pulumi_programs/{target}.py")


def _copy_from_the_package(names: Sequence[Path | str], folder: Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise BadInputError(f"{folder} is a file. Name a folder for the project.")
    for name in names:
        if (folder / name).exists():
            say(f"kept     {folder / name}")
        else:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(settings.bundled() / name, folder / name)
            say(f"created  {folder / name}")
