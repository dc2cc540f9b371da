"""A run with named steps in this process, with the real engine, cluster and pods. Threads stand for Airflow's tasks."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import yaml

from mayfly import names
from mayfly.lease import Origin
from mayfly.lifecycle import phases
from mayfly.lifecycle.cluster.destroy import destroy
from mayfly.lifecycle.cluster.provision import provision
from mayfly.lifecycle.pipeline import conclude, waiting
from mayfly.lifecycle.pipeline.advance import Queued, Task, advance
from mayfly.lifecycle.run import resume, verdict
from mayfly.lifecycle.run.start import new_lease, open_run
from mayfly.lifecycle.runtime import Runtime
from mayfly.lifecycle.step.collect import collect
from mayfly.names import RunKey, StepKey
from mayfly.planning.validation import load_job
from mayfly.records import now
from mayfly.state.leases import LeaseStore
from mayfly.state.stacks import new_engine
from mayfly.storage.run_storage import RunStorage
from tests.support import wait_for


def reports(**metrics):
    """A command that logs these metrics, whose values may be the shell's variables."""
    row = ", ".join(f'\\"{name}\\": {value}' for name, value in metrics.items())
    return f'echo "{{{row}}}" >> $MAYFLY_OUTPUT_DIR/metrics.jsonl'


THREE_STEPS = [
    {"name": "prepare", "run": "echo data > $MAYFLY_OUTPUT_DIR/rows", "accelerators": "none"},
    {
        "name": "train",
        "run": f"echo $(cat /data/rows) $LOSS $GPUS_PER_NODE > $MAYFLY_OUTPUT_DIR/model; {reports(loss='$LOSS')}",
        "file_mounts": {"/data": "step://prepare"},
        "matrix": {"LOSS": [0.5, 0.25, 0.75]},
        "max_parallel": 2,
        "best": {"min": "loss"},
    },
    {
        "name": "evaluate",
        "run": f"echo $(cat /data) $GPUS_PER_NODE > $MAYFLY_OUTPUT_DIR/report; {reports(accuracy=0.95)}",
        "file_mounts": {"/data": "step://train/model"},
        "gate": {"metric": "accuracy", "min": 0.9},
    },
]


class BareSteps:
    """It begins in the background when it is entered."""

    def __init__(self, folder, name="job", resumes=None, overrides=None, **keys):
        path = folder / f"{name}.yaml"
        path.write_text(yaml.safe_dump(keys, sort_keys=False))
        job, run_id = load_job(path, overrides), str(time.time_ns())
        self.name, self._runtimes, self._pool = names.run_name(job.name, run_id, now()), [], ThreadPoolExecutor(40)
        resume.check_resumable(job, resumes)
        open_run(new_lease(job, self.name, RunKey(job.name, run_id), origin=Origin(resumes=resumes)))

    def __enter__(self):
        self._work = self._pool.submit(self._through_all_steps)
        return self

    def __exit__(self, *_):
        for runtime in self._runtimes:
            runtime.stop("the test has ended.")
        destroy(self.name, new_engine())
        self._pool.shutdown()

    @property
    def lease(self):
        return LeaseStore().get(self.name)

    def step(self, name, trial=None):
        return LeaseStore().get_step(StepKey(self.name, name, trial))

    def wait_for(self, condition, what):
        def has_come():
            assert not self._work.done(), self._work.result() or self.lease.phases["train"].error
            return condition()

        return wait_for(has_come, what, 300, pause=0.2)

    def wait_for_the_steps(self):
        self._work.result(600)

    def finish(self):
        """Returns the content of run.json."""
        self.wait_for_the_steps()
        with phases.recorded(self.name, "collect"):
            collect(self.name, lambda: None)
        with phases.recorded(self.name, "destroy"):
            destroy(self.name, new_engine())
        verdict.decide(self.name, dict.fromkeys(phases.PHASES, "success"))
        return json.loads(self.stored("run.json"))

    def stored(self, path):
        storage = RunStorage(self.lease)
        return (storage.rclone.read(f"{storage.layout.root}/{path}") or b"").decode()

    def _runtime(self, **options):
        secrets = lambda wanted: {name: f"{name}-value" for name in wanted}  # noqa: E731
        self._runtimes.append(Runtime(secrets=secrets, **options))
        return self._runtimes[-1]

    def _through_all_steps(self):
        with phases.recorded(self.name, "provision"):
            provision(self.name, self._runtime())
        for step in self.lease.job.all_steps:
            keys = [StepKey(self.name, step.name, each) for each in range(step.trial_count) or [None]]
            with LeaseStore().edit(self.name) as lease:  # in order, as Airflow starts them
                for key in keys:
                    lease.join_the_queue(key, now())
            list(self._pool.map(self._advance, keys))
            if step.matrix:
                conclude.finish_sweep(self.name, step.name, self._runtime(), print)
            if self.lease.steps[step.name].outcome != "success":
                return

    def _advance(self, key):
        while isinstance(advance(key, self._runtime(patience=2), Task()), Queued):
            waiting.wait(key, self._runtime(is_only_watching=True), lambda _: False)
