"""
`mayfly kubeconfig`, `token` and `exec`: access to a live run's cluster.

kubectl runs `token` to renew the kubeconfig's credential, and `exec` runs kubectl with that kubeconfig.
"""

import json
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import yaml

from mayfly import settings
from mayfly.agent import protocol
from mayfly.cli.live import check_rank, cluster_named, connections_of
from mayfly.cli.steps import Selection
from mayfly.cluster import Cluster
from mayfly.errors import BadInputError, MayflyError, UnreachableError
from mayfly.job.pod_config import TRAIN_CONTAINER
from mayfly.lease import Lease
from mayfly.lifecycle.step.lookup import gang_spec
from mayfly.targets.common.kubernetes import PodTarget
from mayfly.targets.registry import target_of
from mayfly.toolchain import KUBECTL
from mayfly.util import files

_EXEC_API = "client.authentication.k8s.io/v1"
# Gives the command the script's environment. Without a command, it starts the image's bash, or else Mayfly's shell.
_LAUNCHER = f"""export NODE_RANK=$0 PET_NODE_RANK=$0
if [ -d /usr/local/nvidia/lib64 ]; then
  export LD_LIBRARY_PATH=${{LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}}/usr/local/nvidia/lib64 PATH=$PATH:/usr/local/nvidia/bin
fi
[ $# = 0 ] || exec "$@"
command -v bash >/dev/null && exec bash
exec {protocol.SHELL} sh"""


def print_kubeconfig(run: str) -> None:
    lease, cluster = cluster_named(run)
    with connections_of(lease):
        print(_kubeconfig(lease, cluster), end="")


def print_token(run: str) -> None:
    lease, cluster = cluster_named(run)
    if not (credential := _target_of(cluster).access(cluster).exec_credential()):
        raise BadInputError(f"The kubeconfig of {lease.run} needs no token. Use `mayfly kubeconfig`.")
    with connections_of(lease):
        print(json.dumps({"apiVersion": _EXEC_API, "kind": "ExecCredential", "status": credential()}))


def exec_in(run: str, rank: int, command: Sequence[str], selection: Selection) -> int:
    """Runs a command in a rank's training container, and returns the command's exit code."""
    lease, cluster = cluster_named(run)
    check_rank(lease := selection.of(lease), rank)
    with connections_of(lease):
        pod, kubeconfig = _running_pod(lease, rank), _kubeconfig(lease, cluster)
    flags = ["--stdin", *["--tty"] * (sys.stdin.isatty() and sys.stdout.isatty()), f"--container={TRAIN_CONTAINER}"]
    launch = [str(protocol.SHELL), "sh", "-c", _LAUNCHER, str(rank), *command]
    kubectl = KUBECTL.install()["kubectl"]
    settings.keep_loopback_off_the_proxy()
    for number in (signal.SIGTERM, signal.SIGHUP):  # so that the credentials file is deleted
        signal.signal(number, signal.default_int_handler)
    files.ensure_a_temporary_folder()
    home = settings.private_home()
    with tempfile.TemporaryDirectory(prefix="exec-", dir=home if files.has_room(home) else None) as scratch:
        Path(scratch, "config").write_text(kubeconfig)
        own = [f"--kubeconfig={scratch}/config", f"--cache-dir={scratch}"]
        return subprocess.run([kubectl, *own, "exec", *flags, pod, "--", *launch]).returncode


def _target_of(cluster: Cluster) -> PodTarget:
    if not isinstance(target := target_of(cluster.placement), PodTarget):
        raise BadInputError(f"A run on `{target.name}` has no Kubernetes to reach. `mayfly logs` shows its output.")
    return target


def _running_pod(lease: Lease, rank: int) -> str:

    if not (cluster := lease.ready_cluster) or "train" not in lease.phases:
        raise MayflyError(
            f"{lease.step_key.title} has no pods yet. `mayfly kubeconfig {lease.run}` reaches its cluster."
        )
    if lease.step_key.step and lease.closed and not lease.kept_until:
        raise MayflyError(f"{lease.step_key.title} has ended, and its pods are gone. `mayfly logs` has its output.")
    try:
        found = _target_of(cluster).gang(gang_spec(lease, cluster)).status().ranks[rank]
    except UnreachableError as error:
        raise UnreachableError(f"The cluster of {lease.run} does not answer: {error}") from None
    phase = found.pod["status"].get("phase") if found.pod else None
    if found.pod and phase == "Running":
        return str(found.pod["metadata"]["name"])
    if phase == "Pending" or not found.report:
        raise MayflyError(f"Rank {rank} has not started: {found.why_pending}. Try again in a moment.")
    raise MayflyError(f"The pod of rank {rank} has ended. `mayfly run --keep 30m` keeps the pods of a failed run.")


def _kubeconfig(lease: Lease, cluster: Cluster) -> str:
    access = _target_of(cluster).access(cluster)
    kubeconfig = access.kubeconfig()
    kubeconfig["contexts"][0]["context"]["namespace"] = access.namespace()
    if access.exec_credential():
        places = {"MAYFLY_HOME": str(settings.home()), "MAYFLY_STATE": settings.state()}
        command = {
            "apiVersion": _EXEC_API,
            "command": sys.executable,
            "args": ["-P", "-m", "mayfly.cli.main", "token", lease.run],
            "env": [{"name": name, "value": value} for name, value in places.items()],
            "interactiveMode": "Never",
        }
        kubeconfig["users"][0]["user"] = {"exec": command}
    return yaml.safe_dump(kubeconfig)
