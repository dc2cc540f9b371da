"""`mayfly reap`: runs the reaper, once or as a service."""

import time
from collections import Counter
from contextlib import suppress

from mayfly import settings
from mayfly.airflow.connections import for_a_command
from mayfly.alerts.rules import sweep_and_alert
from mayfly.cli.stopping import interruptible
from mayfly.cli.terminal import on_interrupt, print_error, say
from mayfly.errors import BadInputError, StateError
from mayfly.reaper.report import Finding
from mayfly.reaper.sweep import sweep
from mayfly.records import now
from mayfly.state import identity
from mayfly.util.durations import parse_duration

_STYLES = {"spared": "", "due": "yellow", "ended": "yellow", "pruned": "", "problem": "red"}


def reap(dry_run: bool, every: str | None) -> int:
    if every is None:
        with interruptible():
            return _sweep_once(dry_run)
    try:
        seconds = parse_duration(every).total_seconds()
    except ValueError as error:
        raise BadInputError(f"--every: {error}") from None
    on_interrupt()
    with suppress(KeyboardInterrupt):
        while True:
            say(f"Sweeping at {now():%Y-%m-%d %H:%M:%S} UTC", "dim")
            try:
                _sweep_once(dry_run)
                _touch_health_file()
            except StateError as error:
                print_error(str(error))
            time.sleep(seconds)
    return 0


def _sweep_once(dry_run: bool) -> int:
    if dry_run:
        findings = sweep(for_a_command(), dry_run=True, tell=_print_finding)
    else:
        findings = sweep_and_alert(for_a_command(), _print_finding, _touch_health_file)
    counts = Counter(each.action for each in findings)
    ended = f"Would end: {counts['due']}" if dry_run else f"Ended: {counts['ended']}"
    say(f"{ended}. Spared: {counts['spared']}. Problems: {counts['problem']}. The state is in {settings.state()}.")
    if not counts and not identity.installation_if_any():
        say("No run has ever used this state. If one should have, check MAYFLY_HOME and MAYFLY_STATE.", "yellow")
    return 1 if counts["problem"] else 0


def _print_finding(finding: Finding) -> None:
    say(str(finding).replace("\n", "\n        "), _STYLES[finding.action])


def _touch_health_file() -> None:
    """Touches the file for health checks. It stays fresh while sweeps can read the state, even during a long one."""
    with suppress(OSError):
        (settings.home() / "reaper-alive").touch()
