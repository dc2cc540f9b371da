"""Validates schedules and works out the next runs of a cron schedule, without importing Airflow."""

import difflib
import re
import zoneinfo
from datetime import UTC, datetime
from typing import Any
from urllib.parse import unquote

from croniter import CroniterError, croniter

from mayfly import names
from mayfly.job.fields import Strict, Text

_PRESETS = {"@quarterly": "0 0 1 */3 *"}  # Airflow has this one, and croniter has not
_LONGEST_ABBREVIATION = 4
_LONGEST_URI = 1500


class AssetSchedule(Strict):
    """A schedule that starts the job whenever one of these Airflow Assets is updated."""

    assets: list[Text]

    def __str__(self) -> str:
        return f"whenever {' or '.join(self.assets)} is updated"


def parse_schedule(value: Any) -> Any:
    """Returns a cron expression in its normal form, or an `AssetSchedule`."""
    if value is None or isinstance(value, AssetSchedule):
        return value
    if isinstance(value, str) and "://" not in value:
        return check_cron(value)
    uris = value["assets"] if isinstance(value, dict) and set(value) == {"assets"} else None
    uris = [uris] if isinstance(uris, str) else uris
    if not (isinstance(uris, list) and uris and all(isinstance(each, str) for each in uris)):
        raise ValueError('write it as in `schedule: "0 2 * * *"`, or `schedule: {assets: [s3://bucket/data]}`.')
    return AssetSchedule(assets=list(dict.fromkeys(map(_check_asset, uris))))


def _check_asset(uri: str) -> str:
    uri = uri.strip()
    if run := re.match(r"run://([^/]*)", uri):
        raise ValueError(f"{uri} is an input. The Asset of that job is mayfly://{run[1]}.")
    if uri.lower().startswith("mayfly:"):
        if not (job := re.fullmatch(r"mayfly://([\w.%-]+)/?", uri, re.IGNORECASE)):
            raise ValueError(f"{uri} is not a job's Asset. Write mayfly://JOB.")
        return names.asset_uri(unquote(job[1]))
    if "${" in uri:
        raise ValueError(f"{uri[:80]} has a variable, and an Asset's URI is fixed. Name the Asset as its DAG does.")
    if not uri or uri.lower().startswith("airflow:") or not uri.isprintable() or len(uri) > _LONGEST_URI:
        raise ValueError(f"{uri[:80]!r} is not an Asset's URI. Copy it from the page Assets in Airflow.")
    return uri


def check_cron(expression: str) -> str:
    expression = _PRESETS.get(expression, " ".join(expression.split()))
    advice = 'Give minute, hour, day, month and weekday, as in "0 2 * * *", or @daily.'
    if not expression.startswith("@") and len(expression.split()) != 5:
        raise ValueError(f"{expression!r} does not have five fields. {advice}")
    try:
        croniter(expression).get_next()
    except (CroniterError, ValueError) as error:
        raise ValueError(f"{expression!r} is not a cron schedule, or names a day that never comes. {advice}") from error
    return expression


def check_timezone(name: str) -> str:
    try:
        zoneinfo.ZoneInfo(name)
    except (zoneinfo.ZoneInfoNotFoundError, ValueError, OSError) as error:
        raise ValueError(f"{name!r} is not a time zone. {_timezone_advice(name)}") from error
    return name


def _timezone_advice(name: str) -> str:
    """Suggests the zone that was meant. An abbreviation gets no guess, since CEST looks like EST and is far from it."""
    zones = sorted(zoneinfo.available_timezones())
    by_city = {zone.rpartition("/")[2].lower(): zone for zone in zones if "/" in zone and not zone.startswith("Etc/")}
    by_name = {zone.lower(): zone for zone in zones}
    typed = name.lower().replace(" ", "_")
    city = typed.rpartition("/")[2]
    close = difflib.get_close_matches(city, by_city, n=1, cutoff=0.8) if len(city) > _LONGEST_ABBREVIATION else []
    meant = by_name.get(typed) or by_city.get(close[0] if close else city)
    return f"Did you mean {meant}?" if meant else "Use a region and a city, such as Europe/Berlin."


def next_runs(expression: str, timezone: str, after: datetime, count: int) -> list[datetime]:
    """
    Returns the next `count` times at which a schedule fires.

    When the clocks change it does as Airflow does: a skipped 02:30 fires at 03:30, and a repeated one fires at its
    second occurrence.
    """
    zone = zoneinfo.ZoneInfo(timezone)
    runs = []
    for _ in range(count):
        wall_clock = after.astimezone(zone).replace(tzinfo=None)
        cron = croniter(expression, wall_clock)
        tick = cron.get_next(datetime)
        if cron.expanded[1] == ["*"]:  # hourly schedules keep their rhythm through a change of clocks
            after = after.astimezone(UTC) + (tick - wall_clock)
        else:
            after = max(tick.replace(tzinfo=zone, fold=fold).astimezone(UTC) for fold in (0, 1))
        runs.append(after.astimezone(zone))
    return runs
