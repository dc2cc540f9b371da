"""The environment variables that the training code and the sidecar see."""

import json
from collections.abc import Sequence

from mayfly.agent.protocol import RESULTS, location_variables
from mayfly.gang.spec import GangSpec
from mayfly.job import gpu_policy

MASTER_PORT = 29500


def train_environment(spec: GangSpec, addresses: Sequence[str]) -> dict[str, str]:
    """
    Returns the variables of a pod's training container.

    The entrypoint adds those that differ by rank. Secrets are passed by reference, never through here.
    """
    job = spec.job
    ours = location_variables(RESULTS, addresses[0], job.envs.get("MASTER_PORT", str(MASTER_PORT)))
    ours["MAYFLY_IN_A_CONTAINER"] = "1"
    if job.tpus_per_node and job.num_nodes > 1:
        ours["MAYFLY_TPU_HOSTS"] = ",".join(addresses)
    return ours | job_variables(spec)


def job_variables(spec: GangSpec) -> dict[str, str]:
    """Returns the script's variables that are the same on every target. They override those that a target sets."""
    job = spec.job
    identity = {"MAYFLY_RUN_ID": spec.run, "MAYFLY_ATTEMPT": str(spec.attempt), "MAYFLY_DATE": spec.date.isoformat()}
    if spec.step:
        identity |= {"MAYFLY_STEP": spec.step, "MAYFLY_TRIAL": "" if spec.trial is None else str(spec.trial)}
    ours = {
        **identity,
        "NNODES": str(job.num_nodes),
        "GPUS_PER_NODE": str(job.gpus_per_node),
        "MAYFLY_NUM_GPUS": str(job.num_nodes * job.gpus_per_node),
        "MAYFLY_STOP_GRACE": str(job.stop_grace_seconds),
        "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": str(job.stop_grace_seconds),  # or torchrun kills its workers after 30 s
        "PET_NNODES": str(job.num_nodes),
        "PET_NPROC_PER_NODE": str(job.gpus_per_node or 1),
        "PYTHONUNBUFFERED": "1",  # output goes to a pipe, and would show up late
        "PIP_BREAK_SYSTEM_PACKAGES": "1",  # the container is thrown away, and `setup` must be able to install
    }
    return ours | {name: _expand(value, identity) for name, value in job.envs.items()}


def sidecar_variables(
    spec: GangSpec, location: str, start_seconds: int, quiet_heartbeat_seconds: int = 0, *, simulates_gpus: bool = False
) -> dict[str, str]:
    """Returns the variables that configure the sidecar."""
    stall_timeout, least = spec.job.stall_timeout, spec.job.min_gpu_utilization
    return {
        "MAYFLY_ATTEMPT": str(spec.attempt),
        "MAYFLY_LOCATION": location,
        "MAYFLY_WORKDIR_SHA256": spec.workdir_sha256 or "",
        "MAYFLY_START_SECONDS": str(start_seconds),
        "MAYFLY_QUIET_HEARTBEAT_SECONDS": str(quiet_heartbeat_seconds),
        "MAYFLY_STOP_AT": str(spec.limits.stop.timestamp()),
        "MAYFLY_STOP_GRACE": str(spec.job.stop_grace_seconds),
        "MAYFLY_DESTROY_AT": str(spec.limits.destroy.timestamp()),
        "MAYFLY_DEADLINE": str(spec.limits.deadline.timestamp()),
        "MAYFLY_LIMIT": spec.limits.reached,
        "MAYFLY_KEEP_SECONDS": str(int(spec.keep.total_seconds()) if spec.keep else 0),
        "MAYFLY_KEEP_CHECKPOINTS": str(spec.job.keep_checkpoints),
        # With no $, which Kubernetes would expand.
        "MAYFLY_ARTIFACT_GLOBS": json.dumps(spec.job.artifacts_from_checkpoints).replace("$", "\\u0024"),
        "MAYFLY_RESUME_FROM": " ".join(spec.resume_from),
        "MAYFLY_STALL_SECONDS": str(stall_timeout.total_seconds() if stall_timeout else 0),
        "MAYFLY_GPUS": str(0 if simulates_gpus else spec.job.gpus_per_node),
        "MAYFLY_GPU_WINDOW": str((least.window if least else gpu_policy.USUAL_WINDOW).total_seconds()),
        "MAYFLY_LEAST_GPU_USE": str(least.percent if least else 0),
        "MAYFLY_GPU_LIMIT": f"the job was stopped, since its GPUs' mean use was {least} (`min_gpu_utilization`). "
        "A GPU that only spins counts as unused.",
        "NNODES": str(spec.job.num_nodes),
    }


def _expand(value: str, identity: dict[str, str]) -> str:
    for name, replacement in identity.items():
        value = value.replace(f"${{{name}}}", replacement)
    return value
