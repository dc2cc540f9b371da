"""`mayfly metrics`: shows a run's curves so far in the terminal."""

import math
from collections.abc import Sequence

from mayfly.cli.live import connections_of, run_named
from mayfly.cli.steps import Selection, show_steps
from mayfly.cli.terminal import err, plain, print_json, print_table, say
from mayfly.lease import Lease
from mayfly.lifecycle.pruned import require_files
from mayfly.lifecycle.step.metrics import metrics_of
from mayfly.lifecycle.step_summary import summaries_of
from mayfly.metrics.curves import Point, for_json
from mayfly.storage.run_storage import RunStorage

_BARS, _NOT_FINITE, _WIDTH = "▁▂▃▄▅▆▇█", "!", 32


def show_metrics(run: str, as_json: bool, selection: Selection) -> None:
    whole = run_named(run)
    if whole.steps and not as_json and selection.trial is None:
        shown = [each for each in summaries_of(whole) if selection.step in (None, each.name)]
        show_steps(shown, every_trial=True)
        say("")
    lease = selection.of(whole)
    with connections_of(lease):
        require_files(lease)
        metrics = metrics_of(lease, RunStorage(lease))
    for warning in metrics.warnings:
        err.print(plain(warning, "yellow"))
    curves = metrics.curves_to_show(lease.job.judged_metrics)
    if as_json:
        print_json(
            {
                name: {
                    "axis": curve.axis,
                    "file": curve.source.path,
                    "points": for_json(curve.points),
                }
                for name, curve in curves.items()
            }
        )
    elif curves:
        rows = [
            (name, f"{each.last[1]:.6g}", f"{each.axis} {each.last[0]:.12g}", sparkline(each.points), each.source.path)
            for name, each in curves.items()
        ]
        print_table(("METRIC", "LAST", "AT", "CURVE", "FILE"), rows)
    else:
        say(_why_none(lease))


def sparkline(points: Sequence[Point]) -> str:
    """Returns a curve as one line of bars. It samples evenly spaced points, including the first and the last."""
    width = min(len(points), _WIDTH)
    values = [
        points[(len(points) - 1) * column // max(width - 1, 1)][1] / 2 for column in range(width)
    ]  # halved: no overflow
    finite = list(filter(math.isfinite, values)) or [0]
    low, span = min(finite), max(finite) - min(finite) or 1
    return "".join(
        _BARS[round((each - low) / span * (len(_BARS) - 1))] if math.isfinite(each) else _NOT_FINITE for each in values
    )


def _why_none(lease: Lease) -> str:
    text = (
        f"{lease.step_key.title} has stored no metrics{'' if lease.outcome else ' yet'}. They come from metrics.jsonl, "
        "trainer_state.json, metrics.csv and TensorBoard's event files, anywhere in $MAYFLY_OUTPUT_DIR or "
        "$MAYFLY_CHECKPOINT_DIR."
    )
    if lease.outcome or lease.job.bucket:
        return text
    return f"{text} The storage is a folder, so unless the run is on `local` they show once it has ended."
