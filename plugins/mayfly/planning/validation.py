"""Loads a job file, and reports every error that can be found from the file alone."""

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from mayfly import settings
from mayfly.errors import BadInputError
from mayfly.gang.images import default_mirror
from mayfly.job import Job, JobFile, Placement, limits, nearest
from mayfly.job.document import Location
from mayfly.job.foreign.placements import TARGETS_OF_THE_CLOUDS
from mayfly.job.inline import JobText
from mayfly.job.matrix import longest_values
from mayfly.job.mounts import overlap
from mayfly.job.pod_config import mount_paths
from mayfly.job.schedule import AssetSchedule
from mayfly.job.step_checks import location_in
from mayfly.job.validation import NO_TARGET
from mayfly.job.values import FileMount
from mayfly.names import REAPER_DAG, asset_uri
from mayfly.planning import candidates
from mayfly.planning.placements import KEYS, chosen_placements
from mayfly.targets.base import PlacementError
from mayfly.targets.registry import is_a_target, target_named, target_names, target_of

_REACHED_AS_AN_EXISTING_CLUSTER = {"aws", "eks"}
# Once one of these keys is refused, an error about the others may concern a machine that nobody asked for.
_OF_THE_MACHINE = {"accelerators", "instance_type", "use_spot", "flex_start", "reservation", "num_nodes", "max_cost"}
_OF_THE_PLACE = {"zone", "zones", "region"}
_STAND_INS = {"zone": "us-central1-a", "region": "eastus"}
_LIMITS_OF_A_CHOICE = {"cpus", "memory", "max_cost"}
_MOST_OBJECTIONS = 20


def load_job(source: Path | JobText, overrides: Mapping[str, str] | None = None, only_target: str | None = None) -> Job:
    """
    Returns the validated job as it will run, or raises BadInputError.

    It reads only the file, the catalog and a few paths, since DAG parsing calls it.
    """
    overrides = overrides or {}
    file = JobFile(source, {key: value for key, value in overrides.items() if key not in KEYS})
    job = file.valid_part()
    _check_job(file, job, overrides)
    try:
        chosen = _chosen(job, overrides, only_target)
        placements = [_admit_placement(file, job, index, placement) for index, placement in chosen.items()]
        admitted = {index: each for index, each in zip(chosen, placements, strict=True) if each}
        if len(admitted) == len(chosen):
            _check_choices(file, job, admitted, is_narrowed=list(chosen.values()) != job.placements)
    finally:
        file.refuse_if_faulty()  # also in place of an error that may only follow from one of its faults
    workdir = job.workdir.resolve() if job.workdir else None
    steps = [
        each.model_copy(update={"workdir": each.workdir.resolve()}) if each.workdir else each for each in job.steps
    ]
    return job.model_copy(update={"placements": list(admitted.values()), "workdir": workdir, "steps": steps})


def check_secrets(job: Job, secrets: Mapping[str, str]) -> None:
    """Raises BadInputError for secrets that cannot be passed to a script."""
    sizes = limits.sizes_of(secrets)
    found = (
        limits.secret_problems(each, {name: sizes[name] for name in each.secrets} if job.steps else sizes)
        for each in job.step_jobs
    )
    problems = list(dict.fromkeys(problem for each in found for problem in each))
    with_a_nul = (name for name, value in secrets.items() if "\0" in value)
    problems += [f"The secret {name} holds a NUL, which no program can be given. Encode it." for name in with_a_nul]
    if problems:
        raise BadInputError("\n".join(problems))


def _check_job(file: JobFile, job: Job, overrides: Mapping[str, str]) -> None:
    if job.name == REAPER_DAG:
        file.report(("name",), f"name: `{REAPER_DAG}` is the reaper's DAG. Give the job another.")
    if isinstance(job.schedule, AssetSchedule) and asset_uri(job.name) in job.schedule.assets:
        file.report(("schedule",), "schedule: each run would start the next, without end. Name another job's Asset.")
    if not job.bucket and not file.has_refused(("storage",)):
        if problem := _storage_problem(Path(job.storage)):
            file.report(("storage",), f"storage: {problem}")
        if job.storage_conn_id and "storage" not in overrides:
            file.report(("storage_conn_id",), "storage_conn_id: the storage is a folder. Name a bucket as `storage`.")
    for index, own in enumerate(job.step_jobs):
        for location, problem in _problems_of_a_script(file, own):
            file.report(location_in(job, index, location), problem)
    for index, step in enumerate(job.all_steps):
        for _, problem in limits.oversized(job.model_copy(update={"envs": longest_values(step.matrix)})):
            file.report(location_in(job, index, ("matrix",)), problem.replace("envs", "matrix", 1))


def _problems_of_a_script(file: JobFile, job: Job) -> Iterator[tuple[Location, str]]:
    if job.workdir and not job.workdir.is_dir():
        yield ("workdir",), f"workdir: {job.workdir} is not a folder. The path is relative to the job file."
    for mount_path, mount in job.file_mounts.items():
        if problem := _source_problem(mount):
            at = ("file_mounts", mount_path)
            yield at, f"file_mounts: {file.typed(at)}: {problem}"
    yield from limits.oversized(job)
    for problem in limits.oversized_in_a_pod(job.pod_config):
        yield ("pod_config",), f"pod_config: {problem}"


def _chosen(job: Job, overrides: Mapping[str, str], only_target: str | None) -> dict[int, Placement]:
    if only_target and not is_a_target(only_target):
        raise BadInputError(f"--target: {_unknown_target(only_target)}")
    narrowed = chosen_placements(job, overrides)
    chosen = {index: each for index, each in narrowed.items() if only_target in (None, each.target)}
    if not chosen and len(narrowed) < len(job.placements):
        raise BadInputError(f"--target {only_target} and placement={overrides['placement']} disagree. Drop one.")
    if only_target and not chosen:
        return {len(job.placements): Placement(target=only_target)}
    return chosen


def _admit_placement(file: JobFile, job: Job, index: int, placement: Placement) -> Placement | None:
    """
    Returns the validated placement, or None after an error in the file has been reported.

    A placement with a choice of accelerators keeps that choice open.
    """
    at, name = ("placements", index), placement.target
    if not is_a_target(name):
        if name != NO_TARGET or not file.has_refused(at):
            file.report((*at, "target"), _unknown_target(name))
        if not (name := _meant_target(name) or ""):
            return None
    if not (options := file.check(target_named(name).options, placement.options, at)):
        return None
    for problem in limits.oversized_in_a_pod(options.pod_config):
        file.report((*at, "pod_config"), f"placements.pod_config: {problem}")
    mirror = default_mirror() if "image_mirror" in type(options).model_fields else None
    usual = {"image_mirror": mirror} if mirror else {}
    checked = Placement(target=name, **usual | options.model_dump(mode="json", exclude_unset=True))
    keys = {*Job.model_fields, *type(options).model_fields}
    refused = {key for key in keys if file.has_refused((key,)) or file.has_refused((*at, key))} - {
        "file_mounts",
        "labels",
    }
    # A target stops at its first error. To find the others, the faulty key is dropped and the target asked again.
    for _ in range(_MOST_OBJECTIONS):
        try:
            if candidates.has_a_choice(job, admitted := checked):
                candidates.validate_choices(job, checked)
            else:
                admitted = candidates.admitted(job, checked)
            for each in job.step_jobs:
                _check_mount_paths(each.at(admitted))
            return None if refused & _OF_THE_MACHINE else admitted
        except PlacementError as objection:
            key = str(objection.key[0])
            is_the_jobs = key in Job.model_fields and key not in checked.options
            related = next((group for group in (_OF_THE_MACHINE, _OF_THE_PLACE) if key in group), {key})
            if not refused & related:
                _report(file, objection, index, checked, is_the_jobs=is_the_jobs, is_added=index == len(job.placements))
            if key == "steps":
                break
            refused |= {key} - {"file_mounts", "labels"}
            before = job, checked
            if is_the_jobs:
                job = _without(job, objection.key, target_of(checked).traits.own_store)
            else:
                others = {name: value for name, value in checked.options.items() if name != key}
                stand_in = {key: _STAND_INS[key]} if key in _STAND_INS and key not in checked.options else {}
                checked = Placement(target=checked.target, **others | stand_in)
            if (job, checked) == before:
                break
    return None


def _check_choices(file: JobFile, job: Job, placements: Mapping[int, Placement], *, is_narrowed: bool) -> None:
    """
    Reports each choice of accelerators that no placement can run.

    A run that has narrowed down its placements needs only one choice that can run.
    """
    answers: dict[tuple[Location, str], list[Placement | PlacementError]] = {}
    for index, placement in placements.items():
        at: Location = (
            ("placements", index, "accelerators") if "accelerators" in placement.options else ("accelerators",)
        )
        if candidates.has_a_choice(job, placement):
            with suppress(PlacementError):  # it has been reported already
                for choice, answer in candidates.validate_choices(job, placement).items():
                    answers.setdefault((at, choice), []).append(answer)
    lacking = {key: said for key, said in answers.items() if all(isinstance(each, PlacementError) for each in said)}
    has_one = len(lacking) < len(answers) or not all(candidates.has_a_choice(job, each) for each in placements.values())
    if is_narrowed and has_one:
        return
    for (at, choice), objections in lacking.items():
        own_keys = (str(each.key[0]) for each in objections if isinstance(each, PlacementError))
        if limit := next((each for each in own_keys if each in _LIMITS_OF_A_CHOICE and file.has(each)), None):
            if has_one:  # it is on offer, and `plan` says why it is left out
                continue
            at = (limit,)
        key = ".".join(part for part in at if isinstance(part, str))
        file.report(at, f"{key}: no placement can run {choice}: {' '.join(dict.fromkeys(map(str, objections)))}")


def _report(
    file: JobFile, objection: PlacementError, index: int, placement: Placement, *, is_the_jobs: bool, is_added: bool
) -> None:
    key = ".".join(part for part in objection.key if isinstance(part, str))
    if is_the_jobs:
        at = objection.key if file.has(str(objection.key[0])) else ("placements", index)
        file.report(at, f"{key}: {objection}")
    elif is_added:
        advice = f"Write it in a placement with `target: {placement.target}` in the job file."
        raise BadInputError(f"--target {placement.target}: {key}: {objection} {advice}") from None
    else:
        file.report(("placements", index, *objection.key), f"placements.{key}: {objection}")


def _without(job: Job, location: tuple[str | int, ...], store: str | None) -> Job:
    key = str(location[0])
    value: Any = Job.model_fields[key].default
    if key == "storage":
        value = f"{store or 'gs'}://account/container"
    elif location[1:] and isinstance(entries := getattr(job, key), dict):
        value = {name: each for name, each in entries.items() if name != location[1]}
    return job.model_copy(update={key: value})


def _check_mount_paths(job: Job) -> None:
    """Raises PlacementError if `pod_config` mounts at a path of `file_mounts`, since the two would be merged."""
    for path in job.file_mounts:
        if taken := overlap(path, mount_paths(job.pod_config)):
            raise PlacementError(f"`pod_config` mounts something at {taken}. Choose another path.", "file_mounts", path)


def _meant_target(name: str) -> str | None:
    if name.lower() in _REACHED_AS_AN_EXISTING_CLUSTER:
        return None
    return TARGETS_OF_THE_CLOUDS.get(name.lower().partition("/")[0]) or nearest(name, target_names())


def _unknown_target(name: str) -> str:
    if name.lower() in _REACHED_AS_AN_EXISTING_CLUSTER and not is_a_target("eks"):
        return (
            f"unknown target `{name}`. `pulumi` creates a cluster there with a program of yours, and `kubernetes` runs "
            "on one that you have. If another package provides this target, install it."
        )
    hint = f"Did you mean `{meant}`? " if (meant := _meant_target(name)) else ""
    installed = f"The installed targets are: {', '.join(target_names())}."
    return f"unknown target `{name}`. {hint}{installed}" + " If another package provides it, install that." * (not hint)


def _source_problem(mount: FileMount) -> str | None:
    if mount.folder and not (mount.optional or mount.is_dated) and not os.path.exists(mount.folder):  # noqa: PTH110
        return f"there is no {mount.folder}. The path is relative to the job file. Or add `optional: true`."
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
