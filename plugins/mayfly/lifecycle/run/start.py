"""The work of the `lease` task: records the run, and uploads its workdir and inputs."""

import logging
import socket
import tempfile
from collections.abc import Callable, Mapping
from datetime import datetime, timedelta
from pathlib import Path

from mayfly import names, settings
from mayfly.job import Job
from mayfly.lease import Lease, Origin, Owner, Phase
from mayfly.lifecycle import phases
from mayfly.lifecycle.run import inputs, programs, resume
from mayfly.mount_source import MountSource
from mayfly.names import RunKey
from mayfly.planning import access, workdir_report
from mayfly.planning.candidates import candidates_of
from mayfly.records import now
from mayfly.state import identity
from mayfly.state.leases import LeaseStore
from mayfly.step_state import StepState
from mayfly.storage import workdir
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
) -> Lease:
    """
    Builds a run's lease, without storing it. Raises BadInputError for a missing extra, connection or source.

    :param found: The inputs, if the caller has looked them up already.
    :param due: The moment that gives the run its date, if not now. A run that resumes another takes that one's date.
    :param triggers: The runs that have triggered this one, by their job.
    """
    access.check_offline(job)
    access.check_registry(job)
    storage_conn_id = access.storage_connection(job)
    origin = origin or Origin()
    resumed = LeaseStore().find(origin.resumes) if origin.resumes else None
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
        cluster.add_provider_data(programs.freeze(cluster))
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
        origin=origin.model_copy(update={"date": None if day == job.date_at(started) else day}),
        phases={"lease": Phase(started=started)},
    )


def open_run(lease: Lease) -> None:
    """Stores the lease, and then puts the workdir, the inputs and any checkpoint to resume from in storage."""
    access.check_placements(lease)
    LeaseStore().add(lease)
    log.info("Run %s", lease.run)
    with phases.recorded(lease.run, "lease"):
        storage = RunStorage(lease)
        # Storage that cannot be written is found now, before a cluster is paid for.
        storage.probe()
        if lease.steps:
            _freeze_for_the_steps(lease, storage)
            return
        if lease.job.workdir:
            checksum = _upload_workdir(lease.job, storage, lambda _: storage.layout.workdir)
            with LeaseStore().edit(lease.run) as stored:
                stored.record_workdir(checksum)
        if lease.inputs:
            frozen = inputs.freeze(lease.job, lease.inputs, storage, {})
            with LeaseStore().edit(lease.run) as stored:
                stored.record_inputs(frozen)
        if lease.origin.resumes:
            resume.copy_from_run(lease)


def _freeze_for_the_steps(lease: Lease, storage: RunStorage) -> None:
    """Uploads each workdir and each local input once, however many steps use it."""
    workdirs: dict[Path | None, str | None] = {None: None}
    uploaded: inputs.Inputs = {}
    for name, job in zip(lease.steps, lease.job.step_jobs, strict=True):
        if job.workdir not in workdirs:
            workdirs[job.workdir] = _upload_workdir(job, storage, storage.layout.workdir_of_steps)
        frozen, checksum = inputs.freeze(job, lease.steps[name].inputs, storage, uploaded), workdirs[job.workdir]
        with LeaseStore().edit(lease.run) as stored:
            stored.steps[name].record_frozen(checksum, frozen)
            if checksum:
                stored.record_workdir(checksum)


def _upload_workdir(job: Job, storage: RunStorage, place_of: Callable[[str], str]) -> str:
    """Uploads the workdir's archive to the place for its checksum, and returns that checksum."""
    contents = workdir_report.contents_of(job)
    # Reported first, since packing takes long if a data set is included by mistake.
    report = workdir_report.WorkdirReport.of(contents)
    log.info("Freezing %s: %s", contents.root, " ".join(report.lines()))
    for warning in report.warnings:
        log.warning("%s", warning)
    with tempfile.TemporaryDirectory(prefix="workdir-", dir=settings.private_home()) as scratch:
        archive = Path(scratch, "workdir.tar.gz")
        workdir.freeze(contents, archive)
        storage.rclone.copy_file(archive, place_of(checksum := files.sha256_of(archive)))
        return checksum
