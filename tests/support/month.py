"""Whole runs of one job in a folder's storage, with no cluster, for the tests of what is done with past runs."""

from datetime import timedelta
from pathlib import Path

import yaml

from mayfly import names
from mayfly.agent.upload import LOG, save_rank
from mayfly.lease import Origin
from mayfly.lifecycle import phases
from mayfly.lifecycle.run import repeat, verdict
from mayfly.lifecycle.run.start import new_lease, open_run
from mayfly.lifecycle.step.collect import collect
from mayfly.names import RunKey
from mayfly.planning.validation import load_job
from mayfly.records import now
from mayfly.state import store
from mayfly.state.leases import LeaseStore
from mayfly.storage.run_storage import RunStorage, layout_of
from tests.support.stored_run import ALL_GREEN


class Month:
    def __init__(self, folder):
        self.folder, self.code, self.storage, self._count = folder, folder / "code", folder / "storage", 0
        self.code.mkdir()
        (self.code / "train.py").write_text("lr = 0.1\n")

    def start(self, name="job", *, overrides=None, like=None, dag_id=None, **keys):
        overrides, path = overrides or {}, self.folder / f"{name}.yaml"
        if like:
            repeat.check_repeatable(like, overrides)
            job = repeat.job_like(like, overrides, None)
        else:
            usual = {"run": "python train.py", "workdir": "code", "storage": str(self.storage)}
            path.write_text(yaml.safe_dump(usual | keys))
            job = load_job(path, overrides)
        self._count += 1
        key = RunKey(dag_id or job.name, str(self._count))
        run = names.run_name(job.name, key.dag_run_id, now() + timedelta(minutes=self._count))
        origin = Origin(job_file=str(path), overrides=overrides, like=like and like.run)
        origin.inherited = repeat.inherited_overrides(like) if like else {}
        open_run(new_lease(job, run, key, origin=origin))
        return LeaseStore().get(run)

    def finish(self, lease, accuracy=0.9):
        results, storage = self.folder / "ranks" / lease.run, RunStorage(lease)
        (results / "artifacts").mkdir(parents=True)
        (results / LOG).write_text("trained\n")
        (results / "artifacts/model.pt").write_text("weights")
        (results / "artifacts/metrics.jsonl").write_text(f'{{"step": 1, "accuracy": {accuracy}}}\n')
        save_rank(storage.rclone, results, storage.layout, 1, 0)
        for name in ("provision", "train", "destroy"):
            phases.end(lease.run, name)
        with phases.recorded(lease.run, "collect"):
            collect(lease.run, lambda: None)
        (root_of(lease) / "checkpoints").mkdir(exist_ok=True)
        (root_of(lease) / "checkpoints/last.pt").write_text("state")
        return verdict.decide(lease.run, ALL_GREEN)

    def run(self, name="job", accuracy=0.9, days_ago=0, **keys):
        lease = self.finish(self.start(name, **keys), accuracy)
        lease.ended -= timedelta(days=days_ago)
        store.current().write(f"leases/closed/{lease.run}.json", lease.to_json())
        return lease

    def latest(self, name="job"):
        return yaml.safe_load((self.storage / name / "latest.json").read_text())["run"]

    def archives(self, name="job"):
        return sorted((self.storage / name).glob(".mayfly-workdirs/*"))


def root_of(lease):
    return Path(layout_of(lease).root)
