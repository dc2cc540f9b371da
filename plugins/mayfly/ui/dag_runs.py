"""The page's queries of Airflow's database, and its changes there: failing a run, and emitting an event."""

import json
from collections.abc import Callable, Collection
from contextlib import suppress
from datetime import datetime
from typing import Any, NamedTuple

from airflow.api.common.mark_tasks import set_dag_run_state_to_failed
from airflow.assets.manager import asset_manager
from airflow.models.asset import AssetModel
from airflow.models.dag import DagModel, DagTag
from airflow.models.dagbag import DBDagBag
from airflow.models.dagrun import DagRun
from airflow.models.taskinstance import TaskInstance
from airflow.models.xcom import XComModel
from airflow.utils.session import create_session
from airflow.utils.state import DagRunState, State, TaskInstanceState
from sqlalchemy import or_, select, update

from mayfly.errors import RecordError
from mayfly.names import BROKEN_JOB, CLOSING_TASKS, REFUSAL_XCOM, RunKey
from mayfly.records import now
from mayfly.state.leases import LeaseStore
from mayfly.ui.history import RunSummary

_REFUSALS_SHOWN = 500


class Schedule(NamedTuple):
    is_paused: bool
    next_run: datetime | None
    follows_assets: bool = False
    problem: str | None = None  # why the job cannot run
    summary: str | None = None  # as in "0 2 * * *"


class QueuedRun(NamedTuple):
    """A run of a job's own DAG that Airflow has not started, with the name that it will get."""

    key: RunKey
    due: datetime
    run: str


class AirflowRun(NamedTuple):
    due: datetime
    state: str


def schedules(others: Collection[str] = ()) -> dict[str, Schedule]:
    """Returns the schedule of every job that Airflow serves, and of the other DAGs that are named, by DAG id."""
    is_wanted = or_(DagModel.tags.any(DagTag.name == "mayfly"), DagModel.dag_id.in_(others))
    query = select(
        DagModel.dag_id,
        DagModel.is_paused,
        DagModel.next_dagrun_create_after,
        DagModel.asset_expression,
        DagModel.description,
        DagModel.timetable_summary,
    )
    with create_session() as session:
        rows = session.execute(query.where(is_wanted, ~DagModel.is_stale))
        return {
            dag_id: Schedule(
                is_paused, next_run, bool(assets), _problem_in(text or ""), None if summary == "None" else summary
            )
            for dag_id, is_paused, next_run, assets, text, summary in rows
        }


def _problem_in(description: str) -> str | None:
    return (
        description.removeprefix(BROKEN_JOB).strip() or "Its file is gone."
        if description.startswith(BROKEN_JOB)
        else None
    )


def queued(is_shown: Callable[[str], bool]) -> list[QueuedRun]:
    """Returns the jobs' runs that wait for their turn, or for their DAG to be unpaused, the oldest first."""
    jobs = select(DagTag.dag_id).where(DagTag.name == "mayfly")
    query = select(DagRun.dag_id, DagRun.run_id, DagRun.run_after).where(DagRun.state == DagRunState.QUEUED)
    query = query.where(DagRun.dag_id.in_(jobs)).order_by(DagRun.run_after).limit(_REFUSALS_SHOWN)
    with create_session() as session:
        rows = [(RunKey(dag_id, run_id), due) for dag_id, run_id, due in session.execute(query)]
    waiting = []
    for key, due in rows:
        if not is_shown(key.dag_id):
            continue
        # A DAG run that was cleared is queued again, and has its earlier leases. An unreadable one is shown elsewhere.
        with suppress(RecordError):
            lease, run = LeaseStore().current_and_next_run(key, due)
            if not lease or lease.closed:
                waiting.append(QueuedRun(key, due, run))
    return waiting


def cancel_queued(key: RunKey) -> bool:
    """Fails a DAG run before its first task, and returns False if it has started meanwhile."""
    where = {"dag_id": key.dag_id, "run_id": key.dag_run_id}
    with create_session() as session:
        waiting = update(DagRun).filter_by(**where).where(DagRun.state == DagRunState.QUEUED)
        changed: Any = session.execute(waiting.values({DagRun._state: DagRunState.FAILED, DagRun.end_date: now()}))
        if changed.rowcount:
            tasks = update(TaskInstance).filter_by(**where).where(TaskInstance.state.is_(None))
            session.execute(tasks.values(state=TaskInstanceState.SKIPPED))
        return bool(changed.rowcount)


def emit(uri: str, extra: dict[str, Any]) -> bool:
    """Gives an Asset an event. Returns False if Airflow has no such Asset."""
    with create_session() as session:
        asset = session.scalar(select(AssetModel).where(AssetModel.uri.in_([uri, f"{uri}/"]), AssetModel.active.has()))
        return bool(asset and asset_manager.register_asset_change(asset=asset, extra=extra, session=session))


def refusals(dag_id: str | None = None, dag_run_id: str | None = None) -> list[RunSummary]:
    """Returns the runs that the `lease` task refused, newest first. They have no lease, so they come from XComs."""
    query = select(
        XComModel.dag_id, XComModel.run_id, XComModel.task_id, XComModel.map_index, XComModel.timestamp, XComModel.value
    )
    query = query.where(XComModel.key == REFUSAL_XCOM).order_by(XComModel.timestamp.desc()).limit(_REFUSALS_SHOWN)
    query = query.where(XComModel.dag_id == dag_id) if dag_id else query
    query = query.where(XComModel.run_id == dag_run_id) if dag_run_id else query
    with create_session() as session:
        return [
            RunSummary(
                "", RunKey.of_task(dag, run, task, index), at.timestamp(), at.timestamp(), "refused", _text(value)
            )
            for dag, run, task, index, at, value in session.execute(query)
        ]


def find(dag_id: str, dag_run_id: str) -> AirflowRun | None:
    query = select(DagRun.run_after, DagRun.state).filter_by(dag_id=dag_id, run_id=dag_run_id)
    with create_session() as session:
        row = session.execute(query).first()
        return AirflowRun(row[0], str(row[1])) if row else None


def keys_in(dag_id: str, dag_run_id: str) -> list[RunKey]:
    """Returns the keys of the runs that a DAG run has, or may yet have."""
    query = select(TaskInstance.task_id, TaskInstance.map_index).filter_by(dag_id=dag_id, run_id=dag_run_id)
    with create_session() as session:
        rows = session.execute(query.where(TaskInstance.operator == "LeaseOperator"))
        return sorted(RunKey.of_task(dag_id, dag_run_id, task_id, index) for task_id, index in rows)


def will_tear_down(dag_id: str, dag_run_id: str) -> bool:
    """
    Returns whether Airflow would still run a DAG run's teardown tasks.

    It starts no task of a run that has ended, nor of a DAG that is paused or gone.
    """
    schedule, run = schedules([dag_id]).get(dag_id), find(dag_id, dag_run_id)
    return bool(schedule and not schedule.is_paused and run and run.state == "running")


def mark_failed(key: RunKey) -> None:
    """Fails a run's work, so that its teardown tasks start. In a user's DAG, all other tasks go on."""
    where = {"dag_id": key.dag_id, "run_id": key.dag_run_id}
    with create_session() as session:
        if key.group:
            work = session.scalars(select(TaskInstance).filter_by(**where))
            for each in [each for each in work if _is_work_of(key, each) and each.state not in State.finished]:
                each.set_state(TaskInstanceState.FAILED, session=session)
        elif (dag_run := session.scalar(select(DagRun).filter_by(**where))) and (
            dag := DBDagBag().get_dag_for_run(dag_run, session=session)
        ):
            set_dag_run_state_to_failed(dag=dag, run_id=key.dag_run_id, commit=True, session=session)


def _is_work_of(key: RunKey, task: TaskInstance) -> bool:
    """Returns whether a task is in the run's group, and comes before its clean-up. A trial has an index of its own."""
    group, _, name = task.task_id.rpartition(".")
    return group == key.group and name not in CLOSING_TASKS and key.map_index in (-1, task.map_index)


def _text(value: object) -> str:
    """Returns an XCom's text. Some versions of Airflow store its JSON as a string, which is decoded here."""
    with suppress(ValueError, TypeError):
        if isinstance(decoded := json.loads(str(value)), str):
            return decoded
    return str(value)
