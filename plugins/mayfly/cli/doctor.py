"""`mayfly doctor`: checks this machine, the state, the alerts, the job files and their cloud accounts."""

import os
import shutil
from collections.abc import Iterable, Iterator, Mapping

from mayfly import connections, settings
from mayfly.airflow import variables
from mayfly.airflow.connections import in_a_command
from mayfly.alerts import channels, messages
from mayfly.cli.machine import every_target, tools_of
from mayfly.cli.project import JOBS, LOADER, REAPER, current_project, find_job_file
from mayfly.cli.terminal import say
from mayfly.errors import BadInputError, MachineError, MayflyError, MissingConnectionError
from mayfly.job import Job, Placement, limits
from mayfly.planning.candidates import candidates_of
from mayfly.planning.discovery import JobIndex
from mayfly.planning.validation import load_job
from mayfly.state import identity, locks
from mayfly.state.leases import LeaseStore
from mayfly.targets.base import CheckResult, check_extra
from mayfly.targets.registry import plan_of, target_of

_ENOUGH_DISK = 2 * 10**9
_MARKS = {True: ("ok", ""), False: ("FAIL", "red"), None: ("--", "dim")}


def run_doctor(job: str | None, send_alert: bool) -> bool:
    """Prints the result of each check, and returns whether none has failed."""
    healthy = True
    with in_a_command():
        for passed, finding in _run_checks(load_job(find_job_file(job)) if job else None, send_alert):
            mark, style = _MARKS[passed]
            say(f"{mark:<6}" + finding.replace("\n", "\n      "), style)
            healthy &= passed is not False
    return healthy


def _run_checks(only: Job | None, send_alert: bool) -> Iterator[CheckResult]:
    project = None if only else current_project()
    index = JobIndex.of(project / JOBS) if project else JobIndex()
    jobs = [only] if only else list(index.jobs.values())
    # Only check what the jobs use: a Mac cannot run `local`, and needs none of its programs.
    placements = [placement for job in jobs for placement in job.placements] or every_target()
    yield from _machine(placements)
    yield from _state()
    yield from _alerts(jobs, send_alert)
    if project and (project / LOADER).exists() and not (project / REAPER).exists():
        yield None, f"the project lacks {REAPER}. `mayfly init` adds it; without it, run `mayfly reap` on a timer."
    yield from ((False, problem) for problem in index.problems)
    in_airflow = variables.sizes({name for job in jobs for name in job.all_secrets})
    for job in jobs:
        yield True, f"job {job.name}" + ("" if only else f": {index.paths.get(job.name, '')}")
        yield from ((passed, f"job {job.name}: {text}") for passed, text in _secrets(job, in_airflow, bool(only)))
        seen: set[tuple[str, str]] = set()
        for placement in candidates_of(job).placements:
            for passed, text in _account(job, placement, strict=bool(only)):
                if (placement.target, text) not in seen:  # choices of one placement have most findings in common
                    seen.add((placement.target, text))
                    yield passed, f"job {job.name} on {placement.target}: {text}"


def _machine(placements: Iterable[Placement]) -> Iterator[CheckResult]:
    for target in dict.fromkeys(map(target_of, placements)):
        try:
            target.admin.check_machine()
            check_extra(target.name, target.traits)
            yield True, f"this machine can run the `{target.name}` target"
        except MachineError as error:
            yield False, str(error)
        except BadInputError as error:  # a job that needs the extra fails below
            yield None, str(error)
    for variable, folder in (("MAYFLY_HOME", settings.home()), ("MAYFLY_CACHE", settings.cache())):
        existing = next(path for path in (folder, *folder.parents) if path.exists())
        free = shutil.disk_usage(existing).free
        if not existing.is_dir() or not os.access(existing, os.W_OK):
            yield False, f"{variable}: {existing} is not a folder that you can write to. Set {variable} to one."
        else:
            advice = "" if free > _ENOUGH_DISK else ". Free some space, or move it"
            yield not advice, f"{variable}: {folder}, {free / 1e9:.0f} GB free{advice}"
    for tool in tools_of(placements):
        found = tool.find()
        yield bool(found), f"{tool.name}: {found[tool.programs[0]] if found else 'missing. Run `mayfly setup`.'}"


def _state() -> Iterator[CheckResult]:
    problems: list[MayflyError] = []
    try:
        live = LeaseStore().open(problems.append)
        identity.installation_if_any()
        with locks.lock("doctor"):
            yield True, f"the state in {settings.state()} can be read and written (open leases: {len(live)})"
    except MayflyError as error:
        problems.append(error)
    yield from ((False, str(problem)) for problem in problems)


def _alerts(jobs: Iterable[Job], send: bool) -> Iterator[CheckResult]:
    settings_of_jobs = [None, *(job.alerts for job in jobs)]
    problems = dict.fromkeys(problem for each in settings_of_jobs for problem in channels.config_problems(each))
    yield from ((False, problem) for problem in problems)
    used = dict.fromkeys(channel for each in settings_of_jobs for channel in channels.channels_of(each))
    if not used:
        yield False if send else None, "no alerts are set up. Give a job `alerts`, or set MAYFLY_ALERT_EMAIL."
    for channel in (each for each in used if not channels.problem_of(each)):
        try:
            if send:
                channels.send(messages.sample_alert(), channel)
            yield True, f"a test alert went out as {channel}" if send else f"alerts go out as {channel}"
        except MayflyError as error:
            yield False, f"The test alert did not go out as {channel}. {error}"


def _secrets(job: Job, in_airflow: variables.Answer, strict: bool) -> Iterator[CheckResult]:
    """Checks that each of the job's secrets is set, looking in the same order as a run does."""
    places: dict[str, Mapping[str, int]] = {
        "an Airflow Variable": in_airflow.variables,
        "this shell": limits.sizes_of(os.environ),
        "the environment of the running Airflow": in_airflow.environment,
    }
    sizes = {}
    for name in job.all_secrets:
        if not (place := next((place for place, known in places.items() if name in known), None)):
            # As for a connection: a job that nobody starts here may be meant for another Airflow.
            unsure = " Airflow's Variables could not be read." * in_airflow.has_failed
            advice = "Export it for `mayfly run`, or add an Airflow Variable of its name."
            yield False if strict or job.schedule else None, f"the secret {name} is not set.{unsure} {advice}"
            continue
        sizes[name] = places[place][name]
        if not sizes[name]:
            yield None, f"the secret {name} is empty in {place}"
        elif job.schedule and place == "this shell" and name not in in_airflow.environment:
            advice = "Start Airflow from here, or add an Airflow Variable of its name."
            yield None, f"the secret {name} is only in this shell, which a scheduled run does not see. {advice}"
        else:
            yield True, f"the secret {name} comes from {place}"
    of_steps = ((each, {name: sizes[name] for name in each.secrets if name in sizes}) for each in job.step_jobs)
    yield from dict.fromkeys((False, problem) for each in of_steps for problem in limits.secret_problems(*each))


def _account(job: Job, placement: Placement, *, strict: bool) -> Iterator[CheckResult]:
    """Checks a placement's credentials and account. Without `strict`, it is skipped if no credentials are set up."""
    target = target_of(placement)
    places = [job.placement_of(step, placement) for step in job.all_steps] or [placement]
    plans = (plan_of(own.at(there), there) for own, there in zip(job.step_jobs, places, strict=True))
    if images := dict.fromkeys(image for plan in plans for image in plan.own_images()):
        yield None, f"its nodes must be able to pull Mayfly's images: {', '.join(images)}"
    if not target.traits.usual_conn_id and not job.bucket:
        return
    try:
        if not strict and (named := placement.options.get("conn_id")):
            connections.get(named)
        if not strict and not target.admin.has_visible_credentials(placement):
            yield None, f"no credentials are set up. `mayfly doctor {job.name}` also tries this machine's own identity."
            return
    except BadInputError as error:
        # A job that nobody starts here may be meant for another Airflow. One with a schedule would fail tonight.
        is_for_elsewhere = isinstance(error, MissingConnectionError) and not job.schedule
        yield None if is_for_elsewhere else False, str(error)
        return
    from mayfly.admin import preflight

    yield from preflight.check(job, placement)
