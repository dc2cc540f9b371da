"""Helpers for the tasks: finding the run, its connections and its secrets, and reporting failures to Airflow."""

import logging
import os
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

from airflow.sdk import Context, Variable
from airflow.sdk.exceptions import AirflowFailException
from airflow.sdk.log import mask_secret

from mayfly import alerts, connections
from mayfly.airflow.connections import in_airflow
from mayfly.airflow.links import run_key_of
from mayfly.errors import BadInputError, MayflyError, StateError, StoppedError
from mayfly.lease import Lease
from mayfly.lifecycle import pending_writes
from mayfly.lifecycle.request import RunRequestFile
from mayfly.names import RunKey, StepKey
from mayfly.state import session
from mayfly.state.leases import LeaseStore

ENDED_STATES = frozenset({"success", "failed", "skipped", "upstream_failed", "removed"})


def run_key(context: Context) -> RunKey:
    return run_key_of(context.get("task"), context["ti"])


def states_of_trials(asker: Any, ti: Any, trials: Iterable[int]) -> dict[int, str | None]:
    """Returns Airflow's state of some other instances of a mapped task. `asker` has `get_task_states`."""
    states = {}
    for trial in trials:
        found = asker.get_task_states(dag_id=ti.dag_id, run_ids=[ti.run_id], task_ids=[ti.task_id], map_index=trial)
        states[trial] = found.get(ti.run_id, {}).get(f"{ti.task_id}_{trial}")
    return states


def current_and_next_run(context: Context) -> tuple[Lease | None, str]:
    """Returns the task's current lease, if it has one, and the name that its next lease would get."""
    return LeaseStore().current_and_next_run(run_key(context), context["dag_run"].run_after)


def current_lease(context: Context) -> Lease:
    """Returns the task's lease. It never comes from an XCom, since those are wiped when a task is cleared."""
    if lease := current_and_next_run(context)[0]:
        return lease
    raise AirflowFailException("This run has no lease. Clear its lease task, or check that tasks share the state.")


@contextmanager
def working_on_the_run(context: Context) -> Iterator[str]:
    """Yields the run's name, within a state session for that run and with alerts for refused cloud logins."""
    with session.on(run := current_lease(context).run), alert_on_refused_login(run):
        yield run


@contextmanager
def cleaning_up(context: Context, *, after: str) -> Iterator[str]:
    """
    Yields the run's name for a teardown task, within a state session and with the run's connections.

    Unlike `working_on_the_run`, it also works while the state cannot be written.

    :param after: The phase that comes before this task.
    """
    lease = current_lease(context)
    with (
        with_connections(context),
        pending_writes.allowed(lease, may_exist=not lease.has_ended(after)),
        session.on(lease.run),
    ):
        yield lease.run


def record_state_failure(context: Context) -> None:
    """Records in the request file that a task failed on a StateError. Airflow calls it after the task's last try."""
    error = context.get("exception")
    for each in (error, getattr(error, "__context__", None)):
        if isinstance(each, StateError):
            request_file(context).note_a_failure(f"{context['ti'].task_id}: {each}")
            return


def request_file(context: Context) -> RunRequestFile:
    return RunRequestFile(run_key(context))


def with_connections(context: Context) -> AbstractContextManager[None]:
    return in_airflow(request_file(context))


def alert_on_refused_login(run: str) -> AbstractContextManager[None]:
    """Returns a context that sends an alert when a cloud refuses the run's login."""
    return connections.on_a_refused_login(partial(alerts.notify_login_refused, StepKey.parse(run).run))


def warn_of_a_failed_try(context: Context, retries: int | None, error: MayflyError) -> None:
    """Logs a failed try as a warning. `mayfly run` shows warnings, and would otherwise be silent until the last try."""
    tries = (retries or 0) + 1
    logging.getLogger(__name__).warning("Try %d of %d failed: %s", context["ti"].try_number, tries, error)


def resolve_secrets(names: Iterable[str], context: Context) -> dict[str, str]:
    """Returns the secrets' values from Airflow's Variables, the request file or the environment, and masks them."""
    environment = {**os.environ, **request_file(context).secrets()}
    found = {name: Variable.get(name, default=environment.get(name)) for name in names}
    if missing := [name for name, value in found.items() if value is None]:
        raise BadInputError(
            f"These of the job's `secrets` are not set: {', '.join(missing)}. "
            "Export each for `mayfly run`, or add an Airflow Variable of its name."
        )
    for value in found.values():
        mask_secret(str(value))
    return {name: str(value) for name, value in found.items()}


@contextmanager
def no_retry_on_known_errors(*worth_a_retry: type[MayflyError]) -> Iterator[None]:
    """
    Turns a MayflyError in the block into a failure that Airflow does not retry.

    A StoppedError is still retried, since the worker may only have been restarted. So are the types in `worth_a_retry`.
    """
    try:
        yield
    except MayflyError as error:
        if isinstance(error, (StoppedError, *worth_a_retry)):
            raise
        if isinstance(error, BadInputError):
            logging.getLogger("mayfly.refusal").error("%s", error)  # `mayfly run` exits 2 on this
        raise AirflowFailException(str(error)) from None
