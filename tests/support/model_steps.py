"""The model with named steps: several gangs on a cluster of limited size, and a DAG with mapped tasks."""

import json
import re
from contextlib import nullcontext
from functools import partial

from mayfly.agent.protocol import STOP
from mayfly.errors import MayflyError, StockOutError
from mayfly.gang.error_patterns import ErrorPattern, ScaleUpPolicy
from mayfly.job import Job
from mayfly.lifecycle import phases
from mayfly.lifecycle.pipeline import conclude, waiting
from mayfly.lifecycle.pipeline.advance import Queued, Task, advance
from mayfly.lifecycle.runtime import Runtime
from mayfly.lifecycle.step import gate
from mayfly.lifecycle.step.reconcile import Failed, Waiting, poll
from mayfly.names import StepKey
from mayfly.state import heartbeats
from mayfly.state.leases import LeaseStore
from mayfly.storage.run_storage import layout_of
from tests.support.model_cloud import (
    USD_PER_HOUR,
    Cloud,
    Gang,
    ModelAccess,
    ModelPlan,
    ModelTarget,
    _pod,
    _status_store,
    _wait_for_a_node,
)
from tests.support.model_processes import ModelClock, current
from tests.support.model_runs import Run
from tests.support.model_world import World

USD_PER_NODE_HOUR = 8  # of the model's USD_PER_HOUR for one node
LOSSES = [0.5, 0.2, 0.9, 0.4]
STEPS = [
    {"name": "prepare"},
    {"name": "train", "matrix": {"N": ["0", "1", "2", "3"]}, "max_parallel": 2, "best": {"min": "loss"}},
    {"name": "evaluate"},
]


class SharedCloud(Cloud):
    """A cluster has as many nodes as `capacity` gives its account. A placeholder or a live gang takes one."""

    def __init__(self, scheduler, witness):
        super().__init__(scheduler, witness)
        self.capacity, self.launches = {}, []  # each launch is its key, its cluster and its gang
        self._named, self._placeholders = {}, {}  # by cluster and name. A placeholder's value: whether it has a node.
        self.on_launch = lambda key: None
        self.half_places = False  # whether every gang lacks one more node for good

    def live(self):
        return [(key, gang) for key, cluster, gang in self.launches if gang.is_alive and cluster.name in self.clusters]

    def catch_up(self):
        for _, gang in self.live():
            if gang.stops_at <= self.scheduler.now:
                gang.limit = "it reached its cap."
                self.end(gang, "stopped")

    def launch_named(self, resource, spec, name, step_id):
        self.call(resource.account)
        if (resource.name, name) not in self._named:
            gang = Gang("training", layout_of(spec).receipt(spec.attempt, 0), spec.limits.stop.timestamp())
            self.on_launch(spec.step_key)
            self._named[resource.name, name] = gang
            self.launches.append((spec.step_key, resource, gang))
        self._placeholders.pop((resource.name, f"placeholders-{step_id}"), None)

    def answer(self, kubeconfig, method, path, body, query):
        resource = kubeconfig["resource"]
        self.call(resource.account)
        if self.clusters.get(resource.name) is not resource:
            raise ConnectionRefusedError(f"{resource.name} does not answer.")
        here, selector = resource.name, query.get("labelSelector", "")
        subject = f"{path} {selector} {body.get('metadata', {}).get('name') if isinstance(body, dict) else ''}"
        name = next(iter(re.findall(r"gang-\w+-a\d+|placeholders-\w+", subject)), "")
        gang = self._named.get((here, name))
        if name.startswith("placeholders") and "/jobs" in path:
            was_there = self._placeholders.pop((here, name), None) is not None if method == "DELETE" else True
            if method == "POST":
                self._placeholders.setdefault((here, name), False)
            return (200, b"{}") if was_there else (404, b"")
        if method == "PATCH" and gang and gang.is_alive and STOP in body["data"]:
            self._witness(resource, "stopped")
            self.end(gang, "stopped")
        if method == "DELETE" and path.endswith("-workers") and gang:
            del self._named[here, name]
            gang.state = "stopped" if gang.is_alive else gang.state
        if path.endswith(("/events", "/limitranges", "/resourcequotas")):
            return _listing([])
        if method != "GET" or path.endswith("/log"):
            return 200, b"{}"
        if name.startswith("placeholders"):
            return _listing(self._placeholder(resource, name))
        if selector.startswith("mayfly/step="):
            own = [key for key in (*self._named, *self._placeholders) if key[0] == here and selector[12:] in key[1]]
            return _listing([{"spec": {"nodeName": "node"}} for key in own if self._placeholders.get(key, True)])
        if path.endswith("/pods"):
            return _listing([_pod(gang)] if gang else [])
        return (200, json.dumps({"data": _status_store(gang)}).encode()) if gang else (404, b"")

    def _placeholder(self, resource, name):
        if (key := (resource.name, name)) not in self._placeholders:
            return []
        taken = sum(has for (cluster, _), has in self._placeholders.items() if cluster == resource.name)
        taken += sum(gang.is_alive for (cluster, _), gang in self._named.items() if cluster == resource.name)
        self._placeholders[key] |= taken < self.capacity.get(resource.account, 99)
        pods = _wait_for_a_node("pods", not self._placeholders[key])
        if self.half_places and self._placeholders[key]:
            pods[0]["spec"] = {"nodeName": "node"}
        return pods + _wait_for_a_node("pods", True) * self.half_places


def _listing(items):
    return 200, json.dumps({"items": items}).encode()


class _Plan(ModelPlan):
    def price_per_hour(self):
        return USD_PER_HOUR + USD_PER_NODE_HOUR * (self.job.num_nodes - 1)

    def price_per_node_hour(self):
        return USD_PER_NODE_HOUR


class _Access(ModelAccess):
    def scale_up_policy(self, job):
        return ScaleUpPolicy([ErrorPattern(StockOutError, "sold out", "")])


class SharedTarget(ModelTarget):
    def plan(self, job, placement):
        return _Plan(job, placement)

    def access(self, cluster):
        return _Access(cluster, self._cloud)

    def gang(self, spec):
        gang = super().gang(spec)
        names = gang.manifests.name, gang.pod_options.step_id
        gang.launch = lambda _: self._cloud.launch_named(gang.kubeconfig()["resource"], spec, *names)
        return gang


class SteppedRun(Run):
    """Its phase `train` consists of tasks: one for each step and trial, and one after each sweep."""

    seconds_to_resume = 0  # from a trigger's event to a worker

    def __init__(self, name, job, world):
        super().__init__(name, job, world, None, "training")
        self.groups = []  # of tasks that may run at once
        for step in job.all_steps:
            trials = [StepKey(name, step.name, trial) for trial in range(step.trial_count)]
            self.groups += [trials, [step.name]] if trials else [[StepKey(name, step.name)]]
        self.inner, self.inner_tries, self.workers = {}, {}, {}

    @property
    def is_training(self):
        return any(key.run == self.name and key not in self.inner for key, _ in self._cloud.live())

    @property
    def is_healthy(self):
        is_within_its_cap = self._now < self.cap_at - 3600
        return (
            self.task == "train"
            and self.is_training
            and is_within_its_cap
            and not (self.was_stopped or self.was_reaped)
        )

    def due(self):
        """The tasks of `train` that Airflow would run now. It skips those that a failure rules out."""
        has_failed = False
        for group in self.groups if self.task == "train" else ():
            if has_failed and not isinstance(group[0], str):
                self.inner |= dict.fromkeys(group, "upstream_failed")
            if waits := [each for each in group if each not in self.inner]:
                return waits
            has_failed = any(self.inner[each] != "success" for each in group)
        if self.task == "train":
            self.end_task("failed" if has_failed else "success")
        return []

    def start_what_is_due(self):
        for task in self.due():
            if not (task in self.workers and self.workers[task].is_alive):
                self.workers[task] = self._cloud.scheduler.start("worker", "here", partial(self._work_on, task))
        if self.task and self.task != "train":
            self._world.worker_of(self)

    def kill(self, task, *, retried):
        if task in self.workers and self.workers[task].is_alive:
            self._cloud.scheduler.kill(self.workers[task])
            self._lose_a_try(task, retried)

    def _lose_a_try(self, task, retried):
        self.inner_tries[task] = self.inner_tries.get(task, 0) + 1
        if not retried or self.inner_tries[task] > phases.RETRIES["train"]:
            self.inner[task] = "failed"

    def _work_on(self, task):
        try:
            with heartbeats.beating(self.name):
                self.inner[task] = self._conclude_a_sweep(task) if isinstance(task, str) else self._advance(task)
        except MayflyError:
            self._lose_a_try(task, retried=True)

    def _conclude_a_sweep(self, step):
        return conclude.finish_sweep(self.name, step, self._runtime(), print).steps[step].outcome or "skipped"

    def _advance(self, key):
        def abandoned(trials):
            return [each for each in trials if key._replace(trial=each) in self.inner]

        def starting(trials):
            return [each for each in trials if each not in abandoned(trials)]

        def follow(gang, runtime):
            def has_an_orphan():
                return abandoned(range(len(LOSSES))) and abandoned(LeaseStore().get(key.run).steps[key.step].running)

            return poll(gang.watch(), runtime, has_an_orphan)

        clock, may_retry = ModelClock(self._cloud.scheduler), self.inner_tries.get(key, 0) < phases.RETRIES["train"]
        task = Task(follow=follow, may_retry=may_retry, abandoned=abandoned, starting=starting)
        while isinstance(state := advance(key, Runtime(clock=clock, patience=8), task), Queued | Waiting):
            if isinstance(state, Queued):
                waiting.wait(key, Runtime(clock=clock, is_only_watching=True), lambda running: bool(abandoned(running)))
                clock.sleep(self.seconds_to_resume)
        return "failed" if isinstance(state, Failed) else "success"


class SteppedWorld(World):
    cloud_class, target_class = SharedCloud, SharedTarget

    def __init__(self):
        super().__init__()
        self.cloud.on_launch = self._judge_a_launch
        self._patch.setattr(waiting, "_reading", nullcontext())
        self._patch.setattr(waiting, "_last_read", {})
        self._patch.setattr(gate, "last_metrics", self._last_metrics)
        self.has_lost_a_cluster = False

    def add_steps(self, steps=STEPS, accounts=("east",), **keys):
        name, placements = f"run-{len(self.runs)}", [{"target": "model", "account": each} for each in accounts]
        job = Job(
            name="job", run="true", steps=steps, placements=placements, storage=str(self._folder / "storage"), **keys
        )
        self.runs[name] = SteppedRun(name, job, self)
        return self.runs[name]

    def go_on(self, run, seconds=2):
        """Lets Airflow start what is due, and every task work until it waits."""
        for _ in range(2):
            run.start_what_is_due()
            self.scheduler.settle()
        self.pass_time(seconds)
        self.check()

    def until(self, run, condition, seconds=2):
        for _ in range(400):
            if condition():
                return
            self.go_on(run, seconds)
        raise AssertionError(f"it is stuck: {run.states}, {run.inner}")

    def to_the_end(self, run, outcome=lambda key: "succeeded", seconds=10):
        """Every gang that comes ends as `outcome` says."""

        def is_over():
            for key, gang in self.cloud.live():
                self.cloud.end(gang, outcome(key))
            return not run.task

        self.until(run, is_over, seconds)
        return LeaseStore().get(run.name)

    def gang(self, step, trial=None):
        return next((gang for key, gang in self.cloud.live() if key[1:] == (step, trial)), None)

    def launched(self):
        return [(key.step, key.trial, cluster.account) for key, cluster, _ in self.cloud.launches]

    def check_that_nothing_leaks(self):
        self.kill_all()
        self.heal()
        for hours in (1, 48, 1):
            self.pass_time(hours * 3600)
            self.sweep()
            self.check()
            assert self.cloud.live() or not self.cloud.ours, "a leak: a cluster idled through a sweep"
        assert not self.cloud.ours + self._open_leases(), "a leak"

    def _last_metrics(self, lease, storage):
        return {"loss": LOSSES[lease.number]} if lease.step.manifest_sha256 else {}

    def _has_succeeded(self, run, step):
        states = {
            key.trial
            for key, _, gang in self.cloud.launches
            if key[:2] == (run.name, step.name) and gang.state == "succeeded"
        }
        return len(states) >= (1 if step.best else step.trial_count or 1)

    def _judge_a_launch(self, key):
        run = self.runs[key.run]
        steps, live = run.job.all_steps, [each for each, _ in self.cloud.live() if each.run == key.run]
        step = run.job.step_named(key.step)
        earlier = [gang.state for each, _, gang in self.cloud.launches if each == key]
        rules = {
            "beside more than max_parallel": len(live) >= step.concurrency,
            "beside another step": any(each.step != key.step for each in live),
            "twice at once": key in live,
            "after it had succeeded": "succeeded" in earlier,
            "before an earlier step had succeeded": not all(
                self._has_succeeded(run, x) for x in steps[: steps.index(step)]
            ),
        }
        self.wrongs += [f"{key} was launched {how}" for how, is_broken in rules.items() if is_broken]

    def _witness(self, resource, act):
        is_cleaning_up = current().role != "worker" or self.runs[resource.run].task != "train"
        if act == "deleted" and not is_cleaning_up and self.cloud.live():
            self.wrongs.append(f"{resource.name} was given up under {self.cloud.live()}")
        super()._witness(resource, act)

    def _judge_lease(self, lease):
        run = self.runs[lease["run"]]
        if lease["taken_over"] and current().role == "reaper":
            self._judge_reaping(run, lease["taken_over"])
        if lease["outcome"] == "success":
            self.seen.add(f"green by a {current().role}")
            lacking = [each.name for each in run.job.all_steps if not self._has_succeeded(run, each)]
            self.wrongs += [f"{run.name} is green, but {each} has not succeeded" for each in lacking]
            self.wrongs += [f"{run.name} is green, and its cluster alive"] * bool(self.cloud.ours)
        if sum(each["state"] in {"creating", "ready"} for each in lease["clusters"]) > 1:
            self.wrongs.append(f"{run.name} pays for two clusters at once")
