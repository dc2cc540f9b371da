"""Checks the stored files against the ranks' receipts, and lists the artifacts."""

from collections.abc import Mapping
from typing import NotRequired

from pydantic import BaseModel
from typing_extensions import TypedDict

from mayfly.errors import StorageError
from mayfly.records import NewField, Record
from mayfly.storage import trees
from mayfly.storage.layout import RunLayout
from mayfly.storage.rclone import Rclone
from mayfly.storage.upload import KINDS, RECEIPT_WITH_LARGE_FILES


class ManifestEntry(BaseModel):
    path: str
    size: int
    sha256: str


class Manifest(Record):
    files: list[ManifestEntry]


class WholeFile(TypedDict):
    path: str
    size: int
    sha256: str
    md5: str


class ReceiptEntry(WholeFile):
    pieces_sha256: NotRequired[str]
    mtime_ns: NotRequired[int]


class Receipt(Record):
    additions = (
        NewField(path="cut_off", default=[], version=1),
        NewField(path="held_logs", default=[], version=1),
        NewField(path="artifacts.*.pieces_sha256", default="", version=RECEIPT_WITH_LARGE_FILES),
        NewField(path="artifacts.*.mtime_ns", default=0, version=RECEIPT_WITH_LARGE_FILES),
    )

    artifacts: list[ReceiptEntry]
    checkpoints: list[WholeFile]
    skipped: list[str]
    not_stored: dict[str, str] = {}  # why, by path
    cut_off: list[str] = []  # Mayfly killed their writers when the script ended
    held_logs: list[str] = []  # the same, for logs


def no_artifacts(run: str, layout: RunLayout, *, has_checkpoints: bool) -> str:
    """Says that a run has none, and where its files are."""
    text = f"{run} has no artifacts: its script left nothing in $MAYFLY_OUTPUT_DIR."
    if not has_checkpoints:
        return f"{text} Its logs are in {layout.root}/logs."
    return (
        f"{text} Its checkpoints are in {layout.tree('checkpoints')}, and `mayfly download {run} --checkpoints` "
        "fetches them. `artifacts_from_checkpoints` in the job file makes some of them artifacts."
    )


def read_receipts(rclone: Rclone, layout: RunLayout, attempt: int, ranks: int) -> dict[int, Receipt]:
    paths = {rank: layout.receipt(attempt, rank) for rank in range(ranks)}
    texts = rclone.read_all(layout.attempts_transit(attempt))  # one process, however many ranks
    found = {rank: texts.get(path.rpartition("/")[2]) for rank, path in paths.items()}
    return {rank: Receipt.parse(text, paths[rank]) for rank, text in found.items() if text}


def verify(rclone: Rclone, layout: RunLayout, receipts: Mapping[int, Receipt]) -> Manifest:
    """Raises StorageError unless storage holds exactly the bytes that the ranks wrote."""
    expected = {kind: _merge(kind, receipts) for kind in KINDS}
    mtimes: dict[str, set[int]] = {}
    for entry in (each for receipt in receipts.values() for each in receipt.artifacts if "mtime_ns" in each):
        mtimes.setdefault(entry["path"], set()).add(entry["mtime_ns"])
    for kind, files in expected.items():
        if fault := trees.first_fault(rclone, layout.tree(kind), files, mtimes):
            raise StorageError(f"{fault}. Check what else writes to this storage.")
    entries = (
        ManifestEntry(path=each["path"], size=each["size"], sha256=each["sha256"]) for each in expected["artifacts"]
    )
    return Manifest(files=sorted(entries, key=lambda entry: entry.path))


def _merge(kind: str, receipts: Mapping[int, Receipt]) -> list[ReceiptEntry]:
    merged: dict[str, tuple[int, ReceiptEntry]] = {}
    for rank, receipt in receipts.items():
        for entry in getattr(receipt, kind):
            first_rank, first = merged.setdefault(entry["path"], (rank, entry))
            if first["sha256"] != entry["sha256"]:
                raise trees.conflict((first_rank, rank), f"{kind}/{entry['path']}")
    return [entry for _, entry in merged.values()]
