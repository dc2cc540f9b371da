"""Asks the autoscaler for all of a gang's nodes at once, by a ProvisioningRequest, so that none waits for another."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from mayfly import names
from mayfly.errors import ProvisionError, StockOutError
from mayfly.gang.error_patterns import diagnose
from mayfly.gang.kubernetes.api import KubernetesApi
from mayfly.gang.kubernetes.manifests import GangManifests
from mayfly.gang.kubernetes.options import STEP_LABEL, KubernetesObject, PodOptions
from mayfly.gang.kubernetes.placeholders import Placeholders

log = logging.getLogger(__name__)

_GROUP = "autoscaling.x-k8s.io"
_SHORTEST_RUN, _LONGEST_RUN = 600, 7 * 86400  # the bounds of a queued node's lifetime, in seconds
_SECONDS_FOR_OLD_NODES = 60  # for the remaining nodes to take the placeholders of a restart
_SECONDS_BETWEEN_REQUESTS = 60
_WAITING = ("NotProvisioned", "NotAccepted", "")


@dataclass(frozen=True)
class NodeRequests:
    """A client for the ProvisioningRequests of one step or trial, which has one at a time."""

    api: KubernetesApi
    pod_options: PodOptions

    def current(self) -> KubernetesObject | None:
        live = (each for each in self.api.items(self._path) if "deletionTimestamp" not in each["metadata"])
        own = (each for each in live if each["metadata"].get("labels", {}).get(STEP_LABEL) == self.pod_options.step_id)
        return next(own, None)

    def submit(self, name: str, template: KubernetesObject, count: int, seconds: int) -> None:
        metadata: KubernetesObject = {"name": name, "namespace": self.pod_options.namespace}
        metadata |= {"labels": self.pod_options.step_labels} if self.pod_options.step_id else {}
        checked = {"labels": {"cloud.google.com/apply-warden-policies": "true"}}  # so it is changed as pods are
        spec = {
            "provisioningClassName": self.pod_options.provisioning_class,
            "parameters": {"maxRunDurationSeconds": str(min(max(seconds, _SHORTEST_RUN), _LONGEST_RUN))},
            "podSets": [{"count": count, "podTemplateRef": {"name": name}}],
        }
        self.api.create(
            [
                {"apiVersion": "v1", "kind": "PodTemplate", "metadata": metadata | checked, "template": template},
                {"apiVersion": f"{_GROUP}/v1", "kind": "ProvisioningRequest", "metadata": metadata, "spec": spec},
            ]
        )

    def withdraw(self) -> None:
        if request := self.current():
            self.api.unless_missing("DELETE", f"{self._path}/{request['metadata']['name']}")

    def for_its_nodes(self, request: KubernetesObject | None) -> PodOptions:
        """Returns the pod options with which pods run on the nodes of this request."""
        if not request:
            return self.pod_options
        annotations = {
            f"{_GROUP}/consume-provisioning-request": request["metadata"]["name"],
            f"{_GROUP}/provisioning-class-name": str(self.pod_options.provisioning_class),
        }
        return replace(self.pod_options, pod_annotations=annotations)

    @property
    def _path(self) -> str:
        return f"/apis/{_GROUP}/v1/namespaces/{self.pod_options.namespace}/provisioningrequests"


@dataclass
class QueuedNodes:
    """
    Waits for a gang's nodes in the cloud's queue.

    A restart reuses the nodes if they are all still there. Otherwise it releases the rest, and queues again.
    """

    requests: NodeRequests
    manifests: GangManifests
    placeholders_with: Callable[[PodOptions], Placeholders]
    outlasts_a_refusal: bool = False  # whether to queue again after a refusal for lack of capacity

    def __post_init__(self) -> None:
        self._placeholders = self.placeholders_with(self.requests.pod_options)
        self._watch = self._placeholders.watch
        self._granted: str | None = None
        self._may_be_spent = self.manifests.spec.has_had_attempts
        self._spent_at = self._next_request_at = 0.0
        self._said = ""

    def are_ready(self) -> bool:
        """
        Returns whether all nodes are ready, and queues for them if need be.

        Raises ProvisionError if they never will be.
        """
        if not (request := self.requests.current()):
            if self._watch.clock() >= self._next_request_at:
                self._queue()
            return False
        conditions = {each["type"]: each for each in request.get("status", {}).get("conditions", [])}
        holds = {kind for kind, each in conditions.items() if each["status"] == "True"}
        if "Failed" in holds:
            self._take_a_refusal(self._failure(_text(conditions["Failed"])))
            return False
        if "Provisioned" not in holds:
            self._keep_waiting(conditions.get("Provisioned", {}))
            return False
        if self._granted != request["metadata"]["name"]:
            self._granted, self._spent_at = request["metadata"]["name"], self._watch.clock() + _SECONDS_FOR_OLD_NODES
            self._placeholders = self.placeholders_with(self.requests.for_its_nodes(request))
        if "CapacityRevoked" not in holds and self._placeholders.are_ready():
            return True
        may_be_spent = self._may_be_spent or "BookingExpired" in holds
        is_late = may_be_spent and self._watch.lacks_a_node and self._watch.clock() > self._spent_at
        if is_late or "CapacityRevoked" in holds:
            log.info("Not all of the gang's nodes are left. Letting the others go.")
            self._placeholders.client.evict_placeholders()
            self.requests.withdraw()
        return False

    def _queue(self) -> None:
        size, name = (
            self.manifests.spec.job.num_nodes,
            f"nodes-{names.digest(self._watch.clock(), self.requests.pod_options.step_id, length=8)}",
        )
        self.requests.submit(name, self.manifests.placeholder(), size, self.manifests.pods.seconds_left)
        self._may_be_spent = False
        log.info("Queued for %d nodes. They come together, and none bills until then.", size)

    def _take_a_refusal(self, error: ProvisionError) -> None:
        self._next_request_at = self._watch.clock() + _SECONDS_BETWEEN_REQUESTS
        has_time = self._next_request_at < self._watch.deadline
        if not (self.outlasts_a_refusal and has_time and isinstance(error, StockOutError)):
            raise error
        self._watch.tell(f"{error}\nQueueing again.")
        self.requests.withdraw()

    def _keep_waiting(self, condition: Mapping[str, str]) -> None:
        self._may_be_spent = False
        if condition.get("reason", "") not in _WAITING:
            self._said = _text(condition)
            if (error := diagnose(self._watch.scale_up_policy.error_patterns, self._said)) and not isinstance(
                error, StockOutError
            ):
                raise error
            self._watch.tell(f"Waiting in the queue: {self._said}")
        if self._watch.clock() > self._watch.deadline:
            advice = self._watch.scale_up_policy.advice_on_a_timeout
            raise StockOutError(f"no capacity: the queue gave no nodes in time. {advice}\n{self._said}".strip())

    def _failure(self, said: str) -> ProvisionError:
        if error := diagnose(self._watch.scale_up_policy.error_patterns, said):
            return error
        self._watch.unclassified.append(said)
        return StockOutError(f"no capacity: the queue has refused the nodes. Try again later, or elsewhere.\n{said}")


def _text(condition: Mapping[str, str]) -> str:
    return f"{condition.get('reason')}: {condition.get('message')}"
