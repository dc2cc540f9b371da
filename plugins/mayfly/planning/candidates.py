"""Lists what a run may try, in order: each placement with each of its choices of accelerators."""

import math
from dataclasses import dataclass

from mayfly.job import Job, Placement
from mayfly.planning import limits, steps
from mayfly.targets.base import PlacementError
from mayfly.targets.registry import plan_of

# An error about one of these keys concerns one machine, and says nothing against the placement's other choices.
_OF_ONE_MACHINE = {"accelerators", "instance_type", "cpus", "memory", "num_nodes", "max_cost", "disk_size"}


@dataclass(frozen=True)
class Candidates:
    """The placements that a run tries, and the choices that it skips."""

    placements: list[Placement]  # each with one kind of accelerator, and its machine
    passed_over: list[str]  # a message for each skipped choice


def candidates_of(job: Job) -> Candidates:
    """Returns the candidates of a job that `load_job` has validated."""
    placements: list[Placement] = []
    passed_over: list[str] = []
    for placement in job.placements:
        if not has_a_choice(job, placement):
            placements.append(placement)
            continue
        distinct: dict[object, Placement] = {}
        for choice, answer in validate_choices(job, placement).items():
            if isinstance(answer, PlacementError):
                passed_over.append(f"{choice} on {placement.target}: {answer}")
            elif distinct.setdefault(_kind_of_node(job.at(answer), answer), answer) is not answer:
                passed_over.append(f"{choice} on {placement.target}: it would get the same nodes as an earlier choice.")
        placements += distinct.values()
    if job.order == "cheapest":
        placements.sort(key=lambda each: math.inf if (price := price_at(job, each)) is None else price)
    return Candidates(placements, list(dict.fromkeys(passed_over)))


def has_a_choice(job: Job, placement: Placement) -> bool:
    accelerators = job.at(placement).accelerators
    return bool(accelerators and accelerators.alternatives)


def validate_choices(job: Job, placement: Placement) -> dict[str, Placement | PlacementError]:
    """
    Returns, for each choice of accelerators, the validated placement or the reason why it cannot run.

    Raises a PlacementError that would hold for all choices.
    """
    accelerators = job.at(placement).accelerators
    answers: dict[str, Placement | PlacementError] = {}
    for choice in accelerators.choices if accelerators else ():
        own = {"accelerators": {"name": choice.name, "count": choice.count}}
        try:
            answers[str(choice)] = admitted(job, Placement(**placement.model_dump() | own))
        except PlacementError as objection:
            if objection.key[0] not in _OF_ONE_MACHINE:
                raise
            answers[str(choice)] = objection
    return answers


def admitted(job: Job, placement: Placement) -> Placement:
    """
    Validates a placement that has no choice of accelerators, and returns it completed. Raises PlacementError.

    With named steps it stays as it is, since each of them completes it in its own way.
    """
    if not job.has_steps:
        placement = plan_of(job.at(placement), placement).admit()
    limits.check_limits(job, placement, price_at(job, placement))
    return placement


def price_at(job: Job, placement: Placement) -> float | None:
    """Returns the price in USD per hour. With named steps it is that of the widest moment."""
    if job.has_steps:
        return steps.widest_price(steps.cluster_for_steps("", job, placement))
    return plan_of(job.at(placement), placement).price_per_hour()


def _kind_of_node(job: Job, placement: Placement) -> object:
    """
    Returns a key that is equal for choices that would get the same nodes.

    Where Mayfly rents no machine, a pod asks only for a number of devices.
    """
    if job.has_steps:
        nodes = steps.cluster_for_steps("", job, placement).steps.values()
        return tuple(
            _kind_of_node(own.at(x.placement), x.placement) for own, x in zip(job.step_jobs, nodes, strict=True)
        )
    return placement.options.get("instance_type"), job.gpus_per_node, job.tpus_per_node
