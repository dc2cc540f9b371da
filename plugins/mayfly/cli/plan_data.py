"""The parts of `mayfly plan` that describe `file_mounts` and egress costs."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from mayfly.job import Job, Placement
from mayfly.job.units import dollars, size_text
from mayfly.lifecycle.run.inputs import copied_at, what_is_left_out
from mayfly.mount_source import MountSource
from mayfly.planning.egress import egress_costs
from mayfly.targets.registry import plan_of


def describe(job: Job, placement: Placement, inputs: Mapping[str, MountSource]) -> dict[str, Any]:
    """Returns how each mount reaches a placement's nodes and what egress costs, as `plan --json` shows it."""
    copied, mounts = copied_at(job, placement, inputs), {}
    for path, found in inputs.items():
        notes = []
        if path in copied and job.file_mounts[path].mode == "mount":
            notes.append(f"It is not mounted, because {plan_of(job, placement).why_not_mounted(found)}.")
        if path in copied and job.file_mounts[path].folder:
            notes.append("Each run stores it first.")
            notes += [what_is_left_out(found)] if found.left_out else []
        mode = "empty" if found.missing else "copy" if path in copied else "mount"
        mounts[path] = {"mode": mode, "bytes": found.size, "run": found.run, "notes": notes}
    return {"file_mounts": mounts, "egress": [asdict(each) for each in egress_costs(job, placement, inputs)]}


def sources_text(job: Job, inputs: Mapping[str, MountSource]) -> str:
    lines = []
    for path, found in inputs.items():
        facts = [f"now {found.run}"] if found.run and found.run not in job.file_mounts[path].source else []
        facts.append("not measured: give `size`, or add --preview" if found.size is None else size_text(found.size))
        facts = ["known once that step has ended"] if job.file_mounts[path].step else facts
        state = f"optional, and {found.missing.removesuffix('.')}" if found.missing else ", ".join(facts)
        lines.append(f"{path} from {job.file_mounts[path].source} ({state})")
    return "\n".join(lines)


def deliveries_text(shown: Mapping[str, Any]) -> str:
    ways = {"empty": "an empty folder", "copy": "copied to each node, in every attempt", "mount": "mounted"}
    mounts = shown["file_mounts"].items()
    return "\n".join(" ".join([f"{path} is {ways[each['mode']]}.", *each["notes"]]) for path, each in mounts)


def egress_text(shown: Mapping[str, Any], job: Job) -> str:
    lines = []
    for each in shown["egress"]:
        mode = shown["file_mounts"].get(each["what"], {}).get("mode")
        how_often = {"copy": " in each attempt", "mount": " each time that every node reads all of it"}.get(mode, "")
        cost = f"${each['usd_per_gb']:g} a GB"
        if each["usd"] is not None:
            cost = f"{dollars(each['usd'])}{how_often} ({each['gb']:,.1f} GB to {_nodes(job)} in all, at {cost})"
        elif mode:
            cost += f", times {_nodes(job)},{how_often}"
        condition = f", if {each['only_if']}" if each["only_if"] else ""
        lines.append(f"{each['what']}: {cost}{condition}")
    dates = ", ".join(sorted({each["price_date"] for each in shown["egress"]}))
    return "\n".join([*lines, f"These are list prices of {dates}, and max_cost does not count them."]) if lines else ""


def _nodes(job: Job) -> str:
    return f"{job.num_nodes} node{'s' if job.num_nodes > 1 else ''}"
