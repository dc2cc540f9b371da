"""Begins a named step or a trial: finds its inputs, and takes over what an earlier run has done of it."""

import logging
from collections.abc import Iterator
from functools import partial

from mayfly.errors import StoppedError
from mayfly.lease import Lease
from mayfly.lifecycle.run import inputs
from mayfly.lifecycle.runtime import Runtime
from mayfly.lifecycle.step import rescue
from mayfly.lifecycle.step.checkpoints import checkpoints_of, has_a_checkpoint
from mayfly.names import StepKey
from mayfly.state.leases import LeaseStore
from mayfly.step_lease import StepLease
from mayfly.storage import copying
from mayfly.storage.run_storage import RunStorage, layout_of, whole_layout_of
from mayfly.transfer.retry import retry_storage

log = logging.getLogger(__name__)

_SECONDS_OF_AN_OUTAGE = 600
_KEYS_OF_THE_RESULTS = ("image", "setup", "run", "envs", "file_mounts")


def begin(key: StepKey, runtime: Runtime) -> None:
    """Prepares the step's folder and begins its phase `train`. That ends at once if an earlier run has done it."""
    lease = LeaseStore().get_step(key)
    if key.trial is not None:
        log.info("This is %s.", lease.label)
    storage = RunStorage(lease)
    is_up, tell = partial(rescue.store_is_up, storage), partial(log.warning, "%s")
    retry_storage(
        partial(_begin, lease, storage, runtime), _SECONDS_OF_AN_OUTAGE, runtime.raise_if_stopped, is_up, tell=tell
    )


def _begin(lease: StepLease, storage: RunStorage, runtime: Runtime) -> None:
    found, resumes = inputs.with_those_of_earlier_steps(lease, storage), None
    for earlier in in_resumed_runs(lease):
        if not has_the_same_inputs(earlier, lease, found):
            log.info("Its inputs are not those that it had in %s, so it starts from the beginning.", earlier.run)
            break
        if earlier.outcome == "success" and _has_copied_the_results(earlier, lease, storage):
            with LeaseStore().edit_step(lease.step_key) as stored:
                stored.record_start(found, None)
                stored.take_over_results(earlier, runtime.clock.now())
            return
        if has_a_checkpoint(checkpoints := checkpoints_of(earlier)):
            checkpoints_of(lease, storage).copy_from_run(checkpoints)
            log.info("Copied its checkpoint from %s.", resumes := earlier.run)
            break
    storage.probe()  # which also makes the folder that the pods of `local` mount
    if lease.workdir_sha256:
        storage.rclone.copy_file(whole_layout_of(lease).workdir_of_steps(lease.workdir_sha256), storage.layout.workdir)
    with LeaseStore().edit_step(lease.step_key) as stored:
        if stored.is_stopping:
            raise StoppedError("the run is ending, so this step does not begin.")
        stored.record_start(found, resumes)
        stored.begin_phase("train", runtime.clock.now())


def resumed_runs(run: str | None) -> Iterator[Lease]:
    """Yields a run with steps, then the one that it resumed, and so on. Any may have ended before it reached a step."""
    while run and (lease := LeaseStore().find(run)) and lease.job.has_steps:
        yield lease
        run = lease.origin.resumes


def in_resumed_runs(lease: StepLease) -> Iterator[StepLease]:
    """Yields the same step or trial of the runs that this one resumes, newest first, wherever it had begun."""
    step, trial = lease.definition, lease.step_key.trial
    for run in resumed_runs(lease.whole.origin.resumes):
        if step.name not in run.steps or bool((theirs := run.job.step_named(step.name)).matrix) != bool(step.matrix):
            continue
        numbers: list[int | None] = [None]
        if trial is not None:  # it is known by its variables, which several trials may share
            repeats = sum(step.variables(each) == lease.variables for each in range(trial))
            numbers = [each for each in range(theirs.trial_count) if theirs.variables(each) == lease.variables]
            numbers = numbers[repeats : repeats + 1]
        for number in numbers:
            earlier = LeaseStore().step_of(run, StepKey(run.run, step.name, number))
            if earlier.record.inputs is not None:
                yield earlier


def has_the_same_inputs(earlier: StepLease, lease: StepLease, found: inputs.Inputs) -> bool:
    """Returns whether the step:// inputs that were `found` for a step are those that it had in an earlier run."""
    return _sources_in_steps(earlier, earlier.inputs) == _sources_in_steps(lease, found)


def changed_keys(earlier: StepLease, lease: StepLease) -> str:
    """Names the keys that decide a step's results and have changed since an earlier run. It is empty if none has."""
    return " and ".join(f"`{x}`" for x in _KEYS_OF_THE_RESULTS if getattr(earlier.job, x) != getattr(lease.job, x))


def _sources_in_steps(lease: Lease, found: inputs.Inputs) -> dict[str, str | None]:
    return {path: found[path].manifest_sha256 for path, mount in lease.job.file_mounts.items() if mount.step}


def _has_copied_the_results(earlier: StepLease, lease: StepLease, storage: RunStorage) -> bool:
    assert earlier.step.manifest_sha256 is not None
    try:
        copying.copy_artifacts(storage.rclone, layout_of(earlier), storage.layout, earlier.step.manifest_sha256)
    except copying.LostResultsError as error:
        log.warning("It had succeeded in %s, but runs again: %s", earlier.run, error)
        storage.rclone.purge(storage.layout.tree("artifacts"))
        return False
    copying.copy_logs_and_checkpoints(storage.rclone, layout_of(earlier), storage.layout)
    log.info("It has succeeded in %s, so its results are copied from there.", earlier.run)
    if changed := changed_keys(earlier, lease):
        log.warning("Its %s changed since. To run it again, start a run that resumes none.", changed)
    return True
