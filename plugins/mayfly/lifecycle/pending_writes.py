"""
Lets a run end while the state cannot be written.

The refused writes wait in the run's storage, where the run's next task or any reaper finds them. They go into the state
as soon as that can be written again.
"""

import hashlib
import hmac
import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import PurePosixPath

from mayfly.causes import Cause
from mayfly.errors import MayflyError, Reason, RecordError, StateError, UnrecordedError
from mayfly.lease import Lease
from mayfly.names import StepKey
from mayfly.records import Record, now
from mayfly.state import identity, store
from mayfly.state.leases import LeaseStore, path_of
from mayfly.state.overlay import Overlay, Writes
from mayfly.storage.run_storage import RunStorage
from mayfly.transfer.retry import retry_storage
from mayfly.util import files

log = logging.getLogger(__name__)

_SECONDS_FOR_A_CALL, _SECONDS_OF_RETRIES = 15, 10


class PendingWrites(Record):
    """The writes that the state has refused, as they are kept in the run's storage."""

    base_sha256: str  # of the stored lease on which they are based
    writes: dict[str, str | None]
    stop: str | None = None  # why somebody has stopped the run. It applies even if the lease has changed since.
    signature: str = ""  # pods can write to the storage, and must not reach the state through it


@contextmanager
def allowed(lease: Lease, *, may_exist: bool = True, stop: str | None = None) -> Iterator[bool]:
    """
    Lets the block go on when the state refuses a write, and first applies any earlier pending writes.

    With `may_exist=False` it skips the search for those. Yields False if that search has failed. Raises UnrecordedError
    if the storage refuses the writes too.
    """
    if isinstance(store.current(), Overlay):
        yield True
        return
    files.ensure_a_temporary_folder()
    with store.overlaid(path_of("open", lease.run)) as overlay:
        found, was_readable = _load(lease) if may_exist else (None, True)
        if found and _is_signed(lease, overlay, found):
            _apply(lease, overlay, found)
            stop = stop or found.stop
        elif found:
            _delete(lease)
        before = overlay.pending
        try:
            yield was_readable
        except BaseException:
            with suppress(UnrecordedError):
                _persist(lease, overlay, before, stop)
            raise
        _persist(lease, overlay, before, stop)


def apply_pending(run: str) -> None:
    """
    Applies the run's pending writes.

    Call it before work that must not go on after a `down` or a `cancel` that the state had refused.
    """
    with allowed(LeaseStore().get(StepKey.parse(run).run)):
        pass


def announce(lease: Lease, stop: str) -> None:
    """Stores the pending writes now, so that a DAG that still runs learns why its run ends before its verdict."""
    if isinstance(overlay := store.current(), Overlay):
        with suppress(UnrecordedError):
            _persist(lease, overlay, {}, stop)


def are_in_use() -> bool:
    """Returns whether the state has refused a write. Other processes then cannot see what this one records."""
    return isinstance(overlay := store.current(), Overlay) and overlay.refusal is not None


def raise_if_lease_changed(run: str) -> None:
    """
    Raises StateError if somebody else has changed the lease while our writes were pending.

    Call it before an action that cannot be undone.
    """
    overlay = store.current()
    if isinstance(overlay, Overlay) and overlay.refusal and overlay.place.read(path_of("open", run)) != overlay.base:
        raise StateError(f"The lease of {run} has changed while the state could not be written. Try again.")


def record_now(lease: Lease) -> None:
    """Writes what is pending to the state. Raises UnrecordedError if the state still refuses it."""
    if isinstance(overlay := store.current(), Overlay) and overlay.refusal and not _replay(lease, overlay):
        raise UnrecordedError(
            f"Its cluster is gone, but that is not on record yet. {overlay.refusal}\n"
            "Once that is fixed, the run's next task or the reaper records it."
        )


def try_to_record(lease: Lease) -> None:
    """
    Writes what is pending to the state, if it can.

    Call it during a long wait, which would otherwise never see the state's changes.
    """
    with suppress(UnrecordedError):
        record_now(lease)


def _load(lease: Lease) -> tuple[PendingWrites | None, bool]:
    """Returns the pending writes in the run's storage, and whether the storage could be read."""
    try:
        return retry_storage(partial(_stored, lease), _SECONDS_OF_RETRIES), True
    except MayflyError as error:
        log.debug("%s", error)  # the code that needs the storage reports this
        return None, isinstance(error, RecordError)


def _is_signed(lease: Lease, overlay: Overlay, found: PendingWrites) -> bool:
    key = overlay.place.read(identity.PASSPHRASE)
    return bool(key and hmac.compare_digest(found.signature.encode(), _signature(lease, found, key).encode()))


def _apply(lease: Lease, overlay: Overlay, found: PendingWrites) -> None:
    """Replays the writes if the lease is unchanged. Otherwise it drops them, and keeps only their request to stop."""
    base = overlay.read(path_of("open", lease.run))
    if base and found.base_sha256 == hashlib.sha256(base).hexdigest():
        overlay.hold(found.writes)
        _replay(lease, overlay)
        return
    if base and found.stop:
        with LeaseStore().edit(lease.run) as stored:
            stored.take_over(Cause(reason=Reason.CANCELLED, text=found.stop), now())
    if not overlay.refusal:
        _delete(lease)


def _persist(lease: Lease, overlay: Overlay, before: Writes, stop: str | None) -> None:
    """Writes what is pending to the state, or else signs it and puts it in the run's storage."""
    if not (writes := overlay.pending) or writes == before or _replay(lease, overlay):
        return
    pending = PendingWrites(base_sha256=hashlib.sha256(overlay.base or b"").hexdigest(), writes=writes, stop=stop)
    closing = path_of("closed", lease.run)
    try:
        if not (key := overlay.place.read(identity.PASSPHRASE)):
            raise StateError("The state has no passphrase to sign it with.")
        pending.signature, storage = _signature(lease, pending, key), RunStorage(lease)
        # A reaper may have run beside the DAG, and must not overwrite the DAG's pending verdict.
        if closing in writes or not ((other := _stored(lease)) and closing in other.writes):
            storage.rclone.within(_SECONDS_FOR_A_CALL).write(storage.layout.pending_writes, pending.to_json().encode())
    except MayflyError as error:
        raise UnrecordedError(f"{overlay.refusal}\nThe storage cannot keep the record meanwhile: {error}") from None


def _replay(lease: Lease, overlay: Overlay) -> bool:
    """Tries to write what is pending to the state. Returns whether nothing is pending any more."""
    try:
        with store.without_overlay():
            is_recorded = LeaseStore().replay(lease.run, overlay.base, overlay.pending)
    except StateError as error:
        overlay.refusal = error
        return False
    overlay.hold({})
    if is_recorded:
        _delete(lease)
    else:
        log.warning("Somebody else has changed the lease of %s meanwhile, and that stands.", lease.run)
    return True


def _stored(lease: Lease) -> PendingWrites | None:
    storage = RunStorage(lease)
    text = storage.rclone.within(_SECONDS_FOR_A_CALL).read(storage.layout.pending_writes)
    return PendingWrites.parse(text, storage.layout.pending_writes) if text else None


def _delete(lease: Lease) -> None:
    with suppress(MayflyError):  # they no longer fit the lease
        storage = RunStorage(lease)
        name = PurePosixPath(storage.layout.pending_writes).name
        storage.rclone.within(_SECONDS_FOR_A_CALL).delete_files(storage.layout.root, [name])


def _signature(lease: Lease, pending: PendingWrites, key: bytes) -> str:
    signed = json.dumps([lease.run, pending.base_sha256, pending.writes, pending.stop])
    return hmac.new(key, signed.encode(), hashlib.sha256).hexdigest()
