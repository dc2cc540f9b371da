"""Computes the geometry of the charts, in percent of their box so that they fit any width. The templates draw them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

_LARGEST = 1e300  # so that no span overflows


class Tick(NamedTuple):
    at: float
    value: float


@dataclass(frozen=True)
class Axis:
    """The range of an axis, and the step between its ticks."""

    low: float
    high: float
    step: float

    @classmethod
    def around(cls, values: Sequence[float], *, rounded: bool = True) -> "Axis":
        """Returns an axis that covers the values. With `rounded`, it starts and ends at a tick."""
        low, high = (max(-_LARGEST, min(_LARGEST, pick(values, default=0.0))) for pick in (min, max))
        if high - low <= max(abs(high) * 1e-9, 1 / _LARGEST):
            margin = abs(high) / 20 if abs(high) > 1e-200 else 1
            low, high = low - margin, high + margin
        magnitude = 10.0 ** math.floor(math.log10((high - low) / 5))
        step = next((each * magnitude for each in (1, 2, 5) if each * magnitude * 5 >= high - low), 10 * magnitude)
        if rounded:
            low, high = math.floor(low / step + 1e-9) * step, math.ceil(high / step - 1e-9) * step
        return cls(low, high, step)

    def at(self, value: float) -> float:
        """Returns a value's position on the axis, from 0 to 100."""
        return round(max(0.0, min(100.0, (value - self.low) / (self.high - self.low) * 100)), 2)

    @property
    def ticks(self) -> list[Tick]:
        counts = range(math.ceil(self.low / self.step - 1e-9), math.floor(self.high / self.step + 1e-9) + 1)
        return [Tick(self.at(count * self.step), count * self.step) for count in counts]


class Dot(NamedTuple):
    x: float
    y: float
    number: int  # its index among the points given


class Plot:
    """The dots, line and bounds of one chart. Points that are not finite break the line, and are marked at the top."""

    def __init__(
        self,
        points: Sequence[tuple[float, float]],
        bounds: Sequence[float] = (),
        is_joined: Callable[[int], bool] = lambda _: True,
        within: "Plot | None" = None,
    ) -> None:
        """With `within`, it takes that plot's axes."""
        self.x: Axis = within.x if within else Axis.around([x for x, _ in points], rounded=False)
        self.y: Axis = within.y if within else Axis.around([*(y for _, y in points if math.isfinite(y)), *bounds])
        self.bounds = [Tick(100 - self.y.at(each), each) for each in bounds]
        self.dots: list[Dot] = []
        self.gaps: list[Dot] = []
        steps, pen = [], "M"
        for index, (x, y) in enumerate(points):
            if not math.isfinite(y):
                self.gaps.append(Dot(self.x.at(x), 0, index))
                pen = "M" if is_joined(index) else pen
                continue
            self.dots.append(dot := Dot(self.x.at(x), round(100 - self.y.at(y), 2), index))
            if is_joined(index):
                steps.append(f"{pen}{dot.x},{dot.y}")
                pen = "L"
        self.path = "".join(steps)
