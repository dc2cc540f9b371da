"""Runs in a namespace that the user has, with only the manual's Role. Kubernetes enforces it."""

import base64
import itertools
import re

import pytest
import yaml

from mayfly.errors import ProvisionError
from mayfly.lifecycle.cluster.destroy import destroy
from mayfly.reaper.sweep import sweep
from mayfly.state.stacks import new_engine
from mayfly.targets.registry import target_of
from tests.support import CHECKOUT, wait_for
from tests.support.bare_run import BareRun
from tests.support.shared_cluster import shared_cluster

pytestmark = [pytest.mark.integration, pytest.mark.slow, pytest.mark.targets]

_BLOCKS = re.findall(r"```yml\n(.*?)```", (CHECKOUT / "docs/guides/kubernetes.md").read_text(), re.S)
[RULES] = [yaml.safe_load(each)["rules"] for each in _BLOCKS if "kind: Role\n" in each]
KINDS = [f"/api/v1/namespaces/%s/{kind}" for kind in ("pods", "services", "secrets", "configmaps", "serviceaccounts")]
KINDS += [f"/apis/rbac.authorization.k8s.io/v1/namespaces/%s/{kind}" for kind in ("roles", "rolebindings")]
KINDS += ["/apis/batch/v1/namespaces/%s/jobs", "/api/v1/namespaces/%s/persistentvolumeclaims"]
IMAGE = {"image": "python:3.13-slim"}
_numbers = itertools.count()


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with shared_cluster(tmp_path_factory.mktemp("team")) as running:
        yield running


@pytest.fixture
def team(cluster, tmp_path):
    return new_team(cluster, RULES, tmp_path)


def new_team(cluster, rules, folder):
    placement = cluster.account_in(f"team-{next(_numbers)}", rules, folder)
    made_by_kubernetes = {"default", "kube-root-ca.crt"}
    wait_for(lambda: made_by_kubernetes <= {name for _, name in objects_in(cluster, placement)}, "the namespace")
    return placement


def objects_in(cluster, placement):
    paths = (kind % placement["namespace"] for kind in KINDS)
    return {(path, each["metadata"]["name"]) for path in paths for each in cluster.api.items(path)}


def test_two_runs_at_once_use_the_teams_secret_and_each_removes_only_what_it_made(cluster, team, tmp_path):
    here = f"/api/v1/namespaces/{team['namespace']}"
    key = {"metadata": {"name": "theirs"}, "data": {"KEY": base64.b64encode(b"kept").decode()}}
    cluster.api.create(f"{here}/secrets", key)
    for name in ("mayfly", "trainer"):  # the first is the name that a run's own account has elsewhere
        cluster.api.create(f"{here}/serviceaccounts", {"metadata": {"name": name}})
    cluster.impose(team["namespace"], standard="restricted")
    before = objects_in(cluster, team)
    spec = {"serviceAccountName": "trainer", "containers": [{"envFrom": [{"secretRef": {"name": "theirs"}}]}]}
    priced = team | {"usd_per_hour": 3600}

    with (
        BareRun(tmp_path, "long", run="echo waiting; sleep 1000", stop_grace="1s", placements=[team], **IMAGE) as long,
        BareRun(
            tmp_path,
            "short",
            run="echo $KEY > $MAYFLY_OUTPUT_DIR/$NODE_RANK",
            num_nodes=2,
            pod_config={"spec": spec},
            placements=[priced],
            **IMAGE,
        ) as short,
    ):
        long.provision()  # its placeholders are there while the other run comes and goes
        of_the_long_run = objects_in(cluster, team)
        assert short.finish() is None
        destroy(short.name, new_engine())

        assert objects_in(cluster, team) == of_the_long_run
        assert short.stored("artifacts/1") == "kept\n"
        assert short.lease.cost == pytest.approx(short.lease.clusters[0].hours() * 3600)
        assert (short.lease.cost > 1, long.lease.cost) == (True, 0)
        long.launch()
        long.wait_to_print("waiting")
    assert objects_in(cluster, team) == before


def test_the_reaper_finds_the_objects_of_a_run_whose_lease_is_lost(cluster, team, tmp_path, home):
    before = objects_in(cluster, team)
    run = BareRun(tmp_path, run="true", placements=[team], **IMAGE)
    run.provision()
    name = run.lease.ready_cluster.name
    (home / f"leases/open/{run.name}.json").unlink()

    assert [(each.subject, each.action) for each in sweep()] == [(name, "ended")]
    assert objects_in(cluster, team) == before


def test_a_user_who_could_not_clean_up_creates_nothing(cluster, tmp_path):
    rules = [rule | {"verbs": [each for each in rule["verbs"] if each != "delete"]} for rule in RULES]
    team = new_team(cluster, rules, tmp_path)
    before = objects_in(cluster, team)

    with BareRun(tmp_path, run="true", placements=[team], **IMAGE) as run:
        with pytest.raises(ProvisionError, match=r"may not delete jobs, delete pods, .* has a Role"):
            run.provision()
        assert objects_in(cluster, team) == before


def test_doctor_finds_every_right_in_the_manuals_role(team, tmp_path):
    lease = BareRun(tmp_path, run="true", placements=[team], **IMAGE).lease
    [planned] = lease.clusters

    results = list(target_of(planned.placement).admin.examine(lease.job, planned))

    assert (True, "they have the rights that a run needs") in results


def test_a_namespace_that_does_not_exist_is_named(cluster, tmp_path):
    with BareRun(tmp_path, run="true", placements=[cluster.placement | {"namespace": "tpyo"}], **IMAGE) as run:
        with pytest.raises(ProvisionError, match=r"(?s)`namespace` does not exist.*tpyo"):
            run.provision()
        assert cluster.api.find("/api/v1/namespaces/tpyo") is None
