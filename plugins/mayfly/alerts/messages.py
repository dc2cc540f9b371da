"""The text of each alert: the cause, the cost and the next step."""

from typing import TYPE_CHECKING

from pydantic import BaseModel

from mayfly.errors import Reason
from mayfly.job import gpu_policy
from mayfly.job.units import dollars
from mayfly.lease import Lease
from mayfly.storage.run_storage import layout_of
from mayfly.util.durations import duration_text

if TYPE_CHECKING:
    from mayfly.costs.ledger import Standing

_NOTHING = "Nothing: no cluster was created."


class Alert(BaseModel):
    """The content of one alert, whatever its channel."""

    title: str
    cause: str
    cost: str
    next_step: str
    link: str | None = None


def failure(lease: Lease, *, after_a_leak: bool) -> Alert:
    """Returns the alert for a failed run. With `after_a_leak` it also says that the leaked cluster is gone now."""
    run, cause = lease.run, lease.cause or ""
    how = (
        f"the task group's override `resume: {run}`"
        if lease.owner.group
        else f"`mayfly run {lease.owner.dag_id} --resume {run}`"
    )
    resuming = f"If it saved a checkpoint, {how} goes on from there."
    if lease.steps:
        resuming = f"Then {how} keeps the steps and trials that have succeeded."
    if missed := [check.finding for check in lease.step.gate if not check.passed]:
        what = "missed its gate"
        cause = "\n".join(missed)
        step = f"The job's latest model is unchanged. To look at this one: `mayfly download {run}`."
    elif lease.steps and lease.reason == Reason.GATE:
        what = "missed its gate"
        step = f"The job's latest model is unchanged. To look at that step: `mayfly metrics {run}`."
    elif lease.reason in {Reason.MAX_COST, Reason.MAX_DURATION}:
        what = f"reached its {lease.reason}"
        step = f"Raise {lease.reason}. {resuming}"
    elif lease.reason == Reason.BUDGET:
        what = "was stopped by the monthly budget"
        step = f"`mayfly budget` shows what is left, and `mayfly budget set` raises it. {resuming}"
    elif lease.reason == Reason.IDLE_GPUS:
        what = "was stopped, since its GPUs did too little"
        step = f"`mayfly top {run}` shows what they did. Fix that, or lower `min_gpu_utilization`. {resuming}"
    elif "train" in lease.phases:
        what = "failed"
        whose = f" --rank {rank}" if (rank := lease.failed_rank) else ""
        whose = f" --step {lease.latest_step}{whose}" if lease.steps else whose
        step = f"Read `mayfly logs {run}{whose}`, and fix the cause. {resuming}"
    else:
        what = "failed before it trained"
        step = f"Fix the cause, which `mayfly doctor {lease.job.name}` may help with, and start the job again."
    files = f" Its files are in {layout_of(lease).root}." * ("train" in lease.phases)
    title = f"{lease.job.name} {what}" + ", and its cluster is gone now" * after_a_leak
    return Alert(title=title, cause=cause, cost=_cost(lease), next_step=step + files, link=_link(lease))


def leak(lease: Lease, cause: str) -> Alert:
    """Returns the alert for a cluster that could not be destroyed."""
    alive = [each for each in lease.clusters if each.may_exist]
    where = "; ".join(f"{each.name} on {each.placement.target}" for each in alive)
    return Alert(
        title=f"{lease.job.name}: a cluster could not be destroyed, and may still be billing",
        cause=cause,
        cost=_cost(lease),
        next_step=f"Mayfly keeps trying. Fix the cause and run `mayfly down {lease.run}`, or delete {where} yourself.",
        link=_link(lease),
    )


def kept_for_its_files(lease: Lease, cause: str, next_step: str) -> Alert:
    """Returns the alert for a cluster that is kept because its pods hold the only copy of the run's files."""
    title = f"{lease.job.name}: its files are only in its pods, which are kept and still billing"
    return Alert(title=title, cause=cause, cost=_cost(lease), next_step=next_step, link=_link(lease))


def idle_gpus(lease: Lease) -> Alert:
    """Returns the alert for a gang whose GPUs idle or only spin."""
    key, span = lease.step_key, duration_text(gpu_policy.USUAL_WINDOW)
    return Alert(
        title=f"{lease.job.name}: its GPUs are doing nothing",
        cause=f"The GPUs of {key.title} have idled, or only spun in a wait, for {span}.",
        cost=_cost(lease),
        next_step=f"`mayfly stacks {key.arguments}` shows where it waits, and `mayfly cancel {lease.run}` stops it. "
        "With `min_gpu_utilization` a job stops itself.",
        link=_link(lease),
    )


def budget(standing: "Standing", percent: int) -> Alert:
    """Returns the alert for a budget that has reached this percentage."""
    name = str(standing.budget)
    state, cause = (
        f"is {standing.percent:.0f}% spent",
        f"At this rate the month will cost {dollars(standing.forecast)}.",
    )
    if standing.percent >= 100:
        state, cause = "is used up", "Runs that cost money are refused until the month ends."
    elif percent == 100:
        state += ", and has refused or stopped a run"
        cause = f"Until the month ends, a run that needs more than {dollars(standing.left)} is refused or stopped."
    label = f" --label {standing.budget.label}" * bool(standing.budget.label)
    return Alert(
        title=f"{name[0].upper()}{name[1:]} {state}",
        cause=cause,
        cost=f"About {dollars(standing.spent)} this month, and live runs may spend {dollars(standing.reserved)} more.",
        next_step=f"`mayfly cost-report --by month --by job` shows where it went. "
        f"`mayfly budget set USD{label}` raises it.",
    )


def refused_login(lease: Lease, cause: str) -> Alert:
    """Returns the alert for a cloud that refuses Mayfly's login while a cluster is billing."""
    title = f"{lease.job.name}: log in again. The cloud refuses Mayfly, and a cluster is billing"
    step = "Log in again where Airflow runs, or renew the connection. Training goes on meanwhile, within its caps."
    return Alert(title=title, cause=cause, cost=_cost(lease), next_step=step, link=_link(lease))


def all_clear(lease: Lease) -> Alert:
    """Returns the alert for a leaked cluster that has been destroyed since."""
    return Alert(
        title=f"{lease.job.name}: the cluster is gone now",
        cause=f"A later try has destroyed the cluster of {lease.run}, and the target has confirmed that.",
        cost=_cost(lease),
        next_step="None.",
        link=_link(lease),
    )


def refusal(subject: str, cause: str, link: str | None) -> Alert:
    """Returns the alert for a run that was refused before anything was created."""
    step = "Fix the cause, and start the job again."
    return Alert(title=f"{subject} could not start", cause=cause, cost=_NOTHING, next_step=step, link=link)


def no_verdict(subject: str, cause: str, link: str | None) -> Alert:
    """Returns the alert for a run whose outcome could not be decided."""
    return Alert(
        title=f"{subject} ended without a verdict",
        cause=cause,
        cost="Unknown. It may still have a cluster.",
        next_step="Fix the cause, and then run `mayfly ls` and `mayfly reap`.",
        link=link,
    )


def reapers_problem(subject: str, cause: str, lease: Lease | None) -> Alert:
    return Alert(
        title=f"The reaper has a problem with {subject}",
        cause=cause,
        cost=_cost(lease) if lease else "Unknown. While this lasts, a cluster can bill unnoticed.",
        next_step="Fix the cause. `mayfly reap` then shows whether anything is left.",
        link=lease and _link(lease),
    )


def orphan(cluster: str, reason: str) -> Alert:
    """Returns the alert for a cluster without a lease that the reaper has destroyed."""
    return Alert(
        title=f"The reaper has destroyed {cluster}, which no run accounted for",
        cause=reason,
        cost="Unknown, and in none of Mayfly's reports. It has stopped.",
        next_step="Look for that name on the cloud's bill.",
    )


def sample_alert() -> Alert:
    """Returns the test alert of `mayfly doctor --send-alert`."""
    cause = "Somebody ran `mayfly doctor --send-alert`."
    return Alert(title="Alerts arrive here", cause=cause, cost=_NOTHING, next_step="None.")


def _cost(lease: Lease) -> str:
    if lease.latest_cluster is None:
        return _NOTHING
    if (cost := lease.cost) is None:
        return "Unknown: Mayfly has no price for its machines."
    rate = sum(each.price_now or 0 for each in lease.clusters if each.may_exist)
    if rate:
        return f"About {dollars(cost)} so far, and up to {dollars(rate)} more every hour."
    if not cost:
        return f"Mayfly counts no cost on {lease.latest_cluster.placement.target}."
    return f"About {dollars(cost)}" + (f", of a cap of {dollars(lease.job.max_cost)}." if lease.job.max_cost else ".")


def _link(lease: Lease) -> str | None:
    owner = lease.owner
    return owner.airflow_url and owner.key.page(owner.airflow_url)
