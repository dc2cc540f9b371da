"""Looks up the sources of `file_mounts`: where each is, whether it is there, and how large."""

import hashlib
import json
import tempfile
from dataclasses import replace
from pathlib import Path

from mayfly import names
from mayfly.errors import BadInputError, StorageError
from mayfly.job.bucket import Bucket
from mayfly.job.mounts import LATEST, RunSource
from mayfly.mount_source import MountSource
from mayfly.records import Record
from mayfly.storage.folders import Contents
from mayfly.storage.manifest import Manifest
from mayfly.transfer.layout import RunLayout
from mayfly.transfer.rclone import Rclone
from mayfly.transfer.trees import printable

_MOST_CHECKSUMS = 10_000  # a store may take a request for each


class MissingSourceError(BadInputError):
    """The source does not exist or is empty, which is fine if it is `optional`."""


class _NamedRun(Record):
    """The one field of latest.json that is needed here."""

    run: str


def in_folder(source: Path) -> MountSource:
    """Looks up a local folder or file."""
    if not source.is_file() and not source.is_dir():
        raise MissingSourceError(f"there is no folder or file {source}.")
    contents = Contents.of(source)
    if not contents.sizes:
        raise MissingSourceError(f"{source} holds no file.")
    return MountSource(
        location=str(source),
        is_file=source.is_file(),
        size=sum(contents.sizes.values()),
        stray_link=contents.stray_link and printable(contents.stray_link),
        left_out=[printable(path) for path in contents.left_out[:3]],
        left_out_count=len(contents.left_out),
        obstacle=contents.obstacle,
        version=contents.version,
    )


def in_bucket(bucket: Bucket, rclone: Rclone, *, measure: bool) -> MountSource:
    """Looks up a source in a bucket. With `measure` it lists every object, which takes minutes for millions of them."""
    url = str(bucket)
    try:
        file = rclone.stat(url) if bucket.path else None
    except StorageError:  # rights on `prefix/*` do not cover an object named `prefix`
        if not rclone.children(url):
            raise
        file = None
    if file:
        return MountSource(location=url, is_file=True, size=file.size, version=names.digest(*file, length=16))
    count, size = _count_and_size(rclone, f"{url}/") if measure else (0, None)
    if not (count if measure else rclone.children(url)):
        raise MissingSourceError(f"there is nothing at {url}.")
    listing = rclone.files(url, at_any_depth=True, md5=True) if 0 < count <= _MOST_CHECKSUMS else {}
    version = names.digest(count, size, sorted(listing.items()), length=16) if measure else None
    return MountSource(location=url, size=size, version=version)


def in_run(source: RunSource, storage: str, rclone: Rclone | None) -> MountSource:
    """Looks up another run's artifacts. `rclone` may be None if the storage is a folder."""
    if source.run == LATEST:
        latest = RunLayout(f"{storage}/{source.job}/{LATEST}").latest
        if (text := _read(latest, rclone)) is None:
            raise MissingSourceError(f"the job {source.job} has no successful run in {storage}.")
        source = replace(source, run=_NamedRun.parse(text, latest).run)
        if _read(RunLayout(f"{storage}/{source.job}/{source.run}").manifest, rclone) is None:
            # Not a missing source: a warm start would turn into a cold one, and nobody would notice.
            raise BadInputError(
                f"{latest} names {source.run}, whose files are gone. Choose another with `mayfly promote RUN`, or "
                "delete latest.json to start without one."
            )
    layout = RunLayout(f"{storage}/{source.job}/{source.run}")
    return in_artifacts(layout, source.part, rclone, f"the run {source.run}").model_copy(update={"run": source.run})


def in_artifacts(layout: RunLayout, part: str, rclone: Rclone | None, whose: str) -> MountSource:
    """Looks up the artifacts of a run or of a step, or only those below the path `part`."""
    if (text := _read(layout.manifest, rclone)) is None:
        if _read(layout.pruned, rclone) is not None:
            raise BadInputError(f"the files of {whose} were pruned. Name another run.")
        raise MissingSourceError(f"there is no {layout.manifest}, so that run is gone or left no verified artifacts.")
    sizes = {
        entry.path: entry.size
        for entry in Manifest.parse(text, layout.manifest).files
        if not part or f"{entry.path}/".startswith(f"{part}/")
    }
    if not sizes:
        raise MissingSourceError(f"{whose} left no {part or 'artifacts'}.")
    location = f"{layout.tree('artifacts')}/{part}".removesuffix("/")
    if rclone:
        count, size = _count_and_size(rclone, location)
    else:
        stored = Contents.of(Path(location)).sizes if Path(location).exists() else {}
        count, size = len(stored), sum(stored.values())
    if count < len(sizes) or size < sum(sizes.values()):
        raise BadInputError(f"{location} no longer holds all that its manifest lists. Name another run.")
    return MountSource(
        location=location,
        is_file=part in sizes,
        size=sum(sizes.values()),
        root=layout.root,
        part=part,
        manifest_sha256=hashlib.sha256(text).hexdigest(),
    )


def _count_and_size(rclone: Rclone, url: str) -> tuple[int, int]:
    measured = json.loads(rclone.run(f"list {url}", ["size", "--json", url], missing_ok=True) or "{}")
    return measured.get("count", 0), measured.get("bytes", 0)


def _read(location: str, rclone: Rclone | None) -> bytes | None:
    """
    Returns a file's content, or None if it does not exist.

    It avoids `Rclone.read`, which may report an outage as a missing file. That would turn a warm start into a cold one.
    """
    folder, _, name = location.rpartition("/")
    with tempfile.TemporaryDirectory() as scratch:
        if rclone:
            rclone.download(f"{folder}/", Path(scratch), [name])
        try:
            return Path(scratch if rclone else folder, name).read_bytes()
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            raise BadInputError(f"{location} cannot be read ({error.strerror}).") from error
