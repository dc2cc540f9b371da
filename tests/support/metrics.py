import json
import struct
from pathlib import Path

from mayfly.lifecycle.step.metrics import Metrics
from mayfly.metrics.digest import Digest
from mayfly.metrics.scanner import Scanner
from mayfly.metrics.tfrecords import masked_crc32c

SAMPLES = Path(__file__).parents[1] / "metrics/samples"
EVENTS = "checkpoints/logs/events.out.tfevents.1.node"


def sample(pattern):
    [path] = SAMPLES.glob(pattern)
    return path.read_bytes()


def state(history):
    """A trainer_state.json, from the values by step."""
    entries = [values | {"step": step} for step, values in history.items()]
    return json.dumps({"global_step": max(history), "log_history": entries}, indent=2)


def record(data):
    parts = (struct.pack("<Q", len(data)), data)
    return b"".join(part + struct.pack("<I", masked_crc32c(part)) for part in parts)


def event(step, **values):
    def varint(number):
        return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)

    def nested(key, content):
        return key + varint(len(content)) + content

    scalars = (nested(b"\x0a", tag.encode()) + b"\x15" + struct.pack("<f", value) for tag, value in values.items())
    summary = b"".join(nested(b"\x0a", each) for each in scalars)
    return record(b"\x09" + struct.pack("<d", 1.7e9) + b"\x10" + varint(step) + nested(b"\x2a", summary))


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

    def metrics(self, *wanted, others=(), may_inherit=False, resumed=None):
        return Metrics.of([*others, self.final()], self.attempt, wanted, may_inherit, resumed)
