"""Sizes and durations, as people type them."""

import re
from datetime import timedelta
from typing import Annotated, Any

from pydantic import BeforeValidator, PlainSerializer

_MEGABYTES = {"m": 1, "g": 1024, "t": 1024**2}
_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_SPAN = r"(\d{1,7}(?:\.\d+)?)\s*(d(?:ays?)?|h(?:ours?|rs?)?|m(?:in(?:ute)?s?)?|s(?:ec(?:ond)?s?)?)\s*"


def megabytes(size: str) -> int:
    """Units count in 1024s, as the clouds' disks and Docker do. A bare number is in GB."""
    match = re.fullmatch(r"(\d{1,7}(?:\.\d+)?)\s*(?:([mgt])i?b?)?", size.strip().lower())
    if not match or not (amount := int(float(match[1]) * _MEGABYTES[match[2] or "g"])):
        raise ValueError(f"{size!r} is no size. Write it as in 512MB, 256GB or 1TB.")
    return amount


def _parse_size(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    amount = megabytes(value)
    return f"{amount}MB" if amount % 1024 else f"{amount // 1024}GB"


def _parse_duration(value: Any) -> timedelta:
    if isinstance(value, timedelta):
        return value
    text = value.strip().lower() if isinstance(value, str) else ""
    if not re.fullmatch(f"(?:{_SPAN})+", text):
        raise ValueError(f"{value!r} is no duration. Give it a unit, as in 90m, 6h, 1h30m or 2d.")
    seconds = round(sum(float(number) * _SECONDS[unit[0]] for number, unit in re.findall(_SPAN, text)))
    if not 0 < seconds <= 365 * _SECONDS["d"]:
        raise ValueError(f"{value} is not between a second and a year.")
    return timedelta(seconds=seconds)


def duration_text(span: timedelta) -> str:
    hours, rest = divmod(int(span.total_seconds()), 3600)
    return "".join(f"{count}{unit}" for count, unit in zip((hours, *divmod(rest, 60)), "hms", strict=True) if count)


Size = Annotated[str, BeforeValidator(_parse_size)]
Duration = Annotated[timedelta, BeforeValidator(_parse_duration), PlainSerializer(duration_text)]
