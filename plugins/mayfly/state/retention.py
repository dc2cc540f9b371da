"""Which jobs have a `retention`, for a reaper that sees no job file."""

from collections.abc import Callable
from contextlib import suppress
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
    The `retention` of one DAG's or task group's job in one storage, as its newest run found it.

    :param scope: Which runs it applies to, as `scope_of` gives it.
    :param run: That run, whose lease says how the storage is reached.
    :param applied: When a reaper's last whole pass began.
    :param spared: The runs that this pass had to leave. It has pruned all others that were old enough.
    """

    scope: str
    run: str
    retention: Retention
    applied: datetime | None = None
    spared: list[str] = []

    @staticmethod
    def scope_of(lease: Lease) -> str:
        return f"{layout_of(lease).job_folder} ({lease.owner.key.title})"

    @classmethod
    def all(cls, complain: Callable[[RecordError], object]) -> list["RetentionRule"]:
        return store.parse_all(cls, _FOLDER, complain)

    @classmethod
    def find(cls, scope: str) -> "RetentionRule | None":
        with suppress(RecordError):  # the next run replaces it
            return cls.parse(text, scope) if (text := store.current().read(_path_for(scope))) else None
        return None

    @classmethod
    def note(cls, lease: Lease) -> None:
        """Records the retention of a new run's job, or that it has none any more."""
        scope, retention = cls.scope_of(lease), lease.job.retention
        if not retention:
            store.current().delete(_path_for(scope))
        elif (rule := cls.find(scope)) and rule.retention == retention:
            rule.model_copy(update={"run": lease.run}).save()
        else:
            cls(scope=scope, run=lease.run, retention=retention).save()

    def save(self) -> None:
        store.current().write(_path_for(self.scope), self.to_json())


def _path_for(scope: str) -> str:
    return f"{_FOLDER}/{names.digest(scope, length=24)}.json"
