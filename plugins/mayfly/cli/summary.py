"""Prints the summary at the end of `mayfly run`: the outcome, the phase times and where the files are."""

from pathlib import Path

from mayfly.causes import headline
from mayfly.checkpoints.store import UPLOADS
from mayfly.cli.steps import show_steps
from mayfly.cli.terminal import print_error, say
from mayfly.cli.usage import show_usage
from mayfly.job.units import dollars
from mayfly.lifecycle.record import RunRecord
from mayfly.transfer.layout import RunLayout
from mayfly.util.text import duration, outcome_word

_FILES_SHOWN, _METRICS_SHOWN = 12, 8


def show_summary(record: RunRecord, where_else: str, *, files_are_here: bool) -> None:
    assert record.ended is not None
    took = duration((record.ended - record.started).total_seconds())
    style = "bold green" if record.outcome == "success" else "bold red"
    say(f"\n{record.run} {outcome_word(record.outcome, record.reason)} after {took}", style)
    for name, phase in record.phases.items():
        say(f"  {name:<10} {duration(phase.seconds) if phase.seconds is not None else 'cut short':>10}")
    for restart in record.restarts:
        say(f"  attempt {restart.attempt} ended early: {headline(restart.cause)}")
    if record.estimated_cost_usd:
        say(f"  estimated cost: {dollars(record.estimated_cost_usd)}")
    if shown := [f"{name} {value:.6g}" for name, value in record.metrics.items()]:
        say(f"  metrics: {', '.join(shown[:_METRICS_SHOWN])}{', ...' * (len(shown) > _METRICS_SHOWN)}")
    if record.usage:
        show_usage(record.usage)
    show_steps(record.steps)
    folder = Path(record.location)
    if not files_are_here:
        say(f"\nFiles: {record.location}/")
    elif stored := sorted(path.relative_to(folder) for path in folder.rglob("*") if _is_worth_showing(path, folder)):
        say(f"\nFiles: {folder}")
        for path in stored[:_FILES_SHOWN]:
            say(f"  {path}" if str(path).isprintable() else f"  {str(path)!r}")
        if len(stored) > _FILES_SHOWN:
            say(f"  and {len(stored) - _FILES_SHOWN} more")
    if record.steps:
        say(f"Each step's files: {record.location}/steps/")
    if record.outcome == "success" and record.published is False:
        say(f"It is not published. To make it the job's latest: mayfly promote {record.run}")
    say(where_else)
    if record.cause:
        print_error(f"\n{record.cause}")


def _is_worth_showing(path: Path, folder: Path) -> bool:
    layout = RunLayout(str(folder))
    is_mayflys_own = (
        any(map(path.is_relative_to, (layout.checkpoint_index, layout.all_telemetry))) or UPLOADS in path.parts
    )
    return not is_mayflys_own and not path.is_relative_to(folder / "steps") and path.is_file()
