"""Advice for other tools' node sizes. SkyPilot and dstack give ranges, where a job names choices and minimums."""

import re
from collections.abc import Callable
from typing import Any

from mayfly.job.accelerators import MOST_CHOICES
from mayfly.job.foreign.advice import Advice, example, listed, write

_VENDORS = {"nvidia", "google", "tpu"}
_OF_OTHER_VENDORS = re.compile(
    r"\b(?:amd|intel|tenstorrent|tt|mi\d+|gaudi|inferentia|trainium)(?:\b|\d|x)", re.IGNORECASE
)
_RANGE = r"(?:(\d+)(?:\.\.\d*|\+)?|\.\.\d+)"
_SIZE = r"(\d+(?:\.\d+)?) ?([MGT]i?B?)?"
_TPU = re.compile(r"(?:tpu-)?(v\d(?:litepod|[a-z])?)-(\d+)", re.IGNORECASE)
_TPUS_OF_ONE_HOST = {"v5litepod": "TPU-V5E", "v5e": "TPU-V5E", "v6e": "TPU-V6E"}


def accelerators(value: Any) -> Advice:
    if isinstance(value, dict) and value.keys() & {"name", "count", "memory", "vendor", "total_memory"}:
        given = (value.get(key, "") for key in ("name", "memory", "count"))
        value = ":".join(",".join(map(str, part)) if isinstance(part, list) else str(part) for part in given)
    elif isinstance(value, dict):
        value = [f"{name}:{count}" for name, count in value.items()]
    advised = [_one_entry(str(each)) for each in (value if isinstance(value, list) and value else [value])]
    if not (named := [name for each in advised for name in listed(each.instead.get("accelerators"))]):
        return advised[0]
    choices = list(dict.fromkeys(named))[:MOST_CHOICES]
    return write("accelerators", choices if choices[1:] else choices[0])


def _one_entry(text: str) -> Advice:
    if text.lower() in {"true", "yes"}:
        reason = "For this machine's GPUs, write `accelerators: GPU:1`, and move `gpus` into the placement"
        return example(reason, "placements: [{target: local, gpus: true}]")
    if _OF_OTHER_VENDORS.search(text):
        return example("Mayfly knows NVIDIA's GPUs and Google's TPUs. Name one of those", "accelerators: H100:8")
    if tpu := _TPU.search(text):
        if (name := _TPUS_OF_ONE_HOST.get(tpu[1].lower())) and tpu[2] in {"1", "4", "8"}:
            return write("accelerators", f"{name}:{tpu[2]}")
        return example("Name a TPU of the catalog and its chips on one node", "accelerators: TPU-V6E:4")
    parts = [part for part in text.replace(" ", "").split(":") if part and part.lower() not in _VENDORS]
    names = next((part.split(",") for part in parts if re.match(r"[A-Za-z]", part)), [])
    count = next((found[1] or "1" for part in parts if (found := re.fullmatch(_RANGE, part))), "1")
    if parts == ["0"]:
        return Advice("A job has none unless it names `accelerators`. Delete it.")
    count = "1" if count == "0" else count
    if not names:
        reason = "Mayfly picks an accelerator by its name, not by its memory or vendor. Name one"
        reason = "Name the kind too" if text.isdecimal() else reason
        return example(reason, f"accelerators: A100:{count}")
    if any(re.fullmatch(r"\d*\.\d+", part) for part in parts):
        return example("A node's accelerators are not shared. Name whole ones", f"accelerators: {names[0]}:1")
    has_80 = any(part.startswith("80G") for part in parts)
    return write("accelerators", [f"{'A100-80GB' if has_80 and x.upper() == 'A100' else x}:{count}" for x in names])


def cpus(value: Any) -> Advice:
    text = str(value.get("count", "") if isinstance(value, dict) else value)
    if found := re.fullmatch(r"(?:(?:x86|arm):)?(\d+(?:\.\d+)?m?)(?:\+|\.\.\d*)?", text.strip()):
        return write("cpus", found[1])
    return example("Give the least number of cores", "cpus: 8")


def _size(key: str, usual: str) -> Callable[[Any], Advice]:
    def advise(value: Any) -> Advice:
        text = str(value.get("size", "") if isinstance(value, dict) else value)
        if found := re.fullmatch(rf"{_SIZE}(?:\+|\.\.(?:{_SIZE})?)?", text.strip(), re.IGNORECASE):
            return write(key, found[1] + (found[2] or found[4] or "GB"))
        return example("Give one size", f"{key}: {usual}")

    return advise


memory, disk_size, shm_size = _size("memory", "32GB"), _size("disk_size", "256GB"), _size("shm_size", "16GB")


def image_id(value: Any) -> Advice:
    text = str(value)
    is_of_a_machine = not re.search("[/:]", text) or text.startswith(("projects/", "skypilot:", "/", "ocid"))
    if not isinstance(value, str) or is_of_a_machine or (text.count(":") > 2 and not text.startswith("docker:")):
        return Advice("Mayfly takes no machine image, only a container image as `image`. Delete it.")
    return write("image", text.removeprefix("docker:"))
