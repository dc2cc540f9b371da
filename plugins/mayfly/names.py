"""Deterministic names for runs and clusters, so that a retried task can work them out again."""

import hashlib
import re
from datetime import UTC, datetime
from typing import NamedTuple
from urllib.parse import quote, urlencode

REAPER_DAG = "mayfly_reaper"
MOST_CLUSTERS_OF_A_RUN = 1000
BROKEN_JOB = "The job's file is broken or gone."  # how its DAG's description begins
RUN_TAB = "mayfly-run"
CLOSING_TASKS = ("collect", "destroy", "verdict", "output", "watcher")
# For readers of Airflow's API. No task works from them.
RECORD_XCOM, REFUSAL_XCOM = "mayfly_record", "mayfly_refusal"


def digest(*parts: object, length: int) -> str:
    return hashlib.sha256(repr(tuple(map(str, parts))).encode()).hexdigest()[:length]


def slug(text: str, length: int) -> str:
    return re.sub(r"[^a-z0-9]+", "-", text.lower())[:length].strip("-") or "job"


def run_name(dag_id: str, dag_run_id: str, due: datetime) -> str:
    return f"{slug(dag_id, 30)}-{due.astimezone(UTC):%Y%m%d-%H%M%S}-{digest(dag_id, dag_run_id, length=6)}"


class RunKey(NamedTuple):
    """
    What identifies a run in Airflow.

    :param group: The id of its task group in a user's DAG. It is empty in a job's own DAG.
    :param map_index: The group's index if it is mapped, and else -1.
    """

    dag_id: str
    dag_run_id: str
    group: str = ""
    map_index: int = -1

    @classmethod
    def of_task(cls, dag_id: str, dag_run_id: str, task_id: str, map_index: int | None) -> "RunKey":
        """Returns the key of a task's run. Pass no `map_index` for a trial, whose index is not its group's."""
        group = task_id.rpartition(".")[0]
        return cls(dag_id, dag_run_id, group, map_index if group and map_index is not None else -1)

    def task_id(self, task: str) -> str:
        """Returns the id in Airflow of one of the run's tasks, such as `train`."""
        return f"{self.group}.{task}" if self.group else task

    def digest(self, *more: object, length: int) -> str:
        return digest(*(self if self.group else self[:2]), *more, length=length)

    def run_name(self, due: datetime) -> str:
        if not self.group:
            return run_name(self.dag_id, self.dag_run_id, due)
        # The index is spelled out, since among a thousand short digests two could well be the same.
        index = f"-{self.map_index}" * (self.map_index >= 0)
        stem = f"{slug(self.dag_id, 13)}-{slug(self.group.rpartition('.')[2], 16 - len(index))}{index}"
        return f"{stem}-{due.astimezone(UTC):%Y%m%d-%H%M%S}-{self.digest(length=6)}"

    @property
    def title(self) -> str:
        """The DAG and the group, as people read them."""
        index = f"[{self.map_index}]" * (self.map_index >= 0)
        return f"{self.dag_id} / {self.group}{index}" if self.group else self.dag_id

    @property
    def query(self) -> str:
        """What selects the run on the page of its DAG run."""
        return "?" + urlencode({"group": self.group, "map_index": self.map_index}) if self.group else ""

    def page(self, airflow_url: str) -> str:
        """Returns the run's address. A group's is outside Airflow's tab, which can show only a whole DAG run."""
        base, dag, run = airflow_url.rstrip("/"), quote(self.dag_id, safe=""), quote(self.dag_run_id, safe="")
        if self.group:
            return f"{base}/mayfly/jobs/{dag}/runs/{run}{self.query}"
        return f"{base}/dags/{dag}/runs/{run}/plugin/{RUN_TAB}"


class StepKey(NamedTuple):
    """
    What identifies one gang's work: a run without steps, a named step, or one trial.

    Its text names the records and the locks, and is just the run's name where there are no steps.
    """

    run: str
    step: str = ""
    trial: int | None = None

    @classmethod
    def parse(cls, text: str) -> "StepKey":
        run, step, trial = [*text.split("~"), "", ""][:3]
        return cls(run, step, int(trial) if trial else None)

    def __str__(self) -> str:
        return "~".join([self.run, *self._parts])

    @property
    def subfolder(self) -> str:
        """What follows the run's folder in the path of the step's."""
        return "/".join(["/steps", *self._parts]) if self.step else ""

    @property
    def arguments(self) -> str:
        """What selects it in a command."""
        return " ".join([self.run, *map(" ".join, zip(("--step", "--trial"), self._parts, strict=False))])

    @property
    def title(self) -> str:
        return ", ".join([self.run, *map(" ".join, zip(("step", "trial"), self._parts, strict=False))])

    @property
    def query(self) -> str:
        """What selects it on the run's page, without the `?`."""
        return urlencode(dict(zip(("step", "trial"), self._parts, strict=False)))

    @property
    def _parts(self) -> list[str]:
        return [self.step, *([] if self.trial is None else [str(self.trial)])] if self.step else []


def step_task(step: str) -> str:
    """Returns the name of a step's task. No step has `__` in its own name."""
    return f"{step}__step" if step in ("lease", "provision", *CLOSING_TASKS) else step


def trial_list_task(step: str) -> str:
    """Returns the name of the task that lists a sweep's trials."""
    return f"{step}__trials"


def last_task_of(step: str, *, is_a_sweep: bool) -> str:
    """Returns the name of the task whose state is a step's outcome."""
    return f"{step}__results" if is_a_sweep else step_task(step)


def asset_uri(job: str) -> str:
    return f"mayfly://{quote(job, safe='')}"


def cluster_name(installation: str, job: str, run: str, placement: int) -> str:
    """
    Returns a cluster's name: at most 40 characters of [a-z0-9-], which every cloud accepts.

    The installation is part of it, since two Airflows may run the same job in one account.
    """
    return f"mayfly-{slug(job, 19)}-{digest(installation, run, placement, length=12)}"


def is_cluster_name(name: str, installation: str, run: str) -> bool:
    """Returns whether this installation would have given the name to one of this run's clusters."""
    match = re.fullmatch(r"mayfly-([a-z0-9-]{1,19})-[0-9a-f]{12}", name)
    return match is not None and any(
        name == cluster_name(installation, match[1], run, n) for n in range(MOST_CLUSTERS_OF_A_RUN)
    )
