"""Says what stands out in a gang's telemetry. Each rule keeps quiet unless it has enough samples to show that."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from statistics import median

from mayfly import catalog
from mayfly.job import Placement
from mayfly.job.accelerators import Accelerators
from mayfly.job.model import MACHINE_KEYS
from mayfly.job.units import dollars
from mayfly.lease import Lease
from mayfly.targets.base import PlacementError
from mayfly.targets.registry import plan_of
from mayfly.telemetry.digest import Digest, GpuTotals

_SAMPLES_FOR_NO_USE, _SAMPLES_FOR_A_MEAN = 4, 30
_LEAST_MIB_OF_A_CONTEXT = 256  # CUDA takes more as soon as a process uses the GPU
_WAITING_PERCENT = 30
_SHARE_OF_SPINNING = 0.3
_HEADROOM = 1.2  # a sample can miss a brief peak

Totals = dict[int, dict[int, GpuTotals]]  # by rank and GPU


def findings_in(digests: Sequence[Digest], lease: Lease) -> list[str]:
    if _were_never_read(digests):
        guard = ", and `min_gpu_utilization` cannot stop the job" * bool(lease.job.min_gpu_utilization)
        return [
            f"The GPUs could not be read, so their use is unknown{guard}. Check that `nvidia-smi` works in the image."
        ]
    totals = _of_all_attempts(digests)
    gpus = [each for of_a_rank in totals.values() for each in of_a_rank.values()]
    # A script that is still starting, or has failed while it did, has not got to its GPUs yet.
    enough = _SAMPLES_FOR_NO_USE if lease.completed("train") else _SAMPLES_FOR_A_MEAN
    unused = [each for each in gpus if each.samples >= enough and _was_never_used(each)]
    if unused and len(unused) == len(gpus):
        return [
            f"{'The GPU was' if len(gpus) == 1 else f'The {len(gpus)} GPUs were'} never used, so the script ran on the "
            "CPU. Check that torch.cuda.is_available() is true in its image, and that it moves the model to the GPU."
        ]
    if unused:
        return [
            f"{len(unused)} of the {len(gpus)} GPUs {'was' if len(unused) == 1 else 'were'} never used. Start one "
            "process for each, as torchrun does, or ask for fewer."
        ]
    if not gpus or min(each.samples for each in gpus) < _SAMPLES_FOR_A_MEAN:
        return []
    slow = _rank_behind(totals) or _waiting(gpus)
    return list(filter(None, [slow, _cheaper_machine(gpus, lease) if lease.completed("train") else None]))


def _were_never_read(digests: Sequence[Digest]) -> bool:
    tried = [each for each in digests if each.expected_gpus]
    uses = (use for each in tried for name, series in each.series.items() if name.startswith("use.") for use in series)
    return any(sum(each.counts) >= _SAMPLES_FOR_NO_USE for each in tried) and all(use is None for use in uses)


def _of_all_attempts(digests: Sequence[Digest]) -> Totals:
    totals: Totals = {}
    for digest in digests:
        for index, own in digest.totals.items():
            totals.setdefault(digest.rank, {}).setdefault(index, GpuTotals()).include(own)
    return totals


def _was_never_used(gpu: GpuTotals) -> bool:
    is_empty = gpu.peak_memory_mib is not None and gpu.peak_memory_mib < _LEAST_MIB_OF_A_CONTEXT
    return not gpu.utilization and is_empty


def _together(gpus: Sequence[GpuTotals]) -> GpuTotals:
    whole = GpuTotals()
    for each in gpus:
        whole.include(each)
    return whole


def _waiting(gpus: Sequence[GpuTotals]) -> str | None:
    whole = _together(gpus)
    if (use := whole.use / whole.samples) >= _WAITING_PERCENT:
        return None
    if whole.spins / whole.samples >= _SHARE_OF_SPINNING:
        return (
            f"The GPUs mostly waited for each other: their mean use was {use:.0f}%, and they only spun for "
            f"{whole.spins / whole.samples:.0%} of the time. Look for a hang, or for a slow network between the nodes."
        )
    return (
        f"The GPUs mostly waited: their mean use was {use:.0f}%. Most often the data comes too slowly, which more "
        "DataLoader workers or larger batches can mend."
    )


def _rank_behind(totals: Totals) -> str | None:
    """Finds a rank that all others wait for. Their GPUs spin meanwhile, which looks like work to `nvidia-smi`."""
    ranks = {rank: _together(list(gpus.values())) for rank, gpus in totals.items()}
    spinning = {rank: each.spins / each.samples for rank, each in ranks.items()}
    busy = {rank: each.utilization / each.samples for rank, each in ranks.items()}
    if len(ranks) < 2:
        return None
    rank = min(spinning, key=spinning.__getitem__)
    if (least := min(_without(spinning, rank))) >= _SHARE_OF_SPINNING and spinning[rank] < least / 3:
        sign = f"the others' GPUs only spun for {median(_without(spinning, rank)):.0%} of the time, waiting for it"
    else:
        rank = min(busy, key=busy.__getitem__)
        if (least := min(_without(busy, rank))) < 2 * _WAITING_PERCENT or busy[rank] > least / 2:
            return None
        usual = median(_without(busy, rank))
        sign = f"its GPUs were busy for {busy[rank]:.0f}% of the time, and the others' for {usual:.0f}%"
    return f"Rank {rank} was far behind: {sign}. Check its share of the data, and what only it does."


def _without(values: dict[int, float], rank: int) -> list[float]:
    return [value for each, value in values.items() if each != rank]


def _cheaper_machine(gpus: Sequence[GpuTotals], lease: Lease) -> str | None:
    peaks = [each.peak_memory_mib for each in gpus if each.peak_memory_mib is not None]
    if len(peaks) < len(gpus) or not lease.latest_cluster or not lease.latest_cluster.machines:
        return None
    placement, peak_gb = lease.latest_cluster.placement, max(peaks) / 1024
    price = plan_of(lease.job.at(placement), placement).price_per_node_hour()
    if not price or placement.options.get("reservation"):
        return None
    cheapest, kind = min(_offers(lease, placement, peak_gb * _HEADROOM), default=(price, ""))
    if cheapest >= price:
        return None
    return (
        f"No GPU held more than {peak_gb:.1f} GB, which would fit {kind} at {dollars(cheapest)} an hour for each node, "
        f"in place of {dollars(price)}. It may train more slowly there."
    )


def _offers(lease: Lease, placement: Placement, needed_gb: float) -> Iterator[tuple[float, str]]:
    """Yields the price of a node with as many GPUs, for each kind that has enough memory."""
    job, anywhere = lease.job.at(placement), Placement(**placement.model_dump(exclude=set(MACHINE_KEYS)))
    for name in (name for name, gigabytes in catalog.GPU_MEMORY_GB.items() if gigabytes >= needed_gb):
        kind = Accelerators(name=name, count=job.gpus_per_node)
        with suppress(PlacementError):
            plan = plan_of(job.model_copy(update={"accelerators": kind}), anywhere)
            if price := plan.price_per_node_hour():
                yield price, str(kind)
