"""The work of the `lease` task: records the run, and uploads its workdir and inputs."""

import logging
import socket
import tempfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import datetime, timedelta
from pathlib import Path

from mayfly import __version__, names, settings
from mayfly.costs import budget
from mayfly.errors import BadInputError, StorageError
from mayfly.job import Job
from mayfly.lease import Lease, Origin, Owner, Phase
from mayfly.lifecycle import phases, pruned
from mayfly.lifecycle.run import inputs, programs, repeat, resume
from mayfly.mount_source import MountSource
from mayfly.names import RunKey
from mayfly.planning import access, workdir_report
from mayfly.planning.candidates import candidates_of
from mayfly.provenance import GitState
from mayfly.records import now
from mayfly.state import identity, locks
from mayfly.state.leases import LeaseStore
from mayfly.state.retention import RetentionRule
from mayfly.step_state import StepState
from mayfly.storage import workdir
from mayfly.storage.git import GitError, Repository
from mayfly.storage.run_storage import RunStorage
from mayfly.util import files

log = logging.getLogger(__name__)


def new_lease(
    job: Job,
    run: str,
    key: RunKey,
    keep: timedelta | None = None,
    origin: Origin | None = None,
    *,
    found: dict[str, MountSource] | None = None,
    airflow_url: str | None = None,
    due: datetime | None = None,
    triggers: Mapping[str, str] | None = None,
    continues: Lease | None = None,
) -> Lease:
    """
    Builds a run's lease, without storing it. Raises BadInputError for a missing extra, connection or source.

    :param found: The inputs, if the caller has looked them up already.
    :param due: The moment that gives the run its date, if not now. A run that resumes another takes that one's date.
    :param triggers: The runs that have triggered this one, by their job.
    :param continues: The cleared run from which it keeps some steps.
    """
    access.check_offline(job)
    access.check_registry(job)
    storage_conn_id = access.storage_connection(job)
    origin = origin or Origin()
    resumed = LeaseStore().find(origin.resumes) if origin.resumes else None
    earlier = LeaseStore().find(origin.like) if origin.like else None
    resumed = continues or earlier or resumed  # whose date and run:// inputs it takes
    day = resumed.date if resumed else job.date_at(due or now())
    job = job.on(day)
    of_steps = inputs.look_up_steps(job, resumed=resumed, triggers=triggers)
    if found is None:
        found = {} if job.has_steps else inputs.look_up(job, resumed=resumed, triggers=triggers)
    started, installation = now(), identity.installation()
    clusters = [
        access.planned_cluster(names.cluster_name(installation, job.name, run, index), job, placement)
        for index, placement in enumerate(candidates_of(job).placements)
    ]
    for cluster in clusters:
        cluster.add_provider_data((earlier and programs.as_in(earlier.clusters, cluster)) or programs.freeze(cluster))
    has_its_code = earlier and not any(key.endswith("workdir") for key in origin.overrides)
    git = earlier.origin.git if earlier and has_its_code else _git_state(job, origin)
    return Lease(
        run=run,
        job=job,
        owner=Owner(
            user=settings.user(),
            host=socket.gethostname(),
            **key._asdict(),
            installation=installation,
            airflow_url=airflow_url,
        ),
        created=started,
        deadline=started + job.max_duration,
        clusters=clusters,
        storage_conn_id=storage_conn_id,
        inputs=found,
        steps={name: StepState(inputs=each) for name, each in of_steps.items()},
        keep=keep,
        origin=origin.model_copy(
            update={"date": None if day == job.date_at(started) else day, "git": git, "version": __version__}
        ),
        image_digests=earlier.image_digests if earlier else {},
        phases={"lease": Phase(started=started)},
    )


def _git_state(job: Job, origin: Origin) -> GitState | None:
    workdir = next((each.workdir for each in job.step_jobs if each.workdir), None)
    folder = workdir or (Path(origin.job_file).parent if origin.job_file else None)
    with suppress(GitError):
        return repository.state(workdir) if folder and (repository := Repository.around(folder)) else None
    return None


def open_run(lease: Lease, keep_steps: Callable[[], None] = lambda: None) -> None:
    """
    Stores the lease, and then puts the workdir, the inputs and any checkpoint to resume from in storage.

    :param keep_steps: Copies the results of the named steps that do not run again.
    """
    access.check_placements(lease)
    if lease.origin.like:  # its inputs were not looked up, and a refusal should come before there is a run to fail
        _check_that_nothing_was_pruned(lease, RunStorage(lease))
    budget.add_within_the_budgets(lease)
    log.info("Run %s", lease.run)
    with phases.recorded(lease.run, "lease"):
        storage = RunStorage(lease)
        # Storage that cannot be written is found now, before a cluster is paid for.
        storage.probe()
        _check_that_nothing_was_pruned(lease, storage)
        if not lease.origin.like:
            RetentionRule.note(lease)
        if lease.steps:
            _freeze_for_the_steps(lease, storage)
            keep_steps()
            return
        if lease.job.workdir:
            checksum = _upload_workdir(lease, None, storage, lambda _: storage.layout.workdir)
            with LeaseStore().edit(lease.run) as stored:
                stored.record_workdir(checksum)
            _keep(storage.layout.workdir, checksum, storage)
        if lease.inputs:
            frozen = inputs.freeze(lease.job, lease.inputs, storage, {})
            with LeaseStore().edit(lease.run) as stored:
                stored.record_inputs(frozen)
        if lease.origin.resumes:
            resume.copy_from_run(lease)


def _freeze_for_the_steps(lease: Lease, storage: RunStorage) -> None:
    """Uploads each workdir and each local input once, however many steps use it."""
    workdirs: dict[tuple[Path, str | None], str] = {}
    uploaded: inputs.Inputs = {}
    for name, job in zip(lease.steps, lease.job.step_jobs, strict=True):
        source = (job.workdir, repeat.archive_for(lease, name)) if job.workdir else None
        if source and source not in workdirs:
            workdirs[source] = _upload_workdir(lease, name, storage, storage.layout.workdir_of_steps)
        frozen, checksum = (
            inputs.freeze(job, lease.steps[name].inputs, storage, uploaded),
            workdirs[source] if source else None,
        )
        with LeaseStore().edit(lease.run) as stored:
            stored.steps[name].record_frozen(checksum, frozen)
            if checksum:
                stored.record_workdir(checksum)
    for checksum in set(workdirs.values()):
        _keep(storage.layout.workdir_of_steps(checksum), checksum, storage)


def _check_that_nothing_was_pruned(lease: Lease, storage: RunStorage) -> None:
    """Raises BadInputError if a run that this one reads has been pruned. Its lease protects them from now on."""
    roots = {each.root: (place, each.run) for place, each in lease.all_inputs.items() if each.run and each.root}
    resumed = LeaseStore().get(lease.origin.resumes) if lease.origin.resumes else None
    if not (roots or resumed):
        return
    with locks.lock(pruned.LOCK):
        for root, (place, run) in roots.items():
            if (note := pruned.Pruned.of(storage, root)) and not note.only_checkpoints:
                raise BadInputError(
                    f"file_mounts: {place} comes from {run}, whose files were pruned on {note.at:%Y-%m-%d}. "
                    "Give it another source, such as run://JOB/RUN."
                )
        if resumed:
            pruned.require_files(resumed, of_checkpoints=not resumed.steps)


def _keep(archive: str, checksum: str, storage: RunStorage) -> None:
    """Copies an archive to where it outlasts the run, unless another run has. The lease must name it by now."""
    with locks.lock(pruned.LOCK):
        is_there = storage.rclone.stat(kept := storage.layout.kept_workdir(checksum))
    if not is_there:
        storage.rclone.copy_file(archive, kept)


def _upload_workdir(lease: Lease, step: str | None, storage: RunStorage, place_of: Callable[[str], str]) -> str:
    """Uploads the workdir's archive to the place for its checksum, and returns that checksum."""
    with tempfile.TemporaryDirectory(prefix="workdir-", dir=settings.private_home()) as scratch:
        archive = Path(scratch, "workdir.tar.gz")
        if expected := repeat.archive_for(lease, step):
            earlier = RunStorage(LeaseStore().get(str(lease.origin.like)))  # which may be another store
            earlier.rclone.copy_file(kept := earlier.layout.kept_workdir(expected), archive)
            if files.sha256_of(archive) != expected:
                raise StorageError(
                    f"{kept} is not the code that {lease.origin.like} ran. Check what else writes there."
                )
            log.info("The code is that of %s.", lease.origin.like)
        else:
            _pack(lease.job.of_step(lease.job.step_named(step)) if step else lease.job, archive)
        storage.rclone.copy_file(archive, place_of(checksum := files.sha256_of(archive)))
        return checksum


def _pack(job: Job, archive: Path) -> None:
    contents = workdir_report.contents_of(job)
    # Reported first, since packing takes long if a data set is included by mistake.
    report = workdir_report.WorkdirReport.of(contents)
    log.info("Freezing %s: %s", contents.root, " ".join(report.lines()))
    for warning in report.warnings:
        log.warning("%s", warning)
    workdir.freeze(contents, archive)
