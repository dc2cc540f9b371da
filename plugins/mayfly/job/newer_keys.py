"""
How a lease stores the job keys that an older Mayfly does not know.

That one refuses a job with an unknown key, and would leave the run's cluster alone. It also drops unknown fields when
it rewrites a lease. So these keys are kept in `origin.overrides`, which it preserves and needs only for `--resume`.
"""

import json
from collections.abc import Iterable

from pydantic import BaseModel, ValidationError

from mayfly.job.gate import Gate
from mayfly.records import Addition, Json

_PREFIX = "newer:"


def set_aside(lease: Json, additions: Iterable[Addition]) -> None:
    job, overrides = lease["job"], lease["origin"]["overrides"]
    for addition in (each for each in additions if each.path.startswith("job.")):
        job_key = addition.path.split(".")[1]
        if used := [(parent, key) for parent, key in addition.places(lease) if addition.is_used(parent[key])]:
            overrides.setdefault(_PREFIX + job_key, json.dumps(job[job_key]))
            for parent, key in used:
                addition.hide(parent, key)
            if addition.decides_outcome:
                job["gate"].append(_gate_that_fails(job_key))


def put_back(lease: Json, job_model: type[BaseModel]) -> None:
    """What a later Mayfly has set aside, and this one does not know, stays aside."""
    overrides = lease["origin"]["overrides"] if "origin" in lease else {}
    for name in [name for name in overrides if name.startswith(_PREFIX)]:
        job_key = name.removeprefix(_PREFIX)
        job = lease["job"] | {job_key: json.loads(overrides[name])}
        try:
            job_model.model_validate(job)
        except ValidationError:
            continue
        failing = _gate_that_fails(job_key)["metric"]
        lease["job"] = job | {"gate": [gate for gate in job["gate"] if gate["metric"] != failing]}
        del overrides[name]


def _gate_that_fails(job_key: str) -> Json:
    """Its metric's name is what the older Mayfly gives as the cause of the red run."""
    metric = f"`{job_key}` (a Mayfly that is too old for this key ended the run: upgrade it)"
    return Gate(metric=metric, min=0).model_dump(mode="json", exclude_unset=True)
