"""One reading of a node and its GPUs."""

from dataclasses import dataclass, field

_BUSY_PERCENT = 90
_IDLE_SHARE_OF_POWER = 0.5  # of its limit. A T4 idles at about 0.4, and an H200 below 0.2.


@dataclass(frozen=True)
class GpuSample:
    """
    One GPU's reading. A value that the driver does not give is None.

    :param utilization: The percentage of the time in which any kernel ran.
    :param memory_traffic: The percentage of the time in which its memory was read or written.
    """

    index: int
    name: str = ""
    utilization: float | None = None
    memory_traffic: float | None = None
    memory_mib: float | None = None
    memory_total_mib: float | None = None
    watts: float | None = None
    watts_limit: float | None = None

    @property
    def spins(self) -> bool:
        """Whether a kernel only waits, as a collective does for a late rank."""
        if self.watts is None or not self.watts_limit or self.memory_traffic != 0:
            return False
        return (self.utilization or 0) >= _BUSY_PERCENT and self.watts <= _IDLE_SHARE_OF_POWER * self.watts_limit

    @property
    def use(self) -> float | None:
        """Its utilization, or 0 if it only spins."""
        return 0.0 if self.spins else self.utilization


@dataclass(frozen=True)
class Sample:
    """A node's reading. `cpu`, `memory` and `disk` are percentages of the whole node."""

    at: float
    cpu: float | None = None
    memory: float | None = None
    disk: float | None = None
    gpus: list[GpuSample] = field(default_factory=list)

    @property
    def gpu_use(self) -> float | None:
        uses = [each.use for each in self.gpus if each.use is not None]
        return sum(uses) / len(uses) if uses else None

    @property
    def values(self) -> dict[str, float | None]:
        """The values that are drawn over time, by the name of their series, such as `cpu` or `use.0`."""
        values = {"cpu": self.cpu, "memory": self.memory, "disk": self.disk}
        for gpu in self.gpus:
            own = {"utilization": gpu.utilization, "use": gpu.use, "memory_mib": gpu.memory_mib, "watts": gpu.watts}
            values |= {f"{name}.{gpu.index}": value for name, value in own.items()}
        return values
