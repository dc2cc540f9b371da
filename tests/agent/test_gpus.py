"""Reading `nvidia-smi`, and telling a bad GPU from a bad job."""

import pytest

from mayfly.agent import gpu_errors
from mayfly.agent.gpus import GpuReader, Reading
from mayfly.agent.sampler import RecentUse
from mayfly.gang.kubernetes import node_health
from tests.standins import gpu

pytestmark = pytest.mark.unit

ROW = "{}, 98, 23, 883, 143771, 700.77, 700.00, 0, No, No, [N/A], None, Disabled, NVIDIA H200\n"
TWO = ROW.format(0) + ROW.format(1)


def reading_of(*answers, expected=2):
    return GpuReader(lambda _, left=list(answers): left.pop(0) if left[1:] else left[0], expected).read()


def test_the_recorded_output_is_read(tmp_path):
    reading = gpu.reader(gpu.install(tmp_path, 2), 2).read()

    assert reading == Reading([gpu.recorded("idle", index) for index in range(2)])


def test_fields_that_an_older_driver_lacks_are_left_out(tmp_path):
    lacking = "gpu_recovery_action remapped_rows.pending remapped_rows.failure power.limit"

    [sample] = (reading := gpu.reader(gpu.install(tmp_path, 1), 1, GPU_LACKS=lacking).read()).gpus

    assert (reading.fault, sample.watts, sample.watts_limit, sample.name) == (None, 123.6, None, "NVIDIA H200")


@pytest.mark.parametrize(
    ("state", "fault"),
    [
        ("unknown", None),
        ("worn", "GPU 0 has had uncorrectable memory errors"),
        ("lost", "a GPU has fallen off the bus"),
        ("one-short", "it has only 1 of its 2 GPUs"),
    ],
)
def test_a_fault_is_named(tmp_path, state, fault):
    assert gpu.reader(gpu.install(tmp_path, 2), 2, GPU_STATE=state).read().fault == fault


@pytest.mark.parametrize(
    ("old", "new"),
    [("No, No", "Yes, No"), ("No, No", "No, Yes"), ("None", "GPU Reset"), ("98,", "[GPU requires reset],")],
)
def test_worn_memory_and_a_due_reset_are_faults(old, new):
    assert reading_of(f"{ROW.format(0)}{ROW.format(1).replace(old, new)}\nexit 0\n").fault.startswith("GPU 1 ")


def test_no_cut_of_the_output_is_a_fault_or_a_wrong_number():
    for length in range(len(TWO)):
        reading = reading_of(
            f"{TWO[:length]}\nexit 0\n", f"{TWO}\nexit 0\n" if length == len(TWO) // 2 else f"{TWO[:length]}\nexit 0\n"
        )

        assert reading.fault is None, length
        assert {(each.utilization, each.watts, each.name) for each in reading.gpus} <= {(98, 700.77, "NVIDIA H200")}


@pytest.mark.parametrize(
    "answer",
    [
        None,
        "sh: nvidia-smi: not found\n\nexit 127\n",
        "Failed to initialize NVML: Driver/library version mismatch\n\nexit 18\n",
        "Failed to initialize NVML: Unknown Error\n\nexit 255\n",
        'Field "index" is not a valid field to query.\n\nexit 2\n',
        f"{ROW.format(0).replace('Disabled', 'Enabled')}\nexit 0\n",
        f"WARNING: something\n{TWO.replace('98', 'nan').replace('H200', 'H200, PCIe')}\nexit 0\n",
        "\x00\xff,,,\nexit 0\n",
    ],
)
def test_what_says_nothing_about_the_hardware_is_no_fault(answer):
    assert reading_of(answer).fault is None


def test_a_fault_that_a_second_look_does_not_show_is_none():
    assert reading_of("\nexit 15\n", f"{TWO}\nexit 0\n").fault is None


def test_recent_use_is_known_only_for_a_whole_window_with_most_of_its_samples():
    window = RecentUse(100, 10)

    assert [window.after(at, 50 if at < 50 else 0) for at in range(0, 160, 10)] == [None] * 10 + [
        22.7,
        18.2,
        13.6,
        9.1,
        4.5,
        0,
    ]
    assert [window.after(at, use) for at, use in ((160, None), (300, 0), (310, 0))] == [None] * 3


@pytest.mark.parametrize(
    ("line", "is_hardware", "advice"),
    [
        ("RuntimeError: CUDA error: uncorrectable ECC error encountered", True, None),
        ("CUDA error: uncorrectable NVLink error detected during the execution", True, None),
        ("NVRM: Xid (PCI:0000:00:06): 79, pid=1, GPU has fallen off the bus.", True, None),
        ("NVRM: Xid (PCI:0000:00:06): 31, pid=1, Ch 00000008, MMU Fault", False, None),
        ("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 200.00 GiB.", False, "Lower the batch size"),
        ("torch.AcceleratorError: CUDA error: device-side assert triggered", False, "CUDA_LAUNCH_BLOCKING=1"),
        ("RuntimeError: The NVIDIA driver on your system is too old (found version 11040).", False, "older CUDA"),
        ("Duplicate GPU detected : rank 0 and rank 1 both on CUDA device 60", False, "LOCAL_RANK"),
        ("CUDA out of memory, so the batch is halved\nCUDA error: device-side assert triggered", False, "out of range"),
        ("CUDA error: an illegal memory access was encountered", False, None),
        ("Watchdog caught collective operation timeout: WorkNCCL(SeqNum=7)", False, None),
    ],
)
def test_the_log_tells_whose_fault_it_is(line, is_hardware, advice):
    assert bool(gpu_errors.hardware_fault_in(line)) == is_hardware
    assert advice in gpu_errors.advice_on(line) if advice else gpu_errors.advice_on(line) is None


@pytest.mark.parametrize(
    ("since", "usable", "held", "fault"),
    [
        ("2026-03-01T10:00:01Z", 8, 1, "the condition XidCriticalError"),
        ("2026-02-01T10:00:00Z", 8, 8, None),
        (None, 7, 8, "withdrawn 1 of its 8"),
        (None, 7, 2, None),
        (None, 0, 8, None),
    ],
)
def test_a_node_is_blamed_only_for_what_has_happened_to_the_pods_own_gpus(since, usable, held, fault):
    conditions = [{"type": "XidCriticalError", "status": "True", "lastTransitionTime": since}] * bool(since)
    counts = {"capacity": {"nvidia.com/gpu": "8"}, "allocatable": {"nvidia.com/gpu": str(usable)}}
    containers = [{"resources": {"limits": {"nvidia.com/gpu": str(held)}}}, {}]
    pod = {"metadata": {"creationTimestamp": "2026-03-01T10:00:00Z"}, "spec": {"containers": containers}}

    found = node_health.fault_of({"status": counts | {"conditions": conditions}}, pod)

    assert fault in found if fault else found is None
