"""The rules of a cluster's maintenance policy."""

import re
from datetime import datetime, timedelta

from tests.standins.google.errors import require
from tests.standins.google.pools import value_at, values_at
from tests.standins.refusal import provider_requires

_WINDOWS = ("dailyMaintenanceWindow", "recurringWindow", "recurringMaintenanceWindow")
_RFC_3339 = re.compile(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(\.\d+)?(Z|[+-]\d\d:\d\d)")


def check(policy):
    provider_requires(
        sum(window in policy for window in _WINDOWS) == 1,
        f"maintenancePolicy: exactly one of {', '.join(_WINDOWS)} must be specified",
    )
    for start in values_at(policy, "dailyMaintenanceWindow.startTime"):
        provider_requires(re.fullmatch(r"([01]\d|2[0-3]):[0-5]\d", start), f"{start!r} must be in the format HH:mm")
    for part in ("maintenanceExclusions", "recurringWindow"):
        for moment in values_at(policy, f"{part}.startTime") + values_at(policy, f"{part}.endTime"):
            provider_requires(_RFC_3339.fullmatch(moment), f"{part}: {moment!r} is not an RFC3339 time")


def validate(policy, channel):
    for exclusion in policy.get("maintenanceExclusions", []):
        scope = value_at(exclusion, "exclusionOptions.scope", "NO_UPGRADES")
        require(
            ("endTime" in exclusion) != bool(value_at(exclusion, "exclusionOptions.endTimeBehavior")),
            "Exactly one of end_time and end_time_behavior must be specified in a maintenance exclusion.",
        )
        require(
            scope == "NO_UPGRADES" or channel != "UNSPECIFIED",
            f"A maintenance exclusion with scope {scope} needs a cluster that is enrolled in a release channel.",
        )
        length = timedelta.max
        if "endTime" in exclusion:
            length = datetime.fromisoformat(exclusion["endTime"]) - datetime.fromisoformat(exclusion["startTime"])
        require(length > timedelta(0), "A maintenance exclusion must end after it starts.")
        require(
            scope != "NO_UPGRADES" or length <= timedelta(days=30),
            "A maintenance exclusion with scope NO_UPGRADES cannot be longer than 30 days.",
        )
