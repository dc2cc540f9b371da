"""Waits until a placeholder runs on each of the gang's nodes, and says why if that will not happen."""

import logging
import math
import re
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from mayfly.errors import BadImageError, ProvisionError, StockOutError, UnreachableError, is_transient
from mayfly.gang.error_patterns import ScaleUpPolicy
from mayfly.gang.kubernetes import scale_ups
from mayfly.gang.kubernetes.api import KubernetesApi
from mayfly.gang.kubernetes.options import PLACEHOLDERS
from mayfly.gang.kubernetes.pods import GANG_LABEL
from mayfly.gang.kubernetes.rejections import lacks_room, refusal_in
from mayfly.gang.kubernetes.status import containers_of
from mayfly.job.pod_config import TRAIN_CONTAINER

log = logging.getLogger(__name__)

POLL_SECONDS = 2.0

_PULL_FAILURES = {"ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull"}
_NO_SUCH_IMAGE = re.compile(r"not found|manifest unknown|no match for platform|InvalidImageName|NeverPull", re.I)
_PULL_REFUSED = re.compile(
    r"denied|unauthorized|authorization failed|insufficient_scope|forbidden|\b40[13]\b|no basic auth", re.I
)
_SECONDS_FOR_A_FAILING_REGISTRY = 120
_MINUTES_FOR_HALF_A_GANG = 10
_LOGGED_REASONS = {"TriggeredScaleUp", "NotTriggerScaleUp", "Pulling", *scale_ups.FAILURES}
_NO_ROOT = re.compile(r"image will run as root|image has non-numeric user \(([^)]*)\)")
SECONDS_FOR_PODS_TO_LEAVE = 60  # and to free their share of a quota


class RootImageError(ProvisionError):
    """The pod may not run as root, and the kubelet cannot verify that its image has another user."""

    def __init__(self, message: str, user_name: str) -> None:
        super().__init__(message)
        self.user_name = user_name


@dataclass
class NodeWatch:
    """Polls the placeholders and their events while a gang's nodes come up."""

    api: KubernetesApi
    namespace: str
    size: int
    deadline: float
    scale_up_policy: ScaleUpPolicy
    clock: Callable[[], float] = time.time
    unclassified: list[str] = field(default_factory=list)  # the cloud's messages that match no error pattern
    placeholders: str = PLACEHOLDERS  # the name of their Job
    lacks_a_node: bool = False  # at the last poll
    _told: set[str] = field(default_factory=set)
    _failing_since: dict[str, float] = field(default_factory=dict)
    _refusal: str = ""
    _half_since: float | None = None
    _most_held: int = 0
    _quota_is_busy_until: float = -math.inf
    _old_events: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        self._scale_ups = scale_ups.ScaleUps(self.scale_up_policy, self.unclassified)

    def pass_over_old_events(self) -> None:
        """Ignores the events so far, which belong to an earlier wait on this cluster."""
        with suppress(UnreachableError):
            self._old_events = set(map(_identity, self._look()[1]))

    def expect_pods_to_leave(self) -> None:
        self._quota_is_busy_until = self.clock() + SECONDS_FOR_PODS_TO_LEAVE

    def all_ready(self) -> bool:
        """
        Returns whether all nodes are ready, or raises ProvisionError if they never will be.

        A running placeholder proves that its node is ready, has the accelerators, and has the image.
        """
        try:
            pods, events = self._look()
        except UnreachableError as error:
            if is_transient(error) and self.clock() < self.deadline:
                return False
            raise ProvisionError(f"the cluster's API does not answer: {error}") from None
        ready = sum(map(_is_running, pods))
        if ready:
            self.tell(f"Nodes ready: {ready} of {self.size}")
        if ready >= self.size:
            return True
        for pod in pods:
            self._check_containers(pod, events)
        for event in events:
            self._check_event(event, lacks_pods=len(pods) < self.size)
        self.lacks_a_node = bool(waiting := _why_unscheduled(pods))
        if waiting or len(pods) < self.size:  # otherwise the nodes have come despite any failure
            failures = (each.get("message", "") for each in events if each.get("reason") in scale_ups.FAILURES)
            self._scale_ups.judge(failures, self.clock())
        else:
            self._scale_ups.stock_out = None
        if waiting:
            self.tell(f"Waiting for nodes: {waiting}")
        if not (waiting and (held := sum(bool(pod.get("spec", {}).get("nodeName")) for pod in pods))):
            self._half_since = None
        elif self._half_since is None or held > self._most_held:  # a large gang's nodes come one by one
            self._half_since, self._most_held = self.clock(), max(held, self._most_held)
        elif self.clock() > self._half_since + 60 * _MINUTES_FOR_HALF_A_GANG:
            raise StockOutError(
                f"no capacity: {held} of {self.size} nodes stood idle for {_MINUTES_FOR_HALF_A_GANG} minutes, and the "
                f"others did not come. Try again later, or add another placement.\n{waiting}"
            )
        if self.clock() > self.deadline:
            raise self._scale_ups.stock_out or self._timeout(pods, ready)
        return False

    def _look(self) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
        here = f"/api/v1/namespaces/{self.namespace}"
        pods = self.api.items(f"{here}/pods", labelSelector=f"{GANG_LABEL}={self.placeholders}")
        pods = [pod for pod in pods if "deletionTimestamp" not in pod["metadata"]]
        alive = {pod["metadata"]["name"] for pod in pods}  # the others may have been for another pool
        events = [
            each
            for each in self.api.items(f"{here}/events")
            if (about := each["involvedObject"].get("name", "")).startswith(self.placeholders)
            and (about in alive or each.get("reason") not in scale_ups.FAILURES)
        ]
        if elsewhere := self.scale_up_policy.autoscaler_namespace:
            theirs = self.api.items(f"/api/v1/namespaces/{elsewhere}/events", fieldSelector="type=Warning")
            events += [each for each in theirs if each.get("reason") in scale_ups.FAILURES]
        events = [each for each in events if not self._old_events or _identity(each) not in self._old_events]
        return pods, events

    def _check_event(self, event: Mapping[str, Any], *, lacks_pods: bool) -> None:
        reason, message = event.get("reason"), event.get("message", "")
        if reason in _LOGGED_REASONS:
            self.tell(message)
        if reason == "FailedCreate" and lacks_pods:
            self._refusal, error = message, refusal_in(message)
            if error and not (lacks_room(error) and self.clock() < min(self._quota_is_busy_until, self.deadline)):
                raise error
        if reason == "NotTriggerScaleUp":
            self._refusal = message

    def _check_containers(self, pod: Mapping[str, Any], events: Sequence[Mapping[str, Any]]) -> None:
        for container in containers_of(pod):
            waiting = container["state"].get("waiting", {})
            ended = container["state"].get("terminated") or container.get("lastState", {}).get("terminated", {})
            if waiting.get("reason") in _PULL_FAILURES:
                # Between two pulls the status may say only "back-off". The events keep the registry's answer.
                about_it = (each for each in events if each["involvedObject"].get("name") == pod["metadata"]["name"])
                failures = [
                    each["message"] for each in about_it if each.get("message", "").startswith("Failed to pull")
                ]
                self._check_pull(container, (failures or [f"{waiting['reason']}: {waiting.get('message')}"])[-1])
            elif waiting.get("reason") == "CreateContainerConfigError" or _failed_by_itself(ended):
                said = ended.get("message") or waiting.get("message") or f"exit code {ended['exitCode']}"
                cause = f"the container `{container['name']}` cannot start. Check its image and `pod_config`.\n{said}"
                if container["name"] == TRAIN_CONTAINER and (no_root := _NO_ROOT.search(said)):
                    raise RootImageError(cause, no_root[1] or "root")
                raise ProvisionError(cause)

    def _check_pull(self, container: Mapping[str, Any], said: str) -> None:
        failing_for = self.clock() - self._failing_since.setdefault(container["name"], self.clock())
        if _PULL_REFUSED.search(said):
            limit = self.scale_up_policy.seconds_for_a_new_grant
            advice = "Check its name. If it is private, set `registry_auth`, or let the nodes' identity read it."
        elif _NO_SUCH_IMAGE.search(said):
            limit, advice = 0, "Check its name and tag, and that it is built for the nodes' architecture."
        else:
            limit = _SECONDS_FOR_A_FAILING_REGISTRY
            advice = "Check that the nodes reach its registry, private ones by a NAT, and that it does not limit pulls."
        if container["name"] != TRAIN_CONTAINER:
            advice += " It is one of Mayfly's own, for which the placement can name an `image_mirror`."
        if failing_for >= limit or self.clock() > self.deadline:
            raise BadImageError(f"bad image: the nodes cannot pull {container['image']}. {advice}\n{said}")
        self.tell(f"{said} (trying again)")

    def _timeout(self, pods: Sequence[Mapping[str, Any]], ready: int) -> ProvisionError:
        headline = f"only {ready} of {self.size} nodes were ready in time."
        if not pods:
            return ProvisionError(f"{headline} The cluster created no pod. {self._refusal}")
        if not (waiting := _why_unscheduled(pods)):
            return ProvisionError(f"{headline} The others still pull or start: raise `provision_timeout`.")
        said = f"{waiting}\n{self._refusal}".strip()
        return StockOutError(f"no capacity: {headline} {self.scale_up_policy.advice_on_a_timeout}\n{said}")

    def tell(self, message: str) -> None:
        """Logs a message, unless it has been logged before."""
        if message not in self._told:
            self._told.add(message)
            log.info("%s", message)


def _identity(event: Mapping[str, Any]) -> str:
    """Returns a key for one occurrence of an event. An event that happens again gets a new version."""
    return f"{event['metadata']['name']}@{event['metadata']['resourceVersion']}"


def _is_running(pod: Mapping[str, Any]) -> bool:
    return any(each["name"] == TRAIN_CONTAINER and "running" in each["state"] for each in containers_of(pod))


def _failed_by_itself(ended: Mapping[str, Any]) -> bool:
    """Returns whether a container failed other than by a signal, which it gets when its node goes."""
    return ended.get("reason") in {"StartError", "Error"} and ended["exitCode"] <= 128


def _why_unscheduled(pods: Sequence[Mapping[str, Any]]) -> str | None:
    conditions = (condition for pod in pods for condition in pod["status"].get("conditions", []))
    refusals = (each for each in conditions if (each["type"], each["status"]) == ("PodScheduled", "False"))
    return next((re.split(" preemption:| no new claims", each.get("message", ""))[0] for each in refusals), None)
