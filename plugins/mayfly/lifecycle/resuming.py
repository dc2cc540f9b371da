"""`run --resume`: a new run that starts from a copy of an earlier one's checkpoint."""

import logging
from functools import partial

from mayfly.errors import BadInputError
from mayfly.job import Job
from mayfly.lease import Lease
from mayfly.state.leases import LeaseStore
from mayfly.storage.checkpoints import choosing, settling
from mayfly.storage.checkpoints.shelf import Shelf
from mayfly.storage.run_files import RunFiles

log = logging.getLogger(__name__)

_complain = partial(log.warning, "%s")


def check(job: Job, run: str | None) -> None:
    """Starting from nothing would look like a resume, and cost a night."""
    if run is None:
        return
    earlier = LeaseStore().get(run)
    if not earlier.closed:
        raise BadInputError(f"--resume: {run} has not ended. Wait for it, or end it with `mayfly cancel {run}`.")
    if len({each.bucket and each.bucket.service for each in (job, earlier.job)}) > 1:
        raise BadInputError(
            f"--resume: the checkpoints of {run} are in {earlier.job.storage}, another kind of store than "
            f"{job.storage}. Add --set storage={earlier.job.storage}"
        )
    if not (shelf := _shelf(earlier)).checkpoints(_complain):
        raise BadInputError(
            f"--resume: {run} has no checkpoint that is known to be whole in {shelf.root}. A script must write them "
            "to $MAYFLY_CHECKPOINT_DIR. Leave out --resume to start from the beginning."
        )


def take_over(lease: Lease) -> None:
    assert lease.origin.resumes is not None
    taken = settling.take_over(_shelf(LeaseStore().get(lease.origin.resumes)), _shelf(lease), _complain)
    log.info("Took over from %s: %s", lease.origin.resumes, ", ".join(each.name for each in choosing.newest(taken, 1)))


def _shelf(lease: Lease) -> Shelf:
    storage = RunFiles(lease)
    return Shelf(storage.rclone, storage.layout)
