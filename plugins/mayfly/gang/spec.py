"""The frozen value from which a gang is built."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import date, datetime, timedelta
from typing import Any, Self

from mayfly.cluster import Cluster, Limits
from mayfly.gang.images import default_image
from mayfly.job import Job
from mayfly.mount_source import MountSource
from mayfly.names import StepKey
from mayfly.util.clock import SYSTEM_CLOCK, Clock

PodBuilder = Callable[[dict[str, Any]], dict[str, Any]]
"""Takes a whole Pod as JSON, and returns it as the site wants it. In Airflow, KubernetesPodOperator does that."""


@dataclass(frozen=True, kw_only=True)
class GangSpec:
    """
    All that one attempt's gang needs to know about its run.

    :param run: The run's name.
    :param step: The step's name, which is empty in a job without steps.
    :param trial: The trial's number, in a sweep.
    :param date: The run's date.
    :param job: The job, with the overrides of the cluster's placement applied.
    :param cluster: The cluster that the gang runs on.
    :param limits: When the gang must stop, and when the cluster must be gone.
    :param labels: The labels for whatever the gang creates.
    :param inputs: The resolved sources, by the keys of `file_mounts`.
    :param workdir_sha256: The checksum of the workdir's archive, or None if the job has no workdir.
    :param storage_conn_id: The connection that reaches the job's bucket, if there is one.
    :param owner_host: The machine on which the run was started.
    :param keep: How long the pods stay after a failure.
    :param attempt: The attempt's number, counted from 1.
    :param started: When the attempt began, or None until it does.
    :param resume_from: The ids of the checkpoints that the attempt may resume from.
    :param silent_nodes: The nodes whose silence ended this attempt, if it has ended.
    :param excluded_until: The nodes that an attempt has lost, each with the time until which to avoid it.
    :param has_had_attempts: Whether any attempt has begun, this one included.
    :param has_started_here: Whether an earlier attempt came up on this cluster.
    :param follows_a_failure: Whether any of the run's placements or choices has failed.
    :param has_other_placements: Whether the run has another placement than this cluster's.
    :param image_digests: The digests to which the run's images are pinned, by their `image`.
    :param build_pod: Makes the site's changes to each pod template.
    :param clock: Tells the time, and waits.
    """

    run: str
    step: str = ""
    trial: int | None = None
    date: date
    job: Job
    cluster: Cluster
    limits: Limits
    labels: Mapping[str, str]
    inputs: Mapping[str, MountSource]
    workdir_sha256: str | None
    storage_conn_id: str | None
    owner_host: str
    keep: timedelta | None

    attempt: int
    started: datetime | None
    resume_from: Sequence[str]
    silent_nodes: Sequence[str]
    excluded_until: Mapping[str, datetime]

    has_had_attempts: bool
    has_started_here: bool
    follows_a_failure: bool
    has_other_placements: bool

    image_digests: Mapping[str, str] = field(default_factory=dict)
    build_pod: PodBuilder = field(default=dict, compare=False)
    clock: Clock = SYSTEM_CLOCK

    @property
    def step_key(self) -> StepKey:
        return StepKey(self.run, self.step, self.trial)

    @property
    def image(self) -> str:
        """The name of the script's image, without any mirror."""
        return self.job.image or default_image(self.job)

    def pinned(self, name: str) -> str:
        """Returns the name by which a target pulls the script's image, with the run's digest if it has one."""
        return f"{name}@{digest}" if "@" not in name and (digest := self.image_digests.get(self.image)) else name

    @property
    def excluded_nodes(self) -> list[str]:
        """The nodes that the pods must avoid at present. An exclusion is short, since a node can come back."""
        return sorted(node for node, until in self.excluded_until.items() if self.clock.now() < until)

    def readmitting(self, nodes: Collection[str]) -> Self:
        """Returns a copy that does not exclude these nodes."""
        return replace(self, excluded_until={x: until for x, until in self.excluded_until.items() if x not in nodes})
