"""Keeps a summary of every past run. A closed lease never changes, so each is read once, in the background."""

import json
import logging
import threading
import time
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from mayfly import names, settings
from mayfly.causes import headline
from mayfly.errors import MayflyError, Reason, RecordError
from mayfly.job.gate import Gate
from mayfly.lease import Lease
from mayfly.metrics.curves import STEP_NAMES
from mayfly.names import RunKey
from mayfly.state.leases import LeaseStore
from mayfly.util import files
from mayfly.util.text import outcome_word

log = logging.getLogger(__name__)

_SECONDS_A_REQUEST_WAITS, _SECONDS_IT_STAYS_CURRENT = 0.15, 15
_SECONDS_OF_AN_ANSWER = 0.2
_LEASES_AT_ONCE = 500


class MetricBounds(NamedTuple):
    """The bounds that a gate sets for one metric."""

    metric: str
    higher_is_better: bool | None
    bounds: list[float]

    @classmethod
    def of(cls, gate: Gate) -> "MetricBounds":
        return cls(gate.metric, gate.higher_is_better, gate.fixed_bounds)


class RunSummary(NamedTuple):
    """The summary of one run, as a row of the page shows it."""

    run: str  # empty for one that was refused, and so has no lease
    key: RunKey
    started: float
    ended: float | None
    outcome: str
    cause: str
    where: str = ""
    restarts: int = 0
    cost: float | None = 0.0
    cost_by_month: dict[str, float] = {}
    metrics: dict[str, float] = {}
    bars: list[MetricBounds] = []
    reason: str | None = None  # the code of the main cause
    publishes: bool = True
    job: str = ""
    storage: str = ""
    gate_waived: bool = False
    like: str | None = None  # the run that it repeats

    @property
    def word(self) -> str:
        """The outcome as people read it."""
        return outcome_word(self.outcome, self.reason)

    @property
    def is_published(self) -> bool:
        return self.outcome == "success" and self.publishes

    @property
    def has_a_model(self) -> bool:
        """Whether it has trained to its end. The last metrics of any other run say nothing about a model."""
        return self.outcome == "success" or self.reason == Reason.GATE

    @classmethod
    def of(cls, lease: Lease) -> "RunSummary":
        last = lease.job.step_jobs[-1]
        gated = set(last.judged_metrics)
        missed = {check.metric for check in lease.step.gate if not check.passed}
        # The first gate represents the run, so a missed one comes first: the run must not look better than it was.
        gates = sorted(last.gate, key=lambda gate: (gate.metric not in missed, not gate.needs_the_latest))
        return cls(
            run=lease.run,
            key=lease.owner.key,
            started=lease.created.timestamp(),
            ended=lease.ended.timestamp() if lease.ended else None,
            outcome=lease.outcome or "running",
            cause=headline(lease.cause)[:300],
            where=lease.latest_cluster.placement.target if lease.latest_cluster else "",
            restarts=lease.step.attempt - 1,
            cost=lease.cost,
            cost_by_month=lease.cost_by_month,
            metrics={
                name: value for name, value in lease.step.metrics.items() if name in gated or name not in STEP_NAMES
            },
            bars=[MetricBounds.of(gate) for gate in gates],
            reason=lease.reason,
            publishes=lease.job.publish,
            job=lease.job.name,
            storage=lease.job.storage,
            gate_waived=lease.origin.gate_waived,
            like=lease.origin.like,
        )


class Past(NamedTuple):
    """The summaries of the closed runs so far, and whether they are complete."""

    lines: list[RunSummary]
    is_current: bool
    unreadable: int
    problem: str | None


class History:
    """A cache of the closed runs' summaries, which a background thread updates and saves to a file."""

    def __init__(self, cache_file: Path) -> None:
        self._file = cache_file
        self._lines: dict[str, RunSummary] = {}  # replaced whole, so that readers need no lock
        self._unreadable, self._looked_at = 0, -float("inf")
        self._problem: str | None = None
        self._answering_until = 0.0
        self._reader: threading.Thread | None = None
        self._lock = threading.Lock()

    def past(self) -> Past:
        """Starts an update, waits briefly for it, and returns what is known by then."""
        with self._lock:
            if not (self._reader and self._reader.is_alive()):
                self._reader = threading.Thread(target=self._catch_up, daemon=True)
                self._reader.start()
            reader = self._reader
        reader.join(_SECONDS_A_REQUEST_WAITS)
        if time.monotonic() > self._answering_until + _SECONDS_OF_AN_ANSWER:  # so that many requests cannot starve it
            self._answering_until = time.monotonic() + _SECONDS_OF_AN_ANSWER * reader.is_alive()
        is_current = time.monotonic() < self._looked_at + _SECONDS_IT_STAYS_CURRENT
        return Past(list(self._lines.values()), is_current, self._unreadable, self._problem)

    def _catch_up(self) -> None:
        try:
            self._read_what_is_new()
            self._problem = None
        except Exception as error:
            log.warning("The history cannot be read: %s", error, exc_info=not isinstance(error, MayflyError))
            self._problem = f"The history cannot be read: {error}"

    def _read_what_is_new(self) -> None:
        self._lines = known = self._lines or self._from_the_file()
        leases = LeaseStore()
        closed = leases.closed_runs()
        if known.keys() - closed:
            self._lines = {run: line for run, line in known.items() if run in closed}
        unreadable: list[RecordError] = []
        new = sorted(closed - known.keys(), key=lambda run: run.rsplit("-", 3)[1:], reverse=True)
        for start in range(0, len(new), _LEASES_AT_ONCE):
            batch = []
            for lease in leases.each_closed(new[start : start + _LEASES_AT_ONCE], unreadable.append):
                batch.append(RunSummary.of(lease))
                self._make_way()
            self._lines = self._lines | {line.run: line for line in batch}
        self._unreadable, self._looked_at = len(unreadable), time.monotonic()
        if self._lines.keys() != known.keys():
            with suppress(OSError):
                settings.private_home()
                files.write_atomically(self._file, json.dumps(list(self._lines.values())))

    def _make_way(self) -> None:
        """Pauses while a request that has stopped waiting is answered, since the two share one interpreter."""
        if (seconds := self._answering_until - time.monotonic()) > 0:
            time.sleep(seconds)

    def _from_the_file(self) -> dict[str, RunSummary]:
        """Returns the summaries in the cache file. That only saves time, and may be missing or damaged."""
        with suppress(OSError, ValueError, TypeError, LookupError):
            lines = (RunSummary(*each) for each in json.loads(self._file.read_bytes()))
            return {
                line.run: line._replace(key=RunKey(*line.key), bars=[MetricBounds(*each) for each in line.bars])
                for line in lines
            }
        return {}


def past() -> Past:
    """Returns the summaries of the closed runs in the current state."""
    name = names.digest(settings.state(), RunSummary._fields, MetricBounds._fields, length=12)
    return _history(settings.home() / f"history-{name}.cache").past()


_history = cache(History)
