import json
import platform
import subprocess
import sys

import pytest

from mayfly.cli.terminal import plain
from mayfly.errors import MachineError
from mayfly.records import now
from mayfly.state.leases import LeaseStore
from mayfly.state.scan_scopes import ScanScope
from mayfly.targets.local import machine
from mayfly.util import processes
from tests.support import CHECKOUT, make_lease

pytestmark = pytest.mark.integration


def test_init_gives_a_project_that_plans_and_overwrites_nothing(mayfly, tmp_path):
    mayfly("init")
    job = tmp_path / "include/jobs/demo.yaml"
    job.write_text(job.read_text() + "schedule: 0 2 * * *\ntimezone: Asia/Kolkata\nimage: '[bold]x'\n")

    assert "kept     include/jobs/demo.yaml" in mayfly("init")
    plan = json.loads(mayfly("plan", "demo", "--json", "--set", "num_nodes=4"))
    assert (plan["job"]["num_nodes"], plan["job"]["envs"]["LR"]) == (4, "3e-3")
    assert [time[10:] for time in plan["next_runs"]] == ["T02:00:00+05:30"] * 3
    assert "`local` ignores the image [bold]x" in mayfly("plan", "demo")


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["run", "typo"], "typo.yaml:2: unknown key `acelerators`. Did you mean `accelerators`?"),
        (["run", "fin"], "Did you mean `fine`?"),
        (["run", "nowhere/job.yaml"], "There is no file"),
        (["run", "fine", "--set", "num_nodes"], "write KEY=VALUE"),
        (["kubeconfig", "fine"], "Nothing is alive"),
        (["logs", "../fine", "-f"], "nothing has run yet"),
        (["down", "../fine"], "Nothing is alive"),
        (["run", "fine", "--keep", "30"], "--keep: '30' is not a duration"),
        (["plan", "fine", "--set", "max_duration=1m"], "1m is too short: a run on local needs at least 1m20s"),
        (["bootstrap", "local"], "Name one of: aks, azureml, gke"),
        (["bootstrap", "gke", "--region", "us-east1-b"], "--region: us-east1-b is a zone"),
        (["run", "fine", "--target", "moon"], "unknown target"),
    ],
)
def test_bad_input_exits_2_and_creates_nothing(mayfly, tmp_path, home, arguments, said):
    (tmp_path / "include/jobs").mkdir(parents=True)
    (tmp_path / "include/jobs/typo.yaml").write_text("run: x\nacelerators: T4")
    (tmp_path / "include/jobs/fine.yaml").write_text("run: x")

    assert said in mayfly(*arguments, code=2)
    assert list(home.iterdir()) == []


def test_ls_shows_what_may_exist_and_history_shows_all(mayfly):
    assert json.loads(mayfly("ls", "--json")) == []
    waiting, leaked = make_lease("a"), make_lease("b", name="other")
    leaked.clusters[0].state, leaked.outcome, leaked.cause = "ready", "failed", "destroy: it broke\nat length"
    for lease in (waiting, leaked):
        LeaseStore().add(lease)

    assert [each["run"] for each in json.loads(mayfly("ls", "--json"))] == [leaked.run]
    assert leaked.run in mayfly("ls")
    assert [each["outcome"] for each in json.loads(mayfly("history", "--json"))] == ["failed", "running"]
    assert mayfly("history", "other").splitlines()[1].endswith("failed   destroy: it broke")


@pytest.mark.parametrize("command", ["--help", "ls", "history"])
def test_quick_commands_import_nothing_heavy(mayfly, command):
    imports = mayfly(command, PYTHONPROFILEIMPORTTIME="1").splitlines()

    packages = {line.rpartition("|")[2].strip().partition(".")[0] for line in imports}
    assert "typer" in packages
    assert not packages & {"airflow", "pulumi", "kubernetes", "rattler", "httpx"}


def test_doctor_says_where_each_secret_comes_from_and_shows_none(mayfly, tmp_path):
    (jobs := tmp_path / "include/jobs").mkdir(parents=True)
    (jobs / "job.yaml").write_text("run: x\nsecrets: [FROM_SHELL, exported, ABSENT, BLANK]")
    (jobs / "nightly.yaml").write_text("run: x\nsecrets: [FROM_SHELL, ABSENT]\nschedule: '@daily'")
    env = {"FROM_SHELL": "hunter2", "AIRFLOW_VAR_EXPORTED": "hunter2", "BLANK": ""}

    report = mayfly("doctor", code=1, **env)

    assert "ok    job job: the secret FROM_SHELL comes from this shell" in report
    assert "ok    job job: the secret exported comes from an Airflow Variable" in report
    assert "--    job job: the secret ABSENT is not set. Export it" in report
    assert "FAIL  job nightly: the secret ABSENT is not set. Export it" in report
    assert "--    job job: the secret BLANK is empty in this shell" in report
    assert "--    job nightly: the secret FROM_SHELL is only in this shell" in report
    assert "hunter2" not in report


@pytest.mark.slow
def test_doctor_finds_secrets_in_airflows_backend_and_checks_their_size(mayfly, tmp_path):
    (tmp_path / "job.yaml").write_text("run: x\nsecrets: [TOKEN, HUGE, ABSENT]")
    (tmp_path / "airflow").mkdir()
    (stored := tmp_path / "airflow/variables.json").write_text(json.dumps({"TOKEN": "hunter2", "HUGE": "x" * 140_000}))
    env = {
        "AIRFLOW_HOME": str(stored.parent),
        "AIRFLOW__SECRETS__BACKEND": "airflow.secrets.local_filesystem.LocalFilesystemBackend",
        "AIRFLOW__SECRETS__BACKEND_KWARGS": json.dumps({"variables_file_path": str(stored)}),
    }

    report = mayfly("doctor", "job.yaml", code=1, **env)

    assert "ok    job job: the secret TOKEN comes from an Airflow Variable" in report
    assert "FAIL  job job: the secret ABSENT is not set. Export it" in report
    assert "FAIL  job job: The secret HUGE: it has 140,000 bytes" in report


def test_doctor_names_what_is_missing(mayfly, tmp_path):
    (tmp_path / "include/jobs").mkdir(parents=True, exist_ok=True)
    for name, schedule in (("by-hand", ""), ("nightly", "'@daily'")):
        text = f"run: x\nschedule: {schedule}\nplacements: [{{target: kubernetes, conn_id: theirs}}, {{target: local}}]"
        (tmp_path / f"include/jobs/{name}.yaml").write_text(text)

    report = mayfly("doctor", code=1, MAYFLY_CACHE=str(tmp_path / "empty"))

    assert "FAIL  cni-plugins: missing. Run `mayfly setup`." in report
    assert "--    job by-hand on kubernetes: There is no connection `theirs`." in report
    assert "FAIL  job nightly on kubernetes: There is no connection `theirs`." in report


def test_a_laptop_that_uses_a_teams_airflow_is_told_whose_state_it_reads(mayfly, tmp_path):
    url = {"MAYFLY_AIRFLOW_URL": "http://127.0.0.1:9"}

    assert "reads this machine's state" in mayfly("ls", **url)
    assert "reads this machine's state" not in mayfly("ls", MAYFLY_STATE=str(tmp_path), **url)


def test_a_mac_is_told_what_to_do(monkeypatch):
    monkeypatch.setattr(platform, "system", lambda: "Darwin")

    with pytest.raises(MachineError, match=r"this is macOS\. Run Mayfly in an x86-64 Linux machine or VM"):
        machine.check()


def test_refused_namespaces_are_explained_before_anything_is_downloaded(mayfly, tmp_path, monkeypatch):
    (tmp_path / "unshare").write_text("#!/bin/sh\necho 'write failed /proc/self/uid_map' >&2; exit 1")
    (tmp_path / "unshare").chmod(0o755)
    (tmp_path / "job.yaml").write_text("run: x")
    monkeypatch.setenv("PATH", str(tmp_path))

    assert "user namespaces are refused" in mayfly("run", "job.yaml", code=1, MAYFLY_CACHE=str(tmp_path / "cache"))
    assert not (tmp_path / "cache").exists()

    (tmp_path / "kernel").mkdir()
    (tmp_path / "kernel/apparmor_restrict_unprivileged_userns").write_text("1\n")
    monkeypatch.setattr(machine, "SYSCTL", tmp_path)
    with pytest.raises(MachineError, match=r"sysctl -w kernel\.apparmor_restrict_unprivileged_userns=0"):
        machine.check()


def test_a_scripts_output_cannot_drive_the_terminal():
    assert plain("\x1b[2J\x1b]0;title\x07[red]loss\tok").plain == "]0;title[red]loss\tok"


def test_a_stored_pid_counts_only_while_it_is_the_same_process(tmp_path):
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as child:
        processes.record(tmp_path / "pid", child.pid)
        assert processes.recorded(tmp_path / "pid").pid == child.pid
        stored = json.loads((tmp_path / "pid").read_text())
        (tmp_path / "reused").write_text(json.dumps(stored | {"pid": 1}))
        assert processes.recorded(tmp_path / "reused") is None
        child.communicate(b"\n")

    assert processes.recorded(tmp_path / "pid") is None


@pytest.mark.parametrize("target", ["aks", "azureml"])
def test_plan_prices_a_cloud_job_without_credentials_and_imports_no_sdk(mayfly, target):
    job = CHECKOUT / f"include/jobs/nightly-{target}.yaml"

    [placement] = json.loads(mayfly("plan", job, "--json", "--set", "max_duration=10h"))["placements"]
    lines = mayfly("plan", job, PYTHONPROFILEIMPORTTIME="1").splitlines()

    assert placement["usd_at_max_duration"] == pytest.approx(10 * placement["usd_per_hour"], abs=0.01)
    assert f"  price      ${placement['usd_per_hour']:.2f} an hour, " in "\n".join(lines)
    packages = {line.rpartition("|")[2].strip().partition(".")[0] for line in lines if line.startswith("import time")}
    assert "pydantic" in packages
    assert not packages & {"airflow", "pulumi", "kubernetes", "azure", "google"}


@pytest.mark.parametrize("damage", [lambda path: path.write_text("{"), lambda path: path.mkdir()], ids=["text", "file"])
def test_an_unreadable_lease_hides_no_other_and_never_passes_for_nothing_alive(mayfly, home, damage):
    healthy = make_lease()
    healthy.clusters[0].state = "ready"
    LeaseStore().add(healthy)
    damage(home / "leases/open/odd.json")

    for output in (mayfly("ls", code=1), mayfly("reap", code=1)):
        assert healthy.run in output
        assert "odd.json is damaged" in output


def test_the_reaper_says_when_its_state_is_unused_or_has_lost_its_identity(mayfly, home):
    assert "No run has ever used this state" in mayfly("reap")

    ScanScope(target="local", provider_data={}, last_used=now()).save()
    (home / "installation").write_text("")

    assert "installation is damaged" in mayfly("reap", code=1)


def test_plan_shows_what_the_script_asks_of_a_node(mayfly, tmp_path):
    (tmp_path / "job.yaml").write_text("run: train\ncpus: 500m\nmemory: 1\n")

    assert "each node  cpus: 0.5, memory: 1GB for the script" in mayfly("plan", "job.yaml")


def test_plan_says_how_the_job_recovers(mayfly, tmp_path):
    (tmp_path / "job.yaml").write_text("run: train\nstall_timeout: off\nwait_for_capacity: 2h\n")

    output = mayfly("plan", "job.yaml", "--set", "stall_timeout=48h")

    assert "stopped after 48h without progress, which max_duration leaves no time for" in output
    assert "waits for capacity for 2h" in output
    assert "without progress" not in mayfly("plan", "job.yaml")


def test_plan_names_a_schedule_that_nothing_would_start(mayfly, tmp_path):
    mayfly("init")
    (tmp_path / "typo.yaml").write_text("run: x\nschedule: {assets: [mayfly://dmeo, mayfly://demo]}\n")
    (tmp_path / "dated.yaml").write_text("run: x\nschedule: {assets: ['s3://a/${MAYFLY_DATE}']}\n")

    [warning] = json.loads(mayfly("plan", "typo.yaml", "--json"))["warnings"]

    assert "may update mayfly://dmeo" in warning
    assert "has a variable" in mayfly("plan", "dated.yaml", code=2)


def test_a_required_key_with_a_wrong_value_is_not_also_called_missing(mayfly, tmp_path):
    (tmp_path / "job.yaml").write_text("run: x\nplacements: [{target: pulumi, program: nope.py}]\n")

    said = mayfly("plan", "job.yaml", code=2)

    assert ("nope.py" in said, "is missing" in said) == (True, False)
