"""Named steps in the commands: `--step` and `--trial`, and the tables of steps and trials."""

from collections.abc import Sequence
from dataclasses import dataclass

from mayfly.causes import headline
from mayfly.cli.terminal import err, plain, print_table, say
from mayfly.errors import BadInputError
from mayfly.job import nearest
from mayfly.job.steps import JobStep
from mayfly.job.units import dollars
from mayfly.lease import Lease
from mayfly.lifecycle.pipeline import results
from mayfly.lifecycle.step_summary import StepSummary, TrialSummary
from mayfly.names import StepKey
from mayfly.state.leases import LeaseStore
from mayfly.util.text import duration, outcome_word

_TRIALS_SHOWN = 20


@dataclass(frozen=True)
class Selection:
    """The values of `--step` and `--trial`."""

    step: str | None = None
    trial: str | None = None

    def __bool__(self) -> bool:
        return self.step is not None or self.trial is not None

    def of(self, lease: Lease) -> Lease:
        """Returns the chosen step or trial. What the flags leave open is chosen here, and named on standard error."""
        if not lease.steps:
            if self:
                raise BadInputError(f"{lease.run} has no steps and no trials. Drop --step and --trial.")
            return lease
        step = lease.job.step_named(self._name(lease))
        if self.trial is not None:
            return LeaseStore().step_of(lease, StepKey(lease.run, step.name, self._number(lease, step)))
        chosen = results.most_telling(lease, step.name)
        if self.step is None or step.matrix:
            err.print(plain(f"This is {chosen.step_key.title}. --step and --trial choose another.", "dim"))
        return chosen

    def _name(self, lease: Lease) -> str:
        sweeps = [each.name for each in lease.job.all_steps if each.matrix]
        if self.step is None:
            if self.trial is None or not sweeps:
                return lease.latest_step
            if sweeps[1:]:
                raise BadInputError(
                    f"--trial: {lease.run} has several sweeps. Add --step with one of: {', '.join(sweeps)}."
                )
            return sweeps[0]
        if self.step not in lease.steps:
            meant = nearest(self.step, lease.steps)
            hint = f"Did you mean `{meant}`?" if meant else f"Its steps are: {', '.join(lease.steps)}."
            raise BadInputError(f"--step: {lease.run} has no step `{self.step}`. {hint}")
        return self.step

    def _number(self, lease: Lease, step: JobStep) -> int:
        if not step.matrix:
            raise BadInputError(f"--trial: the step `{step.name}` is not a sweep. Drop --trial.")
        if self.trial == "best" and (best := lease.steps[step.name].best) is not None:
            return best
        if not self.trial or self.trial not in [str(each) for each in range(step.trial_count)]:
            lack = "it has no best trial" if self.trial == "best" else f"it has no trial `{self.trial}`"
            raise BadInputError(f"--trial: in `{step.name}` {lack}. Give a number from 0 to {step.trial_count - 1}.")
        return int(self.trial)


def show_steps(steps: Sequence[StepSummary], *, every_trial: bool = False) -> None:
    """Prints a table of the steps, and a ranked one of each sweep's trials."""
    if steps[1:]:
        say("")
        rows = [(x.name, *_figures(x), _metrics(x) if x.outcome != "failed" else headline(x.cause)) for x in steps]
        print_table(("STEP", "OUTCOME", "TOOK", "COST", "RESULT"), rows)
    for step in (each for each in steps if each.trials and each.started):
        _show_trials(step, len(step.trials) if every_trial else _TRIALS_SHOWN)


def _show_trials(step: StepSummary, most: int) -> None:
    say(f"\nThe trials of {step.name}" + (f", by {step.best}:" if step.best else ":"))
    variables, metrics = step.variable_names, step.main_metrics
    rows = [
        (
            *(str(each.rank or "-"), str(each.trial)),
            *(each.variables.get(name, "") for name in variables),
            *(f"{each.metrics[name]:.6g}" if name in each.metrics else "" for name in metrics),
            *_figures(each),
        )
        for each in step.ranked[:most]
    ]
    print_table(("RANK", "TRIAL", *variables, *metrics, "OUTCOME", "TOOK", "COST"), rows)
    if (more := len(step.trials) - most) > 0:
        say(f"And {more} more, which `mayfly metrics` lists.")
    failed = [each for each in step.trials if each.outcome == "failed"]
    for each in failed[:most]:
        say(f"Trial {each.trial}: {headline(each.cause)}", "yellow")
    if failed[most:]:
        say(f"And {len(failed) - most} more have failed.", "yellow")


def _figures(work: StepSummary | TrialSummary) -> tuple[str, str, str]:
    word = "kept" if work.kept_from and work.outcome == "success" else outcome_word(work.outcome, work.reason)
    cost = dollars(work.estimated_cost_usd) if work.estimated_cost_usd else ""
    return word, "" if work.seconds is None else duration(work.seconds), cost


def _metrics(step: StepSummary) -> str:
    shown = [f"{name} {step.metrics[name]:.6g}" for name in step.main_metrics if name in step.metrics]
    return ", ".join([f"trial {step.best_trial}"] * (step.best_trial is not None) + shown)
