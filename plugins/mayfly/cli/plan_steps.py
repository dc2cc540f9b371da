"""The parts of `mayfly plan` that describe named steps and sweeps."""

from collections.abc import Iterator, Mapping
from typing import Any

from mayfly.cli import plan_data
from mayfly.job import Job, Placement
from mayfly.job.matrix import names_in, variables_text
from mayfly.job.steps import JobStep
from mayfly.job.units import dollars
from mayfly.lifecycle.run.inputs import Inputs
from mayfly.planning.steps import cluster_for_steps, jobs_of_the_pools
from mayfly.targets.registry import plan_of

_TRIALS_SHOWN = 8


def sweep_rows(step: JobStep) -> Iterator[tuple[str, str]]:
    """Yields the labels and texts that describe a sweep."""
    if not (count := step.trial_count):
        return
    lines = [f"{count:,} over {', '.join(names_in(step.matrix))}, {step.concurrency} at a time"]
    lines += [f"{trial}: {variables_text(step.variables(trial))}" for trial in range(min(count, _TRIALS_SHOWN))]
    yield "trials", "\n".join(lines + [f"and {count - _TRIALS_SHOWN:,} more"] * (count > _TRIALS_SHOWN))
    yield "best", str(step.best or "none, so every trial must succeed")


def describe(job: Job, placement: Placement, inputs: Mapping[str, Inputs]) -> dict[str, Any]:
    """Returns what a placement creates for the steps and what each costs there, as `plan --json` shows it."""
    cluster, steps, notes = cluster_for_steps("", job, placement), [], []
    for name, own in zip(cluster.steps, job.step_jobs, strict=True):
        nodes = cluster.steps[name]
        there = own.at(nodes.placement)
        notes += plan_of(there, nodes.placement).notes()
        size = {"size": there.size, "nodes": nodes.width, "instance_type": nodes.placement.options.get("instance_type")}
        data = plan_data.describe(there, nodes.placement, inputs[name])
        steps.append({"name": name, **size, "usd_per_hour": cluster.price_during(name), **data})
    plans = [plan_of(own, its.placement) for own, its in jobs_of_the_pools(job, cluster)]
    return {
        "resources": list(dict.fromkeys(line for each in plans for line in each.resources())),
        "notes": [x for x in dict.fromkeys(notes) if not any(other != x and other.startswith(x) for other in notes)],
        "usd_per_hour_between_steps": cluster.usd_per_hour,
        "steps": steps,
        "file_mounts": {},
        "egress": [],
    }


def placement_rows(job: Job, shown: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Yields, for each step, its name and what it gets at a placement that `describe` has described."""
    for step, own, its in zip(job.all_steps, job.step_jobs, shown.get("steps", ()), strict=False):
        size = its["size"] + f" for each of {step.concurrency} trials" * (step.concurrency > 1)
        machine = f" on {its['instance_type']}" if its["instance_type"] else ""
        price = f", {dollars(its['usd_per_hour'])} an hour in all" if its["usd_per_hour"] else ""
        details = (plan_data.deliveries_text(its), plan_data.egress_text(its, own))
        yield (
            "step",
            "\n  ".join([f"{step.name}: {size}{machine}{price}", *"\n".join(filter(None, details)).splitlines()]),
        )
