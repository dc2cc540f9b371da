"""The note that `prune` leaves in a run's folder, and why a past run's files cannot be found."""

from datetime import datetime

from mayfly.errors import StorageError
from mayfly.lease import Lease
from mayfly.records import Record
from mayfly.storage.run_storage import RunStorage
from mayfly.transfer.layout import RunLayout

LOCK = "prune"  # held while a run is chosen for pruning, and while another run takes up its files


class Pruned(Record):
    """
    The content of pruned.json. It is written before anything is deleted.

    :param is_done: False if the pruning was interrupted.
    """

    at: datetime
    only_checkpoints: bool
    is_done: bool = False

    @classmethod
    def of(cls, storage: RunStorage, root: str | None = None) -> "Pruned | None":
        """Returns the note in the folder `root`, which by default is that of the storage's own run."""
        path = (RunLayout(root) if root else storage.whole_layout).pruned
        return cls.parse(text, path) if (text := storage.rclone.read(path)) else None

    def save(self, storage: RunStorage) -> None:
        storage.rclone.write(storage.whole_layout.pruned, self.to_json().encode())


def require_files(lease: Lease, *, of_checkpoints: bool = False) -> None:
    """Raises StorageError if a past run's files were pruned, or are not where it left them."""
    if not lease.outcome or "train" not in lease.phases:
        return
    storage = RunStorage(lease)
    root = storage.whole_layout.root
    if (pruned := Pruned.of(storage)) and (of_checkpoints or not pruned.only_checkpoints):
        what = "checkpoints" if pruned.only_checkpoints else "files"
        raise StorageError(f"The {what} of {lease.run} were pruned on {pruned.at:%Y-%m-%d}.")
    if not storage.rclone.children(root):
        raise StorageError(f"The files of {lease.run} cannot be read: there is nothing in {root}. Was it moved?")
