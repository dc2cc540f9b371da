"""The records of users' own Pulumi programs, with which any machine can create and destroy their stacks."""

import base64
import hashlib
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Self

from mayfly import settings
from mayfly.cluster import Cluster
from mayfly.errors import RecordError
from mayfly.records import Record
from mayfly.state import identity, store
from mayfly.util import files

# Keys of `Cluster.provider_data`: the frozen program's checksum, and the name of its Pulumi project.
PROGRAM_KEY, PROJECT_KEY = "program_sha256", "pulumi_project"
_FROZEN, _STACKS = "programs/frozen", "programs/stacks"


class FrozenProgram(Record):
    """A program's files as they were when a run started. Runs with the same files share one record."""

    contents: dict[str, str]  # in Base64, by path
    executables: list[str]
    main: str | None  # the Python file to run, or None for a Pulumi project
    check: str | None  # the script that confirms a destroy

    def save(self) -> str:
        """Stores the program, and returns its checksum."""
        checksum = hashlib.sha256((text := self.to_json()).encode()).hexdigest()
        store.current().write(f"{_FROZEN}/{checksum}.json", text)
        return checksum

    @classmethod
    def unpacked_for(cls, cluster: Cluster) -> Self:
        """Returns the cluster's program, after putting its files into `folder_of(cluster)` if they are not there."""
        path = f"{_FROZEN}/{cluster.provider_data[PROGRAM_KEY]}.json"
        if (text := store.current().read(path)) is None:
            raise RecordError(f"{store.current()}/{path} is missing, and it is the Pulumi program of {cluster.name}.")
        program, folder = cls.parse(text, f"{store.current()}/{path}"), folder_of(cluster)
        with files.locked(folder.parent / ".lock"):
            if not folder.exists():
                scratch = Path(tempfile.mkdtemp(dir=folder.parent, prefix="."))
                for name, content in program.contents.items():
                    (scratch / name).parent.mkdir(parents=True, exist_ok=True)
                    (scratch / name).write_bytes(base64.b64decode(content))
                    (scratch / name).chmod(0o755 if name in program.executables else 0o644)
                scratch.rename(folder)
        return program


def is_being_created(clusters: Iterable[Cluster]) -> bool:
    """
    Returns whether a user's own program is creating one of these clusters.

    Its task notices a cancel by itself. Marking it as failed would kill it, and the create would need a confirmation.
    """
    return any(each.state == "creating" and PROGRAM_KEY in each.provider_data for each in clusters)


def folder_of(cluster: Cluster) -> Path:
    """Returns the folder on this machine in which the cluster's program runs."""
    return settings.private_home() / "unpacked-programs" / cluster.name


class OwnStack(Record):
    """
    The stack of a user's own program. It is stored before the create, and deleted once the destroy is confirmed.

    It is apart from the lease, so that a cluster whose lease is lost still has it. Whoever changes it must hold the
    lock of the cluster or of its run.

    :param cluster: The cluster's record when its create began.
    :param labels: The run's labels.
    :param created_on: The id of the MAYFLY_HOME in which the last create ran.
    :param is_creating: Whether a create has begun, and nobody has seen it end.
    :param was_interrupted: Whether an earlier create ended unseen.
    :param has_had_resources: Whether Pulumi's state has listed any. Its loss is then no proof that they are gone.
    :param pending: The resources whose create was interrupted, and that the target cannot look for.
    :param awaits_confirmation: Whether a destroy has ended without proof that everything is gone.
    :param confirmed_by: The user who has since said that it is.
    :param encrypted_kubeconfig: The kubeconfig that the program exported.
    """

    cluster: Cluster
    labels: dict[str, str]
    created_on: str = ""
    is_creating: bool = False
    was_interrupted: bool = False
    has_had_resources: bool = False
    pending: list[str] = []
    awaits_confirmation: bool = False
    confirmed_by: str | None = None
    encrypted_kubeconfig: str | None = None

    @classmethod
    def find(cls, name: str) -> Self | None:
        text = store.current().read(path := f"{_STACKS}/{name}.json")
        return None if text is None else cls.parse(text, f"{store.current()}/{path}")

    @classmethod
    def all(cls, complain: Callable[[RecordError], object]) -> list[Self]:
        return store.parse_all(cls, _STACKS, complain)

    @property
    def path(self) -> str:
        return f"{_STACKS}/{self.cluster.name}.json"

    def save(self) -> None:
        store.current().write(self.path, self.to_json())

    def forget(self) -> None:
        files.remove_tree(folder_of(self.cluster))
        store.current().delete(self.path)

    def begin_create(self, home_id: str) -> None:
        self.created_on = home_id
        self.was_interrupted, self.is_creating = self.was_interrupted or self.is_creating, True

    def add_pending(self, resources: Iterable[str]) -> None:
        self.pending = list(dict.fromkeys([*self.pending, *resources]))

    def keep_kubeconfig(self, text: str) -> None:
        self.encrypted_kubeconfig = identity.cipher().encrypt(text.encode()).decode()

    def kubeconfig(self) -> str | None:
        return identity.cipher().decrypt(self.encrypted_kubeconfig).decode() if self.encrypted_kubeconfig else None
