"""The one thing that a run makes on an existing cluster."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from mayfly.errors import LeakError, ProvisionError, UnreachableError
from mayfly.gang.api import API_ERRORS, KubernetesApi, patiently, said_by
from mayfly.lease import RUN_LABEL
from mayfly.targets.remote import wait_until_gone

# What Airflow's identity does in the namespace, as group, resource and verbs. A pod's log and exec are subresources.
_RIGHTS = (
    ("", "namespaces", "create get list delete"),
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


class Namespaces:
    def __init__(self, kubeconfig: Callable[[], dict[str, Any]]) -> None:
        self._api = KubernetesApi(kubeconfig)

    def create(self, name: str, labels: Mapping[str, str]) -> None:
        with _asking(f"to create the namespace {name}"):
            self._api.create([{"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}}])
        if (self._get(name) or {}).get("metadata", {}).get("labels", {}).get(RUN_LABEL) != labels[RUN_LABEL]:
            raise ProvisionError(f"the namespace {name} exists already, and is not this run's.")

    def labelled(self, selector: str) -> dict[str, dict[str, str]]:
        """Their labels, by name."""
        with _asking("for Mayfly's namespaces, which takes the right `list` on namespaces"):
            found = patiently(self._api.items)("/api/v1/namespaces", labelSelector=selector)
        return {each["metadata"]["name"]: each["metadata"]["labels"] for each in found}

    def exists(self, name: str) -> bool:
        return self._get(name) is not None

    def delete(self, name: str) -> None:
        if (namespace := self._get(name)) is None:
            return
        if RUN_LABEL not in namespace["metadata"].get("labels", {}):
            raise LeakError(
                f"The namespace {name} lacks the label {RUN_LABEL}, so it is left alone. Delete it if it is yours."
            )
        if "deletionTimestamp" not in namespace["metadata"]:
            with _asking(f"to delete the namespace {name}"):
                patiently(self._api.unless_missing)("DELETE", f"/api/v1/namespaces/{name}")
        wait_until_gone(f"The namespace {name}", lambda: not self.exists(name))

    def version(self) -> tuple[int, int]:
        with _asking("for its version"):
            told = json.loads(patiently(self._api.request)("GET", "/version"))
        return int(told["major"]), int(told["minor"].rstrip("+"))

    def missing_rights(self, namespace: str) -> list[str]:
        rights = [(group, resource, verb) for group, resource, verbs in _RIGHTS for verb in verbs.split()]
        return [
            f"{verb} {resource}" for group, resource, verb in rights if not self._may(group, resource, verb, namespace)
        ]

    def _may(self, group: str, resource: str, verb: str, namespace: str) -> bool:
        main, _, below = resource.partition("/")
        asked = {"group": group, "resource": main, "subresource": below, "verb": verb}
        asked |= {} if main == "namespaces" else {"namespace": namespace}
        with _asking("what its user may do"):
            path = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"
            answer = self._api.request("POST", path, {"spec": {"resourceAttributes": asked}})
        return bool(json.loads(answer)["status"]["allowed"])

    def _get(self, name: str) -> dict[str, Any] | None:
        with _asking(f"about the namespace {name}"):
            return patiently(self._api.unless_missing)("GET", f"/api/v1/namespaces/{name}")


@contextmanager
def _asking(what: str) -> Iterator[None]:
    try:
        yield
    except API_ERRORS as error:
        raise UnreachableError(f"The cluster was asked {what}, and said: {said_by(error)}") from None
