"""Finding a live run by its own name or its job's, and the connections that it was started with."""

from contextlib import AbstractContextManager

from mayfly.airflow.connections import in_a_command
from mayfly.errors import BadInputError, RecordError
from mayfly.job.model import is_valid_name
from mayfly.lease import Cluster, Lease
from mayfly.lifecycle.handoff import Handoff
from mayfly.state.leases import LeaseStore


def lease_named(name: str) -> Lease:
    """By the run's own name it may also be one that has ended."""
    store = LeaseStore()
    if is_valid_name(name) and (lease := store.find(name)):
        return lease
    unreadable: list[RecordError] = []
    live = store.open(unreadable.append)
    meant = [lease for lease in live if name == lease.job.name]
    if len(meant) == 1:
        return meant[0]
    if unreadable and not meant:
        raise unreadable[0]
    runs = ", ".join(lease.run for lease in meant or live)
    problem = f"{name} has several live runs" if meant else f"No run or job named {name} has a cluster now"
    raise BadInputError(f"{problem}. {f'Name one of: {runs}.' if runs else 'Nothing is alive.'}")


def cluster_named(name: str) -> tuple[Lease, Cluster]:
    lease = lease_named(name)
    if cluster := next((each for each in lease.clusters if each.may_exist), None):
        return lease, cluster
    advice = "`mayfly run --keep 30m` keeps that of a failed run." if lease.ending else "Try again in a moment."
    raise BadInputError(f"{lease.run} has no cluster now. {advice}")


def connections_of(lease: Lease) -> AbstractContextManager[None]:
    return in_a_command(Handoff.of(lease))
