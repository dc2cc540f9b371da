"""One rank's telemetry in a bounded size: exact totals, and series that get coarser as the attempt goes on."""

import json
from dataclasses import asdict, dataclass, field
from typing import Self

from mayfly.checkpoints.model import known_fields
from mayfly.errors import RecordError
from mayfly.telemetry.samples import GpuSample, Sample

VERSION = 1
MOST_POINTS = 240


@dataclass
class GpuTotals:
    """The sums and peaks of one GPU's samples while `run` ran."""

    samples: int = 0
    utilization: float = 0.0
    use: float = 0.0
    spins: int = 0
    peak_memory_mib: float | None = None
    memory_total_mib: float | None = None

    @classmethod
    def of(cls, gpu: GpuSample) -> Self:
        sums = int(gpu.utilization is not None), gpu.utilization or 0, gpu.use or 0, int(gpu.spins)
        return cls(*sums, gpu.memory_mib, gpu.memory_total_mib)

    def include(self, other: "GpuTotals") -> None:
        self.samples, self.spins = self.samples + other.samples, self.spins + other.spins
        self.utilization, self.use = self.utilization + other.utilization, self.use + other.use
        self.memory_total_mib = other.memory_total_mib or self.memory_total_mib
        if other.peak_memory_mib is not None:
            self.peak_memory_mib = max(self.peak_memory_mib or 0, other.peak_memory_mib)


@dataclass
class Digest:
    """
    The stored telemetry of one rank in one attempt. Times are seconds since 1970, by the node's clock.

    :param up: When its sidecar started.
    :param expected_gpus: How many real GPUs the node should have.
    :param run_began: When `run` began, after `setup`.
    :param ended: When its script ended. A node that is lost does not get to say so.
    :param last: The latest sample.
    :param totals: By the GPU's index.
    :param stride: How many samples make a point.
    :param counts: How many samples each point has so far.
    :param times: The time of each point's first sample.
    :param series: Each point's mean value, or the highest for a GPU's memory, by the names of `Sample.values`.
    """

    attempt: int
    rank: int
    up: float
    version: int = VERSION
    expected_gpus: int = 0
    run_began: float | None = None
    ended: float | None = None
    last: Sample | None = None
    totals: dict[int, GpuTotals] = field(default_factory=dict)
    stride: int = 1
    counts: list[int] = field(default_factory=list)
    times: list[float] = field(default_factory=list)
    series: dict[str, list[float | None]] = field(default_factory=dict)

    @classmethod
    def parse(cls, text: bytes, origin: object) -> Self:
        """Raises RecordError if it is damaged or from a newer Mayfly."""
        try:
            values = json.loads(text)
            if values["version"] > VERSION:
                raise RecordError(f"{origin} is from a newer Mayfly. Upgrade to read it.")
            if last := values["last"]:
                gpus = [GpuSample(**known_fields(GpuSample, each)) for each in last["gpus"]]
                values["last"] = Sample(**known_fields(Sample, last | {"gpus": gpus}))
            totals = values["totals"].items()
            values["totals"] = {int(index): GpuTotals(**known_fields(GpuTotals, each)) for index, each in totals}
            return cls(**known_fields(cls, values))
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise RecordError(f"{origin} is damaged ({error}).") from None

    def to_json(self) -> bytes:
        last, totals = self.last and asdict(self.last), {index: vars(each) for index, each in self.totals.items()}
        return json.dumps(vars(self) | {"last": last, "totals": totals}, separators=(",", ":")).encode()

    @property
    def seen_until(self) -> float:
        """When its script ended, or else when it was last heard of."""
        return self.ended or (self.last.at if self.last else self.up)

    def add(self, sample: Sample) -> None:
        self.last = sample
        for gpu in sample.gpus if self.run_began and sample.at >= self.run_began else ():
            self.totals.setdefault(gpu.index, GpuTotals()).include(GpuTotals.of(gpu))
        if len(self.times) == MOST_POINTS and self.counts[-1] >= self.stride:
            self._halve()
        if not self.times or self.counts[-1] >= self.stride:
            self.times.append(round(sample.at, 1))
            self.counts.append(0)
        values = sample.values
        for name in values | self.series:
            points = self.series.setdefault(name, [])
            points += [None] * (len(self.times) - len(points))
            points[-1] = _merged(name, points[-1], self.counts[-1], values.get(name))
        self.counts[-1] += 1

    def _halve(self) -> None:
        self.stride *= 2
        self.times, self.counts = self.times[::2], [self.stride] * (MOST_POINTS // 2)
        for name, points in self.series.items():
            points[:] = [_merged(name, a, 1, b) for a, b in zip(points[::2], points[1::2], strict=True)]


def _merged(name: str, value: float | None, weight: int, other: float | None) -> float | None:
    if value is None or other is None:
        return other if value is None else value
    return max(value, other) if name.startswith("memory_mib") else round((value * weight + other) / (weight + 1), 2)
