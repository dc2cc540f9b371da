"""Keeps the results of the steps and trials that Airflow does not run again when later ones are cleared."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

from mayfly.errors import BadInputError, MayflyError
from mayfly.job import Job
from mayfly.lease import Lease
from mayfly.lifecycle.pipeline import conclude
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
    What the tasks of a step that were not cleared have done.

    :param trials: The trials that have succeeded. It is `[None]` for a step that is not a sweep.
    :param is_whole: False if some of the step's tasks run again.
    """

    name: str
    trials: list[int | None]
    is_whole: bool


def sources_of(kept: Sequence[KeptStep], job: Job, earlier: Sequence[Lease]) -> list[StepLease]:
    """Returns each kept step and trial from the last of the `earlier` runs in which it has succeeded."""
    runs = [run for run in reversed(earlier) if _trials_of(run.job) == _trials_of(job)]
    if kept and not runs:
        raise BadInputError(f"steps: they or their trials have changed since {earlier[-1].run}. {_START_AFRESH}")
    sources = []
    for step in kept:
        for trial in step.trials:
            found = (LeaseStore().step_of(run, StepKey(run.run, step.name, trial)) for run in runs)
            if not (source := next((each for each in found if each.outcome == "success"), None)):
                raise BadInputError(f"A task of `{step.name}` was marked as a success by hand. Clear it too.")
            sources.append(source)
    return sources


def _trials_of(job: Job) -> list[tuple[str, list[dict[str, str]]]]:
    return [(step.name, [step.variables(trial) for trial in range(step.trial_count)]) for step in job.all_steps]


def keep(run: str, kept: Sequence[KeptStep], sources: Sequence[StepLease]) -> None:
    """Copies the kept steps' results to the new run and concludes them, as their tasks would."""
    runtime = Runtime()
    for step in kept:
        for source in (each for each in sources if each.step_key.step == step.name):
            _copy_results(source, key := source.step_key._replace(run=run), runtime)
            conclude.finish(key, runtime, lambda cause, advice: None)
        if step.is_whole:
            state = conclude.finish_sweep(run, step.name, runtime, lambda cause, advice: None).steps[step.name]
            if state.outcome != "success":  # as when its gate has changed
                raise MayflyError(f"The step `{step.name}` no longer succeeds: {state.causes[0].text}")


def _copy_results(source: StepLease, key: StepKey, runtime: Runtime) -> None:
    leases = LeaseStore()
    storage = RunStorage(lease := leases.get_step(key))
    assert source.step.manifest_sha256 is not None
    try:
        copying.copy_artifacts(storage.rclone, layout_of(source), storage.layout, source.step.manifest_sha256)
    except copying.LostResultsError as error:
        raise MayflyError(f"The results of {source.step_key.title} are gone: {error} {_START_AFRESH}") from None
    copying.copy_logs_and_checkpoints(storage.rclone, layout_of(source), storage.layout)
    found = inputs.with_those_of_earlier_steps(lease, storage)
    with leases.edit(key.run) as whole:
        whole.steps[key.step].join_the_queue(lease.number, lease.definition.concurrency, runtime.clock.now())
    with leases.edit_step(key) as stored:
        stored.record_start(found, None)
        stored.take_over_results(source, runtime.clock.now())
    log.info("The task of %s was not cleared, so its results are copied.", source.step_key.title)
