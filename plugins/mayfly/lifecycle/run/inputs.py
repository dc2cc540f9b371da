"""Resolves a job's `file_mounts` once for a run, so that every attempt, rank and placement gets the same data."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from mayfly.errors import BadInputError, StorageError
from mayfly.gang.payload import copies_of
from mayfly.job import Job, Placement
from mayfly.job.bucket import Bucket
from mayfly.job.mounts import LATEST
from mayfly.job.units import megabytes, size_text
from mayfly.job.values import FileMount
from mayfly.lease import Lease
from mayfly.mount_source import MountSource
from mayfly.names import StepKey
from mayfly.planning import access
from mayfly.planning.candidates import candidates_of
from mayfly.step_lease import StepLease, StepRecord
from mayfly.storage import folders, sources
from mayfly.storage.remotes import remote_of
from mayfly.storage.run_storage import RunStorage, whole_layout_of
from mayfly.targets.registry import plan_of
from mayfly.toolchain import RCLONE
from mayfly.transfer.layout import RunLayout
from mayfly.transfer.rclone import Rclone

log = logging.getLogger(__name__)

Inputs = dict[str, MountSource]


def look_up(
    job: Job,
    *,
    offline: bool = False,
    measure_all: bool = False,
    resumed: Lease | None = None,
    triggers: Mapping[str, str] | None = None,
    known: dict[FileMount, MountSource] | None = None,
) -> Inputs:
    """
    Resolves the sources of `file_mounts`. Raises BadInputError for one that is missing or does not fit a node.

    With `offline`, buckets are not checked. A bucket that no placement copies is measured only with `measure_all`.
    `triggers` has the runs that have triggered this one, by their job. They take the place of `latest`.
    `known` has the sources that other steps have looked up, and gets this job's.
    """
    inputs, known = {}, {} if known is None else known
    for path, mount in job.file_mounts.items():
        if mount in known or mount.step:  # whose artifacts will be somewhere in the storage
            inputs[path] = known.get(mount) or MountSource(location=job.storage)
            continue
        if resumed and mount.run and _is_unchanged(path, job, resumed):
            inputs[path] = resumed.inputs[path]
            continue
        with _prefixing_errors(path):
            try:
                is_assumed = offline and (mount.is_dated or mount.bucket or (mount.run and job.bucket))
                inputs[path] = (
                    _assumed_source(job, mount)
                    if is_assumed
                    else _find(job, _pinned(mount, triggers or {}), measure_all=measure_all)
                )
            except sources.MissingSourceError as error:
                if not mount.optional:
                    raise BadInputError(f"{error} Check the source, or add `optional: true`.") from None
                inputs[path] = MountSource(location="", size=0, missing=str(error))
    known |= {job.file_mounts[path]: found for path, found in inputs.items()}
    for placement in candidates_of(job).placements:
        _check_copies(job.at(placement), placement, inputs)
    return inputs


def look_up_steps(job: Job, *, resumed: Lease | None = None, **options: Any) -> dict[str, Inputs]:
    """Does `look_up` for each named step. Steps that name one source get the same data."""
    known: dict[FileMount, MountSource] = {}

    def as_in_the_resumed_run(name: str) -> Lease | None:
        had_it = resumed and name in resumed.steps
        return StepLease.of(resumed, StepKey(resumed.run, name), StepRecord()) if resumed and had_it else None

    return {
        step.name: look_up(job.of_step(step), resumed=as_in_the_resumed_run(step.name), known=known, **options)
        for step in job.all_steps
    }


def with_those_of_earlier_steps(lease: StepLease, storage: RunStorage) -> Inputs:
    """Returns a step's inputs with each step:// looked up. Raises BadInputError as `look_up` does."""
    inputs, job = dict(lease.state.inputs), lease.job
    for path, mount in job.file_mounts.items():
        if not (source := mount.step):
            continue
        key = StepKey(lease.run, source.step, lease.whole.steps[source.step].best)
        layout = RunLayout(whole_layout_of(lease).root + key.subfolder)
        with _prefixing_errors(path):
            try:
                rclone = storage.rclone if job.bucket else None
                inputs[path] = sources.in_artifacts(layout, source.part, rclone, f"the step {source.step}")
            except sources.MissingSourceError as error:
                if not mount.optional:
                    advice = "It must write to $MAYFLY_OUTPUT_DIR. Or add `optional: true`."
                    raise BadInputError(f"{error} {advice}") from None
                inputs[path] = MountSource(location="", size=0, missing=str(error))
    if (cluster := lease.ready_cluster) and inputs != lease.state.inputs:
        _check_copies(job.at(cluster.placement), cluster.placement, inputs)
    return inputs


def copied_at(job: Job, placement: Placement, inputs: Mapping[str, MountSource]) -> Inputs:
    """Returns the inputs that this placement copies rather than mounts."""
    return copies_of(inputs, plan_of(job, placement).mounted(inputs))


def freeze(job: Job, as_found: Inputs, storage: RunStorage, uploaded: Inputs) -> Inputs:
    """
    Uploads the local folders that some placement copies. Returns the sources, updated with where they are.

    :param uploaded: The folders that other steps have uploaded, by their path on this machine. It gets this job's.
    """
    inputs = dict(as_found)
    copied = {path for placement in job.placements for path in copied_at(job, placement, inputs)}
    for path, found in as_found.items():
        if job.file_mounts[path].step:
            continue
        size = "" if found.size is None else f" ({size_text(found.size)})"
        log.info("%s is %s", path, f"empty: {found.missing}" if found.missing else found.location + size)
        if path not in copied or not job.file_mounts[path].folder:
            continue
        if found.location in uploaded:
            inputs[path] = uploaded[found.location]
            continue
        if found.left_out:
            log.warning("%s: %s", path, what_is_left_out(found))
        source, layout = Path(found.location), RunLayout(f"{storage.layout.transit}/input-{len(uploaded)}")
        with _prefixing_errors(path):
            checksum = folders.freeze(folders.Contents.of(source), storage.rclone, layout)
        frozen = {"root": layout.root, "part": source.name if found.is_file else "", "manifest_sha256": checksum}
        inputs[path] = uploaded[found.location] = found.model_copy(update=frozen)
    return inputs


def what_is_left_out(found: MountSource) -> str:
    more = found.left_out_count - len(found.left_out)
    named = ", ".join(found.left_out) + (f" and {more} more" if more else "")
    return f"The copy leaves out sockets, pipes, and links to nothing or to a folder around them: {named}."


def _is_unchanged(path: str, job: Job, resumed: Lease) -> bool:
    before = resumed.job.file_mounts.get(path)
    return bool(before and (before.source, resumed.job.storage) == (job.file_mounts[path].source, job.storage))


def _pinned(mount: FileMount, triggers: Mapping[str, str]) -> FileMount:
    if not (source := mount.run) or source.run != LATEST or source.job not in triggers:
        return mount
    return mount.model_copy(update={"source": str(replace(source, run=triggers[source.job]))})


def _assumed_source(job: Job, mount: FileMount) -> MountSource:
    run = mount.run
    location = f"{job.storage}/{run.job}/{run.run}/artifacts/{run.part}".removesuffix("/") if run else mount.source
    return MountSource(location=location, size=megabytes(mount.size) * 2**20 if mount.size else None)


def _find(job: Job, mount: FileMount, *, measure_all: bool) -> MountSource:
    if mount.folder:
        return sources.in_folder(mount.folder)
    if mount.run:
        rclone = _rclone(job.bucket, access.storage_connection(job)) if job.bucket else None
        return sources.in_run(mount.run, job.storage.rstrip("/"), rclone)
    assert mount.bucket is not None
    assumed, conn_id = _assumed_source(job, mount), access.source_connection(job, mount)
    copiers = _copiers(job, mount, assumed)
    access.check_source_keys(job, mount, conn_id, copiers)
    try:
        found = sources.in_bucket(mount.bucket, _rclone(mount.bucket, conn_id), measure=measure_all or bool(copiers))
    except StorageError as error:
        who = f"the connection {conn_id}" if conn_id else "this machine"
        raise StorageError(f"{error}\nCheck that {who} may list and read it, or give the source a `conn_id`.") from None
    return found.model_copy(update={"conn_id": conn_id})


def _copiers(job: Job, mount: FileMount, source: MountSource) -> list[Placement]:
    return [each for each in job.placements if mount.mode == "copy" or plan_of(job, each).why_not_mounted(source)]


def _rclone(bucket: Bucket, conn_id: str | None) -> Rclone:
    return Rclone(RCLONE.path(), remote_of(bucket, conn_id))


def _check_copies(job: Job, placement: Placement, inputs: Inputs) -> None:
    plan, copied = plan_of(job, placement), copied_at(job, placement, inputs)
    for path, found in copied.items():
        if found.obstacle:
            raise BadInputError(f"file_mounts: {path}: {found.obstacle}")
    sizes = {path: found.size for path, found in copied.items() if found.size}
    room, limit = plan.room_for_copies()
    if sum(sizes.values()) <= room:
        return
    parts = ", ".join(f"{path}: {size_text(size)}" for path, size in sizes.items())
    lines = [f"file_mounts: the copies ({parts}) do not fit a node on {placement.target}, which has {limit}."]
    for path in sizes:
        if not (reason := plan.why_not_mounted(inputs[path])):
            lines.append(f"With `mode: mount`, {path} would take no room.")
        elif job.file_mounts[path].mode == "mount":
            lines.append(f"{path} is copied there because {reason}.")
    lacking = size_text(sum(sizes.values()) - room)
    raise BadInputError(" ".join([*lines, f"Make room for {lacking} more, or name less data."]))


@contextmanager
def _prefixing_errors(path: str) -> Iterator[None]:
    try:
        yield
    except (BadInputError, StorageError) as error:
        error.args = (f"file_mounts: {path}: {error}",)
        raise
