from pathlib import Path

from mayfly.lifecycle.metrics import Metrics
from mayfly.storage.metrics.digest import Digest
from mayfly.storage.metrics.scanner import Scanner

SAMPLES = Path(__file__).parents[1] / "unit/metric_samples"


class Rank:
    """One rank's folders in one attempt, with the sidecar's care for their metrics."""

    def __init__(self, tmp_path, attempt=1, rank=0, restored=None):
        self.results, self.attempt, self.rank = tmp_path / f"attempt-{attempt}-rank-{rank}", attempt, rank
        self.results.mkdir()
        for path, content in (restored or {}).items():
            self.write(path, content)
        self.scanner = Scanner(self.results, attempt, rank)
        self.scanner.note_what_was_restored()

    def write(self, path, content, mode="wb"):
        (self.results / path).parent.mkdir(parents=True, exist_ok=True)
        with (self.results / path).open(mode) as file:
            file.write(content if isinstance(content, bytes) else content.encode())
        return self

    def append(self, path, content):
        return self.write(path, content, "ab")

    def live(self):
        self.scanner.look()
        return Digest.parse(self.scanner.digest().to_json(), "live")

    def final(self):
        self.scanner.save_notes()
        scanner = Scanner(self.results, self.attempt, self.rank)
        scanner.look(is_final=True)
        return Digest.parse(scanner.digest(is_final=True).to_json(), "final")

    def metrics(self, *wanted, others=(), is_resumed=False):
        return Metrics.of([*others, self.final()], self.attempt, wanted, is_resumed)
