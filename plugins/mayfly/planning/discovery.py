"""Which job files an Airflow serves: those in its jobs folder, and those that `mayfly run` was given by path."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from mayfly import names, settings, watchdog
from mayfly.errors import BadInputError, NoAnswerError
from mayfly.job import Job, JobFile, job_files_in
from mayfly.job.values import is_valid_name
from mayfly.planning.validation import load_job
from mayfly.util import files

_SECONDS_OF_A_HANG = 6
_A_BUNDLES_VERSION = re.compile(r"/(tracking_repo|versions/[^/]+|[0-9a-f]{40})(?=/|$)")  # of Airflow, and of git-sync


@dataclass
class JobIndex:
    """The job files that an Airflow serves, the jobs in the valid ones, and the problems of the others."""

    paths: dict[str, Path] = field(default_factory=dict)  # by DAG id, bad files too
    jobs: dict[str, Job] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    broken: dict[str, str] = field(default_factory=dict)  # the problem of each DAG that has no job

    @classmethod
    def of(cls, folder: Path) -> "JobIndex":
        """
        Reads the folder's job files and the linked ones. It never raises: one bad file must not affect another job.
        """
        index = cls()
        holders = _holders()

        def priority(entry: tuple[Path, str, Job | str]) -> tuple[bool, bool, bool]:
            """
            Returns a sort key by which a name that two files have, as after a copy, stays with the one that had it.
            """
            path, name, job = entry
            return holders.get(name) != str(path), name != path.stem, not isinstance(job, Job)

        for path, name, job in sorted(map(_read, job_files_in(folder)), key=priority):
            if name in index.paths:
                index.problems.append(f"{path}: {index.paths[name]} has the name `{name}` already. Rename one.")
            elif isinstance(job, Job):
                index.paths[name], index.jobs[name] = path, job
            else:
                index.problems.append(job)
                index.broken[name] = job
                index.paths |= {name: path} if is_valid_name(name) and name != names.REAPER_DAG else {}
        for dag_id, path in _links().items():
            if dag_id not in index.paths and path.is_file():
                index.paths[dag_id] = path
                # Running a file once by hand does not put it on its schedule.
                if isinstance(job := _read(path)[2], Job):
                    index.jobs[dag_id] = job.model_copy(update={"schedule": None})
        return index

    @classmethod
    def for_one(cls, dag_id: str, folder: Path) -> "JobIndex":
        """
        Returns an index with this DAG's job, reading only the file that last had the name if it still has it.

        That saves time, since every task parses its DAG while the cluster bills.
        """
        if (holder := Path(_holders().get(dag_id, ""))).parent == folder:
            path, name, job = _read(holder)
            if name == dag_id and isinstance(job, Job):
                return cls({name: path}, {name: job})
        return cls.of(folder)

    def remember(self) -> None:
        """Stores which file has which name. It never raises."""
        holders = {name: str(path) for name, path in self.paths.items()}
        if holders != _holders():
            with suppress(OSError):
                settings.private_home()
                files.write_atomically(_holders_file(), json.dumps(holders))


def dag_id_for(path: Path, name: str, folder: Path) -> str:
    """
    Returns the file's DAG id, and links the file so that the Airflow of `folder` serves it too.

    It never takes another job's id.
    """
    with files.locked(_links_folder().with_suffix(".lock")):
        served = JobIndex.of(folder).paths
        for dag_id, other in served.items():
            if other.resolve() == path.resolve() and dag_id.startswith(name):
                return dag_id
        dag_id = f"{name}-{names.digest(path, length=6)}" if name in served else name
        files.write_atomically(_links_folder() / dag_id, str(path))
        return dag_id


def is_served_from(folder: Path, dag_id: str, job_file: str | None) -> bool:
    """Returns whether a run of that file belongs to the loader of this folder, in any version of its bundle."""
    if job_file is None or dag_id in _links():
        return True
    theirs, ours = (_A_BUNDLES_VERSION.sub("/*", str(each)) for each in (Path(job_file).parent, folder))
    return theirs == ours


def _read(path: Path) -> tuple[Path, str, Job | str]:
    """
    Returns the file's path, its job's name, and the job or its problem.

    It has a timeout, since a job may name a share that hangs, and every task parses its DAG first, even `destroy`.
    """
    seconds = _SECONDS_OF_A_HANG / (6 if watchdog.has_stuck_threads() else 1)
    try:
        return watchdog.in_a_thread("look at its folders", partial(_admitted, path), watchdog.computing(), seconds)
    except NoAnswerError as error:
        name = next((name for name, holder in _holders().items() if holder == str(path)), path.stem)
        return path, name, f"{path}: {error} Check the disks and shares that it names."


def _admitted(path: Path) -> tuple[Path, str, Job | str]:
    try:
        job = load_job(path)
        return path, job.name, job
    except BadInputError as error:
        problem = str(error)
    except Exception as error:
        problem = f"{path}: Mayfly failed on this file, which is a bug in Mayfly: {error!r}"
    try:
        return path, JobFile(path).name, problem
    except Exception:
        return path, path.stem, problem


def _holders_file() -> Path:
    return settings.home() / "job-names.cache"


def _holders() -> dict[str, str]:
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads(_holders_file().read_bytes()))
    return {}


def _links_folder() -> Path:
    return settings.home() / "linked-jobs"


def _links() -> dict[str, Path]:
    try:
        return {link.name: Path(link.read_text()) for link in sorted(_links_folder().glob("[!.]*"))}
    except OSError:
        return {}
