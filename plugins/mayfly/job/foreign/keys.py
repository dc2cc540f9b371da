"""Advice for the top-level keys of a SkyPilot or dstack file, and for those in its `resources`."""

import re
from collections.abc import Callable
from typing import Any

from mayfly.job.document import Location
from mayfly.job.foreign import mounts, placements, resources
from mayfly.job.foreign.advice import DELETE, Advice, Advised, as_yaml, example, listed, nothing_like_it, write
from mayfly.job.model import Job
from mayfly.util.durations import parse_duration

_Adviser = Callable[[Any], Advice]
_WHERE_RESOURCES_GO = "`accelerators`, `cpus`, `memory` and `disk_size` go at the top level."


def _commands(value: Any) -> Advice:
    # Neither a script nor a variable's value is repeated: a refusal reaches logs.
    text = "Write `run: |`, and below it the commands, one a line and without dashes or YAML's quotes."
    return Advice(text, {"run": "\n".join(map(str, listed(value))) or "true"})


def _variables(value: Any) -> Advice:
    if isinstance(value, dict):
        return Advice("Rename it to `envs`.", {"envs": value})
    pairs = [str(each).partition("=") for each in listed(value)]
    envs = {name: text for name, equals, text in pairs if equals and not text.startswith("${{")}
    secrets = [name for name, _, _ in pairs if name not in envs and re.fullmatch(r"\w+", name)]
    parts = ["Write `envs:`, and below it each NAME=value as `NAME: 'value'`."] if envs else []
    parts += [f"For the names whose values stay out of the file, write `secrets: {as_yaml(secrets)}`."] * bool(secrets)
    return Advice(
        " ".join(parts) or DELETE, {key: each for key, each in (("envs", envs), ("secrets", secrets)) if each}
    )


def _secret_names(value: Any) -> Advice:
    names = [name for name in value if re.fullmatch(r"\w+", name)]
    return write("secrets", names, after="Their values come from Airflow's Variables or the environment.")


def _type(value: Any) -> Advice:
    if value == "task":
        return Advice(f"Every job is a task. {DELETE}")
    return nothing_like_it("A job is a script that ends, not a service, dev environment or fleet.")


def _duration_adviser(key: str, usual: str) -> _Adviser:
    def advise(value: Any) -> Advice:
        text = f"{value}s" if str(value).isdecimal() else str(value)
        try:
            parse_duration(text)
        except ValueError:
            return example("Give a duration", f"{key}: {usual}")
        return write(key, text)

    return advise


def _retry(value: Any) -> Advice:
    policy = value if isinstance(value, dict) else {}
    events = listed(policy.get("on_events")) or ["no-capacity", "error"]
    if str(value).lower() == "false":
        return Advice(f"A script that fails is not started again, unless the job says so. {DELETE}")
    on_errors = "For a script that fails, give a count, as in `max_restarts_on_errors: 3`." * ("error" in events)
    if "no-capacity" not in events:
        return Advice(f"A lost node is always replaced. {on_errors or DELETE}")
    waiting = _duration_adviser("wait_for_capacity", "")(policy.get("duration")).instead.get(
        "wait_for_capacity", "true"
    )
    return write("wait_for_capacity", waiting, after=on_errors)


def _job_recovery(value: Any) -> Advice:
    if isinstance(value, dict) and isinstance(count := value.get("max_restarts_on_errors"), str):
        return write("max_restarts_on_errors", count)
    return Advice(f"A lost node is always replaced, and the placements are tried in order. {DELETE}")


def _config(value: Any) -> Advice:
    for key in ("config_overrides", "kubernetes"):
        value = value.get(key, value) if isinstance(value, dict) else value
    if isinstance(value, dict) and "pod_config" in value:
        text = "Move its `pod_config` to the top level, and delete the rest."
        return Advice(text, {"pod_config": value["pod_config"]})
    return nothing_like_it()


def _schedule(value: Any) -> Advice:
    crons = [each for each in listed(value.get("cron")) if isinstance(each, str)]
    return write("schedule", crons[0]) if len(crons) == 1 else example("Give one cron", 'schedule: "0 2 * * *"')


def _labels(value: Any) -> Advice:
    return write("labels", value) if isinstance(value, dict) else example("Give a mapping", "labels: {team: vision}")


def _always(advice: Advice) -> _Adviser:
    return lambda _: advice


_WITHOUT_A_COUNTERPART = {
    "python": "The `image` brings its Python, or `setup` installs one.",
    "nvcc": "Name an `image` that has CUDA's compiler.",
    "docker": "A script runs in a container, with no Docker inside.",
    "privileged user": "`pod_config` can give the container a securityContext.",
    "priority priority_class": "`pod_config` can name a priorityClassName.",
    "shell": "The image's bash runs the commands.",
    "entrypoint": "The image's bash runs `run`, whatever its entrypoint.",
    "working_dir": "The commands start in the `workdir`, and may `cd` elsewhere.",
    "ports port service gateway replicas probes scaling": "`mayfly kubeconfig` lets kubectl forward a port.",
    "autostop idle_duration inactivity_duration creation_policy": "A cluster always comes and goes with its run.",
    "fleets pool instances": "A placement with `target: kubernetes` runs on a cluster that you have.",
    "startup_order stop_criteria": "All nodes start together, and the run ends when all have ended.",
    "max_price max_hourly_cost": "`max_cost` caps the cost of a whole run, not the price of an hour.",
    "utilization_policy": "write `min_gpu_utilization: {percent: 10, for: 30m}`, which judges the mean of all GPUs.",
    "catchup start_date end_date": "A schedule runs while its DAG is unpaused, and skips the times that it missed.",
    "disk_tier network_tier local_disk ephemeral_storage accelerator_args backend_options": "",
    "event_callback api_server_access dstack single_branch home_dir ide init model groups": "",
}
_ADVISERS: dict[str, _Adviser] = {
    **{key: _always(nothing_like_it(why)) for keys, why in _WITHOUT_A_COUNTERPART.items() for key in keys.split()},
    **dict.fromkeys(["accelerators", "gpu", "gpus"], resources.accelerators),
    **dict.fromkeys(["cpus", "cpu"], resources.cpus),
    **dict.fromkeys(["memory", "ram", "mem"], resources.memory),
    **dict.fromkeys(["disk_size", "disk"], resources.disk_size),
    **dict.fromkeys(["commands", "command"], _commands),
    **dict.fromkeys(["env", "environment_variables"], _variables),
    **dict.fromkeys(["job_recovery", "spot_recovery"], _job_recovery),
    **dict.fromkeys(["config", "experimental"], _config),
    **dict.fromkeys(["labels", "tags"], _labels),
    **dict.fromkeys(["volumes", "volume_mounts"], mounts.volumes),
    **dict.fromkeys(["outputs", "artifacts"], mounts.outputs),
    "shm_size": resources.shm_size,
    "image_id": resources.image_id,
    "files": mounts.files,
    "repos": mounts.repos,
    "inputs": mounts.inputs,
    "type": _type,
    "retry": _retry,
    "stop_duration": _duration_adviser("stop_grace", "5m"),
}
# Our own keys, in a shape that only another tool takes.
_SHAPES: dict[str, tuple[type, _Adviser]] = {
    "run": (list, _commands),
    "envs": (list, _variables),
    "secrets": (dict, _secret_names),
    "schedule": (dict, _schedule),
    "workdir": (dict, mounts.cloned),
}


def take_foreign_keys(values: dict[str, Any]) -> Advised:
    """Removes other tools' keys from `values`, and returns the advice for each."""
    found: dict[Location, Any] = {}
    advised: Advised = []
    for key, value in list(values.items()):
        if key == "schedule" and isinstance(value, dict) and "cron" not in value:  # Mayfly's own, with `assets`
            continue
        if key in _SHAPES and isinstance(value, _SHAPES[key][0]):
            advised.append(((key,), _SHAPES[key][1](values.pop(key))))
        elif key == "resources":
            nested = value if isinstance(values.pop(key), dict) else {}
            found |= {(key, name): each for name, each in nested.items()}
            text = "Ours go at the top level, as the next lines say." if nested else _WHERE_RESOURCES_GO
            advised.append(((key,), Advice(f"{text} {DELETE}")))
        elif key not in Job.model_fields and (key in _ADVISERS or key in placements.KEYS):
            found[key,] = values.pop(key)
    where = {at: found.pop(at) for at in list(found) if at[-1] in placements.KEYS}
    advised += [(at, _adviser(str(at[-1]))(value)) for at, value in found.items()]
    return advised + _about_placements(where, "placements" in values)


def _adviser(key: str) -> _Adviser:
    if key in Job.model_fields and key not in _ADVISERS:
        return lambda value: Advice("Move it to the top level.", {key: value})
    return _ADVISERS.get(key, _always(nothing_like_it()))


def _about_placements(where: dict[Location, Any], has_placements: bool) -> Advised:
    if has_placements:
        move = "It belongs in a placement, as `{}`. Move it into an entry of `placements`."
        return [(at, Advice(move.format(placements.KEYS[str(at[-1])]))) for at in where]
    if not where:
        return []
    first, *others = where
    together = placements.advise({str(at[-1]): value for at, value in where.items()})
    rest = Advice(f"It belongs in a placement, together with `{first[-1]}`. Delete it here.")
    return [(first, together), *((at, rest) for at in others)]
