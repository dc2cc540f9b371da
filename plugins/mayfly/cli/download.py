"""`mayfly download`: fetches and verifies a run's files. It needs the run's lease and storage, but no Airflow."""

import hashlib
import logging
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path

from mayfly import settings
from mayfly.causes import headline
from mayfly.checkpoints.selection import whole
from mayfly.cli.live import connections_of, runs_of
from mayfly.cli.steps import Selection
from mayfly.cli.terminal import on_interrupt, say
from mayfly.errors import BadInputError, MayflyError, RecordError, StorageError
from mayfly.job.values import is_valid_name
from mayfly.lease import Lease
from mayfly.lifecycle.pruned import require_files
from mayfly.lifecycle.record import Latest
from mayfly.lifecycle.step.checkpoints import checkpoints_of
from mayfly.state.leases import LeaseStore
from mayfly.storage.checkpoints.plain_files import copy_files, place_of, plain_files
from mayfly.storage.download import Download
from mayfly.storage.manifest import Manifest, no_artifacts
from mayfly.storage.run_storage import RunStorage, layout_of
from mayfly.transfer.checksums import Expected

log = logging.getLogger(__name__)


def download_run(
    name: str, folder: Path | None, *, checkpoints: bool = False, selection: Selection | None = None
) -> int:
    """Downloads a run's artifacts or checkpoints, and returns the exit code."""
    on_interrupt()
    try:
        lease, is_ours = _lease_for(name)
        if selection or lease.steps:
            lease = _part_of(lease, selection or Selection(), is_ours=is_ours, checkpoints=checkpoints)
        folder = folder or Path(lease.key.replace("~", "-"))
        if folder.exists() and not folder.is_dir():
            raise BadInputError(f"{folder} is a file. Name a folder for the files.")
        if is_ours and not checkpoints:
            _require_manifest(lease)
        with connections_of(lease):
            if is_ours:
                require_files(lease, of_checkpoints=checkpoints)
            if checkpoints:
                _download_checkpoints(lease, folder)
            else:
                _download(lease, folder, is_ours)
    except KeyboardInterrupt:
        log.warning("Stopped. The same command finishes the download.")
        return 130
    return 0


def _lease_for(name: str) -> tuple[Lease, bool]:
    """
    Returns the lease of the named run or of the job's last successful one, and whether it is that run's own.

    A run by another Mayfly with the same storage has no lease here, so it gets a copy of that of another run of the
    job.
    """
    store = LeaseStore()
    if is_valid_name(name) and (lease := store.find(name)):
        return lease, True
    runs = runs_of(name)
    sibling = next((each for each in reversed(runs) if each.outcome == "success"), runs[-1])
    with connections_of(sibling):
        storage = RunStorage(sibling)
        text = storage.rclone.read(storage.layout.latest)
    if text is None:
        raise MayflyError(
            f"{name} has no successful run on record: there is no {storage.layout.latest}. "
            f"To fetch what a run left, name it: the newest is {runs[-1].run}."
        )
    run = Latest.parse(text, storage.layout.latest).run
    if not is_valid_name(run):
        raise RecordError(f"{storage.layout.latest} is damaged: {run!a} is not a run's name. Name the run instead.")
    if lease := store.find(run):
        return lease, True
    log.warning("%s has no lease in this state, so its manifest is taken as it stands in storage.", run)
    return sibling.model_copy(update={"run": run}), False


def _part_of(lease: Lease, chosen: Selection, *, is_ours: bool, checkpoints: bool) -> Lease:
    """Returns the step or trial to download from, or the run itself for its own artifacts."""
    if not is_ours and (chosen or checkpoints):
        raise BadInputError(f"The steps of {lease.run} are not in this state. Download it where it was started.")
    if chosen or checkpoints:
        return chosen.of(lease)
    last = lease.job.all_steps[-1]
    if is_ours and last.matrix and not last.best:
        raise BadInputError(
            f"{lease.run} ends with a sweep that has no `best`, so only its trials have artifacts. Add --step "
            f"{last.name} and --trial with a number from 0 to {last.trial_count - 1}."
        )
    if is_ours and not lease.step.manifest_sha256:
        raise MayflyError(
            f"{lease.run} has no artifacts of its own{'' if lease.outcome else ' yet'}: they are those of its last "
            f"step. To fetch another step's, add --step with one of: {', '.join(lease.steps)}."
        )
    return lease


def _require_manifest(lease: Lease) -> None:
    """Warns if the run has not succeeded, and raises unless it has a manifest."""
    if lease.outcome == "failed":
        log.warning(
            "%s did not succeed, so its artifacts may be unfinished. The cause: %s",
            lease.step_key.title,
            headline(lease.cause),
        )
    if (rescue := settings.home() / "rescue" / lease.key).exists():
        log.warning("Files that did not reach storage were rescued to %s.", rescue)
    if not lease.step.manifest_sha256:
        raise MayflyError(
            f"{lease.step_key.title} has no manifest, so nothing can be verified and nothing was fetched. "
            f"What it stored, if anything, is in {layout_of(lease).root}."
            if lease.outcome
            else f"{lease.step_key.title} is still live, and has no manifest yet. "
            f"`mayfly logs {lease.step_key.arguments} -f` ends when it has."
        )
    if not lease.outcome:
        log.warning("%s is still live. Its artifacts are final, but it may still fail.", lease.step_key.title)


def _download(lease: Lease, folder: Path, is_ours: bool) -> None:
    storage = RunStorage(lease)
    path = storage.layout.manifest
    if (text := storage.rclone.read(path)) is None:
        raise StorageError(f"{path} is missing, so nothing was fetched. Check what deletes from this storage.")
    checksum = hashlib.sha256(text).hexdigest()
    if is_ours and checksum != lease.step.manifest_sha256:
        raise StorageError(
            f"{path} is not the one that the run wrote, so nothing was fetched. Check what else writes to this storage."
        )
    if not (entries := Manifest.parse(text, path).files):
        stored = checkpoints_of(lease, storage).snapshots()
        say(no_artifacts(lease.step_key.arguments, storage.layout, has_checkpoints=bool(stored and stored[0].entries)))
        return
    remote = storage.layout.tree("artifacts")
    copy, scratch = partial(storage.rclone.fetch_files, remote), f".mayfly-{checksum[:12]}"
    download = Download(storage.rclone, copy, lambda path: f"{remote}/{path}", remote, folder.resolve(), scratch)
    _fetch(lease, download, [Expected(path=each.path, size=each.size, sha256=each.sha256) for each in entries], folder)


def _download_checkpoints(lease: Lease, folder: Path) -> None:
    checkpoints = checkpoints_of(lease)
    snapshots, store = checkpoints.snapshots(), checkpoints.store
    kept = whole(snapshots[0]) if snapshots else []
    if not (files := {each.path: each for each in plain_files(kept)[0]}):
        why = "A script must write them to $MAYFLY_CHECKPOINT_DIR."
        why += f" The run may have ended before one was stored: {headline(lease.cause)}" if lease.cause else ""
        raise MayflyError(
            f"{lease.step_key.title} has no checkpoint that is known to be whole{'' if lease.outcome else ' yet'} in "
            f"{store.root}. {why}"
        )
    if not lease.outcome:
        log.warning(
            "%s is still live, so this is its newest snapshot. A newer one may replace it meanwhile.",
            lease.step_key.title,
        )

    def copy(paths: Iterable[str], destination: Path) -> None:
        copy_files(store, [files[path] for path in paths], destination)

    scratch = f".mayfly-{snapshots[0].id}"
    download = Download(
        store.rclone, copy, lambda path: place_of(store, files[path]), store.root, folder.resolve(), scratch
    )
    _fetch(lease, download, [each.as_file(each.path) for each in files.values()], folder)


def _fetch(lease: Lease, download: Download, entries: Sequence[Expected], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    if lacking := download.lacking(entries):
        log.info("Fetching %s.", _amount(lacking))
    download.fetch(lacking)
    if download.faults:
        raise StorageError(_report(download, len(entries)))
    say(f"{_amount(entries)} of {lease.step_key.title}, verified, in {folder}")


def _report(download: Download, total: int) -> str:
    lines = [f"{len(download.faults)} of {total} files are not in {download.folder}. Any others are, verified."]
    lines += [f"  {path if path.isprintable() else repr(path)} {fault}." for path, fault in download.faults.items()]
    if download.failure:
        lines.append(f"Storage failed: {download.failure}")
    lines.append(
        f"Their source is {download.remote}. Once each is fixed, here or there, the same command fetches the rest."
    )
    return "\n".join(lines)


def _amount(entries: Sequence[Expected]) -> str:
    sizes = [each["size"] for each in entries]
    return f"{len(sizes):,} file{'s' * (len(sizes) != 1)} ({sum(sizes) / 1e6:,.1f} MB)"
