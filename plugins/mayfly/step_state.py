"""What a run's lease holds about one named step: its inputs, whose turn it is, and how it has ended."""

from collections.abc import Sequence
from datetime import datetime
from typing import Literal

from pydantic import BaseModel

from mayfly.causes import Cause
from mayfly.mount_source import MountSource


class StepState(BaseModel):
    """
    The run's part of a named step. Its attempts and results, and each trial's, are in a `StepRecord`.

    A step that is not a sweep counts as its own trial 0 here. Change it only through its methods.

    :param inputs: The sources of its `file_mounts`. A step:// is looked up only when the step begins.
    :param workdir_sha256: The checksum of its workdir's archive.
    :param running: The trials that have their turn.
    :param queued: The trials whose tasks have started and wait for their turn.
    :param trials_done: How many trials have given up their turn.
    :param best: The trial that stands for a sweep with `best`, once that has ended.
    """

    inputs: dict[str, MountSource] = {}
    workdir_sha256: str | None = None
    started: datetime | None = None
    running: list[int] = []
    queued: list[int] = []
    trials_done: int = 0
    ended: datetime | None = None
    outcome: Literal["success", "failed"] | None = None
    causes: list[Cause] = []
    best: int | None = None

    def record_frozen(self, workdir_sha256: str | None, inputs: dict[str, MountSource]) -> None:
        self.workdir_sha256, self.inputs = workdir_sha256, inputs

    def join_the_queue(self, trial: int, concurrency: int, at: datetime) -> None:
        self.started = self.started or at
        if trial not in (*self.running, *self.queued):
            self.queued = sorted([*self.queued, trial])
        self._give_turns(concurrency)

    def end_turn(self, trial: int, concurrency: int) -> None:
        self.trials_done += trial in (*self.running, *self.queued)
        self.running = [each for each in self.running if each != trial]
        self.queued = [each for each in self.queued if each != trial]
        self._give_turns(concurrency)

    def _give_turns(self, concurrency: int) -> None:
        free = max(0, concurrency - len(self.running))
        self.running, self.queued = [*self.running, *self.queued[:free]], self.queued[free:]

    def conclude(self, causes: Sequence[Cause], at: datetime, best: int | None) -> None:
        self.outcome, self.causes, self.best = "failed" if causes else "success", list(causes), best
        self.ended, self.running, self.queued = at, [], []
