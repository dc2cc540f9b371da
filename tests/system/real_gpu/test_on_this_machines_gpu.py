"""What needs a real NVIDIA GPU. `make test-gpu` runs it, and downloads a PyTorch with CUDA the first time."""

import pytest

from mayfly.targets.local import gpus

pytestmark = [pytest.mark.e2e, pytest.mark.slow]

ON_THE_GPU = {"accelerators": "GPU:1", "placements": [{"target": "local", "gpus": True}]}
SECONDS = 3600  # for the download
SPINS = """
import torch, torch.distributed as dist

def wait_for_peer():
    torch.cuda._sleep(2**60)
    torch.cuda.synchronize()

dist.init_process_group("nccl")
dist.all_reduce(torch.ones(1, device="cuda"))
wait_for_peer()
"""


@pytest.fixture(autouse=True)
def a_gpu():
    gpus.installed()  # which fails with the reason


def python(code):
    return f"python - <<'END'\nimport time, torch\n{code}\nEND"


def test_a_busy_gpu_is_seen(project):
    busy = "x, end = torch.rand(4096, 4096, device='cuda'), time.time() + 45\n"
    busy += "while time.time() < end: (x @ x).sum().item()"
    project.write_job("busy", run=python(f"assert torch.cuda.device_count() == 1\n{busy}"), **ON_THE_GPU)

    project.start("run", "busy").finish(0, SECONDS)

    usage = project.record("busy")["usage"]
    assert (usage["gpus"]["mean_use_percent"] > 40, usage["gpus"]["peak_memory_mib"] > 256) == (True, True)
    assert usage["findings"] == []


def test_a_spinning_kernel_is_stopped_with_its_stack_and_the_flight_recorders_dump(project):
    script = f"cat > spin.py <<'END'{SPINS}END\ntorchrun spin.py"
    project.write_job("spin", run=script, min_gpu_utilization={"percent": 10, "for": "60s"}, **ON_THE_GPU)

    project.start("run", "spin").finish(1, SECONDS)

    record = project.record("spin")
    assert (record["reason"], "wait_for_peer (spin.py:6)" in record["cause"]) == ("idle_gpus", True)
    assert (project.run_folder("spin") / "logs/attempt-1/rank-0-flight-recorder-0").stat().st_size


@pytest.mark.parametrize(
    ("code", "advice"),
    [
        ("torch.empty(2**41, dtype=torch.uint8, device='cuda')", "Lower the batch size"),
        ("torch.ones(2, device='cuda')[torch.tensor([5], device='cuda')].item()", "CUDA_LAUNCH_BLOCKING=1 in `envs`"),
    ],
    ids=["memory", "assertion"],
)
def test_a_mistake_is_the_jobs_and_gets_its_next_step(project, code, advice):
    project.write_job("wrong", run=python(code), **ON_THE_GPU)

    assert advice in project.start("run", "wrong").finish(1, SECONDS)
    assert (project.record("wrong")["reason"], project.record("wrong")["attempts"]) == ("script_failed", 1)
