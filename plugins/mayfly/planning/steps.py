"""Plans one cluster for all of a job's named steps: the pools that they need, and what that costs."""

from collections.abc import Mapping
from typing import TypeVar

from mayfly.cluster import Cluster
from mayfly.job import Job, Placement
from mayfly.job.step_checks import location_in
from mayfly.job.steps import JobStep
from mayfly.step_nodes import StepNodes
from mayfly.targets.base import PlacementError
from mayfly.targets.registry import plan_of

Entry = TypeVar("Entry")


def cluster_for_steps(name: str, job: Job, placement: Placement) -> Cluster:
    """
    Returns the record of a cluster with nodes for every step, without its provider data. Raises PlacementError.

    Its own placement is that of the largest step.
    """
    _check_machine_keys(job, placement)
    steps: dict[str, StepNodes] = {}
    pools: dict[object, int] = {}
    for index, step in enumerate(job.all_steps):
        try:
            steps[step.name] = _nodes_of(job, step, placement, pools)
        except PlacementError as objection:
            prefix = f"in the step `{step.name}`, " * bool(job.steps)
            raise PlacementError(f"{prefix}{objection}", *location_in(job, index, objection.key)) from None
    largest = steps[_largest(job, steps)]
    cluster = Cluster(name=name, placement=largest.placement, machines=largest.machines, steps=steps)
    covering = job_of_the_cluster(job, cluster)
    whole = plan_of(covering, cluster.placement).price_per_hour()
    is_known = whole is not None and all(each.usd_per_node_hour is not None for each in steps.values())
    without_nodes = (whole or 0) - covering.num_nodes * (largest.usd_per_node_hour or 0)
    return cluster.model_copy(update={"usd_per_hour": round(max(0, without_nodes), 4) if is_known else None})


def widest_price(cluster: Cluster) -> float | None:
    """Returns the price in USD per hour during the dearest step."""
    return None if cluster.usd_per_hour is None else max(cluster.price_during(name) or 0 for name in cluster.steps)


def job_of_the_cluster(job: Job, cluster: Cluster) -> Job:
    """Returns the job from which a cluster is created. For named steps it needs all that any of them does."""
    if not cluster.steps:
        return job.at(cluster.placement)
    jobs = {step.name: job.of_step(step) for step in job.all_steps}
    needs = {
        "num_nodes": max(each.width for each in cluster.steps.values()),
        "secrets": job.all_secrets,
        "file_mounts": of_all_steps({name: each.file_mounts for name, each in jobs.items()}),
    }
    return jobs[_largest(job, cluster.steps)].at(cluster.placement).model_copy(update=needs)


def jobs_of_the_pools(job: Job, cluster: Cluster) -> list[tuple[Job, Cluster]]:
    """Returns, for each training pool, a job that fills it and the cluster as that job sees it."""
    if len(pools := cluster.training_pools) <= 1:
        return [(job_of_the_cluster(job, cluster), cluster)]
    found = []
    for steps in pools:
        widest = max(steps, key=lambda name: cluster.steps[name].width)
        own = job.of_step(job.step_named(widest)).at(cluster.steps[widest].placement)
        found.append((own.model_copy(update={"num_nodes": cluster.steps[widest].width}), cluster.for_step(widest)))
    return found


def of_all_steps(by_step: Mapping[str, Mapping[str, Entry]]) -> dict[str, Entry]:
    """Merges the steps' `file_mounts` or their sources. Two steps may use one path, so each gets its step's name."""
    return {f"/{step}{path}": entry for step, entries in by_step.items() for path, entry in entries.items()}


def _nodes_of(job: Job, step: JobStep, placement: Placement, pools: dict[object, int]) -> StepNodes:
    """Returns a step's nodes. It adds the step's kind of machine to `pools`, if that is new."""
    own, placement = job.of_step(step), job.placement_of(step, placement)
    placement = plan_of(own.at(placement), placement).admit()
    plan = plan_of(own := own.at(placement), placement)
    is_a_slice = own.tpus_per_node and own.num_nodes > 1 and plan.machines()
    if step.concurrency > 1 and is_a_slice:
        raise PlacementError("a pool holds one TPU slice, so its trials run one at a time. Drop it.", "max_parallel")
    if step.concurrency > 1 and not own.tpus_per_node:
        try:
            plan_of(own.model_copy(update={"num_nodes": own.num_nodes * step.concurrency}), placement).admit()
        except PlacementError as objection:
            raise PlacementError(f"with {step.concurrency} trials at once, {objection}", "max_parallel") from None
    # A slice and a queue are made for one size of gang. Where Mayfly makes no pools, all steps count as one.
    is_sized = own.num_nodes > 1 and (own.tpus_per_node or placement.options.get("flex_start"))
    kind = (placement.model_dump_json(), own.num_nodes if is_sized else None) if plan.machines() else None
    return StepNodes(
        placement=placement,
        machines=plan.machines(),
        pool=pools.setdefault(kind, len(pools)),
        gang_size=own.num_nodes,
        gangs=step.concurrency,
        disk_size=own.disk_size,
        usd_per_node_hour=plan.price_per_node_hour(),
    )


def _largest(job: Job, steps: Mapping[str, StepNodes]) -> str:
    def size(name: str) -> tuple[int, int]:
        own = job.of_step(job.step_named(name)).at(steps[name].placement)
        return own.gpus_per_node + own.tpus_per_node, steps[name].width

    return max(steps, key=size)


def _check_machine_keys(job: Job, placement: Placement) -> None:
    if placement.options.get("min_nodes"):
        raise PlacementError("the pools of steps and sweeps are empty while nothing needs them. Drop it.", "min_nodes")
    if all(job.has_its_own_machine(each, placement) for each in job.all_steps):
        for key in (key for key in ("instance_type", "reservation") if placement.options.get(key)):
            problem = "it is for the steps that take the job's `accelerators`, and every step names its own."
            raise PlacementError(f"{problem} Move that step's `accelerators` to the top level.", key)
