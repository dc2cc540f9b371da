"""An Airflow in which a run can be held in any task, struck, and judged."""

import hashlib
import json
import os
import shlex
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

import psutil
import pytest

from mayfly.stacks.orphans import MARK
from mayfly.toolchain import CLUSTER_TOOLS
from mayfly.util import processes
from tests.support import needs_local_clusters, processes_of, wait_for
from tests.support.clouds import AKS, AZUREML, GKE
from tests.support.faults.cases import FAILED, SUCCEEDED
from tests.support.own_programs import ON_ITS_CLOUD, delete_by_hand
from tests.support.project import WAIT_FOR_GATE, WORKDIR, Project

IMPATIENT = {"MAYFLY_SILENCE": "10s", "PYTHONPATH": str(Path(__file__).with_name("startup"))}
RUN_ID = "struck"
STATES = {SUCCEEDED: "success", FAILED: "failed"}  # each outcome as Airflow and the lease spell it
SAVE = "echo weights > $MAYFLY_OUTPUT_DIR/model.pt"
[SLIRP] = [tool for tool in CLUSTER_TOOLS if tool.name == "slirp4netns"]


@dataclass
class Case:
    job: str
    target: str
    task: str
    stalled: bool = False  # Airflow will not go on with the run by itself


class Stage:
    """On `local`."""

    def __init__(self, project):
        self.project, self.cases, self._defers = project, 0, True
        project.wait_for_dag("mayfly_reaper")
        project.api.set_paused("mayfly_reaper", True)

    @property
    def state_folder(self):
        return self.project.home

    def has_a_cluster(self):
        return bool(list(self.project.home.glob("clusters/*")))

    def new_case(self, target, task, **keys):
        self.cases += 1
        case = Case(f"case-{self.cases}", target, task)
        self.project.write_job(case.job, **self.job_keys(case) | keys)
        self.project.wait_for_dag(case.job)
        return case

    def job_keys(self, case):
        return {"run": f"{WAIT_FOR_GATE}; {SAVE}"}

    def trigger(self, case):
        self.project.api.trigger(case.job, RUN_ID, {})

    @contextmanager
    def held(self, case):
        """Starts the run, and enters once it is in the middle of the case's task."""
        if case.task in ("lease", "provision"):
            stalling = self._stalling_the_write("probe") if case.task == "lease" else self._stalling(SLIRP, "*tap0*")
            with stalling as has_arrived:
                self.trigger(case)
                wait_for(has_arrived, case.task)
                yield
            return
        self.trigger(case)
        wait_for(self.gates, "the script")
        if case.task == "train":
            state = "deferred" if self._defers else "running"
            wait_for(lambda: self.task(case)["state"] == state, f"train to be {state}")
            yield
        elif case.task == "collect":
            with self._stalling_the_write("manifest.json") as has_arrived:
                self.open_gates()
                wait_for(has_arrived, case.task)
                yield
        else:
            with self._stalling_the_delete():
                yield

    def gates(self):
        return self.project.gates()

    def open_gates(self):
        for gate in self.gates():
            with suppress(FileNotFoundError):
                gate.touch()

    def task(self, case, task=None):
        return self.project.task(case.job, RUN_ID, task or case.task)

    def state(self, case):
        return self.project.api.get("dags", case.job, "dagRuns", RUN_ID)["state"]

    def leases(self, case, folder="*"):
        found = {}
        for path in self.state_folder.glob(f"leases/{folder}/{case.job}-2*.json"):
            with suppress(FileNotFoundError):
                found |= {path.stem: json.loads(path.read_text())} if path.parent.name != "beats" else {}
        return [found[run] for run in sorted(found)]

    def is_silent(self, case):
        beats = [json.loads(path.read_text()) for path in self.state_folder.glob(f"leases/beats/{case.job}-2*.json")]
        return all(datetime.fromisoformat(beat["until"]) < datetime.now(UTC) for beat in beats)

    def pulumi(self):
        """Its CLI first, then the plugins."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                env = process.environ()
                found += [process] * (MARK in env and env.get("MAYFLY_HOME") == str(self.project.home))
        return sorted(found, key=lambda process: process.name() != "pulumi")

    def airflow(self):
        supervisor = processes.recorded(self.project.home / "airflow/supervisor.pid")
        family = [supervisor, *supervisor.children(recursive=True)] if supervisor else []
        # Pulumi has a session of its own, and the cluster is its plugin's child while it starts.
        apart = {each for top in self.pulumi() for each in (top, *top.children(recursive=True))}
        return [process for process in family if process not in apart]

    def kill_airflow(self):
        while family := self.airflow():
            for signal in (psutil.Process.suspend, psutil.Process.kill):  # none may react to another's death
                for process in family:
                    with suppress(psutil.NoSuchProcess):
                        signal(process)
            wait_for(lambda: not any(map(processes.is_alive, family)), "Airflow to die")

    def serve(self, *, defers=True):
        if defers != self._defers:
            self.kill_airflow()
        if not self.airflow():
            self._defers = defers
            self.project.serve(AIRFLOW__MAYFLY__DEFERRABLE=str(defers))

    def read(self, case, path):
        file = self.project.home / "storage" / case.job / path
        return file.read_bytes() if file.exists() else None

    def has_stored(self, case, lease):
        """Whether the ranks that have been launched have stored their files."""
        return "train" not in lease["phases"] or self.read(case, f"{lease['run']}/.mayfly/attempt-1/rank-0.json")

    def assert_nothing_is_left(self):
        assert self.pulumi() == []
        self.project.assert_nothing_is_left()

    def assert_something_is_left(self):
        with pytest.raises(AssertionError):
            self.assert_nothing_is_left()

    def outcome(self, case):
        """Of the run's last round, as storage has it. Success must have been earned."""
        run = self.leases(case)[-1]["run"]
        record, latest = json.loads(self.read(case, f"{run}/run.json")), self.read(case, "latest.json")
        if record["outcome"] != "success":
            assert record["cause"]
            assert latest is None or json.loads(latest)["run"] != run
            return FAILED
        assert self.read(case, f"{run}/artifacts/model.pt") == b"weights\n"
        [entry] = json.loads(self.read(case, f"{run}/manifest.json"))["files"]
        assert entry["sha256"] == hashlib.sha256(b"weights\n").hexdigest()
        assert json.loads(latest)["run"] == run
        return SUCCEEDED

    def clear_away(self, case):
        """So that a failed case does not fail the next, and parsing stays quick."""
        for lease in self.leases(case, "open"):
            self.project.start("down", lease["run"]).process.wait()
        (self.project.folder / f"include/jobs/{case.job}.yaml").unlink(missing_ok=True)

    @contextmanager
    def _stalling(self, tool, pattern):
        """Puts a wrapper first on PATH. The one call that matches removes it, and waits."""
        wrapper, hold = self.project.bin / tool.name, self.project.root / f"hold-{tool.name}"
        wrapper.write_text(
            f'#!/bin/sh\ncase "$*" in {pattern})\n  touch "{hold}"; rm "$0"\n'
            f'  while [ -e "{hold}" ]; do sleep 0.1; done;;\nesac\nexec {shlex.quote(str(tool.path()))} "$@"\n'
        )
        wrapper.chmod(0o755)
        try:
            yield lambda: hold.exists() and not wrapper.exists()
        finally:
            wrapper.unlink(missing_ok=True)
            hold.unlink(missing_ok=True)

    @contextmanager
    def _stalling_the_write(self, name):
        """The first process to store a file of this name waits: see startup/sitecustomize.py."""
        wish, held = (self.project.root / f"hold-{name}.{state}" for state in ("wish", "held"))
        wish.touch()
        try:
            yield held.exists
        finally:
            wish.unlink(missing_ok=True)
            held.unlink(missing_ok=True)

    @contextmanager
    def _stalling_the_delete(self):
        """The plugin's delete begins by reading this file. As a pipe, it keeps that one reader waiting."""
        [file] = self.project.home.glob("clusters/*/uplink.pid")
        content, original = file.read_bytes(), file.rename(file.with_suffix(".kept"))
        os.mkfifo(file)
        self.open_gates()

        def with_a_reader():
            with suppress(OSError):
                return os.open(file, os.O_WRONLY | os.O_NONBLOCK)

        try:
            pipe = wait_for(with_a_reader, "the delete")
        finally:
            original.replace(file)
        try:
            yield
        finally:
            with suppress(BrokenPipeError):
                os.write(pipe, content)
            os.close(pipe)


class StepsStage(Stage):
    """On `local`, with the steps `first` and `second`, and then a `sweep` of three trials."""

    def job_keys(self, case):
        gated = f"{WAIT_FOR_GATE}; " if case.task == "sweep" else ""
        loss = """echo '{"loss": 1}' > $MAYFLY_CHECKPOINT_DIR/metrics.jsonl"""
        sweep = {"matrix": {"N": [0, 1, 2]}, "max_parallel": 2, "best": {"min": "loss"}}
        steps = [{"name": "first", "run": WAIT_FOR_GATE}, {"name": "second", "run": "true"}] * (case.task == "second")
        return {"steps": [*steps, {"name": "sweep", "run": f"{gated}{SAVE}; {loss}", **sweep}]}

    def task(self, case, task=None):
        task = task or case.task
        return self.project.task(case.job, RUN_ID, task, *["0"] * (task == "sweep"))

    @contextmanager
    def held(self, case):
        self.trigger(case)
        wait_for(lambda: len(self.gates()) == (2 if case.task == "sweep" else 1), "the scripts")
        if case.task == "second":
            with self._stalling_the_write("probe") as has_arrived:
                self.open_gates()
                wait_for(has_arrived, "the second step")
                yield
            return
        state = "deferred" if self._defers else "running"
        tasks = [partial(self.project.task, case.job, RUN_ID, "sweep", each) for each in "012"]
        wait_for(lambda: all(task()["state"] == state for task in tasks), f"the trials to be {state}")
        yield

    def has_stored(self, case, lease):
        receipts = (f"{lease['run']}/steps/sweep/{trial}/.mayfly/attempt-1/rank-0.json" for trial in (0, 1))
        return case.task != "sweep" or all(self.read(case, each) for each in receipts)


@contextmanager
def local_stage(folder, kind=Stage):
    needs_local_clusters()
    project = Project(folder, **IMPATIENT)
    try:
        project.serve()
        yield kind(project)
    finally:
        project.end_what_we_started()


class CloudStage(Stage):
    def __init__(self, world):
        super().__init__(world.project)
        self.world = world

    def cloud(self, case):
        return self.world.google if case.target == "gke" else self.world.azure

    def has_a_cluster(self):
        return self.world.google.inventory() + self.world.azure.inventory() != sorted(self.world.lasting)

    def job_keys(self, case):
        placement = GKE if case.target == "gke" else AKS
        keys = {"run": SAVE, "accelerators": "T4", "image": "python:3.13-slim", "placements": [placement]}
        return keys | self.world.storage("s3")

    @contextmanager
    def held(self, case):
        cloud, verb = self.cloud(case), "create" if case.task == "provision" else "delete"
        kind = "group" if (case.target, verb) == ("aks", "delete") else "cluster"
        cloud.fail(f"stuck-{verb}")
        self.trigger(case)
        try:
            wait_for(lambda: any((op.verb, op.kind, op.ended) == (verb, kind, None) for op in cloud.operations), verb)
            yield
        finally:
            cloud.heal(f"stuck-{verb}")

    def read(self, case, path):
        return self.world.stores["s3"].read(f"{case.job}/{path}")

    def assert_nothing_is_left(self):
        self.world.assert_the_clouds_are_clean()
        for cloud in (self.world.google, self.world.azure):
            assert [each for each in processes_of(cloud.folder) if Path(each.cwd()) != Path.cwd()] == []
        super().assert_nothing_is_left()

    def clear_away(self, case):
        self.cloud(case).heal()
        super().clear_away(case)


class OwnProgramStage(CloudStage):
    """On `pulumi`, with a program for the stand-in Google that Mayfly knows nothing of."""

    def __init__(self, world, inbox):
        super().__init__(world)
        self._inbox = inbox

    def cloud(self, case):
        return self.world.google

    def job_keys(self, case):
        run = SAVE if case.task in ("provision", "destroy") else f"{WAIT_FOR_GATE}; {SAVE}"
        keys = {"run": run, "image": "python:3.13-slim", "placements": [ON_ITS_CLOUD]}
        return keys | {"alerts": {"email": ["ml@example.com"]}} | self.world.storage("s3")

    def gates(self):
        with suppress(FileNotFoundError):
            return [
                path.with_name("gate")
                for path in self.world.google.folder.glob(f"*/stand-in/cluster/node*/{WORKDIR}/waiting-*")
            ]
        return []

    @contextmanager
    def held(self, case):
        with (CloudStage if case.task in ("provision", "destroy") else Stage).held(self, case):
            pid = self.task(case)["pid"]
            workers = [each for each in self.airflow() if each.pid == pid]
            yield
            # Airflow kills a task seconds after it is marked or cleared, and a real create takes far longer than that.
            if case.task == "provision" and self.airflow() and self.task(case)["state"] != "running":
                wait_for(lambda: not any(map(processes.is_alive, workers)), "the task's death")

    def confirm(self, case):
        """Checks that the reaper keeps the run open and has alerted, and then does what the alert asks for."""
        self.project.start("reap").finish(1)
        [lease] = self.leases(case, "open")
        [alert] = self._inbox.about(f"{case.job}: a cluster could not be destroyed")
        assert f"mayfly down {lease['run']} --confirm-gone" in alert
        assert "gcp:container/cluster:Cluster training" in alert or not self.has_a_cluster()
        delete_by_hand(self.world.google)
        self.project.start("down", lease["run"], "--confirm-gone").finish(0)

    def clear_away(self, case):
        super().clear_away(case)
        delete_by_hand(self.world.google)
        for lease in self.leases(case, "open"):
            self.project.start("down", lease["run"], "--confirm-gone").process.wait()


class AzureMlStage(CloudStage):
    def job_keys(self, case):
        run = SAVE if case.task in ("provision", "destroy") else f"{WAIT_FOR_GATE}; {SAVE}"
        return {"run": run, "placements": [AZUREML], "storage": self.world.stores["az"].url}

    def gates(self):
        return self.world.gates_on_azureml()

    def held(self, case):
        return (CloudStage if case.task in ("provision", "destroy") else Stage).held(self, case)

    def read(self, case, path):
        return self.world.stores["az"].read(f"{case.job}/{path}")

    def assert_nothing_is_left(self):
        service = self.world.azure.ml
        assert len(service.submissions) == len(set(service.submissions))
        assert service.computes_deleted_under_a_job == []
        super().assert_nothing_is_left()
