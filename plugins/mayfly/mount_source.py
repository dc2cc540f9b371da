"""The resolved source of an entry of `file_mounts`."""

from pydantic import BaseModel

from mayfly.job.bucket import Bucket


class MountSource(BaseModel):
    """The source of one of the `file_mounts`, as it was found when the run started."""

    location: str  # a URL, or a path of the owner's machine
    missing: str | None = None  # why an optional source was not found. It is then an empty folder.
    is_file: bool = False
    size: int | None = None
    conn_id: str | None = None  # for a source outside the job's storage
    run: str | None = None
    version: str | None = None  # changes with its files, as far as a listing shows that
    # For a source with a manifest: the folder that holds it and artifacts/, and the source's path in artifacts/.
    root: str | None = None
    part: str = ""
    manifest_sha256: str | None = None
    # Only for a folder:
    stray_link: str | None = None  # a symbolic link that a mount would break
    obstacle: str | None = None  # why it cannot be copied
    left_out: list[str] = []  # the first few paths that a copy skips
    left_out_count: int = 0

    @property
    def identity(self) -> str:
        """Its place and its version, in words."""
        version = self.version or self.manifest_sha256
        return "missing" if self.missing else self.location + (f" (version {version[:12]})" if version else "")

    @property
    def bucket(self) -> Bucket | None:
        return Bucket.at(self.location) if "://" in self.location else None
