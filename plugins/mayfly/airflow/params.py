"""A job's size and variables as Params, and a run's conf as overrides."""

import json
from collections.abc import Mapping
from typing import Any

from airflow.sdk import Param

from mayfly.errors import BadInputError
from mayfly.job import Job, nearest


def params_of(job: Job) -> dict[str, Param]:
    size = {
        "num_nodes": Param(job.num_nodes, type="integer", minimum=1, title="Nodes", section="Size"),
        "accelerators": Param(
            str(job.accelerators) if job.accelerators else None,
            type=["string", "null"],
            title="Accelerators",
            description="On each node, as in A100:8. Empty for CPU only.",
            section="Size",
        ),
    }
    # With null allowed, the form lets a field be empty.
    variables = {
        f"envs.{name}": Param(str(value), type=["string", "null"], title=name, section="Variables")
        for name, value in job.envs.items()
    }
    return size | variables


def overrides_from(conf: Mapping[str, Any], job: Job) -> dict[str, str]:
    """Airflow accepts any key in a conf, so a typo would train for hours with the wrong value."""
    params = params_of(job)
    for key in conf.keys() - params.keys():
        meant = f"envs.{key}" if f"envs.{key}" in params else nearest(key, params, cutoff=0)
        raise BadInputError(
            f"The run's conf has the unknown key `{key}`. Did you mean `{meant}`? It takes: {', '.join(params)}."
        )
    return {
        key: "" if value is None else value if isinstance(value, str) else json.dumps(value)
        for key, value in conf.items()
    }
