"""The interface of a gang, whether its ranks run as pods or as a cloud's own job."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import IO, ClassVar, Generic, TypeVar

from mayfly.errors import BadInputError
from mayfly.gang.spec import GangSpec
from mayfly.gang.status import GangStatus, Rank
from mayfly.gang.watch import GangWatch

OwnRank = TypeVar("OwnRank", bound=Rank)


@dataclass(frozen=True)
class LiveLog:
    """A reader for the log of a rank that is still up."""

    is_whole: bool  # its rank will write no more
    read: Callable[[int, float], Iterator[bytes]]  # reads from an offset, and follows for that many seconds


@dataclass
class Gang(ABC, Generic[OwnRank]):
    """
    The ranks of one attempt, which need not have been launched yet. Constructing one makes no request.

    Any method raises ProvisionError if the cluster has ended, and UnreachableError if it cannot be reached.

    A subclass that sets `can_download_results` must implement `size_of_results`, `ask_to_save_again` and
    `download_results`. One that sets `can_avoid_nodes` launches no rank on any of `Cluster.faulty_nodes`. Otherwise a
    hardware fault gets the run a new cluster.

    :param spec: The run, cluster and attempt that the gang belongs to.
    """

    spec: GangSpec
    can_download_results: ClassVar[bool] = False
    can_avoid_nodes: ClassVar[bool] = False

    @abstractmethod
    def await_nodes(
        self, raise_if_stopped: Callable[[], None], *, is_new: bool, outlast_a_stock_out: bool
    ) -> list[str]:
        """
        Waits for the gang's nodes, and returns the excluded nodes that may be used again.

        Raises ProvisionError if the nodes do not come.

        :param raise_if_stopped: Called between polls. It raises to end the wait.
        :param is_new: Whether the cluster has just been created. Otherwise an attempt has just ended on it.
        :param outlast_a_stock_out: Whether to keep waiting when the cloud has no capacity.
        """

    @abstractmethod
    def launch(self, secrets: Mapping[str, str]) -> None:
        """Starts the ranks, or raises LaunchRejectedError. Calling it again starts no second gang."""

    @abstractmethod
    def watch(self) -> GangWatch[OwnRank]:
        """Returns a watch that follows the gang to its end."""

    @abstractmethod
    def status(self) -> GangStatus[OwnRank]:
        """Returns the ranks' current status. A single call cannot detect a dead node."""

    @abstractmethod
    def observer(self) -> Callable[[], GangStatus[OwnRank]]:
        """Returns a function like `status` that detects dead nodes when it is called repeatedly."""

    @abstractmethod
    def is_starting(self, status: GangStatus[OwnRank]) -> bool:
        """Returns whether the ranks that have not reported may still do so without Airflow."""

    @abstractmethod
    def request_stop(self, grace_seconds: int) -> None:
        """
        Asks the ranks to stop. The scripts get SIGTERM and `grace_seconds`, and the ranks then store what they have.
        """

    @abstractmethod
    def release(self) -> None:
        """Lets the ranks exit that stayed up so that their files could be fetched."""

    @abstractmethod
    def remove(self, status: GangStatus[OwnRank]) -> None:
        """Removes the ranks, to make way for the next attempt."""

    def image_digest(self) -> str | None:
        """Returns the digest of the script's image after `await_nodes`, if the target can tell it by then."""
        return self.spec.image.partition("@")[2] or None

    def holds_nodes(self) -> bool:
        """Returns whether the gang has any node, which another trial may get once it has ended."""
        return self.status().started

    def clear(self) -> None:
        """Removes all that a named step has on the cluster, which goes on to other steps."""
        self.release()
        self.remove(self.status())

    @property
    def can_be_half_placed(self) -> bool:
        """Whether `await_nodes` may hold some nodes while it waits for the others."""
        return False

    def stop_awaiting(self) -> None:
        """Lets go of what `await_nodes` has asked for."""
        return

    @cached_property
    def unclassified(self) -> list[str]:
        """The cloud's messages during `await_nodes` that match no error pattern."""
        return []

    def withdraw(self) -> bool:
        """
        Cancels the request for nodes that did not come.

        Returns False if some did come, since those would idle beside another pool.
        """
        return False

    def size_of_results(self, rank: OwnRank) -> int:
        """Returns the size in bytes of all files that a rank has produced. Its sidecar must be alive."""
        raise NotImplementedError

    def ask_to_save_again(self, request: str) -> None:
        """Asks the ranks whose last upload has failed to try again, once for each distinct `request`."""
        raise NotImplementedError

    def download_results(self, rank: OwnRank, unpack: Callable[[IO[bytes]], None]) -> list[str]:
        """Streams a rank's files to `unpack` as a tar. Returns the names of those that cannot be stored."""
        raise NotImplementedError

    def ask_for_stacks(self, request: str) -> None:
        """Asks the ranks for their Python stacks, which come in `Rank.stacks` with this `request`."""
        raise BadInputError(f"A run on `{self.spec.cluster.placement.target}` cannot be asked for its stacks.")

    def unstored_telemetry(self) -> list[bytes]:
        """Returns the digests of the running ranks that cannot reach the storage."""
        return []

    def live_log(self, rank: int) -> LiveLog | None:
        """Returns a reader for the rank's live log, or None while only the stored log can be read."""
        return None

    @property
    def page(self) -> str | None:
        """The URL of the gang's page in the cloud's console, if the target `has_a_console`."""
        return None

    @property
    def checkpoint_archive(self) -> Path | None:
        """Where the checkpoint to resume from must be packed, if the ranks cannot reach the storage."""
        return None
