"""GPUs in real pods, without Airflow. Only `nvidia-smi` is a stand-in."""

import os
import time
from datetime import timedelta

import pytest

from mayfly.errors import BadInputError, MachineError, ProvisionError, TrainingError
from mayfly.job import gpu_policy
from mayfly.lifecycle.step.telemetry import digests_of
from mayfly.targets.local import gpus
from tests.standins import gpu
from tests.support import needs_local_clusters, wait_for
from tests.support.bare_run import BareRun
from tests.support.gpu_runs import on_gpus

pytestmark = [pytest.mark.integration, pytest.mark.slow, pytest.mark.targets]

HANGS = """
import os, time, torch, torch.distributed as dist

def load_batch():
    time.sleep(1000)

def wait_for_peers():
    dist.all_reduce(torch.ones(1))

dist.init_process_group("gloo")
print("up")
load_batch() if dist.get_rank() == 3 else wait_for_peers()
"""


@pytest.fixture
def start(tmp_path, monkeypatch):
    needs_local_clusters()
    monkeypatch.setenv("PATH", f"{gpu.install(tmp_path / 'bin', 4)}:{os.environ['PATH']}")
    return lambda **keys: BareRun(tmp_path, **{"accelerators": "H200:1", "placements": [on_gpus()]} | keys)


def test_each_node_has_its_own_gpus_and_a_faulty_one_is_replaced_before_setup(start):
    keys = {"setup": "echo setup", "run": "echo $NVIDIA_VISIBLE_DEVICES > $MAYFLY_OUTPUT_DIR/$NODE_RANK"}
    with start(**keys, num_nodes=2, accelerators="H200:2", envs={"GPU_STATE_1_1": "one-short"}) as run:
        run.launch()
        with pytest.raises(MachineError, match="0 are free, and this run needs 1"):
            gpus.claim(1)
        ending = run.restart()
        [node] = ending.faulty_nodes

        assert ending.cause == f"rank 1 lost its node {node} to a hardware fault: it has only 1 of its 2 GPUs."
        assert (ending.reason, run.finish(), run.stored("logs/attempt-1/rank-1.log")) == ("hardware", None, "")
        assert node not in [rank.node for rank in run.gang.status().ranks]
    seen = [uuid for rank in range(2) for uuid in run.stored(f"artifacts/{rank}").strip().split(",")]
    assert sorted(seen) == [each.uuid for each in gpus.installed()]
    for claim in gpus.claim(4).values():  # all are free again
        claim.close()


def test_the_log_and_the_node_tell_a_hardware_fault_and_a_full_gpu_is_the_users(start):
    script = (
        "case $MAYFLY_ATTEMPT in\n"
        "1) echo 'RuntimeError: CUDA error: uncorrectable ECC error encountered' ;;\n"
        "2) echo ready; until [ -e /mayfly/control/probes/asked-stacks ]; do sleep 0.1; done\n"
        "   cd $MAYFLY_CHECKPOINT_DIR; echo 1 > model.tmp; mv model.tmp model.pt ;;\n"
        "3) echo lost > gpu-state ;;\n"
        "4) echo 'torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 200.00 GiB.' ;;\n"
        "esac; exit 1"
    )
    with start(run=script) as run:
        run.launch()
        causes = [run.restart().cause]
        run.wait_to_print("ready")
        condition = {"type": "XidCriticalError", "status": "True", "reason": "Xid79"}
        path = f"/api/v1/nodes/{run.gang.status().ranks[0].node}/status"
        conditions = run.gang.api.unless_missing("GET", path)["status"]["conditions"]
        run.gang.api.request("PATCH", path, {"status": {"conditions": [*conditions, condition]}})
        run.gang.ask_for_stacks("which lets the script go on")
        causes += [run.restart().cause, run.restart().cause]
        last = run.ending()

    assert [each.partition("\n")[0].partition("hardware fault: ")[2] for each in causes] == [
        'its log says "uncorrectable ECC error encountered".',
        "it has the condition XidCriticalError=True (Xid79).",
        "a GPU has fallen off the bus.",
    ]
    assert (last.blame, last.faulty_nodes, last.reason) == ("error", [], "script_failed")
    assert last.cause.endswith("or choose `accelerators` with more memory.")


def test_a_fault_on_every_node_ends_the_run(start):
    with start(run="true", envs={"GPU_STATE": "worn"}) as run:
        run.launch()
        run.restart()
        run.restart()
        with pytest.raises(TrainingError, match=r"uncorrectable memory errors\.\n3 attempts in a row met a hardware"):
            run.restart()


@pytest.mark.parametrize("state", ["hanging", "unknown"])
def test_gpus_that_cannot_be_read_neither_fail_nor_stop_a_run(start, state):
    keys = {"envs": {"GPU_STATE": state}, "min_gpu_utilization": {"percent": 50, "for": "2s"}}
    with start(run="sleep 12", **keys) as run:
        assert run.finish() is None

    [digest] = digests_of(run.lease)
    assert (digest.last.memory > 0, digest.last.gpu_use) == (True, None)


def test_spinning_gpus_stop_the_job_with_its_work_saved_but_not_its_setup(start):
    script = (
        "trap 'cd $MAYFLY_CHECKPOINT_DIR; echo 7 > $NODE_RANK.tmp; mv $NODE_RANK.tmp $NODE_RANK.pt; exit 0' TERM\n"
        "echo busy > gpu-state; sleep 8; echo trained; echo spinning > gpu-state\n"
        "while true; do echo tick; sleep 1; done"
    )
    keys = {"num_nodes": 2, "min_gpu_utilization": {"percent": 10, "for": "5s"}, "max_restarts_on_errors": 2}
    with start(setup="sleep 8", run=script, **keys) as run:
        run.launch()
        ending = run.ending()
        run.finish()

    assert ending.cause.startswith("the job was stopped, since its GPUs' mean use was below 10% for 5s (`min_gpu_")
    assert (ending.reason, ending.blame, run.checkpoints()) == ("idle_gpus", None, ["0.pt", "1.pt"])
    assert "trained" in run.log(1)
    assert "100.0,0.0,529.0" in run.stored("logs/attempt-1/rank-1-samples.csv")


def test_idle_gpus_are_reported_once_and_the_job_goes_on(start, monkeypatch):
    monkeypatch.setattr(gpu_policy, "USUAL_WINDOW", timedelta(seconds=3))
    reports = []
    with start(run="sleep 15", envs={"GPU_STATE": "spinning"}) as run:
        run.launch()
        run._watch.on_idle_gpus = lambda: reports.append(time.time())

        assert (run.finish(), len(reports)) == (None, 1)


def test_a_hang_says_where_each_worker_waits_although_the_script_replaces_pythonpath(start, tmp_path, mayfly):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/größe.py").write_text(HANGS)
    keys = {"workdir": "code", "num_nodes": 2, "accelerators": "H200:2", "stall_timeout": "40s"}
    with start(run="PYTHONPATH=. torchrun größe.py", **keys) as run:
        run.launch()
        run.wait_to_print("up")
        run.wait_to_print("up", rank=1)
        live = wait_for(lambda: (said := mayfly("stacks", run.name)).count("<module>") == 2 and said, "the hang")
        ending = run.ending()
        run.finish()

    first = "Rank 1 (worker 3): load_batch (größe.py:5)"
    assert live.startswith(f"{first}\n    load_batch (größe.py:5)\n    <module> (größe.py:12)\n")
    _, _, odd, others, *_ = ending.cause.split("\n")
    assert (ending.reason, odd) == ("stalled", f"  {first}")
    assert others.startswith(
        "  Rank 0 (worker 0, worker 1), rank 1 (worker 2): wait_for_peers (größe.py:8), in all_reduce (torch/"
    )
    assert "load_batch" in run.stored("logs/attempt-1/rank-1-stacks.txt")


def test_the_flight_recorder_is_asked_for_its_dump_and_that_is_stored(start):
    """NCCL needs a GPU, so the script does what it would: it makes the pipe, and dumps when something comes."""
    script = (
        "mkfifo ${TORCH_NCCL_DEBUG_INFO_PIPE_FILE}0.pipe; read -r _ <> ${TORCH_NCCL_DEBUG_INFO_PIPE_FILE}0.pipe\n"
        "echo $TORCH_FR_BUFFER_SIZE > ${TORCH_FR_DUMP_TEMP_FILE}0; sleep 1000"
    )
    with start(run=script, stall_timeout="3s") as run:
        assert run.finish().startswith("the job stalled")

    assert run.stored("logs/attempt-1/rank-0-flight-recorder-0") == "2000\n"


def test_too_few_gpus_are_refused_with_the_reason(start):
    said = "needs 6 GPUs, 2 for each node, and this machine has 4"
    with pytest.raises(BadInputError, match=said):
        start(run="true", num_nodes=3, accelerators="H200:2")


def test_gpus_that_another_run_has_are_worth_waiting_for(start):
    claims = gpus.claim(4)
    with start(run="true") as run, pytest.raises(ProvisionError, match=r"(?s)0 are free.*wait_for_capacity"):
        run.provision()
    for claim in claims.values():
        claim.close()
