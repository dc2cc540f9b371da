"""A cancel that leaves the saving and the destroy to the run's own DAG."""

from mayfly.state.leases import LeaseStore


def note(run: str, why: str) -> bool:
    """Whether its Airflow run is now to be marked as failed. If not, only the clean-up was left."""
    with LeaseStore().edit(run) as lease:
        was_kept, lease.keep = lease.kept_until, None
        if was_kept or lease.completed("train") or lease.ending:
            return False
        lease.cancelled = lease.cancelled or why
    return True
