"""The job file as a JSON Schema, for editors. It knows keys and shapes; `mayfly plan` checks the rest."""

from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue, models_json_schema

from mayfly.job import Job
from mayfly.targets.registry import target_named, target_names

_MEANINGS = {
    "name": "The DAG's id, and the job's folder in storage. Default: the file's name.",
    "schedule": 'Cron fields such as "0 2 * * *", "@daily", or {assets: [URI]}. Default: started by hand.',
    "timezone": "An IANA name, for the schedule and a run's date.",
    "max_active_runs": "How many runs of this job may be live. Others queue.",
    "image": "Any Linux image. The target `local` ignores it.",
    "workdir": "A folder, relative to this file, that is frozen once per run and unpacked on every node.",
    "setup": "Commands that run once per node, before `run`.",
    "steps": "Steps that run in order on one cluster. The keys at the top level are their defaults.",
    "matrix": "A sweep: each variable's values, of which every combination is a trial. Or a list of trials.",
    "max_parallel": "How many of a sweep's trials run at once. Default: 1.",
    "best": "The metric that chooses a sweep's best trial, as in {min: eval_loss}. Without it, all must succeed.",
    "run": "Commands that run once per node. The first failing command or pipe fails the run.",
    "envs": "Variables, passed on as typed. Each is a field of the trigger form.",
    "secrets": "Names of variables whose values come from Airflow's Variables or the environment.",
    "file_mounts": "Read-only data, by its path in the container.",
    "num_nodes": "Nodes, each with one pod.",
    "accelerators": "The name and the count on one node, as in A100:8. Or a choice, as in [H100:8, A100-80GB:8].",
    "cpus": "The cores that Kubernetes sets aside for the script on each node, as in 8 or 0.5. It may use more.",
    "memory": "The memory that Kubernetes sets aside for the script on each node, as in 32GB. It may use more.",
    "placements": "Where to train, tried in order. Default: this machine.",
    "order": "With `cheapest`, the placements and their choices of accelerators are tried by their price.",
    "storage": "For the results: gs://bucket, az://account/container, s3://bucket or a folder.",
    "storage_conn_id": "The Airflow connection that reaches the bucket.",
    "registry_auth": "The Airflow connection with the login of the image's registry.",
    "disk_size": "A cloud node's disk.",
    "shm_size": "The most that /dev/shm may hold, as in 16GB.",
    "labels": "For every cloud resource of the run.",
    "pod_config": "A Pod's `metadata` and `spec`, laid over the pod that Mayfly builds.",
    "max_duration": "A cap on the whole run's time, as in 90m or 1h30m. Default: 24h.",
    "max_cost": "A cap on the whole run's estimated cost, in USD.",
    "provision_timeout": "How long a placement's nodes may take to come. Default: 30m.",
    "wait_for_capacity": "true, or how long to keep trying the placements while none has capacity.",
    "keep_checkpoints": "How many of each numbered series stay in storage. With `all`, all stay and come back.",
    "artifacts_from_checkpoints": "Patterns for files in the checkpoint folder that are artifacts too.",
    "max_restarts_on_errors": "How often the gang restarts after a failure of the script. Preemptions do not count.",
    "stall_timeout": "Stops a job that has printed nothing and changed no file for this long.",
    "min_gpu_utilization": "Stops a job whose GPUs do too little, as in {percent: 10, for: 30m}. Its work is saved.",
    "stop_grace": "How long a script may save after SIGTERM, on a cancel or at a cap. Default: 30s.",
    "gate": "What the last metrics must be for the run to succeed, as in {metric: accuracy, min: 0.95}.",
    "publish": "With false, a run that succeeds neither becomes the job's latest nor emits its Asset's event.",
    "retention": "For how long past runs keep their files, as in 90d or {files: 90d, checkpoints: 7d}.",
    "alerts": "Who is alerted to a failure, in place of the team.",
}


class _AsTyped(GenerateJsonSchema):
    """
    A schema generator that accepts any scalar for text.

    An editor takes `010` for a number and `no` for a boolean, where Mayfly takes the text.
    """

    def str_schema(self, schema: Any) -> JsonSchemaValue:
        strict = super().str_schema(schema)
        return strict if "pattern" in strict else strict | {"type": ["string", "number", "boolean"]}

    def literal_schema(self, schema: Any) -> JsonSchemaValue:
        words = schema["expected"]
        return {"enum": [*words, *(int(word) if word.isdecimal() else word.upper() for word in words)]}

    def default_schema(self, schema: Any) -> JsonSchemaValue:
        """Allows null for an optional key, since a key without a value counts as unset."""
        inner = self.generate_inner(schema["schema"])
        shapes = [each for each in inner.get("anyOf", [inner]) if each != {"type": "null"}]
        is_worth_showing = isinstance(schema.get("default"), str | int)
        return {"anyOf": [*shapes, {"type": "null"}]} | ({"default": schema["default"]} if is_worth_showing else {})

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def job_schema() -> dict[str, Any]:
    options = {name: target_named(name).options for name in target_names()}
    models = [(model, "validation") for model in (Job, *options.values())]
    parts = models_json_schema(models, schema_generator=_AsTyped)[1]["$defs"]  # type: ignore[arg-type]
    for part in parts.values():
        part.pop("description", None)  # a class's docstring is for maintainers
    for name, model in options.items():
        parts[model.__name__]["properties"]["target"] = {"const": name}
    parts["Placement"] = {
        "type": "object",
        "required": ["target"],
        "properties": {"target": {"enum": list(options)}},
        "allOf": [
            {
                "if": {"required": ["target"], "properties": {"target": {"const": name}}},
                "then": {"$ref": f"#/$defs/{model.__name__}"},
            }
            for name, model in options.items()
        ],
    }
    parts["FileMount"]["required"] = ["source"]
    job = parts.pop("Job")
    for part in (job, parts["JobStep"]):
        shapes = part["properties"] | {"envs": {"type": ["object", "null"]}}
        part["properties"] = {key: {"description": _MEANINGS[key], **shape} for key, shape in shapes.items()}
    parts["JobStep"]["properties"]["name"]["description"] = "The id of the step's task, and its folder in storage."
    del job["required"]
    scripts = [{"required": ["run"]}, {"required": ["steps"]}]
    own = {"title": "A Mayfly job", "anyOf": scripts, "patternProperties": {"^x-": {}}}
    return {"$schema": "http://json-schema.org/draft-07/schema#", **job, **own, "$defs": parts}
