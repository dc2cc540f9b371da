"""Asks the script's container what the sidecar cannot see itself. entrypoint.sh passes each question to probes.sh."""

import time
from collections.abc import Callable
from contextlib import suppress

from mayfly.agent import signals
from mayfly.agent.protocol import PROBES


class Probe:
    """
    Asks questions of one kind, and never a second while the first is unanswered, since its program may hang.

    :param kind: A function of probes.sh.
    """

    def __init__(self, kind: str) -> None:
        self._kind, self._is_waiting = kind, False
        self._question, self._answer = PROBES / f"ask-{kind}", PROBES / f"answer-{kind}"

    def forget(self) -> None:
        """Allows another question, because the last one's program may have been killed with the script."""
        self._is_waiting = False

    def ask(self, question: str, seconds: float, must_stop: Callable[[], bool]) -> str | None:
        """Returns the answer, or None if none comes within `seconds`."""
        with suppress(OSError):  # the control folder is full
            if self._is_waiting and not self._answer.exists() and not self._question.exists():
                return None
            self._answer.unlink(missing_ok=True)
            signals.send(f"{PROBES.name}/{self._question.name}", f"{question}\n")
            self._is_waiting, deadline = True, time.monotonic() + seconds
            while time.monotonic() < deadline and not must_stop():
                time.sleep(0.05)
                if self._answer.exists():
                    self._is_waiting = False
                    return self._answer.read_text(errors="replace")
        return None
