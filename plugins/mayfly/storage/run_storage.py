"""Access to one run's files in storage, from outside the cluster."""

import os
import socket
from typing import Protocol

from mayfly.errors import NoAnswerError, StorageError
from mayfly.job import Job
from mayfly.names import StepKey
from mayfly.storage.remotes import remote_of
from mayfly.toolchain import RCLONE
from mayfly.transfer.layout import RunLayout
from mayfly.transfer.rclone import Rclone


class StoredRun(Protocol):
    """The fields that locate a run's files. A lease and a gang's spec both have them."""

    @property
    def step_key(self) -> StepKey: ...

    @property
    def job(self) -> Job: ...

    @property
    def storage_conn_id(self) -> str | None: ...

    @property
    def owner_host(self) -> str: ...


def layout_of(of: StoredRun) -> RunLayout:
    """Returns the layout of a run's folder, or that of a named step's or a trial's."""
    return RunLayout(whole_layout_of(of).root + of.step_key.subfolder)


def whole_layout_of(of: StoredRun) -> RunLayout:
    """Returns the layout of the run's folder, also for one of its steps."""
    return RunLayout(f"{of.job.storage.rstrip('/')}/{of.job.name}/{of.step_key.run}")


def is_elsewhere(of: StoredRun) -> bool:
    """
    Returns whether the storage is a folder on another machine.

    A folder of the same path on this machine counts as the storage only if it holds the run.
    """
    has_our_folder = of.owner_host == socket.gethostname() or os.path.isdir(whole_layout_of(of).root)  # noqa: PTH112
    return not of.job.bucket and not has_our_folder


class RunStorage:
    """A run's layout in storage, and an rclone that reaches it."""

    def __init__(self, of: StoredRun) -> None:
        if is_elsewhere(of):
            raise StorageError(f"{layout_of(of).root} is a folder on {of.owner_host}, and is not here.")
        bucket = of.job.bucket
        self.layout, self.whole_layout = layout_of(of), whole_layout_of(of)
        remote = remote_of(bucket, of.storage_conn_id) if bucket else None
        self.rclone = Rclone(RCLONE.path(), remote, None, self.layout.probe)
        self._identity = bucket and (f"the connection {of.storage_conn_id}" if of.storage_conn_id else "this machine")

    def probe(self) -> None:
        """Writes a small file, to check that the storage can be written. Raises StorageError if not."""
        try:
            self.rclone.write(self.layout.probe, b"probe")
        except StorageError as error:
            if not self._identity or isinstance(error, NoAnswerError):
                raise
            advice = (
                f"Check that the bucket exists and that {self._identity} may write to it, or set `storage_conn_id`."
            )
            raise StorageError(f"{error}\n{advice}") from error
