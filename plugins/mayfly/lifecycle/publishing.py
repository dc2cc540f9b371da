"""What makes a run its job's latest: latest.json, and the content of the Asset's event."""

import hashlib
from contextlib import AbstractContextManager
from datetime import datetime
from typing import Any

from mayfly import names
from mayfly.errors import BadInputError, StorageError
from mayfly.lease import Lease
from mayfly.lifecycle import pruned
from mayfly.lifecycle.record import Latest, RunRecord
from mayfly.provenance import masked
from mayfly.records import Record, now
from mayfly.state import locks, store
from mayfly.state.leases import LeaseStore
from mayfly.storage.manifest import Manifest
from mayfly.storage.run_storage import RunStorage, layout_of
from mayfly.util.text import outcome_word

_FOLDER = "promotions"


class Promotion(Record):
    """The last time that somebody chose a job's latest run by hand. The page reads this, and not each storage."""

    run: str
    at: datetime
    by: str

    @classmethod
    def all(cls) -> list["Promotion"]:
        return store.parse_all(cls, _FOLDER, lambda _: None)


def lock_on_the_latest(lease: Lease) -> AbstractContextManager[object]:
    return locks.lock(f"{names.slug(lease.job.name, 30)}.{names.digest(layout_of(lease).latest, length=8)}")


def write_latest(record: RunRecord, storage: RunStorage) -> None:
    assert record.ended is not None
    steps = {each.name: each.metrics for each in record.steps}
    latest = Latest(run=record.run, ended=record.ended, metrics=record.metrics, steps=steps)
    storage.rclone.write(storage.layout.latest, latest.to_json().encode())


def promote(lease: Lease, by: str) -> dict[str, Any]:
    """Makes a successful run its job's latest, and returns the content of the event that announces it."""
    if lease.outcome != "success":
        state = outcome_word(lease.outcome, lease.reason) if lease.outcome else "not ended"
        raise BadInputError(f"Only a run that has succeeded can be promoted, and {lease.run} has {state}.")
    storage = RunStorage(lease)
    with lock_on_the_latest(lease), locks.lock(pruned.LOCK):
        pruned.require_files(lease)
        _require_its_artifacts(lease, storage)
        write_latest(RunRecord.of(lease), storage)
        promotion = Promotion(run=lease.run, at=now(), by=by)
        store.current().write(f"{_FOLDER}/{names.digest(storage.layout.latest, length=24)}.json", promotion.to_json())
    return result_of(lease, promotion)


def _require_its_artifacts(lease: Lease, storage: RunStorage) -> None:
    path, text = storage.layout.manifest, storage.rclone.read(storage.layout.manifest)
    if text is None or hashlib.sha256(text).hexdigest() != lease.step.manifest_sha256:
        raise StorageError(f"{path} is missing, or is not the one that the run wrote. Promote another run.")
    sizes = {each.path: each.size for each in Manifest.parse(text, path).files}
    stored = {name: size for name, size, _ in storage.rclone.inspect(storage.layout.tree("artifacts"), sizes)}
    if lost := [name for name, size in sizes.items() if stored.get(name) != size]:
        raise StorageError(f"{storage.layout.tree('artifacts')}/{lost[0]} is missing or altered. Promote another run.")


def result_of(lease: Lease, promotion: Promotion | None = None) -> dict[str, Any]:
    """Returns the `extra` of the Asset's event, and a group's output. Its keys are public: see docs/guides/gate.md."""
    record = RunRecord.of(lease, with_steps=False).model_dump(mode="json")
    return {
        "uri": layout_of(lease).tree("artifacts"),
        **{key: record[key] for key in ("job", "run", "ended", "metrics", "estimated_cost_usd")},
        "overrides": masked(lease.origin.all_overrides),
        "gate_waived": lease.origin.gate_waived,
        "published": promotion.at.isoformat() if promotion else record["ended"] if lease.job.publish else None,
        "promoted_by": promotion.by if promotion else None,
    }


def asset_of(lease: Lease) -> str:
    if lease.origin.like and (earlier := LeaseStore().find(lease.origin.like)):  # a repeat may have had another DAG
        return asset_of(earlier)
    return names.asset_uri(lease.job.name if lease.owner.group else lease.owner.dag_id)
