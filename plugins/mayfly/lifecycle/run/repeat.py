"""`run --like`: a new run with the job, the code, the image and the inputs of an earlier one."""

from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from mayfly import settings
from mayfly.errors import BadInputError
from mayfly.job import Job
from mayfly.job.inline import InlineJob, JobText
from mayfly.job.model import MACHINE_KEYS
from mayfly.job.written import keys_of
from mayfly.lease import Lease
from mayfly.lifecycle.pruned import Pruned
from mayfly.planning.validation import load_job
from mayfly.state.leases import LeaseStore
from mayfly.storage.run_storage import RunStorage

_CHOOSE_A_MACHINE = {"accelerators", "cpus", "memory"}
_UNPUBLISHED = {"publish": "false"}  # or an old model would replace today's


def source_of(earlier: Lease, overrides: Collection[str] = ()) -> JobText:
    """Returns the earlier run's job without its workdirs, which need not exist any more."""
    keys = keys_of(earlier.job)
    for section in (keys, *keys.get("steps", ())):
        section.pop("workdir", None)
    for placement in keys["placements"] if _CHOOSE_A_MACHINE & set(overrides) else ():
        for key in MACHINE_KEYS if placement.get("accelerators") != "none" else ():
            placement.pop(key, None)  # they were chosen for the earlier values
    source = JobText(InlineJob(**keys), earlier.job.name)
    source.path, source.line = Path(earlier.origin.job_file or Path.cwd() / earlier.run), 1
    return source


def job_like(earlier: Lease, overrides: Mapping[str, str], target: str | None) -> Job:
    """Returns the earlier run's job with the overrides on top. Raises BadInputError."""
    job = load_job(source_of(earlier, overrides), {**_UNPUBLISHED, **overrides}, target)
    steps = [
        each
        if f"steps.{each.name}.workdir" in overrides or not old.workdir
        else each.model_copy(update={"workdir": old.workdir})
        for each, old in zip(job.steps, earlier.job.steps, strict=True)
    ]
    return job.model_copy(
        update={"steps": steps} | ({} if "workdir" in overrides else {"workdir": earlier.job.workdir})
    )


def inherited_overrides(earlier: Lease) -> dict[str, str]:
    return earlier.origin.all_overrides | _UNPUBLISHED


def copies() -> Path:
    """Returns the folder of the job files that only give a repeat its DAG, in place of one that is gone or changed."""
    return settings.private_home() / "repeated-jobs"


def archive_for(lease: Lease, step: str | None) -> str | None:
    """Returns the checksum of the archive that a repeating run takes over, or None if it packs its own workdir."""
    if not lease.origin.like:
        return None
    earlier = LeaseStore().get(lease.origin.like)
    has_its_own = step and lease.job.step_named(step).workdir
    if (f"steps.{step}.workdir" if has_its_own else "workdir") in lease.origin.overrides:
        return None
    return earlier.steps[step].workdir_sha256 if step else earlier.workdir_sha256


def check_repeatable(earlier: Lease, overrides: Collection[str]) -> None:
    """Raises BadInputError, which says what is missing, unless the earlier run's code is still there."""
    if "workdir" in overrides or not any(each.workdir for each in earlier.job.step_jobs):
        return
    run, instead = earlier.run, "To repeat its settings with other code, add --set workdir=FOLDER."
    if not earlier.origin.version:
        raise BadInputError(f"--like: the code of {run} is missing, since its Mayfly kept no workdirs. {instead}")
    if not earlier.completed("lease"):
        raise BadInputError(
            f"--like: the code of {run} is missing, since it has not got as far as storing it. {instead}"
        )
    storage = RunStorage(earlier)
    for path in map(storage.layout.kept_workdir, archives_of(earlier)):
        if not storage.rclone.stat(path):
            pruned = Pruned.of(storage)
            why = f"it was pruned on {pruned.at:%Y-%m-%d}" if pruned else f"there is no {path}"
            commit = f" Its commit was {earlier.origin.git}." if earlier.origin.git else ""
            raise BadInputError(f"--like: the code of {run} is missing: {why}.{commit} {instead}")


def archives_of(lease: Lease) -> set[str]:
    return set(filter(None, [lease.workdir_sha256, *(each.workdir_sha256 for each in lease.steps.values())]))


def differences(lease: Lease, earlier: Lease) -> Iterator[str]:
    """Yields a warning for each thing that could not be made as it was."""
    theirs = earlier.all_inputs
    for place, source in lease.all_inputs.items():
        if not (old := theirs.get(place)) or old.location != source.location or source.run or source.missing:
            continue
        if not (old.version and source.version):
            yield f"Mayfly cannot tell whether {source.location} has changed since {earlier.run}."
        elif old.version != source.version:
            yield f"{source.location} has changed since {earlier.run}, so this run reads other data."
    if not earlier.image_digests and any(each.target != "local" for each in lease.job.placements):
        yield f"{earlier.run} has not recorded its image's digest, so this run gets whatever the tag names now."
