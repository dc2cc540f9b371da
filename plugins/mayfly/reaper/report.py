"""What a sweep says about each thing that it looked at."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    """What the reaper did about one run or cluster, and why."""

    # "due" is what a dry run says in place of "ended".
    action: Literal["spared", "due", "ended", "pruned", "problem"]
    subject: str
    reason: str

    def __str__(self) -> str:
        return f"{self.action:<8}{self.subject}: {self.reason}"
