"""The variables that the training code sees."""

from collections.abc import Sequence

from mayfly.gang.pod.protocol import RESULTS
from mayfly.lease import Lease

MASTER_PORT = 29500


def train_environment(lease: Lease, addresses: Sequence[str]) -> dict[str, str]:
    """The entrypoint adds NODE_RANK and PET_NODE_RANK. Secrets come by reference, never through here."""
    job, master_address = lease.job, addresses[0]
    identity = {"MAYFLY_RUN_ID": lease.run, "MAYFLY_ATTEMPT": str(lease.attempt)}
    port = job.envs.get("MASTER_PORT", str(MASTER_PORT))
    ours = {
        **identity,
        "MAYFLY_OUTPUT_DIR": str(RESULTS / "artifacts"),
        "MAYFLY_CHECKPOINT_DIR": str(RESULTS / "checkpoints"),
        "NNODES": str(job.num_nodes),
        "GPUS_PER_NODE": str(job.gpus_per_node),
        "MASTER_ADDR": master_address,
        "MASTER_PORT": port,
        "PET_NNODES": str(job.num_nodes),
        "PET_NPROC_PER_NODE": str(job.gpus_per_node or 1),
        "PET_MASTER_ADDR": master_address,
        "PET_MASTER_PORT": port,
        "PYTHONUNBUFFERED": "1",  # output goes to a pipe, and would show up late
        "PIP_BREAK_SYSTEM_PACKAGES": "1",  # the container is thrown away, and `setup` must be able to install
    }
    if job.tpus_per_node and job.num_nodes > 1:
        ours["MAYFLY_TPU_HOSTS"] = ",".join(addresses)
    return ours | {name: _expand(value, identity) for name, value in job.envs.items()}


def _expand(value: str, identity: dict[str, str]) -> str:
    for name, replacement in identity.items():
        value = value.replace(f"${{{name}}}", replacement)
    return value
