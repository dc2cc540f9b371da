"""Finds this machine's NVIDIA GPUs, and claims some of them for a cluster."""

import shutil
import socket
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

from mayfly.errors import MachineError

ALL_IN_USE = "other runs are using this machine's GPUs"
_SHARED_DEVICES = ("/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools")


@dataclass(frozen=True)
class Gpu:
    """One GPU of this machine."""

    uuid: str
    name: str
    device: str
    used_mib: int


def installed() -> list[Gpu]:
    """Returns this machine's GPUs. Raises MachineError, with the reason, if it has none that work."""
    if not (program := shutil.which("nvidia-smi")):
        raise MachineError("this machine has no `nvidia-smi`, so it has no NVIDIA GPU or no driver for it")
    try:
        answer = subprocess.run([program, "-q", "-x"], stdin=subprocess.DEVNULL, capture_output=True, timeout=20)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise MachineError(f"`nvidia-smi` does not answer: {error}") from None
    with suppress(ElementTree.ParseError):
        if gpus := [_gpu_of(each) for each in ElementTree.fromstring(answer.stdout).iterfind("gpu")]:
            return gpus
    said = " ".join((answer.stdout or answer.stderr).decode(errors="replace").split())[:200]
    raise MachineError(f"`nvidia-smi` lists no GPU ({said})")


def _gpu_of(element: ElementTree.Element) -> Gpu:
    used = element.findtext("fb_memory_usage/used", "").partition(" ")[0]
    device = f"/dev/nvidia{element.findtext('minor_number')}"
    return Gpu(
        element.findtext("uuid", ""), element.findtext("product_name", ""), device, int(used) if used.isdecimal() else 0
    )


def claim(count: int) -> dict[Gpu, socket.socket]:
    """
    Returns GPUs that no other run has, the emptiest first, each with its claim. Raises MachineError.

    A claim is a socket's name, which is the same for every user and MAYFLY_HOME. It ends with the last process that has
    the socket open, however that ends.
    """
    claims: dict[Gpu, socket.socket] = {}
    for gpu in sorted(installed(), key=lambda each: each.used_mib // 256):
        if len(claims) < count:
            name = socket.socket(socket.AF_UNIX)
            try:
                name.bind(f"\0mayfly-{gpu.uuid}")
                claims[gpu] = name
            except OSError:
                name.close()
    if len(claims) < count:
        for name in claims.values():
            name.close()
        raise MachineError(f"{ALL_IN_USE}: {len(claims)} are free, and this run needs {count}")
    return claims


def shared_devices() -> Sequence[str]:
    """Returns the devices that every node needs. CUDA makes some at its first use, which it cannot do in a pod."""
    if not all(Path(each).exists() for each in _SHARED_DEVICES) and (program := shutil.which("nvidia-modprobe")):
        subprocess.run([program, "-u", "-c=0"], stdin=subprocess.DEVNULL, capture_output=True)
    return _SHARED_DEVICES
