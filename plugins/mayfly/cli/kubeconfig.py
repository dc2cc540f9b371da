"""`kubeconfig`, and the `token` that kubectl runs by it."""

import json
import sys

import yaml

from mayfly import settings
from mayfly.airflow.connections import in_a_command
from mayfly.errors import BadInputError
from mayfly.lease import Cluster, Lease, LeaseStore
from mayfly.lifecycle.handoff import Handoff
from mayfly.targets.registry import target_of

_EXEC_API = "client.authentication.k8s.io/v1"


def print_kubeconfig(run: str) -> None:
    lease, cluster = _alive(run)
    target = target_of(cluster.placement)
    with in_a_command(Handoff(lease.owner.dag_id, lease.owner.dag_run_id)):
        kubeconfig = target.kubeconfig(cluster)
    kubeconfig["contexts"][0]["context"]["namespace"] = target.pod_support(lease.at(cluster), cluster).namespace
    if target.exec_credential(cluster):
        command = {
            "apiVersion": _EXEC_API,
            "command": sys.executable,
            "args": ["-P", "-m", "mayfly.cli.main", "token", lease.run],
            "env": [{"name": "MAYFLY_HOME", "value": str(settings.home())}],
            "interactiveMode": "Never",
        }
        kubeconfig["users"][0]["user"] = {"exec": command}
    print(yaml.safe_dump(kubeconfig), end="")


def print_token(run: str) -> None:
    lease, cluster = _alive(run)
    if not (credential := target_of(cluster.placement).exec_credential(cluster)):
        raise BadInputError(f"The kubeconfig of {lease.run} needs no token. Use `mayfly kubeconfig`.")
    with in_a_command(Handoff(lease.owner.dag_id, lease.owner.dag_run_id)):
        print(json.dumps({"apiVersion": _EXEC_API, "kind": "ExecCredential", "status": credential()}))


def _alive(name: str) -> tuple[Lease, Cluster]:
    """By the run's name, or by its job's if that has one live run."""
    alive = [(lease, cluster) for lease in LeaseStore().open() for cluster in lease.clusters if cluster.may_exist]
    meant = [each for each in alive if name == each[0].run] or [each for each in alive if name == each[0].job.name]
    if len(meant) == 1:
        return meant[0]
    runs = ", ".join(lease.run for lease, _ in meant or alive)
    problem = f"{name} has several live runs" if meant else f"No run or job named {name} has a cluster now"
    raise BadInputError(f"{problem}. {f'Name one of: {runs}.' if runs else 'Nothing is alive.'}")
