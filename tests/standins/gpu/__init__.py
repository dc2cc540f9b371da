"""A stand-in for `nvidia-smi`, which replays what a real GPU has printed. It is one file, so that a pod can get it."""

import os
import subprocess
import uuid
from pathlib import Path

from mayfly.agent.gpus import GpuReader
from mayfly.telemetry.digest import Digest
from mayfly.telemetry.samples import GpuSample, Sample

_HERE = Path(__file__).parent
RECORDED = (_HERE / "recorded.txt").read_text()


def install(folder, count):
    """Returns the folder, with an `nvidia-smi` of that many GPUs. No other test has GPUs of the same UUIDs."""
    lines = {"COUNT": f"count={count}", "UUID": f"uuid=GPU-{uuid.uuid4()}", "RECORDED": RECORDED.strip()}
    folder.mkdir(parents=True, exist_ok=True)
    text = (_HERE / "nvidia-smi.sh").read_text()
    (folder / "nvidia-smi").write_text("\n".join(lines.get(line, line) for line in text.split("\n")))
    (folder / "nvidia-smi").chmod(0o755)
    return folder


def reader(folder, expected, **env):
    def ask(fields):
        command = [folder / "nvidia-smi", f"--query-gpu={fields}"]
        done = subprocess.run(command, env={"PATH": os.defpath} | env, cwd=folder, capture_output=True, text=True)
        return f"{done.stdout}\nexit {done.returncode}\n"

    return GpuReader(ask, expected)


def recorded(state, index=0, turn=0, **changes):
    lines = [line.partition(" ")[2] for line in RECORDED.splitlines() if line.startswith(f"{state} ")]
    numbers = [float(pair.partition("=")[2]) for pair in lines[turn % len(lines)].split("|")]
    values = dict(zip(("utilization", "memory_traffic", "memory_mib", "watts"), numbers, strict=True))
    return GpuSample(index, "NVIDIA H200", memory_total_mib=143771, watts_limit=700, **values | changes)


def digest_of(states, samples=60, *, attempt=1, rank=0, up=1000.0, setup=0, has_ended=True, **changes):
    """A rank's digest, with a sample every 10 s. Each GPU's state is one of the recorded, or several in turn."""
    digest = Digest(attempt, rank, up, run_began=up + setup)
    for turn in range(samples):
        turns = [each.split() for each in states]
        gpus = [recorded(each[turn % len(each)], index, turn, **changes) for index, each in enumerate(turns)]
        digest.add(Sample(up + setup + 10 * (turn + 1), 40.0, 30.0, 20.0, gpus))
    digest.ended = digest.seen_until if has_ended else None
    return digest
