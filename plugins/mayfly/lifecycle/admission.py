"""Everything that can be refused before anything is created."""

import os
from collections.abc import Mapping
from pathlib import Path

from mayfly.errors import BadInputError
from mayfly.job import Job, JobFile, Placement, nearest
from mayfly.targets.registry import target_names, target_of


def admit(path: Path, overrides: Mapping[str, str] | None = None, only_target: str | None = None) -> Job:
    """The job as it will run. Reads no more than the file and a few paths: DAG parsing calls this."""
    file = JobFile(path, overrides)
    job = file.job()
    if job.workdir and not job.workdir.is_dir():
        raise file.refusal(("workdir",), f"workdir: {job.workdir} is no folder. The path starts at the job file's.")
    if problem := _storage_problem(Path(job.storage)):
        raise file.refusal(("storage",), f"storage: {problem}")
    placements = [_admit_placement(file, job, index) for index in range(len(job.placements))]
    if only_target:
        if only_target not in target_names():
            raise BadInputError(f"--target: {_unknown_target(only_target)}")
        placements = [each for each in placements if each.target == only_target] or [Placement(target=only_target)]
    workdir = job.workdir.resolve() if job.workdir else None
    return job.model_copy(update={"placements": placements, "workdir": workdir})


def _admit_placement(file: JobFile, job: Job, index: int) -> Placement:
    placement = job.placements[index]
    if placement.target not in target_names():
        raise file.refusal(("placements", index, "target"), _unknown_target(placement.target))
    target = target_of(placement)
    options = file.check(target.options, placement.options, ("placements", index))
    for key, objection in target.objections(job).items():
        raise file.refusal((key,), f"{key}: {objection}")
    return Placement(target=placement.target, **options.model_dump(mode="json", exclude_unset=True))


def _unknown_target(name: str) -> str:
    hint = f"Did you mean `{meant}`? " if (meant := nearest(name, target_names())) else ""
    return f"unknown target `{name}`. {hint}This version has: {', '.join(target_names())}."


def _storage_problem(folder: Path) -> str | None:
    existing = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    if not existing.is_dir():
        return f"{existing} is a file. Name a folder."
    if not os.access(existing, os.W_OK | os.X_OK):
        return f"you may not write to {existing}. Name another folder."
    return None
