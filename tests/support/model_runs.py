"""A run of the model: its DAG's tasks without Airflow, and what is true of it whatever its lease says."""

import math

from mayfly.errors import MayflyError, StateError, UnreachableError
from mayfly.lifecycle import pending_writes, phases
from mayfly.lifecycle.cluster.destroy import destroy
from mayfly.lifecycle.cluster.provision import provision
from mayfly.lifecycle.request import RunRequestFile
from mayfly.lifecycle.run import start, verdict
from mayfly.lifecycle.run.keep import wait_for_keep_expiry
from mayfly.lifecycle.runtime import Runtime
from mayfly.lifecycle.step.collect import collect, collect_if_skipped
from mayfly.lifecycle.step.reconcile import Failed, follow_to_the_end, reconcile
from mayfly.names import RunKey
from mayfly.state import heartbeats
from mayfly.state.leases import LeaseStore
from mayfly.state.stacks import new_engine
from tests.support.model_cloud import HOUR, MINUTE, SECONDS_TO_DESTROY, USD_PER_HOUR
from tests.support.model_processes import ModelClock

TASKS = ("lease", "provision", "train", "collect", "destroy", "verdict")
_RETRIED = {"train": StateError, "collect": UnreachableError, "destroy": MayflyError, "verdict": UnreachableError}
_RETRIES = phases.RETRIES | {"provision": 2}  # which somebody may clear by hand
_SURELY_NOT_SILENT = 8 * MINUTE  # a heartbeat lasts 10, and may be 1 old


class Run:
    def __init__(self, name, job, world, keep, pods):
        self.name, self.job, self._world, self._keep = name, job, world, keep
        self._cloud = world.cloud
        self._cloud.first_states[name] = pods
        self.states, self.tries, self.worker = {}, 0, None
        self.attended_at, self.cap_at = -math.inf, math.inf
        self.has_failed = self.was_stopped = self.was_reaped = self.lease_is_lost = False
        self.closed_as, self._has_given_up = None, False

    @property
    def task(self):
        """The one that runs, or is next. None once the DAG has ended."""
        return next((task for task in TASKS if task not in self.states), None)

    @property
    def gang(self):
        return self._cloud.gangs.get(self.name)

    @property
    def is_training(self):
        return any(each.gang and each.gang.state == "training" for each in self._cloud.ours if each.run == self.name)

    @property
    def is_healthy(self):
        if self.has_failed or self.was_stopped or self.was_reaped or self._now >= self.cap_at - SECONDS_TO_DESTROY:
            return False
        if self._has_given_up:
            return False
        if self.is_training and self.task == "train":
            return True
        return self._now < self.attended_at + _SURELY_NOT_SILENT and not self.lease_is_lost and self.task != "verdict"

    def note_attendance(self):
        if "here" not in self._world.read_only:
            self.attended_at = self._now

    def end_task(self, state):
        """And skips what Airflow's trigger rules would."""
        task, self.tries = self.task, 0
        self.states[task] = state
        if state != "success":
            self.has_failed = True
            skipped = {"lease": ("provision", "train", "collect", "destroy"), "provision": ("train", "collect")}
            self.states |= dict.fromkeys(skipped.get(task, ()), "upstream_failed")

    def lose_a_try(self, *, retried):
        self.tries += 1
        if not retried or self.tries > _RETRIES[self.task]:
            self.end_task("failed")

    def work(self):
        try:
            getattr(self, f"_{self.task}")()
        except MayflyError as error:
            task = self.task
            self.lose_a_try(retried=isinstance(error, _RETRIED.get(task, ())))
            if task in self.states and isinstance(error, StateError):
                RunRequestFile(RunKey(self.job.name, self.name)).note_a_failure(f"{task}: {error}")
        else:
            self.end_task("success")

    @property
    def _now(self):
        return self._cloud.scheduler.now

    def _lease(self):
        self.cap_at = self._now + self.job.max_duration.total_seconds()
        start.open_run(start.new_lease(self.job, self.name, RunKey(self.job.name, self.name), self._keep))
        self.note_attendance()

    def _provision(self):
        self.cap_at = min(self.cap_at, self._now + (self.job.max_cost or math.inf) / USD_PER_HOUR * HOUR - 1)
        with phases.recorded(self.name, "provision"):
            self.note_attendance()
            provision(self.name, self._runtime())

    def _train(self):
        with heartbeats.beating(self.name):
            phases.begin(self.name, "train")
            self.note_attendance()
            state = reconcile(self.name, self._runtime(), follow=self._follow)
        if isinstance(state, Failed):
            if not isinstance(state.error, MayflyError):
                raise state.error
            raise MayflyError(state.message)

    def _follow(self, gang, runtime):
        """A task that gives its gang up has failed, even if it is killed before it can tell the gang or Airflow."""
        self._has_given_up = False
        result = follow_to_the_end(gang, runtime)
        self._has_given_up = bool(result and result.cause and not result.blame)
        return result

    def _runtime(self):
        return Runtime(clock=ModelClock(self._cloud.scheduler))

    def _collect(self):
        with self._cleaning_up(after="train"), phases.recorded(self.name, "collect"):
            self.note_attendance()
            collect(self.name, lambda: None, self._runtime().clock)

    def _destroy(self):
        engine = new_engine()
        with self._cleaning_up(after="collect"):
            collect_if_skipped(self.name, engine.raise_if_stopped, print, self._runtime().clock)
            wait_for_keep_expiry(self.name, engine.raise_if_stopped)
            with phases.recorded(self.name, "destroy"):
                self.note_attendance()
                destroy(self.name, engine)

    def _verdict(self):
        with pending_writes.allowed(LeaseStore().get(self.name)):
            lease = verdict.decide(self.name, self.states, may_retry=self.tries < _RETRIES["verdict"])
        if lease.outcome != "success" or verdict.faults(lease, self.states):
            raise MayflyError(lease.cause)

    def _cleaning_up(self, after):
        lease = LeaseStore().get(self.name)
        return pending_writes.allowed(lease, may_exist=not lease.has_ended(after))
