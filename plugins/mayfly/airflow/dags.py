"""Builds one DAG for each job file. The files in dags/ call this module."""

from pathlib import Path
from typing import Any

from airflow.sdk import DAG, Asset, AssetAny, conf, get_parsing_context

from mayfly import names
from mayfly.airflow.job_source import OwnFile, jobs_folder
from mayfly.airflow.live_steps import open_leases, steps_for
from mayfly.airflow.params import params_of
from mayfly.airflow.task_group import RunTaskGroup
from mayfly.airflow.timetable import PunctualCron
from mayfly.errors import BadInputError
from mayfly.job import Job
from mayfly.job.schedule import AssetSchedule
from mayfly.lease import Lease
from mayfly.planning.discovery import JobIndex, is_served_from
from mayfly.targets.registry import target_of

__all__ = ["job_dags", "raise_for_bad_job_files"]


def job_dags(folder: Path) -> dict[str, DAG]:
    """
    Returns a DAG for each job file in a folder, by DAG id.

    A job whose file is invalid or gone keeps a DAG without a schedule, so that its live runs can end. This never raises
    for a bad file: an import error would freeze every live run of the calling DAG file before its `destroy`. Use
    `raise_for_bad_job_files` to report such files.

    :param folder: The folder of job files. The Airflow option `[mayfly] jobs_folder` replaces it, if set.
    """
    if (parse := get_parsing_context()).dag_id:  # a task is about to run, and must find itself whatever has changed
        index = JobIndex.for_one(parse.dag_id, jobs_folder(folder))
        job, usual = index.jobs.get(parse.dag_id), ("provision", "train", *names.CLOSING_TASKS)
        is_plain = job and not job.has_steps and parse.task_id in usual  # which spares most tasks reading the state
        return {parse.dag_id: _dag_or_fallback(parse.dag_id, index, [] if is_plain else open_leases())}
    index, leases = JobIndex.of(jobs_folder(folder)), open_leases()
    index.remember()
    dag_ids = sorted({*index.paths, *_dags_with_live_runs(folder, leases)})
    return {dag_id: _dag_or_fallback(dag_id, index, leases) for dag_id in dag_ids}


def raise_for_bad_job_files(folder: Path) -> None:
    """
    Raises BadInputError with the problems of all invalid job files in a folder, if there are any.

    Call it from a DAG file of its own. Airflow then shows the problems as an import error that affects no job's DAG.

    :param folder: The folder of job files. The Airflow option `[mayfly] jobs_folder` replaces it, if set.
    """
    index = JobIndex.of(jobs_folder(folder))
    for dag_id in index.jobs:
        _dag_or_fallback(dag_id, index, [])
    if index.problems:
        raise BadInputError("\n" + "\n".join(index.problems))


def _dags_with_live_runs(folder: Path, leases: list[Lease]) -> list[str]:
    """
    Returns the ids of the DAGs that have live runs and come from this folder.

    Those of other folders are left out, because Airflow gives a DAG id to the file that defined it last, with that
    file's schedule.
    """
    return [
        lease.owner.dag_id
        for lease in leases
        if not lease.owner.group  # whose DAG is the user's
        and (
            conf.get("mayfly", "jobs_folder", fallback="")
            or is_served_from(folder, lease.owner.dag_id, lease.origin.job_file)
        )
    ]


def _dag_or_fallback(dag_id: str, index: JobIndex, leases: list[Lease]) -> DAG:
    """Returns a job's DAG. If Airflow rejects it, notes the problem in `index` and builds one without the job."""
    path = index.paths.get(dag_id)
    try:
        dag = _build(dag_id, path, index.jobs.get(dag_id), leases, index.broken.get(dag_id))
        dag.validate()
    except Exception as error:
        index.problems.append(f"{path}: Airflow refuses this job: {error}")
        return _build(dag_id, path, None, leases, index.problems[-1])
    return dag


def _build(dag_id: str, path: Path | None, job: Job | None, leases: list[Lease], problem: str | None) -> DAG:
    """Returns a job's DAG. If the job's file is broken or gone, it keeps its tasks so that live runs can end."""
    dag = DAG(dag_id, auto_register=False, catchup=False, tags={"mayfly"}, **_settings(job, problem))
    group = RunTaskGroup(group_id="run", prefix_group_id=False, dag=dag, parent_group=dag.task_group)
    has_a_console = any(target_of(each).traits.has_a_console for each in (job.placements if job else ()))
    steps = steps_for(dag_id, "", job, leases)
    group.add_the_tasks(OwnFile(path), Asset(names.asset_uri(dag_id)), steps=steps, has_a_console=has_a_console)
    dag.params.update(params_of(job) if job else {})
    return dag


def _timetable(job: Job) -> Any:
    if not isinstance(job.schedule, AssetSchedule):
        return job.schedule and PunctualCron(job.schedule, timezone=job.timezone)
    # Another team's Asset is only referred to. Declaring it again under another name would deactivate one.
    assets = [
        Asset(uri) if uri.startswith("mayfly://") else Asset.ref(uri=Asset(uri).uri) for uri in job.schedule.assets
    ]
    return AssetAny(*assets)


def _settings(job: Job | None, problem: str | None) -> dict[str, Any]:
    if job is None:
        description = f"{names.BROKEN_JOB} {(problem or '')[:1000]}".strip()  # which Mayfly's page shows
        return {"schedule": None, "max_active_runs": 1, "description": description}
    return {
        "schedule": _timetable(job),
        "is_paused_upon_creation": None if job.schedule else False,
        "max_active_runs": job.max_active_runs,
        "max_consecutive_failed_dag_runs": 0,  # pausing a DAG would hold back the teardown of its live runs
        "description": f"Trains on {', '.join(dict.fromkeys(placement.target for placement in job.placements))}.",
    }
