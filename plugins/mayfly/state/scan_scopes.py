"""Records of where the reaper looks for orphaned clusters. Both kinds outlive the run that wrote them."""

from collections.abc import Callable
from datetime import datetime
from typing import ClassVar, Self

from pydantic import ConfigDict, Field

from mayfly import names
from mayfly.cluster import Cluster
from mayfly.errors import RecordError
from mayfly.job import newer_keys
from mayfly.records import Json, NewField, Record
from mayfly.state import store


class _ScanRecord(Record):
    folder: ClassVar[str]

    @property
    def key(self) -> str:
        raise NotImplementedError

    @property
    def path(self) -> str:
        return f"{self.folder}/{self.key}.json"

    @property
    def advice_if_gone(self) -> str:
        return f"If that account or cluster is gone for good, delete {self.path} from Mayfly's state."

    @classmethod
    def all(cls, complain: Callable[[RecordError], object]) -> list[Self]:
        return store.parse_all(cls, cls.folder, complain)

    def save(self) -> None:
        store.current().write(self.path, self.to_json())

    def forget(self) -> None:
        store.current().delete(self.path)


class ScanScope(_ScanRecord):
    """A project, subscription, cluster or machine in which a run has created something."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)
    folder = "accounts"

    target: str
    provider_data: dict[str, str] = Field(alias="found")
    last_used: datetime

    @property
    def key(self) -> str:
        return f"{self.target}-{names.digest(sorted(self.provider_data.items()), length=12)}"


class Recheck(_ScanRecord):
    """A cluster whose create was cut short. The target has said "not found", but the cluster may still appear."""

    folder = "second-looks"
    additions = (
        NewField(path="cluster.choices", default=[], version=1),
        NewField(path="cluster.unclassified", default=[], version=1),
        NewField(path="cluster.faulty_nodes", default=[], version=1),
        NewField(path="cluster.placement.namespace", default=None, version=2),
        # An older reaper would delete only the first of Azure ML's computes.
        *(NewField(path=f"cluster.{key}", default={}, version=3) for key in ("steps", "node_use")),
    )

    run: str
    cluster: Cluster
    until: datetime

    @classmethod
    def _before_writing(cls, data: Json) -> None:
        newer_keys.set_aside_placement_keys(data["cluster"])

    @classmethod
    def _after_reading(cls, data: Json) -> None:
        newer_keys.put_back_placement_keys(data["cluster"])

    @property
    def key(self) -> str:
        return self.cluster.name
