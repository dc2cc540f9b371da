"""Checks a job's steps and sweeps against each other."""

from collections.abc import Callable, Iterator

from mayfly.job.diagnostics.suggestions import nearest
from mayfly.job.document import Location
from mayfly.job.matrix import MOST_TRIALS, names_in
from mayfly.job.model import Job
from mayfly.job.steps import SWEEP_KEYS, JobStep

Problems = Iterator[tuple[Location, str]]


def step_problems(job: Job, has_refused: Callable[[Location], bool]) -> Problems:
    """Yields the location and the text of each fault. `has_refused` tells whether a value was dropped as invalid."""
    if not job.steps:
        if not has_refused(("steps",)):
            yield from _of_a_sweep(job, job, (), has_refused)
            yield from _of_sources(job, job, None)
        return
    for key in (key for key in SWEEP_KEYS if getattr(job, key)):
        yield (key,), f"{key}: in a job with `steps` it belongs to one step. Move it there."
    names = [step.name.casefold() for step in job.steps]
    for index, step in enumerate(job.steps):
        at, own = ("steps", index), job.of_step(step)
        if names.index(names[index]) < index:
            yield (*at, "name"), f"steps.name: there is a step `{step.name}` already. Rename one."
        if not own.run and not has_refused((*at, "run")):
            yield at, f"the step `{step.name}` has no `run`. Add it, as in `run: python {step.name}.py`."
        for name in sorted(set(own.secrets) & set(own.envs) - (set(job.secrets) & set(job.envs))):
            yield location_in(job, index, ("envs", name)), f"{name} is in `secrets` too. Keep it in one place."
        if "serviceAccountName" in step.pod_config.get("spec", {}):
            yield (*at, "pod_config"), "steps.pod_config: all steps have one ServiceAccount. Name it at the top level."
        yield from _of_a_sweep(step, own, at, has_refused)
        if not any(has_refused(("steps", each, key)) for each in range(len(names)) for key in ("name", "best")):
            yield from _of_sources(job, own, index)
    if (count := sum(step.trial_count for step in job.steps)) > MOST_TRIALS:
        yield ("steps",), f"steps: together they make {count:,} trials, and the most is {MOST_TRIALS:,}. Use fewer."


def location_in(job: Job, index: int | None, location: Location) -> Location:
    """Returns where the file has a value of the step with this index: in the step, or else at the top level."""
    if index is None or not job.steps or location[0] not in job.steps[index].model_fields_set:
        return location
    own = getattr(job.steps[index], str(location[0]))
    is_inherited = isinstance(own, dict) and location[1:] and location[1] not in own
    return location if is_inherited else ("steps", index, *location)


def _of_a_sweep(keys: Job | JobStep, own: Job, at: Location, has_refused: Callable[[Location], bool]) -> Problems:
    if not keys.matrix and not has_refused((*at, "matrix")):
        for key in (key for key in SWEEP_KEYS if getattr(keys, key)):
            yield (*at, key), f"{key}: it is for a sweep, and there is no `matrix`. Add one, or drop this key."
    for name in sorted(set(names_in(keys.matrix)) & set(own.secrets)):
        yield (*at, "matrix", name), f"matrix: {name} is in `secrets` too. Keep it in one place."


def _of_sources(job: Job, own: Job, index: int | None) -> Problems:
    names = [step.name for step in job.steps]
    for path, mount in own.file_mounts.items():
        if not (source := mount.step):
            continue
        if index is None:
            problem = "this job has no `steps`. For another job's artifacts, write run://JOB/latest."
        elif source.step not in names:
            meant = nearest(source.step, names)
            hint = f"Did you mean `{meant}`?" if meant else f"Its steps are: {', '.join(names)}."
            problem = f"the job has no step `{source.step}`. {hint}"
        elif names.index(source.step) >= index:
            problem = f"`{source.step}` has not ended when `{names[index]}` begins. Name an earlier step."
        elif (sweep := job.steps[names.index(source.step)]).matrix and not sweep.best:
            problem = f"`{source.step}` is a sweep without `best`, so no trial stands for it. Add `best` there."
        else:
            continue
        yield location_in(job, index, ("file_mounts", path)), f"file_mounts: {path}: {problem}"
