"""Mayfly: an Airflow provider that trains models on GPU clusters which exist only while they train."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mayfly.job.inline import InlineJob as Job

__all__ = ["Job"]
__version__ = "0.1.0"


def __getattr__(name: str) -> Any:
    """Imports `Job` on first use. This file also runs beside each script, where only the standard library is."""
    if name != "Job":
        raise AttributeError(f"module 'mayfly' has no attribute {name!r}")
    from mayfly.job.inline import InlineJob

    return InlineJob
