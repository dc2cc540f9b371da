"""Reads the telemetry of a gang's attempts."""

import logging
from contextlib import suppress

from mayfly.errors import MayflyError, RecordError
from mayfly.lease import Lease
from mayfly.lifecycle.step.lookup import current_gang
from mayfly.storage.run_storage import RunStorage
from mayfly.telemetry.digest import Digest

log = logging.getLogger(__name__)


def digests_of(lease: Lease) -> list[Digest]:
    """Returns the digest of each rank in each attempt, in that order. Raises StorageError."""
    if not lease.step.attempts:
        return []
    storage = RunStorage(lease)
    folder = storage.layout.all_telemetry
    texts = {f"{folder}/{name}": text for name, text in storage.rclone.read_all(folder, are_changing=True).items()}
    if lease.ready_cluster and lease.step.has_an_open_attempt and not (lease.job.bucket or lease.has_ended("train")):
        with suppress(MayflyError):
            texts |= {f"pod {number}": text for number, text in enumerate(current_gang(lease).unstored_telemetry())}
    found: dict[tuple[int, int], Digest] = {}
    for origin, text in texts.items():
        try:
            digest = Digest.parse(text, origin)
            found |= {(digest.attempt, digest.rank): digest}
        except RecordError as error:
            log.warning("%s", error)
    return [found[key] for key in sorted(found)]
