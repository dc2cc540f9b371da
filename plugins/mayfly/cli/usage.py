"""Prints where a run's time and money went."""

from mayfly.cli.terminal import print_table, say
from mayfly.job.units import dollars
from mayfly.usage import PARTS, Usage
from mayfly.util.text import duration


def show_usage(usage: Usage) -> None:
    usd = usage.usd if usage.usd and any(usage.usd.values()) else None
    rows = [
        (label, duration(usage.seconds[part]), *([dollars(usd[part])] if usd else []))
        for part, label in PARTS.items()
        if usage.seconds[part]
    ]
    if rows:
        say()
        print_table(("SPENT ON", "TIME", *["COST"] * bool(usd)), rows)
    if usage.gpus:
        say(f"GPUs: {usage.gpus}")
    for finding in usage.findings:
        say(finding, "yellow")
