"""`run --resume`: a new run that starts from a copy of an earlier one's checkpoint."""

import logging

from mayfly.checkpoints import names
from mayfly.errors import BadInputError, NoAnswerError, StorageError
from mayfly.job import Job
from mayfly.lease import Lease
from mayfly.lifecycle import pruned
from mayfly.lifecycle.pipeline.begin import resumed_runs
from mayfly.lifecycle.step.checkpoints import checkpoints_of, has_a_checkpoint
from mayfly.state.leases import LeaseStore

log = logging.getLogger(__name__)


def check_resumable(job: Job, run: str | None) -> None:
    """
    Raises BadInputError unless the earlier run has ended and has a checkpoint that this job can use.

    Starting from nothing instead would look like a resume, and waste a night.
    """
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
    try:
        pruned.require_files(earlier, of_checkpoints=not earlier.steps)
    except StorageError as error:
        raise (error if isinstance(error, NoAnswerError) else BadInputError(f"--resume: {error}")) from None
    if job.has_steps or earlier.steps:
        _check_steps(job, earlier)
    elif not has_a_checkpoint(checkpoints := checkpoints_of(earlier)):
        raise BadInputError(
            f"--resume: {run} has no checkpoint that is known to be whole in {checkpoints.store.root}. A script "
            "must write them to $MAYFLY_CHECKPOINT_DIR. Leave out --resume to start from the beginning."
        )


def _check_steps(job: Job, earlier: Lease) -> None:
    ours = [step.name for step in job.all_steps]
    if not set(ours) & set(earlier.steps):
        theirs = f"the steps {', '.join(earlier.steps)}" if earlier.steps else "no steps"
        raise BadInputError(
            f"--resume: {earlier.run} had {theirs}, and this job has {', '.join(ours) or 'none'}, so nothing carries "
            "over. Leave out --resume to start from the beginning."
        )
    shared = ((run, name) for run in resumed_runs(earlier.run) for name in ours if name in run.steps)
    begun = (each for run, name in shared for each in LeaseStore().trials_of(run, name) if each.started)
    if not any(each.outcome == "success" or has_a_checkpoint(checkpoints_of(each)) for each in begun):
        raise BadInputError(
            f"--resume: no step of {earlier.run} has succeeded, or has a checkpoint that is known to be whole. "
            "Leave out --resume to start from the beginning."
        )


def copy_from_run(lease: Lease) -> None:
    """Copies the checkpoint of the run that this one resumes into this run's storage."""
    assert lease.origin.resumes is not None
    taken = checkpoints_of(lease).copy_from_run(checkpoints_of(LeaseStore().get(lease.origin.resumes)))
    titles = dict.fromkeys(names.title_of(each.path) for each in taken if not each.is_log)
    log.info("Copied the checkpoint of %s: %s", lease.origin.resumes, ", ".join(list(titles)[:20]))
