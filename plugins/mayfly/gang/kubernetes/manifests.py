"""A gang as Kubernetes objects. Nothing here talks to a cluster."""

import base64
import json
from collections.abc import Callable, Mapping
from dataclasses import asdict
from typing import Any

from mayfly.agent import inputs, protocol
from mayfly.gang.kubernetes.options import ACCOUNT, KubernetesObject, PodOptions
from mayfly.gang.kubernetes.pods import GANG_LABEL, PULL_SECRET, Pods, code_key
from mayfly.gang.payload import agent_files, copy_specs, scripts_of
from mayfly.gang.spec import GangSpec
from mayfly.job.pod_config import overlay
from mayfly.transfer.rclone import Remote

# A released `train` finds rank 0 by this label, and fails if it finds several pods.
_OPERATORS_POD = "kubernetes_pod_operator"


class GangManifests:
    """Builds a gang's objects. Rank 0 is a plain pod, which owns a headless Service and a Job with the other ranks."""

    def __init__(
        self, spec: GangSpec, pod_options: PodOptions, fit: Callable[[KubernetesObject], KubernetesObject] = dict
    ) -> None:
        """Takes a `fit` function, which makes a pod meet the namespace's rules."""
        self.spec, self.pod_options, self._fit = spec, pod_options, fit
        self.pods = Pods(spec, pod_options)
        self.name = self.pods.name

    def shared_objects(self, docker_config: str | None) -> list[KubernetesObject]:
        """Returns the objects that the placeholders and every attempt's gang share."""
        account = self._object("v1", "ServiceAccount", self.pods.account)
        account["metadata"]["annotations"] = dict(self.pod_options.account_annotations)
        # In a shared namespace, an account that the job names is the user's own. Other runs may be using it.
        is_the_users = self.pod_options.tenant and self.pods.account != self.pod_options.own_name(ACCOUNT)
        objects = [*self.pod_options.cluster_objects, *([] if is_the_users else [account])]
        if docker_config:
            secret = self._secret(self.pod_options.own_name(PULL_SECRET), {".dockerconfigjson": docker_config})
            objects.append(secret | {"type": "kubernetes.io/dockerconfigjson"})
        return objects

    def placeholder(self) -> KubernetesObject:
        return self._fit(self.pods.placeholder())

    def placeholders(self, seconds: int) -> KubernetesObject:
        """
        Returns the Job of the placeholders. They end after `seconds`, so that the nodes go even if no gang ever comes.
        """
        spec = {
            "parallelism": self.spec.job.num_nodes,
            "completions": self.spec.job.num_nodes,
            "activeDeadlineSeconds": max(1, seconds),
            "backoffLimit": 1000,  # a spot node may go while another is awaited
            "template": self.placeholder(),
        }
        return self._object("batch/v1", "Job", self.pod_options.placeholders, spec=spec)

    def prerequisites(self, secrets: Mapping[str, str], remote: Remote | None) -> list[KubernetesObject]:
        """Returns what must exist before the pods: the status store, code, scripts, secrets and permissions."""
        name = self.name
        code = {code_key(path): text for path, text in agent_files().items()}
        rbac = "rbac.authorization.k8s.io"
        only_the_status_store = {"apiGroups": [""], "resources": ["configmaps"], "resourceNames": [name]}
        storage = (
            [self._secret(f"{name}-storage", {protocol.REMOTE.name: json.dumps(asdict(remote))})] if remote else []
        )
        return [
            self._object("v1", "ConfigMap", name),
            self._object("v1", "ConfigMap", f"{name}-code", data=code, immutable=True),
            self._object("v1", "ConfigMap", f"{name}-scripts", data=scripts_of(self.spec.job), immutable=True),
            self._secret(name, secrets),
            *storage,
            *self._copy_specs(),
            self._object(f"{rbac}/v1", "Role", name, rules=[only_the_status_store | {"verbs": ["get", "patch"]}]),
            self._object(
                f"{rbac}/v1",
                "RoleBinding",
                name,
                roleRef={"apiGroup": rbac, "kind": "Role", "name": name},
                subjects=[
                    {
                        "kind": "ServiceAccount",
                        "name": self.pods.account,
                        "namespace": self.pod_options.namespace,
                    }
                ],
            ),
        ]

    def leader(self) -> KubernetesObject:
        """Returns the pod of rank 0."""
        name = f"{self.name}-0"
        return dict(overlay(self._fit(self.pods.rank), self._object("v1", "Pod", name, spec={"hostname": name})))

    def owned_by_leader(self, leader_uid: str) -> list[KubernetesObject]:
        service = {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": {GANG_LABEL: self.name}}
        owned = [self._object("v1", "Service", self.name, spec=service)]
        if others := self.spec.job.num_nodes - 1:
            workers = {
                "completionMode": "Indexed",
                "completions": others,
                "parallelism": others,
                # Per index: with a plain limit, one failure would delete the other pods before they had saved.
                "backoffLimitPerIndex": 0,
                "activeDeadlineSeconds": self.pods.seconds_left,  # also for pods that never get a node
                "template": _without_label(self._fit(self.pods.rank), _OPERATORS_POD),
            }
            owned.append(self._object("batch/v1", "Job", f"{self.name}-workers", spec=workers))
        owner = {"apiVersion": "v1", "kind": "Pod", "name": f"{self.name}-0", "uid": leader_uid}
        return [each | {"metadata": each["metadata"] | {"ownerReferences": [owner]}} for each in owned]

    def _copy_specs(self) -> list[KubernetesObject]:
        copies = copy_specs(self.spec, self.pod_options.mounted, self.pod_options.storage_access)
        return [self._secret(f"{self.name}-inputs", {inputs.COPY_SPECS.name: json.dumps(copies)})] if copies else []

    def _secret(self, name: str, values: Mapping[str, str]) -> KubernetesObject:
        encoded = {key: base64.b64encode(value.encode()).decode() for key, value in values.items()}
        return self._object("v1", "Secret", name, data=encoded, immutable=True)

    def _object(self, api_version: str, kind: str, name: str, **body: Any) -> KubernetesObject:
        labels = {**self.pod_options.tenant_labels, GANG_LABEL: self.name}
        metadata = {"name": name, "namespace": self.pod_options.namespace, "labels": labels}
        return {"apiVersion": api_version, "kind": kind, "metadata": metadata, **body}


def _without_label(pod: KubernetesObject, name: str) -> KubernetesObject:
    labels = {key: value for key, value in pod["metadata"]["labels"].items() if key != name}
    return pod | {"metadata": pod["metadata"] | {"labels": labels}}
