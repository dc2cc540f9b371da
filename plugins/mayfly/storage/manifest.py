"""Checks the stored files against the ranks' receipts, and lists the artifacts."""

from collections.abc import Mapping

from pydantic import BaseModel

from mayfly.errors import StorageError
from mayfly.records import Record
from mayfly.storage.layout import RunLayout
from mayfly.storage.rclone import Rclone
from mayfly.storage.upload import KINDS


class ManifestEntry(BaseModel):
    path: str
    size: int
    sha256: str


class Manifest(Record):
    files: list[ManifestEntry]


class ReceiptEntry(ManifestEntry):
    md5: str


class Receipt(Record):
    artifacts: list[ReceiptEntry]
    checkpoints: list[ReceiptEntry]
    skipped: list[str]


def read_receipts(rclone: Rclone, layout: RunLayout, attempt: int, ranks: int) -> dict[int, Receipt]:
    paths = {rank: layout.receipt(attempt, rank) for rank in range(ranks)}
    return {rank: Receipt.parse(text, path) for rank, path in paths.items() if (text := rclone.read(path))}


def verify(rclone: Rclone, layout: RunLayout, receipts: Mapping[int, Receipt]) -> Manifest:
    """Raises StorageError unless storage holds exactly the bytes that the ranks wrote."""
    trees = {kind: _merge(kind, receipts) for kind in KINDS}
    for kind, expected in trees.items():
        stored = rclone.inspect(layout.tree(kind), expected, md5=True) if expected else {}
        for path, entry in expected.items():
            if stored.get(path) != (entry.size, entry.md5):
                fault = "differs from what the rank wrote" if path in stored else "is missing"
                raise StorageError(f"{layout.tree(kind)}/{path} {fault}. Check what else writes to this storage.")
    entries = sorted(trees["artifacts"].values(), key=lambda entry: entry.path)
    return Manifest(files=[ManifestEntry(path=entry.path, size=entry.size, sha256=entry.sha256) for entry in entries])


def _merge(kind: str, receipts: Mapping[int, Receipt]) -> dict[str, ReceiptEntry]:
    merged: dict[str, tuple[int, ReceiptEntry]] = {}
    for rank, receipt in receipts.items():
        for entry in getattr(receipt, kind):
            first_rank, first = merged.setdefault(entry.path, (rank, entry))
            if first.sha256 != entry.sha256:
                raise StorageError(
                    f"Ranks {first_rank} and {rank} wrote different bytes to {kind}/{entry.path}; only one is kept. "
                    "Write it on one rank, or put $NODE_RANK in its name."
                )
    return {path: entry for path, (_, entry) in merged.items()}
