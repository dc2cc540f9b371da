import json

import pytest

from mayfly.gang.images import default_image
from mayfly.gang.payload import PACKAGE
from mayfly.job import Job
from mayfly.job.diagnostics.launchers import ACCELERATE_FLAGS, DEEPSPEED_FLAGS, launcher_warnings
from tests.support import CHECKOUT

pytestmark = pytest.mark.unit


def warnings_for(run, **keys):
    return launcher_warnings(
        Job.model_validate({"name": "job", "run": run, "num_nodes": 2, "accelerators": "A100:8"} | keys)
    )


@pytest.mark.parametrize(
    ("run", "advice"),
    [
        ("deepspeed train.py --no_ssh", DEEPSPEED_FLAGS),
        ("cd src && NCCL_DEBUG=INFO .venv/bin/deepspeed --num_gpus 8 \\\n  train.py", DEEPSPEED_FLAGS),
        ("uv run deepspeed --hostfile $MAYFLY_HOSTFILE --no_ssh_check train.py", DEEPSPEED_FLAGS),
        ("accelerate launch \\\n  --config_file fsdp.yaml train.py", ACCELERATE_FLAGS),
        ("python -m accelerate.commands.launch --config-file=fsdp.yaml train.py", ACCELERATE_FLAGS),
        ("export HF_HOME=/data/hf\naccelerate launch train.py", "`run` sets HF_HOME"),
        ("torchrun --standalone --nproc_per_node 8 train.py", "With `--standalone`"),
        ("python -m torch.distributed.run --nnodes=1 train.py", "With `--nnodes=1`"),
        ("accelerate launch --cpu train.py", "With `--cpu`"),
        ("accelerate launch --num_processes 8 train.py", "--num_processes over all nodes: 16, not 8"),
        ('accelerate launch --num-processes="$GPUS_PER_NODE" train.py', "16, not $GPUS_PER_NODE"),
        ("accelerate launch --num_machines 1 train.py", "--num_machines over all nodes: 2, not 1"),
    ],
)
def test_a_command_that_would_not_join_the_nodes_is_warned_of(run, advice):
    [warning] = warnings_for(run)

    assert advice in warning
    assert warnings_for(run, num_nodes=1) == []


@pytest.mark.parametrize(
    "run",
    [
        "accelerate launch --mixed_precision bf16 --num_processes 16 train.py --config_file mine.yaml --cpu",
        f"accelerate launch --config_file fsdp.yaml {ACCELERATE_FLAGS} train.py",
        f'FLAGS="{ACCELERATE_FLAGS}"\naccelerate launch --config_file fsdp.yaml $FLAGS train.py',
        "echo machine_rank: $NODE_RANK >> c.yaml; accelerate launch --config_file c.yaml train.py",
        f"deepspeed {DEEPSPEED_FLAGS} train.py",
        "torchrun --nnodes 1:2 train.py --standalone",
        "pip install accelerate \\\n  deepspeed wandb\ntorchrun train.py --deepspeed zero.json",
        "# not: cd src; deepspeed train.py\ntorchrun train.py",
        "python - <<END\nimport deepspeed\ndeepspeed = deepspeed.initialize()\nEND",
    ],
)
def test_one_that_would_is_not(run):
    assert warnings_for(run) == []


def test_a_config_that_setup_makes_hides_ours():
    [warning] = warnings_for("accelerate launch train.py", setup="accelerate config default")

    assert ACCELERATE_FLAGS in warning


ON_A_CLOUD = {"placements": [{"target": "gke", "zone": "us-central1-a"}], "storage": "gs://models"}


@pytest.mark.parametrize(
    ("run", "advice"),
    [
        ("torchrun train.py", "Name an `image`"),
        ("pip install torchmetrics && python -m torch.distributed.run train.py", "Name an `image`"),
        ("accelerate launch train.py", "Name an `image`"),
        (f"deepspeed {DEEPSPEED_FLAGS} train.py", "`deepspeed` kills"),
    ],
)
@pytest.mark.parametrize("num_nodes", [1, 2])
def test_a_launcher_that_would_cut_the_stop_grace_short_is_warned_of(run, advice, num_nodes):
    [warning] = warnings_for(run, stop_grace="2m", num_nodes=num_nodes, **ON_A_CLOUD)

    assert advice in warning
    assert "`stop_grace` is 2m" in warning
    assert warnings_for(run, stop_grace="30s", num_nodes=num_nodes, **ON_A_CLOUD) == []


@pytest.mark.parametrize(
    "keys",
    [
        {"image": "mine"},
        {"setup": "pip install -U 'torch>=2.13'"},
        {"setup": "pip install -r requirements.txt"},
        {"run": "uv run torchrun train.py"},
        {"run": "python train.py"},
        {"placements": [{"target": "local"}]},
    ],
)
def test_a_pytorch_that_may_wait_is_not(keys):
    assert warnings_for(**{"run": "torchrun train.py", "stop_grace": "2m"} | ON_A_CLOUD | keys) == []


def test_the_default_image_still_deserves_that_warning():
    job = Job.model_validate({"name": "job", "run": "true", "accelerators": "A100:8"})

    assert default_image(job).startswith("pytorch/pytorch:2.11.")


def test_plan_looks_into_the_script_that_run_names(tmp_path, plan):
    (tmp_path / "job.yaml").write_text("num_nodes: 2\nworkdir: .\nrun: bash missing.sh; bash ./train.sh")
    (tmp_path / "train.sh").write_bytes(b"#!/bin/bash\r\n# caf\xe9\r\ndeepspeed train.py\r\n")

    [warning] = json.loads(plan("job.yaml", "--json"))["warnings"]

    assert DEEPSPEED_FLAGS in warning


def test_the_manual_and_the_nodes_give_the_same_flags():
    manual, script = (CHECKOUT / "docs/reference/job-file.md").read_text(), (PACKAGE / "agent/launchers.sh").read_text()

    assert ACCELERATE_FLAGS in manual
    assert DEEPSPEED_FLAGS in manual
    assert ACCELERATE_FLAGS in script.replace("' \\\n    '", " ")
