"""Mayfly's real state, lifecycle and reaper, on two machines that share a folder, with all that is slow faked."""

import itertools
import json
import logging
import os
import re
import shutil
import tempfile
import threading
import time
from datetime import datetime, timedelta
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace

import pytest

from mayfly import names, records, settings, watchdog
from mayfly.cli import stopping
from mayfly.cluster import DEADLINE_LABEL, INSTALLATION_LABEL, RUN_LABEL
from mayfly.errors import MayflyError, StateError
from mayfly.gang.kubernetes.api import KubernetesApi
from mayfly.job import Job
from mayfly.lifecycle.cluster import destroy
from mayfly.reaper import sweep
from mayfly.state import locks, stacks
from mayfly.state.store import FolderStore
from mayfly.storage import run_storage
from mayfly.targets import registry
from mayfly.util import background, files
from tests.support.model_cloud import HOUR, MINUTE, Cloud, ModelEngine, ModelTarget, Resource, Storage
from tests.support.model_processes import SECONDS_TO_A_RETRY, ModelClock, Scheduler, current, effect
from tests.support.model_runs import TASKS, Run

MACHINES = ("here", "there")  # Airflow is on the first
STRANGERS = ("another installation's", "copied labels", "copied labels and a like name", "no labels")
DAMAGES = {
    "cut short": lambda text: text[: len(text) // 2],
    "empty": lambda text: b"",
    "newer": lambda text: json.dumps(json.loads(text) | {"version": 99}).encode(),
}
_INSTALLATION = "0123456789ab"
_AN_UNEXPLAINED_ERROR = re.compile(r"(?!Connection)\w+(Error|Exception|Iteration): ")


class World:
    """`wrongs` lists what must never happen, and `seen` what did happen that a test may want to have reached."""

    cloud_class, target_class = Cloud, ModelTarget

    def __init__(self):
        self._folder = Path(tempfile.mkdtemp(prefix="mayfly-model-")).resolve()
        self.state = self._folder / "state"
        self.scheduler = Scheduler({machine: self._folder / machine for machine in MACHINES})
        self.cloud = self.cloud_class(self.scheduler, self._witness)
        self.runs, self.wrongs, self.seen = {}, [], set()
        self.cut_off = set()  # the machines that cannot reach the state
        self.read_only = set()  # and those that can only read it
        self.damaged = {}  # by run: the good text, the bad one, and the number of the next process
        for folder in (self.state / "pulumi", self._folder / "storage"):
            folder.mkdir(parents=True)
        for secret in ("installation", "pulumi/passphrase"):
            (self.state / secret).write_text(_INSTALLATION)
        self._patch = pytest.MonkeyPatch()
        self._fake_the_machines()
        self._fake_the_cloud()
        self._watch_the_state()

    def close(self):
        self.kill_all()
        self._patch.undo()
        logging.disable(logging.NOTSET)
        shutil.rmtree(self._folder)

    # Runs.

    def add_run(self, placements=(("east", "works"),), *, hours=24, keep=False, pods="training", **keys):
        name = f"run-{len(self.runs)}"
        job = Job(
            name="job",
            run="true",
            placements=[{"target": "model", "account": account} for account, _ in placements],
            storage=str(self._folder / "storage"),
            max_duration=f"{hours}h",
            **keys,
        )
        for index, (account, how) in enumerate(placements):
            cluster = names.cluster_name(_INSTALLATION, job.name, name, index)
            self.cloud.creates[cluster] = how
            if how == "finds its name taken":
                self.cloud.add(Resource(cluster, account, {}))
        self.runs[name] = Run(name, job, self, timedelta(minutes=30) if keep else None, pods)
        return self.runs[name]

    def worker_of(self, run):
        """Starts the next task, unless one runs."""
        if run.task and not (run.worker and run.worker.is_alive):
            run.worker = self.scheduler.start("worker", "here", run.work)
        return run.worker

    def drive(self, run, through="train"):
        """Stops early at a task that waits, as `train` does for its pods."""
        while run.task and TASKS.index(run.task) <= TASKS.index(through):
            self.scheduler.advance(self.worker_of(run))
            if run.worker.error:  # which Airflow's stand-in does not expect, and would meet again for ever
                raise run.worker.error
            if run.worker.is_alive:
                break
        return run

    def kill_worker(self, run, *, retried=True):
        if run.worker and run.worker.is_alive:
            self.seen.add(f"a worker was killed in {run.task}")
            self.scheduler.kill(run.worker)
            run.lose_a_try(retried=retried)

    def kill_all(self):
        for run in self.runs.values():
            self.kill_worker(run)
        for process in self.scheduler.alive:
            self.scheduler.kill(process)

    def stop(self, run, machine, *, saving):
        run.was_stopped = True
        return self.scheduler.start("command", machine, partial(stopping.stop_run, run.name, saving=saving))

    # Reapers and time.

    def start_reaper(self, machine="here", *, dry_run=False):
        told = []
        reaper = self.scheduler.start(
            "dry run" if dry_run else "reaper",
            machine,
            partial(sweep.sweep, dry_run=dry_run, tell=partial(self._hear, told), clock=ModelClock(self.scheduler)),
        )
        reaper.findings = told
        return reaper

    def sweep(self, machine="here", *, dry_run=False):
        return self.wait_for(self.start_reaper(machine, dry_run=dry_run))

    def wait_for(self, process):
        """For a few minutes at most."""
        self.scheduler.advance(process)
        for seconds in (15, 15, 2 * MINUTE):
            if process.is_alive:
                self.pass_time(seconds)
                self.scheduler.advance(process)
        return process

    def pass_time(self, seconds):
        self.scheduler.settle()
        self.scheduler.move_the_clock(seconds)
        self.cloud.catch_up()
        if "here" not in self.cut_off | self.read_only and seconds >= SECONDS_TO_A_RETRY:
            for run in self.runs.values():
                if run.worker and run.worker.is_alive:
                    run.note_attendance()

    # Faults.

    def add_stranger(self, kind, account="east"):
        """Each is idle and long past its deadline, so only its owner keeps it from being reaped."""
        run, owner = next(iter(self.runs), "run-0"), "ffffffffffff" if kind == STRANGERS[0] else _INSTALLATION
        name = {
            "copied labels": f"{names.cluster_name(owner, 'job', run, 0)}-copy",
            "copied labels and a like name": "mayfly-job-0123456789ab",
        }.get(kind, names.cluster_name(owner, "job", run, 9))
        labels = {} if kind == "no labels" else {INSTALLATION_LABEL: owner, RUN_LABEL: run, DEADLINE_LABEL: "1"}
        self.cloud.add(Resource(name, account, labels))

    def preempt(self, run, *, sold_out=False):
        for cluster in self.cloud.ours:
            if cluster.run == run.name and cluster.gang and cluster.gang.state == "training":
                self.cloud.end(cluster.gang, "preempted")
                self.cloud.sold_out |= {cluster.account} if sold_out else set()

    def lease_file(self, run):
        return self.state / "leases" / "open" / f"{run.name}.json"

    def damage_lease(self, run, how):
        if self._has_a_good_lease(run):
            good = self.lease_file(run).read_bytes()
            self.damaged[run.name] = good, DAMAGES[how](good), len(self.scheduler.processes)
            self.lease_file(run).write_bytes(self.damaged[run.name][1])

    def lose_lease(self, run):
        if self._has_a_good_lease(run):
            self.lease_file(run).unlink()
            run.lease_is_lost = True

    def mend_leases(self):
        self.check()
        while self.damaged:
            name, (good, *_) = self.damaged.popitem()
            self.lease_file(self.runs[name]).write_bytes(good)

    def heal(self):
        self.cut_off, self.cloud.down, self.cloud.lies, self.cloud.seconds_to_delete = set(), set(), 0, 0
        self.cloud.sold_out.clear()
        self.cloud.rejecting.clear()
        self.read_only, self.cloud.storage_is_full = set(), False
        self.cloud.storage_is_down = False

    def _has_a_good_lease(self, run):
        self.scheduler.settle()  # an edit that is under way would undo the fault
        return self.lease_file(run).exists() and run.name not in self.damaged

    # Judging.

    def check(self):
        for process in self.scheduler.processes:
            if process.error and not isinstance(process.error, MayflyError):
                raise process.error
        assert not self.wrongs, self.wrongs[0]
        for name, (_, bad, _) in self.damaged.items():
            file = self.lease_file(self.runs[name])
            assert file.exists(), f"the damaged lease of {name} was deleted"
            assert file.read_bytes() == bad, f"the damaged lease of {name} was changed"

    def check_that_nothing_leaks(self):
        """Airflow never comes back. One sweep ends all that is idle, and one after the deadlines ends the rest."""
        self.kill_all()
        self.heal()
        self.pass_time(HOUR)
        idle = [each for each in self.cloud.ours if not (each.gang and each.gang.is_alive)]
        self.sweep()
        self.check()
        left = [each.name for each in idle if each in self.cloud.ours and each.run not in self.damaged]
        assert not left, f"a leak: {left} idled through a sweep"
        self.mend_leases()
        if self.cloud.ours or self.cloud.landing or self._open_leases():
            self.pass_time(48 * HOUR)
            self.sweep()
            self.check()
        assert not self.cloud.ours, f"a leak: {self.cloud.ours} outlived the deadline and a sweep"
        if self._open_leases():  # files that do not check out get a second chance, which costs nothing
            self.pass_time(HOUR)
            self.sweep()
            self.check()
        assert not self._open_leases(), f"a leak: {self._open_leases()} stayed open"
        assert not self.scheduler.alive, "a leak: the sweep never ended"

    def files(self):
        return {path: path.read_bytes() for path in self.state.rglob("*") if path.is_file()}

    def _open_leases(self):
        return [name for name, run in self.runs.items() if self.lease_file(run).exists()]

    def _hear(self, told, finding):
        told.append(finding)
        self.seen.add(f"{finding.action}: {finding.reason}")
        if finding.action == "problem" and _AN_UNEXPLAINED_ERROR.match(finding.reason):
            self.wrongs.append(f"the reaper stumbled: {finding}")

    def _witness(self, resource, act):
        process = current()
        if not resource.run:
            self.wrongs.append(f"somebody else's cluster was {act}: {resource}")
        elif process.role == "dry run":
            self.wrongs.append(f"a dry run {act} {resource.name}")
        elif process.role == "reaper":
            if resource.run in self.damaged and process.number >= self.damaged[resource.run][2]:
                self.wrongs.append(f"{resource.name} was {act} although its lease cannot be read")
            # A late create of an earlier placement is no part of the run any more.
            if not resource.landed_late:
                self._judge_reaping(self.runs[resource.run], f"its cluster was {act}")

    def _judge_reaping(self, run, how):
        if run.is_healthy:
            self.wrongs.append(f"a healthy run was reaped: {run.name} in {run.task}, {how}")
        run.was_reaped = True

    def _judge_lease(self, lease):
        run = self.runs[lease["run"]]
        if lease["taken_over"] and current().role == "reaper":
            self._judge_reaping(run, lease["taken_over"])
        if run.closed_as not in {None, lease["outcome"]}:
            self.wrongs.append(f"{run.name} was closed as {run.closed_as}, and then became {lease['outcome']}")
        if lease["outcome"] == "success" and not run.closed_as:
            self.seen.add(f"green by a {current().role}")
            evidence = {
                "its pods succeeded": run.gang and run.gang.state == "succeeded",
                "its files are stored": f"{run.job.storage}/job/{run.name}/manifest.json" in self.cloud.storage,
                "its cluster is gone": all(each.run != run.name or each.landed_late for each in self.cloud.ours),
            }
            self.wrongs += [f"{run.name} is green, but not so: {what}" for what, holds in evidence.items() if not holds]
        if sum(each["state"] in {"creating", "ready"} for each in lease["clusters"]) > 1:
            self.wrongs.append(f"{run.name} pays for two clusters at once")
        if (first := lease["attempts"].get("1")) and first["ended"]:
            self.seen.update(["a gang was restarted"] * (lease["attempt"] > 1))
            self.seen.update(
                "a run failed over" for each in lease["clusters"] if (each["since"] or "") >= first["ended"]
            )
        if lease["closed"]:
            run.closed_as = lease["outcome"]

    # The fakes.

    def _fake_the_machines(self):
        patch, scheduler, tickets = self._patch, self.scheduler, itertools.count()
        logging.disable(logging.WARNING)
        patch.setenv("MAYFLY_STATE", str(self.state))
        patch.setenv("MAYFLY_HOME", str(self._folder / "here"))
        patch.delenv("MAYFLY_SILENCE", raising=False)
        for name, fake in {"time": lambda: scheduler.now, "monotonic": lambda: scheduler.now}.items():
            patch.setattr(time, name, partial(_in_processes, fake, getattr(time, name)))
        patch.setattr(time, "sleep", partial(_in_processes, scheduler.sleep, time.sleep))
        patch.setattr(
            records, "datetime", SimpleNamespace(now=lambda zone: datetime.fromtimestamp(scheduler.now, zone))
        )
        patch.setattr(background, "repeating", scheduler.repeating)
        for module in (background, sweep):
            patch.setattr(module, "threading", SimpleNamespace(Thread=scheduler.thread, Lock=threading.Lock))
        patch.setattr(sweep, "queue", SimpleNamespace(Queue=scheduler.queue, Empty=sweep.queue.Empty))
        patch.setattr(destroy, "_pulumi_turns", threading.Semaphore(1000))  # all the processes share this one
        patch.setattr(locks, "secrets", SimpleNamespace(token_hex=lambda _: f"{next(tickets):06}"))
        patch.setattr(stopping, "say", lambda *_: None)
        patch.setattr(stopping, "on_interrupt", lambda: None)
        # Only for speed.
        patch.setattr(os, "fsync", lambda _: None)
        patch.setattr(watchdog, "in_a_thread", lambda _, work, *__, **___: work())
        patch.setattr(files, "ensure_a_temporary_folder", lambda: None)
        for name in ("home", "private_home", "home_id", "state"):
            patch.setattr(settings, name, _once_a_machine(getattr(settings, name)))

    def _fake_the_cloud(self):
        patch, cloud = self._patch, self.cloud
        target, others = self.target_class(cloud), registry.target_named
        patch.setattr(registry, "target_named", lambda name: target if name == target.name else others(name))
        patch.setattr(stacks, "Engine", partial(ModelEngine, cloud))
        patch.setattr(run_storage, "RCLONE", SimpleNamespace(path=lambda: None))
        patch.setattr(run_storage, "Rclone", lambda *_: Storage(cloud))
        patch.setattr(KubernetesApi, "_send", lambda api, *request: cloud.answer(api._kubeconfig(), *request))

    def _watch_the_state(self):
        def watched(verb, real):
            def use(store, path, *text, **options):
                effect()
                if current() and current().machine in self.cut_off:
                    raise StateError("The state cannot be reached.")
                if verb in {"write", "delete"} and current().role == "dry run":
                    self.wrongs.append(f"a dry run changed {path}")
                if verb in {"write", "delete"} and current().machine in self.read_only:
                    raise StateError("The state is full.")
                if verb == "write" and path.startswith(("leases/open/", "leases/closed/")):
                    self._judge_lease(json.loads(*text))
                return real(store, path, *text, **options)

            return use

        for verb in ("read", "names", "write", "delete"):
            self._patch.setattr(FolderStore, verb, watched(verb, getattr(FolderStore, verb)))


def _in_processes(fake, real, *arguments):
    return (fake if current() else real)(*arguments)


def _once_a_machine(function):
    by_home = cache(lambda _: function())
    return lambda: by_home(os.environ["MAYFLY_HOME"])
