"""Builds a job's trigger form, and reads a DAG run's conf as a `RunRequest`."""

import json
import re
from collections.abc import Mapping
from typing import Any

from airflow.sdk import Param

from mayfly.errors import BadInputError
from mayfly.job import Job, nearest
from mayfly.job.inline import as_text
from mayfly.job.matrix import most_live_tasks
from mayfly.job.steps import JobStep
from mayfly.lifecycle.request import RunRequest
from mayfly.planning import placements
from mayfly.util.durations import DURATION, duration_text, parse_duration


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
            duration_text(job.max_duration), "Longest duration", "Caps", "With the clean-up, as in 90m or 6h.", DURATION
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
        "keep": _text_param(
            None, "Keep a failed cluster", "Failures", "For how long, as in 30m. It bills meanwhile.", DURATION
        ),
    }
    experiment = {
        "publish": Param(
            job.publish,
            "Off: it does not become the job's latest, and emits no event.",
            type="boolean",
            title="Publish",
            section="Experiment",
        ),
        "like": _text_param(
            None,
            "Repeat",
            "Experiment",
            "An earlier run, to take its settings and code, with the fields that you change. It is not published.",
        ),
    }
    of_steps = {key: param for step in job.all_steps for key, param in _step_params(job, step).items()}
    return size | _placement_params(job) | caps | variables | of_steps | experiment | failures


def _step_params(job: Job, step: JobStep) -> dict[str, Param]:
    """Returns a field for each of a step's own sizes and variables, and for the values of its sweep."""
    section, fields = f"Step {step.name}" if job.steps else "Sweep", {}
    if step.num_nodes:
        fields["num_nodes"] = Param(
            step.num_nodes, type="integer", minimum=1, maximum=256, title="Nodes", section=section
        )
    if "accelerators" in step.model_fields_set:
        fields["accelerators"] = _text_param(
            step.accelerators or "none", "Accelerators", section, "As in A100:8, or none."
        )
    fields |= {f"envs.{name}": _text_param(value, name, section) for name, value in step.envs.items()}
    if isinstance(step.matrix, dict):
        for name, values in step.matrix.items():
            fields[f"matrix.{name}"] = _text_param(_listed(values), name, section, "The values to try, with commas.")
    elif step.matrix:
        trials = json.dumps(step.matrix, ensure_ascii=False)
        fields["matrix"] = _text_param(trials, "Trials", section, "The variables of each trial.")
    if step.matrix:
        limits: dict[str, Any] = {"minimum": 1, "maximum": most_live_tasks(step.max_parallel)}
        fields["max_parallel"] = Param(
            step.max_parallel or 1, type="integer", title="Trials at once", section=section, **limits
        )
    return {f"steps.{step.name}." * bool(job.steps) + key: param for key, param in fields.items()}


def _listed(values: list[str]) -> str:
    are_plain = all(re.fullmatch(r"-?[\w.][\w./+-]*", each) for each in values)
    return ", ".join(values) if are_plain else json.dumps(values, ensure_ascii=False)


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
    if conf.get("like") and any(param.value and key not in conf for key, param in params.items()):
        return request_of(conf)  # not from the form. Today's value may differ from that of the repeated run.
    # The form sends every field, and only those that were changed are overrides.
    usual = {key: as_text(key, param.value) for key, param in params.items()}
    return request_of({key: x for key, x in conf.items() if as_text(key, x) != usual.get(key)})


def request_of(values: Mapping[str, Any]) -> RunRequest:
    """Returns the request for these overrides, among which `keep`, `resume` and `like` may be."""
    texts = {str(key): as_text(str(key), value) for key, value in values.items()}
    keep, resume, like = (texts.pop(key, "").strip() or None for key in ("keep", "resume", "like"))
    try:
        return RunRequest(overrides=texts, keep=parse_duration(keep) if keep else None, resume=resume, like=like)
    except ValueError as error:
        raise BadInputError(f"keep: {error}") from None


def _text_param(value: object, title: str, section: str, description: str | None = None, pattern: str = "") -> Param:
    # With null allowed, the form lets a field be empty.
    default = None if value is None else str(value)
    schema: dict[str, Any] = {"pattern": pattern} if pattern else {}
    schema |= {"format": "multiline"} if "\n" in (default or "") else {}  # a field of one line would join them
    return Param(default, description, type=["string", "null"], title=title, section=section, **schema)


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
