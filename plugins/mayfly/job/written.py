"""Turns a job back into the keys of a job file."""

from typing import Any

from mayfly.job.model import Job

_FOR_NOTHING = {"accelerators": "none", "stall_timeout": "off", "min_gpu_utilization": "off"}


def keys_of(job: Job) -> dict[str, Any]:
    """Returns keys that give the same job again, with its defaults spelled out and its paths absolute."""
    keys = job.model_dump(mode="json")
    for step in keys["steps"]:  # a step's null would mean the job's value
        step |= {key: word for key, word in _FOR_NOTHING.items() if key in step and step[key] is None}
    return {key: value for key, value in keys.items() if value is not None and value not in ("", [])}
