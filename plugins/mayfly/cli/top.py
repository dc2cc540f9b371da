"""`mayfly top`: shows what a run's GPUs and nodes are doing, or what they did."""

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict

from mayfly.cli.live import connections_of, run_named
from mayfly.cli.steps import Selection
from mayfly.cli.terminal import on_interrupt, out, print_json, print_table, say
from mayfly.cli.usage import show_usage
from mayfly.errors import StorageError
from mayfly.lease import Lease
from mayfly.lifecycle.pruned import require_files
from mayfly.lifecycle.step.telemetry import digests_of
from mayfly.lifecycle.usage import usage_of
from mayfly.state.leases import LeaseStore
from mayfly.storage.run_storage import layout_of
from mayfly.telemetry.digest import Digest
from mayfly.telemetry.samples import GpuSample
from mayfly.util.text import duration

_SECONDS_BETWEEN_LOOKS = 5
_SECONDS_UNTIL_STALE = 90  # an upload comes at least once a minute
_COLUMNS_OF_ALL = 118
_BARS, _WIDTH = "▁▂▃▄▅▆▇█", 24


def show_top(run: str, selection: Selection, *, once: bool, as_json: bool) -> None:
    lease = selection.of(run_named(run))
    with connections_of(lease):
        require_files(lease)
        digests = digests_of(lease)
        if as_json:
            usage = lease.step.usage or usage_of(lease, digests)
            ranks = [{"attempt": x.attempt, "rank": x.rank, "last": x.last and asdict(x.last)} for x in digests]
            print_json({"usage": usage and usage.model_dump(), "ranks": ranks})
            return
        if out.is_terminal and not once and not lease.outcome:
            lease, digests = _follow(lease, digests)
        _show(lease, digests)


def _follow(lease: Lease, digests: list[Digest]) -> tuple[Lease, list[Digest]]:
    """Redraws the screen until the run has ended or Ctrl-C is pressed, and returns the last state."""
    on_interrupt()
    with suppress(KeyboardInterrupt), out.screen():
        while not lease.outcome:
            out.clear()
            _show(lease, digests)
            time.sleep(_SECONDS_BETWEEN_LOOKS)
            with suppress(StorageError):  # the samples' age shows it
                lease = LeaseStore().get(lease.key)
                digests = digests_of(lease)
    return lease, digests


def _show(lease: Lease, digests: Sequence[Digest]) -> None:
    newest = max((each.attempt for each in digests if each.last), default=None)
    shown = [each for each in digests if each.attempt == newest and each.last]
    is_live = not (lease.outcome or lease.has_ended("train"))
    if not shown:
        why = "yet. Sampling begins with its script" if is_live else f"in {layout_of(lease).all_telemetry}"
        say(f"{lease.step_key.title} has no samples {why}.")
    else:
        say(f"{lease.step_key.title}, attempt {newest}: {'the latest' if is_live else 'its last'} samples", "bold")
        _show_the_gpus(shown)
        print_table(("RANK", "CPU", "MEMORY", "DISK", ""), [_node_row(each, is_live) for each in shown])
    if usage := lease.step.usage or usage_of(lease, digests):
        show_usage(usage)


def _show_the_gpus(digests: Sequence[Digest]) -> None:
    """Prints a row for each GPU. A narrow terminal gets the names in a line of their own, and fewer bars."""
    is_narrow = out.is_terminal and out.width < _COLUMNS_OF_ALL
    header: tuple[str, ...] = ("RANK", "GPU", "NAME", "BUSY", "MEMORY", "POWER", "MEAN USE", "OVER TIME")
    rows = [row for each in digests for row in _gpu_rows(each, _WIDTH // 2 if is_narrow else _WIDTH)]
    if not rows:
        return
    if is_narrow:
        say(", ".join(dict.fromkeys(row[2] for row in rows)))
        header, *rows = (row[:2] + row[3:] for row in (header, *rows))
    print_table(header, rows)
    say()


def _gpu_rows(digest: Digest, bars: int) -> list[tuple[str, ...]]:
    def row(gpu: GpuSample) -> tuple[str, ...]:
        totals = digest.totals.get(gpu.index)
        return (
            *(str(digest.rank), str(gpu.index), gpu.name),
            _percent(gpu.utilization) + ", spinning" * gpu.spins,
            _share(gpu.memory_mib, gpu.memory_total_mib, 1024, "GB"),
            _share(gpu.watts, gpu.watts_limit, 1, "W"),
            _percent(totals.use / totals.samples if totals and totals.samples else None),
            _bars(digest.series.get(f"use.{gpu.index}", []), bars),
        )

    return list(map(row, digest.last.gpus if digest.last else ()))


def _node_row(digest: Digest, is_live: bool) -> tuple[str, ...]:
    assert digest.last is not None
    age, last = time.time() - digest.last.at, digest.last
    note = "its script has ended" if digest.ended else f"as of {duration(age)} ago" * (age > _SECONDS_UNTIL_STALE)
    return str(digest.rank), _percent(last.cpu), _percent(last.memory), _percent(last.disk), note * is_live


def _percent(value: float | None) -> str:
    return "-" if value is None else f"{value:.0f}%"


def _share(part: float | None, whole: float | None, per_unit: int, unit: str) -> str:
    if part is None:
        return "-"
    return f"{part / per_unit:.{int(per_unit > 1)}f}" + (f" of {whole / per_unit:.0f}" if whole else "") + f" {unit}"


def _bars(percentages: Sequence[float | None], most: int) -> str:
    """Returns a series as a line of bars on a scale from 0 to 100. Each is the mean of its share of the points."""
    width, bars = min(len(percentages), most), ""
    for column in range(width):
        own = percentages[column * len(percentages) // width : (column + 1) * len(percentages) // width]
        known = [min(max(each, 0), 100) for each in own if each is not None]
        bars += _BARS[round(sum(known) / len(known) / 100 * (len(_BARS) - 1))] if known else " "
    return bars
