"""metrics.jsonl: one JSON object a line, as a training script appends them."""

import json
import math
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

STEP_NAMES = ("step", "global_step", "iteration", "epoch")
MOST_METRICS = 100
_MOST_POINTS = 1000
_LONGEST_LINE, _LONGEST_NAME = 1 << 20, 200
# As an f-string prints them. Skipping such a line would let the last good value stand for a run that has diverged.
_BARE_NOT_A_NUMBER = re.compile(rb"([:,[]\s*)([+-]?(?:nan|inf))(?=\s*[]},])", re.IGNORECASE)
_BARE_TENSOR = re.compile(rb"([:,[]\s*)(?:tensor|np\.(?:float|int)\d+)\(\[*([^],)]+)]*(?:, [a-z_]+=[^)]*)?\)")
_PRINTED_TENSOR = re.compile(r"tensor\(\[*([^],)]+)]*(?:\)|, [a-z_]+=.*)")  # by `json.dumps(row, default=str)`

Point = tuple[float, float]


@dataclass
class Curve:
    """Every `stride`th point and the last, so that a file of any length takes little memory."""

    axis: str
    last: Point
    kept: list[Point] = field(default_factory=list)
    stride: int = 1
    count: int = 0

    def add(self, point: Point) -> None:
        if self.count % self.stride == 0:
            self.kept.append(point)
        if len(self.kept) > _MOST_POINTS:
            self.kept, self.stride = self.kept[::2], self.stride * 2
        self.last, self.count = point, self.count + 1

    @property
    def points(self) -> list[Point]:
        return self.kept if self.kept[-1] is self.last else [*self.kept, self.last]


@dataclass
class Metrics:
    curves: dict[str, Curve] = field(default_factory=dict)
    broken_lines: list[int] = field(default_factory=list)  # the first few
    broken_count: int = 0
    has_too_many: bool = False
    ended_without_a_number: set[str] = field(default_factory=set)  # of the wanted ones

    @classmethod
    def read(cls, path: Path, wanted: Collection[str] = ()) -> "Metrics":
        """The `wanted` ones are kept also where the file has too many, and must end as numbers."""
        metrics = cls()
        for number, line in enumerate(_lines_of(path), 1):
            if (row := _parse(line)) is None:
                metrics.broken_lines += [number] * (metrics.broken_count < 5)
                metrics.broken_count += 1
            else:
                metrics._add(row, number, wanted)
        return metrics

    @property
    def has_lines(self) -> bool:
        return bool(self.last or self.broken_count)

    @property
    def last(self) -> dict[str, float]:
        # Many writers of JSON spell NaN as null.
        doubtful = dict.fromkeys(self.ended_without_a_number, math.nan)
        return {name: curve.last[1] for name, curve in self.curves.items()} | doubtful

    @property
    def warnings(self) -> list[str]:
        found = []
        if count := self.broken_count:
            lines = ", ".join(map(str, self.broken_lines)) + (f" and {count - 5} more" if count > 5 else "")
            what = (
                f"line {lines} is no JSON object, and was"
                if count == 1
                else f"lines {lines} are no JSON objects, and were"
            )
            found.append(f"metrics.jsonl: {what} skipped.")
        if self.has_too_many:
            found.append(f"metrics.jsonl: only its first {MOST_METRICS} metrics, and the gate's, are read.")
        return found + [
            f"metrics.jsonl: the last {name} is null or no number, so it counts as NaN. Omit it where it has no value."
            for name in sorted(self.ended_without_a_number)
        ]

    def _add(self, row: dict[str, float | None], line: int, wanted: Collection[str]) -> None:
        steps = {name: step for name in STEP_NAMES if (step := row.get(name)) is not None and math.isfinite(step)}
        steps["line"] = line
        for name, value in row.items():
            if value is None:
                self.ended_without_a_number.update([name] * (name in wanted))
                continue
            self.ended_without_a_number.discard(name)
            if name not in self.curves:
                room = MOST_METRICS * (10 if math.isnan(value) else 1)  # a NaN turns the run red, wherever it stands
                if name not in wanted and (len(self.curves) >= room or len(name) > _LONGEST_NAME):
                    self.has_too_many = True
                    continue
                self.curves[name] = Curve(axis=next(iter(steps)), last=(0, value))
            curve = self.curves[name]
            curve.add((steps.get(curve.axis, curve.last[0]), value))


def _lines_of(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        for start in iter(partial(file.readline, _LONGEST_LINE), b""):
            rest = start
            while len(rest) == _LONGEST_LINE and not rest.endswith(b"\n"):
                rest = file.readline(_LONGEST_LINE)
            yield start


def _parse(line: bytes) -> dict[str, float | None] | None:
    if not line.strip():
        return {}
    try:
        try:
            row = json.loads(line)
        except ValueError:
            row = json.loads(_BARE_NOT_A_NUMBER.sub(rb'\1"\2"', _BARE_TENSOR.sub(rb'\1"\2"', line)))
        return dict(_numbers_in(row, "")) if isinstance(row, dict) else None
    except (ValueError, RecursionError):
        return None


def _numbers_in(row: dict[str, Any], prefix: str) -> Iterator[tuple[str, float | None]]:
    for key, value in row.items():
        name = prefix + key.encode(errors="replace").decode()  # JSON can spell half a character
        if isinstance(value, dict):
            yield from _numbers_in(value, f"{name}.")
        else:
            yield name, _number(value)


def _number(value: Any) -> float | None:
    if isinstance(value, str) and (tensor := _PRINTED_TENSOR.fullmatch(value)):
        value = tensor[1]
    try:
        return None if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        return None
