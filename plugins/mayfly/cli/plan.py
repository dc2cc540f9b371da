"""`plan`."""

from collections.abc import Sequence
from typing import Any

from mayfly.cli.project import find_job_file, request_from
from mayfly.cli.terminal import print_json, say
from mayfly.job import Job, Placement
from mayfly.job.schedule import next_runs
from mayfly.lifecycle.admission import admit
from mayfly.records import now
from mayfly.targets.registry import target_of


def show_plan(name: str, assignments: Sequence[str], target: str | None, as_json: bool) -> None:
    path, request = find_job_file(name), request_from(assignments, target)
    job = admit(path, request.overrides, request.target)
    placements = [_placement(job, placement) for placement in job.placements]
    times = next_runs(job.schedule, job.timezone, now(), 3) if job.schedule else []
    if as_json:
        upcoming = [time.isoformat() for time in times]
        print_json({"job": job.model_dump(mode="json"), "placements": placements, "next_runs": upcoming})
        return
    say(f"{job.name} ({path})", "bold")
    _row("size", job.size)
    for label in ("image", "workdir", "setup", "run"):
        _row(label, str(getattr(job, label) or ""))
    _row("envs", "\n".join(f"{key}={value}" for key, value in job.envs.items()))
    _row("secrets", ", ".join(job.secrets))
    _row("storage", f"{job.storage}/{job.name}/<run>/")
    _row("schedule", f"{job.schedule} ({job.timezone})" if job.schedule else "none: started by hand")
    _row("next runs", "\n".join(f"{time:%a %Y-%m-%d %H:%M %z}" for time in times))
    for number, placement in enumerate(placements, 1):
        say(f"\nPlacement {number}: {placement['target']}", "bold")
        _row("creates", "\n".join(placement["resources"]))
        _row("price", f"${placement['usd_per_hour']:.2f} an hour" if placement["usd_per_hour"] else "free")
        _row("note", "\n".join(placement["notes"]))


def _placement(job: Job, placement: Placement) -> dict[str, Any]:
    target = target_of(placement)
    return {
        "target": placement.target,
        "resources": target.resources(job, placement),
        "usd_per_hour": target.price_per_hour(job, placement),
        "notes": target.notes(job, placement),
    }


def _row(label: str, text: str) -> None:
    for number, line in enumerate(text.splitlines()):
        say(f"  {'' if number else label:<10} {line}")
