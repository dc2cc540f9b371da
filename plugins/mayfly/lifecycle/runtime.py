"""What the caller of a task's work supplies to it."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from mayfly.errors import StoppedError
from mayfly.gang.spec import PodBuilder
from mayfly.util.clock import SYSTEM_CLOCK, Clock

if TYPE_CHECKING:
    from mayfly.stacks import Engine


class MustWait(Exception):
    """The work cannot go on yet, and its caller has asked not to be kept waiting."""


@dataclass(kw_only=True)
class Runtime:
    """
    The surroundings of `provision` and `train`: in production an Airflow task, and in a test the test itself.

    :param clock: Tells the time, and waits.
    :param build_pod: Makes the site's changes to each pod template.
    :param secrets: Returns the values of the job's `secrets`, given their names.
    :param patience: For how many seconds a named step waits for nodes before it raises MustWait. With None it waits
        for its turn and its nodes itself.
    :param is_only_watching: Whether this process may lack the access that the run's tasks have, as a triggerer may.
    """

    clock: Clock = SYSTEM_CLOCK
    build_pod: PodBuilder = dict
    secrets: Callable[[Iterable[str]], Mapping[str, str]] = lambda _: {}
    patience: float | None = None
    is_only_watching: bool = False
    stopped_because: str | None = field(default=None, init=False)
    _engine: "Engine | None" = field(default=None, init=False)

    @property
    def engine(self) -> "Engine":
        """The Pulumi engine, which is made at its first use, since importing Pulumi takes a second."""
        if self._engine is None:
            from mayfly.state.stacks import new_engine

            self._engine = new_engine()
            if self.stopped_because:
                self._engine.stop()
        return self._engine

    def stop(self, why: str) -> None:
        """Tells the work to stop. A signal handler may call this."""
        self.stopped_because = why
        if self._engine:
            self._engine.stop()

    def raise_if_stopped(self) -> None:
        if self.stopped_because:
            raise StoppedError(self.stopped_because)
