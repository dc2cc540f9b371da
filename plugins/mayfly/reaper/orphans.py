"""
Finds and deletes orphans: clusters that no open lease accounts for.

An orphan appeared after its run's destroy, or has lost its lease.
"""

from datetime import timedelta

from mayfly import names
from mayfly.cluster import DEADLINE_LABEL, INSTALLATION_LABEL, RUN_LABEL, Cluster
from mayfly.errors import BusyError, ProvisionError, UnreachableError
from mayfly.job import Placement
from mayfly.lease import Lease
from mayfly.lifecycle.cluster import destroy, own_stack
from mayfly.reaper.report import Finding
from mayfly.state import locks, store
from mayfly.state.leases import LeaseStore
from mayfly.state.programs import OwnStack, folder_of
from mayfly.state.scan_scopes import Recheck, ScanScope
from mayfly.state.stacks import new_engine
from mayfly.targets.base import ListedCluster, owner_host
from mayfly.targets.registry import target_of
from mayfly.util import files
from mayfly.util.clock import Clock

_SCOPE_RETENTION = timedelta(days=30)
_CREATED_LATE = "it appeared after its run had destroyed it."


def clusters_in(scope: ScanScope, installation: str, clock: Clock, *, dry_run: bool) -> list[ListedCluster]:
    """
    Lists the clusters that this installation has created in the scope.

    Labels can be copied, so the name must be one of ours too.
    """
    target = target_of(Placement(target=scope.target))
    if owner_host(scope.provider_data):
        return []
    seen = [
        each
        for each in target.inventory(scope.provider_data, installation)
        if each.labels.get(INSTALLATION_LABEL) == installation
        and names.is_cluster_name(each.cluster.name, installation, each.labels.get(RUN_LABEL, ""))
    ]
    if not seen and not dry_run and clock.now() > scope.last_used + _SCOPE_RETENTION:
        scope.forget()
    return seen


def reap(listed: ListedCluster, clock: Clock, *, dry_run: bool) -> Finding | None:
    """Deletes a listed cluster if it is an orphan. Returns None if there is nothing to report."""
    # The lease is read after the listing. Since it is written before its cluster exists, none can be missed.
    lease = LeaseStore().find(listed.labels[RUN_LABEL])
    recorded = next((each for each in (lease.clusters if lease else ()) if each.name == listed.cluster.name), None)
    if recorded and recorded.may_exist:
        return None
    if recorded and recorded.state == "gone":
        return _remove(recorded, _CREATED_LATE, dry_run)
    deadline = listed.labels.get(DEADLINE_LABEL, "")
    if deadline.isdecimal() and clock.now().timestamp() >= int(deadline):
        return _remove(listed.cluster, "it has no lease, and is past its deadline.", dry_run)
    if _has_live_ranks(listed.cluster):
        return Finding("spared", listed.cluster.name, "it has no lease, but its ranks are still at work.")
    return _remove(listed.cluster, "it has no lease, and no rank is training.", dry_run)


def recheck(record: Recheck, clock: Clock, *, dry_run: bool) -> Finding | None:
    """Deletes a cluster whose create was cut short, if it has appeared since its destroy."""
    if owner_host(record.cluster.provider_data):
        return None
    lease = LeaseStore().find(record.run)
    if lease and any(each.name == record.cluster.name and each.may_exist for each in lease.clusters):
        return None  # its destroy is not on record yet
    is_the_last_look = clock.now() > record.until
    try:
        finding = _remove(record.cluster, _CREATED_LATE, dry_run)
    except UnreachableError as error:
        raise UnreachableError(f"{error}\n{record.advice_if_gone}") from None
    if finding is None and lease and not dry_run and record.cluster.placement.options.get("check"):
        finding = _check_again(record, lease)
    if finding is None and is_the_last_look and not dry_run:
        record.forget()
    return finding


def _check_again(record: Recheck, lease: Lease) -> Finding | None:
    """Runs the `check` of a user's own program, which alone can find what has appeared late."""
    cluster = record.cluster
    if not own_stack.is_used(cluster):
        return None
    try:
        objection = own_stack.run_the_check(cluster, lease.labels((cluster.limits or lease).deadline))
    finally:
        files.remove_tree(folder_of(cluster))
    return Finding("problem", cluster.name, f"{objection}\n{record.advice_if_gone}") if objection else None


def recheck_unrecorded(stored: Lease) -> Finding | None:
    """
    Rechecks the clusters whose destroy is recorded only in the run's pending writes.

    The rest of the sweep cannot see their Recheck records. Call it inside `pending_writes.allowed`.
    """
    finding = None
    for cluster in (each for each in stored.clusters if each.state == "creating"):
        current = LeaseStore().get(stored.run).clusters  # by name, since the next choice may have taken it over
        is_given_up = any(each.name == cluster.name and each.state == "gone" for each in current)
        if is_given_up and not owner_host(cluster.provider_data):
            finding = _remove(cluster, _CREATED_LATE, dry_run=False) or finding
    return finding


def _remove(cluster: Cluster, reason: str, dry_run: bool) -> Finding | None:
    has_a_stack = own_stack.is_used(cluster) and OwnStack.find(cluster.name)
    if not (has_a_stack or target_of(cluster.placement).exists(cluster)):  # a listing may lag
        return None
    if dry_run:
        return Finding("due", cluster.name, reason)
    try:
        with store.overlaid(), locks.lock(cluster.name, wait=False):
            destroy.destroy_cluster(cluster, new_engine())
    except BusyError:
        return Finding("spared", cluster.name, "it is being deleted already.")
    return Finding("ended", cluster.name, reason)


def _has_live_ranks(cluster: Cluster) -> bool:
    try:
        return target_of(cluster.placement).has_live_ranks(cluster)
    except UnreachableError as error:
        raise ProvisionError(
            f"it has no lease, and its pods cannot be asked, so it is left until its deadline: {error}"
        ) from None
