"""Everything that can be refused from the job file alone."""

import os
from collections.abc import Mapping
from pathlib import Path

from mayfly import settings
from mayfly.errors import BadInputError
from mayfly.job import Job, JobFile, Placement, nearest
from mayfly.job.model import FileMount
from mayfly.job.mounts import overlap
from mayfly.job.pod_config import mount_paths
from mayfly.lifecycle import caps, choosing
from mayfly.names import REAPER_DAG
from mayfly.targets.base import ObjectionError
from mayfly.targets.registry import target_names, target_of

_TARGETS_OF_THE_CLOUDS = {"gcp": "gke", "google": "gke", "azure": "aks", "k8s": "kubernetes"}
_REACHED_AS_AN_EXISTING_CLUSTER = {"aws", "eks"}


def admit(path: Path, overrides: Mapping[str, str] | None = None, only_target: str | None = None) -> Job:
    """The job as it will run. Reads no more than the file, the catalog and a few paths: DAG parsing calls this."""
    overrides = overrides or {}
    file = JobFile(path, {key: value for key, value in overrides.items() if key not in choosing.KEYS})
    job = file.job()
    if job.name == REAPER_DAG:
        raise file.refusal(("name",), f"name: `{REAPER_DAG}` is the reaper's DAG. Give the job another.")
    if job.workdir and not job.workdir.is_dir():
        raise file.refusal(("workdir",), f"workdir: {job.workdir} is no folder. The path starts at the job file's.")
    if not job.bucket and (problem := _storage_problem(Path(job.storage))):
        raise file.refusal(("storage",), f"storage: {problem}")
    if job.storage_conn_id and not job.bucket and "storage" not in overrides:
        raise file.refusal(
            ("storage_conn_id",), "storage_conn_id: the storage is a folder. Name a bucket as `storage`."
        )
    for mount_path, mount in job.file_mounts.items():
        if problem := _source_problem(mount):
            raise file.refusal(("file_mounts", mount_path), f"file_mounts: {mount_path}: {problem}")
    if only_target and only_target not in target_names():
        raise BadInputError(f"--target: {_unknown_target(only_target)}")
    narrowed = choosing.chosen(job, overrides)
    chosen = {index: each for index, each in narrowed.items() if only_target in (None, each.target)}
    if not chosen and len(narrowed) < len(job.placements):
        raise BadInputError(f"--target {only_target} and placement={overrides['placement']} disagree. Drop one.")
    if only_target and not chosen:
        chosen = {len(job.placements): Placement(target=only_target)}
    placements = [_admit_placement(file, job, index, placement) for index, placement in chosen.items()]
    workdir = job.workdir.resolve() if job.workdir else None
    return job.model_copy(update={"placements": placements, "workdir": workdir})


def _admit_placement(file: JobFile, job: Job, index: int, placement: Placement) -> Placement:
    at = ("placements", index)
    if placement.target not in target_names():
        raise file.refusal((*at, "target"), _unknown_target(placement.target))
    target = target_of(placement)
    options = file.check(target.options, placement.options, at)
    checked = Placement(target=placement.target, **options.model_dump(mode="json", exclude_unset=True))
    try:
        admitted = target.admit(job.at(checked), checked)
        caps.check(job.at(admitted), admitted)
        _check_mount_paths(job.at(admitted))
        return admitted
    except ObjectionError as objection:
        key = ".".join(part for part in objection.key if isinstance(part, str))
        if objection.key[0] in Job.model_fields and objection.key[0] not in checked.options:
            raise file.refusal(objection.key, f"{key}: {objection}") from None
        if index == len(job.placements):
            advice = f"The job has no placement on {target.name} to take it from."
            raise BadInputError(f"--target {target.name}: {key}: {objection} {advice}") from None
        raise file.refusal((*at, *objection.key), f"placements.{key}: {objection}") from None


def _check_mount_paths(job: Job) -> None:
    """`pod_config` would be merged into a mount at the same path."""
    for path in job.file_mounts:
        if taken := overlap(path, mount_paths(job.pod_config)):
            raise ObjectionError(f"`pod_config` mounts something at {taken}. Choose another path.", "file_mounts", path)


def _unknown_target(name: str) -> str:
    if name.lower() in _REACHED_AS_AN_EXISTING_CLUSTER and "eks" not in target_names():
        return f"unknown target `{name}`. Mayfly creates no cluster there. `kubernetes` runs on one that you have."
    meant = _TARGETS_OF_THE_CLOUDS.get(name.lower().partition("/")[0]) or nearest(name, target_names())
    hint = f"Did you mean `{meant}`? " if meant else ""
    return f"unknown target `{name}`. {hint}This version has: {', '.join(target_names())}."


def _source_problem(mount: FileMount) -> str | None:
    if mount.folder and not mount.optional and not os.path.exists(mount.folder):  # noqa: PTH110
        return f"there is no {mount.folder}. The path starts at the job file's. Or add `optional: true`."
    if mount.folder and settings.home().is_relative_to(mount.folder):
        return f"{mount.folder} holds MAYFLY_HOME, with its keys. Name a folder with just the data."
    return None


def _storage_problem(folder: Path) -> str | None:
    existing = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    if not existing.is_dir():
        return f"{existing} is a file. Name a folder."
    if not os.access(existing, os.W_OK | os.X_OK):
        return f"you may not write to {existing}. Name another folder."
    return None
