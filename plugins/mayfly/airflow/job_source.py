"""Where the tasks of a run get their job from: a job's own file, or the argument of a task group."""

import os
import re
from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from airflow.sdk import conf

from mayfly import watchdog
from mayfly.errors import BadInputError
from mayfly.job import Job, JobFile
from mayfly.job.alerts import Alerts
from mayfly.job.file import job_file_named
from mayfly.job.inline import InlineJob, JobText

_JOBS = Path("include", "jobs")
_SECONDS_OF_A_HANG = 2


def jobs_folder(usual: Path) -> Path:
    return Path(conf.get("mayfly", "jobs_folder", fallback="") or usual)


class JobSource(ABC):
    """A job that is looked up only when it is needed, so that a bad one fails a task and not the DAG's import."""

    @abstractmethod
    def find(self) -> Path | JobText:
        """Returns the job's file, or the job itself if it was built in Python. Raises BadInputError."""

    def alerts(self) -> Alerts | None:
        """Returns whom the job alerts, if that much of it can be read."""
        with suppress(BadInputError):
            return JobFile(self.find()).valid_part().alerts
        return None


@dataclass(frozen=True)
class OwnFile(JobSource):
    """The file of a job's own DAG. `path` is None once the file is gone."""

    path: Path | None

    def find(self) -> Path:
        if self.path is None:
            raise BadInputError("The job's file is gone. Put it back, and start the job again.")
        return self.path


@dataclass(frozen=True)
class GroupArgument(JobSource):
    """
    The `job` of a task group.

    :param dag_file: The DAG's file, from which a name or a relative path is looked up.
    :param usual_name: The name of a job that is built in Python without one.
    """

    value: object
    dag_file: Path
    usual_name: str

    def find(self) -> Path | JobText:
        if isinstance(self.value, InlineJob):
            return JobText(self.value, self.usual_name)
        if not isinstance(self.value, str | os.PathLike):
            raise BadInputError(
                f"job: it takes a job's name, a path or a mayfly.Job, not a {type(self.value).__name__}. "
                "Put what differs from run to run in `overrides`."
            )
        path, here = Path(self.value).expanduser(), self.dag_file.parent
        project = next((folder for folder in self.dag_file.parents if (folder / _JOBS).is_dir()), here.parent)
        if isinstance(self.value, str) and "/" not in self.value and path.suffix.lower() not in {".yaml", ".yml"}:
            return job_file_named(self.value, jobs_folder(project / _JOBS))
        candidates = (folder / path for folder in (here, project, jobs_folder(project / _JOBS)))
        return Path(os.path.normpath(next((each for each in candidates if each.is_file()), here / path)))

    @property
    def likely_name(self) -> str:
        """The job's name as far as it shows without reading the job."""
        is_text = isinstance(self.value, str | os.PathLike)
        return re.sub(r"(?i)\.ya?ml$", "", Path(str(self.value)).name) if is_text else self.usual_name

    def outline(self) -> Job | None:
        """Returns as much of the job as is valid, for the DAG's parse. It never raises, and never hangs."""
        with suppress(Exception):
            return watchdog.in_a_thread(
                "read its job", lambda: JobFile(self.find()).valid_part(), watchdog.computing(), _SECONDS_OF_A_HANG
            )
        return None
