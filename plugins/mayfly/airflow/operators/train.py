"""
The `train` task: launches the gang, restarts it when needed, and succeeds only on proof from every rank.

It is also the task of each named step and trial. The operator is a KubernetesPodOperator, which builds every rank's
pod. The work is in `mayfly.lifecycle.step.reconcile`, and for a named step in `mayfly.lifecycle.pipeline.advance`.
"""

from __future__ import annotations

import json
import logging
from collections.abc import Collection
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from airflow.providers.cncf.kubernetes.hooks.kubernetes import KubernetesHook
from airflow.providers.cncf.kubernetes.operators.pod import KubernetesPodOperator
from airflow.providers.cncf.kubernetes.pod_generator import PodGenerator, make_safe_label_value
from airflow.sdk import Context
from airflow.sdk.exceptions import AirflowFailException
from airflow.triggers.base import BaseTrigger
from kubernetes.client import ApiClient

from mayfly import alerts
from mayfly.airflow.links import ConsoleLink, RunLink
from mayfly.airflow.task_context import (
    ENDED_STATES,
    alert_on_refused_login,
    current_lease,
    resolve_secrets,
    states_of_trials,
    with_connections,
)
from mayfly.causes import describe
from mayfly.errors import MayflyError, StateError
from mayfly.job.pod_config import TRAIN_CONTAINER
from mayfly.job.steps import ONLY_STEP
from mayfly.lease import Lease
from mayfly.lifecycle import phases
from mayfly.lifecycle.runtime import Runtime
from mayfly.names import StepKey
from mayfly.state import heartbeats, session
from mayfly.state.leases import LeaseStore
from mayfly.util import files

if TYPE_CHECKING:
    from mayfly.gang.base import Gang
    from mayfly.gang.kubernetes.options import KubernetesObject
    from mayfly.gang.watch import AttemptResult
    from mayfly.lifecycle.pipeline.advance import Task
    from mayfly.lifecycle.step.reconcile import Follow

log = logging.getLogger(__name__)

_GOT_SIGTERM = "the task got SIGTERM, so the gang was stopped."
_SECONDS_FOR_NODES_AT_HAND = 8  # a longer wait is left to the triggerer


class _OfflineHook(KubernetesHook):
    """A hook that contacts no cluster. The standard one would load the one in ~/.kube/config, only to set a label."""

    @property
    def is_in_cluster(self) -> bool:
        return False


class TrainOperator(KubernetesPodOperator):
    """
    Runs `reconcile`, and defers to the triggerer while a gang trains. A restart uses up none of the task's retries.

    :param step: The named step that it runs. The lease says whether the run has any.
    :param has_a_console: Whether the run's target may have a page for its gangs, which the task then links to.
    """

    def __init__(self, *, step: str = ONLY_STEP, has_a_console: bool = False, **kwargs: Any) -> None:
        super().__init__(
            kubernetes_conn_id=None, base_container_name=TRAIN_CONTAINER, random_name_suffix=False, **kwargs
        )
        self.operator_extra_links = (RunLink(), ConsoleLink()) if has_a_console else (RunLink(),)
        self.step = step
        self.page: str | None = None
        self._runtime: Runtime | None = None

    @cached_property
    def hook(self) -> KubernetesHook:
        return _OfflineHook(conn_id=None)

    def _get_ti_pod_labels(  # type: ignore[override]
        self, context: Context | None = None, include_try_number: bool = True
    ) -> dict[str, str]:
        # The base class reduces a name without Latin letters to "-" and a hash, which is not a valid label.
        labels = KubernetesPodOperator._get_ti_pod_labels(context, include_try_number)
        labels["task_id"] = make_safe_label_value(self.task_id)  # also for the placeholders that `provision` asks for
        return {key: value.lstrip("-") for key, value in labels.items()}

    def build_pod(self, context: Context, pod: KubernetesObject) -> KubernetesObject:
        """Returns the pod with Airflow's labels, this task's pod arguments and the site's `pod_mutation_hook`."""
        # Set only now, after Airflow has rendered templates: a {{ in the user's text must stay as it is.
        self.full_pod_spec = PodGenerator.deserialize_model_dict(pod)
        try:
            return dict(ApiClient().sanitize_for_serialization(self.build_pod_request_obj(context)))
        except Exception as error:
            advice = "Check the `pod_mutation_hook` of this Airflow, and the job's `pod_config`."
            raise MayflyError(f"Airflow could not build the pods: {describe(error)}\n{advice}") from error

    def execute(self, context: Context) -> None:
        files.ensure_a_temporary_folder()
        lease = current_lease(context)
        if (key := self._key_in(lease, context)) is None:
            log.warning("This step was added to the job after the run had begun, so it is no part of this run.")
            return
        with session.on(run := str(key)), alert_on_refused_login(run), heartbeats.beating(run):
            RunLink().show_now(context)
            if not key.step:
                phases.begin(run, "train")
            self._reconcile(run, context)

    def trigger_reentry(self, context: Context, event: Any, run: str | None = None) -> None:
        """Goes on after a deferral. `run` is what the task waited for, which an earlier release did not store."""
        from mayfly.airflow.trigger import result_in

        run = run or event["run"]
        if not isinstance(event, dict) or event.get("run") != run:
            # SQLite gives a deleted trigger's id to the next one, whose task then gets the first one's late event.
            log.info("Airflow has resumed this task with another trigger's event, so it looks for itself.")
            event = {"waited": True}
        self.page = event.get("page")
        result = None if event.get("waited") else result_in(event)
        files.ensure_a_temporary_folder()
        try:
            with session.on(run), alert_on_refused_login(run), heartbeats.beating(run):
                self._reconcile(run, context, result, event.get("unreachable"))
        except StateError:
            self._wait_if_the_state_is_down(run, was_queued=bool(event.get("waited") and StepKey.parse(run).step))
            raise

    def _key_in(self, lease: Lease, context: Context) -> StepKey | None:
        """Returns the key of this task's work, or None if the run has no such step."""
        if not lease.steps:
            return StepKey(lease.run) if self.step == ONLY_STEP else None
        if self.step not in lease.steps:
            return None
        is_a_sweep = lease.job.step_named(self.step).matrix
        return StepKey(lease.run, self.step, max(0, context["ti"].map_index or 0) if is_a_sweep else None)

    def on_kill(self) -> None:
        self._killed = True
        if self._runtime:
            self._runtime.stop(_GOT_SIGTERM)

    def _reconcile(
        self, run: str, context: Context, result: AttemptResult | None = None, trigger_failure: str | None = None
    ) -> None:
        from mayfly.airflow.trigger import GangTrigger
        from mayfly.lifecycle.pipeline.advance import Queued, advance
        from mayfly.lifecycle.step.reconcile import Failed, Waiting, reconcile

        self._runtime = runtime = Runtime(
            build_pod=partial(self.build_pod, context),
            secrets=partial(resolve_secrets, context=context),
            patience=_SECONDS_FOR_NODES_AT_HAND if self.deferrable and not trigger_failure else None,
        )
        key, follow = StepKey.parse(run), partial(self._follow, trigger_failure)
        if self._killed:
            runtime.stop(_GOT_SIGTERM)
        with with_connections(context):
            if key.step:
                state = advance(key, runtime, self._task(key, context, follow), result)
            else:
                state = reconcile(run, runtime, result, follow)
            if isinstance(state, Queued):
                self._defer(run, self._step_trigger(key, context))
        if isinstance(state, Waiting):
            self._defer(run, GangTrigger(run))
        elif isinstance(state, Failed):
            raise AirflowFailException(state.message) from (
                None if isinstance(state.error, MayflyError) else state.error
            )

    def _task(self, key: StepKey, context: Context, follow: Follow) -> Task:
        from mayfly.lifecycle.pipeline.advance import Task

        ti = context["ti"]

        def those_in(states: Collection[str], trials: Collection[int]) -> list[int]:
            return [trial for trial, state in states_of_trials(ti, ti, trials).items() if state in states]

        alert, may_retry = partial(alerts.notify_no_room, key.run), ti.try_number <= ti.max_tries
        abandoned, starting = partial(those_in, ENDED_STATES), partial(those_in, {"queued", "running"})
        return Task(follow=follow, may_retry=may_retry, alert=alert, abandoned=abandoned, starting=starting)

    def _step_trigger(self, key: StepKey, context: Context) -> BaseTrigger:
        """Returns the trigger for a step that waits. If it may wait for nodes, that gets a sample placeholder."""
        from mayfly.airflow.step_trigger import StepTrigger
        from mayfly.gang.kubernetes.gang import PodGang
        from mayfly.lifecycle.step.lookup import current_gang

        lease = LeaseStore().get_step(key)
        pods: list[KubernetesObject] = []

        def build_pod(pod: KubernetesObject) -> KubernetesObject:
            pods[:] = pod, self.build_pod(context, pod)
            return pods[1]

        if lease.started and lease.ready_cluster:
            gang = current_gang(lease, Runtime(build_pod=build_pod))
            if isinstance(gang, PodGang):
                gang.manifests.placeholder()
        return StepTrigger(str(key), json.dumps(pods) if pods else None)

    def _follow(self, trigger_failure: str | None, gang: Gang[Any], runtime: Runtime) -> AttemptResult | None:
        """Watches the gang on this worker and returns the attempt's result. Returns None to defer to the triggerer."""
        from mayfly.lifecycle.step.reconcile import poll

        self.page = gang.page
        if self.deferrable and not trigger_failure:
            return None
        watch = gang.watch()
        watch.on_idle_gpus = partial(alerts.notify_idle_gpus, str(gang.spec.step_key))
        result = watch.poll()
        was_an_outage = bool(trigger_failure and not watch.has_answered)
        if trigger_failure and not was_an_outage:
            log.warning(
                "The triggerer cannot watch the gang, so this task keeps its worker: %s\n"
                "Give the triggerer the workers' identity, files and settings.",
                trigger_failure,
            )
        return result or poll(watch, runtime, until=lambda: was_an_outage and watch.has_answered)

    def _wait_if_the_state_is_down(self, run: str, *, was_queued: bool) -> None:
        """Defers again while the state is down. No clean-up could begin meanwhile, so failing would gain nothing."""
        from mayfly.airflow.step_trigger import StepTrigger
        from mayfly.airflow.trigger import GangTrigger

        try:
            LeaseStore().get(run)
        except StateError as error:
            log.warning("%s\nThe run waits for it.", error)
            self._defer(run, StepTrigger(run) if was_queued else GangTrigger(run))

    def _defer(self, run: str, trigger: BaseTrigger) -> None:
        if self._runtime:
            self._runtime.raise_if_stopped()
        self.defer(trigger=trigger, method_name="trigger_reentry", kwargs={"run": run})


class TrialOperator(TrainOperator):
    """
    The task of a sweep's trials, of which Airflow maps one instance for each.

    :param trial: The trial's label in Airflow. Its number is the map index.
    """

    is_a_trial = True
    operator_extra_links = (RunLink(), ConsoleLink())  # a mapped task has only the links of its class

    def __init__(self, *, trial: str, **kwargs: Any) -> None:
        super().__init__(has_a_console=True, **kwargs)
        self.trial = trial
