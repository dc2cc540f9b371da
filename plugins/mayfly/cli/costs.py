"""`mayfly cost-report`: sums up the estimated costs in the leases."""

import csv
import sys
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from mayfly.cli.terminal import print_json, print_table, say
from mayfly.errors import BadInputError
from mayfly.job import nearest
from mayfly.job.units import dollars
from mayfly.lease import Lease
from mayfly.state.leases import LeaseStore
from mayfly.usage import PARTS, GpuUsage

_LABEL = "label:"
_NOT_SPLIT = "not_split"  # the cost of runs that are live, or that an older Mayfly has ended


@dataclass
class _Total:
    runs: set[str] = field(default_factory=set)
    unpriced: set[str] = field(default_factory=set)
    hours: float = 0.0
    usd: float = 0.0
    parts: dict[str, float] = field(default_factory=lambda: dict.fromkeys([*PARTS, _NOT_SPLIT], 0.0))
    gpus: dict[str, GpuUsage] = field(default_factory=dict)  # by run

    def add(self, lease: Lease, hours: float, usd: float | None) -> None:
        """Adds one cluster's share of a month, which is split as the whole run's cost is."""
        self.runs.add(lease.run)
        self.unpriced |= {lease.run} if usd is None else set()
        self.hours += hours
        self.usd += usd or 0
        usage = lease.step.usage
        parts = usage.usd if usage and usage.usd and any(usage.usd.values()) else {_NOT_SPLIT: 1.0}
        for part, amount in parts.items():
            self.parts[part] += (usd or 0) * amount / sum(parts.values())
        self.gpus |= {lease.run: usage.gpus} if usage and usage.gpus else {}

    @property
    def gpu_usage(self) -> GpuUsage | None:
        return GpuUsage.of_all(list(self.gpus.values()))

    @property
    def figures(self) -> dict[str, float | None]:
        gpus = self.gpu_usage
        return {
            "runs": len(self.runs),
            "cluster_hours": round(self.hours, 2),
            "estimated_cost_usd": round(self.usd, 2),
            "runs_without_a_price": len(self.unpriced),
            **{f"{part}_usd": round(amount, 2) for part, amount in self.parts.items()},
            "gpu_mean_use_percent": gpus.mean_use_percent if gpus else None,
            "gpu_peak_memory_mib": gpus.peak_memory_mib if gpus else None,
        }


def show_costs(by: Sequence[str], as_csv: bool, as_json: bool) -> None:
    if as_csv and as_json:
        raise BadInputError("Give --csv or --json, not both.")
    leases = LeaseStore().all()
    columns = _columns(by, {name for lease in leases for name in lease.job.labels})
    totals: dict[tuple[str, ...], _Total] = defaultdict(_Total)
    overall = _Total()
    for lease in leases:
        for cluster in lease.clusters:
            for start, end in cluster.months():
                values = {"job": lease.job.name, "month": f"{start:%Y-%m}", "target": cluster.placement.target}
                values |= {_LABEL + name: value for name, value in lease.job.labels.items()}
                for total in (totals[tuple(values.get(column, "") for column in columns)], overall):
                    total.add(lease, cluster.hours(start, end), cluster.cost(start, end))
    rows = sorted(totals.items(), key=lambda row: row[0])
    if as_json:
        print_json([dict(zip(columns, group, strict=True)) | total.figures for group, total in rows])
    elif as_csv:
        writer = csv.writer(sys.stdout)
        writer.writerow([*columns, *overall.figures])
        writer.writerows([*map(_as_text, group), *total.figures.values()] for group, total in rows)
    else:
        _print(columns, rows, overall)
        _print_findings(leases)


def _columns(by: Sequence[str], labels: set[str]) -> list[str]:
    known = ["job", "month", "target", *(_LABEL + name for name in sorted(labels))]
    columns = list(dict.fromkeys(part.strip().replace("label=", _LABEL) for each in by for part in each.split(",")))
    for column in columns:
        if column not in known:
            problem = "no run has that label" if column.startswith(_LABEL) else "it is not a group"
            hint = (
                f"Did you mean `{meant}`?" if (meant := nearest(column, known)) else f"Use one of: {', '.join(known)}."
            )
            raise BadInputError(f"--by {column}: {problem}. {hint}")
    return columns


def _as_text(cell: str) -> str:
    """Returns a CSV cell, escaped if a spreadsheet would run it as a formula."""
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) or cell.startswith(("\t", "\r")) else cell


def _print(columns: list[str], rows: list[tuple[tuple[str, ...], _Total]], overall: _Total) -> None:
    if not rows:
        say("No run has had a cluster yet.")
        return
    last = (("total", *[" "] * (len(columns) - 1)), overall)
    parts = (
        [part for part, amount in overall.parts.items() if amount]
        if overall.parts[_NOT_SPLIT] < overall.usd - 1e-6
        else []
    )
    more = [*(part.replace("_", " ").upper() for part in parts), *["GPUS"] * bool(overall.gpus)]
    print_table(
        [*(column.upper() for column in columns), "RUNS", "CLUSTER HOURS", "ESTIMATED COST", *more],
        [
            [
                *(" ".join(cell.splitlines()) or "(none)" for cell in group),
                str(len(total.runs)),
                f"{total.hours:,.2f}",
                _cost(total),
                *(dollars(total.parts[part]) for part in parts),
                *[str(total.gpu_usage or "")] * bool(overall.gpus),
            ]
            for group, total in (*rows, last)
        ],
    )
    say("\nThese are estimates from list prices, without disks and traffic. The cloud's bill is the truth.", "dim")


def _print_findings(leases: Sequence[Lease]) -> None:
    """Prints what stands out in each job's newest run that has measured its GPUs."""
    newest = {lease.job.name: (lease.run, usage) for lease in leases if (usage := lease.step.usage) and usage.gpus}
    for run, usage in newest.values():
        for finding in usage.findings:
            say(f"{run}: {finding}", "yellow")


def _cost(total: _Total) -> str:
    return dollars(total.usd) + (f", and {len(total.unpriced)} without a price" if total.unpriced else "")
