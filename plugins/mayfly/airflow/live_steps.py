"""Chooses the steps that a DAG has tasks for: those of its job, unless a live run began with others."""

import logging
from collections.abc import Iterable

from mayfly.errors import MayflyError
from mayfly.job import Job
from mayfly.job.steps import StepOutline, have_the_same_tasks, outline_of
from mayfly.lease import Lease
from mayfly.state.leases import LeaseStore


def open_leases() -> list[Lease]:
    """Returns the leases of the live runs, or none if the state cannot be read."""
    try:
        return LeaseStore().open()
    except MayflyError as error:
        logging.getLogger(__name__).warning("%s", error)
        return []


def steps_for(dag_id: str, group: str, job: Job | None, leases: Iterable[Lease]) -> list[StepOutline]:
    """Returns the steps to build. Airflow gives a live run the newest DAG, so an edit must not take its tasks away."""
    own = outline_of(job.all_steps) if job else []
    ours = (each for each in leases if (each.owner.dag_id, each.owner.group) == (dag_id, group))
    live = next((each for each in ours if not each.outcome), None)
    theirs = outline_of(live.job.all_steps) if live else own
    return own if have_the_same_tasks(own, theirs) else theirs
