"""`mayfly plan`: shows how a job file was understood, and what each placement would create and cost."""

import json
import logging
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any

from mayfly import settings
from mayfly.alerts.channels import channels_of
from mayfly.cli import plan_data, plan_steps
from mayfly.cli.project import JOBS, current_project, find_job_file, request_from
from mayfly.cli.terminal import print_json, say
from mayfly.costs.ledger import Ledger
from mayfly.errors import BadInputError, MayflyError
from mayfly.job import Job, Placement
from mayfly.job.diagnostics.warnings import job_warnings
from mayfly.job.schedule import next_runs
from mayfly.job.steps import JobStep
from mayfly.job.units import dollars
from mayfly.lifecycle.run import inputs
from mayfly.names import asset_uri
from mayfly.planning import expiring_keys, limits, workdir_report
from mayfly.planning.candidates import candidates_of, price_at
from mayfly.planning.discovery import JobIndex
from mayfly.planning.validation import load_job
from mayfly.records import now
from mayfly.targets.registry import plan_of
from mayfly.util.durations import duration_text


def show_plan(name: str, assignments: Sequence[str], target: str | None, as_json: bool, with_preview: bool) -> None:
    path, request = find_job_file(name), request_from(assignments, target)
    job = load_job(path, request.overrides, request.target)
    candidates = candidates_of(job)
    tried = candidates.placements
    found: inputs.Inputs
    of_steps: dict[str, inputs.Inputs] = {}
    if with_preview:
        found, of_steps, previews = _previews(job, tried)
    elif job.has_steps:
        found, of_steps = {}, inputs.look_up_steps(job, offline=True)
    else:
        found = inputs.look_up(job, offline=True)
    placements = [_placement(job, each, found, of_steps) for each in tried]
    for before, placement, shown in zip([None, *tried], tried, placements, strict=False):
        can_share = before and not job.has_steps and plan_of(job, before).can_share_a_cluster(placement)
        shown["shares_a_cluster"] = bool(can_share)
    if with_preview:
        for shown, steps in zip(placements, previews, strict=True):
            shown["preview"] = steps
    times = next_runs(job.cron, job.timezone, now(), 3) if job.cron else []
    packed = {each.workdir: each for each in job.step_jobs if each.workdir}
    reports = {path: workdir_report.WorkdirReport.of(workdir_report.contents_of(each)) for path, each in packed.items()}
    shipped = reports.get(job.workdir) if job.workdir else None
    warnings = job_warnings(job) + expiring_keys.warnings_about(job) + _unknown_producers(job) + _cycles(job)
    warnings += [warning for each in reports.values() for warning in each.warnings]
    if as_json:
        upcoming = [time.isoformat() for time in times]
        print_json(
            {"job": job.model_dump(mode="json"), "placements": placements, "next_runs": upcoming, "warnings": warnings}
            | {"workdir": shipped and asdict(shipped), "passed_over": candidates.passed_over}
            | ({"trials": sum(each.trial_count for each in job.all_steps)} if job.has_steps else {})
        )
        return
    say(f"{job.name} ({path})", "bold")
    _row("warning", "\n".join(warnings))
    _row("size", job.size)
    if not job.steps:
        _show_a_script(job, reports, found or next(iter(of_steps.values()), {}))
    _row("labels", "\n".join(f"{key}={value}" for key, value in job.labels.items()))
    _row("storage", f"{job.storage}/{job.name}/<run>/")
    _row("publish", "" if job.publish else "no: its runs do not become the latest, and emit no event")
    _row("retention", str(job.retention or ""))
    _row("budget", _budgets(job))
    _row("alerts", "\n".join(map(str, channels_of(job.alerts))) or ("none for this job" if job.alerts else ""))
    _row("schedule", f"{job.cron} ({job.timezone})" if job.cron else str(job.schedule or "none: started by hand"))
    _row("next runs", "\n".join(f"{time:%a %Y-%m-%d %H:%M %z}" for time in times))
    _row("tries", _order(job, tried, placements) if tried[1:] else "")
    _row("leaves out", "\n".join(candidates.passed_over))
    for number, step in enumerate(job.steps, 1):
        say(f"\nStep {number}: {step.name}", "bold")
        _row("size", (own := job.of_step(step)).size)
        _show_a_script(own, reports, of_steps[step.name], step)
    for number, (placement, shown) in enumerate(zip(tried, placements, strict=True), 1):
        there = job.at(placement)
        say(f"\nPlacement {number}: {placement.target}", "bold")
        _row("size", there.size if there.size != job.size else "")
        if shown["shares_a_cluster"]:
            _row("shares", f"the cluster of placement {number - 1}, by a pool of its own. Alone it would create this:")
        _row("creates", "\n".join(shown["resources"]))
        for label, text in plan_steps.placement_rows(job, shown):
            _row(label, text)
        _row("pod_config", json.dumps(there.pod_config, ensure_ascii=False) if there.pod_config else "")
        _row("data", plan_data.deliveries_text(shown))
        _row("price", _price(shown, job))
        _row("egress", plan_data.egress_text(shown, job))
        _row("cap", _cap(there, placement, shown["usd_per_hour"]))
        _row("note", "\n".join(shown["notes"]))
        _row("preview", "\n".join(shown.get("preview", [])))


def _show_a_script(
    job: Job, reports: Mapping[Path, workdir_report.WorkdirReport], found: inputs.Inputs, step: JobStep | None = None
) -> None:
    """Shows the keys that each step can have for itself."""
    _row("each node", _requests(job))
    _row("image", job.image or "")
    _row("workdir", "\n".join([str(job.workdir), *reports[job.workdir].lines()]) if job.workdir else "")
    for label in ("setup", "run"):
        _row(label, str(getattr(job, label) or ""))
    _row("envs", "\n".join(f"{key}={value}" for key, value in job.envs.items()))
    for label, text in (row for each in ([step] if step else job.all_steps) for row in plan_steps.sweep_rows(each)):
        _row(label, text)
    _row("secrets", ", ".join(job.secrets))
    _row("data", plan_data.sources_text(job, found))
    _row("gate", "\n".join(map(str, job.gate)))
    _row("recovery", _recovery(job))


def _placement(
    whole: Job, placement: Placement, found: inputs.Inputs, of_steps: Mapping[str, inputs.Inputs]
) -> dict[str, Any]:
    """Returns a placement's resources, price, limits and data, as `plan --json` shows them."""
    job, price = whole.at(placement), price_at(whole, placement)
    plan = plan_of(job, placement)
    if whole.has_steps:
        own = plan_steps.describe(whole, placement, of_steps)
    else:
        own = {"resources": plan.resources(), "notes": plan.notes()} | plan_data.describe(job, placement, found)
    notes = own["notes"]
    if job.bucket and not job.storage_conn_id and not plan.has_identity():
        notes.append(
            f"The pods have no identity for {job.bucket}, so their sidecars get the keys of Airflow's connection. "
            "`storage_conn_id` can name one that may do less."
        )
    allowed = limits.time_limit(job, placement, price)
    return {
        "target": placement.target,
        "accelerators": job.accelerators and str(job.accelerators),
        "instance_type": placement.options.get("instance_type"),
        "usd_per_hour": price,
        "usd_at_max_duration": price and round(price * job.max_duration.total_seconds() / 3600, 2),
        "limited_by": allowed.key,
        "hours_within_the_cap": round(allowed.span.total_seconds() / 3600, 2),
        "hours_until_training_stops": round(allowed.until_stop.total_seconds() / 3600, 2),
    } | own


def _order(job: Job, tried: Sequence[Placement], shown: Sequence[dict[str, Any]]) -> str:
    lines = []
    for number, (placement, its) in enumerate(zip(tried, shown, strict=True), 1):
        price, shares = its["usd_per_hour"], its["shares_a_cluster"]
        where = ", ".join(filter(None, [placement.target, placement.details]))
        cost = f"{dollars(price)} an hour" if price else "price unknown" if price is None else "free"
        lines.append(f"{number}. {job.at(placement).size} on {where}: {cost}" + ", on the same cluster" * shares)
    return "\n".join(lines)


def _unknown_producers(job: Job) -> list[str]:
    """Returns a warning for each job whose Asset this one follows, and which has no file in this project."""
    warnings = []
    for name in job.followed_jobs:
        try:
            find_job_file(name)
        except BadInputError as error:
            warnings.append(f"schedule: nothing in this project may update {asset_uri(name)}. {error}")
    return warnings


def _cycles(job: Job) -> list[str]:
    """Returns a warning if the project's jobs follow each other in a circle that this job is in, or comes after."""
    if not (job.followed_jobs and (project := current_project())):
        return []
    jobs = JobIndex.of(project / JOBS).jobs | {job.name: job}
    follows, due = dict[str, list[str]](), [job.name]
    while due:
        if (name := due.pop()) not in follows and name in jobs:
            follows[name] = jobs[name].followed_jobs
            due += follows[name]
    try:
        TopologicalSorter(follows).prepare()
    except CycleError as error:
        circle = " -> ".join(error.args[1])
        return [f"schedule: these jobs start each other until one fails: {circle}. Take one out of a `schedule`."]
    return []


def _budgets(job: Job) -> str:
    """Returns what is left of the job's budgets. State in a bucket is not read, since `plan` needs no credentials."""
    if "://" in settings.state():
        return ""
    try:
        ledger = Ledger.read()
        standings = [each for each in (ledger.catch_up() if ledger.budgets else ()) if each.budget.covers(job)]
    except MayflyError as error:
        return f"unknown: {error}"
    return "\n".join(f"{dollars(each.left)} is left of {each.budget}, and a run gets no more" for each in standings)


def _requests(job: Job) -> str:
    asked = {"cpus": job.cpus and f"{job.cpus:g}", "memory": job.memory}
    text = ", ".join(f"{key}: {value}" for key, value in asked.items() if value)
    return text and f"{text} for the script, beside what the system needs"


def _recovery(job: Job) -> str:
    lines = [f"checkpoints kept: {job.keep_checkpoints}, restarts after an error: {job.max_restarts_on_errors}"]
    if job.artifacts_from_checkpoints:
        lines.append(f"artifacts from the checkpoint folder: {', '.join(job.artifacts_from_checkpoints)}")
    if job.stall_timeout:
        never_reached = ", which max_duration leaves no time for" if job.stall_timeout >= job.max_duration else ""
        lines.append(f"stopped after {duration_text(job.stall_timeout)} without progress{never_reached}")
    if job.min_gpu_utilization and not (job.gpus_per_node or job.steps):
        lines.append("min_gpu_utilization has no effect, since the job has no GPUs")
    elif job.min_gpu_utilization:
        lines.append(f"stopped if its GPUs' mean use is {job.min_gpu_utilization}")
    lines.append(f"on a cancel or at a cap, the script has {duration_text(job.stop_grace)} to save")
    if waiting := job.wait_for_capacity:
        lines.append(f"waits for capacity {'within its caps' if waiting is True else f'for {duration_text(waiting)}'}")
    return "\n".join(lines)


def _price(shown: dict[str, Any], job: Job) -> str:
    if not shown["usd_per_hour"]:
        return "unknown" if shown["usd_per_hour"] is None else "free"
    at_most = f"{dollars(shown['usd_at_max_duration'])} at max_duration ({duration_text(job.max_duration)})"
    return f"{dollars(shown['usd_per_hour'])} an hour{' at the widest moment' * job.has_steps}, {at_most} (estimates)"


def _cap(job: Job, placement: Placement, price: float | None) -> str:
    allowed = limits.time_limit(job, placement, price)
    if not job.max_cost:
        lines = [f"max_duration is {allowed.amount}{', and there is no max_cost' if price else ''}."]
    elif not price:
        lines = [f"max_duration is {allowed.amount}. max_cost never applies here, where Mayfly counts no cost."]
    else:
        lines = [f"max_cost ({dollars(job.max_cost)}) buys {job.max_cost / price:,.2f} hours here."]
        lines += ["That is at the widest moment's price. Cheaper steps get longer."] * job.has_steps
        lines += [f"max_duration ({allowed.amount}) comes first."] if allowed.key == "max_duration" else []
    stop, rest = duration_text(allowed.until_stop), duration_text(allowed.span - allowed.until_stop)
    return "\n".join([*lines, f"Training is stopped {stop} after the start, which leaves {rest} to save and destroy."])


def _previews(job: Job, tried: Sequence[Placement]) -> tuple[inputs.Inputs, dict[str, inputs.Inputs], list[list[str]]]:
    """Returns the measured sources of the job and of its steps, and Pulumi's previews. Needs credentials."""
    from mayfly.admin import preflight
    from mayfly.airflow.connections import in_a_command
    from mayfly.cli.machine import set_up

    set_up(job)
    logging.getLogger("mayfly.stacks").setLevel(logging.CRITICAL)  # the plan lists the steps, and an error is raised
    with in_a_command():
        dated = job.on(job.date_at(now()))
        found = {} if job.has_steps else inputs.look_up(dated, measure_all=True)
        return (
            found,
            inputs.look_up_steps(dated, measure_all=True),
            [preflight.preview(job, placement, found) for placement in tried],
        )


def _row(label: str, text: str) -> None:
    for number, line in enumerate(text.splitlines()):
        say(f"  {'' if number else label:<10} {line}")
