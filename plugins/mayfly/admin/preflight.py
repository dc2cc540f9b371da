"""Asks the targets about a job without running it: Pulumi's preview for `plan`, and the checks of `doctor`."""

import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from mayfly import names
from mayfly.errors import BadInputError, MayflyError, ProvisionError, StorageError
from mayfly.gang.error_patterns import diagnose
from mayfly.job import Job, Placement
from mayfly.lease import Lease
from mayfly.lifecycle.cluster.create import prepare, stack_of
from mayfly.lifecycle.run.start import new_lease
from mayfly.mount_source import MountSource
from mayfly.planning.steps import jobs_of_the_pools
from mayfly.records import now
from mayfly.stacks import Backend, Engine
from mayfly.state.programs import folder_of
from mayfly.storage.run_storage import RunStorage
from mayfly.targets.base import CheckResult
from mayfly.targets.registry import target_of
from mayfly.util import files


def preview(job: Job, placement: Placement, inputs: dict[str, MountSource] | None = None) -> list[str]:
    """Returns the types and names of what Pulumi would create. The stack is kept in a temporary folder."""
    lease = _unrecorded_lease(job, placement, inputs)
    [cluster] = lease.clusters
    try:
        prepare(lease, cluster)
        with tempfile.TemporaryDirectory(prefix="mayfly-preview-") as scratch:
            engine = Engine(replace(Backend.of_mayfly(), url=Path(scratch).as_uri()))
            stack = stack_of(lease, cluster, lease.deadline)
            if stack.work_dir:
                engine.install(stack)
            return engine.planned(stack)
    except MayflyError as error:
        raise explained(error, placement) from None
    finally:
        files.remove_tree(folder_of(cluster))


def check(job: Job, placement: Placement) -> Iterator[CheckResult]:
    """Yields the results of `doctor`'s checks for one placement."""
    try:
        lease = _unrecorded_lease(job, placement)
        [cluster] = lease.clusters
        admin = target_of(placement).admin
        said = set()
        for result in (each for pool in jobs_of_the_pools(lease.job, cluster) for each in admin.examine(*pool)):
            if result not in said:
                said.add(result)
                yield result
        prepare(lease, cluster)
        if job.bucket:
            storage = RunStorage(lease)
            storage.probe()
            storage.rclone.purge(storage.layout.root)
            yield True, f"this machine can write to {job.storage}"
    except MayflyError as error:
        yield False, str(explained(error, placement))


def explained(error: MayflyError, placement: Placement) -> MayflyError:
    """Returns the error with the advice of the target's matching error pattern, or else unchanged."""
    if isinstance(error, BadInputError | ProvisionError | StorageError):
        return error
    return diagnose(target_of(placement).traits.error_patterns, str(error)) or error


def _unrecorded_lease(job: Job, placement: Placement, inputs: dict[str, MountSource] | None = None) -> Lease:
    only_there = job.model_copy(update={"placements": [placement]})
    return new_lease(
        only_there, names.run_name(job.name, "rehearsal", now()), names.RunKey(job.name, "rehearsal"), found=inputs
    )
