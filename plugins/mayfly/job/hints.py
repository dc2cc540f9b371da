"""What to tell somebody who has written a key that Mayfly lacks."""

import difflib
from collections.abc import Collection, Iterable

from mayfly.job.model import Job

# SkyPilot's, dstack's and Azure ML's names, by ours.
_THEIR_NAMES = {
    "run": "commands command entrypoint",
    "envs": "env environment_variables",
    "num_nodes": "nodes instance_count",
    "accelerators": "gpu gpus",
    "image": "image_id python",
    "workdir": "working_dir repos code",
    "file_mounts": "files volumes inputs",
    "disk_size": "disk",
    "labels": "tags",
    "pod_config": "config experimental",
    "placements": "any_of ordered backends fleets compute",
    "max_cost": "max_price max_hourly_cost",
    "max_duration": "timeout time_limit",
    "schedule": "cron",
    "max_restarts_on_errors": "job_recovery retries max_retries",
    "wait_for_capacity": "retry retry_until_up",
    "stall_timeout": "utilization_policy",
    "stop_grace": "stop_duration",
    "artifacts_from_checkpoints": "artifacts outputs",
    "target": "cloud infra backend",
    "region": "regions",
    "zones": "availability_zones",
    "instance_type": "instance_types vm_size cpus cpu memory",
    "use_spot": "spot spot_policy tier vm_priority",
}
_OUR_NAMES = {theirs: ours for ours, names in _THEIR_NAMES.items() for theirs in names.split()}
_DIFFERENCES = {
    "max_cost": " It caps the whole run, not an hour.",
    "artifacts_from_checkpoints": " What the script writes to $MAYFLY_OUTPUT_DIR needs no key.",
    "wait_for_capacity": " For a script that fails, there is `max_restarts_on_errors`.",
}
_OF_A_PLACEMENT = {
    "target",
    "region",
    "zone",
    "zones",
    "instance_type",
    "use_spot",
    "project",
    "context",
    "reservation",
}
_WITHOUT_A_COUNTERPART = {
    "resources": "Write `accelerators`, `disk_size`, `shm_size` and `image` at the top level, and `target`, `region`, "
    "`zone`, `instance_type` and `use_spot` in an entry of `placements`.",
    "shell": "The image's bash runs the commands, so delete it.",
    **dict.fromkeys(["defaults", "common", "anchors"], "A key that only holds anchors must start with `x-`."),
    "type": "Every job is a task, so delete it.",
    **dict.fromkeys(
        ["ports", "service"], "Mayfly opens no port, so delete it. `mayfly kubeconfig` lets kubectl forward one."
    ),
    **dict.fromkeys(["autostop", "idle_duration"], "The cluster always goes with its run, so delete it."),
    **dict.fromkeys(
        ["store", "persistent"], "A mount takes a `source` that exists. Results go to the job's `storage`."
    ),
}


def nearest(word: str, choices: Iterable[str], cutoff: float = 0.6) -> str | None:
    by_lower_case = {choice.lower(): choice for choice in choices}
    close = difflib.get_close_matches(word.lower(), by_lower_case, n=1, cutoff=cutoff)
    return by_lower_case[close[0]] if close else None


def stands_for(key: str, written: Iterable[str]) -> str | None:
    """Which of the written keys was meant to be this missing one."""
    unknown = [each for each in written if each not in _WITHOUT_A_COUNTERPART]
    return next((each for each in unknown if _OUR_NAMES.get(each) == key), None) or nearest(key, unknown)


def unknown_key(key: str, valid: Collection[str]) -> str:
    return f"unknown key `{_visibly(key)}`. {_hint(key, sorted(valid))}"


def mistaken_key(key: str, meant: str) -> str:
    return f"unknown key `{_visibly(key)}`. Did you mean `{meant}`?"


def _visibly(key: str) -> str:
    return key if key.isprintable() else ascii(key)[1:-1]


def _hint(key: str, valid: list[str]) -> str:
    if variable := next((name for name in valid if name.endswith(f".{key}")), None):
        return f"Did you mean `{variable}`?"
    ours, is_the_top_level = _OUR_NAMES.get(key.lower(), key.lower()), "run" in valid
    naming = "It" if ours == key else f"Ours is `{ours}`, which"
    if ours in valid:
        return f"Did you mean `{ours}`?{_DIFFERENCES.get(ours, '')}"
    if ours in _WITHOUT_A_COUNTERPART:
        return _WITHOUT_A_COUNTERPART[ours]
    if ours in _OF_A_PLACEMENT and is_the_top_level:
        return f"{naming} belongs in a placement, as in `placements: [{{target: gke, zone: us-central1-a}}]`."
    if ours in Job.model_fields and ours != "name" and not nearest(key, valid, cutoff=0.8):
        return f"{naming} belongs at the top level of the file. Check the indentation."
    if meant := nearest(ours, valid):
        return f"Did you mean `{meant}`?"
    return f"The nearest is `{nearest(key, valid, cutoff=0)}`; valid keys: {', '.join(valid)}."
