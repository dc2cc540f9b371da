"""Mayfly's errors, named by cause. A message says what went wrong and what to do next."""

from enum import StrEnum


class Reason(StrEnum):
    """The code that goes with a failure's text. Programs decide by this, never by the text. The values are public."""

    BAD_INPUT = "bad_input"
    NO_CLUSTER = "no_cluster"  # every placement has failed
    SCRIPT_FAILED = "script_failed"
    PREEMPTED = "preempted"
    STALLED = "stalled"
    IDLE_GPUS = "idle_gpus"  # by `min_gpu_utilization`
    HARDWARE = "hardware"
    MAX_DURATION = "max_duration"
    MAX_COST = "max_cost"
    BUDGET = "budget"
    STORAGE = "storage"
    GATE = "gate"
    CANCELLED = "cancelled"  # by a person
    REAPED = "reaped"
    TASK_KILLED = "task_killed"
    UNREACHABLE = "unreachable"
    DESTROY_FAILED = "destroy_failed"
    CLUSTER_ALIVE = "cluster_alive"
    OTHER = "other"


class MayflyError(Exception):
    """
    A failure that Mayfly can explain without a traceback.

    :param reason: A `Reason` that is more exact than the class's own.
    :param rank: The rank that failed first, if one did.
    """

    reason: str = Reason.OTHER

    def __init__(self, *args: object, reason: str | None = None, rank: int | None = None) -> None:
        super().__init__(*args)
        self.reason, self.rank = reason or self.reason, rank


class BadInputError(MayflyError):
    """A job file, parameter or argument was refused. Nothing has been created."""

    reason: str = Reason.BAD_INPUT


class WrongConnectionError(BadInputError):
    """A connection does not fit the bucket that it is used for."""

    def __init__(self, problem: str) -> None:
        super().__init__(f"{problem} Name another as `storage_conn_id`, or as the `conn_id` of a source.")
        self.problem = problem  # without the advice, which holds only for a job's buckets


class UnreachableError(MayflyError):
    """A cloud or a cluster could not be asked, so nothing is known. A later try may work."""

    reason: str = Reason.UNREACHABLE
    is_transient = True  # False if the same request would be refused again


class MissingConnectionError(BadInputError, UnreachableError):
    """
    A connection was not found.

    Airflow gives the same answer for one that does not exist and one that it could not look up.
    """


class LoginRefusedError(UnreachableError):
    """A cloud no longer accepts the credentials. No retry works until somebody renews them."""


class StateError(UnreachableError):
    """The folder or bucket with the leases cannot be read or written."""


class UnrecordedError(StateError):
    """Part of a run's clean-up is done, but that could not be written to the state."""


class PodsUnreachableError(UnreachableError):
    """The pods may hold work that is not stored yet, and cannot be asked for it."""


class BusyError(MayflyError):
    """Another live process is doing the same work."""


class MachineError(MayflyError):
    """This machine lacks a program or a kernel feature."""


class RecordError(MayflyError):
    """A stored record is missing, damaged, or from a newer Mayfly."""


class StackError(MayflyError):
    """A Pulumi operation failed."""


class StackLockedError(StackError):
    """Another Pulumi operation holds the stack's lock, or died holding it."""


class ProvisionError(MayflyError):
    """A placement gave no usable cluster."""


class QuotaError(ProvisionError):
    """The request exceeds a quota of the account."""


class StockOutError(ProvisionError):
    """The cloud has no capacity for these machines there at present."""


class NoPermissionError(ProvisionError):
    """The identity is unknown, or lacks a permission."""


class BadImageError(ProvisionError):
    """The nodes cannot pull an image."""


class LaunchRejectedError(ProvisionError):
    """A cluster was created, and then refused the gang. No rank has started."""


class TrainingError(MayflyError):
    """At least one rank did not succeed."""


class StorageError(MayflyError):
    """Files did not reach storage, or are not what was sent."""

    reason: str = Reason.STORAGE


class NoAnswerError(StorageError):
    """A store or a folder has stopped answering. An immediate retry would only time out again."""

    def __init__(self, what: str, seconds: float, last_words: str = "") -> None:
        super().__init__(f"could not {what}: no answer in {seconds:.0f} s. {last_words}".strip())
        self.seconds = seconds


class UnlistedCheckpointsError(StorageError):
    """A rank could not list its last checkpoints. Retrying the upload does not fix that."""


class NoRoomError(MayflyError):
    """A pod holds the only copy of its files, and they do not fit on this machine."""

    reason: str = Reason.STORAGE


class ConflictError(StorageError):
    """Two ranks wrote different bytes to one path."""


class LeakError(MayflyError):
    """A cluster is still there after its destroy."""

    reason: str = Reason.DESTROY_FAILED


class UnconfirmedError(LeakError):
    """Only a person can tell whether an interrupted create has left something behind."""


class StoppedError(MayflyError):
    """The work was told to stop before it ended."""


class AirflowUnavailableError(MayflyError):
    """Airflow did not start, or stopped answering."""


def is_transient(error: BaseException) -> bool:
    """Returns whether the request that raised this error may work if it is sent again."""
    return isinstance(error, UnreachableError) and error.is_transient
