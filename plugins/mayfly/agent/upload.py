"""Uploads one rank's results, and then its receipt: the list of its artifacts with their checksums."""

import json
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from mayfly.errors import NoAnswerError, StorageError
from mayfly.metrics.scanner import store_last_digest
from mayfly.transfer import trees
from mayfly.transfer.layout import RunLayout
from mayfly.transfer.parallel import parallel_map
from mayfly.transfer.rclone import Rclone
from mayfly.transfer.stored_log import LogUpload

KINDS = ("artifacts", "checkpoints")
LOG = "output.log"
DIAGNOSTICS, DIGEST = "diagnostics", "telemetry.json"  # a folder of what is stored beside the log, and a file in it
NOT_STORED = "not-stored.json"  # of the checkpoint folder: {path: why}
KILLED_WRITERS = "killed-writers.json"  # more of the receipt's fields
RECEIPT_VERSION = 1
RECEIPT_WITH_LARGE_FILES = 2  # in a bucket, where an earlier release would look for their MD5


def save_rank(
    rclone: Rclone,
    folder: Path,
    layout: RunLayout,
    attempt: int,
    rank: int,
    store_checkpoints: Callable[[], None] = lambda: None,
) -> None:
    """
    Uploads a rank's checkpoints, log, artifacts and metrics, and writes its receipt if all of them succeed.

    `folder` holds LOG and a folder for each of KINDS. If one part fails, the others are still tried.
    """
    paths, skipped = trees.files_in(folder / "artifacts")
    # Only a run that began under an earlier release has checkpoints in its receipts.
    receipt: dict[str, Any] = {"version": RECEIPT_VERSION, "checkpoints": []}
    receipt["skipped"] = [trees.printable(f"artifacts/{path}") for path in skipped]
    if (folder / NOT_STORED).exists():
        receipt["not_stored"] = json.loads((folder / NOT_STORED).read_text())
    if (folder / KILLED_WRITERS).exists():
        receipt |= {key: paths for key, paths in json.loads((folder / KILLED_WRITERS).read_text()).items() if paths}

    def store_artifacts() -> None:
        files = trees.store(rclone, folder / "artifacts", paths, layout, layout.tree("artifacts"), is_shared=True)
        receipt["artifacts"] = files
        if not rclone.is_a_folder and not all(each["md5"] for each in files):
            receipt["version"] = RECEIPT_WITH_LARGE_FILES

    # Beside the others, since the nodes idle meanwhile.
    diagnostics = threading.Thread(target=_store_diagnostics, args=(rclone, folder, layout, attempt, rank), daemon=True)
    diagnostics.start()
    failures = []
    steps: tuple[Callable[[], None], ...] = (
        store_checkpoints,
        LogUpload(rclone, folder / LOG, layout, attempt, rank).store_whole,
        store_artifacts,
        lambda: store_last_digest(rclone, folder, layout, attempt, rank),
    )
    for step in steps:
        try:
            step()
        except NoAnswerError:
            raise
        except (StorageError, OSError) as error:
            failures.append(str(error))
    diagnostics.join()
    if failures:
        raise StorageError("; ".join(failures))
    rclone.write(layout.receipt(attempt, rank), json.dumps(receipt).encode())


def _store_diagnostics(rclone: Rclone, folder: Path, layout: RunLayout, attempt: int, rank: int) -> None:
    """Uploads the telemetry, the stacks and the flight recorder's dumps. No run fails for their sake."""

    def store(path: Path) -> None:
        place = (
            layout.telemetry(attempt, rank) if path.name == DIGEST else layout.beside_a_log(attempt, rank, path.name)
        )
        with suppress(StorageError, OSError):
            if path.is_file() and not path.is_symlink():
                rclone.copy_file(path.resolve(), place)

    with suppress(OSError):
        list(parallel_map(store, sorted((folder / DIAGNOSTICS).glob("[!.]*"))))
