"""Parses and formats sizes, durations and amounts of money, as people type them."""

import re
from datetime import timedelta
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, PlainSerializer

from mayfly.util.durations import age_text, duration_text, parse_age, parse_duration

_MEGABYTES = {"m": 1, "g": 1024, "t": 1024**2}


def megabytes(size: str) -> int:
    """Parses a size into MB. Units count in 1024s, as for the clouds' disks and Docker. A bare number is in GB."""
    match = re.fullmatch(r"(\d{1,7}(?:\.\d+)?)\s*(?:([mgt])i?b?)?", size.strip().lower())
    if not match or not (amount := int(float(match[1]) * _MEGABYTES[match[2] or "g"])):
        raise ValueError(f"{size!r} is not a size. Write it as in 512MB, 256GB or 1TB.")
    return amount


def _parse_size(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    amount = megabytes(value)
    return f"{amount}MB" if amount % 1024 else f"{amount // 1024}GB"


def _without_a_plus(value: Any) -> Any:
    """Removes a trailing `+`, SkyPilot's sign for "or more". A request is always a minimum anyway."""
    return value.strip().removesuffix("+") if isinstance(value, str) else value


def _parse_cores(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    match = re.fullmatch(r"(\d{1,6})m|(\d{1,4}(?:\.\d{1,3})?|\.\d{1,3})", value.strip(), re.ASCII)
    if not match or not (cores := int(match[1]) / 1000 if match[1] else float(match[2])):
        raise ValueError(f"{value!r} is not a number of cores. Write the least that a node must have, as in 8 or 0.5.")
    return cores


def size_text(size: int) -> str:
    power = min(4, max(0, size.bit_length() - 1) // 10)
    return f"{size / 1024**power:,.1f} {' KMGT'[power]}B" if power else f"{size} bytes"


def dollars(amount: float) -> str:
    return f"${amount:,.2f}"


def _parse_dollars(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    match = re.fullmatch(
        r"(?:(?:us)?\$|usd)?\s*((?:\d{1,3}(?:[,_]\d{3})+|\d{1,9})(?:\.\d+)?|\.\d+)\s*(?:\$|usd)?", value.strip().lower()
    )
    if not match or not (amount := float(re.sub("[,_]", "", match[1]))):
        raise ValueError(
            f"{value!r} is not an amount that Mayfly can read. Give US dollars above zero, as in 400 or 12.50."
        )
    return amount


def _parse_price(value: Any) -> Any:
    return 0.0 if re.fullmatch(r"\$?0+(\.0+)?", str(value).strip()) else _parse_dollars(value)


Size = Annotated[str, BeforeValidator(_parse_size)]
Cores = Annotated[float, BeforeValidator(_parse_cores), BeforeValidator(_without_a_plus, float | str)]
LeastSize = Annotated[Size, BeforeValidator(_without_a_plus)]
_DurationText = Annotated[str, Field(pattern=r"^\s*\.?\d[\d.]*\s*[A-Za-z]")]
Duration = Annotated[timedelta, BeforeValidator(parse_duration, _DurationText), PlainSerializer(duration_text)]
Age = Annotated[timedelta, BeforeValidator(parse_age, _DurationText), PlainSerializer(age_text)]
Dollars = Annotated[float, BeforeValidator(_parse_dollars, str)]
Price = Annotated[float, BeforeValidator(_parse_price, str)]  # which may be zero
