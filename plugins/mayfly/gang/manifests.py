"""A lease as Kubernetes objects. Nothing here talks to a cluster."""

import base64
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mayfly
from mayfly import names
from mayfly.gang.environment import train_environment
from mayfly.gang.pod import protocol
from mayfly.gang.support import HostMount, PodSupport
from mayfly.lease import Lease
from mayfly.storage.run_files import layout_of

Manifest = dict[str, Any]

GANG_LABEL = "mayfly/gang"
TRAIN_CONTAINER = "train"
SIDECAR_CONTAINER = "mayfly"
GPU = "nvidia.com/gpu"
POD_CODE = (
    "errors.py",
    "storage/layout.py",
    "storage/rclone.py",
    "storage/upload.py",
    "gang/pod/board.py",
    "gang/pod/output.py",
    "gang/pod/pack.py",
    "gang/pod/protocol.py",
    "gang/pod/sidecar.py",
    "gang/pod/entrypoint.sh",
)
_SECONDS_TO_SAVE_WHEN_DELETED = 120


def gang_name(lease: Lease) -> str:
    return f"gang-{names.digest(lease.run, length=8)}-a{lease.attempt}"


@dataclass(frozen=True)
class GangManifests:
    """Rank 0 is a plain pod, for KubernetesPodOperator. It owns a headless Service and a Job with the other ranks."""

    lease: Lease
    support: PodSupport

    @property
    def name(self) -> str:
        return gang_name(self.lease)

    def prerequisites(self, secrets: Mapping[str, str]) -> list[Manifest]:
        job, package = self.lease.job, Path(mayfly.__file__).parent
        code = {_key(path): (package / path).read_text() for path in POD_CODE}
        scripts = {step: text for step, text in {"setup": job.setup, "run": job.run}.items() if text}
        encoded = {name: base64.b64encode(value.encode()).decode() for name, value in secrets.items()}
        rbac = "rbac.authorization.k8s.io"
        only_the_board = {"apiGroups": [""], "resources": ["configmaps"], "resourceNames": [self.name]}
        return [
            self._object("v1", "ConfigMap"),
            self._object("v1", "ConfigMap", "-code", data=code, immutable=True),
            self._object("v1", "ConfigMap", "-scripts", data=scripts, immutable=True),
            self._object("v1", "Secret", data=encoded, immutable=True),
            self._object("v1", "ServiceAccount"),
            self._object(f"{rbac}/v1", "Role", rules=[only_the_board | {"verbs": ["get", "patch"]}]),
            self._object(
                f"{rbac}/v1",
                "RoleBinding",
                roleRef={"apiGroup": rbac, "kind": "Role", "name": self.name},
                subjects=[{"kind": "ServiceAccount", "name": self.name, "namespace": self.support.namespace}],
            ),
        ]

    def leader(self) -> Manifest:
        return self._object("v1", "Pod", "-0", spec=self._pod_spec() | {"hostname": f"{self.name}-0"})

    def owned_by_leader(self, leader_uid: str) -> list[Manifest]:
        service = {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": self._labels}
        owned = [self._object("v1", "Service", spec=service)]
        if others := self.lease.job.num_nodes - 1:
            workers = {
                "completionMode": "Indexed",
                "completions": others,
                "parallelism": others,
                # Per index: with a plain limit, one failure would delete the other pods before they had saved.
                "backoffLimitPerIndex": 0,
                "template": {"metadata": {"labels": self._labels}, "spec": self._pod_spec()},
            }
            owned.append(self._object("batch/v1", "Job", "-workers", spec=workers))
        owner = {"apiVersion": "v1", "kind": "Pod", "name": f"{self.name}-0", "uid": leader_uid}
        return [each | {"metadata": each["metadata"] | {"ownerReferences": [owner]}} for each in owned]

    @property
    def _labels(self) -> dict[str, str]:
        return {GANG_LABEL: self.name}

    def _object(self, api_version: str, kind: str, suffix: str = "", **body: Any) -> Manifest:
        metadata = {"name": self.name + suffix, "namespace": self.support.namespace, "labels": self._labels}
        return {"apiVersion": api_version, "kind": kind, "metadata": metadata, **body}

    def _pod_spec(self) -> Manifest:
        volumes: dict[str, Manifest] = {}
        train, sidecar = self._train_container(volumes), self._sidecar(volumes)
        one_a_node = {"labelSelector": {"matchLabels": self._labels}, "topologyKey": "kubernetes.io/hostname"}
        return {
            "restartPolicy": "Never",
            "subdomain": self.name,
            "serviceAccountName": self.name,
            "automountServiceAccountToken": False,  # the sidecar alone gets the token
            "enableServiceLinks": False,
            "terminationGracePeriodSeconds": _SECONDS_TO_SAVE_WHEN_DELETED,
            "affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [one_a_node]}},
            "tolerations": [{"key": GPU, "operator": "Exists"}] if self.lease.job.accelerators else [],
            "initContainers": [sidecar],
            "containers": [train],
            "volumes": [{"name": name, **source} for name, source in volumes.items()],
        }

    def _train_container(self, volumes: dict[str, Manifest]) -> Manifest:
        job, support = self.lease.job, self.support
        plain = {**support.train_env, **train_environment(self.lease, self._master_address)}
        secret = [{"name": key, "valueFrom": {"secretKeyRef": {"name": self.name, "key": key}}} for key in job.secrets]
        own = {
            protocol.SCRIPTS: {"configMap": {"name": f"{self.name}-scripts"}},
            # The default of 64 MB is too small for a DataLoader's workers and for NCCL. This grows with the node.
            Path("/dev/shm"): {"emptyDir": {"medium": "Memory"}},
        }
        from_node = [*support.train_mounts, HostMount(support.shell_on_node, str(protocol.SHELL))]
        return {
            "name": TRAIN_CONTAINER,
            "image": support.train_image,
            "command": [str(protocol.SHELL), "sh", f"{protocol.CODE}/mayfly/gang/pod/entrypoint.sh"],
            "workingDir": str(protocol.WORKDIR),
            "env": [*_env({name: value for name, value in plain.items() if name not in job.secrets}), *secret],
            "resources": {"limits": {GPU: str(job.gpus_per_node)}} if job.accelerators else {},
            "volumeMounts": _mounts(volumes, self._shared_volumes() | own, from_node),
        }

    def _sidecar(self, volumes: dict[str, Manifest]) -> Manifest:
        lease, support = self.lease, self.support
        env = {
            "PYTHONPATH": str(protocol.CODE),
            "MAYFLY_BOARD": self.name,
            "MAYFLY_ATTEMPT": str(lease.attempt),
            "MAYFLY_LOCATION": layout_of(lease).root,
            "MAYFLY_WORKDIR_SHA256": lease.workdir_sha256 or "",
            "NNODES": str(lease.job.num_nodes),
            "MASTER_ADDR": self._master_address,
        }
        api_access = [
            {"serviceAccountToken": {"path": "token"}},
            {"configMap": {"name": "kube-root-ca.crt"}},
            {"downwardAPI": {"items": [{"path": "namespace", "fieldRef": {"fieldPath": "metadata.namespace"}}]}},
        ]
        own: dict[Path, Manifest] = {
            protocol.SECRETS: {"secret": {"secretName": self.name}},
            protocol.API_ACCESS: {"projected": {"sources": api_access}},
        }
        from_node = [
            *support.sidecar_mounts,
            HostMount(support.rclone_on_node, str(protocol.RCLONE)),
            HostMount(layout_of(lease).root, str(protocol.STORAGE), writable=True),
        ]
        return {
            "name": SIDECAR_CONTAINER,
            "image": support.sidecar_image,
            "restartPolicy": "Always",  # makes this init container a sidecar
            "command": support.sidecar_command("sidecar"),
            "env": _env(env),
            "terminationMessagePolicy": "FallbackToLogsOnError",
            "volumeMounts": _mounts(volumes, self._shared_volumes() | own, from_node),
        }

    def _shared_volumes(self) -> dict[Path, Manifest]:
        items = [{"key": _key(path), "path": f"mayfly/{path}"} for path in POD_CODE]
        scratch: Manifest = {"emptyDir": {}}
        code = {"configMap": {"name": f"{self.name}-code", "items": items}}
        return {protocol.CODE: code, protocol.CONTROL: scratch, protocol.RESULTS: scratch, protocol.WORKDIR: scratch}

    @property
    def _master_address(self) -> str:
        return f"{self.name}-0.{self.name}.{self.support.namespace}.svc"


def _key(path: str) -> str:
    return path.replace("/", ".")


def _env(variables: Mapping[str, str]) -> list[Manifest]:
    # Kubernetes would expand $(NAME), and turn $$ into $.
    return [{"name": name, "value": value.replace("$", "$$")} for name, value in variables.items()]


def _mounts(
    volumes: dict[str, Manifest], own: Mapping[Path, Manifest], from_node: Sequence[HostMount]
) -> list[Manifest]:
    """A container's mounts. Their volumes are added to `volumes`."""
    mounts: list[Manifest] = []
    for path, source in own.items():
        volumes[path.name] = source
        mounts.append({"name": path.name, "mountPath": str(path)})
    for mount in from_node:
        name = f"node-{names.digest(mount.on_node, length=8)}"
        volumes[name] = {"hostPath": {"path": mount.on_node}}
        mounts.append({"name": name, "mountPath": mount.in_pod, "readOnly": not mount.writable})
    return mounts
