"""The lease: a run's record, written before anything exists. Every later step works from it alone."""

import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from datetime import datetime
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from mayfly import files, names, settings
from mayfly.catalog import Machine
from mayfly.errors import RecordError
from mayfly.job import Job, Placement
from mayfly.records import Record

log = logging.getLogger(__name__)


class Owner(BaseModel):
    user: str
    host: str
    dag_id: str
    dag_run_id: str
    installation: str = ""


class Cluster(BaseModel):
    """One placement's cluster. Its name also names its Pulumi stack."""

    name: str
    placement: Placement
    state: Literal["planned", "creating", "ready", "gone"] = "planned"
    since: datetime | None = None
    until: datetime | None = None
    usd_per_hour: float | None = 0.0  # None: the catalog has no price
    machines: list[Machine] = []  # so that editing the catalog never touches a live run
    found: dict[str, str] = {}  # what its target looked up before the create, and must not look up differently later

    @property
    def may_exist(self) -> bool:
        return self.state in {"creating", "ready"}


class Phase(BaseModel):
    started: datetime
    ended: datetime | None = None
    error: str | None = None

    @property
    def seconds(self) -> float | None:
        return round((self.ended - self.started).total_seconds(), 1) if self.ended else None


class Lease(Record):
    version: int = 2  # which only added fields with defaults
    run: str
    job: Job
    owner: Owner
    created: datetime
    deadline: datetime
    clusters: list[Cluster]
    storage_conn_id: str | None = None  # the job's own, or the usual one if that existed at the start
    attempt: int = 1
    phases: dict[str, Phase] = {}
    workdir_sha256: str | None = None
    manifest_sha256: str | None = None
    cancelled: str | None = None  # why, when somebody asked the run to stop
    ending: bool = False  # once set, nothing more may be created
    ended: datetime | None = None
    outcome: Literal["success", "failed"] | None = None
    cause: str | None = None
    closed: bool = False  # by a verdict with no cluster left. Clearing a task never rewrites a closed run.

    def completed(self, phase: str) -> bool:
        return phase in self.phases and self.phases[phase].ended is not None and self.phases[phase].error is None

    def at(self, cluster: Cluster) -> "Lease":
        """With the job as this cluster runs it. For reading only."""
        return self.model_copy(update={"job": self.job.at(cluster.placement)})

    @property
    def labels(self) -> dict[str, str]:
        """For all that the run creates. Mayfly's own are valid on every cloud and in Kubernetes."""
        return self.job.labels | {
            "mayfly-installation": self.owner.installation,
            "mayfly-job": names.slug(self.job.name, 63),
            "mayfly-run": self.run,
            "mayfly-deadline": str(int(self.deadline.timestamp())),
        }

    @property
    def ready_cluster(self) -> Cluster | None:
        return next((cluster for cluster in self.clusters if cluster.state == "ready"), None)

    @property
    def latest_cluster(self) -> Cluster | None:
        return next((cluster for cluster in reversed(self.clusters) if cluster.state != "planned"), None)

    @property
    def holds_a_cluster(self) -> bool:
        return any(cluster.may_exist for cluster in self.clusters)


class LeaseStore:
    """Open and closed leases lie apart, so that finding what is alive never reads the history."""

    def __init__(self) -> None:
        self._folder = settings.home() / "leases"

    def add(self, lease: Lease) -> None:
        settings.private_home()
        with files.locked(self._folder / "edit.lock"):
            self._write(lease)

    def find(self, run: str) -> Lease | None:
        with files.locked(self._folder / "edit.lock", shared=True):
            return self._read(run)

    def rounds(self, dag_id: str, dag_run_id: str, due: datetime) -> tuple[Lease | None, str]:
        """
        The current lease of an Airflow run, and the name of its next. Clearing a run's lease task starts a new
        round under a new name, so that it never overwrites what the last one stored.
        """
        first = names.run_name(dag_id, dag_run_id, due)
        current, run, number = None, first, 1
        while lease := self.find(run):
            number += 1
            current, run = lease, f"{first}-r{number}"
        return current, run

    def get(self, run: str) -> Lease:
        return self._required(self.find(run), run)

    @contextmanager
    def edit(self, run: str) -> Iterator[Lease]:
        """Yields the stored lease and saves it afterwards. Tasks of one run can overlap, so keep the block short."""
        with files.locked(self._folder / "edit.lock"):
            lease = self._required(self._read(run), run)
            yield lease
            self._write(lease)

    def exclusive(self, run: str) -> AbstractContextManager[int]:
        """Held by whoever creates or destroys the run's clusters."""
        return files.locked(self._folder / "locks" / run)

    def open(self) -> list[Lease]:
        return self._read_all("open")

    def closed(self) -> list[Lease]:
        return self._read_all("closed")

    def _path(self, shelf: str, run: str) -> Path:
        return self._folder / shelf / f"{run}.json"

    def _required(self, lease: Lease | None, run: str) -> Lease:
        if lease is None:
            raise RecordError(f"There is no lease for {run} in {self._folder}. Do all tasks share one MAYFLY_HOME?")
        return lease

    def _read(self, run: str) -> Lease | None:
        for path in (self._path("open", run), self._path("closed", run)):
            if path.exists():
                return Lease.parse(path.read_bytes(), path)
        return None

    def _write(self, lease: Lease) -> None:
        # Always through `open`, which readers try first: a crash in between leaves the newest text in front.
        path, closed = self._path("open", lease.run), self._path("closed", lease.run)
        files.write_atomically(path, lease.to_json())
        if lease.closed:
            closed.parent.mkdir(exist_ok=True)
            path.replace(closed)
        else:
            closed.unlink(missing_ok=True)

    def _read_all(self, shelf: str) -> list[Lease]:
        leases = []
        for path in (self._folder / shelf).glob("*.json"):
            try:
                leases.append(Lease.parse(path.read_bytes(), path))
            except FileNotFoundError:
                continue  # closed just now
            except RecordError as error:
                log.warning("%s", error)
        return sorted(leases, key=lambda lease: lease.created)
