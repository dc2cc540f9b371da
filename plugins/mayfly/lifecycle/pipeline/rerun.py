"""Keeps the results of the steps and trials that Airflow does not run again when later ones are cleared."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

from mayfly.errors import BadInputError, MayflyError
from mayfly.job import Job
from mayfly.lease import Lease
from mayfly.lifecycle.pipeline import begin, conclude
from mayfly.lifecycle.run import inputs
from mayfly.lifecycle.runtime import Runtime
from mayfly.names import StepKey
from mayfly.state.leases import LeaseStore
from mayfly.step_lease import StepLease
from mayfly.storage import copying
from mayfly.storage.run_storage import RunStorage, layout_of

log = logging.getLogger(__name__)

_START_AFRESH = "Clear the whole run."


class KeptStep(NamedTuple):
    """
    The tasks of a step that were not cleared.

    :param has_succeeded: Whether Airflow shows each as a success, by trial, or under None if the step is not a sweep.
    :param is_whole: False if some of the step's tasks run again.
    """

    name: str
    has_succeeded: dict[int | None, bool]
    is_whole: bool


def sources_of(kept: Sequence[KeptStep], job: Job, earlier: Sequence[Lease]) -> list[StepLease]:
    """
    Returns each kept step and trial from the last of the `earlier` runs in which it has begun.

    Raises BadInputError if the new run could not succeed with them, or would choose the best of only some trials.
    """
    runs = [run for run in reversed(earlier) if _trials_of(run.job) == _trials_of(job)]
    if kept and not runs:
        raise BadInputError(f"steps: they or their trials have changed since {earlier[-1].run}. {_START_AFRESH}")
    sources = []
    for step in kept:
        own, definition = [_source_of(step, trial, runs) for trial in step.has_succeeded], job.step_named(step.name)
        failed = [each for each in own if each.outcome != "success"]
        if failed and (not definition.best or len(failed) == definition.trial_count):
            raise BadInputError(f"`{step.name}` cannot succeed unless {failed[0].label} does. Clear it too.")
        sources += own
    return sources


def _source_of(step: KeptStep, trial: int | None, runs: Sequence[Lease]) -> StepLease:
    found = (LeaseStore().step_of(run, StepKey(run.run, step.name, trial)) for run in runs)
    source, which = next((each for each in found if each.started), None), f"Trial {trial} of " * (trial is not None)
    if not source or not source.record.ended or (source.reason in conclude.OF_A_STOP and not step.is_whole):
        raise BadInputError(f"{which}`{step.name}` has not run to its end. Clear it too.")
    if step.has_succeeded[trial] != (source.outcome == "success"):
        raise BadInputError(f"{which}`{step.name}` has another state in Airflow than its outcome. Clear it too.")
    return source


def _trials_of(job: Job) -> list[tuple[str, list[dict[str, str]]]]:
    return [(step.name, [step.variables(trial) for trial in range(step.trial_count)]) for step in job.all_steps]


def keep(run: str, kept: Sequence[KeptStep], sources: Sequence[StepLease]) -> None:
    """Copies the kept steps' results to the new run and concludes them, as their tasks would."""
    runtime = Runtime()
    for step in kept:
        for source in (each for each in sources if each.step_key.step == step.name):
            _take_over(source, key := source.step_key._replace(run=run), runtime)
            conclude.finish(key, runtime, lambda cause, advice: None)
        if step.is_whole:
            state = conclude.finish_sweep(run, step.name, runtime, lambda cause, advice: None).steps[step.name]
            if state.outcome != "success":  # as when its gate has changed
                raise MayflyError(f"The step `{step.name}` no longer succeeds: {state.causes[0].text}")


def _take_over(source: StepLease, key: StepKey, runtime: Runtime) -> None:
    leases = LeaseStore()
    storage = RunStorage(lease := leases.get_step(key))
    found = inputs.with_those_of_earlier_steps(lease, storage)
    if not begin.has_the_same_inputs(source, lease, found):
        raise MayflyError(
            f"The step:// inputs of `{key.step}` are not those that it had in {source.run}. Clear it too."
        )
    if source.step.manifest_sha256 and not source.step.awaits_a_join:
        try:
            copying.copy_artifacts(storage.rclone, layout_of(source), storage.layout, source.step.manifest_sha256)
        except copying.LostResultsError as error:
            raise MayflyError(f"The results of {source.step_key.title} are gone: {error} {_START_AFRESH}") from None
    copying.copy_logs_and_checkpoints(storage.rclone, layout_of(source), storage.layout)
    with leases.edit(key.run) as whole:
        whole.steps[key.step].join_the_queue(lease.number, lease.definition.concurrency, runtime.clock.now())
    with leases.edit_step(key) as stored:
        stored.record_start(found, None)
        stored.take_over_results(source, runtime.clock.now())
        if source.record.causes:
            stored.conclude(source.record.causes, runtime.clock.now())
    log.info("The task of %s was not cleared, so its results are copied.", source.step_key.title)
    if changed := begin.changed_keys(source, lease):
        log.warning("Its %s changed since. To run it again, clear it too.", changed)
