"""A sweep that tells people what it finds."""

from collections.abc import Callable

from mayfly.alerts.occasions import after_a_sweep, of_a_finding
from mayfly.errors import StateError
from mayfly.lifecycle.handoff import Connections
from mayfly.reaper.findings import Finding
from mayfly.reaper.sweep import sweep


def sweep_and_alert(
    connections: Connections, tell: Callable[[Finding], object], raise_if_stopped: Callable[[], None] = lambda: None
) -> list[Finding]:
    def tell_and_alert(finding: Finding) -> None:
        tell(finding)
        of_a_finding(finding, connections)

    try:
        return sweep(connections, tell=tell_and_alert, raise_if_stopped=raise_if_stopped)
    except StateError as error:
        of_a_finding(Finding("problem", "the state", str(error)), connections)
        raise
    finally:
        after_a_sweep(connections)
