"""Where a run's time and money went, and what its GPUs did for it. This is `usage` in run.json, which is public."""

from pydantic import BaseModel

# By their key, in the order of a run.
PARTS = {
    "waiting": "waiting for nodes",
    "setup": "setup",
    "training": "training",
    "redone": "work that was redone",
    "saving": "saving",
    "deleting": "deleting",
}


class GpuUsage(BaseModel):
    """
    The GPUs' figures while `run` ran.

    :param mean_use_percent: Their mean utilization, in which a kernel that only spins counts as 0.
    :param peak_memory_mib: The most that any one of them held.
    :param memory_mib: How much that one has.
    :param hours: The GPU-hours that the mean is over.
    """

    mean_use_percent: float
    peak_memory_mib: float | None
    memory_mib: float | None
    hours: float

    def __str__(self) -> str:
        peak = "" if self.peak_memory_mib is None else f", peak memory {self.peak_memory_mib / 1024:.1f}"
        whole = f" of {self.memory_mib / 1024:.0f}" if self.memory_mib else ""
        return f"mean use {self.mean_use_percent:.0f}%" + (peak and f"{peak}{whole} GB")

    @classmethod
    def of_all(cls, parts: "list[GpuUsage]") -> "GpuUsage | None":
        """Returns the figures of several steps or runs together, or None if there are none."""
        if not parts:
            return None
        weights = [each.hours or 1e-9 for each in parts]
        mean = sum(each.mean_use_percent * weight for each, weight in zip(parts, weights, strict=True)) / sum(weights)
        fullest = max(parts, key=lambda each: each.peak_memory_mib or 0)
        return fullest.model_copy(update={"mean_use_percent": round(mean, 1), "hours": round(sum(weights), 6)})


class Usage(BaseModel):
    """
    The parts of a run, a named step or a trial.

    :param seconds: The time of each of `PARTS`.
    :param usd: The cost of each, which add up to the estimated cost. None if that is unknown.
    :param gpus: None if no GPU was measured.
    :param findings: What stands out, in a sentence each.
    """

    seconds: dict[str, float]
    usd: dict[str, float] | None
    gpus: GpuUsage | None = None
    findings: list[str] = []
