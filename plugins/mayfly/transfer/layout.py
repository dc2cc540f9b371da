"""Where each of a run's files goes. These paths are public: see docs/internals/architecture.md."""

from dataclasses import dataclass

METRICS = "metrics.jsonl"  # among the artifacts


@dataclass(frozen=True)
class RunLayout:
    """The paths of one run's files in storage."""

    root: str  # <storage>/<job>/<run>, as the reader or writer sees it

    @property
    def manifest(self) -> str:
        return f"{self.root}/manifest.json"

    @property
    def record(self) -> str:
        return f"{self.root}/run.json"

    @property
    def pruned(self) -> str:
        return f"{self.root}/pruned.json"

    @property
    def job_folder(self) -> str:
        return self.root.rpartition("/")[0]

    @property
    def latest(self) -> str:
        return f"{self.job_folder}/latest.json"

    @property
    def transit(self) -> str:
        """The folder for what only the live run needs. It is deleted when the run ends."""
        return f"{self.root}/.mayfly"

    @property
    def workdir(self) -> str:
        return f"{self.transit}/workdir.tar.gz"

    @property
    def kept_workdirs(self) -> str:
        """The folder of the archives that all of a job's runs share, and that outlast them."""
        return f"{self.job_folder}/.mayfly-workdirs"

    def kept_workdir(self, sha256: str) -> str:
        return f"{self.kept_workdirs}/{sha256}.tar.gz"

    def workdir_of_steps(self, sha256: str) -> str:
        """Returns the path of an archive that each step or trial with that workdir copies to its own folder."""
        return f"{self.transit}/workdirs/{sha256}.tar.gz"

    @property
    def probe(self) -> str:
        return f"{self.transit}/probe"

    @property
    def pending_writes(self) -> str:
        """The file of the updates that the state store has refused to record. It outlasts `transit`."""
        return f"{self.root}/.mayfly-pending.json"

    @property
    def fence(self) -> str:
        """The file with the current attempt's number, from which an earlier attempt can tell that it is replaced."""
        return f"{self.transit}/attempt"

    @property
    def unfinished(self) -> str:
        """The folder of notes on multipart uploads. It is outside `transit`, which an older release's reaper purges."""
        return f"{self.root}/.mayfly-unfinished"

    @property
    def checkpoint_index(self) -> str:
        return f"{self.root}/checkpoint-index"

    def attempts_transit(self, attempt: int) -> str:
        return f"{self.transit}/attempt-{attempt}"

    def earlier_artifacts(self, attempt: int) -> str:
        return f"{self.root}/earlier-artifacts/attempt-{attempt}"

    def tree(self, kind: str) -> str:
        """Returns the folder of the run's files of one `kind`: "artifacts" or "checkpoints"."""
        return f"{self.root}/{kind}"

    def log(self, attempt: int, rank: int) -> str:
        return f"{self.root}/logs/attempt-{attempt}/rank-{rank}.log"

    def beside_a_log(self, attempt: int, rank: int, name: str) -> str:
        return f"{self.root}/logs/attempt-{attempt}/rank-{rank}-{name}"

    @property
    def all_telemetry(self) -> str:
        return f"{self.root}/logs/telemetry"

    def telemetry(self, attempt: int, rank: int) -> str:
        return f"{self.all_telemetry}/attempt-{attempt}-rank-{rank}.json"

    @property
    def metric_digests(self) -> str:
        return f"{self.root}/logs/metrics"

    def metric_digest(self, attempt: int, rank: int) -> str:
        return f"{self.metric_digests}/attempt-{attempt}-rank-{rank}.json"

    def metrics_so_far(self, attempt: int) -> str:
        """Returns the path of the metrics file that pods of an earlier release upload instead of digests."""
        return f"{self.root}/logs/attempt-{attempt}/{METRICS}"

    def receipt(self, attempt: int, rank: int) -> str:
        return f"{self.attempts_transit(attempt)}/rank-{rank}.json"
