"""Builds a job's trigger form, and reads a DAG run's conf as a `RunRequest`."""

from collections.abc import Mapping
from typing import Any

from airflow.sdk import Param

from mayfly.errors import BadInputError
from mayfly.job import Job, nearest
from mayfly.job.inline import as_text
from mayfly.lifecycle.request import RunRequest
from mayfly.planning import placements
from mayfly.util.durations import duration_text, parse_duration


def params_of(job: Job) -> dict[str, Param]:
    """Returns the fields of the job's trigger form, with the job's values as their defaults."""
    size = {
        "num_nodes": Param(job.num_nodes, type="integer", minimum=1, maximum=256, title="Nodes", section="Size"),
        "accelerators": _text_param(
            job.accelerators,
            "Accelerators",
            "Size",
            "On each node, as in A100:8, or several with commas. Empty for CPU only.",
        ),
    }
    caps = {
        "max_duration": _text_param(
            duration_text(job.max_duration), "Longest duration", "Caps", "With the clean-up, as in 90m or 6h."
        ),
        "max_cost": Param(
            job.max_cost,
            type=["number", "null"],
            exclusiveMinimum=0,
            title="Highest cost",
            description="In US dollars, as estimated from list prices. Empty for no cap.",
            section="Caps",
        ),
    }
    variables = {f"envs.{name}": _text_param(value, name, "Variables") for name, value in job.envs.items()}
    failures = {
        "resume": _text_param(
            None, "Resume from", "Failures", "An earlier run of this job, to start from its checkpoint."
        ),
        "keep": _text_param(None, "Keep a failed cluster", "Failures", "For how long, as in 30m. It bills meanwhile."),
    }
    return size | _placement_params(job) | caps | variables | failures


def request_from(conf: Mapping[str, Any], job: Job) -> RunRequest:
    """
    Returns the request in a DAG run's conf, and refuses unknown keys.

    Airflow accepts any key, so a typo would otherwise train for hours with the wrong value.
    """
    params = params_of(job)
    for key in sorted(conf.keys() - params.keys() - {"use_spot"}):
        meant = f"envs.{key}" if f"envs.{key}" in params else nearest(key, params, cutoff=0)
        raise BadInputError(
            f"The run's conf has the unknown key `{key}`. Did you mean `{meant}`? It takes: {', '.join(params)}."
        )
    return request_of(conf)


def request_of(values: Mapping[str, Any]) -> RunRequest:
    """Returns the request for these overrides, among which `keep` and `resume` may be."""
    texts = {str(key): as_text(str(key), value) for key, value in values.items()}
    keep, resume = texts.pop("keep", "").strip(), texts.pop("resume", "").strip()
    try:
        return RunRequest(overrides=texts, keep=parse_duration(keep) if keep else None, resume=resume or None)
    except ValueError as error:
        raise BadInputError(f"keep: {error}") from None


def _text_param(value: object, title: str, section: str, description: str | None = None) -> Param:
    # With null allowed, the form lets a field be empty.
    default = None if value is None else str(value)
    return Param(default, description, type=["string", "null"], title=title, section=section)


def _placement_params(job: Job) -> dict[str, Param]:
    labels = {
        name: f"{name}: {job.placements[indexes[0]].details}".removesuffix(": ")
        if len(indexes) == 1
        else f"{name}: each of the {len(indexes)} in turn"
        for name, indexes in placements.choices(job).items()
    }
    labels[placements.ANY] = (
        "any: the cheapest first" if job.order == "cheapest" else "any: in the order of the job file"
    )
    placement = Param(
        placements.ANY, type="string", enum=list(labels), values_display=labels, title="Placement", section="Where"
    )
    if not any(map(placements.has_spot, job.placements)):
        return {"placement": placement}
    uses_spot = placements.uses_spot(job)
    when_on = "where the job file asks for them" if uses_spot else "wherever the target has them"
    description = f"On: {when_on}. Off: the training nodes are all on demand."
    spot = Param(uses_spot, description, type="boolean", title="Spot machines", section="Where")
    return {"placement": placement, "use_spot": spot}
