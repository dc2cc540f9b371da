import time
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

import psutil
import pytest

from mayfly import names
from mayfly.errors import MachineError
from mayfly.job import Job
from mayfly.lifecycle.run.start import new_lease
from mayfly.lifecycle.step.lookup import gang_spec
from mayfly.names import RunKey
from mayfly.targets.local import machine
from mayfly.util import processes
from mayfly.util.clock import Clock

CHECKOUT = Path(__file__).parents[2]


@dataclass
class ClockAfter(Clock):
    moment: datetime

    def now(self):
        return self.moment + timedelta(seconds=1)


def wait_for(condition, what, seconds=180, pause=0.05):
    """Returns the condition's first true value. The limit only keeps a broken test from hanging."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(pause)
    return value


def make_lease(dag_run_id="manual", **keys):
    job = Job.model_validate({"name": "job", "run": "true"} | keys)
    run = names.run_name(job.name, dag_run_id, datetime(2026, 1, 2, tzinfo=UTC))
    return new_lease(job, run, RunKey(job.name, dag_run_id))


def needs_local_clusters():
    try:
        machine.check()
    except MachineError as error:
        pytest.skip(str(error))


def processes_of(folder):
    """The live processes that work in the folder or name it."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if processes.is_alive(process) and str(folder) in " ".join([process.cwd(), *process.cmdline()]):
                found.append(process)
    return found


def stacks_in(backend):
    return sorted(path.name for path in Path(backend, ".pulumi").glob("stacks/*/*.json*"))


def spec_of(lease):
    """The spec of the gang on the lease's first cluster."""
    return gang_spec(lease, lease.clusters[0])


def labels_of(lease):
    return lease.labels(lease.deadline)
