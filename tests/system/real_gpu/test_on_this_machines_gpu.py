"""What needs a real NVIDIA GPU. `make test-gpu` runs it, and downloads a PyTorch with CUDA the first time."""

import os

import pytest

from mayfly.errors import MachineError
from mayfly.targets.local import gpus
from tests.support import wait_for
from tests.support.project import WAIT_FOR_GATE

pytestmark = [pytest.mark.e2e, pytest.mark.slow]

PLACEMENT = {"target": "local", "gpus": True, "python": os.environ.get("CUDA_PYTHON") or None}
ON_THE_GPU = {"accelerators": "GPU:1", "placements": [PLACEMENT]}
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


def test_a_live_run_has_its_gpus_to_itself_and_shows_them_and_its_stacks(project):
    holds = "x = torch.ones(2**28, device='cuda')\ndef wait_at_the_gate():\n"
    holds += f"    import os; os.system({WAIT_FOR_GATE!r})\nwait_at_the_gate()"
    keys = ON_THE_GPU | {"accelerators": f"GPU:{len(gpus.installed())}"}
    project.write_job("live", run=python(holds), **keys)
    command = project.start("run", "live")
    wait_for(project.gates, "the script", SECONDS)

    with pytest.raises(MachineError, match="0 are free"):
        gpus.claim(1)
    wait_for(lambda: gpus.installed()[0].name in project.start("top", "live").finish(0), "a sample", pause=2)
    assert "wait_at_the_gate" in project.start("stacks", "live").finish(0)
    project.open_gate(0)

    command.finish(0)
    project.assert_nothing_is_left()


def test_a_script_that_stays_on_the_cpu_is_told_so(project):
    project.write_job("unused", run=python("assert torch.cuda.is_available(); time.sleep(20)"), **ON_THE_GPU)

    assert "The GPU was never used" in project.start("run", "unused").finish(0, SECONDS)


def test_a_placement_without_gpus_hides_them_and_says_how_to_get_them(project):
    placement = PLACEMENT | {"gpus": False}
    project.write_job("hidden", run=python("assert not torch.cuda.is_available()"), placements=[placement])

    assert "give the placement `gpus: true`" in project.start("run", "hidden").finish(0, SECONDS)


def test_a_spinning_kernel_is_stopped_with_its_stack_and_the_flight_recorders_dump(project):
    script = f"cat > spin.py <<'END'{SPINS}END\ntorchrun spin.py"
    project.write_job("spin", run=script, min_gpu_utilization={"percent": 10, "for": "60s"}, **ON_THE_GPU)

    project.start("run", "spin").finish(1, SECONDS)

    record = project.record("spin")
    assert (record["reason"], "wait_for_peer (spin.py:5)" in record["cause"]) == ("idle_gpus", True)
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
