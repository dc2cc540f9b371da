"""Finds and deletes the objects that runs have created in a namespace which others use too."""

from collections.abc import Callable, Iterator
from typing import Any

from mayfly.gang.kubernetes.api import KubernetesApi, retry_api
from mayfly.gang.kubernetes.options import TENANT_LABEL, KubernetesObject
from mayfly.targets.common.helpers import wait_until_gone
from mayfly.targets.common.namespaces import RIGHTS_OF_A_GANG, asking, is_stuck

_RBAC = "rbac.authorization.k8s.io"
# Every kind that a gang creates, by its API group. Jobs are deleted first, or they would replace their pods.
_KINDS = (
    ("batch", "jobs"),
    *(("", kind) for kind in ("pods", "services", "secrets", "configmaps", "serviceaccounts")),
    (_RBAC, "rolebindings"),
    (_RBAC, "roles"),
)
RIGHTS_TO_CLEAN_UP = tuple((group, kind, "list delete") for group, kind in _KINDS)
RIGHTS = (*RIGHTS_OF_A_GANG, *RIGHTS_TO_CLEAN_UP)


class SharedNamespace:
    """
    A client for a namespace that Mayfly did not create. It touches only objects with `TENANT_LABEL`.

    :param kubeconfig: A function that builds the cluster's kubeconfig.
    :param name: The namespace's name.
    """

    def __init__(self, kubeconfig: Callable[[], dict[str, Any]], name: str) -> None:
        self._api, self._name = KubernetesApi(kubeconfig), name

    def exists(self, tenant: str) -> bool:
        """Returns whether any of a run's objects is left."""
        return any(self._objects(f"{TENANT_LABEL}={tenant}"))

    def delete(self, tenant: str) -> None:
        """Deletes a run's objects, and waits until they are gone."""
        wait_until_gone(f"An object of {tenant} in the namespace {self._name}", lambda: not self.begin_delete(tenant))

    def begin_delete(self, tenant: str) -> bool:
        """Asks the cluster to delete a run's objects, and returns whether there were any."""
        has_found_any = False
        for path, found in self._objects(f"{TENANT_LABEL}={tenant}"):
            has_found_any = True
            if "deletionTimestamp" not in found["metadata"]:
                with asking(f"to delete {path}"):
                    retry_api(self._api.unless_missing)("DELETE", path, {"propagationPolicy": "Background"})
        return has_found_any

    def labelled(self, selector: str) -> dict[str, dict[str, str]]:
        """Returns the labels of the runs whose objects match a selector, by the name of their cluster."""
        labels = (found["metadata"]["labels"] for _, found in self._objects(f"{TENANT_LABEL},{selector}"))
        return {each[TENANT_LABEL]: each for each in labels}

    def _objects(self, selector: str) -> Iterator[tuple[str, KubernetesObject]]:
        """Yields the matching objects with their paths. A deleted pod on a dead node holds nothing, and is left out."""
        for group, kind in _KINDS:
            path = f"/{f'apis/{group}' if group else 'api'}/v1/namespaces/{self._name}/{kind}"
            with asking(f"for the {kind} in the namespace {self._name}"):
                items = retry_api(self._api.items)(path, labelSelector=selector)
            for each in items:
                if kind != "pods" or not is_stuck(each):
                    yield f"{path}/{each['metadata']['name']}", each
