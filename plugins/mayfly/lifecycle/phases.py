"""Each step notes in the lease when it began and how it ended. The verdict reads these notes."""

from collections.abc import Iterator
from contextlib import contextmanager

from mayfly.errors import MayflyError
from mayfly.lease import LeaseStore, Phase
from mayfly.records import now

PHASES = ("lease", "provision", "train", "collect", "destroy")


def begin(run: str, name: str) -> None:
    """A phase that was cut short goes on from its first start."""
    with LeaseStore().edit(run) as lease:
        if not lease.closed:
            earlier = lease.phases.get(name)
            lease.phases[name] = Phase(started=earlier.started if earlier and not earlier.ended else now())


def end(run: str, name: str, error: BaseException | None = None) -> None:
    with LeaseStore().edit(run) as lease:
        if not lease.closed:
            phase = lease.phases.setdefault(name, Phase(started=now()))
            phase.ended, phase.error = now(), describe(error) if error else None


@contextmanager
def recorded(run: str, name: str) -> Iterator[None]:
    begin(run, name)
    try:
        yield
    except BaseException as error:
        end(run, name, error)
        raise
    end(run, name)


def describe(error: BaseException) -> str:
    return str(error) if isinstance(error, MayflyError) else f"{type(error).__name__}: {error}"[:2000]
