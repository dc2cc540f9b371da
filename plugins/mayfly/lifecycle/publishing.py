"""What makes a run its job's latest: latest.json, and the content of the Asset's event."""

import hashlib
from collections.abc import Container, Iterable
from contextlib import AbstractContextManager, suppress
from datetime import datetime
from typing import Any, NamedTuple

from mayfly import names
from mayfly.errors import BadInputError, RecordError, StorageError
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
_PROMOTIONS_KEPT = 1000


class Promotion(Record):
    """The last time that somebody chose a job's latest run by hand. The page reads this, and not each storage."""

    run: str
    at: datetime
    by: str
    earlier: list[tuple[datetime, str]] = []  # the time and the run of each promotion before

    @classmethod
    def all(cls) -> list["Promotion"]:
        return store.parse_all(cls, _FOLDER, lambda _: None)


class Publication(NamedTuple):
    """A moment at which a run became its job's latest."""

    at: float
    run: str
    is_a_promotion: bool = False


def publications(
    published: Iterable[Publication], runs: Container[str], promotions: Iterable[Promotion]
) -> list[Publication]:
    """Returns the runs that were `published` as they ended and the promotions of any of `runs`, the oldest first."""
    by_hand = (pair for each in promotions for pair in (*each.earlier, (each.at, each.run)))
    return sorted([*published, *(Publication(at.timestamp(), run, True) for at, run in by_hand if run in runs)])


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
        promotion = _record_promotion(lease.run, by, f"{_FOLDER}/{names.digest(storage.layout.latest, length=24)}.json")
    return result_of(lease, promotion)


def _record_promotion(run: str, by: str, path: str) -> Promotion:
    promotion = Promotion(run=run, at=now(), by=by)
    with suppress(RecordError):  # which only the page's comparisons would miss
        if text := store.current().read(path):
            last = Promotion.parse(text, path)
            promotion.earlier = [*last.earlier, (last.at, last.run)][-_PROMOTIONS_KEPT:]
    store.current().write(path, promotion.to_json())
    return promotion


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
