"""The pod templates of a rank, and of the placeholder that asks for the same node before it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from mayfly import names
from mayfly.agent import inputs, protocol
from mayfly.gang.environment import sidecar_variables, train_environment
from mayfly.gang.images import PYTHON_IMAGE, RCLONE_IMAGE, SHELL_IMAGE, mirrored
from mayfly.gang.kubernetes.options import ACCOUNT, HostMount, KubernetesObject, PodOptions
from mayfly.gang.payload import agent_files, copies_of, input_name
from mayfly.gang.spec import GangSpec
from mayfly.job import Job
from mayfly.job.pod_config import TRAIN_CONTAINER, overlay, without_init_containers
from mayfly.job.units import megabytes
from mayfly.mount_source import MountSource
from mayfly.records import now
from mayfly.storage.run_storage import layout_of

GANG_LABEL = "mayfly/gang"
_ROLE_LABEL = "mayfly/role"  # tells a step's ranks from its placeholders, which may share a node
SIDECAR_CONTAINER = "mayfly"
OWN_CONTAINERS = ("mayfly-shell", "mayfly-rclone", "mayfly-inputs", SIDECAR_CONTAINER)
PULL_SECRET = "mayfly-registry"
GPU, TPU = "nvidia.com/gpu", "google.com/tpu"
_SECONDS_TO_UPLOAD_WHEN_DELETED = 90
_KEEP_THE_NODE = {"cluster-autoscaler.kubernetes.io/safe-to-evict": "false", "karpenter.sh/do-not-disrupt": "true"}
_OF_ONE_POD = {"name", "generateName", "namespace"}
_SCRATCH: KubernetesObject = {"emptyDir": {}}
_IN_MEMORY: KubernetesObject = {"emptyDir": {"medium": "Memory"}}
# A container's first process gets only the signals that it handles. These two exit at once on SIGTERM.
_IDLE_SIDECAR = "import signal, sys; signal.signal(signal.SIGTERM, lambda *_: sys.exit(143)); signal.pause()"
_IDLE_SCRIPT = (
    'trap "exit 143" TERM; echo `$0 id -u`:`$0 id -g`; $0 cat /etc/passwd 2>&1; echo end; $0 sleep 2147483647 & wait'
)

Volumes = dict[str, KubernetesObject]


def gang_name(spec: GangSpec, pod_options: PodOptions) -> str:
    # Two Airflows give the same name to their runs of one schedule, and may share a namespace.
    return f"gang-{pod_options.step_id or names.digest(pod_options.tenant or spec.run, length=8)}-a{spec.attempt}"


def account_of(job: Job, usual: str = ACCOUNT) -> str:
    return str(job.pod_config.get("spec", {}).get("serviceAccountName", usual))


def code_key(path: str) -> str:
    return path.replace("/", ".")


@dataclass(frozen=True)
class Pods:
    """Builds the pod templates of a gang, with the job's `pod_config` laid over them."""

    spec: GangSpec
    pod_options: PodOptions

    @cached_property
    def name(self) -> str:
        return gang_name(self.spec, self.pod_options)

    @property
    def account(self) -> str:
        return account_of(self.spec.job, self.pod_options.own_name(ACCOUNT))

    @property
    def relays_files(self) -> bool:
        """Whether the storage is a folder that the pods cannot see, so that files go by exec."""
        return not self.spec.job.bucket and not self.pod_options.this_machine

    @property
    def seconds_left(self) -> int:
        return max(1, int((self.spec.limits.deadline - now()).total_seconds()))

    @cached_property
    def copies(self) -> dict[str, MountSource]:
        return copies_of(self.spec.inputs, self.pod_options.mounted)

    def input_name(self, path: str) -> str:
        return input_name(self.spec, path)

    @cached_property
    def rank(self) -> KubernetesObject:
        """The one template of all ranks."""
        volumes: Volumes = {}
        pod_spec = {
            "subdomain": self.name,
            "activeDeadlineSeconds": self.seconds_left,  # the kubelet's backstop, should the sidecar fail to keep it
            "terminationGracePeriodSeconds": self.spec.job.stop_grace_seconds + _SECONDS_TO_UPLOAD_WHEN_DELETED,
            "initContainers": [*self._tool_copiers(volumes), *self._input_preparers(volumes), self._sidecar(volumes)],
            "containers": [self._train_container(volumes)],
        }
        annotated = {"metadata": {"annotations": dict(self.pod_options.rank_annotations)}}
        return self._built(self.name, overlay(annotated, self._template(self.name, pod_spec, volumes)))

    def placeholder(self) -> KubernetesObject:
        """
        Returns the template of the placeholders.

        A placeholder pulls every image and holds the accelerators, but needs none of the gang's objects. It mounts no
        data either, since a bucket that refuses it would pass for a lack of capacity. It takes as much of a node and a
        quota as a rank does, and prints what `user_in` needs to find the image's user.
        """
        volumes: Volumes = {}
        sidecar: KubernetesObject = {"name": SIDECAR_CONTAINER, "image": self._python_image, "restartPolicy": "Always"}
        sidecar |= {"command": ["python3", "-S", "-c", _IDLE_SIDECAR]}
        train = self._train_basics() | {"command": [str(protocol.SHELL), "sh", "-c", _IDLE_SCRIPT, str(protocol.SHELL)]}
        pod_spec = {
            "activeDeadlineSeconds": self.seconds_left,  # which a quota's scope may look at
            "terminationGracePeriodSeconds": 1,
            "initContainers": [*self._tool_copiers(volumes), sidecar],
            "containers": [train | {"volumeMounts": _mounts(volumes, {protocol.TOOLS: _SCRATCH})}],
        }
        group = self.pod_options.placeholders
        return self._built(group, self._template(group, pod_spec, volumes))

    def _built(self, group: str, template: KubernetesObject) -> KubernetesObject:
        """Returns the template after the spec's `build_pod`. That may change all but the pods' names and group."""
        labels = {**self.pod_options.tenant_labels, **self.pod_options.step_labels, GANG_LABEL: group}
        in_its_group = {"metadata": {"labels": labels}}
        as_a_pod = {
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {"name": group, "namespace": self.pod_options.namespace},
        }
        pod = self.spec.build_pod(overlay(overlay(template, in_its_group), as_a_pod))
        metadata = {key: value for key, value in pod["metadata"].items() if key not in _OF_ONE_POD}
        return dict(overlay({"metadata": metadata, "spec": pod["spec"]}, in_its_group))

    def _template(self, group: str, pod_spec: KubernetesObject, volumes: Volumes) -> KubernetesObject:
        job, pod_options = self.spec.job, self.pod_options
        apart = {"labelSelector": {"matchLabels": {GANG_LABEL: group}}, "topologyKey": "kubernetes.io/hostname"}
        spread: KubernetesObject = {"requiredDuringSchedulingIgnoredDuringExecution": [apart]}
        labels = dict(pod_options.pod_labels)
        if pod_options.step_id:  # trials share no node either, so that a lost one ends only one of them
            # All in one term: the scheduler looks at a waiting pod again only if one that left matched all its terms.
            ranks, placeholders = (names.digest(pod_options.step_id, each, length=16) for each in ("ranks", "others"))
            labels[_ROLE_LABEL], spared = (ranks, placeholders) if group == self.name else (placeholders, ranks)
            of_steps = [
                {"key": _ROLE_LABEL, "operator": "Exists"},
                {"key": _ROLE_LABEL, "operator": "NotIn", "values": [spared]},
            ]
            rule = apart | {"labelSelector": {"matchExpressions": of_steps}}
            spread = {"requiredDuringSchedulingIgnoredDuringExecution": [rule]}
        if not pod_options.one_pod_a_node:
            spread = {"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 100, "podAffinityTerm": apart}]}
        affinity: KubernetesObject = {"podAntiAffinity": spread}
        if excluded := sorted({*self.spec.excluded_nodes, *self.spec.cluster.faulty_nodes}):
            others = [{"key": "metadata.name", "operator": "NotIn", "values": [node]} for node in excluded]
            terms = {"nodeSelectorTerms": [{"matchFields": others}]}
            affinity["nodeAffinity"] = {"requiredDuringSchedulingIgnoredDuringExecution": terms}
        template = {
            "metadata": {
                "labels": labels,
                "annotations": {**_KEEP_THE_NODE, **pod_options.pod_annotations},
            },
            "spec": {
                "restartPolicy": "Never",
                "serviceAccountName": self.account,
                "automountServiceAccountToken": False,  # the sidecar alone gets the token
                "enableServiceLinks": False,
                "affinity": affinity,
                "nodeSelector": dict(pod_options.node_selector),
                "tolerations": [
                    {"key": key, "operator": "Exists"} for key in (*self._accelerators, *pod_options.tolerated_taints)
                ],
                "imagePullSecrets": [{"name": pod_options.own_name(PULL_SECRET)}]
                if job.registry_auth and not pod_options.this_machine
                else [],
                "volumes": [{"name": name, **source} for name, source in volumes.items()],
                **pod_spec,
            },
        }
        # An entry of `pod_config` for one of our containers that this pod lacks would become one without an image.
        absent = set(OWN_CONTAINERS) - {each["name"] for each in pod_spec["initContainers"]}
        config = without_init_containers(job.pod_config, absent)
        return dict(overlay(template, config))

    @property
    def _python_image(self) -> str:
        machine = self.pod_options.this_machine
        return machine.sidecar_image if machine else mirrored(PYTHON_IMAGE, self.pod_options.image_mirror)

    def _tool_copiers(self, volumes: Volumes) -> list[KubernetesObject]:
        """Returns the init containers that copy busybox and rclone into the pod."""
        if self.pod_options.this_machine:
            return []
        tools = {"shell": (SHELL_IMAGE, "/bin/busybox"), "rclone": (RCLONE_IMAGE, "/usr/local/bin/rclone")}
        mounts = _mounts(volumes, {protocol.TOOLS: _SCRATCH})
        return [
            {
                "name": f"mayfly-{name}",
                "image": mirrored(image, self.pod_options.image_mirror),
                "command": ["cp", path, f"{protocol.TOOLS}/"],
            }
            | {"volumeMounts": mounts}
            for name, (image, path) in tools.items()
        ]

    def _input_preparers(self, volumes: Volumes) -> list[KubernetesObject]:
        """Returns the init container that creates the mount points of the copied `file_mounts`, if there are any."""
        if not self.copies:
            return []
        machine = self.pod_options.this_machine
        kinds = [
            f"{self.input_name(path)}={'file' if each.is_file else 'folder'}" for path, each in self.copies.items()
        ]
        own = self._shared_volumes() | self._copy_volumes()
        container = {
            "name": "mayfly-inputs",
            "image": self._python_image,
            "command": self.pod_options.agent_command("inputs", *kinds),
            "env": _env({"PYTHONPATH": str(protocol.CODE)}),
            "terminationMessagePolicy": "FallbackToLogsOnError",
            "volumeMounts": _mounts(volumes, own, machine.sidecar_mounts if machine else ()),
        }
        return [container]

    def _copy_volumes(self) -> dict[Path, KubernetesObject]:
        return {inputs.INPUTS / self.input_name(path): _SCRATCH for path in self.copies}

    def _input_mounts(self, volumes: Volumes) -> list[KubernetesObject]:
        mounts = []
        for path in self.spec.inputs:
            name = f"mayfly-{self.input_name(path)}"
            volumes[name] = self.pod_options.mounted.get(path, _SCRATCH)
            part = {"subPath": inputs.DATA} if path in self.copies else {}
            mounts.append({"name": name, "mountPath": path, "readOnly": True, **part})
        return mounts

    @property
    def _accelerators(self) -> dict[str, str]:
        job = self.spec.job
        counts = {GPU: job.gpus_per_node, TPU: 0 if self.pod_options.this_machine else job.tpus_per_node}
        return {resource: str(count) for resource, count in counts.items() if count}

    def _train_basics(self) -> KubernetesObject:
        job, requests = self.spec.job, {}
        if job.cpus:
            requests["cpu"] = f"{round(min(job.cpus, self.pod_options.most_cpus) * 1000)}m"
        if job.memory:
            requests["memory"] = f"{int(min(megabytes(job.memory), self.pod_options.most_megabytes))}Mi"
        resources = {kind: each for kind, each in {"requests": requests, "limits": self._accelerators}.items() if each}
        image = self.pod_options.train_image
        return {
            "name": TRAIN_CONTAINER,
            "image": image if self.pod_options.this_machine else self.spec.pinned(image),
            "resources": resources,
        }

    def _train_container(self, volumes: Volumes) -> KubernetesObject:
        job, machine = self.spec.job, self.pod_options.this_machine
        plain = {**self.pod_options.train_env, **train_environment(self.spec, self._addresses)}
        secret = [{"name": key, "valueFrom": {"secretKeyRef": {"name": self.name, "key": key}}} for key in job.secrets]
        # The default of 64 MB is too small for a DataLoader's workers and for NCCL. Unlimited, it grows with the node.
        limit = {"sizeLimit": f"{megabytes(job.shm_size)}Mi"} if job.shm_size else {}
        own = {
            protocol.SCRIPTS: {"configMap": {"name": f"{self.name}-scripts"}},
            Path("/dev/shm"): {"emptyDir": {"medium": "Memory", **limit}},
        }
        from_node = [*machine.train_mounts, HostMount(machine.shell, str(protocol.SHELL))] if machine else []
        return self._train_basics() | {
            "command": [str(protocol.SHELL), "sh", f"{protocol.CODE}/mayfly/agent/entrypoint.sh"],
            "workingDir": str(protocol.WORKDIR),
            "env": [*_env({name: value for name, value in plain.items() if name not in job.secrets}), *secret],
            "volumeMounts": _mounts(volumes, self._shared_volumes() | own, from_node) + self._input_mounts(volumes),
        }

    def _sidecar(self, volumes: Volumes) -> KubernetesObject:
        spec, machine = self.spec, self.pod_options.this_machine
        location = "" if self.relays_files else layout_of(spec).root
        seconds = self.pod_options.start_timeout_seconds, self.pod_options.quiet_heartbeat_seconds
        env = sidecar_variables(spec, location, *seconds, simulates_gpus=bool(machine and not machine.has_gpus))
        env |= {"TMPDIR": str(protocol.SCRATCH)}
        env |= {"PYTHONPATH": str(protocol.CODE), "MAYFLY_BOARD": self.name, "MASTER_ADDR": self._addresses[0]}
        api_access = [
            {"serviceAccountToken": {"path": "token"}},
            {"configMap": {"name": "kube-root-ca.crt"}},
            {"downwardAPI": {"items": [{"path": "namespace", "fieldRef": {"fieldPath": "metadata.namespace"}}]}},
        ]
        own: dict[Path, KubernetesObject] = {
            protocol.SCRATCH: _IN_MEMORY,
            protocol.INBOX: _SCRATCH,
            protocol.SECRETS: {"secret": {"secretName": self.name}},
            protocol.API_ACCESS: {"projected": {"sources": api_access}},
        }
        from_node = [*machine.sidecar_mounts, HostMount(machine.rclone, str(protocol.RCLONE))] if machine else []
        if spec.job.bucket:
            own[protocol.REMOTE.parent] = {"secret": {"secretName": f"{self.name}-storage"}}
        elif machine:
            from_node.append(HostMount(layout_of(spec).root, str(protocol.STORAGE), writable=True))
            from_node += [
                HostMount(root, root) for root in sorted({each.root for each in self.copies.values() if each.root})
            ]
        for path in (
            self.pod_options.mounted if machine else ()
        ):  # so that the sidecar can tell metrics that came with an input from new ones
            place = inputs.INPUTS / self.input_name(path) / Path(path).name
            from_node.append(HostMount(spec.inputs[path].location, str(place)))
        if self.copies:
            own |= self._copy_volumes() | {inputs.COPY_SPECS.parent: {"secret": {"secretName": f"{self.name}-inputs"}}}
        return {
            "name": SIDECAR_CONTAINER,
            "image": self._python_image,
            "restartPolicy": "Always",  # makes this init container a sidecar
            "command": self.pod_options.agent_command("sidecar"),
            "env": [*_env(env), {"name": "MAYFLY_NODE_IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}],
            "terminationMessagePolicy": "FallbackToLogsOnError",
            "volumeMounts": _mounts(volumes, self._shared_volumes() | own, from_node),
        }

    def _shared_volumes(self) -> dict[Path, KubernetesObject]:
        items = [{"key": code_key(path), "path": f"mayfly/{path}"} for path in agent_files()]
        scratch = [protocol.RESULTS, protocol.WORKDIR]
        scratch += [] if self.pod_options.this_machine else [protocol.TOOLS]
        code = {"configMap": {"name": f"{self.name}-code", "items": items}}
        return {protocol.CODE: code, protocol.CONTROL: _IN_MEMORY} | dict.fromkeys(scratch, _SCRATCH)

    @property
    def _addresses(self) -> list[str]:
        """The DNS names of the ranks, in order. An Indexed Job's pods are named after it."""
        hosts = [f"{self.name}-0", *(f"{self.name}-workers-{index}" for index in range(self.spec.job.num_nodes - 1))]
        return [f"{host}.{self.name}.{self.pod_options.namespace}.svc" for host in hosts]


def _env(variables: Mapping[str, str]) -> list[KubernetesObject]:
    # Kubernetes would expand $(NAME), and turn $$ into $.
    return [{"name": name, "value": value.replace("$", "$$")} for name, value in variables.items()]


def _mounts(
    volumes: Volumes, own: Mapping[Path, KubernetesObject], from_node: Sequence[HostMount] = ()
) -> list[KubernetesObject]:
    """Returns a container's mounts, and adds their volumes to `volumes` under names that `pod_config` will not pick."""
    mounts: list[KubernetesObject] = []
    for path, source in own.items():
        volumes[f"mayfly-{path.name}"] = source
        mounts.append({"name": f"mayfly-{path.name}", "mountPath": str(path)})
    for mount in from_node:
        name = f"node-{names.digest(mount.on_node, length=8)}"
        volumes[name] = {"hostPath": {"path": mount.on_node}}
        mounts.append({"name": name, "mountPath": mount.in_pod, "readOnly": not mount.writable})
    return mounts
