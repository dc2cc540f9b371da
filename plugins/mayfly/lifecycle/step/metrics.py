"""Reads a run's metrics from storage: the curves of all its attempts, and the final values for the gate."""

import math
import re
import tempfile
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from mayfly.checkpoints.model import has_progressed
from mayfly.errors import RecordError, StorageError
from mayfly.lease import Lease
from mayfly.lifecycle.pipeline.begin import in_resumed_runs
from mayfly.metrics.curves import STEP_NAMES
from mayfly.metrics.digest import Digest
from mayfly.metrics.merging import Track, merge
from mayfly.metrics.scanner import MAIN_FILE, Scanner
from mayfly.state.leases import LeaseStore
from mayfly.step_lease import StepLease
from mayfly.storage.manifest import Manifest
from mayfly.storage.run_storage import RunStorage
from mayfly.transfer.layout import METRICS, RunLayout
from mayfly.transfer.rclone import Rclone
from mayfly.util import files

MOST_METRICS = 100
_MOST_WARNINGS = 20
_SCRIPTS_OWN_FILES = (MAIN_FILE, f"checkpoints/{METRICS}")
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")


@dataclass
class Metrics:
    """A run's metrics, merged over its ranks and attempts."""

    curves: dict[str, Track] = field(default_factory=dict)
    last: dict[str, float] = field(default_factory=dict)  # empty until a rank has ended
    stale: dict[str, str] = field(default_factory=dict)  # why a metric has a curve and no last value
    harmless_nans: set[str] = field(default_factory=set)
    warnings: list[str] = field(default_factory=list)

    @classmethod
    def of(
        cls,
        digests: Collection[Digest],
        attempt: int,
        wanted: Collection[str],
        may_inherit: bool,
        resumed: Mapping[str, float] | None = None,
    ) -> "Metrics":
        """
        Merges the digests that the ranks have stored.

        :param attempt: The run's last attempt.
        :param wanted: The metrics that are kept however many there are, and that must end as numbers.
        :param may_inherit: Whether the run was given files, which can hold another run's metrics.
        :param resumed: The last values of the run that it resumes, which count again if this one logs nothing.
        """
        metrics = cls(curves=merge(digests, wanted))
        ended = [each for each in digests if each.attempt == attempt and each.is_final]
        current = [replace(each, sources=[one for one in each.sources if not one.outdated]) for each in ended]
        judged = merge(current, wanted)
        if may_inherit:
            earlier = [each for each in digests if each.attempt < attempt]
            has_logged = any(source.written or source.warnings for each in digests for source in each.sources)
            kept = {} if has_logged else resumed or {}
            judged = {
                name: each
                for name, each in judged.items()
                if repr(kept.get(name)) == repr(each.last[1]) or _is_this_runs(name, each, earlier)
            }
        metrics.warnings = list(
            dict.fromkeys(
                warning if each.attempt == attempt else f"Attempt {each.attempt}: {warning}"
                for each in sorted(digests, key=lambda each: (-each.attempt, each.rank))
                for source in each.sources
                for warning in source.warnings
            )
        )
        metrics.last = {name: each.last[1] for name, each in judged.items()}
        metrics.stale = {name: _why_stale(each, attempt) for name, each in metrics.curves.items() if name not in judged}
        metrics._check_the_wanted(judged, current, wanted)
        metrics._excuse_nans(judged, wanted)
        metrics._keep_within_limits(wanted)
        return metrics

    def curves_to_show(self, gated: Collection[str]) -> dict[str, Track]:
        """Returns the curves to display: the gate's first, and none of the step counters."""
        others = (name for name in self.curves if name not in STEP_NAMES)
        return {name: self.curves[name] for name in (*gated, *others) if name in self.curves}

    def _check_the_wanted(
        self, judged: Mapping[str, Track], digests: Collection[Digest], wanted: Collection[str]
    ) -> None:
        main_files = [source for each in digests for source in each.sources if source.path == MAIN_FILE]
        for name in dict.fromkeys(wanted):
            track = judged.get(name)
            sources = [*main_files, *([track.source] if track else [])]
            # Many writers of JSON spell NaN as null.
            if source := next((each for each in sources if name in each.ended_without_a_number), None):
                self.last[name] = math.nan
                advice = "so it counts as NaN. Omit it where it has no value."
                self.warnings.insert(0, f"{source.path}: the last {name} is null or not a number, {advice}")
            elif track and track.is_restored:
                where = f"at {track.axis} {track.last[0]:.12g} in {track.source.path}"
                self.warnings.insert(0, f"The last attempt logged no {name}. The value {where}, from before, counts.")

    def _excuse_nans(self, judged: Mapping[str, Track], wanted: Collection[str]) -> None:
        for name, track in judged.items():
            if math.isnan(track.last[1]) and name not in wanted:
                if _is_a_gradient_norm(name):
                    why = "A gradient norm does so when a step of mixed precision overflows, so the run may be healthy."
                elif track.source.path not in _SCRIPTS_OWN_FILES and not _is_a_loss(name):
                    why = "It is neither a loss nor a gate's metric, so the run may be healthy."
                else:
                    continue
                self.harmless_nans.add(name)
                self.warnings.append(f"{name} ended as NaN in {track.source.path}. {why}")

    def _keep_within_limits(self, wanted: Collection[str]) -> None:
        diverged = [name for name, value in self.last.items() if math.isnan(value) and name not in self.harmless_nans]
        names = list(dict.fromkeys([*self.last, *self.curves]))
        if len(names) > len(kept := {*names[:MOST_METRICS], *wanted, *diverged[: MOST_METRICS * 10]} & set(names)):
            self.last = {name: value for name, value in self.last.items() if name in kept}
            self.curves = {name: track for name, track in self.curves.items() if name in kept}
            self.warnings.insert(0, f"Of {len(names)} metrics, the first {MOST_METRICS} and the gate's are kept.")
        if (more := len(self.warnings) - _MOST_WARNINGS) > 1:
            self.warnings[_MOST_WARNINGS:] = [f"There are {more} more warnings about the metrics."]


def metrics_of(lease: Lease, storage: RunStorage, *, for_the_verdict: bool = False) -> Metrics:
    """
    Reads a run's metrics from storage.

    With `for_the_verdict`, a damaged digest of the last attempt raises, since its values could have failed the run.
    """
    digests, damaged = _stored_digests(storage.rclone, storage.layout)
    if for_the_verdict and (
        fatal := [each for name, each in damaged.items() if f"attempt-{lease.step.attempt}-" in name]
    ):
        raise fatal[0]
    if lease.step.manifest_sha256 and not any(each.attempt == lease.step.attempt for each in digests):
        digests += _digest_of_the_artifact(storage.rclone, storage.layout, lease.step.attempt)
    if not for_the_verdict:
        lacking = set(range(1, lease.step.attempt + 1)) - {each.attempt for each in digests}
        digests += _digests_of_live_copies(storage.rclone, storage.layout, lacking)
    gated, may_inherit = lease.job.judged_metrics, bool(lease.origin.resumes or lease.inputs)
    metrics = Metrics.of(digests, lease.step.attempt, gated, may_inherit, _resumed_values(lease, storage))
    metrics.warnings += map(str, damaged.values())
    return metrics


def _resumed_values(lease: Lease, storage: RunStorage) -> dict[str, float]:
    """
    Returns the last values of what the run resumes, as far as they may still be true.

    That is any NaN, and all values of a step or trial that has stored no new checkpoint, and so had no training left.
    """
    if not lease.origin.resumes:
        return {}
    if isinstance(lease, StepLease):
        values = next((each.step.metrics for each in in_resumed_runs(lease) if each.run == lease.origin.resumes), {})
        if values and lease.step.attempts:
            stored = (name.removesuffix(".json") for name in storage.rclone.files(storage.layout.checkpoint_index))
            if not has_progressed(lease.step.attempts[1].resume_from or (), stored):
                return values
    else:
        earlier = LeaseStore().find(lease.origin.resumes)
        values = earlier.step.metrics if earlier else {}
    return {name: value for name, value in values.items() if math.isnan(value)}


def last_values_in(rclone: Rclone, layout: RunLayout, wanted: Collection[str]) -> dict[str, float]:
    """
    Returns another run's last values, from its storage alone.

    That does not tell whether the run resumed another, so it is assumed that it did.
    """
    digests = _stored_digests(rclone, layout)[0] or _digest_of_the_artifact(rclone, layout, 1)
    return Metrics.of(digests, max((each.attempt for each in digests), default=1), wanted, may_inherit=True).last


def _stored_digests(rclone: Rclone, layout: RunLayout) -> tuple[list[Digest], dict[str, RecordError]]:
    digests, damaged = [], {}
    for name, text in rclone.read_all(layout.metric_digests, are_changing=True).items():
        try:
            digests.append(Digest.parse(text, f"{layout.metric_digests}/{name}"))
        except RecordError as error:
            damaged[name] = error
    return digests, damaged


def _digest_of_the_artifact(rclone: Rclone, layout: RunLayout, attempt: int) -> list[Digest]:
    """Builds a digest from the metrics.jsonl among the artifacts, since pods of an earlier release store no digests."""
    manifest = rclone.read(layout.manifest)
    listed = Manifest.parse(manifest, layout.manifest).files if manifest else []
    if not (entry := next((each for each in listed if each.path == METRICS), None)):
        return []
    with tempfile.TemporaryDirectory() as scratch:
        copy = Path(scratch, MAIN_FILE)
        rclone.fetch_files(layout.tree("artifacts"), [METRICS], copy.parent)
        if not copy.is_file() or files.sha256_of(copy) != entry.sha256:
            raise StorageError(f"{layout.tree('artifacts')}/{METRICS} is missing, or is not what the run wrote.")
        return [_digest_of(Path(scratch), attempt, is_final=True)]


def _digests_of_live_copies(rclone: Rclone, layout: RunLayout, attempts: Collection[int]) -> list[Digest]:
    """Builds digests from the copies of metrics.jsonl that pods of an earlier release upload while they run."""
    paths = {attempt: layout.metrics_so_far(attempt).removeprefix(f"{layout.root}/") for attempt in attempts}
    digests = []
    with tempfile.TemporaryDirectory() as scratch:
        if paths:
            rclone.fetch_files(layout.root, paths.values(), scratch)
        Path(scratch, MAIN_FILE).parent.mkdir()
        for attempt, path in paths.items():
            if Path(scratch, path).is_file():
                Path(scratch, path).replace(Path(scratch, MAIN_FILE))
                digests.append(_digest_of(Path(scratch), attempt, is_final=False))
    return digests


def _digest_of(results: Path, attempt: int, *, is_final: bool) -> Digest:
    scanner = Scanner(results, attempt, 0)
    scanner.look(is_final=is_final)
    return scanner.digest(is_final=is_final)


def _is_this_runs(name: str, track: Track, earlier: Collection[Digest]) -> bool:
    """
    Returns whether the metric's last value is this run's own.

    A restored value may be another run's, unless an earlier attempt was seen to write it.
    """
    written = (pair for each in earlier for source in each.sources for pair in source.written.items())
    return not track.is_restored or any(name.endswith(tag) and track.last in series.points for tag, series in written)


def _why_stale(track: Track, attempt: int) -> str:
    if track.attempt < attempt:
        return f"was logged only by attempt {track.attempt}, and is not in the files that the last attempt left"
    if track.source.outdated:
        return f"is in {track.source.path}, but may be out of date: {track.source.outdated}"
    if track.is_restored:
        return (
            f"was logged only before this attempt, in {track.source.path}, and may be of another run or another model"
        )
    return f"is in {track.source.path}, whose last values did not reach storage"


def _words(name: str) -> set[str]:
    return {word.lower() for word in _WORD.findall(name)}


def _is_a_gradient_norm(name: str) -> bool:
    words = _words(name)
    is_spelt_out = words & {"grad", "grads", "gradient", "gradients"} and words & {"norm", "norms"}
    return bool(is_spelt_out or words & {"gradnorm", "gnorm"})


def _is_a_loss(name: str) -> bool:
    return any(word.endswith(("loss", "losses")) for word in _words(name))
