"""Decides which events cause an alert, and who gets it."""

import logging
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from typing import ParamSpec

from mayfly import names
from mayfly.alerts import messages, outbox
from mayfly.alerts.channels import channels_of
from mayfly.causes import describe
from mayfly.errors import MayflyError, Reason, StateError
from mayfly.job.alerts import Alerts
from mayfly.job.values import is_valid_name
from mayfly.lease import Lease
from mayfly.lifecycle.request import Connections, RunRequestFile
from mayfly.reaper.report import Finding
from mayfly.state.leases import LeaseStore

log = logging.getLogger(__name__)

Arguments = ParamSpec("Arguments")

_LEAK = ".leak"


def _never_raising(function: Callable[Arguments, None]) -> Callable[Arguments, None]:
    """Makes a function log its errors instead of raising them, since an alert must not change how a run ends."""

    @wraps(function)
    def guarded(*args: Arguments.args, **kwargs: Arguments.kwargs) -> None:
        try:
            function(*args, **kwargs)
        except Exception as error:
            log.warning("An alert may be missing: %s", describe(error))

    return guarded


@_never_raising
def notify_run_ended(lease: Lease) -> None:
    """Sends the alert for a run that has an outcome, if it failed, has leaked a cluster or has ended such a leak."""
    if lease.holds_a_cluster:
        _post_leak(lease, lease.cause or "")
        return
    leak = outbox.find(lease.run + _LEAK)
    to = leak.channels if leak else channels_of(lease.job.alerts)
    if lease.outcome == "failed" and not _was_only_cancelled(lease):
        outbox.post(f"{lease.run}.end", messages.failure(lease, after_a_leak=bool(leak)), to)
    elif leak:
        outbox.post(f"{lease.run}.end", messages.all_clear(lease), to)
    if leak:
        outbox.withdraw(leak.key)


@_never_raising
def notify_destroy_failed(run: str, cause: str) -> None:
    """Sends an alert if the run still holds a cluster after a failed destroy."""
    if (lease := LeaseStore().get(run)).holds_a_cluster:
        _post_leak(lease, cause)


@_never_raising
def notify_login_refused(run: str, cause: str) -> None:
    """Sends an alert if the cloud refuses Mayfly's login while the run holds a cluster."""
    if (lease := LeaseStore().get(run)).holds_a_cluster:
        log.warning("%s", cause)
        to = channels_of(lease.job.alerts, and_the_teams=True)
        outbox.post(f"{run}.login", messages.refused_login(lease, cause), to, reminding=True)


@_never_raising
def notify_idle_gpus(key: str) -> None:
    """Sends a run's one alert about GPUs that do nothing, unless its job stops itself for that."""
    if not (lease := LeaseStore().get(key)).job.min_gpu_utilization:
        alert = messages.idle_gpus(lease)
        log.warning("%s %s", alert.cause, alert.next_step)
        outbox.post(f"{lease.run}.idle", alert, channels_of(lease.job.alerts))


@_never_raising
def notify_budgets() -> None:
    """Tells the team of each budget that has just passed 80% or been used up."""
    from mayfly.costs.budget import take_due_alerts  # not at the top: parsing a DAG file imports this module

    for standing, percent in take_due_alerts():
        key = names.digest(standing.budget.label, standing.budget.usd, *standing.budget.alerted, length=12)
        outbox.post(f"budget-{key}.budget", messages.budget(standing, percent), channels_of(None))


@_never_raising
def notify_no_room(run: str, cause: str, next_step: str) -> None:
    """Sends the alert that a run's pods are kept, because there is no room for their files."""
    lease = LeaseStore().get(run)
    outbox.post(
        f"{run}.room",
        messages.kept_for_its_files(lease, cause, next_step),
        channels_of(lease.job.alerts, and_the_teams=True),
    )


@_never_raising
def notify_run_without_lease(
    key: names.RunKey, own: Alerts | None, cause: str, link: str | None, *, is_refusal: bool
) -> None:
    """Sends the alert for a run whose lease was never written, or cannot be read."""
    alert = (messages.refusal if is_refusal else messages.no_verdict)(key.title, cause, link)
    # Without the index, so that one mistake in a mapped group is reported once.
    posting = f"{names.slug(key.dag_id, 30)}-{key._replace(map_index=-1).digest(cause, length=12)}.start"
    outbox.post(posting, alert, channels_of(own, and_the_teams=not is_refusal))


@_never_raising
def notify_finding(finding: Finding, connections: Connections) -> None:
    """Sends the alert for one of the reaper's findings, if the reaper ended something or has a problem."""
    if finding.action not in {"ended", "problem"}:
        return
    lease, key = None, f"reaper-{names.digest(finding.subject, length=12)}.{finding.action}"
    with suppress(MayflyError):
        lease = LeaseStore().find(finding.subject) if is_valid_name(finding.subject) else None
    with connections(RunRequestFile.of(lease) if lease else None):
        if finding.action == "ended" and lease:
            notify_run_ended(lease)
        elif finding.action == "ended":
            outbox.post(key, messages.orphan(finding.subject, finding.reason), channels_of(None))
        elif lease and lease.is_a_leak:
            _post_leak(lease, finding.reason)
        else:
            alert = messages.reapers_problem(finding.subject, finding.reason, lease)
            to = channels_of(lease.job.alerts if lease else None, and_the_teams=True)
            outbox.post(key, alert, to, reminding=True, if_seen_twice=True)


@_never_raising
def process_outbox(connections: Connections) -> None:
    """Resends the alerts that failed, and reports the budgets and the leaks that have been resolved."""
    with connections(None):
        notify_budgets()
        outbox.retry_and_prune()
        for posting in outbox.postings():
            if posting.key.endswith(_LEAK):
                _notify_if_leak_resolved(posting.key.removesuffix(_LEAK))


@_never_raising
def _notify_if_leak_resolved(run: str) -> None:
    if (lease := LeaseStore().find(run)) and lease.closed:  # for example by `mayfly down`
        notify_run_ended(lease)


def _post_leak(lease: Lease, cause: str) -> None:
    """Posts the alert for a leaked cluster. The team gets it too, whatever the job's `alerts` say."""
    to = channels_of(lease.job.alerts, and_the_teams=True)
    outbox.post(lease.run + _LEAK, messages.leak(lease, cause), to, reminding=True)


def _was_only_cancelled(lease: Lease) -> bool:
    return [each.reason for each in lease.causes] == [Reason.CANCELLED]


def sweep_and_alert(
    connections: Connections, tell: Callable[[Finding], object], raise_if_stopped: Callable[[], None] = lambda: None
) -> list[Finding]:
    """Runs one sweep of the reaper, and sends an alert for each finding that is worth one."""
    from mayfly.reaper.sweep import sweep  # parsing a DAG must not import Pulumi

    def tell_and_alert(finding: Finding) -> None:
        tell(finding)
        notify_finding(finding, connections)

    try:
        return sweep(connections, tell=tell_and_alert, raise_if_stopped=raise_if_stopped)
    except StateError as error:
        notify_finding(Finding("problem", "the state", str(error)), connections)
        raise
    finally:
        process_outbox(connections)
