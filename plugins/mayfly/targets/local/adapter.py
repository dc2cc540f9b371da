"""The `local` target's options, plan, program, access and checks."""

import json
import os
import shutil
import ssl
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Any

import psutil
from pydantic import AfterValidator

from mayfly import settings
from mayfly.cluster import Cluster
from mayfly.errors import MachineError, ProvisionError, StockOutError, UnreachableError
from mayfly.gang.error_patterns import ErrorPattern
from mayfly.gang.kubernetes.options import HostMount, KubernetesObject, PodOptions, ThisMachine
from mayfly.gang.kubernetes.pods import GPU
from mayfly.gang.spec import GangSpec
from mayfly.job import Job, Placement
from mayfly.job.model import PlacementOptions
from mayfly.job.mounts import overlap
from mayfly.job.units import Price, megabytes, size_text
from mayfly.job.values import JobPath
from mayfly.mount_source import MountSource
from mayfly.targets.base import (
    Admin,
    ClusterSpec,
    ListedCluster,
    Overhead,
    PlacementError,
    PlacementPlan,
    Program,
    Traits,
    owner_host,
    this_host,
)
from mayfly.targets.common.kubernetes import ClusterAccess, PodTarget
from mayfly.targets.local import gpus, machine
from mayfly.targets.local.cluster import host
from mayfly.targets.local.cluster.spec import HOST_LOOPBACK, IMAGE, MAX_NODES, LocalCluster, gpu_request, layer_on_node
from mayfly.targets.local.interpreter import Interpreter
from mayfly.toolchain import BUSYBOX, CLUSTER_TOOLS, CUDA_PYTHON, RCLONE, TRAINING_PYTHON, Tool

_SYSTEM_FOLDERS = ("/usr", "/lib", "/lib64", "/etc/alternatives", "/etc/ld.so.cache")
_CERTIFICATES = "/etc/ssl/certs/ca-certificates.crt"
_DRIVER_TOOLS = "/mayfly/nvidia"
TRAITS = Traits(
    overhead=Overhead(start=timedelta(seconds=20), save=timedelta(seconds=45), destroy=timedelta(seconds=15)),
    account_keys=("home", "where"),
    pulls_images=False,
    error_patterns=[ErrorPattern(StockOutError, gpus.ALL_IN_USE, "Wait for those runs, which `mayfly ls` may show.")],
)


def _check_python(python: Path) -> Path:
    if not python.is_file() or not os.access(python, os.X_OK):
        raise ValueError(f"{python} is not a program. Give the path of an interpreter, such as ../../.venv/bin/python.")
    return python


class LocalOptions(PlacementOptions):
    """The keys of a `local` placement. docs/guides/local.md describes them."""

    python: Annotated[JobPath, AfterValidator(_check_python)] | None = None
    host_tools: bool = True
    gpus: bool = False
    usd_per_hour: Price | None = None


class LocalPlan(PlacementPlan):
    """The plan of a job at a `local` placement."""

    def admit(self) -> Placement:
        if self.job.num_nodes > MAX_NODES:
            raise PlacementError(f"`local` runs at most {MAX_NODES} nodes, not {self.job.num_nodes}.", "num_nodes")
        if _options(self.placement).gpus and self.job.tpus_per_node:
            raise PlacementError("it is for NVIDIA's GPUs, and the job asks for TPUs. Drop it.", "gpus")
        python = _options(self.placement).python
        borrowed = str(Path(python).parent.parent if python else settings.cache())
        for path in self.job.file_mounts:
            if overlap(path, [borrowed]):
                problem = f"pods on `local` have their Python in {borrowed}. Choose another path."
                raise PlacementError(problem, "file_mounts", path)
        return self.placement

    def price_per_hour(self) -> float:
        return _options(self.placement).usd_per_hour or 0.0

    def resources(self) -> list[str]:
        nodes = f"{self.job.num_nodes} node{'s' if self.job.num_nodes > 1 else ''}"
        return [f"mayfly:local:Cluster: Kubernetes on this machine, {nodes}"]

    def notes(self) -> list[str]:
        notes = [self._note_on_gpus()]
        if (self.job.cpus or 0) > _most_cpus() or (self.job.memory and megabytes(self.job.memory) > _most_megabytes()):
            half = f"{_most_cpus():g} cores and {size_text(_most_megabytes() << 20)}"
            notes.append(f"`cpus` and `memory` are cut to half of this machine, {half}. Nothing enforces them here.")
        if self.job.image:
            python = (
                _options(self.placement).python
                or f"a Python with {'CUDA' if _options(self.placement).gpus else 'CPU'} PyTorch"
            )
            notes.append(f"`local` ignores the image {self.job.image}. The pods get {python} instead.")
        return notes

    def _note_on_gpus(self) -> str:
        if _options(self.placement).gpus:
            problem = _why_too_few_gpus(self.job)
            return (
                f"A run is refused here: {problem}"
                if problem
                else f"Training is on this machine's {_names_of_the_gpus()}."
            )
        note = "Training is on CPU."
        if self.job.gpus_per_node:
            note += f" The nodes only simulate {self.job.accelerators}."
            note += " So `min_gpu_utilization` has no effect." * bool(self.job.min_gpu_utilization)
        if names := _names_of_the_gpus():
            also = " and the job `accelerators: GPU:1`" * (not self.job.gpus_per_node)
            note += f" To train on this machine's {names}, give the placement `gpus: true`{also}."
        return note

    def why_not_mounted(self, source: MountSource) -> str | None:
        if source.bucket:
            return "`local` mounts only folders and files"
        return f"a mount would break the link {source.stray_link}" if source.stray_link else None

    def room_for_copies(self) -> tuple[int, str]:
        on_disk = next(folder for folder in (settings.home(), *settings.home().parents) if folder.exists())
        share = shutil.disk_usage(on_disk).free // self.job.num_nodes
        return min(super().room_for_copies(), (share, f"{size_text(share)} of this machine's free disk"))

    def resolve_account(self) -> dict[str, str]:
        return this_host()


class LocalProgram(Program):
    """Supplies the inputs of include/pulumi_programs/local.py."""

    def objection(self, job: Job) -> str | None:
        return _why_too_few_gpus(job) if _options(self.cluster.placement).gpus else None

    def inputs(self, spec: ClusterSpec) -> dict[str, Any]:
        trainer, sidecar = _trainer(self.cluster.placement), _sidecar()
        shared = [*[spec.job.storage] * (not spec.job.bucket), RCLONE.path(), *trainer.folders, *sidecar.folders]
        shared += [each.location for each in LocalPlan(spec.job, self.cluster.placement).mounted(spec.inputs).values()]
        shared += _nvidia_smi(self.cluster.placement)
        return {
            "name": self.cluster.name,
            "folder": str(_folder(self.cluster)),
            "labels": spec.labels,
            "nodes": spec.job.num_nodes,
            "gpus_per_node": spec.job.gpus_per_node,
            "real_gpus": _options(self.cluster.placement).gpus,
            "shared_folders": [str(path) for path in shared],
            "writable_layers": [str(trainer.prefix)] if trainer.prefix in trainer.folders else [],
        }


class LocalAccess(ClusterAccess):
    """Reads a local cluster's kubeconfig, and mounts this machine's programs into its pods."""

    def kubeconfig(self) -> dict[str, Any]:
        _require_this_machine(self.cluster)
        if not host.is_running(_folder(self.cluster)) or not (_folder(self.cluster) / "kubeconfig").exists():
            raise ProvisionError(f"The local cluster {self.cluster.name} is not running. Start the job again.")
        return dict(json.loads((_folder(self.cluster) / "kubeconfig").read_text()))

    def namespace(self) -> str:
        return "default"

    def pod_options(self, spec: GangSpec) -> PodOptions:
        trainer, sidecar = _trainer(self.cluster.placement), _sidecar()
        system = [HostMount(path, path) for path in _SYSTEM_FOLDERS if Path(path).exists()]
        search_path = [str(trainer.prefix / "bin")]
        mounts = [
            HostMount(layer_on_node(0), str(folder), writable=True) if folder == trainer.prefix else _as_is(folder)
            for folder in trainer.folders
        ]
        if _options(self.cluster.placement).host_tools:
            search_path += ["/usr/local/bin", "/usr/bin"]
            mounts += [HostMount(bash, "/bin/bash")] if (bash := shutil.which("bash", path=os.defpath)) else []
        env = {"HOME": "/root", "LANG": "C.UTF-8"}
        if has_gpus := _options(self.cluster.placement).gpus and bool(spec.job.gpus_per_node):
            env["NVIDIA_VISIBLE_DEVICES"] = gpu_request(spec.job.gpus_per_node)
            search_path.insert(1, _DRIVER_TOOLS)
            mounts += [HostMount(each, f"{_DRIVER_TOOLS}/nvidia-smi") for each in _nvidia_smi(self.cluster.placement)]
        else:
            env["CUDA_VISIBLE_DEVICES"] = ""
        env["PATH"] = ":".join([*search_path, "/bin"])
        # The nodes share this machine's cores.
        env["OMP_NUM_THREADS"] = str(
            max(1, (os.cpu_count() or 1) // (spec.job.num_nodes * (spec.job.gpus_per_node or 1)))
        )
        if certificates := ssl.get_default_verify_paths().cafile or (Path(_CERTIFICATES).exists() and _CERTIFICATES):
            system.append(HostMount(certificates, _CERTIFICATES))
            env |= dict.fromkeys(["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "PIP_CERT"], _CERTIFICATES)
        return PodOptions(
            namespace=self.namespace(),
            train_image=IMAGE,
            train_env=env,
            this_machine=ThisMachine(
                train_mounts=[*system, *mounts],
                sidecar_image=IMAGE,
                sidecar_python=str(sidecar.binary),
                sidecar_mounts=[*system, *map(_as_is, sidecar.folders)],
                shell=str(BUSYBOX.path()),
                rclone=str(RCLONE.path()),
                loopback=HOST_LOOPBACK,
                has_gpus=has_gpus,
            ),
            tolerated_taints=[GPU] if spec.step and not spec.job.gpus_per_node else [],  # all steps share the nodes
            start_timeout_seconds=180,
            most_cpus=_most_cpus(),
            most_megabytes=_most_megabytes(),
            mounted={
                path: {"hostPath": {"path": each.location, "type": "File" if each.is_file else "Directory"}}
                for path, each in LocalPlan(spec.job, self.cluster.placement).mounted(spec.inputs).items()
            },
        )

    def machine_check(self) -> Callable[[KubernetesObject], bool]:
        return lambda node: host.has_lost_node(_folder(self.cluster), node["metadata"]["name"])

    def discard_node(self, node: str) -> None:
        with suppress(ProvisionError):
            host.kill_node(_folder(self.cluster), node)


class LocalAdmin(Admin):
    """Checks that this machine can run a local cluster, and lists the programs that it needs."""

    def check_machine(self) -> None:
        machine.check()

    def tools(self, placement: Placement) -> Sequence[Tool]:
        is_refused = _options(placement).gpus and not _names_of_the_gpus()  # which is worth no download
        return CLUSTER_TOOLS if _options(placement).python or is_refused else (*CLUSTER_TOOLS, _usual_python(placement))


class LocalTarget(PodTarget):
    """Runs each job on a new Kubernetes on this machine. Its pods use the machine's programs in place of an image."""

    name = "local"
    options = LocalOptions
    traits = TRAITS
    admin = LocalAdmin()

    def plan(self, job: Job, placement: Placement) -> LocalPlan:
        return LocalPlan(job, placement)

    def program(self, cluster: Cluster) -> LocalProgram:
        return LocalProgram(cluster)

    def access(self, cluster: Cluster) -> LocalAccess:
        return LocalAccess(cluster)

    def exists(self, cluster: Cluster) -> bool:
        _require_this_machine(cluster)
        # The folder goes last, after every process.
        return _folder(cluster).exists()

    def delete(self, cluster: Cluster) -> None:
        host.remove(_folder(cluster))

    def inventory(self, provider_data: Mapping[str, str], installation: str) -> list[ListedCluster]:
        placement = Placement(target=self.name)
        return [
            ListedCluster(
                Cluster(name=folder.name, placement=placement, provider_data=dict(provider_data)), _labels_in(folder)
            )
            for folder in settings.home().glob("clusters/*")
        ]


def _require_this_machine(cluster: Cluster) -> None:
    if where := owner_host(cluster.provider_data):
        raise UnreachableError(f"The local cluster {cluster.name} is on {where}, and can be reached only there.")


def _options(placement: Placement) -> LocalOptions:
    """
    Returns the options without validation. They were validated for the lease, and a destroy must not fail on them.
    """
    return LocalOptions.model_construct(**placement.options)


def _most_cpus() -> float:
    """
    Returns the most CPUs that a script may request, which is half of this machine.

    Each node advertises the whole machine. Half leaves room for the sidecar, and lets a large job be tried locally.
    """
    return (os.cpu_count() or 1) / 2


def _most_megabytes() -> int:
    return psutil.virtual_memory().total >> 21


def _folder(cluster: Cluster) -> Path:
    return settings.home() / "clusters" / cluster.name


def _labels_in(folder: Path) -> dict[str, str]:
    try:
        return LocalCluster.load(str(folder)).labels
    except (OSError, ValueError, TypeError):  # it is being made or removed, or is no cluster
        return {}


def _trainer(placement: Placement) -> Interpreter:
    return Interpreter.at(Path(_options(placement).python or _usual_python(placement).path()))


def _usual_python(placement: Placement) -> Tool:
    return CUDA_PYTHON if _options(placement).gpus else TRAINING_PYTHON


def _nvidia_smi(placement: Placement) -> list[str]:
    """Returns the path of this machine's `nvidia-smi`, if the pods get it."""
    return [os.path.realpath(found)] if _options(placement).gpus and (found := shutil.which("nvidia-smi")) else []


def _names_of_the_gpus() -> str:
    """Returns the kinds of this machine's GPUs in words, or nothing if it has none."""
    with suppress(MachineError):
        return " and ".join(dict.fromkeys(each.name for each in gpus.installed()))
    return ""


def _why_too_few_gpus(job: Job) -> str | None:
    if not job.gpus_per_node:
        return "`gpus: true` gives each node the job's `accelerators`, and it has none. Add `accelerators: GPU:1`."
    try:
        has, needs = len(gpus.installed()), job.num_nodes * job.gpus_per_node
    except MachineError as error:
        return f"`gpus: true` needs a GPU, and {error}. Drop it to train on the CPU."
    advice = "Lower `num_nodes` or `accelerators`, or drop `gpus: true` to train on the CPU."
    return (
        f"the job needs {needs} GPUs, {job.gpus_per_node} for each node, and this machine has {has}. {advice}"
        if has < needs
        else None
    )


def _sidecar() -> Interpreter:
    return Interpreter.at(Path(sys.executable).resolve())


def _as_is(folder: Path) -> HostMount:
    return HostMount(str(folder), str(folder))


TARGET = LocalTarget()
