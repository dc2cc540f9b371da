"""
The Pulumi state of the runs.

In a folder Pulumi works on it directly. With a bucket it works on a copy in MAYFLY_HOME, since its own bucket backends
take their credentials from the same variables as its providers do.
"""

import json
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from mayfly import names, settings
from mayfly.cluster import Cluster
from mayfly.errors import RecordError
from mayfly.stacks import Backend, Engine
from mayfly.stacks.resources import Resource
from mayfly.state import identity, store
from mayfly.state.programs import PROJECT_KEY
from mayfly.util import files

PROJECT = "mayfly"
_FOLDER = "pulumi/state"


def new_engine() -> Engine:
    passphrase = identity.persistent_secret(identity.PASSPHRASE)  # first, since it refuses a share that is not mounted
    with suppress(OSError):  # Pulumi then says so, and a destroy goes on without it
        _working_folder().mkdir(parents=True, exist_ok=True)
    return Engine(replace(Backend.of_mayfly(), url=_working_folder().as_uri(), passphrase=passphrase))


class StackFile:
    """The file with one stack's Pulumi state. The caller must hold the lock of the cluster or of its run."""

    def __init__(self, name: str, project: str = PROJECT) -> None:
        self._name, self._project, self._store = name, project, store.current()
        self.is_a_copy = isinstance(store.place(), store.BucketStore)
        self._path = f".pulumi/stacks/{project}/{name}.json"
        self._file = _working_folder() / self._path
        self._uploaded: str | None = None

    @classmethod
    def of(cls, cluster: Cluster) -> Self:
        return cls(cluster.name, cluster.provider_data.get(PROJECT_KEY, PROJECT))

    @property
    def exists(self) -> bool:
        return self._file.exists()

    def resources(self) -> list[Resource]:
        """Returns what the stack has created and not yet deleted."""
        own = (
            each for each in self._deployment().get("resources") or () if each["custom"] and not each.get("external")
        )
        return [each for each in map(Resource.in_state, own) if not each.is_a_provider]

    def pending_creates(self) -> list[Resource]:
        """Returns the resources that Pulumi was creating when it was killed."""
        operations = self._deployment().get("pending_operations") or ()
        begun = (Resource.in_state(each["resource"]) for each in operations if each["type"] == "creating")
        return [each for each in begun if not each.is_a_provider]

    def _deployment(self) -> dict[str, Any]:
        try:
            return dict(json.loads(self._file.read_bytes())["checkpoint"].get("latest") or {}) if self.exists else {}
        except (ValueError, KeyError) as error:
            raise RecordError(f"{self._file} is damaged ({error}). Put its .bak file in its place.") from None

    def fetch(self) -> None:
        """
        Downloads the file from the bucket, unless a copy is here.

        That copy is this machine's own work, and may be ahead of the bucket.
        """
        if self.is_a_copy and not self.exists and (content := self._store.read(f"{_FOLDER}/{self._path}")):
            # Without it, Pulumi would take a folder with stacks for one in its older layout.
            files.write_atomically(_working_folder() / ".pulumi" / "meta.yaml", "version: 1\n")
            files.write_atomically(self._file, content.decode(errors="replace"))

    def upload(self) -> None:
        if self.is_a_copy and self.exists and (text := self._file.read_text()) != self._uploaded:
            self._store.write(f"{_FOLDER}/{self._path}", text)
            self._uploaded = text

    def discard_history(self) -> None:
        """Deletes Pulumi's copies of the file's earlier versions."""
        self._file.with_suffix(".json.bak").unlink(missing_ok=True)
        for kind in ("history", "backups"):
            files.remove_tree(_working_folder() / ".pulumi" / kind / self._project / self._name)

    def discard(self) -> None:
        """
        Deletes the stack's files, whatever resources they still list.

        Call it once the target has said that the cluster is gone.
        """
        root, versions = _working_folder(), list(self._file.parent.glob(f"{self._name}.json*"))
        folders = [
            root / ".pulumi" / kind / self._project / self._name
            for kind in ("locks/organization", "history", "backups")
        ]
        try:
            for path in versions:
                path.unlink(missing_ok=True)
            for folder in folders:
                files.remove_tree(folder)
        except OSError:  # on a read-only disk, where the deletes may wait as pending writes
            for path in (
                () if self.is_a_copy else (*versions, *(each for folder in folders for each in folder.glob("*")))
            ):
                self._store.delete(f"{_FOLDER}/{path.relative_to(root)}")
        if self.is_a_copy:
            self._store.delete(f"{_FOLDER}/{self._path}")


def _working_folder() -> Path:
    state = store.place()
    if isinstance(state, store.FolderStore):
        return state.root / _FOLDER
    return settings.private_home() / "pulumi" / f"copy-{names.digest(state, length=8)}"
