"""Ranks a sweep's trials, and decides from them whether the sweep has succeeded."""

import logging
import math
from collections.abc import Sequence

from mayfly.causes import Cause, headline
from mayfly.errors import Reason
from mayfly.job import nearest
from mayfly.step_lease import StepLease

log = logging.getLogger(__name__)

_NEVER_BEGAN = Cause(reason=Reason.TASK_KILLED, text="its task ended before it had begun.")
_NUMBERS_SHOWN = 20


def score_of(trial: StepLease) -> float | None:
    """Returns a number that is lower for a better trial, or None for one that cannot be the best."""
    return trial.job.best.score(trial.step.metrics) if trial.job.best and trial.outcome == "success" else None


def ranked(trials: Sequence[StepLease]) -> list[StepLease]:
    """Returns the trials with the best first, and the failed ones last. Of equal ones the earlier comes first."""

    def order(trial: StepLease) -> tuple[float, bool, int]:
        return math.inf if (score := score_of(trial)) is None else score, trial.outcome == "failed", trial.number

    return sorted(trials, key=order)


def outcome_of(trials: Sequence[StepLease]) -> tuple[list[Cause], int | None]:
    """Returns why a sweep whose tasks have all ended has failed, if it has, and the number of its best trial."""
    failed, first, best = [each for each in trials if each.outcome != "success"], ranked(trials)[0], trials[0].job.best
    if score_of(first) is not None:
        return [], first.number
    if best and len(failed) < len(trials):
        names = list({name: None for each in trials if each.outcome == "success" for name in each.step.metrics})
        hint = f"Did you mean `{meant}`?" if (meant := nearest(best.metric, set(names) - {best.metric})) else ""
        hint = hint or (f"They have: {', '.join(names)[:300]}." if names else "They left no metrics.")
        text = f"best: no trial that has succeeded reports a finite {best.metric}. {hint}"
        return [Cause(reason=Reason.GATE, text=text)], None
    if not failed:
        return [], None
    cause, numbers = _cause_of(failed[0]), [str(each.number) for each in failed]
    listed = ", ".join(numbers[:_NUMBERS_SHOWN]) + " and more" * (len(numbers) > _NUMBERS_SHOWN)
    text = f"{failed[0].label}: {cause.text}\n{len(failed)} of {len(trials)} trials have failed: trial {listed}."
    return [cause.model_copy(update={"text": text})], None


def report(trials: Sequence[StepLease]) -> None:
    """Logs which trials have failed or cannot be ranked, and which is the best."""
    best = trials[0].job.best
    for trial in trials:
        if trial.outcome != "success":
            log.warning("%s has failed: %s", _capitalized(trial.label), headline(_cause_of(trial).text))
        elif best and score_of(trial) is None:
            log.warning("%s reports no finite %s, so it is not ranked.", _capitalized(trial.label), best.metric)
    if best and score_of(first := ranked(trials)[0]) is not None:
        log.info("The best is %s, whose %s is %.6g.", first.label, best.metric, first.step.metrics[best.metric])


def _cause_of(trial: StepLease) -> Cause:
    if not trial.record.causes:
        return _NEVER_BEGAN
    return trial.record.causes[0].model_copy(update={"text": str(trial.cause)})


def _capitalized(text: str) -> str:
    return text[:1].upper() + text[1:]
