"""A run's steps in this process, with the real engine, cluster and pods, and no Airflow."""

import time
from contextlib import suppress

import yaml

from mayfly import names
from mayfly.errors import MayflyError, UnreachableError
from mayfly.lifecycle import phases
from mayfly.lifecycle.cluster.destroy import destroy
from mayfly.lifecycle.cluster.provision import provision
from mayfly.lifecycle.run.start import new_lease, open_run
from mayfly.lifecycle.runtime import Runtime
from mayfly.lifecycle.step import launch, restart_policy
from mayfly.lifecycle.step.checkpoints import checkpoints_of
from mayfly.lifecycle.step.collect import collect
from mayfly.lifecycle.step.lookup import gang_of
from mayfly.names import RunKey
from mayfly.planning.validation import load_job
from mayfly.records import now
from mayfly.state.leases import LeaseStore
from mayfly.state.stacks import new_engine
from mayfly.storage.run_storage import RunStorage
from tests.support import wait_for


class BareRun:
    build_pod = dict

    def __init__(self, folder, name="job", **keys):
        path = folder / f"{name}.yaml"
        path.write_text(yaml.safe_dump(keys))
        job, run_id = load_job(path), str(time.time_ns())
        self.name, self._watch = names.run_name(job.name, run_id, now()), None
        open_run(new_lease(job, self.name, RunKey(job.name, run_id)))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        destroy(self.name, new_engine())

    @property
    def lease(self):
        return LeaseStore().get(self.name)

    @property
    def gang(self):
        return gang_of(self.name)

    def provision(self):
        provision(self.name, Runtime(build_pod=self.build_pod))

    def launch(self):
        """The first attempt, or the next."""
        if not self.lease.step.attempts:
            self.provision()
            phases.begin(self.name, "train")
        self._watch = launch.running_gang(self.name, Runtime(build_pod=self.build_pod)).watch()

    def watch_until(self, condition, what):
        def has_come():
            assert not (ending := self._watch.poll()), ending
            return condition()

        return wait_for(has_come, what, pause=0.2)

    def wait_to_print(self, text, rank=0):
        def has_printed():
            found = self.gang.status().ranks[rank]
            with suppress(UnreachableError):  # the kubelet serves no log until it has noted the container's start
                return found.report and text in "".join(
                    self._watch.gang.echoed_output(found.pod["metadata"]["name"], 600, 99)
                )

        self.watch_until(has_printed, repr(text))

    def ending(self):
        return wait_for(self._watch.poll, "the attempt's end", pause=0.2)

    def restart(self):
        """Returns how the attempt has ended."""
        restart_policy.record_failure(self.name, ending := self.ending())
        self.launch()
        return ending

    def finish(self):
        """Returns the cause, or None for a success."""
        if not self._watch:
            self.launch()
        cause = self.ending().cause
        phases.end(self.name, "train", *[MayflyError(cause)] * bool(cause))
        collect(self.name, lambda: None)
        return cause

    def stored(self, path):
        storage = RunStorage(self.lease)
        return (storage.rclone.read(f"{storage.layout.root}/{path}") or b"").decode()

    def log(self, rank=0):
        return self.stored(f"logs/attempt-{self.lease.step.attempt}/rank-{rank}.log")

    def checkpoints(self):
        """The files of the newest snapshot."""
        snapshots = checkpoints_of(self.lease).commit_pending()
        return sorted(each.path for snapshot in snapshots[:1] for each in snapshot.entries)
