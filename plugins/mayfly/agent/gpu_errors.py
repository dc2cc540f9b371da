"""Tells a fault of the hardware from a mistake in the job, by the errors that CUDA prints."""

import re
from contextlib import suppress
from pathlib import Path

_BYTES_READ = 256 << 10  # enough for the tracebacks of all of a node's workers
_HARDWARE = re.compile(
    r"uncorrectable ECC error encountered|uncorrectable NVLink error detected|GPU has fallen off the bus"
    r"|CUDA_ERROR_(ECC|NVLINK)_UNCORRECTABLE|cudaError(ECC|Nvlink)Uncorrectable"
    r"|NVRM: Xid \([^)\n]*\): (48|63|64|74|79|95|119|120|123|140)\b"
)
_ADVICE = {
    r"CUDA out of memory|CUDA error: out of memory|CUBLAS_STATUS_ALLOC_FAILED|CUDA_ERROR_OUT_OF_MEMORY": (
        "A GPU ran out of memory. Lower the batch size, use mixed precision or gradient checkpointing, or choose "
        "`accelerators` with more memory."
    ),
    r"device-side assert triggered": (
        "An assertion failed on the GPU, most often for an index or a label that is out of range. To see the right "
        "line in the traceback, run it with CUDA_LAUNCH_BLOCKING=1 in `envs`."
    ),
    r"NVIDIA driver on your system is too old|CUDA driver version is insufficient|unsatisfied condition: cuda>="
    r"|forward compatibility was attempted on non supported HW|PTX was compiled with an unsupported toolchain": (
        "The node's NVIDIA driver is too old for this CUDA. Choose an `image`, or install a PyTorch, that is built for "
        "an older CUDA, or give the nodes a newer driver."
    ),
    r"no kernel image is available for execution": (
        "This build of PyTorch or of an extension does not support the node's GPU. Choose another `image`."
    ),
    r"invalid device ordinal|Duplicate GPU detected": (
        "The script starts more processes than the node has GPUs, or puts two on one. Start $GPUS_PER_NODE, and let "
        "each use the GPU of its LOCAL_RANK."
    ),
}


def end_of(log: Path) -> str:
    with suppress(OSError), log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - _BYTES_READ))
        return file.read().decode(errors="replace")
    return ""


def hardware_fault_in(text: str) -> str | None:
    found = _HARDWARE.search(text)
    return f'its log says "{found[0]}"' if found else None


def advice_on(text: str) -> str | None:
    """Returns the next step for the last of the known mistakes that the text shows."""
    places = {found.start(): advice for pattern, advice in _ADVICE.items() for found in re.finditer(pattern, text)}
    return places[max(places)] if places else None
