"""Creates, finds and deletes a run's namespace, which is all that a run adds to an existing cluster."""

import json
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime, timedelta
from typing import Any

from mayfly.cluster import RUN_LABEL
from mayfly.errors import LeakError, ProvisionError, UnreachableError
from mayfly.gang.kubernetes.api import KubernetesApi, retry_api
from mayfly.records import now
from mayfly.targets.common.helpers import wait_until_gone

log = logging.getLogger(__name__)

Right = tuple[str, str, str]  # an API group, a resource and verbs

# What Airflow's identity does in the namespace. A pod's log and exec are subresources.
RIGHTS_OF_A_GANG = (
    ("", "pods", "create get list delete"),
    ("", "pods/log", "get"),
    ("", "pods/exec", "create get"),
    ("", "configmaps", "create get patch"),
    ("", "secrets", "create"),
    ("", "services", "create"),
    ("", "serviceaccounts", "create"),
    ("", "events", "list"),
    ("batch", "jobs", "create delete"),
    ("rbac.authorization.k8s.io", "roles", "create"),
    ("rbac.authorization.k8s.io", "rolebindings", "create"),
)
RIGHTS = (("", "namespaces", "create get list delete"), *RIGHTS_OF_A_GANG)
# Each is a group, a resource, a verb, the namespace if it is not the run's, and what is lost without the permission.
_OPTIONAL_RIGHTS = (
    ("", "resourcequotas", "list", "", "the pods get none of the requests that a quota may demand"),
    ("", "limitranges", "list", "", "the pods are not fitted to a LimitRange"),
    ("coordination.k8s.io", "leases", "get", "kube-node-lease", "a node that comes back stays unused for up to 90 s"),
)
_TIME_FOR_A_POD, _TIME_FOR_A_NAMESPACE = timedelta(minutes=1), timedelta(minutes=4)


class Namespaces:
    """
    A client for Mayfly's namespaces on one cluster, and for the user's permissions there.

    :param kubeconfig: A function that builds the cluster's kubeconfig.
    """

    def __init__(self, kubeconfig: Callable[[], dict[str, Any]]) -> None:
        self._api = KubernetesApi(kubeconfig)

    def create(self, name: str, labels: Mapping[str, str]) -> None:
        with asking(f"to create the namespace {name}"):
            self._api.create([{"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}}])
        if (self._get(name) or {}).get("metadata", {}).get("labels", {}).get(RUN_LABEL) != labels[RUN_LABEL]:
            raise ProvisionError(f"the namespace {name} exists already, and is not this run's.")

    def labelled(self, selector: str) -> dict[str, dict[str, str]]:
        """Returns the labels of the namespaces that match a selector, by the namespace's name."""
        with asking("for Mayfly's namespaces, which takes the right `list` on namespaces"):
            found = retry_api(self._api.items)("/api/v1/namespaces", labelSelector=selector)
        return {
            each["metadata"]["name"]: each["metadata"]["labels"] for each in found if not self._is_stuck_empty(each)
        }

    def exists(self, name: str) -> bool:
        """
        Returns whether a namespace exists.

        One that is empty but stuck in Terminating counts as gone, since it holds nothing that bills.
        """
        if (namespace := self._get(name)) is None:
            return False
        if not self._is_stuck_empty(namespace):
            return True
        said = " ".join(each.get("message", "") for each in _true_conditions(namespace).values())
        log.warning(
            "The namespace %s is deleted and runs no pod, but Kubernetes keeps it Terminating. Tell the cluster's "
            "administrator. %s",
            name,
            said or "It gives no reason.",
        )
        return False

    def _is_stuck_empty(self, namespace: Mapping[str, Any]) -> bool:
        name = namespace["metadata"]["name"]
        # Any aggregated API that is down, such as metrics-server, fails the discovery for every namespace.
        is_blocked = "NamespaceDeletionDiscoveryFailure" in _true_conditions(namespace)
        if not (is_blocked or _is_overdue(namespace, _TIME_FOR_A_NAMESPACE)):
            return False
        with asking(f"for the pods in {name}"):
            return not any(map(_may_be_running, retry_api(self._api.items)(f"/api/v1/namespaces/{name}/pods")))

    def delete(self, name: str) -> None:
        if self.begin_delete(name):
            wait_until_gone(f"The namespace {name}", lambda: not self.exists(name))

    def begin_delete(self, name: str) -> bool:
        """Asks the cluster to delete a namespace, and returns whether there was one."""
        if (namespace := self._get(name)) is None:
            return False
        if RUN_LABEL not in namespace["metadata"].get("labels", {}):
            raise LeakError(
                f"The namespace {name} lacks the label {RUN_LABEL}, so it is left alone. Delete it if it is yours."
            )
        if "deletionTimestamp" not in namespace["metadata"]:
            with asking(f"to delete the namespace {name}"):
                retry_api(self._api.unless_missing)("DELETE", f"/api/v1/namespaces/{name}")
        return True

    def version(self) -> tuple[int, int]:
        with asking("for its version"):
            told = json.loads(retry_api(self._api.request)("GET", "/version"))
        return int(told["major"]), int(told["minor"].rstrip("+"))

    def missing_rights(self, namespace: str, needed: Iterable[Right] = RIGHTS) -> list[str]:
        rights = dict.fromkeys((group, resource, verb) for group, resource, verbs in needed for verb in verbs.split())
        return [
            f"{verb} {resource}" for group, resource, verb in rights if not self._may(group, resource, verb, namespace)
        ]

    def missing_optional_rights(self, namespace: str) -> dict[str, str]:
        """Returns the optional permissions that the user lacks, each with what is lost without it."""
        return {
            f"{verb} {resource}": loss
            for group, resource, verb, elsewhere, loss in _OPTIONAL_RIGHTS
            if not self._may(group, resource, verb, elsewhere or namespace)
        }

    def _may(self, group: str, resource: str, verb: str, namespace: str) -> bool:
        main, _, below = resource.partition("/")
        asked = {"group": group, "resource": main, "subresource": below, "verb": verb}
        asked |= {} if main == "namespaces" else {"namespace": namespace}
        with asking("what its user may do"):
            path = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"
            answer = self._api.request("POST", path, {"spec": {"resourceAttributes": asked}})
        return bool(json.loads(answer)["status"]["allowed"])

    def _get(self, name: str) -> dict[str, Any] | None:
        with asking(f"about the namespace {name}"):
            return retry_api(self._api.unless_missing)("GET", f"/api/v1/namespaces/{name}")


def _true_conditions(namespace: Mapping[str, Any]) -> dict[str, Any]:
    return {each["type"]: each for each in namespace["status"].get("conditions", []) if each["status"] == "True"}


def _is_overdue(deleted: Mapping[str, Any], by: timedelta) -> bool:
    """Returns whether an object is past its `deletionTimestamp` by this much. A pod's includes its grace period."""
    due = deleted["metadata"].get("deletionTimestamp")
    return bool(due and now() > datetime.fromisoformat(due) + by)


def is_stuck(pod: Mapping[str, Any]) -> bool:
    """Returns whether a deleted pod runs nothing, but stays because its node is dead or a finalizer holds it."""
    return _is_overdue(pod, _TIME_FOR_A_POD) and not _may_be_running(pod)


def _may_be_running(pod: Mapping[str, Any]) -> bool:
    """
    Returns whether a pod may still be running.

    No kubelet ever confirms the end of a pod on a dead node, but Kubernetes marks such a pod as not ready.
    """
    is_ready = any((each["type"], each["status"]) == ("Ready", "True") for each in pod["status"].get("conditions", []))
    return pod["status"].get("phase") not in {"Succeeded", "Failed"} and (
        is_ready or not _is_overdue(pod, _TIME_FOR_A_POD)
    )


@contextmanager
def asking(what: str) -> Iterator[None]:
    try:
        yield
    except UnreachableError as error:
        raise UnreachableError(f"The cluster was asked {what}, and said: {error}") from None
