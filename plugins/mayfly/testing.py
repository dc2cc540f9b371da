"""The contract test for a target in another package. It needs pytest."""

import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import pytest
import yaml

from mayfly import settings
from mayfly.cluster import DEADLINE_LABEL, INSTALLATION_LABEL, RUN_LABEL, Cluster
from mayfly.errors import UnreachableError
from mayfly.lease import Lease
from mayfly.lifecycle import phases
from mayfly.lifecycle.cluster.destroy import destroy
from mayfly.lifecycle.cluster.provision import provision
from mayfly.lifecycle.run import start, verdict
from mayfly.lifecycle.runtime import Runtime
from mayfly.lifecycle.step.collect import collect
from mayfly.lifecycle.step.reconcile import reconcile
from mayfly.names import RunKey
from mayfly.planning.validation import load_job
from mayfly.records import now
from mayfly.state.leases import LeaseStore
from mayfly.state.stacks import new_engine
from mayfly.storage.run_storage import RunStorage
from mayfly.targets.common.kubeconfigs import credentials_in
from mayfly.targets.common.kubernetes import PodTarget
from mayfly.targets.registry import target_of
from mayfly.util import files

__all__ = ["TargetContract"]

Outage = Callable[[], AbstractContextManager[object]]

_SCRIPT = 'echo "$NODE_RANK" > "$MAYFLY_OUTPUT_DIR/rank-$NODE_RANK"'
_PLAN_OFFLINE = """
import pathlib, socket, sys
def refuse(*_, **__):
    raise AssertionError("the plan has used the network")
socket.socket.connect = socket.getaddrinfo = refuse
from mayfly.planning.validation import load_job
from mayfly.targets.registry import plan_of
job = load_job(pathlib.Path(sys.argv[1]))
plan = plan_of(job.at(job.placements[0]), job.placements[0])
assert plan.resources(), "the plan lists no resources"
plan.notes(), plan.price_per_hour()
assert "pulumi" not in sys.modules, "the plan has imported Pulumi"
"""


class TargetContract:
    """
    Tests that a target keeps the rules on which Mayfly's promises rest.

    Subclass it under a name that starts with `Test`, and define the fixtures `job` and `outage`. It creates two small
    clusters, one after the other, and destroys them even if a test fails.
    """

    @pytest.fixture
    def job(self) -> dict[str, Any]:
        """The keys of a small job, without `run`, whose only placement is on your target."""
        raise NotImplementedError("Define the fixture `job`.")

    @pytest.fixture
    def outage(self) -> Outage:
        """A function that returns a context manager, within which the cloud fails or refuses every request."""
        raise NotImplementedError("Define the fixture `outage`.")

    @pytest.fixture
    def job_file(self, job: dict[str, Any], tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Path:
        monkeypatch.setenv("MAYFLY_HOME", str(tmp_path / "home"))
        monkeypatch.delenv("MAYFLY_STATE", raising=False)
        (path := tmp_path / "contract.yaml").write_text(yaml.safe_dump(job | {"run": _SCRIPT}))
        return path

    @pytest.fixture
    def lease(self, job_file: Path) -> Iterator[Lease]:
        key = RunKey("contract", str(time.time_ns()))
        start.open_run(lease := start.new_lease(load_job(job_file), key.run_name(now()), key))
        yield lease
        destroy(lease.run, new_engine())

    def test_it_plans_without_the_network_and_without_pulumi(self, job_file: Path) -> None:
        planned = subprocess.run([sys.executable, "-c", _PLAN_OFFLINE, job_file], capture_output=True, text=True)

        assert planned.returncode == 0, planned.stderr

    def test_a_cluster_that_was_never_created_is_gone(self, lease: Lease) -> None:
        target, cluster = _target_of(lease), lease.clusters[0]

        target.delete(cluster)

        assert not target.exists(cluster), "`exists` finds a cluster that was never created"

    def test_an_outage_is_not_taken_for_an_empty_account(self, lease: Lease, outage: Outage) -> None:
        with outage():
            with pytest.raises(UnreachableError):
                _target_of(lease).exists(lease.clusters[0])
            with pytest.raises(UnreachableError):
                _listed(lease)

    def test_a_job_trains_and_leaves_only_its_files(self, lease: Lease) -> None:
        run, runtime, target = lease.run, Runtime(), _target_of(lease)

        with phases.recorded(run, "provision"):
            provision(run, runtime)
        cluster = _ready_cluster(lease)
        _assert_that_no_credential_is_stored(target, cluster)
        phases.begin(run, "train")
        reconcile(run, runtime)
        with phases.recorded(run, "collect"):
            collect(run, runtime.raise_if_stopped)
        with phases.recorded(run, "destroy"):
            destroy(run, runtime.engine)
        ended = verdict.decide(run, None)

        assert ended.outcome == "success", ended.cause
        storage, last = RunStorage(ended), ended.job.num_nodes - 1
        assert storage.rclone.read(f"{storage.layout.tree('artifacts')}/rank-{last}") == f"{last}\n".encode()
        assert not target.exists(cluster), "`exists` finds a cluster that was destroyed"

    def test_a_cluster_is_found_and_deleted_without_its_lease_and_its_stack(self, lease: Lease) -> None:
        target = _target_of(lease)
        provision(lease.run, Runtime(), with_nodes=False)
        cluster = _ready_cluster(lease)
        files.remove_tree(settings.home() / "pulumi" / "state")

        assert target.exists(cluster), "`exists` does not find the cluster under its name"
        listed = {each.cluster.name: each for each in _listed(lease)}.get(cluster.name)
        assert listed, "`inventory` does not list the cluster"
        assert cluster.limits is not None
        needed = (INSTALLATION_LABEL, RUN_LABEL, DEADLINE_LABEL)
        labels = {name: lease.labels(cluster.limits.deadline)[name] for name in needed}
        assert {name: listed.labels.get(name) for name in needed} == labels, "the cluster lacks Mayfly's labels"
        assert not target.has_live_ranks(listed.cluster), "the listed record finds ranks where none was launched"

        target.delete(listed.cluster)

        assert not target.exists(cluster), "`delete` has returned before the cluster was gone"


def _target_of(lease: Lease) -> PodTarget:
    target = target_of(lease.clusters[0].placement)
    assert isinstance(target, PodTarget), "a target in another package must subclass PodTarget"
    return target


def _ready_cluster(lease: Lease) -> Cluster:
    cluster = LeaseStore().get(lease.run).ready_cluster
    assert cluster is not None
    return cluster


def _listed(lease: Lease) -> list[Any]:
    """Lists the clusters as the reaper does, which knows only the `account_keys` of the provider data."""
    target, known = _target_of(lease), LeaseStore().get(lease.run).clusters[0].provider_data
    account = {key: known[key] for key in target.traits.account_keys if key in known}
    return target.inventory(account, lease.owner.installation)


def _assert_that_no_credential_is_stored(target: PodTarget, cluster: Cluster) -> None:
    credentials = credentials_in(yaml.safe_dump(target.access(cluster).kubeconfig()))
    for path in (each for each in settings.home().rglob("*.json") if each.is_file()):
        text = path.read_text(errors="replace")
        assert not any(each in text for each in credentials), f"{path} holds a credential of the cluster"
