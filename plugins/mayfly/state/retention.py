"""Which jobs have a `retention`, for a reaper that sees no job file."""

from collections.abc import Callable
from datetime import datetime

from mayfly import names
from mayfly.errors import RecordError
from mayfly.job.retention import Retention
from mayfly.lease import Lease
from mayfly.records import Record
from mayfly.state import store
from mayfly.storage.run_storage import layout_of

_FOLDER = "retention"


class RetentionRule(Record):
    """
    The `retention` of one job in one storage, as its newest run found it.

    :param run: That run, whose lease says how the storage is reached.
    :param applied: When a reaper last applied it.
    """

    job_folder: str
    run: str
    retention: Retention
    applied: datetime | None = None

    @staticmethod
    def path_for(job_folder: str) -> str:
        return f"{_FOLDER}/{names.digest(job_folder, length=24)}.json"

    @classmethod
    def all(cls, complain: Callable[[RecordError], object]) -> list["RetentionRule"]:
        return store.parse_all(cls, _FOLDER, complain)

    @classmethod
    def note(cls, lease: Lease) -> None:
        """Records the retention of a new run's job, or that it has none any more."""
        folder = layout_of(lease).root.rpartition("/")[0]
        if lease.job.retention:
            cls(job_folder=folder, run=lease.run, retention=lease.job.retention).save()
        else:
            store.current().delete(cls.path_for(folder))

    def save(self) -> None:
        store.current().write(self.path_for(self.job_folder), self.to_json())

    def is_current(self) -> bool:
        text = store.current().read(path := self.path_for(self.job_folder))
        return text is not None and self.parse(text, path) == self
