"""Reads a node's GPUs with `nvidia-smi`, and tells whether they are all there and healthy."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from mayfly.telemetry.samples import GpuSample

_MEASURES = {
    "utilization.gpu": "utilization",
    "utilization.memory": "memory_traffic",
    "memory.used": "memory_mib",
    "memory.total": "memory_total_mib",
    "power.draw": "watts",
    "power.limit": "watts_limit",
}
_ECC, _MIG = "ecc.errors.uncorrected.volatile.total", "mig.mode.current"
# By field: the values that mean a fault, and the fault.
_FAULTS = {
    _ECC: (r"[1-9]\d*", "has had uncorrectable memory errors"),
    "remapped_rows.failure": ("Yes|1", "has faulty memory that could not be remapped"),
    "remapped_rows.pending": ("Yes|1", "has faulty memory, and needs a reset"),
    "retired_pages.pending": ("Yes|1", "has faulty memory, and needs a reset"),
    "gpu_recovery_action": ("(?i).*(reset|reboot|drain).*", "needs a reset or a reboot, by its driver's account"),
}
_EXIT_CODES = {
    6: "it has no GPU",
    8: "a GPU's power cable is loose",
    9: "its NVIDIA driver is not loaded",
    10: "a GPU has a problem with its interrupts",
    14: "a GPU's infoROM is corrupt",
    15: "a GPU has fallen off the bus",
}
_NO_SUCH_FIELD = re.compile(r'Field "(\S+)" is not a valid field')
_NOT_INSTALLED = (126, 127)


@dataclass(frozen=True)
class Reading:
    """The GPUs that answered, and what is wrong with the node's GPUs, if anything."""

    gpus: list[GpuSample] = field(default_factory=list)
    fault: str | None = None


class GpuReader:
    """
    Runs `nvidia-smi`, without the fields that this driver has refused.

    :param ask: Takes the fields, and returns the output and a last line `exit CODE`, or None if it takes too long.
    :param expected: How many GPUs the node should have.
    """

    def __init__(self, ask: Callable[[str], str | None], expected: int) -> None:
        self._ask, self._expected = ask, expected
        self._fields = ["index", *_MEASURES, *_FAULTS, _MIG, "name"]  # the name is last, as it may hold a comma
        self.is_useful = bool(expected)

    def read(self, before_a_second_look: Callable[[], None] = lambda: None) -> Reading:
        """Returns the GPUs' state. A fault counts only if a second look confirms it."""
        if not (first := self._read_once()).fault:
            return first
        before_a_second_look()
        return self._read_once()

    def _read_once(self) -> Reading:
        answer = self._ask(",".join(self._fields)) if self.is_useful else None
        if not (ending := re.fullmatch(r"(.*)\nexit (\d+)\n", answer or "", re.DOTALL)):
            return Reading()
        output, code = ending[1], int(ending[2])
        if (refused := _NO_SUCH_FIELD.search(output)) and refused[1] in self._fields[1:]:
            self._fields.remove(refused[1])
            return self._read_once()
        self.is_useful = code not in _NOT_INSTALLED
        *lines, cut_off = output.split("\n")
        lines = [line for line in lines if re.match(r"\d+,", line)]
        cells = (map(str.strip, line.split(",", len(self._fields) - 1)) for line in lines)
        rows = [row for each in cells if len(row := dict(zip(self._fields, each, strict=False))) == len(self._fields)]
        fault = _EXIT_CODES.get(code) or _fault_in(rows)
        is_whole = code == 0 and rows and len(rows) == len(lines) and not cut_off
        if is_whole and len(rows) < self._expected and all(row.get(_MIG) != "Enabled" for row in rows):
            fault = fault or f"it has only {len(rows)} of its {self._expected} GPUs"
        return Reading([_sample_of(row) for row in rows], fault)


def _fault_in(rows: Sequence[Mapping[str, str]]) -> str | None:
    for row in rows:
        if any(re.search("GPU is lost|GPU requires reset", value) for value in row.values()):
            return f"GPU {row['index']} is lost, and needs a reset"
        for name, (pattern, fault) in _FAULTS.items():
            if re.fullmatch(pattern, row.get(name, "")):
                return f"GPU {row['index']} {fault}"
    return None


def _sample_of(row: Mapping[str, str]) -> GpuSample:
    measures = {own: _number(row.get(name, "")) for name, own in _MEASURES.items()}
    return GpuSample(int(row["index"]), row.get("name", "")[:80], **measures)


def _number(text: str) -> float | None:
    try:
        return value if math.isfinite(value := float(text)) else None
    except ValueError:  # as for [N/A] and [Not Supported]
        return None
