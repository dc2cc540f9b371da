"""A target that is built and installed as a package of its own, against the contract test."""

import ast
import base64
import importlib
import json
import subprocess
import sys
import zipfile
from contextlib import contextmanager

import pytest

from mayfly.targets import api, registry
from mayfly.testing import TargetContract
from tests.support import CHECKOUT, wait_for
from tests.support.clouds import Run
from tests.support.shared_cluster import TOKEN, shared_cluster

pytestmark = [pytest.mark.integration, pytest.mark.slow, pytest.mark.targets]

PACKAGE = CHECKOUT / "tests/standins/rack"
JOB = {"num_nodes": 2, "image": "python:3.13-slim", "placements": [{"target": "rack"}]}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with shared_cluster(tmp_path_factory.mktemp("rack")) as running:
        yield running


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder], cwd=PACKAGE, check=True)
    zipfile.ZipFile(next(folder.glob("*.whl"))).extractall(folder)
    return folder


@pytest.fixture(autouse=True)
def rack(site, cluster, monkeypatch):
    """The installed package's target."""
    monkeypatch.syspath_prepend(site)
    monkeypatch.setenv("PYTHONPATH", str(site))
    log_in(cluster, TOKEN, monkeypatch)
    registry._entry_points.cache_clear()
    yield importlib.import_module("mayfly_rack").TARGET
    registry._entry_points.cache_clear()
    registry.target_named.cache_clear()


def log_in(cluster, token, monkeypatch):
    extra = {
        "url": f"https://{cluster.kubernetes.endpoint}",
        "authority": base64.b64encode(cluster.kubernetes.ca_pem).decode(),
    }
    monkeypatch.setenv("AIRFLOW_CONN_RACK_DEFAULT", json.dumps({"password": token, "extra": extra}))


class TestRack(TargetContract):
    @pytest.fixture
    def job(self):
        return JOB

    @pytest.fixture
    def outage(self, cluster):
        @contextmanager
        def refusing():
            with pytest.MonkeyPatch.context() as patch:
                log_in(cluster, "expired", patch)
                yield

        return refusing

    def test_the_contract_notices_an_outage_that_passes_for_a_deleted_cluster(self, rack, lease, outage, monkeypatch):
        monkeypatch.setattr(rack, "exists", lambda _: False)

        with pytest.raises(pytest.fail.Exception, match="DID NOT RAISE"):
            self.test_an_outage_is_not_taken_for_an_empty_account(lease, outage)

    def test_the_contract_notices_a_cluster_without_labels(self, rack, lease, monkeypatch):
        program = type(rack.program(lease.clusters[0]))
        monkeypatch.setattr(program, "inputs", lambda self, _: {"name": self.cluster.name, "labels": {}})

        with pytest.raises(AssertionError, match="`inventory` does not list the cluster"):
            self.test_a_cluster_is_found_and_deleted_without_its_lease_and_its_stack(lease)


def test_the_package_uses_only_public_names():
    trees = [ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")]
    imports = [node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)]
    used = {f"{getattr(node, 'module', '')}.{alias.name}".lstrip(".") for node in imports for alias in node.names}

    ours = {name for name in used if name.partition(".")[0] == "mayfly"}
    assert ours
    assert ours <= {f"mayfly.targets.api.{name}" for name in api.__all__}


def test_a_reaper_that_lacks_the_package_says_so_and_one_that_has_it_ends_the_run(rack, mayfly, tmp_path):
    run = Run(tmp_path, **JOB)
    cluster = run.provision()

    without = mayfly("reap", code=1, PYTHONPATH="", MAYFLY_SILENCE="5s")

    assert run.name in without
    assert "The target `rack` is not installed here. Install the package" in " ".join(without.split())
    assert rack.exists(cluster)
    wait_for(lambda: "Ended: 1" in mayfly("reap", MAYFLY_SILENCE="5s"), "the reaper to end the run")
    assert not rack.exists(cluster)
