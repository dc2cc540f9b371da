"""Finds a run by its own name or its job's, and the connections that it was started with."""

from contextlib import AbstractContextManager
from difflib import get_close_matches

from mayfly.airflow.connections import in_a_command
from mayfly.cluster import Cluster
from mayfly.errors import BadInputError, RecordError
from mayfly.job.values import is_valid_name
from mayfly.lease import Lease
from mayfly.lifecycle.request import RunRequestFile
from mayfly.state.leases import LeaseStore


def lease_named(name: str) -> Lease:
    """Returns the lease of the named run, even if it has ended, or that of the named job's only live run."""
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


def run_named(name: str) -> Lease:
    """Returns the lease of the named run, live or past. A job's name means its only live run, or else its newest."""
    store = LeaseStore()
    if is_valid_name(name) and (lease := store.find(name)):
        return lease
    runs = runs_of(name)
    live = [lease for lease in runs if not lease.outcome]
    if len(live) > 1:
        raise BadInputError(f"{name} has several live runs. Name one of: {', '.join(each.run for each in live)}.")
    return (live or runs)[-1]


def runs_of(job: str) -> list[Lease]:
    """Returns the leases of a job's runs, oldest first. Raises BadInputError if there are none."""
    leases = LeaseStore().all()
    if runs := [lease for lease in leases if job == lease.job.name]:
        return runs
    if not leases:
        raise BadInputError(f"{job} has no runs: nothing has run yet. Start one with `mayfly run`.")
    close = get_close_matches(job, {name for lease in leases for name in (lease.run, lease.job.name)}, n=1)
    advice = f"Did you mean `{close[0]}`?" if close else "`mayfly history` lists the runs."
    raise BadInputError(f"No run, and no job that has run, is named {job}. {advice}")


def cluster_named(name: str) -> tuple[Lease, Cluster]:
    """Returns a live run's lease and its cluster. Raises BadInputError if it has no cluster now."""
    lease = lease_named(name)
    if cluster := next((each for each in lease.clusters if each.may_exist), None):
        return lease, cluster
    advice = "`mayfly run --keep 30m` keeps the cluster of a failed run." if lease.ending else "Try again in a moment."
    raise BadInputError(f"{lease.run} has no cluster now. {advice}")


def check_rank(lease: Lease, rank: int) -> None:
    if rank >= (size := lease.job.num_nodes):
        raise BadInputError(
            f"--rank {rank}: {lease.step_key.title} has {f'the ranks 0 to {size - 1}' if size > 1 else 'only rank 0'}."
        )


def connections_of(lease: Lease) -> AbstractContextManager[None]:
    return in_a_command(RunRequestFile.of(lease))
