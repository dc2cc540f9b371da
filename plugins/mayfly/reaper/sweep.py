"""
One pass of the reaper over all runs and clusters.

Each call to a target runs in its own thread, so that one stuck cluster holds up no other.
"""

import logging
import queue
import threading
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import partial

from mayfly.causes import describe
from mayfly.errors import MayflyError, RecordError, StateError
from mayfly.lifecycle.request import Connections, RunRequestFile
from mayfly.reaper import orphans, retention, runs
from mayfly.reaper.report import Finding
from mayfly.state import heartbeats, identity
from mayfly.state.leases import LeaseStore
from mayfly.state.programs import OwnStack
from mayfly.state.retention import RetentionRule
from mayfly.state.scan_scopes import Recheck, ScanScope
from mayfly.targets.base import ListedCluster
from mayfly.util.clock import SYSTEM_CLOCK, Clock

log = logging.getLogger(__name__)

SECONDS_BETWEEN_SWEEPS = 300

Work = Callable[[], Finding | None]


def sweep(
    connections: Connections = lambda _: nullcontext(),
    *,
    dry_run: bool = False,
    tell: Callable[[Finding], object] = lambda _: None,
    raise_if_stopped: Callable[[], None] = lambda: None,
    clock: Clock = SYSTEM_CLOCK,
) -> list[Finding]:
    """
    Runs one sweep and returns its findings, each of which `tell` also gets as it comes.

    Raises StateError, with nothing touched, if the leases cannot be read.
    """
    under_way, findings = _Sweep(connections, dry_run, clock), []
    under_way.look_at_everything()
    looked_at = clock.monotonic()
    while under_way.is_busy or not under_way.results.empty():
        raise_if_stopped()
        # A timer starts no other sweep while this one runs. So if a slow delete holds it up, it scans again itself.
        if clock.monotonic() > looked_at + SECONDS_BETWEEN_SWEEPS:
            looked_at = clock.monotonic()
            try:
                under_way.look_at_everything()
            except StateError as error:
                under_way.results.put(Finding("problem", "the state", str(error)))
        try:
            finding = under_way.results.get(timeout=1)
        except queue.Empty:
            continue
        if finding:
            findings.append(finding)
            tell(finding)
    return findings


class _Sweep:
    """The threads of a sweep in progress, at most one for each subject."""

    def __init__(self, connections: Connections, dry_run: bool, clock: Clock) -> None:
        self.results: queue.Queue[Finding | None] = queue.Queue()
        self._connections, self._dry_run, self._clock = connections, dry_run, clock
        self._busy_with: set[str] = set()
        self._lock = threading.Lock()

    @property
    def is_busy(self) -> bool:
        with self._lock:
            return bool(self._busy_with)

    def look_at_everything(self) -> None:
        leases, beats = LeaseStore().open(self._report_damage), heartbeats.of_all_runs()
        scopes, rechecks = ScanScope.all(self._report_damage), Recheck.all(self._report_damage)
        own_stacks = OwnStack.all(self._report_damage)
        for lease in leases:
            try:
                needs_a_look = lease.closed or runs.may_have_ended_unrecorded(lease, beats.get(lease.run), self._clock)
                reason = None if needs_a_look else runs.reason_to_spare(lease, beats.get(lease.run), self._clock)
            except Exception:  # such as a target that this Mayfly lacks: its own thread reports that
                reason = None
            if reason:
                self.results.put(Finding("spared", lease.run, reason))
            else:
                self._start(
                    lease.run,
                    partial(runs.reap, lease.run, self._clock, dry_run=self._dry_run),
                    RunRequestFile.of(lease),
                )
        for run in beats.keys() - {lease.run for lease in leases}:
            if not self._dry_run and (beat := beats[run]) and beat.until < self._clock.now():
                with suppress(StateError):
                    heartbeats.forget(run)  # of a task that outlived its run
        for recheck in rechecks:
            self._start(recheck.cluster.name, partial(orphans.recheck, recheck, self._clock, dry_run=self._dry_run))
        known = {cluster.name for lease in leases for cluster in lease.clusters if cluster.may_exist}
        known |= {recheck.cluster.name for recheck in rechecks}
        # No cloud lists all that a user's own program has created.
        for stack in (each for each in own_stacks if each.cluster.name not in known):
            listed = ListedCluster(stack.cluster, stack.labels)
            self._start(stack.cluster.name, partial(orphans.reap, listed, self._clock, dry_run=self._dry_run))
        for rule in RetentionRule.all(self._report_damage):
            if retention.is_due(rule, self._clock):
                self._start(rule.scope, partial(self._apply_retention, rule))
        for scope in scopes:
            self._start(scope.path, partial(self._take_inventory, scope, known))

    def _take_inventory(self, scope: ScanScope, known: set[str]) -> Finding | None:
        if not (installation := identity.installation_if_any()):
            raise RecordError("The state has lost its `installation`. Write into it that of any lease's `owner`.")
        try:
            listed = orphans.clusters_in(scope, installation, self._clock, dry_run=self._dry_run)
        except MayflyError as error:
            return Finding("problem", f"the inventory of {scope.target}", f"{error}\n{scope.advice_if_gone}")
        for each in listed:
            if each.cluster.name not in known:
                self._start(each.cluster.name, partial(orphans.reap, each, self._clock, dry_run=self._dry_run))
        return None

    def _apply_retention(self, rule: RetentionRule) -> Finding | None:
        newest = LeaseStore().get(rule.run)
        with self._connections(RunRequestFile.of(newest)):
            return retention.apply(rule, newest, self._clock, dry_run=self._dry_run)

    def _report_damage(self, error: RecordError) -> None:
        self.results.put(Finding("problem", "the state", str(error)))

    def _start(self, subject: str, work: Work, request_file: RunRequestFile | None = None) -> None:
        with self._lock:
            if subject not in self._busy_with:
                self._busy_with.add(subject)
                threading.Thread(target=self._work, args=(subject, work, request_file), daemon=True).start()

    def _work(self, subject: str, work: Work, request_file: RunRequestFile | None) -> None:
        try:
            with self._connections(request_file):
                finding = work()
        except BaseException as error:
            log.debug("The work on %s failed", subject, exc_info=True)
            finding = Finding("problem", subject, describe(error))
        with self._lock:
            self.results.put(finding)
            self._busy_with.remove(subject)
