"""Lays out a gang's telemetry as charts over time, with the run's parts and restarts behind them."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from mayfly.lease import Lease
from mayfly.lifecycle.usage import periods_of
from mayfly.metrics.curves import Point
from mayfly.telemetry.digest import Digest
from mayfly.ui.charts import Plot
from mayfly.ui.steps import MOST_CURVES

_MOST_POINTS = 300  # of a line, over all attempts


class _Measure(NamedTuple):
    series: str
    title: str
    per_unit: float = 1
    top: float = 100  # the axis reaches at least this
    combine: Callable[[Sequence[float]], float] = lambda values: sum(values) / len(values)


_UTILIZATION = _Measure("utilization", "GPU utilization, %")
_USE = _Measure("use", "GPU use, % (spinning counts as 0)")
_MEMORY = _Measure("memory_mib", "GPU memory, GB", 1024, 0, max)
_POWER = _Measure("watts", "GPU power, W", 1, 0)
_OF_A_NODE = (_Measure("cpu", "Node CPU, %"), _Measure("memory", "Node memory, %"), _Measure("disk", "Node disk, %"))


class Chart(NamedTuple):
    """One measure's lines on common axes, by their labels."""

    title: str
    whole: Plot
    lines: dict[str, Plot]


class Band(NamedTuple):
    """A part of the run, in percent of the time axis."""

    part: str
    start: float
    width: float


class Charts:
    """
    The charts of a gang, with a line for each GPU if they are few, and else one for each rank.

    :param rank: The only rank to draw. Of more ranks than there are colours, those with the least use are drawn.
    """

    def __init__(self, lease: Lease, digests: Sequence[Digest], rank: int | None) -> None:
        sampled = [each for each in digests if each.times]
        self.all_ranks = sorted({each.rank for each in sampled})
        self.ranks = [rank] if rank is not None else _least_used(sampled)
        self._digests = [each for each in sampled if each.rank in self.ranks]
        self._start = min((each.up for each in digests), default=0)
        seconds = max((each.seen_until for each in digests), default=0) - self._start
        self.unit, self._per_unit = (
            ("hours", 3600) if seconds > 3 * 3600 else ("minutes", 60) if seconds > 180 else ("seconds", 1)
        )
        self._end = max(seconds, 1) / self._per_unit
        gpus = sorted({(x.rank, name.partition(".")[2]) for x in self._digests for name in x.series if "." in name})
        each_gpu = (
            sorted(gpus, key=lambda gpu: (gpu[0], int(gpu[1]))) if len(gpus) <= MOST_CURVES or rank is not None else []
        )
        each_rank = [(each, "") for each in self.ranks]
        charts = [self._chart(each, each_gpu or each_rank) for each in _of_the_gpus(self._digests)]
        self.charts = list(filter(None, [*charts, *(self._chart(each, each_rank) for each in _OF_A_NODE)]))
        at = Plot([(0, 0), (self._end, 0)]).x.at
        spans = (
            (part, at(self._time(start.timestamp())), at(self._time(end.timestamp())))
            for part, start, end in periods_of(lease, digests)
        )
        self.bands = [Band(part, start, round(end - start, 2)) for part, start, end in spans if end > start]
        ends = {number: each.ended for number, each in lease.step.attempts.items() if each.ended}
        self.restarts = {number + 1: at(self._time(ended.timestamp())) for number, ended in ends.items()}

    def _time(self, moment: float) -> float:
        return (moment - self._start) / self._per_unit

    def _chart(self, measure: _Measure, sources: Sequence[tuple[int, str]]) -> Chart | None:
        lines = {f"rank {rank}" + f", GPU {gpu}" * bool(gpu): self._line(measure, rank, gpu) for rank, gpu in sources}
        values = [y for line in lines.values() for _, y in line if math.isfinite(y)]
        if not values:
            return None
        whole = Plot([(0, 0), (self._end, max(measure.top, *values) or 1)])
        return Chart(measure.title, whole, {label: Plot(points, within=whole) for label, points in lines.items()})

    def _line(self, measure: _Measure, rank: int, gpu: str) -> list[Point]:
        """Returns one GPU's points, or else those of all of a rank's together. NaN breaks it between attempts."""
        own = [each for each in self._digests if each.rank == rank]
        stride = math.ceil(sum(len(each.times) for each in own) / _MOST_POINTS) or 1
        points: list[Point] = []
        for digest in own:
            names = (name for name in digest.series if name.partition(".")[0] == measure.series)
            series = [digest.series[name] for name in names if not gpu or name.endswith(f".{gpu}")]
            for first in range(0, len(digest.times), stride):
                known = [value for each in series for value in each[first : first + stride] if value is not None]
                value = measure.combine(known) / measure.per_unit if known else math.nan
                points.append((self._time(digest.times[first]), value))
            points.append((self._time(digest.seen_until), math.nan))
        return points


def _of_the_gpus(digests: Sequence[Digest]) -> list[_Measure]:
    """Returns the measures to draw. Use differs from utilization only if a GPU has spun."""
    has_spun = any(gpu.spins for each in digests for gpu in each.totals.values())
    size = max((gpu.memory_total_mib or 0 for each in digests for gpu in each.totals.values()), default=0)
    return [*[_USE] * has_spun, _UTILIZATION, _MEMORY._replace(top=size / _MEMORY.per_unit), _POWER]


def _least_used(digests: Sequence[Digest]) -> list[int]:
    uses = {each.rank: sum(gpu.use / gpu.samples for gpu in each.totals.values() if gpu.samples) for each in digests}
    return sorted(sorted(uses, key=uses.__getitem__)[:MOST_CURVES])
