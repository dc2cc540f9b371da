"""Fetches the job's `file_mounts` that are copies, before the script starts."""

from collections.abc import Callable


def fetch_inputs(must_stop: Callable[[], bool]) -> None:
    """Raises StorageError. Can be repeated, and returns early once `must_stop` says so."""
