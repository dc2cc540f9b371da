import ipaddress
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings
from typer.testing import CliRunner

settings.register_profile("repeatable", derandomize=True, deadline=None, database=None)
settings.load_profile("repeatable")

# Importing Airflow writes to its home, so this comes before any test module is imported.
_airflow_home = tempfile.TemporaryDirectory(prefix="mayfly-tests-airflow-")
_OF_THE_DEVELOPER = ("AIRFLOW", "PULUMI_", "MAYFLY_STATE", "MAYFLY_SILENCE", "MAYFLY_ALERT", "MAYFLY_AIRFLOW")
for _name in [name for name in os.environ if name.startswith(_OF_THE_DEVELOPER)]:
    del os.environ[_name]
os.environ["AIRFLOW_HOME"] = _airflow_home.name

# No test may find the developer's own cloud accounts, or probe a metadata address for one.
for _name in [name for name in os.environ if name.startswith(("ARM_", "AWS_", "AZURE", "CLOUDSDK_", "GOOGLE_"))]:
    del os.environ[_name]
os.environ |= {"NO_GCE_CHECK": "true", "AWS_EC2_METADATA_DISABLED": "true"}
os.environ |= dict.fromkeys(["GCE_METADATA_HOST", "GCE_METADATA_IP"], "127.0.0.1:9")
os.environ |= {"AZURE_TOKEN_CREDENTIALS": "EnvironmentCredential"}
os.environ |= dict.fromkeys(["CLOUDSDK_CONFIG", "AZURE_CONFIG_DIR", "KUBECONFIG"], f"{_airflow_home.name}/none")

pytest.register_assert_rewrite("tests.support")
pytest_plugins = ["tests.tiers"]
collect_ignore = ["system/real_cloud", "system/real_gpu"]  # they need an account or a GPU, and run only when named


@pytest.fixture(autouse=True)
def home(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("MAYFLY_HOME", str(folder))
    monkeypatch.setenv("PULUMI_HOME", str(folder / "pulumi-home"))
    monkeypatch.setenv("PULUMI_DISABLE_AUTOMATIC_PLUGIN_ACQUISITION", "true")
    return folder


@pytest.fixture(autouse=True)
def forget_azure_mls_cloud():
    """Its SDK sets this. A later test's process would inherit it, and ask the real Azure about that cloud."""
    yield
    os.environ.pop("AZUREML_CURRENT_CLOUD", None)


@pytest.fixture
def mayfly(tmp_path):
    """The real command. With `--json`, only what a pipe would get of a good answer."""

    def run(*arguments, code=0, **env):
        command = [Path(sys.executable).with_name("mayfly"), *arguments]
        answer = subprocess.run(command, cwd=tmp_path, env=os.environ | env, capture_output=True, text=True)
        assert answer.returncode == code, answer.stdout + answer.stderr
        return answer.stdout if "--json" in arguments and not code else answer.stdout + answer.stderr

    return run


@pytest.fixture
def plan(tmp_path, monkeypatch):
    """`mayfly plan` within this process, which spares a unit test the second that a new one takes."""
    from mayfly.cli.main import app

    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        answer = CliRunner().invoke(app, ["plan", *map(str, arguments)], catch_exceptions=False)
        assert answer.exit_code == 0, answer.output
        return answer.stdout if "--json" in arguments else answer.output

    return run


@pytest.fixture
def google(tmp_path, monkeypatch):
    """A stand-in for Google Cloud. This and the next import their SDKs late, which spares the other tests the time."""
    from tests.standins.google import Google
    from tests.support import clouds

    with Google(tmp_path / "google") as cloud:
        yield clouds.use(cloud, "google_cloud_default", monkeypatch)


@pytest.fixture
def azure(tmp_path, monkeypatch):
    from tests.standins.azure import Azure
    from tests.support import clouds

    with Azure(tmp_path / "azure") as cloud:
        yield clouds.use(cloud, "azure_default", monkeypatch)


@pytest.fixture(autouse=True)
def loopback_only(monkeypatch):
    connect = socket.socket.connect

    def guarded(self, address):
        if self.family in (socket.AF_INET, socket.AF_INET6):
            assert ipaddress.ip_address(address[0]).is_loopback, f"a test tried to reach {address}"
        return connect(self, address)

    monkeypatch.setattr(socket.socket, "connect", guarded)


def _skip_is_failure(report):
    if report.skipped and os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", f"A skipped test is a failure in CI: {report.longrepr}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _skip_is_failure((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _skip_is_failure((yield))
