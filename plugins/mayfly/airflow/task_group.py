"""The tasks of a run as an Airflow task group, for a user's own DAG and for a job's."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from os import PathLike
from pathlib import Path
from typing import Any

from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.sdk import Asset, BaseOperator, TaskGroup, TriggerRule, XComArg, conf
from airflow.sdk.definitions._internal.setup_teardown import SetupTeardownContext
from airflow.sdk.definitions.param import ParamsDict

from mayfly import names
from mayfly.airflow.job_source import GroupArgument, JobSource
from mayfly.airflow.live_steps import open_leases, steps_for
from mayfly.airflow.operators.collect import CollectOperator
from mayfly.airflow.operators.destroy import DestroyOperator
from mayfly.airflow.operators.lease import LeaseOperator
from mayfly.airflow.operators.output import OutputOperator
from mayfly.airflow.operators.provision import ProvisionOperator
from mayfly.airflow.operators.sweep import SweepOperator, TrialListOperator
from mayfly.airflow.operators.train import TrainOperator, TrialOperator
from mayfly.airflow.operators.verdict import VerdictOperator
from mayfly.airflow.task_context import record_state_failure
from mayfly.job.inline import InlineJob
from mayfly.job.steps import ONLY_STEP, StepOutline
from mayfly.lifecycle.phases import RETRIES

__all__ = ["MayflyTaskGroup"]

_RETRY_BACKOFF: dict[str, Any] = {
    "retry_delay": timedelta(seconds=5),
    "retry_exponential_backoff": 2.0,
    "max_retry_delay": timedelta(minutes=5),
}
# The `default_args` that the tasks take. Others, such as a timeout or another operator's `image`, could keep a cluster
# from being destroyed or change the pods.
_FOR_EVERY_TASK = {
    *("owner", "email", "email_on_retry", "email_on_failure", "priority_weight", "weight_rule"),
    *("queue", "executor", "executor_config", "run_as_user"),
    *(f"on_{event}_callback" for event in ("execute", "failure", "success", "retry", "skipped")),
}
_UNTIL_THE_CLEAN_UP = {"pool", "pool_slots"}
_FOR_THE_FIRST_TASK = {"trigger_rule", "depends_on_past", "ignore_first_depends_on_past", "wait_for_downstream"}


class RunTaskGroup(TaskGroup):
    """The tasks of a run: six, or more with named steps. A job's own DAG consists of this group alone."""

    def add_the_tasks(
        self,
        source: JobSource,
        asset: Asset,
        overrides: Any = None,
        *,
        steps: Sequence[StepOutline],
        has_a_console: bool,
    ) -> None:
        """Adds the tasks. They know only the steps' names, so they can end a live run whose file is broken or gone."""
        with self._hiding_the_defaults() as defaults:
            every = {key: defaults[key] for key in _FOR_EVERY_TASK & defaults.keys()}
            theirs = every.get("on_failure_callback") or []
            every["on_failure_callback"] = [record_state_failure, *([theirs] if callable(theirs) else theirs)]
            work = every | {key: defaults[key] for key in _UNTIL_THE_CLEAN_UP & defaults.keys()}
            first = work | {key: defaults[key] for key in _FOR_THE_FIRST_TASK & defaults.keys()}

            def task(name: str, arguments: Mapping[str, Any], like: str = "") -> dict[str, Any]:
                own = {"task_id": name, "retries": RETRIES[like or name], "dag": self.dag, "task_group": self}
                return {**arguments, **_RETRY_BACKOFF, **own}

            lease = LeaseOperator(source=source, overrides=overrides, steps=steps, **task("lease", first))
            builder = None if steps else self._id_of("train")
            provision = ProvisionOperator(train_task_id=builder, **task("provision", work))
            train: BaseOperator = provision
            for step in steps or [StepOutline(ONLY_STEP, 0)]:
                train = self._add_a_step(step, lease, train, lambda name: task(name, work, "train"), has_a_console)
            collect = CollectOperator(**task("collect", every))
            destroy = DestroyOperator(**task("destroy", every))
            verdict = VerdictOperator(
                source=source,
                asset=asset,
                **task("verdict", every),
            )

            # Inside `with setup >> teardown:`, Airflow would make only `train` wait, since `lease` is a setup itself.
            if SetupTeardownContext.active:
                lease.set_upstream(
                    SetupTeardownContext._context_managed_setup_task or SetupTeardownContext._setup_upstream_of_teardown
                )
            lease >> provision
            train >> collect >> destroy >> verdict
            # Marking a run as failed skips every pending task that is not a teardown.
            collect.as_teardown(setups=provision)
            destroy.as_teardown(setups=[lease, provision], on_failure_fail_dagrun=True)
            verdict.as_teardown(setups=lease, on_failure_fail_dagrun=True)
            # A teardown is skipped with its setup, and a run cancelled before its lease would then count as a success.
            verdict.trigger_rule = TriggerRule.ALL_DONE
            self._add_what_follows(train, verdict, every)

    def _add_a_step(
        self,
        step: StepOutline,
        lease: BaseOperator,
        before: BaseOperator,
        arguments: Callable[[str], dict[str, Any]],
        has_a_console: bool,
    ) -> BaseOperator:
        """Adds a step's tasks after `before`, and returns the last. `arguments` returns those for a task's name."""
        deferrable = conf.getboolean("mayfly", "deferrable", fallback=True)
        own = {"step": step.name, "deferrable": deferrable, **arguments(names.step_task(step.name))}
        # Airflow cannot map within a mapped group, and `lease` refuses such a job.
        if not step.is_a_sweep or next(self.iter_mapped_task_groups(), None):
            before >> (single := TrainOperator(has_a_console=has_a_console, **own))
            return single
        labels = TrialListOperator(step=step.name, **arguments(names.trial_list_task(step.name)))
        each = {"max_active_tis_per_dagrun": step.most_live_tasks, "map_index_template": "{{ task.trial }}"}
        trials = TrialOperator.partial(**own, **each).expand(trial=labels.output)
        sweep = SweepOperator(
            step=step.name,
            trigger_rule=TriggerRule.ALL_DONE,
            **arguments(names.last_task_of(step.name, is_a_sweep=True)),
        )
        lease >> labels
        before >> trials >> sweep
        return sweep

    def _add_what_follows(self, train: BaseOperator, verdict: VerdictOperator, arguments: Mapping[str, Any]) -> None:
        """Adds nothing, since in a job's own DAG the verdict is the last task."""

    def _id_of(self, task: str) -> str:
        return f"{self.group_id}.{task}" if self.prefix_group_id else task

    @contextmanager
    def _hiding_the_defaults(self) -> Iterator[dict[str, Any]]:
        """
        Yields the `default_args` of the DAG and the groups, and keeps Airflow from applying them within the block.

        The DAG's params are hidden too. Templates get them anyway, and a copy for each task doubles the parse time.
        """
        dag, hidden = self.dag, (self.dag.default_args, self.default_args, self.dag.params)
        dag.default_args, self.default_args, dag.params = {}, {}, ParamsDict()
        try:
            yield {**hidden[0], **hidden[1]}
        finally:
            dag.default_args, self.default_args, dag.params = hidden


class MayflyTaskGroup(RunTaskGroup):
    """
    Trains a job inside your own DAG: creates a cluster, trains, stores the results, and destroys the cluster.

    What follows the group starts only after the run has succeeded. A bad job or override fails the group's first task.

    :param group_id: The group's id in the DAG.
    :param job: The name of a job in the project's include/jobs/, the path of a job file, or a `mayfly.Job`. It is not
        templated.
    :param overrides: What `mayfly run --set` takes, as a mapping, and also `resume` and `keep`. It is templated, and it
        or its values may be the results of other tasks.
    :param kwargs: The other arguments of Airflow's `TaskGroup`, except `prefix_group_id`.
    """

    def __init__(
        self,
        group_id: str,
        *,
        job: str | PathLike[str] | InlineJob,
        overrides: Mapping[str, Any] | XComArg | None = None,
        **kwargs: Any,
    ) -> None:
        if not kwargs.pop("prefix_group_id", True):
            raise ValueError("MayflyTaskGroup needs its id in the ids of its tasks. Drop prefix_group_id=False.")
        super().__init__(group_id=group_id, **kwargs)
        usual_name = re.sub(r"^\W+|\.(?=\.)", "", f"{self.dag.dag_id}.{self.group_id}")[:100]
        source = GroupArgument(job, Path(self.dag.fileloc).absolute(), usual_name)
        outline = source.outline()
        # Reading the state takes time, so a group that plainly has no steps does without.
        leases = open_leases() if outline is None or outline.has_steps else []
        steps = steps_for(self.dag.dag_id, str(self.group_id), outline, leases)
        asset = Asset(names.asset_uri(outline.name if outline else source.likely_name))
        # The overrides may choose any target, and Airflow hides a link that has no address.
        self.add_the_tasks(source, asset, overrides, steps=steps, has_a_console=True)

    @property
    def output(self) -> XComArg:
        """The run's result, as in its Asset's event: a dict with `uri`, `metrics`, `run` and more."""
        return self.dag.get_task(self._id_of("output")).output

    def _add_what_follows(self, train: BaseOperator, verdict: VerdictOperator, arguments: Mapping[str, Any]) -> None:
        here: dict[str, Any] = {"dag": self.dag, "task_group": self}
        output = OutputOperator(task_id="output", retries=RETRIES["verdict"], **_RETRY_BACKOFF, **arguments, **here)
        # Without the edge from `train`, Airflow would take it for a last task of the group, beside `output`.
        [train, verdict] >> output
        # A DAG run takes its state from its last tasks, and the user's may succeed or be skipped after a failure.
        watcher = EmptyOperator(task_id="watcher", owner=output.owner, **here).as_teardown(on_failure_fail_dagrun=True)
        watcher.trigger_rule = TriggerRule.ALL_SUCCESS
        verdict >> watcher
