"""Text formatting that the commands and the web page share."""

import re

from mayfly.errors import Reason

_CONTROL = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def without_controls(text: str) -> str:
    """Removes control characters and terminal escapes, except tabs and newlines."""
    return _CONTROL.sub("", text)


def duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f} s"
    hours, minutes = divmod(int(seconds) // 60, 60)
    return f"{hours} h {minutes} min" if hours else f"{minutes} min {int(seconds) % 60} s"


def outcome_word(outcome: str, reason: str | None) -> str:
    """
    Returns "succeeded", "failed" or "cancelled" for a run that has ended. Any other state stays as it is.

    :param reason: The code of the run's main cause.
    """
    if outcome == "failed" and reason == Reason.CANCELLED:
        return "cancelled"
    return "succeeded" if outcome == "success" else outcome


def publication_words(is_latest: bool, was_promoted: bool, publishes: bool, gate_waived: bool) -> list[str]:
    """Returns what a list of runs says after "succeeded"."""
    words = {"latest": is_latest, "promoted": was_promoted, "not published": not (publishes or was_promoted)}
    return [word for word, applies in (words | {"gate waived": gate_waived}).items() if applies]
