"""Where each of a run's files goes. These paths are public: see docs/architecture.md."""

from dataclasses import dataclass


@dataclass(frozen=True)
class RunLayout:
    root: str  # <storage>/<job>/<run>, as the reader or writer sees it

    @property
    def manifest(self) -> str:
        return f"{self.root}/manifest.json"

    @property
    def record(self) -> str:
        return f"{self.root}/run.json"

    @property
    def latest(self) -> str:
        return f"{self.root.rpartition('/')[0]}/latest.json"

    @property
    def transit(self) -> str:
        """Holds what only the live run needs, and goes when it ends."""
        return f"{self.root}/.mayfly"

    @property
    def workdir(self) -> str:
        return f"{self.transit}/workdir.tar.gz"

    def tree(self, kind: str) -> str:
        """`kind` is artifacts or checkpoints."""
        return f"{self.root}/{kind}"

    def log(self, attempt: int, rank: int) -> str:
        return f"{self.root}/logs/attempt-{attempt}/rank-{rank}.log"

    def receipt(self, attempt: int, rank: int) -> str:
        return f"{self.transit}/attempt-{attempt}/rank-{rank}.json"
