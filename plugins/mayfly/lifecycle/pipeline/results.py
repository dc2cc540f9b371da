"""Makes the results of a run's last step the run's own, and finds the step that stands for a run or a sweep."""

from mayfly.lease import Lease
from mayfly.lifecycle.pipeline import ranking
from mayfly.lifecycle.run import finalize
from mayfly.names import StepKey
from mayfly.state.leases import LeaseStore
from mayfly.step_lease import StepLease
from mayfly.storage import copying
from mayfly.storage.run_storage import RunStorage, layout_of


def result_of(whole: Lease, step: str) -> StepLease | None:
    """Returns a step, or the best trial of a sweep. Returns None for a sweep that has none."""
    is_a_sweep, best = bool(whole.job.step_named(step).matrix), whole.steps[step].best
    return None if is_a_sweep and best is None else LeaseStore().step_of(whole, StepKey(whole.run, step, best))


def most_telling(whole: Lease, step: str | None = None) -> StepLease:
    """
    Returns what to show of a step, by default the one that the run has reached.

    Of a sweep that is its best trial. Without one it is a trial that runs, else one that has failed, else the first.
    """
    step = step or whole.latest_step
    if found := result_of(whole, step):
        return found
    if running := whole.steps[step].running:
        return LeaseStore().step_of(whole, StepKey(whole.run, step, min(running)))
    trials = LeaseStore().trials_of(whole, step)
    failed = (each for each in trials if each.record.causes and whole.steps[step].outcome != "success")
    return next(failed, ranking.ranked(trials)[0])


def finalize_steps(whole: Lease) -> None:
    """Finalizes the files of each step and trial that has not done so itself. No pod may be left."""
    leases = LeaseStore()
    for step in whole.steps:
        for lease in leases.trials_of(whole, step):
            if lease.started and not lease.record.is_finalized and finalize.has_finalized_a_step(lease):
                with leases.edit_step(lease.step_key) as stored:
                    stored.mark_finalized()


def adopt(whole: Lease, storage: RunStorage) -> StepLease | None:
    """
    Copies the artifacts of the last step or its best trial to the run's folder, and its results to `whole.step`.

    Returns that step, or None if it has left no artifacts. A last sweep without `best` gives an empty manifest.
    """
    name = next(reversed(whole.steps))
    if not (last := result_of(whole, name)):
        if whole.steps[name].outcome == "success":
            whole.step.record_manifest(
                copying.write_an_empty_manifest(storage.rclone, storage.layout), awaits_a_join=False
            )
        return None
    if not last.record.ended or not last.step.manifest_sha256 or last.step.awaits_a_join:
        return None
    copying.copy_artifacts(storage.rclone, layout_of(last), storage.layout, last.step.manifest_sha256)
    whole.step.take_results_of(last.step)
    whole.step.record_usage(None)  # the run's own is that of all steps
    return last
