"""Stores leases. Open and closed ones are in separate folders, so that listing live runs never reads the history."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime, timedelta
from functools import partial

from tenacity import retry, retry_if_exception_type, stop_after_attempt, wait_exponential

from mayfly.errors import RecordError, StateError
from mayfly.lease import Lease
from mayfly.names import RunKey, StepKey
from mayfly.state import heartbeats, locks, session, store
from mayfly.state.overlay import Writes
from mayfly.step_lease import StepLease, StepRecord

log = logging.getLogger(__name__)

_LONGEST_EDIT = timedelta(minutes=2)

retry_state = retry(
    retry=retry_if_exception_type(StateError), stop=stop_after_attempt(6), wait=wait_exponential(), reraise=True
)

Complaint = Callable[[RecordError], object]


def _warn(error: RecordError) -> None:
    log.warning("%s", error)


class LeaseStore:
    """
    Reads and writes the leases in the current state.

    `find`, `get` and `edit` also take the key of a named step or a trial, and then work on its `StepLease`.
    """

    def __init__(self) -> None:
        self._store = store.current()

    def add(self, lease: Lease) -> None:
        self._write(lease)

    def find(self, run: str) -> Lease | None:
        if (key := StepKey.parse(run)).step:
            return (whole := self.find(key.run)) and self.step_of(whole, key)
        if (kept := session.lock_on(run)) and (content := kept.content):
            return self._parse(path_of("open", run), content)
        # In the order in which a lease moves, so that none is missed on its way.
        for path in (path_of("open", run), path_of("closed", run)):
            if (content := self._store.read(path)) is not None:
                return self._parse(path, content)
        return None

    def current_and_next_run(self, key: RunKey, due: datetime) -> tuple[Lease | None, str]:
        """
        Returns the current lease of a DAG run or of one of its groups, and the name that a rerun of it would get.

        Clearing the `lease` task starts a rerun under a new name, so that it never overwrites what the last one stored.
        """
        runs = self.runs_of(key, due)
        return runs[-1] if runs else None, _rerun_name(key.run_name(due), len(runs))

    def runs_of(self, key: RunKey, due: datetime) -> list[Lease]:
        """Returns the first lease of a DAG run or of one of its groups, and then those of its reruns."""
        runs: list[Lease] = []
        while lease := self.find(_rerun_name(key.run_name(due), len(runs))):
            runs.append(lease)
            if not (lease.closed or lease.taken_over):  # a rerun ends the earlier lease before it begins
                break
        return runs

    def get(self, run: str) -> Lease:
        if (lease := self.find(run)) is None:
            raise RecordError(f"There is no lease for {run} in {self._store}. Do all tasks share one MAYFLY_STATE?")
        return lease

    def get_step(self, key: StepKey) -> StepLease:
        return self.step_of(self.get(key.run), key)

    def step_of(self, whole: Lease, key: StepKey) -> StepLease:
        """Returns a step or a trial of a lease that has just been read. It need not have begun."""
        kept = session.lock_on(str(key))
        return self._step_lease(whole, key, (kept and kept.content) or self._store.read(_path_of_step(key)))

    def trials_of(self, whole: Lease, step: str) -> list[StepLease]:
        """Returns all trials of a sweep in order, or else the step alone."""
        count, folder = whole.job.step_named(step).trial_count, f"steps/{whole.run}/{step}"
        stored = self._store.read_all(folder, may_be_many=True) if whole.steps[step].started else {}
        keys = [StepKey(whole.run, step, trial) for trial in range(count)] or [StepKey(whole.run, step)]
        return [self._step_lease(whole, key, stored.get(f"{key.trial or 0}.json")) for key in keys]

    def _step_lease(self, whole: Lease, key: StepKey, content: bytes | None) -> StepLease:
        record = StepRecord.parse(content, f"{self._store}/{_path_of_step(key)}") if content else StepRecord()
        return StepLease.of(whole, key, record)

    @contextmanager
    def edit_step(self, key: StepKey) -> Iterator[StepLease]:
        with self.edit(str(key)) as lease:
            assert isinstance(lease, StepLease)
            yield lease

    @contextmanager
    def edit(self, run: str) -> Iterator[Lease]:
        """Yields the stored lease and saves it afterwards. Tasks of one run can overlap, so keep the block short."""
        take, kept = partial(locks.lock, f"{run}.edit", lifetime=_LONGEST_EDIT), session.lock_on(run)
        with kept.used(take) if kept else take() as lock:
            lease = self.get(run)
            before = _stored_part(lease).model_copy(deep=True)
            yield lease
            if lock.has_lapsed:
                raise StateError(
                    f"This machine stalled while it changed the lease of {run}, so the change was dropped."
                )
            if _stored_part(lease) != before:
                self._write(lease)
            if kept:
                kept.remember(_stored_part(lease).to_json().encode())

    def request_cancel(self, run: str, why: str) -> bool:
        """Asks the run's DAG to stop. Returns whether its Airflow run is now to be marked as failed."""
        with self.edit(run) as lease:
            return lease.request_cancel(why)

    def archive(self, run: str) -> None:
        """Moves a closed lease to the closed folder, after its writer died before doing so."""
        with locks.lock(f"{run}.edit", lifetime=_LONGEST_EDIT):
            self._write(self.get(run))

    def replay(self, run: str, base: bytes | None, writes: Writes) -> bool:
        """
        Applies the writes that the state had refused, unless the open lease has changed since `base`.

        Returns False if any had to be dropped.
        """
        if kept := session.lock_on(run):
            kept.give_up()
        with locks.lock(f"{run}.edit", lifetime=_LONGEST_EDIT):
            if self._store.read(path_of("open", run)) != base:
                return not writes
            for path, text in writes.items():
                self._store.delete(path) if text is None else self._store.write(path, text)
        return True

    def open(self, complain: Complaint = _warn) -> list[Lease]:
        return self._read_all("open", complain)

    def all(self) -> list[Lease]:
        by_run = {lease.run: lease for lease in (*self.open(), *self._read_all("closed", _warn))}
        return sorted(by_run.values(), key=lambda lease: lease.created)

    def closed_runs(self) -> set[str]:
        files = self._store.names("leases/closed", may_be_many=True)
        return {name.removesuffix(".json") for name in files if name.endswith(".json")}

    def closed(self, runs: Sequence[str], complain: Complaint) -> list[Lease]:
        return self._read_all("closed", complain, [f"{run}.json" for run in runs]) if runs else []

    def each_closed(self, runs: Sequence[str], complain: Complaint) -> Iterator[Lease]:
        """Does the same as `closed`, in any order, and parses each lease only when it is asked for."""
        return self._each("closed", complain, [f"{run}.json" for run in runs])

    def _write(self, lease: Lease) -> None:
        if isinstance(lease, StepLease):
            self._store.write(_path_of_step(lease.step_key), lease.record.to_json())
            return
        # Always through `open`, which readers try first: after a crash in between, they still get the newest text.
        text = lease.to_json()
        self._store.write(path_of("open", lease.run), text)
        if lease.closed:
            self._store.write(path_of("closed", lease.run), text)
            heartbeats.forget(lease.run)
            self._store.delete(path_of("open", lease.run))

    def _parse(self, path: str, content: bytes) -> Lease:
        try:
            lease = Lease.parse(content, f"{self._store}/{path}")
        except RecordError as error:
            advice = "Or delete it: `mayfly reap` then finds its cluster by labels, and the run is lost to the history."
            raise RecordError(f"{error} {advice}" if path.startswith("leases/open") else str(error)) from None
        if not path.endswith(f"/{lease.run}.json"):
            raise RecordError(f"{self._store}/{path} is a copy of the lease of {lease.run}, and was left alone.")
        return lease

    def _read_all(self, folder: str, complain: Complaint, only: Sequence[str] = ()) -> list[Lease]:
        return sorted(self._each(folder, complain, only), key=lambda lease: lease.created)

    def _each(self, folder: str, complain: Complaint, only: Sequence[str]) -> Iterator[Lease]:
        contents = self._store.read_all(f"leases/{folder}", may_be_many=folder == "closed", only=only)
        for name, content in contents.items():
            try:
                yield self._parse(f"leases/{folder}/{name}", content)
            except RecordError as error:
                complain(error)


def _stored_part(lease: Lease) -> Lease | StepRecord:
    return lease.record if isinstance(lease, StepLease) else lease


def _path_of_step(key: StepKey) -> str:
    return f"steps/{key.run}/{key.step}/{key.trial or 0}.json"


def path_of(folder: str, run: str) -> str:
    return f"leases/{folder}/{run}.json"


def _rerun_name(first: str, earlier_runs: int) -> str:
    return f"{first}-r{earlier_runs + 1}" if earlier_runs else first
