"""
The `lease` task: checks the input, and records the run before any resource exists.

The work is in `mayfly.lifecycle.run.start`.
"""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

from airflow.sdk import Context
from airflow.sdk._shared.secrets_masker import redact

from mayfly import alerts, names
from mayfly.airflow.job_source import JobSource
from mayfly.airflow.links import airflow_url
from mayfly.airflow.operators.cluster import ClusterOperator
from mayfly.airflow.task_context import (
    current_and_next_run,
    no_retry_on_known_errors,
    request_file,
    resolve_secrets,
    run_key,
    with_connections,
)
from mayfly.causes import Cause
from mayfly.errors import BadInputError, MayflyError, Reason
from mayfly.job import Job
from mayfly.job.steps import StepOutline, have_the_same_tasks, outline_of
from mayfly.job.values import is_valid_name
from mayfly.lease import Origin
from mayfly.lifecycle.request import RunRequest
from mayfly.records import now
from mayfly.state.leases import LeaseStore
from mayfly.util.durations import duration_text

log = logging.getLogger(__name__)

_TIME_FOR_THE_VERDICT = timedelta(minutes=1)
_MASK = "***"
_WARNINGS_KEPT = 10

Load = Callable[[Mapping[str, str]], Job]  # takes the overrides


class LeaseOperator(ClusterOperator):
    """
    Validates the job and writes the run's lease.

    Returns the run's name.

    :param source: Where the job comes from.
    :param overrides: The overrides of a task group. A job's own DAG takes them from its run's conf instead.
    :param steps: The named steps that the DAG has tasks for.
    """

    template_fields: Sequence[str] = ("overrides",)

    def __init__(
        self, *, source: JobSource, overrides: Any = None, steps: Sequence[StepOutline] = (), **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.source, self.overrides, self.steps = source, overrides, list(steps)
        self._template_error: str | None = None

    def render_template_fields(self, context: Context, jinja_env: Any = None) -> None:
        """Keeps a template's error for `operate`, so that it is a refusal like any other."""
        try:
            super().render_template_fields(context, jinja_env)
        except Exception as error:
            self._template_error = str(redact(f"{type(error).__name__}: {error}"))

    def operate(self, context: Context) -> str:
        from mayfly.airflow import clearing
        from mayfly.job.diagnostics.warnings import job_warnings
        from mayfly.lifecycle.pipeline import rerun
        from mayfly.lifecycle.run import repeat, resume, start
        from mayfly.planning import expiring_keys
        from mayfly.planning.validation import check_secrets

        with with_connections(context), no_retry_on_known_errors(), _publishing_refusal(context):
            earlier, run = current_and_next_run(context)
            kept: list[rerun.KeptStep] = []
            if earlier:
                if (found := clearing.kept_steps(earlier, clearing.tasks_of(self.steps, context))) is None:
                    log.info("Its training was not cleared, or only a part of it, so %s stays as it is.", earlier.run)
                    return earlier.run
                kept = found
                if not earlier.closed:
                    self._end_cleared_run(earlier.run)
            clearing.check_the_clean_up(context)
            dag_run, requested = context["dag_run"], self._request(context)
            load, origin = self._job_and_origin(requested)
            job = self._within_the_dags_timeout(load, requested.overrides, context)
            self._check_the_tasks(job, context)
            clearing.check_the_trials(job, context)
            check_secrets(job, resolve_secrets(job.all_secrets, context))
            warnings = [*([] if origin.like else job_warnings(job)), *expiring_keys.warnings_about(job)]
            about = {
                "started_by": requested.user or dag_run.triggering_user_name or str(dag_run.run_type.value),
                "gate_waived": origin.gate_waived or self._waives_a_gate(job, load, requested),
                "warnings": warnings[:_WARNINGS_KEPT],
            }
            lease = start.new_lease(
                job,
                run,
                run_key(context),
                requested.keep,
                origin.model_copy(update=about),
                airflow_url=airflow_url(),
                due=dag_run.logical_date or dag_run.run_after,
                triggers=_triggering_runs(context),
                continues=earlier if kept else None,
            )
            resume.check_resumable(lease.job, origin.resumes)
            so_far = LeaseStore().runs_of(run_key(context), dag_run.run_after) if kept else []
            start.open_run(lease, partial(rerun.keep, run, kept, rerun.sources_of(kept, lease.job, so_far)))
            if origin.like:
                warnings += repeat.differences(lease, LeaseStore().get(origin.like))
            for warning in (*warnings, *alerts.config_problems(job.alerts)):
                log.warning("%s", warning)
        return run

    def _job_and_origin(self, requested: RunRequest) -> tuple[Load, Origin]:
        """Returns how to load the run's job, which is that of an earlier run if it repeats one."""
        from mayfly.lifecycle.run import repeat
        from mayfly.planning.validation import load_job

        origin = Origin(overrides=requested.overrides, target=requested.target, resumes=requested.resume)
        if not requested.like:
            source = self.source.find()
            if isinstance(source, Path) and source.resolve().is_relative_to(repeat.copies().resolve()):
                raise BadInputError("This DAG only serves `mayfly run --like`, and has no code of its own.")
            file = {"job_file": str(source) if isinstance(source, Path) else None}
            return partial(load_job, source, only_target=requested.target), origin.model_copy(update=file)
        earlier = LeaseStore().get(requested.like)
        repeat.check_repeatable(earlier, requested.overrides)
        inherited = earlier.origin.model_dump(include={"job_file", "gate_waived"})
        inherited |= {"like": earlier.run, "resumes": requested.resume or earlier.origin.resumes}
        inherited |= {"inherited": repeat.inherited_overrides(earlier)}
        return partial(repeat.job_like, earlier, target=requested.target), origin.model_copy(update=inherited)

    def _waives_a_gate(self, job: Job, load: Load, requested: RunRequest) -> bool:
        """Returns whether an override has changed a gate, or a repeat lacks one that the job's file has by now."""
        from mayfly.planning.validation import load_job

        usual = {key: value for key, value in requested.overrides.items() if not key.endswith("gate")}
        if usual != requested.overrides and job.waives_a_gate_of(load(usual)):
            return True
        with suppress(BadInputError):
            return bool(requested.like) and job.waives_a_gate_of(load_job(self.source.find()))
        return False

    def _check_the_tasks(self, job: Job, context: Context) -> None:
        """Raises BadInputError unless the DAG can run the job's steps."""
        steps = outline_of(job.all_steps)
        if run_key(context).map_index >= 0 and (sweeps := [each.name for each in steps if each.is_a_sweep]):
            raise BadInputError(
                f"matrix: `{sweeps[0]}` is a sweep, and Airflow cannot map tasks within a mapped task group. Take the "
                "group out of the mapping, or drop `matrix` and map the group over its values."
            )
        if not have_the_same_tasks(steps, self.steps):
            raise BadInputError(
                "steps: they have changed, and the DAG keeps its tasks while a run that began with the old ones is "
                "live. Start the job again once that run has ended."
            )

    def _end_cleared_run(self, run: str) -> None:
        """Ends a run that was cleared in Airflow while it was live. From now on, the tasks see only the new lease."""
        from mayfly.lifecycle.run import terminate

        cause = Cause(reason=Reason.CANCELLED, text="cleared in Airflow while it was running.")
        if terminate.begin_termination(run, cause):
            terminate.finish_termination(run, self.engine)

    def _request(self, context: Context) -> RunRequest:
        """Returns the run's request: the request file of `mayfly run`, overridden by the conf or by the group."""
        from mayfly.airflow.params import request_from, request_of
        from mayfly.planning.validation import load_job

        if self._template_error:
            advice = "Check its names. A DAG run without a logical date has no `ds`."
            raise BadInputError(f"overrides: a template could not be rendered ({self._template_error}). {advice}")
        from_cli, dag_run = request_file(context).request(), context["dag_run"]
        if from_cli.like:  # its job need not have a file any more
            return from_cli
        if not run_key(context).group:
            requested = request_from(
                dag_run.conf or {}, load_job(self.source.find(), from_cli.overrides, from_cli.target)
            )
        elif isinstance(self.overrides, Mapping | None):
            requested = request_of(self.overrides or {})
            _refuse_secrets(requested.overrides)
        else:
            kind = type(self.overrides).__name__
            raise BadInputError(f"overrides: it takes a mapping, as in {{'num_nodes': 4}}, not a {kind}.")
        for key, run in (("resume", requested.resume), ("like", requested.like)):
            # Whoever may trigger one DAG must not get at the checkpoints or the job of another.
            earlier = LeaseStore().find(run) if run and is_valid_name(run) else None
            if run and (earlier is None or earlier.owner.dag_id != dag_run.dag_id):
                raise BadInputError(f"{key}: {dag_run.dag_id} has no run {run}. Mayfly's page has their names.")
        return RunRequest(
            overrides=from_cli.overrides | requested.overrides,
            target=from_cli.target,
            keep=requested.keep or from_cli.keep,
            resume=requested.resume or from_cli.resume,
            like=requested.like,
            user=from_cli.user,
        )

    def _within_the_dags_timeout(self, load: Load, overrides: Mapping[str, str], context: Context) -> Job:
        """Returns the job, with a `max_duration` that ends before the DAG run times out and skips the clean-up."""
        job, timeout = load(overrides), self.dag.dagrun_timeout
        if timeout is None:
            return job
        left = (context["dag_run"].start_date or now()) + timeout - _TIME_FOR_THE_VERDICT - now()
        if left >= job.max_duration:
            return job
        cap = duration_text(max(left, timedelta(seconds=1)))
        why = f"The DAG's dagrun_timeout of {duration_text(timeout)} leaves this run {cap}, with its clean-up."
        try:
            job = load({**overrides, "max_duration": cap})
        except BadInputError as error:
            raise BadInputError(f"{why} Raise dagrun_timeout.\n{error}") from None
        log.warning("%s That is its max_duration.", why)
        return job


def _refuse_secrets(overrides: Mapping[str, str]) -> None:
    """Raises BadInputError for a value that Airflow masks, since Mayfly would store and show it."""
    for key in (key for key, text in overrides.items() if text != _MASK and redact(text) == _MASK):
        raise BadInputError(
            f"overrides: the value of {key} is a secret, and overrides are stored in clear. Name its Airflow Variable "
            "in the job's `secrets` instead."
        )


def _triggering_runs(context: Context) -> dict[str, str]:
    """Returns the runs whose Asset events have triggered this DAG run, by their job. Of several, the newest counts."""
    events = (event for each in context["triggering_asset_events"].values() for event in each)
    extras = [each.extra for each in events if each.asset.uri.startswith("mayfly://") and each.extra]
    of_runs = [each for each in extras if all(is_valid_name(str(each.get(key, ""))) for key in ("job", "run"))]
    return {each["job"]: each["run"] for each in sorted(of_runs, key=lambda each: str(each.get("ended")))}


@contextmanager
def _publishing_refusal(context: Context) -> Iterator[None]:
    """Pushes the block's error as an XCom, because a refused run has no lease to hold its cause."""
    try:
        yield
    except MayflyError as error:
        context["ti"].xcom_push(names.REFUSAL_XCOM, str(error))
        raise
