"""Parses and formats durations such as `1h30m`."""

import re
from datetime import timedelta
from typing import Any

_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_SPAN = r"(\d{1,7}(?:\.\d+)?|(?<!\S)\.\d+)\s*(d(?:ays?)?|h(?:ours?|rs?)?|m(?:in(?:ute)?s?)?|s(?:ec(?:ond)?s?)?)\s*"
DURATION = rf"(?i)^\s*(?:{_SPAN})*$"  # or nothing


def parse_duration(value: Any, *, years: int = 1) -> timedelta:
    if isinstance(value, timedelta):
        return value
    text = value.strip().lower() if isinstance(value, str) else ""
    if clock := re.fullmatch(r"(\d+):(\d\d)", text):
        large, small = map(int, clock.groups())
        raise ValueError(f"{text} is ambiguous. Write {large}h{small}m or {large}m{small}s.")
    if not re.fullmatch(f"(?:{_SPAN})+", text):
        raise ValueError(f"{value!r} is not a duration. Give it a unit (s, m, h or d), as in 90m, 6h, 1h30m or 2d.")
    seconds = round(sum(float(number) * _SECONDS[unit[0]] for number, unit in re.findall(_SPAN, text)))
    if not 0 < seconds <= years * 365 * _SECONDS["d"]:
        raise ValueError(f"{value} is not between a second and {'a year' if years == 1 else f'{years} years'}.")
    return timedelta(seconds=seconds)


def parse_age(value: Any) -> timedelta:
    """Parses the age at which files are deleted. It refuses `6m`, since that is often meant as months."""
    if isinstance(value, str) and (count := re.search(r"(?i)(\d*\.?\d+)\s*(?:m|mo|months?)(?![a-z])", value[:99])):
        number = float(count[1])
        raise ValueError(f"{value} is ambiguous. Write {30 * number:g}d for months, or {number:g}min for minutes.")
    return parse_duration(value, years=100)


def age_text(span: timedelta) -> str:
    return duration_text(span).replace("m", "min") if span.seconds else f"{span.days}d"


def duration_text(span: timedelta) -> str:
    hours, rest = divmod(int(span.total_seconds()), 3600)
    return "".join(f"{count}{unit}" for count, unit in zip((hours, *divmod(rest, 60)), "hms", strict=True) if count)
