"""MAYFLY_HOME, with Airflow's database and the local cluster, on a disk of 600 MB."""

import json
import subprocess
import tarfile
from pathlib import Path

import pytest

from mayfly.util.processes import recorded
from tests.support import needs_local_clusters, processes_of, wait_for
from tests.support.disks import disks
from tests.support.project import MAYFLY, WAIT_FOR_GATE, Project

pytestmark = [pytest.mark.e2e, pytest.mark.slow, pytest.mark.faults]

SIZE = 650_000_000


@pytest.fixture
def machine():
    needs_local_clusters()
    with disks() as machine:
        yield machine


@pytest.fixture
def project(machine, tmp_path):
    machine.add(tmp_path / "home", 600)
    machine.add(tmp_path / "storage", 16)
    project = Project(tmp_path, machine.program(MAYFLY, tmp_path / "mayfly"))
    project.home = machine.view(project.home)
    try:
        yield project
    finally:
        project.end_what_we_started()


def test_a_model_that_fits_nowhere_stays_in_its_pod_for_exec(project, tmp_path):
    script = f"truncate -s {SIZE} $MAYFLY_OUTPUT_DIR/model.pt"  # which takes no room on the node
    project.write_job("large", run=script, storage=str(tmp_path / "storage"))
    run = project.start("run", "large")
    wait_for(lambda: run.process.poll() is not None or "The pod is kept" in run.output, "the refusal", 300)
    assert "file too big for remaining disk space" in run.output
    assert f"cannot be fetched to {tmp_path}/home/rescue/large-" in run.output

    command = [project.program, "exec", "large", "--", "sh", "-c", "tar -c -C $MAYFLY_OUTPUT_DIR ."]
    with subprocess.Popen(command, env=project.env, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as copy:
        sizes = {each.name: each.size for each in tarfile.open(fileobj=copy.stdout, mode="r|")}  # noqa: SIM115
        copy.stdout.read()
    assert (copy.returncode, sizes["./model.pt"]) == (0, SIZE)

    project.start("down", "large").finish(0)
    run.finish(1)
    assert list(project.home.glob("rescue/*/*")) == processes_of(tmp_path / "home") == project.json("ls") == []


def test_that_pod_stores_its_files_once_the_storage_is_back(project, machine, tmp_path):
    script = f"{WAIT_FOR_GATE}; truncate -s {SIZE} $MAYFLY_OUTPUT_DIR/model.pt"
    machine.add(tmp_path / "larger", 700)
    project.write_job("large", run=script, storage=str(tmp_path / "larger"), max_duration="6m")
    run = project.start("run", "large")
    wait_for(project.gates, "the script")

    with machine.fault("read-only", tmp_path / "larger"):
        project.open_gate(0)
        wait_for(lambda: run.process.poll() is not None or "The pod is kept" in run.output, "the refusal", 300)

    run.finish(0)
    assert [each.stat().st_size for each in machine.view(tmp_path / "larger").glob("*/*/artifacts/*")] == [SIZE]


@pytest.mark.parametrize(("fault", "word"), [("full", "full"), ("read-only for new files", "read-only")])
def test_a_home_that_takes_nothing_is_named_and_down_works_and_no_process_stays(
    project, machine, tmp_path, fault, word
):
    project.write_job("long", run="echo training; sleep 1000", storage=str(tmp_path / "storage"))
    run = project.start("run", "long")
    run.wait_to_print("| training")  # which the trigger passes on, and it cannot start on such a disk
    supervisor = recorded(project.home / "airflow/supervisor.pid")
    [dag_processor] = [
        x for x in supervisor.children() if Path(f"/proc/{x.pid}/fd/1").resolve().stem == "dag-processor"
    ]

    with machine.fault(fault, tmp_path / "home"):
        run.wait_to_print(f"The disk of {tmp_path}/home is {word}")
        dag_processor.kill()  # such a disk does that sooner or later, and Airflow must go on once it is repaired
        said = project.start("down", "long").finish(int(word == "read-only"))
        assert word == "full" or "has ended, but" in said
        assert processes_of(tmp_path / "home/clusters") == []

    run.finish(1, 600)
    project.start("reap").finish(0)
    [record] = machine.view(tmp_path / "storage").glob("long/*/run.json")
    assert "stopped with `mayfly down`" in json.loads(record.read_text())["cause"]
    wait_for(lambda: not processes_of(tmp_path / "home"), "Airflow's processes to end")
